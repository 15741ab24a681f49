"""Recall, IoU and average precision, for all rows at once. Times are seconds."""

from typing import Self

import attrs
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Indices = NDArray[np.intp]

RECALL_RANKS = (1, 5)
RECALL_THRESHOLDS = (0.1, 0.3, 0.5, 0.7)
MAP_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))
MAP_WINDOW_COUNT = 10


@attrs.frozen(eq=False)
class Windows:
    """The windows of all rows, concatenated instead of padded to the longest row."""

    values: Floats  # (W, 2 to 5) the first fields of `Moment`: start, end, score, ...
    rows: Indices  # (W,) each window's row index, ascending
    row_count: int

    @classmethod
    def from_counts(cls, values: Floats, counts: Indices) -> Self:
        return cls(values, np.repeat(np.arange(len(counts)), counts), len(counts))

    def get_offsets(self) -> Indices:
        """Return the (N,) index of each row's first window."""
        return np.searchsorted(self.rows, np.arange(self.row_count))

    def select_windows(self, index: Indices) -> Self:
        return attrs.evolve(self, values=self.values[index], rows=self.rows[index])

    def clip_to_durations(self, durations: Floats) -> Self:
        values = self.values.copy()
        values[:, :2] = values[:, :2].clip(0, durations[self.rows, None])
        return attrs.evolve(self, values=values)

    def get_top_k(self, k: int) -> Floats:
        """Return (N, k, 3) predictions, padded with empty windows that are scored -inf."""
        top_windows = np.zeros((self.row_count, k, 3))
        top_windows[..., 2] = -np.inf
        rank = np.arange(len(self.rows)) - self.get_offsets()[self.rows]
        is_top_k = rank < k
        top_windows[self.rows[is_top_k], rank[is_top_k]] = self.values[is_top_k, :3]
        return top_windows


def compute_iou(windows: Floats, other_windows: Floats) -> Floats:
    """Return the IoU of (..., 2) windows, broadcast. It is 0 if either is empty or reversed."""
    intersection = np.minimum(windows[..., 1], other_windows[..., 1]) - np.maximum(
        windows[..., 0], other_windows[..., 0]
    )
    union = np.maximum(windows[..., 1], other_windows[..., 1]) - np.minimum(
        windows[..., 0], other_windows[..., 0]
    )
    ious: Floats = np.divide(
        intersection, union, out=np.zeros_like(intersection), where=intersection > 0
    )
    return ious


def reaches_threshold(ious: Floats, threshold: float, strict: bool) -> Bools:
    return ious > threshold if strict else ious >= threshold


def apply_nms(predicted_windows: Windows, threshold: float, max_count: int) -> Windows:
    """Keep up to `max_count` windows per row by greedy NMS, which suppresses IoU > `threshold`."""
    sorted_windows = predicted_windows.select_windows(
        np.lexsort((-predicted_windows.values[:, 2], predicted_windows.rows))
    )
    remaining_indices, selected_indices = np.arange(len(sorted_windows.rows)), []
    for _ in range(max_count):
        is_row_best = np.diff(sorted_windows.rows[remaining_indices], prepend=-1) != 0
        selected_indices.append(best_indices := remaining_indices[is_row_best])
        best_windows = sorted_windows.values[best_indices[is_row_best.cumsum() - 1]]
        overlaps = compute_iou(sorted_windows.values[remaining_indices], best_windows)
        remaining_indices = remaining_indices[~is_row_best & (overlaps <= threshold)]
    return sorted_windows.select_windows(np.sort(np.concatenate(selected_indices)))


def compute_best_ious(top_windows: Floats, labels: Windows) -> Floats:
    """Return the (N, K) maximum IoU of (N, K, 3) `top_windows` over each row's labels."""
    offsets = labels.get_offsets()
    ious_by_rank = (
        compute_iou(top_windows[labels.rows, rank], labels.values)
        for rank in range(top_windows.shape[1])
    )
    return np.stack([np.maximum.reduceat(ious, offsets) for ious in ious_by_rank], axis=1)


def compute_average_precisions(top_windows: Floats, labels: Windows, strict: bool) -> Floats:
    """Return the mean over rows of the interpolated AP, for each of `MAP_THRESHOLDS`.

    In order of score, each of the (N, K, 3) predictions matches its row's unmatched label of the
    highest IoU, if that reaches the threshold. Ties go to the last label, as in Moment-DETR.
    """
    order = np.argsort(-top_windows[..., 2], axis=1, kind="stable")
    ious = [
        compute_iou(top_windows[labels.rows, rank_indices[labels.rows]], labels.values)
        for rank_indices in order.T
    ]
    label_counts = np.bincount(labels.rows, minlength=labels.row_count)
    mean_precisions = []
    for threshold in MAP_THRESHOLDS:
        is_unmatched = np.ones(len(labels.rows), bool)
        hits = np.zeros((len(ious), labels.row_count), bool)
        for rank, overlaps in enumerate(ious):
            is_hit = reaches_threshold(overlaps, threshold, strict)
            candidates = np.flatnonzero(is_unmatched & is_hit)
            candidates = candidates[np.lexsort((overlaps[candidates], labels.rows[candidates]))]
            matched_indices = candidates[np.diff(labels.rows[candidates], append=-1) != 0]
            is_unmatched[matched_indices] = False
            hits[rank, labels.rows[matched_indices]] = True
        precision = hits.cumsum(axis=0) / np.arange(1, len(ious) + 1)[:, None]
        envelope = np.maximum.accumulate(precision[::-1], axis=0)[::-1]
        mean_precisions.append(((envelope * hits).sum(axis=0) / label_counts).mean())
    return np.array(mean_precisions)


def compute_standard_metrics(
    predicted_windows: Windows, labels: Windows, strict: bool
) -> tuple[dict[str, float], Floats]:
    """Return the standard metrics as percentages, and the (N,) IoU of each row's top window."""
    top_windows = predicted_windows.get_top_k(MAP_WINDOW_COUNT)
    ious = compute_best_ious(top_windows[:, : max(RECALL_RANKS)], labels)
    fractions = {
        f"R{rank}@{threshold}": reaches_threshold(ious[:, :rank], threshold, strict).any(1).mean()
        for rank in RECALL_RANKS
        for threshold in RECALL_THRESHOLDS
    }
    precisions = compute_average_precisions(top_windows, labels, strict)
    fractions |= {"mIoU": ious[:, 0].mean(), "mAP": precisions.mean()}
    fractions |= {f"mAP@{iou}": precisions[MAP_THRESHOLDS.index(iou)] for iou in (0.5, 0.75)}
    return {name: 100 * float(fraction) for name, fraction in fractions.items()}, ious[:, 0].copy()
