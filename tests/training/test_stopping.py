"""Early stopping, `StopTraining`, and loading the model of an interrupted run."""

import copy
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from selftrain import Grounder, InputError, StopTraining
from selftrain.training.stopping import count_epochs_without_improvement
from tests.toys import (
    EventRecorder,
    Toy,
    create_toy_data,
    create_trainer,
    fit_toy_model,
    has_equal_weights,
    hash_weights,
    label_with_predictions,
    requires_fork,
)
from tests.training.test_resuming import create_interrupter

TRAIN, TEST = create_toy_data()


class StoppingPlugin:
    """Raises `error` at the `event_number`-th event of `kind`, counting from 1."""

    def __init__(self, kind="epoch", event_number=None, error=StopTraining):
        self.kind, self.remaining_count, self.error = kind, event_number or -1, error

    def on_event(self, event):
        self.remaining_count -= event.kind == self.kind
        if event.kind == self.kind and self.remaining_count == 0:
            raise self.error


def create_epoch_2_model_and_validation_set():
    """Return the model after 2 epochs, and validation rows on which that epoch scores 100."""
    model = fit_toy_model(epochs=2, rounds=0)
    return model, label_with_predictions(model, TEST)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([], 0), ([1, 2], 0), ([2, 1, 3], 0), ([1, 3, 2, 2.5], 2), ([3, 3, 3], 2), ([3, None, 1], 1)],
)
def test_ties_are_no_improvement_and_unvalidated_epochs_are_not_counted(scores, expected):
    history = [{} if value is None else {"validation": {"mAP": value}} for value in scores]
    assert count_epochs_without_improvement(history, "mAP") == expected


def test_early_stopping_returns_best_epoch_and_can_be_resumed(tmp_path):
    best_model, validation = create_epoch_2_model_and_validation_set()
    options = {"epochs": 6, "rounds": 0, "out": tmp_path, "resume": True}
    for early_stopping_epochs, expected_epoch_count in ((2, 4), (2, 4), (3, 5), (None, 6)):
        trainer = create_trainer(early_stopping_epochs=early_stopping_epochs, **options)
        model = trainer.fit(TRAIN, validation)
        assert len(trainer.history) == expected_epoch_count
        assert ("stopped" in model.record) == (early_stopping_epochs is not None)
        assert has_equal_weights(model, best_model)
        assert has_equal_weights(Grounder.load(tmp_path, Toy), best_model)


def test_pretraining_plateau_does_not_skip_self_training_or_check(tmp_path):
    _, validation = create_epoch_2_model_and_validation_set()
    options = {"epochs": 6, "recipe": "guided", "settings": {"student_epochs": 3}}
    expected_model = create_trainer(**options).fit(TRAIN, validation)
    recorder = EventRecorder()
    trainer = create_trainer(**options, early_stopping_epochs=2, out=tmp_path, plugins=[recorder])
    model = trainer.fit(TRAIN, validation)
    assert [entry["round"] for entry in trainer.history] == [0] * 6 + [1]
    assert model.record["stopped"] == "validation mIoU has not improved for 5 epochs"
    assert model.record["check"] == expected_model.record["check"]
    assert has_equal_weights(model, expected_model)
    assert len((tmp_path / "pseudo_labels.jsonl").read_text().splitlines()) == len(TRAIN)
    assert str(recorder.get_events("message")).count("Early stopping is deferred") == 1


def test_recipe_without_targets_stops_in_pretraining():
    trainer = create_trainer(epochs=6, recipe="control", early_stopping_epochs=2)
    trainer.fit(TRAIN, create_epoch_2_model_and_validation_set()[1])
    assert len(trainer.history) == 4


@requires_fork
def test_stopped_run_on_two_processes_returns_best_epoch(run_two_ranks, tmp_path):
    def rank_function(rank):
        best_model, validation = create_epoch_2_model_and_validation_set()
        models, epoch_counts = [best_model], []
        for options in (
            {},
            {"early_stopping_epochs": 2},
            {"plugins": [StoppingPlugin("epoch", 3)]},  # it runs only on rank 0
            {"plugins": [StoppingPlugin("step", 7)], "out": tmp_path / "run"},
        ):
            trainer = create_trainer(epochs=6, rounds=0, **options)
            models.append(trainer.fit(TRAIN, validation))
            epoch_counts.append(len(trainer.history))
        models.append(Grounder.load(tmp_path / "run", Toy))
        return list(set(map(hash_weights, models))), epoch_counts

    rank_0_result, rank_1_result = run_two_ranks(rank_function)
    assert rank_0_result == rank_1_result
    assert (len(rank_0_result[0]), rank_0_result[1]) == (1, [6, 4, 3, 3])


