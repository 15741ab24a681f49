"""The normalization statistics are exact on clean data and ignore outlier frames."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain.data.metadata import FeatureStatistics


def accumulate_statistics(videos):
    statistics = FeatureStatistics()
    for index, frames in enumerate(videos):
        statistics.add_video(str(index), frames.astype(np.float32))
    return np.stack([statistics.mean, statistics.std])


def compute_expected_statistics(frames):
    frames = frames.astype(np.float32).astype(np.float64)
    return np.stack([frames.mean(axis=0), frames.std(axis=0)])


@given(st.integers(0, 99), st.sampled_from([1e-20, 1, 1e20]), st.floats(0, 0.95))
def test_statistics_are_exact_for_sparse_features_with_zero_rows(seed, scale, zero_fraction):
    rng = np.random.default_rng(seed)
    frames = scale * rng.standard_normal((400, 32)).clip(min=0.0)
    frames[rng.random(400) < zero_fraction] = 0
    np.testing.assert_allclose(
        accumulate_statistics(np.split(frames, 8)), compute_expected_statistics(frames)
    )


@pytest.mark.parametrize("outlier_value", [100, 65504, -3e38])
@pytest.mark.parametrize("outlier_count", [1, 30])
def test_outlier_rows_are_excluded(outlier_value, outlier_count):
    frames = np.random.default_rng(0).standard_normal((400, 32))
    frames[:outlier_count] = outlier_value
    actual = accumulate_statistics(np.split(frames, 8))
    np.testing.assert_allclose(actual, compute_expected_statistics(frames[outlier_count:]))
