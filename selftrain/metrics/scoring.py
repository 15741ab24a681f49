"""Scoring predictions against labeled rows, under an explicit convention."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from selftrain.errors import PluginError
from selftrain.io.annotations import AnnotationSource, read_annotations
from selftrain.io.durations import ROUNDING_SECONDS
from selftrain.io.predictions import (
    Moment,
    Prediction,
    parse_prediction_line,
    read_prediction_lines,
)
from selftrain.io.rows import Annotations, Row
from selftrain.io.text_files import disable_gc, format_value, pluralize_count
from selftrain.metrics import functional, matching
from selftrain.metrics.functional import MAP_WINDOW_COUNT, RECALL_RANKS, Floats, Windows
from selftrain.metrics.matching import require_labels
from selftrain.utils.config import create_bounded_field
from selftrain.utils.filesystem import PathLike
from selftrain.utils.registry import load_extension, wrap_plugin_errors

if TYPE_CHECKING:
    from selftrain.data.dataset import GroundingDataset

__all__ = ["Convention", "Metric", "Scores", "get_labeled_rows", "require_labels", "score"]

FIXED_SPAN = "fixed span"  # the one baseline that is chosen with the labels

# It receives the predictions and the rows in the same order, with the convention already applied.
Metric = Callable[[Sequence[Prediction], Sequence[Row]], float | Mapping[str, float]]


@attrs.frozen
class Convention:
    """The options in which published evaluation scripts differ. The defaults are Moment-DETR's.

    Attributes:
        strict: A hit requires IoU > threshold instead of IoU >= threshold.
        clip_labels: Clip labeled windows to [0, duration].
        clip_predictions: Clip predicted windows to [0, duration].
        nms: IoU threshold of non-maximum suppression in [0, 1], or None to disable it.
    """

    strict: bool = False
    clip_labels: bool = False
    clip_predictions: bool = False
    nms: float | None = create_bounded_field(None, 0, 1)

    def describe(self) -> str:
        """Return a one-line description of the options."""
        clipped_names = ["labels"] * self.clip_labels + ["predictions"] * self.clip_predictions
        return (
            f"IoU {'>' if self.strict else '>='} threshold, best over a row's labeled windows, "
            f"{' and '.join(clipped_names) or 'nothing'} clipped, "
            f"{'no NMS' if self.nms is None else f'NMS at {self.nms:g}'}, no row dropped"
        )


@attrs.frozen(eq=False)
class Scores:
    """The result of `score`. `scores[name]` is `scores.values[name]`.

    Attributes:
        values: Unrounded metrics by name, such as "R1@0.5". Built-in metrics are percentages.
        ious: (N,) IoU of each row's top-ranked window, in [0, 1].
        annotations: The name of the annotation source.
        convention: The scoring options.
        notes: Warnings about invalid labels and predictions.
        predictions: The path of the predictions file, if one was read.
        baselines: From `evaluate`, the scores of blind baselines on the same rows, by name.
            "fixed span" is chosen with the labels.
    """

    values: dict[str, float]
    ious: Floats = attrs.field(repr=False)
    annotations: str
    convention: Convention
    notes: tuple[str, ...] = ()
    predictions: str | None = None
    baselines: Mapping[str, Scores] = attrs.field(factory=dict, repr=False)
    _labeled_rows: Sequence[Row] = attrs.field(default=(), repr=False)
    _best_windows: Floats = attrs.field(factory=lambda: np.empty((0, 3)), repr=False)

    @property
    def rows(self) -> int:
        """The number of scored rows."""
        return len(self.ious)

    def __getitem__(self, name: str) -> float:
        return self.values[name]

    def describe(self) -> str:
        """Return a summary of the files, the row count and the convention."""
        source = f"{self.predictions} against " if self.predictions else ""
        rows = pluralize_count(self.rows, "row")
        return f"{source}{self.annotations}, {rows}: {self.convention.describe()}"

    def as_json(self) -> dict[str, Any]:
        """Return the metrics, rounded to two decimals, and their context."""
        baselines = {
            name: baseline._round_values() | {"uses_labels": name == FIXED_SPAN}
            for name, baseline in self.baselines.items()
        }
        return {
            **self._round_values(),
            "rows": self.rows,
            "annotations": self.annotations,
            "predictions": self.predictions,
            "convention": self.convention.describe(),
            "notes": list(self.notes),
            **({"baselines": baselines} if baselines else {}),
        }

    def to_records(self) -> list[dict[str, Any]]:
        """Return one flat dict of JSON values per row, for a DataFrame.

        The keys are `qid`, `video`, `sentence`, `iou` in [0, 1], the top-ranked window's `start`
        and `end` (None if there is none), and the `label_start` and `label_end` of the label that
        overlaps it most, unclipped. Times are seconds.
        """
        records = []
        for row, window, iou in zip(self._labeled_rows, self._best_windows, self.ious, strict=True):
            labels = np.array(row.windows, float)
            label = labels[functional.compute_iou(labels, window).argmax()].tolist()
            start, end = (None, None) if window[2] == -np.inf else window[:2].tolist()
            record = {"qid": row.qid, "video": row.video, "sentence": row.sentence}
            times = {"start": start, "end": end, "label_start": label[0], "label_end": label[1]}
            records.append(record | {"iou": float(iou)} | times)
        return records

    def _round_values(self) -> dict[str, Any]:
        return {name: round(value, 2) for name, value in self.values.items()}


_RESERVED_KEYS = ("rows", "annotations", "predictions", "convention", "notes", "baselines")


def score(
    predictions: PathLike | Iterable[Prediction | dict[str, Any]],
    annotations: AnnotationSource,
    convention: Convention = Convention(),
    metrics: Iterable[str | Metric] = (),
) -> Scores:
    """Score exactly one prediction per row, matched by qid.

    Args:
        predictions: A predictions file, `Prediction`s, or dicts in the format of the file's lines.
        annotations: The labeled rows, in any form that `read_annotations` accepts.
        convention: The threshold, clipping and NMS options.
        metrics: Additional metrics: installed names, or functions of (predictions, rows) that
            return a number or a dict of numbers.

    Returns:
        R1 and R5 at each IoU threshold, mIoU, mAP and the additional metrics.

    Raises:
        InputError: A row has no valid label, predictions and rows do not match one to one, or
            clipping lacks a duration.
        PluginError: An additional metric raised, or returned an invalid name or value.
    """
    labeled_annotations = read_annotations(annotations)
    require_labels(labeled_annotations)
    extra_metrics = list(map(_resolve_metric, [metrics] if isinstance(metrics, str) else metrics))
    if isinstance(predictions, str | os.PathLike):
        source, lines = os.fspath(predictions), read_prediction_lines(Path(predictions))
    else:
        records = (item.as_json() if isinstance(item, Prediction) else item for item in predictions)
        source = None
        lines = (
            parse_prediction_line(record, f"Prediction {index}")
            for index, record in enumerate(records)
        )
    with disable_gc():
        source_name = source or "The list of predictions"
        predicted_windows = matching.match_predicted_windows(
            lines, labeled_annotations, source_name
        )
    scores = score_windows(predicted_windows, labeled_annotations, convention, extra_metrics)
    warning_messages = scores.notes + _collect_window_count_warnings(predicted_windows)
    return attrs.evolve(scores, notes=warning_messages, predictions=source)


def _collect_window_count_warnings(predicted_windows: Windows) -> tuple[str, ...]:
    window_count = int(np.bincount(predicted_windows.rows, minlength=1).max())
    rank = max(RECALL_RANKS)
    if not 0 < window_count < rank:
        return ()
    return (
        f"No row has more than {pluralize_count(window_count, 'predicted window')}, so R{rank} "
        f"equals R{window_count} and is not comparable with recall over {rank} windows.",
    )


def score_windows(
    predicted_windows: Windows,
    annotations: Annotations,
    convention: Convention,
    extra_metrics: Sequence[tuple[str, Metric]] = (),
) -> Scores:
    """Compute `score` for predicted windows that are already in row order."""
    labels = matching.get_label_windows(annotations.rows)
    if convention.clip_labels or convention.clip_predictions:
        durations = np.array(matching.resolve_durations(annotations))
    else:
        durations = np.array([row.duration or math.inf for row in annotations.rows])
    warning_messages = _collect_warnings(predicted_windows, labels, durations, convention)
    if convention.clip_labels:
        labels = labels.clip_to_durations(durations)
    if convention.clip_predictions:
        predicted_windows = predicted_windows.clip_to_durations(durations)
    if convention.nms is not None:
        predicted_windows = functional.apply_nms(
            predicted_windows, convention.nms, MAP_WINDOW_COUNT
        )
    metric_values, ious = functional.compute_standard_metrics(
        predicted_windows, labels, convention.strict
    )
    if extra_metrics:
        _add_metrics(
            metric_values,
            extra_metrics,
            *_convert_to_objects(predicted_windows, labels, annotations.rows),
        )
    return Scores(
        metric_values,
        ious,
        annotations.name,
        convention,
        warning_messages,
        labeled_rows=annotations.rows,
        best_windows=predicted_windows.get_top_k(1)[:, 0],
    )


def get_labeled_rows(dataset: GroundingDataset) -> Annotations:
    """Return a dataset's rows for scoring, with durations resolved from all sources."""
    require_labels(dataset.annotations)
    rows = (
        row  # labels are relative to the annotated duration
        if row.duration and abs(row.duration - seconds) <= ROUNDING_SECONDS / 2
        else attrs.evolve(row, duration=seconds)
        for row, seconds in zip(dataset.annotations.rows, dataset.durations().tolist(), strict=True)
    )
    return attrs.evolve(dataset.annotations, rows=tuple(rows), listed_durations={})


