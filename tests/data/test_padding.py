"""The cost of a batch is proportional to its data when video lengths are mixed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain import GroundingDataset
from selftrain.data.preprocessing import Preparation
from selftrain.data.samplers import split_by_length
from tests.toys import create_toy_data, fit_toy_model


@given(st.lists(st.sampled_from([1, 10, 30, 1000, 30_000]), min_size=1, max_size=64))
def test_split_keeps_every_row_and_bounds_padding(lengths):
    frame_counts = np.array(lengths)
    sub_batches = split_by_length(range(len(frame_counts)), frame_counts)
    assert sorted(row for sub_batch in sub_batches for row in sub_batch) == list(
        range(len(frame_counts))
    )
    for sub_batch in sub_batches:
        assert len(sub_batch) * frame_counts[sub_batch].max() <= max(
            4 * frame_counts[sub_batch].sum(), 8192
        )
    assert all(len(sub_batch) >= 4 for sub_batch in sub_batches[:-1])


def test_batch_of_similar_lengths_is_unchanged():
    assert split_by_length([2, 0, 1], np.array([3000, 9000, 5000])) == [[2, 0, 1]]


@pytest.mark.parametrize("backbone", ["match", "cpl"])
def test_long_video_is_batched_with_at_most_three_short_videos(monkeypatch, backbone):
    short_dataset = create_toy_data()[0]
    rows = [{"vid": row.video, "query": row.sentence} for row in short_dataset.annotations.rows]
    arrays = {row["vid"]: short_dataset.frames(row["vid"]) for row in rows}
    arrays["long"] = np.random.default_rng(0).standard_normal((5000, 32))
    rows = [row | {"duration": 30} for row in (*rows * 3, {"vid": "long", "query": "a man"})]
    dataset, shapes, original_collate_batch = (
        GroundingDataset(rows, arrays),
        [],
        Preparation.collate_batch,
    )

    def record_shape(*arguments, **keywords):
        batch = original_collate_batch(*arguments, **keywords)
        shapes.append(batch.frame_mask.shape)
        return batch

    monkeypatch.setattr(Preparation, "collate_batch", record_shape)
    model = fit_toy_model(dataset, backbone=backbone, recipe="guided", batch_size=32)
    assert len(model.predict_dataset(dataset)) == 37
    assert 0 < max(size for size, length in shapes if length > 1000) <= 4
