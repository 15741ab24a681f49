"""Blind baselines, which use neither the features nor the sentences."""

from collections import Counter
from collections.abc import Iterable

import attrs
import numpy as np

from selftrain.io.rows import Annotations
from selftrain.metrics.functional import Floats, Windows, compute_iou
from selftrain.metrics.scoring import FIXED_SPAN, Convention, Scores, score_windows

WHOLE_VIDEO, RANDOM_SPAN, EQUAL_SEGMENTS = "whole video", "random span", "equal segments"
_GRID_STEPS = 50  # resolution of the search for the fixed span
_RANDOM_SPAN_COUNT = 10


def add_baselines(scores: Scores, labeled_rows: Annotations, *, ordered: bool = False) -> Scores:
    """Return `scores` with `baselines`, and a warning in `notes` if its mIoU is below one.

    Args:
        scores: A model's scores on `labeled_rows`.
        labeled_rows: Rows with labels and durations, as `get_labeled_rows` returns them.
        ordered: Whether the model used the order of the rows. It adds `EQUAL_SEGMENTS` and a
            note.
    """
    baselines_by_seed = compute_baselines_by_seed(labeled_rows, [0], scores.convention)
    baselines = {name: baseline for name, (baseline,) in baselines_by_seed.items()}
    if ordered:
        segments = _create_equal_segments(labeled_rows)
        baselines[EQUAL_SEGMENTS] = _score_spans(segments, labeled_rows, scores.convention)
    higher_baselines = [
        f"{name} {baseline['mIoU']:.2f}{' (chosen with these labels)' * (name == FIXED_SPAN)}"
        for name, baseline in baselines.items()
        if round(baseline["mIoU"], 2) > round(scores["mIoU"], 2)
    ]
    warning = (
        f"Warning: The model's mIoU, {scores['mIoU']:.2f}, is below that of a blind baseline, "
        f"which ignores the features and the sentence: {', '.join(higher_baselines)}."
    )
    warning_messages = (warning, *scores.notes) if higher_baselines else scores.notes
    warning_messages += (_format_row_order_warning(labeled_rows),) if ordered else ()
    return attrs.evolve(scores, baselines=baselines, notes=warning_messages)


def _format_row_order_warning(labeled_rows: Annotations) -> str:
    last_starts: dict[str, float] = {}
    reversed_count = 0
    for row in labeled_rows.rows:
        start = min(row.windows or [(0, 0)])[0]
        reversed_count += start < last_starts.get(row.video, start)
        last_starts[row.video] = start
    return (
        "The predictions use the order of the rows, so the scores are not comparable with those of "
        f"independent predictions. The labels contradict that order in {reversed_count:,} of "
        f"{len(labeled_rows.rows) - len(last_starts):,} pairs of consecutive rows."
    )


def compute_baselines_by_seed(
    labeled_rows: Annotations, seeds: Iterable[int], convention: Convention
) -> dict[str, list[Scores]]:
    """Score the random span once per seed, and each deterministic baseline once."""
    shape = len(labeled_rows.rows), _RANDOM_SPAN_COUNT, 2
    spans_by_name: dict[str, Iterable[Floats]] = {
        WHOLE_VIDEO: [np.array([[[0.0, 1.0]]])],
        FIXED_SPAN: [find_best_fixed_span(labeled_rows)[None, None]],
        RANDOM_SPAN: (np.sort(np.random.default_rng(seed).random(shape)) for seed in seeds),
    }
    return {
        name: [_score_spans(spans, labeled_rows, convention) for spans in span_sets]
        for name, span_sets in spans_by_name.items()
    }


def find_best_fixed_span(labeled_rows: Annotations) -> Floats:
    """Return the (start, end), in fractions, with the highest mean IoU on the labels."""
    spans: Floats = np.stack(np.triu_indices(_GRID_STEPS + 1, k=1), axis=1) / _GRID_STEPS
    iou_sums = np.zeros(len(spans))
    for row in labeled_rows.rows:
        if row.windows and row.duration:
            labels = np.array(row.windows) / row.duration
            iou_sums += compute_iou(spans, labels[:, None]).max(axis=0)
    return np.array(spans[iou_sums.argmax()])


def _create_equal_segments(labeled_rows: Annotations) -> Floats:
    """Return (rows, 1, 2) spans: the i-th of a video's n rows gets the i-th of n equal parts."""
    row_counts, ranks = Counter[str](), []
    for row in labeled_rows.rows:
        ranks.append(row_counts[row.video])
        row_counts[row.video] += 1
    segment_counts = np.array([row_counts[row.video] for row in labeled_rows.rows])
    return np.array(np.add.outer(ranks, [[0.0, 1.0]]) / segment_counts[:, None, None])


def _score_spans(spans: Floats, labeled_rows: Annotations, convention: Convention) -> Scores:
    """Score (rows or 1, K, 2) spans in fractions of the video, best first."""
    durations, span_count = np.array([row.duration for row in labeled_rows.rows]), spans.shape[1]
    windows = np.empty((len(durations), span_count, 3))
    windows[..., :2], windows[..., 2] = spans * durations[:, None, None], -np.arange(span_count)
    predicted_windows = Windows.from_counts(
        windows.reshape(-1, 3), np.full(len(durations), span_count)
    )
    return score_windows(predicted_windows, labeled_rows, convention)
