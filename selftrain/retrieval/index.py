"""An in-memory index of frames, which finds the occurrences of a sentence by a linear scan."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from selftrain.core.presence import (
    WINDOW_RADIUS,
    NullDistribution,
    NullModel,
    compute_inverse_norms,
    sum_windows,
)

_BLOCK_ROW_COUNT = 64
_TRANSPOSED_BLOCK_COUNT = 64  # per copy, which bounds the temporary memory
CHUNK_ROW_COUNT = 512  # rows processed at once in float32
_MAX_SEGMENT_ROW_COUNT = 128
_MAX_NULL_SEGMENT_COUNT = 256


@attrs.frozen(eq=False)
class Occurrence:
    """A run of rows of one video that are similar to a sentence.

    Attributes:
        score: The z-score.
        start, end: Row indices in the video; `end` is exclusive.
        similarities: (T,) the similarity of the video's rows; -inf where a row is zero.
        similarity_threshold: The similarity that delimits the run.
    """

    score: float
    video_index: int
    start: int
    end: int
    similarities: NDArray[np.float32]
    similarity_threshold: float


class FrameIndex:
    """The L2-normalized frames of V videos, in float16.

    Videos are divided into segments of up to 128 rows. A segment is one trial of the presence
    test, so the correction for a corpus's size counts hours as well as files.

    Args:
        chunks: The preprocessed frames of all videos in order, as (n, D) tensors.
        row_counts: The number of rows of each video.
        null_model: The unrelated sentences that calibrate the scores.
    """

    def __init__(
        self, chunks: Iterable[Tensor], row_counts: Sequence[int], null_model: NullModel
    ) -> None:
        self.row_counts, self._null_model = row_counts, null_model
        # Zero rows between videos keep a window from spanning two of them.
        self._video_row_offsets = np.cumsum([0, *(count + WINDOW_RADIUS for count in row_counts)])
        block_count = -(-int(self._video_row_offsets[-1]) // _BLOCK_ROW_COUNT)
        feature_dim = len(null_model.center)
        rows = torch.zeros(block_count * _BLOCK_ROW_COUNT, feature_dim, dtype=torch.float16)
        is_visible = torch.zeros(len(rows), dtype=torch.bool)
        video_indices = torch.repeat_interleave(torch.tensor(row_counts))
        row_indices = torch.arange(len(video_indices)) + WINDOW_RADIUS * video_indices
        for chunk in chunks:
            chunk_indices, row_indices = row_indices[: len(chunk)], row_indices[len(chunk) :]
            rows.index_copy_(0, chunk_indices, chunk.half())
            is_visible[chunk_indices] = chunk.abs().amax(dim=1) > 0
        self._inverse_norms = _compute_inverse_norms_in_chunks(rows)
        visible_mask = is_visible.numpy()
        self._invisible_rows = np.flatnonzero(~visible_mask)

        segments = [
            (index, offset + start, offset + end)
            for index, (offset, count) in enumerate(
                zip(self._video_row_offsets, row_counts, strict=False)
            )
            for start, end in _split_into_segments(count)
            if visible_mask[offset + start : offset + end].any()
        ]
        self._segments = np.array(segments, np.int64).reshape(-1, 3)
        self._null_distribution = self._fit_null_distribution(rows, is_visible, null_model)

        # Each block is stored as (D, 64). See `_compute_similarity`.
        for block_group in rows.view(block_count, _BLOCK_ROW_COUNT, -1).split(
            _TRANSPOSED_BLOCK_COUNT
        ):
            block_group.view(len(block_group), feature_dim, -1).copy_(block_group.mT.clone())
        self._blocks = rows.view(block_count, feature_dim, _BLOCK_ROW_COUNT)
        self._bag_indices = torch.arange(block_count * feature_dim, dtype=torch.int32)

    def _fit_null_distribution(
        self, rows: Tensor, is_visible: Tensor, null_model: NullModel
    ) -> NullDistribution:
        stride = len(self._segments) // _MAX_NULL_SEGMENT_COUNT + 1
        peaks = [
            null_model.compute_peaks(
                rows[None, start:end].float(),
                is_visible[None, start:end],
                null_model.sentence_embeddings,
            )[0]
            for _, start, end in self._segments[::stride].tolist()
        ]
        return NullDistribution.from_peaks(torch.cat(peaks or [torch.zeros(1, 3)]))

    def select_segments(self, search_mask: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Return the indices of the segments of the videos where the (V,) mask is True."""
        return np.flatnonzero(search_mask[self._segments[:, 0]])

    def read_frames(self, video_index: int, start: int, end: int) -> Tensor:
        """Return the (end - start, D) float32 rows of a video."""
        first_block, skipped_count = divmod(
            self._video_row_offsets[video_index] + start, _BLOCK_ROW_COUNT
        )
        block_count = -(-(skipped_count + end - start) // _BLOCK_ROW_COUNT)
        blocks = self._blocks[first_block : first_block + block_count]
        return blocks.mT.flatten(0, 1)[skipped_count : skipped_count + end - start].float()

    def _compute_similarity(self, sentence_embedding: Tensor) -> Tensor:
        """Return the (N,) dot products of all rows with a (D,) embedding.

        The scan is limited by memory bandwidth. As a weighted sum of each block's D rows, it takes
        0.4 times as long as a float32 matrix product, and `torch.mv` in float16 0.75 times.
        """
        block_count = len(self._blocks)
        products = functional.embedding_bag(
            self._bag_indices.view(block_count, -1),
            self._blocks.flatten(0, 1),
            mode="sum",
            per_sample_weights=sentence_embedding.half().repeat(block_count, 1),
        )
        return products.flatten().float()

    def find_occurrences(
        self, sentence_embedding: Tensor, segment_indices: NDArray[np.intp]
    ) -> Iterator[Occurrence]:
        """Lazily yield the disjoint occurrences of a (D,) embedding, by descending z-score.

        An occurrence has the score of the rows of its segment that belong to no better one.
        """
        if not len(segment_indices) or not sentence_embedding.any():
            return
        sentence_embedding = self._null_model.reduce_hubness(sentence_embedding)
        window_sums = torch.stack(
            sum_windows(self._compute_similarity(sentence_embedding)[:, None])
        )[..., 0]
        window_similarities = (
            window_sums.mul_(self._inverse_norms)
            .sub_(sentence_embedding @ self._null_model.center)
            .numpy()
        )
        window_similarities[:, self._invisible_rows] = -np.inf
        peaks = np.maximum.reduceat(window_similarities, self._segments[:, 1], axis=1)[
            :, segment_indices
        ]
        scores = self._null_distribution.standardize_peaks(torch.from_numpy(peaks).T).numpy()
        is_assigned = np.zeros(window_similarities.shape[1], bool)
        min_drop = float(self._null_distribution.std[0, 0])
        segment_heap = list(zip((-scores).tolist(), segment_indices.tolist(), strict=True))
        heapq.heapify(segment_heap)
        while segment_heap:
            negative_score, segment_index = heapq.heappop(segment_heap)
            video_index, start, end = self._segments[segment_index].tolist()
            if is_assigned[start:end].any():  # the score is stale, and an upper bound
                score = self._score_rows(
                    window_similarities[:, start:end][:, ~is_assigned[start:end]]
                )
                if score < -negative_score:
                    if score > -np.inf:
                        heapq.heappush(segment_heap, (-score, segment_index))
                    continue
            heapq.heappush(segment_heap, (negative_score, segment_index))
            offset = int(self._video_row_offsets[video_index])
            video_rows = slice(offset, offset + self.row_counts[video_index])
            video_similarities = window_similarities[0, video_rows]
            unassigned_similarities = np.where(
                is_assigned[start:end], -np.inf, window_similarities[0, start:end]
            )
            peak_row = start - offset + int(unassigned_similarities.argmax())
            start, end, threshold = _find_run_around_peak(video_similarities, peak_row, min_drop)
            is_run_assigned = is_assigned[video_rows][start:end]
            if not is_run_assigned.any():  # otherwise it only extends an earlier occurrence
                yield Occurrence(
                    -negative_score, video_index, start, end, video_similarities, threshold
                )
            is_run_assigned[:] = True

    def _score_rows(self, window_similarities: NDArray[np.float32]) -> float:
        """Return the z-score of (3, n) window similarities. Assigned neighbors cannot raise it."""
        peaks = window_similarities.max(axis=1, initial=-np.inf)
        return float(
            self._null_distribution.standardize_peaks(torch.from_numpy(np.minimum(peaks, peaks[0])))
        )


def _find_run_around_peak(
    similarities: NDArray[np.float32], peak_row: int, min_drop: float
) -> tuple[int, int, float]:
    """Return the start, end and threshold of the run around a peak. One-row gaps are bridged.

    The threshold is halfway down to the lower quartile, and at least `min_drop` below the peak.
    """
    finite_similarities = similarities[np.isfinite(similarities)]
    peak_similarity, quartile_index = float(similarities[peak_row]), len(finite_similarities) // 4
    lower_quartile = float(np.partition(finite_similarities, quartile_index)[quartile_index])
    threshold = peak_similarity - max((peak_similarity - lower_quartile) / 2, min_drop)
    is_gap = np.concatenate([[True], similarities < threshold, [True]])
    is_gap[1:-1] &= is_gap[:-2] | is_gap[2:]
    gap_rows = np.flatnonzero(is_gap) - 1
    gap_index = np.searchsorted(gap_rows, peak_row)
    return int(gap_rows[gap_index - 1]) + 1, int(gap_rows[gap_index]), threshold


def _compute_inverse_norms_in_chunks(rows: Tensor) -> Tensor:
    result = torch.empty(3, len(rows))  # a list of small tensors would fragment the heap
    for start in range(0, len(rows), CHUNK_ROW_COUNT):
        margin = min(start, WINDOW_RADIUS)
        chunk = rows[start - margin : start + CHUNK_ROW_COUNT + WINDOW_RADIUS].float()
        inverse_norms = compute_inverse_norms(chunk)[:, margin : margin + CHUNK_ROW_COUNT]
        result[:, start : start + CHUNK_ROW_COUNT] = inverse_norms
    return result


def _split_into_segments(row_count: int) -> Iterator[tuple[int, int]]:
    segment_count = -(-row_count // _MAX_SEGMENT_ROW_COUNT)
    return itertools.pairwise(row_count * i // segment_count for i in range(segment_count + 1))
