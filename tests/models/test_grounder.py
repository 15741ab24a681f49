"""Predicting, saving and loading."""

import copy
import functools
import os
import shutil

import attrs
import numpy as np
import pytest
import torch

from selftrain import Convention, Grounder, GroundingDataset, InputError, PluginError
from selftrain.data import batching
from selftrain.utils.registry import list_extension_names
from tests.toys import Toy, create_toy_data, fit_toy_model, has_equal_weights

TRAIN, TEST = create_toy_data()


@functools.cache
def get_trained_model(backbone, seed=0):
    return fit_toy_model(backbone=backbone, rounds=0, epochs=2, seed=seed)


def convert_moments_to_array(moments):
    return np.array(
        [[moment.start, moment.end, moment.score, moment.confidence] for moment in moments]
    )


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
def test_prediction_does_not_depend_on_batch_size_other_rows_or_random_state(backbone):
    model = get_trained_model(backbone)
    rng_state = torch.get_rng_state()
    batched_predictions = model.predict_dataset(TEST)
    assert torch.equal(rng_state, torch.get_rng_state())
    torch.manual_seed(5)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.predict_dataset(TEST) == batched_predictions
    reversed_predictions = model.predict_dataset(
        TEST.replace_rows(TEST.annotations.rows[::-1]), batch_size=4
    )
    for index, (expected, reordered_prediction) in enumerate(
        zip(batched_predictions, reversed_predictions[::-1], strict=True)
    ):
        frames, duration = TEST[index]["frames"], TEST.duration(index)
        single_moments = model.predict(frames, expected.sentence, duration, top=10)
        grouped_moments = model.predict_many(
            frames, ["", expected.sentence, "word " * 99], duration, top=10
        )[1]
        for moments in (reordered_prediction.moments, single_moments, grouped_moments):
            np.testing.assert_allclose(
                convert_moments_to_array(moments),
                convert_moments_to_array(expected.moments),
                rtol=1e-4,
                atol=1e-4,
            )
        assert all(
            0 <= moment.start <= moment.end <= duration and 0 <= moment.confidence <= 1
            for moment in single_moments
        )


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
def test_loaded_model_reproduces_predictions(tmp_path, backbone):
    get_trained_model(backbone).save(tmp_path)
    rng_state = torch.get_rng_state()
    loaded_model = Grounder.load(tmp_path, device="cpu")
    assert torch.equal(rng_state, torch.get_rng_state())
    assert loaded_model.predict_dataset(TEST) == get_trained_model(backbone).predict_dataset(TEST)
    assert {path.name for path in tmp_path.iterdir()} == {"model.json", "weights.safetensors"}


def test_word_vectors_are_saved_with_the_model(tmp_path):
    (tmp_path / "glove.txt").write_text("the 1 2 3\na 0 1 0\ndoor 2 0 1\nopens 1 1 1\n")
    model = fit_toy_model(backbone="cpl", rounds=0, word_vectors=tmp_path / "glove.txt")
    model.save(tmp_path / "model")
    (tmp_path / "glove.txt").unlink()
    assert Grounder.load(tmp_path, device="cpu").predict_dataset(TEST) == model.predict_dataset(
        TEST
    )


@pytest.mark.parametrize(
    ("frames", "sentence", "duration", "message"),
    [
        (np.ones((5, 31)), "a door", 9, "feature dimension 31"),
        (np.ones((0, 32)), "a door", 9, "empty"),
        (np.full((5, 32), np.nan), "a door", 9, "nan at row 0"),
        (np.ones((5, 32)), ["a door"], 9, "predict_many"),
        (np.ones((5, 32)), "a door", 0, "duration"),
        (np.ones((5, 32)), "a door", np.nan, "duration"),
    ],
)
def test_predict_raises_when_argument_is_invalid(frames, sentence, duration, message):
    with pytest.raises(InputError, match=message):
        get_trained_model(Toy).predict(frames, sentence, duration)


def test_predict_many_rejects_iterator_of_sentences():
    with pytest.raises(InputError, match="list of str"):
        get_trained_model(Toy).predict_many(np.ones((5, 32)), iter(["a door"]), 9)


def test_evaluate_clips_labels_to_durations_derived_from_features():
    rows = [attrs.evolve(row, windows=((0, 2 * row.duration),)) for row in TEST.annotations.rows]
    rows_without_duration = [attrs.evolve(row, duration=None) for row in rows]
    data = GroundingDataset(rows_without_duration, TEST.features, seconds_per_feature=1)
    full_length_rows = [attrs.evolve(row, windows=((0, row.duration),)) for row in rows]
    clipped_scores = get_trained_model(Toy).evaluate(data, Convention(clip_labels=True))
    assert (
        clipped_scores.values
        == get_trained_model(Toy).evaluate(TEST.replace_rows(full_length_rows)).values
    )
    assert clipped_scores["mIoU"] == pytest.approx(
        2 * get_trained_model(Toy).evaluate(data)["mIoU"]
    )


