"""Warnings and errors from prediction, evaluation and loading."""

import json
import warnings

import numpy as np
import pytest

from selftrain import Grounder, GroundingDataset, InputError, SelfTrainer
from selftrain.backbones import CNM, CPL, Match
from selftrain.data.synthetic import write_demo_data


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("demo")
    write_demo_data(data_directory, train_videos=6, test_videos=2)
    return data_directory


def open_dataset(data_directory, split):
    return GroundingDataset(data_directory / f"{split}.jsonl", data_directory / "features.h5")


def train_model(data_directory, backbone, epochs=1, validation=None):
    trainer = SelfTrainer(backbone, epochs=epochs, rounds=0, device="cpu", quiet=True)
    return trainer.fit(open_dataset(data_directory, "train"), validation)


def collect_warnings(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        function(*arguments)
    return [str(warning.message) for warning in caught_warnings]


def test_evaluate_counts_training_and_validation_videos(data_directory, tmp_path, cli):
    test_data, training_rows = (
        open_dataset(data_directory, "test"),
        open_dataset(data_directory, "train").annotations.rows,
    )
    train_model(data_directory, "match", 2, test_data).save(tmp_path / "model")
    model = Grounder.load(tmp_path / "model")
    assert "share 2 videos with the model's validation rows" in model.evaluate(test_data).notes[-1]
    videos = sorted({row.video for row in training_rows})[:3]
    assert videos[0] not in (tmp_path / "model/model.json").read_text()
    rows = [
        {"vid": video, "query": "a", "duration": 30, "relevant_windows": [[1, 5]]}
        for video in videos
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = [
        "--annotations",
        tmp_path / "rows.jsonl",
        "--features",
        data_directory / "features.h5",
    ]
    report = json.loads(cli("evaluate", tmp_path / "model", *arguments, "--json").stdout)
    assert "share 3 videos with the model's training rows" in report["notes"][-1]
    assert (report["model"], report["epoch"]) == (
        str(tmp_path / "model"),
        model.record["best_epoch"],
    )


def test_evaluate_reports_no_overlap_for_new_videos(data_directory):
    warning_messages = (
        train_model(data_directory, "match").evaluate(open_dataset(data_directory, "test")).notes
    )
    assert not [note for note in warning_messages if "share" in note]


def test_untrained_model_warns_until_it_is_trained(data_directory, tmp_path, cli):
    test_data = open_dataset(data_directory, "test")
    train_model(data_directory, train_model(data_directory, "match", epochs=0), epochs=0).save(
        tmp_path
    )
    arguments = [
        "--annotations",
        data_directory / "test.jsonl",
        "--features",
        data_directory / "features.h5",
    ]
    assert "Warning: The model is untrained" in cli("evaluate", tmp_path, *arguments).stderr
    trained_model = train_model(data_directory, Grounder.load(tmp_path))
    assert (
        collect_warnings(
            train_model(data_directory, trained_model, epochs=0).predict_dataset, test_data
        )
        == []
    )


@pytest.mark.parametrize(
    ("row_count", "duration", "expected_resolution"),
    [(600, 600, "18.8"), (30, 30, None), (256, 60, None)],
)
def test_fixed_frame_count_warns_once_for_long_videos(
    data_directory, row_count, duration, expected_resolution
):
    model, frames = (
        train_model(data_directory, "cpl"),
        np.random.default_rng(0).random((row_count, 32)),
    )
    rows = [{"vid": video, "query": "a", "duration": duration} for video in "aab"]
    dataset = GroundingDataset(rows, dict.fromkeys("ab", frames))
    for messages in (
        collect_warnings(model.predict_many, frames, ["a", "b"], duration),
        collect_warnings(model.predict_dataset, dataset),
    ):
        assert [f"resolution of {expected_resolution} seconds" in text for text in messages] == [
            True
        ] * bool(expected_resolution)


def test_video_longer_than_max_frames_warns(data_directory):
    model = train_model(data_directory, Match(max_frames=100))
    with pytest.warns(UserWarning, match=r"1,000 feature rows.*resolution of 0.5 seconds"):
        model.predict(np.random.default_rng(0).random((1000, 32)), "a", 50)


@pytest.mark.parametrize("backbone", [CPL, "cpl", CPL("small"), type("Custom", (CPL,), {})])
def test_load_error_names_saved_and_requested_class(tmp_path, backbone):
    Grounder.untrained(CNM(), [4]).save(tmp_path)
    with pytest.raises(InputError, match=r"saved by CNM, and cannot be loaded as (CPL|Custom)"):
        Grounder.load(tmp_path, backbone)
