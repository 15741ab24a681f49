"""A video's duration is resolved from all its sources, and conflicts are errors."""

import json
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain import Convention, GroundingDataset, InputError, read_annotations, score
from selftrain.data.adapters import convert_to_grounding_dataset
from selftrain.io.dataset_validation import validate_dataset
from selftrain.io.durations import DurationCandidate

FEATURES = {"a": np.random.default_rng(0).normal(size=(38, 4))}
ROW = {"video": "a", "sentence": "a door opens"}


def write_extracted_store(path, duration):
    with h5py.File(path, "w") as file:
        file.attrs["selftrain"] = np.bytes_(json.dumps({"model": "m", "fps": 1.0}))
        file["a"] = np.resize(FEATURES["a"], (round(duration), 4))
        file["a"].attrs["duration"] = duration
    return path


@pytest.mark.parametrize(
    ("content", "expected_window"),
    [
        (json.dumps(ROW | {"start": 22, "end": 29, "duration": 7}), (22, 29)),
        (json.dumps([ROW | {"relevant_windows": [[22, 29.4]], "duration": 7}]), (22, 29.4)),
        (json.dumps(ROW | {"start": 0, "end": 7, "duration": 7}), (0, 7)),
        (json.dumps(ROW | {"start": 22, "length": 7}), (22, 29)),
        (json.dumps([["a", 7, [22, 29], "a door opens"]]), (22, 29)),
        ("video,sentence,start,duration\na,x,22,7\n", (22, 29)),
        ("video,sentence,start,duration\na,x,3,7\na,y,1,4\n", (3, 10)),
        ("video,sentence,start,duration\na,x,1,7\na,y,,4\n", (1, 8)),
        ("video;sentence;start (s);duration_ms\na;x;22,5;7000\n", (22.5, 29.5)),
        ("video,sentence,start,duration,video_duration\na,x,22,7,38\n", (22, 29)),
        ("video,sentence,start,segment_length,duration\na,x,22,7,38\n", (22, 29)),
        ("video,sentence,start,end,duration\na,x,22,29,7\na,y,9,14,5\na,z,30,33,13\n", (22, 29)),
    ],
)
def test_moment_length_is_not_used_as_the_video_duration(write_file, content, expected_window):
    dataset = GroundingDataset(write_file(content), FEATURES, durations={"a": 38})

    assert set(dataset.durations()) == {38}
    assert dataset.annotations.rows[0].windows == (expected_window,)


@given(st.lists(st.tuples(st.integers(1000, 9000), st.integers(1, 999)), min_size=1, max_size=5))
def test_start_and_length_are_equivalent_to_start_and_end(
    write_file, centisecond_start_length_pairs
):
    rows_with_length = "".join(
        f"a,x,{start / 100},{length / 100}\n" for start, length in centisecond_start_length_pairs
    )
    rows_with_end = "".join(
        f"a,x,{start / 100},{(start + length) / 100}\n"
        for start, length in centisecond_start_length_pairs
    )

    actual = read_annotations(write_file("video,text,start,duration\n" + rows_with_length)).rows

    assert actual == read_annotations(write_file("video,text,start,end\n" + rows_with_end)).rows


def test_duration_shared_by_a_videos_rows_is_the_video_duration(write_file):
    path = write_file("video,sentence,start,duration\na,x,22,38\na,y,3,38\n")

    rows = read_annotations(path).rows

    assert [(row.duration, row.windows) for row in rows] == [(38, None)] * 2


@pytest.mark.parametrize(
    ("durations", "options", "message"),
    [
        ([7], {"durations": {"a.mp4": 38}}, "7 s in the annotations and 38 s in --durations"),
        ([7, 5], {}, "5 s in the annotations and 7 s in the annotations"),
        ([7], {"seconds_per_feature": 1}, "7 s in the annotations and 38 s in 38 rows"),
        ([38], {"durations": {"a": 40.1}}, "38 s in the annotations and 40.1 s"),
    ],
)
def test_conflicting_durations_are_rejected_for_prediction_only(durations, options, message):
    rows = [ROW | {"duration": duration} for duration in durations]

    with pytest.raises(InputError, match=f"'a' has conflicting durations: {message}"):
        GroundingDataset(rows, FEATURES, **options).duration(0)
    report = validate_dataset(rows, FEATURES, **options)
    assert (report.errors, report.counts["conflicting_durations"]) == ([], 1)


@pytest.mark.parametrize(("row_count", "listed_seconds"), [(380, 37.1), (38, 39.9), (19, 42)])
def test_rounding_and_two_feature_rows_are_tolerated(write_store, row_count, listed_seconds):
    features = write_store("flat", {"a": np.resize(FEATURES["a"], (row_count, 4))})

    dataset = GroundingDataset([ROW | {"duration": 38}], features, durations={"a": listed_seconds})

    assert dataset.duration(0) == 38


def test_recorded_duration_takes_precedence_only_within_the_tolerance(tmp_path):
    rows = [ROW | {"duration": 38}]
    intact_path = write_extracted_store(tmp_path / "intact.h5", 37.6)
    truncated_path = write_extracted_store(tmp_path / "truncated.h5", 22.8)

    assert GroundingDataset(rows, intact_path).duration(0) == 37.6
    with pytest.raises(InputError, match=r"22.8 s in .*truncated.h5 and 38 s .* truncated or"):
        GroundingDataset(rows, truncated_path).duration(0)
    assert "22.8 s" in validate_dataset(rows, truncated_path).errors[0]


def test_moment_length_in_a_custom_dataset_is_not_used_as_the_video_duration():
    items = [ROW | {"frames": FEATURES["a"], "start": 22, "end": 29, "duration": 7}]

    with pytest.raises(InputError, match="'a' has no duration"):
        convert_to_grounding_dataset(items).duration(0)


def test_clipping_rejects_conflicting_durations():
    rows = read_annotations([ROW | {"start": 2, "end": 29, "duration": 7}], durations={"a": 38})
    predictions = [{"qid": 0, "pred_relevant_windows": [[2, 29, 1]]}]

    assert score(predictions, rows)["mIoU"] == 100
    with pytest.raises(InputError, match="conflicting durations"):
        score(predictions, rows, Convention(clip_labels=True))


def test_rounded_feature_rate_does_not_conflict_with_a_long_video():
    rows = [{"vid": "a", "query": "x", "duration": 600}]
    arrays = {"a": np.arange(1125.0)[:, None]}  # 16 frames per row at 30 fps

    assert GroundingDataset(rows, arrays, seconds_per_feature=0.53).duration(0) == 600
    with pytest.raises(InputError, match="conflicting durations"):
        GroundingDataset(rows, arrays, seconds_per_feature=0.5).duration(0)


def test_conflicting_durations_of_one_video_are_resolved_in_linear_time(monkeypatch):
    rows = [ROW | {"duration": 1 + index / 10} for index in range(100)]
    dataset = GroundingDataset(rows, FEATURES)
    create_candidate = Mock(wraps=DurationCandidate)
    monkeypatch.setattr("selftrain.io.durations.DurationCandidate", create_candidate)

    for index in range(len(rows)):
        with pytest.raises(InputError, match=r"conflicting durations: 1 s .* and 10\.9 s"):
            dataset.duration(index)

    assert create_candidate.call_count <= 3 * len(rows)
