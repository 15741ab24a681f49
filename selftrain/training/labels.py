"""Selecting the usable labels of a dataset, such as a CSV that a person has corrected."""

from collections.abc import Sequence

import attrs

from selftrain.data.dataset import GroundingDataset
from selftrain.errors import InputError
from selftrain.io.durations import ROUNDING_SECONDS
from selftrain.io.rows import Row, Window
from selftrain.io.text_files import format_value, pluralize_count

MIN_VIDEO_COUNT = 5

_TABLE_LAYOUTS = ("csv", "tsv")
_PREFILL_TOLERANCE_SECONDS = 0.051  # `select-rows` rounds to 0.1 s
_MIN_TRAILING_MATCH_COUNT = 5
_MAX_END_TO_DURATION_RATIO = 2  # published labels end a little after their videos


def select_labeled_rows(dataset: GroundingDataset) -> tuple[GroundingDataset, list[str]]:
    """Return the rows that have a valid window, clipped to their videos, and warnings.

    Raises:
        InputError: A time is unreadable, a table has an invalid window, or too few rows remain.
    """
    annotations = dataset.annotations
    if annotations.timestamp_errors:
        raise InputError(
            f"{annotations.timestamp_errors[0]} Rows with invalid times: "
            f"{len(annotations.timestamp_errors):,}."
        )
    labeled_dataset = dataset.replace_rows(row for row in annotations.rows if row.windows)
    rows, errors = [], []
    for row, duration in zip(
        labeled_dataset.annotations.rows, labeled_dataset.durations().tolist(), strict=True
    ):
        if error := _describe_invalid_window(row, duration):
            if annotations.layout in _TABLE_LAYOUTS:  # a typo, which its author can fix
                raise InputError(f"{annotations.name}: {error} Fix it, or blank both times.")
            errors.append(error)
        else:
            windows = tuple((max(start, 0), min(end, duration)) for start, end in row.windows or ())
            rows.append(attrs.evolve(row, windows=windows))
    warnings = []
    if blank_count := len(dataset) - len(labeled_dataset):
        warnings.append(f"Skipped {pluralize_count(blank_count, 'row')} without timestamps.")
    if errors:
        warnings.append(
            f"Skipped {pluralize_count(len(errors), 'row')} with invalid windows: {errors[0]}"
        )
    return require_min_video_count(dataset.replace_rows(rows), warnings), warnings


def require_min_video_count(dataset: GroundingDataset, warnings: Sequence[str]) -> GroundingDataset:
    """Return `dataset`, or raise InputError if it has too few videos to cross-validate."""
    if (video_count := len({row.video for row in dataset.annotations.rows})) < MIN_VIDEO_COUNT:
        message = (
            f"{dataset.annotations.name} has timestamps for {pluralize_count(video_count, 'video')}"
            f", and cross-validation needs at least {MIN_VIDEO_COUNT}. Label about 100 rows: "
            "`selftrain select-rows` writes them to a CSV."
        )
        raise InputError(" ".join([message, *warnings]))
    return dataset


def _describe_invalid_window(row: Row, duration: float) -> str | None:
    for start, end in row.windows or ():
        row_description = (
            f"qid {format_value(row.qid)} ({format_value(row.sentence)}) has start={start:g} and "
            f"end={end:g} seconds"
        )
        if start >= end:
            return f"{row_description}, expected start < end."
        if not (
            -ROUNDING_SECONDS <= start < duration
            and 0 < end <= _MAX_END_TO_DURATION_RATIO * duration
        ):
            return (
                f"{row_description}, expected times within the video's {duration:g} seconds. A "
                "spreadsheet may save 1:05 as 01:05:00, so enter seconds (65)."
            )
    return None


def count_reviewed_rows(
    dataset: GroundingDataset, predictions: Sequence[Window]
) -> tuple[int, list[str]]:
    """Return how many leading rows of a prefilled table were reviewed, and warnings.

    A row that equals its prediction counts as confirmed, unless it is in a long run of such rows
    after the last corrected one.

    Args:
        dataset: The labeled rows, in file order.
        predictions: The model's top window for each row, in seconds.
    """
    if dataset.annotations.layout not in _TABLE_LAYOUTS:
        return len(dataset), []
    corrected_indices = [
        index
        for index, (row, window) in enumerate(
            zip(dataset.annotations.rows, predictions, strict=True)
        )
        if not _matches_prediction(row, window)
    ]
    if not corrected_indices:
        return len(dataset), [
            f"Every row of {dataset.annotations.name} equals the model's prediction, so the score "
            "and the calibration assume that the model is always right. Check that the corrections "
            "were saved to this file."
        ]
    row_count, warnings = len(dataset), []
    if (trailing_count := row_count - corrected_indices[-1] - 1) >= _MIN_TRAILING_MATCH_COUNT:
        row_count -= trailing_count
        warnings.append(
            f"Skipped the last {trailing_count:,} labeled rows as unreviewed: they all equal the "
            "model's predictions. To use them, move a corrected row below them."
        )
    if confirmed_count := row_count - len(corrected_indices):
        warnings.append(
            f"Rows that equal the model's predictions and count as confirmed: {confirmed_count:,}. "
            "Blank the times of any that were not reviewed."
        )
    return row_count, warnings


def _matches_prediction(row: Row, prediction: Window) -> bool:
    return all(
        abs(time - predicted_time) <= _PREFILL_TOLERANCE_SECONDS
        for window in row.windows or ()
        for time, predicted_time in zip(window, prediction, strict=True)
    )