def _collect_warnings(
    predicted_windows: Windows, labels: Windows, durations: Floats, convention: Convention
) -> tuple[str, ...]:
    """Return warnings about invalid labels and predictions, which the metrics include."""
    starts, ends = labels.values.T
    is_out_of_bounds = (starts < 0) | (ends > durations[labels.rows])
    clipping_status = "clipped" if convention.clip_labels else "not clipped"
    is_reversed = predicted_windows.values[:, 0] > predicted_windows.values[:, 1]
    counts = {
        "Labels with start >= end, counted as misses": (starts >= ends).sum(),
        f"Labels outside [0, duration], {clipping_status}": is_out_of_bounds.sum(),
        "Predicted windows with start > end, counted as misses": is_reversed.sum(),
        "Rows with no predicted window, counted as misses": (
            np.bincount(predicted_windows.rows, minlength=predicted_windows.row_count) == 0
        ).sum(),
    }
    return tuple(f"{description}: {count:,}." for description, count in counts.items() if count)


def _resolve_metric(metric: str | Metric) -> tuple[str, Metric]:
    if isinstance(metric, str):
        return metric, load_extension("metric", metric)
    return getattr(metric, "__name__", type(metric).__name__), metric


def _convert_to_objects(
    predicted_windows: Windows, labels: Windows, rows: Sequence[Row]
) -> tuple[tuple[Prediction, ...], tuple[Row, ...]]:
    """Convert the clipped and suppressed windows to `Prediction` and `Row` objects."""
    groups = (np.split(item.values, item.get_offsets()[1:]) for item in (predicted_windows, labels))
    predictions, labeled_rows = [], []
    for row, predicted_values, label_values in zip(rows, *groups, strict=True):
        moments = [Moment(*values) for values in predicted_values.tolist()]
        predictions.append(Prediction(row.qid, row.video, row.sentence, moments))
        labeled_rows.append(attrs.evolve(row, windows=tuple(map(tuple, label_values.tolist()))))
    return tuple(predictions), tuple(labeled_rows)


def _add_metrics(
    values_by_name: dict[str, float],
    metrics: Iterable[tuple[str, Metric]],
    predictions: Sequence[Prediction],
    rows: Sequence[Row],
) -> None:
    hint = "It must take (predictions, rows) and return a number or a dict of numbers."
    for name, metric in metrics:
        with wrap_plugin_errors(f"The metric {name!r} failed", hint):
            result = metric(predictions, rows)
            named_results = result if isinstance(result, Mapping) else {name: result}
            metric_values = {str(key): float(value) for key, value in named_results.items()}
        for key, value in metric_values.items():
            if key in values_by_name or key in _RESERVED_KEYS or not math.isfinite(value):
                raise PluginError(
                    f"The metric {name!r} returned {format_value(key)} = {value}. It must return "
                    "finite numbers, under unused names."
                )
            values_by_name[key] = value
