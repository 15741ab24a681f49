import json
import multiprocessing
import pickle
import tracemalloc
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from selftrain import InputError, open_features
from selftrain.io.features import convert_to_frames, hdf5


def create_frames(row_count, feature_dim=3, start=0):
    return np.arange(start, start + row_count * feature_dim, dtype=np.float32).reshape(
        row_count, feature_dim
    )


def test_arrays_round_trip_in_every_layout(write_store, store_layout):
    arrays = {
        "00607": create_frames(1),
        "-x_60.0_210.0": create_frames(2),
        "v_v_a": create_frames(5),
        "d/é": create_frames(3),
    }

    features = open_features(write_store(store_layout, arrays))

    assert features.widths == (3,)
    assert "607" not in features
    for reader in (features, pickle.loads(pickle.dumps(features))):
        for video, array in arrays.items():
            assert_array_equal(reader.read(video), array, strict=True)


@pytest.mark.parametrize("layout", ["flat", "npy", "npz"])
@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "i1", "u1", ">i8", "?"])
def test_numeric_dtypes_are_converted_to_float32(write_store, layout, dtype):
    array = np.asfortranarray(create_frames(4).astype(dtype))

    actual = open_features(write_store(layout, {"a": array})).read("a")

    assert_array_equal(actual, array.astype(np.float32), strict=True)


@pytest.mark.parametrize("shape", [(4, 1, 3), (4, 1, 1, 3), (4, 3, 1, 1), (1, 4, 3)])
def test_singleton_axes_are_squeezed(shape):
    tensor = torch.arange(12).reshape(shape).bfloat16().requires_grad_()

    assert_array_equal(convert_to_frames(tensor, "x"), create_frames(4), strict=True)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(3), r"shape \(3,\)"),
        (np.zeros((2, 10, 3)), "Save it as"),
        (np.zeros((0, 3)), "is empty"),
        (np.array([[0, 1], [np.nan, 0]]), "nan at row 1, column 0"),
        (np.array([[0, -np.inf]], "f2"), "-inf at row 0, column 1"),
        (np.array([[1e39, 0]]), "1e.39 at row 0, column 0. The value overflows float32"),
        (np.zeros((2, 2), complex), "not real numbers"),
        ([["a"]], "not real numbers"),
        ([[1], [1, 2]], "not an array"),
        (torch.zeros(1, 1).expand(10**6, 10**4), "above the limit"),
    ],
)
def test_invalid_array_is_rejected(array, message):
    with pytest.raises(InputError, match=f"^clip .*{message}"):
        convert_to_frames(array, "clip")


def test_read_returns_copy_of_in_memory_array():
    array = create_frames(2)

    open_features({7: array}).read("7")[:] = -1

    assert_array_equal(array, create_frames(2))


@pytest.mark.parametrize(
    ("requested_id", "stored_ids", "expected_id"),
    [
        ("a", ["a", "v_a", "a.mp4"], "a"),
        ("a", ["v_a", "v_v_a"], "v_a"),
        ("v_v_a", ["a", "v_a"], "v_a"),
        ("s1.avi", ["s1", "s1.mp4"], "s1"),
        ("a_6.0", ["a_6", "a_6.0.MP4"], "a_6.0.MP4"),
        ("v_a", ["a.mp4"], "a.mp4"),
        ("clip.TS", ["clip"], "clip"),
        ("day 1\\caf\xe9.MOV", ["day 1/cafe\u0301"], "day 1/cafe\u0301"),
    ],
)
def test_lookup_prefers_exact_id_then_nearest_alias(
    write_store, requested_id, stored_ids, expected_id
):
    arrays = {video: create_frames(1, start=index) for index, video in enumerate(stored_ids)}

    assert_array_equal(
        open_features(write_store("flat", arrays)).read(requested_id), arrays[expected_id]
    )


@pytest.mark.parametrize("requested_id", ["v_v_b", "B", "b.txt", "s.avi", "s.mp4.mp4.mp4"])
def test_lookup_rejects_ids_that_are_not_aliases(requested_id):
    with pytest.raises(InputError, match=r"lacks the video .* Stored ids include 'b', 's.mp4'"):
        open_features({"b": create_frames(1), "s.mp4": create_frames(1)}).read(requested_id)


