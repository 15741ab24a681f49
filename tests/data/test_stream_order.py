"""Tests of feature streams provided in a different order than in training."""

import itertools
import warnings

import attrs
import numpy as np
import pytest
import torch

from selftrain import Grounder, GroundingDataset, InputError, SelfTrainer

VIDEOS = [f"v{index}" for index in range(12)]
ROWS = [
    {"vid": video, "query": f"scene {index % 3}", "duration": 10, "relevant_windows": [[2, 6]]}
    for index, video in enumerate(VIDEOS)
]


def create_stream(seed, feature_dim=8, offset=0.0):
    generator = np.random.default_rng(seed)
    return {video: offset + generator.standard_normal((10, feature_dim)) for video in VIDEOS}


def write_stream(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **create_stream(seed))
    return path


def fit_model(streams, backbone="match", validation=None):
    trainer = SelfTrainer(backbone, epochs=1, rounds=0, device="cpu", quiet=True)
    return trainer.fit(GroundingDataset(ROWS, streams), validation)


def predict_rows(model, streams):
    return model.predict_dataset(GroundingDataset(ROWS, list(streams)))


@pytest.mark.parametrize("backbone", ["match", "cpl"])
@pytest.mark.parametrize("feature_dims", [(8, 8), (8, 5), (8, 8, 8)])
def test_unnamed_streams_are_reordered_by_statistics_or_feature_dim(
    tmp_path, backbone, feature_dims
):
    streams = [
        create_stream(index, feature_dim, 2 * index)
        for index, feature_dim in enumerate(feature_dims)
    ]
    fit_model(streams, backbone).save(tmp_path)
    model = Grounder.load(tmp_path, device="cpu")
    expected = predict_rows(model, streams)
    for permuted_streams in itertools.permutations(streams):
        assert predict_rows(model, permuted_streams) == expected
        frames = np.concatenate([stream["v0"] for stream in permuted_streams], axis=1)
        actual = model.predict(frames, "scene 0", 10)[0]
        assert attrs.astuple(actual) == pytest.approx(
            attrs.astuple(expected[0].moments[0]), abs=1e-4
        )


@pytest.mark.parametrize(
    ("training_pattern", "test_pattern"),
    [
        ("{}/features.npz", "{}/features.npz"),
        ("{}.npz", "moved/{}.npz"),
        ("train/{}/features.npz", "test_{}.npz"),
    ],
)
def test_streams_with_equal_statistics_are_reordered_by_path(
    tmp_path, training_pattern, test_pattern
):
    training_paths, test_paths = (
        [
            write_stream(tmp_path / pattern.format(name), seed)
            for seed, name in enumerate(["rgb", "flow"])
        ]
        for pattern in (training_pattern, test_pattern)
    )
    model = fit_model(training_paths)
    assert predict_rows(model, test_paths[::-1]) == predict_rows(model, training_paths)


def test_statistics_override_swapped_file_names(tmp_path):
    streams, paths = (
        [create_stream(0), create_stream(1, offset=3)],
        [tmp_path / "a.npz", tmp_path / "b.npz"],
    )
    for path, stream in zip(paths, streams, strict=True):
        np.savez(path, **stream)
    model = fit_model(paths)
    for path, stream in zip(paths, streams[::-1], strict=True):
        np.savez(path, **stream)
    assert predict_rows(model, paths) == predict_rows(model, streams)


def test_indistinguishable_streams_keep_provided_order_with_warning():
    streams = [create_stream(0), create_stream(1)]
    model = fit_model(streams)
    with pytest.warns(UserWarning, match="used in the provided order"):
        batch = next(model.iter_batches(GroundingDataset(ROWS, streams)))
    expected = torch.nn.functional.normalize(torch.tensor(streams[0]["v0"]).float())
    torch.testing.assert_close(batch.frames[0, :, :8], expected)


def test_single_video_in_training_order_is_never_reordered():
    model, generator = (
        fit_model([create_stream(0), create_stream(1, offset=0.3)]),
        np.random.default_rng(2),
    )
    for _ in range(200):
        frames = (
            generator.standard_normal((5, 16))
            + generator.standard_normal(16)
            + np.repeat([0, 0.3], 8)
        )
        expected = torch.nn.functional.normalize(torch.tensor(frames[:, :8]).float())
        torch.testing.assert_close(model.batch(frames, ["scene"]).frames[0, :, :8], expected)


def test_validation_and_continued_training_reorder_streams():
    streams = [create_stream(0), create_stream(1, offset=3)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        pretrained_model = fit_model(streams, "cpl")
        expected, actual = (
            fit_model(
                ordered_streams, pretrained_model, GroundingDataset(ROWS, ordered_streams[::-1])
            )
            for ordered_streams in (streams, streams[::-1])
        )
    assert actual.record["validation"] == expected.record["validation"]
    torch.testing.assert_close(actual.backbone.state_dict(), expected.backbone.state_dict())
    assert predict_rows(actual, streams) == predict_rows(expected, streams)


def test_extractor_of_each_stream_is_checked():
    def create_dataset(*model_names):
        dataset = GroundingDataset(ROWS, [create_stream(ord(name)) for name in model_names])
        for stream, name in zip(dataset.features.streams, model_names, strict=True):
            stream.store.extractor_record = {"extractor": "custom", "model": name, "version": "1"}
        return dataset

    model = SelfTrainer("match", epochs=1, rounds=0, quiet=True).fit(create_dataset("a", "b"))
    assert model.predict_dataset(create_dataset("b", "a")) == model.predict_dataset(
        create_dataset("a", "b")
    )
    with pytest.raises(InputError, match="extracted with c"):
        model.predict_dataset(create_dataset("a", "c"))