def test_load_requires_unregistered_class_and_does_not_mutate_instance(tmp_path):
    get_trained_model(Toy).save(tmp_path)
    with pytest.raises(PluginError, match=r"tests\.toys:Toy.*If you trust"):
        Grounder.load(tmp_path)
    instance = Toy()
    for backbone in (Toy, "tests.toys:Toy", instance):
        assert has_equal_weights(Grounder.load(tmp_path, backbone, "cpu"), get_trained_model(Toy))
    assert not list(instance.parameters())
    with pytest.raises(InputError, match=r"frames.weight is \(8, 32\) in the file and \(4, 32\)"):
        Grounder.load(tmp_path, Toy(width=4))


def test_load_succeeds_when_export_deletes_large_tensor(tmp_path):
    class TrainingOnlyTensorToy(Toy):
        def build(self, spec):
            super().build(spec)
            self.training_only_tensor = torch.empty(2**25)

        def export(self):
            del self.training_only_tensor

    get_trained_model(Toy).save(tmp_path)
    assert has_equal_weights(
        Grounder.load(tmp_path, TrainingOnlyTensorToy, "cpu"), get_trained_model(Toy)
    )


@pytest.mark.parametrize(
    "file_names", [["model.json"], ["weights.safetensors"], ["model.json", "weights.safetensors"]]
)
def test_saving_does_not_overwrite_another_programs_files(tmp_path, file_names):
    for name in file_names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="would overwrite"):
        get_trained_model(Toy).save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"] * len(file_names)


def save_with_snapshots(model, directory, monkeypatch):
    """Save, and return a copy of the directory from before each rename, to simulate SIGKILL."""
    snapshots, original_replace = [], os.replace

    def snapshot_and_rename(*arguments):
        snapshots.append(shutil.copytree(directory, f"{directory}-{len(snapshots)}"))
        original_replace(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", snapshot_and_rename)
        model.save(directory)
    assert len(snapshots) > 1
    return snapshots


def test_model_is_loadable_after_two_interrupted_saves(tmp_path, monkeypatch):
    old_model, new_model, newest_model = (get_trained_model(Toy, seed) for seed in range(3))
    old_model.save(tmp_path / "model")
    for first_snapshot in save_with_snapshots(new_model, tmp_path / "model", monkeypatch):
        first_model = Grounder.load(first_snapshot, Toy, "cpu")
        assert has_equal_weights(first_model, old_model) or has_equal_weights(
            first_model, new_model
        )
        for second_snapshot in save_with_snapshots(newest_model, first_snapshot, monkeypatch):
            second_model = Grounder.load(second_snapshot, Toy, "cpu")
            assert has_equal_weights(second_model, first_model) or has_equal_weights(
                second_model, newest_model
            )
        assert len(os.listdir(first_snapshot)) == 2  # noqa: PTH208


def test_batches_respect_frame_limit_and_cover_all_rows(monkeypatch):
    model = Grounder(
        copy.deepcopy(get_trained_model(Toy).backbone).cpu(), get_trained_model(Toy).preparation
    )
    monkeypatch.setattr(batching, "_MAX_RESAMPLED_VALUES_ON_CPU", 4 * 8 * TEST.features.widths[0])
    assert [batch.rows.tolist() for batch in model.iter_batches(TEST)] == [[0, 1, 2, 3], [4, 5]]


class TiedWeightsToy(Toy):
    def build(self, spec):
        super().build(spec)
        self.tied_words = torch.nn.Embedding(spec.vocabulary_size, self.width)
        self.tied_words.weight = self.words.weight
        storage = torch.randn(4, 3)
        for name, view in {
            "top": storage[:3],
            "bottom": storage[2:],
            "transposed": storage.T,
        }.items():
            self.register_buffer(name, view)


def test_tensors_that_share_memory_are_saved_and_resumed(tmp_path):
    model = fit_toy_model(backbone=TiedWeightsToy, recipe="backbone", out=tmp_path)
    assert has_equal_weights(Grounder.load(tmp_path, TiedWeightsToy, "cpu"), model)
    assert has_equal_weights(
        fit_toy_model(backbone=TiedWeightsToy, recipe="backbone", out=tmp_path, resume=True), model
    )


def test_save_succeeds_after_interrupted_first_save(tmp_path, monkeypatch):
    for directory in save_with_snapshots(get_trained_model(Toy), tmp_path / "model", monkeypatch):
        get_trained_model(Toy, 1).save(directory)
        assert has_equal_weights(Grounder.load(directory, Toy, "cpu"), get_trained_model(Toy, 1))


def test_weights_of_another_model_are_rejected(tmp_path):
    for seed in (0, 1):
        get_trained_model(Toy, seed).save(tmp_path / str(seed))
    shutil.copy(tmp_path / "1/weights.safetensors", tmp_path / "0")
    with pytest.raises(InputError, match="belongs to another model"):
        Grounder.load(tmp_path / "0", Toy)