def test_selection_metric_selects_epoch():
    _, validation = create_epoch_2_model_and_validation_set()
    trainer = create_trainer(epochs=3, rounds=0, selection_metric="R1@0.3")
    model = trainer.fit(TRAIN, validation)
    assert trainer.history[2]["validation"]["R1@0.3"] == 100 > model.record["validation"]["mIoU"]
    assert model.record["best_epoch"] == "epoch 3/3"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selection_metric": "miou", "validation": TEST}, "no selection_metric 'miou'.*mIoU"),
        ({"early_stopping_epochs": 0, "validation": TEST}, "at least 1, not 0"),
        ({"early_stopping_epochs": 1.5, "validation": TEST}, "integer of at least 1, not 1.5"),
        ({"early_stopping_epochs": 2}, "early_stopping_epochs has no effect.*--val"),
        ({"selection_metric": "mAP"}, "selection_metric has no effect.*--val"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        fit_toy_model(**options)


@pytest.mark.parametrize(("kind", "event_number"), [("epoch", 3), ("step", 11)])
def test_stop_training_saves_best_model_and_notifies_other_plugins(tmp_path, kind, event_number):
    best_model, validation = create_epoch_2_model_and_validation_set()
    recorders = EventRecorder(), EventRecorder()
    stopping_plugin = StoppingPlugin(kind, event_number, StopTraining("out of budget"))
    trainer = create_trainer(
        epochs=6, out=tmp_path, plugins=[recorders[0], stopping_plugin, recorders[1]]
    )
    assert has_equal_weights(trainer.fit(TRAIN, validation), best_model)
    saved_model = Grounder.load(tmp_path, Toy)
    assert has_equal_weights(saved_model, best_model)
    assert (saved_model.record["stopped"], len(trainer.history)) == ("out of budget", 3)
    for recorder in recorders:
        assert (len(recorder.get_events(kind)), len(recorder.get_events("end"))) == (
            event_number,
            1,
        )
        assert "before self-training" in str(recorder.get_events("message"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_run_stopped_in_first_epoch_is_usable_and_resumes_exactly(tmp_path):
    model = fit_toy_model(out=tmp_path, plugins=[StoppingPlugin("step", 2)])
    assert len(model.predict_dataset(TEST)) == len(TEST)
    resumed_model = fit_toy_model(out=tmp_path, resume=True, plugins=[StoppingPlugin()])
    assert has_equal_weights(resumed_model, fit_toy_model())
    assert "stopped" not in resumed_model.record


def test_stop_training_from_loss_hook_returns_last_complete_step():
    class LossHookStoppingPlugin:
        def loss(self, progress):
            if progress.epoch == 3:
                raise StopTraining

    model = fit_toy_model(epochs=6, plugins=[LossHookStoppingPlugin()])
    assert has_equal_weights(model, fit_toy_model(epochs=2, rounds=0))


def test_stop_before_last_phase_marks_model_as_untrained():
    with pytest.warns(UserWarning, match="before the backbone's last phase"):
        model = fit_toy_model(backbone="sqrt", plugins=[StoppingPlugin("step", 1)])
    assert model.preparation.provenance.is_untrained


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, ZeroDivisionError])
def test_history_and_best_model_are_preserved_after_interruption(tmp_path, error):
    best_model, validation = create_epoch_2_model_and_validation_set()
    trainer = create_trainer(epochs=6, out=tmp_path, plugins=[StoppingPlugin("step", 11, error)])
    with pytest.raises(error):
        trainer.fit(TRAIN, validation)
    assert [entry["epoch"] for entry in trainer.history] == [1, 2, 3]
    with pytest.warns(UserWarning, match="unfinished"):
        assert has_equal_weights(Grounder.load(tmp_path, Toy), best_model)


@pytest.mark.parametrize("backbone", ["match", "cpl", "sqrt"])
def test_copied_checkpoint_predicts_like_finished_model(tmp_path, backbone):
    model = fit_toy_model(backbone=backbone, rounds=0, out=tmp_path / "run")
    path = shutil.copy(tmp_path / "run/checkpoint.safetensors", tmp_path / "copy.safetensors")
    loaded_model = Grounder.load(path, device="cpu")
    assert loaded_model.predict_dataset(TEST) == model.predict_dataset(TEST)
    assert loaded_model.record == json.loads(json.dumps(model.record))


def test_checkpoint_predicts_with_callable_text_encoder(tmp_path):
    def encode_sentences(sentences):
        return torch.tensor([[len(text), text.count("a"), 1.0] for text in sentences])

    model = fit_toy_model(backbone="match", rounds=0, out=tmp_path, text_encoder=encode_sentences)
    path = tmp_path / "checkpoint.safetensors"
    loaded_model = Grounder.load(path, device="cpu", text_encoder=encode_sentences)
    assert loaded_model.predict_dataset(TEST) == model.predict_dataset(TEST)


def test_checkpoint_without_valid_model_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"release 0\.1\.0.*--resume"):
        Grounder.load(Path(__file__).parents[1] / "formats/1/checkpoint.safetensors")
    with pytest.raises(KeyboardInterrupt):
        fit_toy_model(out=tmp_path, plugins=[create_interrupter(2, signal.SIGINT)])
    path = tmp_path / "checkpoint.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="is corrupted"):
        Grounder.load(path, Toy)


def test_trained_model_accepts_only_optimizer_settings(tmp_path):
    model = fit_toy_model(backbone="cpl", rounds=0)
    original_settings = copy.copy(model.backbone.settings)
    options = {"backbone": model, "rounds": 0, "out": tmp_path, "resume": True}
    frozen_model = fit_toy_model(**options, settings={"learning_rate": 0.0, "warmup": 0})
    assert has_equal_weights(frozen_model, model)
    assert not has_equal_weights(fit_toy_model(backbone=model, rounds=0), model)
    assert model.backbone.settings == original_settings
    assert Grounder.load(tmp_path).backbone.settings.learning_rate == 0
    assert fit_toy_model(**options).backbone.settings.learning_rate == 0  # from the checkpoint
    for settings, message in (({"heads": 1}, "Cannot set heads=1"), ({"warmup": -1}, "at least 0")):
        with pytest.raises(InputError, match=message):
            fit_toy_model(backbone=model, settings=settings)
