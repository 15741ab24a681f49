"""Two label-free tests of whether sentence vectors share the embedding space of the frames."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

type TextSpace = Literal["auto", "shared", "separate"]

# Standard scores. The null distribution of a peak is skewed, so its threshold is higher.
MIN_ALIGNMENT_SCORE = 3.0
MIN_PEAK_SCORE = 5.0

_MAX_SEGMENT_COUNT = 128
_MAX_PEAK_ROW_COUNT = 512
_NULL_SAMPLE_COUNT = 128


def compute_alignment_score(sentence_vectors: NDArray[np.float32], video_means: ArrayLike) -> float:
    """Test whether (N, E) sentence vectors are closer to their own (N, E) videos than to others.

    With C the cross-covariance of the centered unit vectors, trace(C) is the excess similarity of
    matching pairs. Under a random rotation of either space, it has mean 0 and standard deviation
    ||C||_F / sqrt(E), however well the sentences predict the videos. Returns the standard score.
    """
    covariance = _normalize_and_center(sentence_vectors).T @ _normalize_and_center(video_means)
    null_std = np.linalg.norm(covariance) / np.sqrt(len(covariance))
    return float(np.trace(covariance) / null_std) if null_std > 0 else 0.0


def compute_peak_score(
    sentence_vectors: NDArray[np.float32], segments: Sequence[NDArray[np.float32]]
) -> float:
    """Test whether (N, E) sentence vectors match a part of their own videos' (S, E) `segments`.

    The statistic is the sum over rows of the highest similarity to a segment, centered within its
    video. Its null distribution comes from random sign flips of the sentences' channels, which
    preserve each channel's variance and destroy a shared basis. Returns the standard score.
    """
    rows = range(0, len(sentence_vectors), -(-len(sentence_vectors) // _MAX_PEAK_ROW_COUNT))
    directions = _normalize_and_center(sentence_vectors).astype(np.float32)
    shape = _NULL_SAMPLE_COUNT + 1, sentence_vectors.shape[1]
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), shape)
    signs[0] = 1  # the observed statistic
    peak_sums = np.zeros(len(signs))
    for row in rows:
        centered_segments = _normalize_and_center(segments[row]).astype(np.float32)
        peak_sums += ((centered_segments * directions[row]) @ signs.T).max(axis=0)
    null_std = peak_sums[1:].std()
    return float((peak_sums[0] - peak_sums[1:].mean()) / null_std) if null_std > 1e-6 else 0.0


def pool_segments(frames: NDArray[np.float32]) -> NDArray[np.float32]:
    """Average (T, D) `frames` over at most 128 consecutive segments of nearly equal length."""
    segment_count = min(len(frames), _MAX_SEGMENT_COUNT)
    bounds = np.arange(segment_count + 1) * len(frames) // segment_count
    means: NDArray[np.float32] = np.add.reduceat(frames, bounds[:-1])
    means /= np.diff(bounds)[:, None]
    return means


def _normalize_and_center(vectors: ArrayLike) -> NDArray[np.float64]:
    unit_vectors = np.array(vectors, np.float64)
    unit_vectors /= np.linalg.norm(unit_vectors, axis=1, keepdims=True).clip(min=1e-30)
    centered_vectors: NDArray[np.float64] = unit_vectors - unit_vectors.mean(axis=0)
    return centered_vectors