def test_ambiguous_id_is_rejected(write_store):
    directory = write_store(
        "npy", {"v_a": create_frames(1), "a.mp4": create_frames(1), "b": create_frames(1)}
    )
    write_store("pt", {"b": create_frames(1)})
    features = open_features(directory)

    with pytest.raises(InputError, match=r"'a' is ambiguous.*'a.mp4', 'v_a'"):
        features.read("a")
    with pytest.raises(InputError, match=r"'b' is ambiguous.*'b.npy', 'b.pt'"):
        features.read("b")


def test_dimension_mismatch_error_names_both_videos(write_store, store_layout):
    features = open_features(
        write_store(store_layout, {"a": create_frames(2, 3), "b": create_frames(2, 4)})
    )

    with pytest.raises(InputError, match=r"'b.* has feature dimension 4, but 'a.* has 3"):
        features.read("b")


def test_streams_are_concatenated_only_when_lengths_are_within_tolerance(write_store):
    slowfast_path = write_store(
        "npz", {"a": create_frames(75, 2), "b": create_frames(75, 2)}, "slow"
    )
    clip_path = write_store(
        "flat",
        {"v_a": create_frames(73), "v_b": create_frames(150), "c": create_frames(1)},
        "clip.h5",
    )

    features = open_features([slowfast_path, clip_path])

    assert (features.widths, features.stream_names) == ((2, 3), ("slow", "clip.h5"))
    assert_array_equal(features.read("a"), np.hstack([create_frames(73, 2), create_frames(73)]))
    assert "c" not in features
    with pytest.raises(InputError, match="'b': the streams have 75 and 150 rows"):
        features.read("b")


def test_extracted_store_exposes_extractor_durations_and_renamed_ids(write_store):
    path = write_store("flat", {"day 1/clip": create_frames(2), "0001": create_frames(3)})
    with h5py.File(path, "a") as file:
        file.attrs["selftrain"] = np.bytes_(json.dumps({"format": 1, "fps": 2}))
        file["day 1/clip"].attrs["duration"] = 1.25
        file["0001"].attrs["id"] = np.bytes_("a//b")

    features = open_features(path)

    assert features.extractor == {"format": 1, "fps": 2}
    assert (
        features.get_recorded_duration("day 1/clip.mp4"),
        features.get_recorded_duration("a//b"),
    ) == (1.25, None)
    assert_array_equal(features.read("a//b"), create_frames(3))
    assert "0001" not in features
    assert "day 1" not in features


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("layout", ["flat", "archive"])
def test_forked_workers_read_concurrently_with_parent(write_store, layout):
    arrays = {str(video): create_frames(40, 64, video) for video in range(40)}
    features = open_features(write_store(layout, arrays))

    def verify_all_videos():
        for video, array in arrays.items():
            assert_array_equal(features.read(video), array)

    workers = [
        multiprocessing.get_context("fork").Process(target=verify_all_videos) for _ in range(2)
    ]
    for worker in workers:
        worker.start()
    verify_all_videos()
    for worker in workers:
        worker.join()

    assert [worker.exitcode for worker in workers] == [0, 0]


def test_terabyte_store_is_read_with_bounded_memory(tmp_path):
    with h5py.File(tmp_path / "terabyte.h5", "w") as file:
        file["a"] = create_frames(2, 1024)
        for video in range(2500):  # declared but never written, so they use no disk space
            file.create_dataset(f"v{video}", (100_000, 1024), "f4")

    tracemalloc.start()
    actual = open_features(tmp_path / "terabyte.h5").read("a")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert_array_equal(actual, create_frames(2, 1024))
    assert peak_bytes < 2**21


def test_transcript_lookups_list_the_speech_arrays_once(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "features.h5", "w") as file:
        for group, video in ((file, "silent"), (file.create_group(hdf5.SPEECH_GROUP), "spoken")):
            group.attrs["selftrain"] = np.bytes_(json.dumps({"fps": 1}))
            group[video] = create_frames(2)
    features = open_features(tmp_path / "features.h5")
    monkeypatch.setattr(hdf5, "walk_arrays", walk_arrays := Mock(wraps=hdf5.walk_arrays))

    assert [features.get_transcript("silent", 0, 1) for _ in range(3)] == [""] * 3
    assert walk_arrays.call_count == 1
