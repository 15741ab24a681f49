"""Matching each labeled row to exactly one prediction."""

import functools
import math
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from selftrain.errors import InputError
from selftrain.io.durations import DurationResolver
from selftrain.io.predictions import PredictionLine
from selftrain.io.rows import Annotations, Row
from selftrain.io.text_files import format_examples, format_value, pluralize_count
from selftrain.io.video_ids import compute_id_distance
from selftrain.metrics.functional import Windows


def require_labels(annotations: Annotations) -> None:
    """Raise InputError unless every row has valid labels and a unique qid."""
    unlabeled_qids = [row.qid for row in annotations.rows if not row.windows]
    if unlabeled_qids and annotations.timestamp_errors:  # a subset may exclude the invalid rows
        raise InputError(
            f"{annotations.timestamp_errors[0]} Scoring requires valid timestamps in every row. "
            "Fix or remove the "
            f"{pluralize_count(len(annotations.timestamp_errors), 'invalid row')}."
        )
    if len(unlabeled_qids) == len(annotations.rows):
        raise InputError(
            f"{annotations.name} has no labels, so it cannot be scored. Pass a file with "
            "timestamps: relevant_windows, or start and end columns."
        )
    if unlabeled_qids:
        raise InputError(
            f"{annotations.name} has no labels for {pluralize_count(len(unlabeled_qids), 'row')} "
            f"(qid {format_examples(unlabeled_qids)}), but scoring requires all. Label or remove "
            "them."
        )
    counts = Counter(row.qid for row in annotations.rows)
    if repeated_qids := [qid for qid, count in counts.items() if count > 1]:
        raise InputError(
            f"{annotations.name} repeats the qid {format_examples(repeated_qids)}, so predictions "
            "cannot be matched to rows. Assign each row a unique qid."
        )


def resolve_durations(annotations: Annotations) -> list[float | None]:
    """Return every row's duration for clipping. A missing or conflicting one is an error."""
    if missing_videos := dict.fromkeys(
        row.video for row in annotations.rows if row.duration is None
    ):
        raise InputError(
            f"Clipping requires each video's duration, and {annotations.name} has none for "
            f"{format_examples(missing_videos)}. Pass them with --durations."
        )
    return list(map(DurationResolver(annotations).resolve_row, annotations.rows))


def get_label_windows(rows: Sequence[Row]) -> Windows:
    windows = [row.windows or () for row in rows]
    values = np.fromiter(chain.from_iterable(chain.from_iterable(windows)), np.float64)
    return Windows.from_counts(values.reshape(-1, 2), np.fromiter(map(len, windows), np.intp))


def match_predicted_windows(
    lines: Iterable[PredictionLine], annotations: Annotations, source: str
) -> Windows:
    """Match `lines` to rows by qid, and return the predicted windows in row order."""
    rows = annotations.rows
    unmatched_indices = {row.qid: index for index, row in enumerate(rows)}
    window_values, confidences = array("d"), array("d")
    presences, row_indices, window_counts, extra_qids = [], [], [], []
    query_checker = _QueryChecker(annotations, source)
    for line in lines:
        if (index := unmatched_indices.pop(line.qid, None)) is None:
            extra_qids.append(line.qid)
            continue
        video = rows[index].video
        if line.video not in ("", video) and compute_id_distance(line.video.strip(), video) is None:
            # Row numbers serve as qids, so the predictions for another file would match too.
            raise InputError(
                f"{source} has the video {format_value(line.video)} for the qid "
                f"{format_value(line.qid)}, but {annotations.name} has {format_value(video)}. "
                "Score predictions against the file that they were made for."
            )
        if line.sentence not in ("", rows[index].sentence):
            query_checker.verify_query(line, rows[index])
        window_values.extend(chain.from_iterable(line.windows))
        confidences.extend(line.confidences or [math.nan] * len(line.windows))
        presences.append(line.presence)
        row_indices.append(index)
        window_counts.append(len(line.windows))
    if unmatched_indices or extra_qids:
        raise _create_mismatch_error(list(unmatched_indices), extra_qids, annotations, source)
    table = np.column_stack(
        [np.reshape(window_values, (-1, 3)), confidences, np.repeat(presences, window_counts)]
    )
    unsorted_windows = Windows(table, np.repeat(row_indices, window_counts), len(rows))
    return unsorted_windows.select_windows(np.argsort(unsorted_windows.rows, kind="stable"))


def _split_words(sentence: str) -> tuple[str, ...]:
    text = unicodedata.normalize("NFKC", sentence).casefold()
    return tuple(re.sub(r"[!-/:-@\[-`{-~‘’“”。]", " ", text).split())


class _QueryChecker:
    """Detects a prediction that has a row's qid but was made for another sentence.

    Other systems write queries tokenized, lowercased or spell-checked, which is accepted.
    """

    def __init__(self, annotations: Annotations, source: str) -> None:
        self._annotations, self._source = annotations, source

    @functools.cached_property
    def _video_query_pairs(self) -> set[tuple[str, tuple[str, ...]]]:
        rows = self._annotations.rows
        return {(video, _split_words(row.sentence)) for row in rows for video in (row.video, "")}

    @functools.cached_property
    def _has_positional_qids(self) -> bool:
        return all(row.qid == index for index, row in enumerate(self._annotations.rows))

    def verify_query(self, line: PredictionLine, row: Row) -> None:
        actual_words, expected_words = _split_words(line.sentence), _split_words(row.sentence)
        if "".join(actual_words) == "".join(expected_words):
            return
        # A line without a vid may belong to any video.
        belongs_to_other_row = (line.video and row.video, actual_words) in self._video_query_pairs
        shared_count = len(set(actual_words) & set(expected_words))
        is_unrelated = 2 * shared_count < min(len(set(actual_words)), len(set(expected_words)))
        if belongs_to_other_row or (is_unrelated and self._has_positional_qids):
            raise InputError(
                f"{self._source} has the query {format_value(line.sentence)} for the qid "
                f"{format_value(line.qid)}, but {self._annotations.name} has "
                f"{format_value(row.sentence)}. Rows without a qid are matched by position, so "
                "they may have been reordered. Predict again, or score against the file that the "
                "predictions were made for."
            )


def _create_mismatch_error(
    missing_qids: list[int | str],
    extra_qids: list[int | str],
    annotations: Annotations,
    source: str,
) -> InputError:
    annotated_qids = {row.qid for row in annotations.rows}
    unknown_qids = [qid for qid in extra_qids if qid not in annotated_qids]
    repeated_qids = [qid for qid in extra_qids if qid in annotated_qids]
    summary = "; ".join(
        f"{len(qids):,} {problem} (qid {format_examples(qids)})"
        for problem, qids in (
            ("missing", missing_qids),
            ("extra", unknown_qids),
            ("repeated", repeated_qids),
        )
        if qids
    )
    hint = (
        "A qid's type matters, so 7 is not '7': write them as the annotations do"
        if set(map(str, missing_qids)) & set(map(str, extra_qids))
        else "Run prediction again on these annotations"
    )
    return InputError(
        f"{source} does not have one prediction for each row of {annotations.name}: {summary}. "
        f"{hint}."
    )
