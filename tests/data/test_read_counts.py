"""How often each video is read."""

from collections import Counter

import attrs
import pytest

from selftrain import GroundingDataset, compare
from selftrain.data import batching
from selftrain.data.metadata import scan_dataset
from selftrain.io.features.streams import Stream
from tests.toys import Toy, create_toy_data, fit_toy_model, has_equal_weights

TRAIN, TEST = create_toy_data()


@pytest.fixture
def read_counts(monkeypatch):
    counts, original_read = Counter(), Stream.read

    def read_and_count(stream, video):
        counts[video] += 1
        return original_read(stream, video)

    monkeypatch.setattr(Stream, "read", read_and_count)
    return counts


def test_training_reads_each_cached_video_once(read_counts):
    model = fit_toy_model(TRAIN, recipe="backbone", epochs=2)
    assert read_counts == Counter({row.video for row in TRAIN.annotations.rows})
    assert scan_dataset(TRAIN).fingerprint.items() <= model.record["data"].items()


def test_uncached_videos_are_reread_and_produce_equal_weights(read_counts, monkeypatch):
    cached_model = fit_toy_model(TRAIN, recipe="backbone", epochs=2)
    first_video = TRAIN.annotations.rows[0].video
    monkeypatch.setattr(batching, "CACHE_BYTES", TRAIN.frames(first_video).nbytes)
    read_counts.clear()
    assert has_equal_weights(fit_toy_model(TRAIN, recipe="backbone", epochs=2), cached_model)
    assert [video for video, count in read_counts.items() if count == 1] == [first_video]


def test_duration_from_feature_rate_reads_each_video_once(read_counts):
    rows = [attrs.evolve(row, duration=None) for row in TEST.annotations.rows]
    data = GroundingDataset(rows, TEST.features, seconds_per_feature=2)
    durations = [data.duration(row_index) for row_index in range(len(rows))]
    assert set(read_counts.values()) == {1}
    assert durations == [2 * row.duration for row in TEST.annotations.rows]


def test_compare_validates_and_hashes_test_videos_in_one_read(read_counts, tmp_path):
    compare(TRAIN, TEST, tmp_path, backbones=[Toy], recipes="backbone", seeds=1, epochs=1)
    # The other two reads are the run's predictions on the matched and the substituted videos.
    assert {read_counts[row.video] for row in TEST.annotations.rows} == {3}
