"""Videos padded to a common length are read as if unpadded, and transposed ones are reported."""

import hashlib

import attrs
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from selftrain import GroundingDataset, InputError
from selftrain.data.adapters import convert_to_grounding_dataset
from selftrain.io.dataset_validation import validate_dataset
from selftrain.io.features.unpadding import remove_padding_at_rate
from selftrain.training.data_module import load_training_data
from tests.toys import EventRecorder, create_toy_data, fit_toy_model, has_equal_weights

TRAIN, TEST = create_toy_data()
ROWS = TRAIN.annotations.rows
ARRAYS = {row.video: TRAIN.frames(row.video) for row in ROWS}
MAX_ROW_COUNT = max(map(len, ARRAYS.values()))
PADDING_FUNCTIONS = {
    "zeros": lambda frames: np.pad(frames, ((0, 128 - len(frames)), (0, 0))),
    "last row": lambda frames: np.pad(frames, ((0, 128 - len(frames)), (0, 0)), "edge"),
    "to the longest": lambda frames: np.pad(frames, ((0, MAX_ROW_COUNT - len(frames)), (0, 0))),
    "minus one": lambda frames: np.pad(frames, ((0, 64 - len(frames)), (0, 0)), constant_values=-1),
    "leading zeros": lambda frames: np.pad(frames, ((128 - len(frames), 0), (0, 0))),
    "looped": lambda frames: np.pad(frames, ((0, 128 - len(frames)), (0, 0)), "wrap"),
    "centered": lambda frames: np.pad(
        frames, (((128 - len(frames)) // 2, (129 - len(frames)) // 2), (0, 0))
    ),
}


def map_arrays(function, arrays=ARRAYS):
    return {video: function(frames) for video, frames in arrays.items()}


def assert_frames_equal(dataset, expected_arrays):
    for row in dataset.annotations.rows:
        np.testing.assert_array_equal(dataset.frames(row.video), expected_arrays[row.video])


def set_tail_to_zero(frames, fraction=0.3):
    return frames * (np.arange(len(frames)) < (1 - fraction) * len(frames))[:, None]


@pytest.mark.parametrize(
    "rows",
    [ROWS, ROWS[:1], [attrs.evolve(row, duration=None) for row in ROWS]],
    ids=["durations", "one video", "no durations"],
)
@pytest.mark.parametrize("padding_name", PADDING_FUNCTIONS)
def test_padding_is_removed(padding_name, rows):
    assert_frames_equal(GroundingDataset(rows, map_arrays(PADDING_FUNCTIONS[padding_name])), ARRAYS)


def test_padded_and_unpadded_data_produce_equal_weights_and_predictions(write_store):
    padded_arrays = map_arrays(PADDING_FUNCTIONS["zeros"])
    dataset = GroundingDataset(ROWS, write_store("flat", padded_arrays))
    items = [
        {
            "frames": padded_arrays[row.video],
            "query": row.sentence,
            "vid": row.video,
            "duration": row.duration,
        }
        for row in ROWS
    ]
    expected_model = fit_toy_model(TRAIN, rounds=0)

    for data in (dataset, items):
        assert has_equal_weights(fit_toy_model(data, rounds=0), expected_model)
        assert expected_model.predict_dataset(data) == expected_model.predict_dataset(TRAIN)


def test_predict_removes_padding_from_single_array():
    model, row = fit_toy_model(TRAIN, rounds=0), ROWS[0]
    frames = ARRAYS[row.video]
    expected = model.predict(frames, row.sentence, row.duration)

    for name in ("zeros", "last row", "minus one", "leading zeros", "centered", "looped"):
        assert (
            model.predict(PADDING_FUNCTIONS[name](frames), row.sentence, row.duration) == expected
        )


@pytest.mark.parametrize("repeat_count", [1, 3])
def test_zero_tail_of_single_array_is_kept_at_any_rate(repeat_count):
    frames = set_tail_to_zero(ARRAYS[ROWS[0].video]).repeat(repeat_count, axis=0)

    assert remove_padding_at_rate(frames, ROWS[0].duration, 1.0) is frames


@pytest.mark.parametrize("input_type", ["dataset", "items", "collate_fn"])
def test_format_1_run_resumes_on_the_padded_rows(input_type):
    padded_arrays = map_arrays(PADDING_FUNCTIONS["zeros"])
    data = dataset = GroundingDataset(ROWS, padded_arrays)
    if input_type == "items":
        data = [(padded_arrays[row.video], row.sentence) for row in ROWS]
    elif input_type == "collate_fn":
        data = DataLoader(dataset, collate_fn=list)
    record = {"data": {"preprocessing_version": 1}}

    training_data = load_training_data(
        data, None, torch.device("cpu"), None, None, 0, checkpoint_record=record
    )

    stored_bytes = b"".join(frames.tobytes() for frames in padded_arrays.values())
    assert training_data.fingerprint["features"] == hashlib.sha256(stored_bytes).hexdigest()[:16]
    assert_frames_equal(dataset, ARRAYS)


def test_zero_content_rows_before_padding_are_kept():
    arrays = map_arrays(lambda frames: frames * (np.arange(len(frames)) != 3)[:, None])
    arrays[ROWS[0].video] = set_tail_to_zero(arrays[ROWS[0].video])

    assert_frames_equal(
        GroundingDataset(ROWS, map_arrays(PADDING_FUNCTIONS["zeros"], arrays)), arrays
    )


def test_streams_are_unpadded_separately():
    dataset = GroundingDataset(ROWS, [map_arrays(PADDING_FUNCTIONS["last row"]), ARRAYS])

    assert_frames_equal(dataset, map_arrays(lambda frames: np.hstack([frames, frames])))


@pytest.mark.parametrize(
    "transform",
    [
        set_tail_to_zero,
        lambda frames: frames.repeat(10, axis=0),
        lambda frames: frames[np.linspace(0, len(frames) - 1, 256).round().astype(int)],
        lambda frames: np.tile(frames[:8], (4, 1)),
    ],
    ids=["zero tails", "repeated rows", "resampled", "periodic"],
)
def test_equal_rows_that_are_not_padding_are_kept(transform):
    arrays = map_arrays(transform)

    assert_frames_equal(GroundingDataset(ROWS, arrays), arrays)


def test_zero_tail_is_kept_when_durations_match_stored_length():
    padded_arrays = map_arrays(PADDING_FUNCTIONS["zeros"])
    rows = [attrs.evolve(row, duration=128) for row in ROWS]

    dataset = GroundingDataset(rows, padded_arrays)

    assert_frames_equal(dataset, padded_arrays)
    assert_frames_equal(
        convert_to_grounding_dataset(DataLoader(dataset, collate_fn=list)), padded_arrays
    )


def test_video_truncated_to_the_padded_length_is_rejected():
    arrays = map_arrays(PADDING_FUNCTIONS["zeros"]) | {
        "long": np.resize(ARRAYS[ROWS[0].video], (128, 32))
    }
    dataset = GroundingDataset([*ROWS, {"vid": "long", "query": "x", "duration": 200}], arrays)

    assert dataset.duration(0) == ROWS[0].duration
    with pytest.raises(InputError, match="has duration 200 s, but its 128 rows cover 128 s"):
        dataset.duration(len(ROWS))


def test_transposed_arrays_are_reported_by_check_and_by_training():
    arrays = map_arrays(lambda frames: frames[:20])
    transposed_arrays, event_recorder = map_arrays(np.transpose, arrays), EventRecorder()

    fit_toy_model(GroundingDataset(ROWS, transposed_arrays), plugins=[event_recorder], rounds=0)

    (warning,) = validate_dataset(ROWS, transposed_arrays).warnings
    assert "(D, T) instead of (T, D)" in warning
    assert warning in [message["text"] for message in event_recorder.get_events("message")]
    assert validate_dataset(ROWS, arrays).warnings == []
    with pytest.warns(UserWarning, match="transposed"):
        fit_toy_model([(transposed_arrays[row.video], row.sentence) for row in ROWS], rounds=0)


@pytest.mark.parametrize(
    "name", ["charades-clip", "charades-dense", "charades-large", "qvh-captions", "youcook2-speech"]
)
def test_real_features_are_neither_padded_nor_transposed(real_data_directory, name):
    report = validate_dataset(
        real_data_directory / name / "dev.jsonl", real_data_directory / name / "features.h5"
    )

    assert [
        warning for warning in report.warnings if "padded" in warning or "transposed" in warning
    ] == []
    assert report.counts["conflicting_durations"] == 0
