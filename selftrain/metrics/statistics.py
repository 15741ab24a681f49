"""A paired bootstrap over videos, since the sentences of one video are not independent."""

from collections.abc import Sequence

import numpy as np

from selftrain.metrics.functional import Floats

RESAMPLE_COUNT = 2000


def compute_bootstrap_intervals(differences: Floats, videos: Sequence[str]) -> Floats:
    """Return (G, 2) 95% percentile intervals of the column means, resampling by video.

    Args:
        differences: (rows, G). Each column is the per-row score difference of two models.
        videos: The video ID of each row.
    """
    index_by_video: dict[str, int] = {}
    indices = np.array([index_by_video.setdefault(video, len(index_by_video)) for video in videos])
    video_count, row_counts = len(index_by_video), np.bincount(indices)
    sums = np.zeros((video_count, differences.shape[1]))
    np.add.at(sums, indices, differences)
    rng = np.random.default_rng(0)
    means = np.empty((RESAMPLE_COUNT, differences.shape[1]))
    for mean in means:
        weights = np.bincount(rng.integers(video_count, size=video_count), minlength=video_count)
        mean[:] = weights @ sums / (weights @ row_counts)
    return np.percentile(means, [2.5, 97.5], axis=0).T
