"""An option either takes effect or is rejected."""

import functools
import json
import signal
from pathlib import Path
from unittest import mock

import attrs
import h5py
import pytest
from torch.utils.data import DataLoader

from selftrain import Grounder, InputError, Recipe, Schedule, Variant
from selftrain.data.synthetic import write_demo_data
from selftrain.training.logging import TerminalReporter
from tests.tiny_encoders import create_sentence_encoder
from tests.toys import (
    RECIPES,
    EventRecorder,
    Toy,
    create_toy_data,
    create_trainer,
    fit_toy_model,
    has_equal_weights,
    run_comparison,
)

TRAIN, TEST = create_toy_data()
MISSING_ENCODER_PATH = str(
    Path(__file__).with_name("missing-encoder")
)  # a local path causes no request
ALTERNATIVE_VALUES = {
    "schedule.weak_mask": 0.6,
    "schedule.stretch": 3.0,
    "schedule.shift": 0.05,
    "schedule.mask": 0.6,
    "schedule.drop_words": 0.0,
    "recipe.consistency_weight": 1.0,
    "recipe.student_lambda": 900.0,
    "recipe.teacher_lambda": 900.0,
    "recipe.teacher_margin": -9.0,
    "recipe.negative_margin": -9.0,
    "recipe.hidden_share": 1.0,
    "recipe.momentum": 0.5,
    "recipe.overlap_weight": 0.5,
    "recipe.coverage_weight": 0.5,
    "recipe.choice_weight": 9.0,
    "recipe.reconstruction_weight": 9.0,
}


class TextEncoderReadingToy(Toy):
    def build(self, spec):
        super().build(spec)
        self.encoder_name = spec.text_encoder


class SpecStoringToy(Toy):
    def build(self, spec):
        super().build(spec)
        self.spec = spec


@attrs.frozen
class AdvisorPlugin:
    advisor_class: type = Toy

    def advisor(self):
        return self.advisor_class()


@pytest.fixture
def vectors_path(tmp_path):
    (tmp_path / "vectors.txt").write_text("the 1 2\ndoor 3 4\n")
    return tmp_path / "vectors.txt"


@pytest.fixture
def data_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=6, test_videos=3))
    return ["--train", "train.jsonl", "--features", "features.h5", "--device", "cpu", "--epochs", 1]


def disable_unused_option_check():
    return mock.patch("selftrain.training.trainer.find_unused_options", return_value=[])


@pytest.mark.parametrize("recipe", RECIPES)
def test_setting_is_rejected_exactly_if_it_does_not_change_losses(recipe):
    def compute_losses(**options):
        options["settings"] = {"student_epochs": 2} | options.get("settings", {})
        trainer = create_trainer(recipe=recipe, plugins=[AdvisorPlugin()], **options)
        trainer.fit(TRAIN)
        return [entry["losses"] for entry in trainer.history]

    baseline_losses = compute_losses()
    for name, value in ALTERNATIVE_VALUES.items():
        try:
            assert compute_losses(settings={name: value}) != baseline_losses, name
        except InputError:
            with disable_unused_option_check():
                assert compute_losses(settings={name: value}) == baseline_losses, name


def test_default_values_are_accepted_by_any_recipe():
    settings = {"momentum": Recipe().momentum, "stretch": Schedule().stretch}
    assert has_equal_weights(
        fit_toy_model(recipe="control", settings=settings), fit_toy_model(recipe="control")
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"recipe": "backbone", "rounds": 3}, "schedule.rounds has no effect"),
        ({"rounds": 0, "settings": {"views": "V"}}, "recipe.views has no effect: rounds is 0"),
    ],
)
def test_budget_and_settings_for_later_rounds_are_reported(options, expected_message):
    recorder = EventRecorder()
    fit_toy_model(plugins=[recorder], **options)
    assert any(expected_message in message["text"] for message in recorder.get_events("message"))


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "cpl", "recipe": "guided", "rounds": 0},
        {"backbone": "cpl", "recipe": "paper"},
        {"backbone": "sqrt", "recipe": "backbone"},
        {"recipe": "guided", "plugins": [AdvisorPlugin()]},
        {
            "backbone": "match",
            "recipe": "guided",
            "settings": {"text_encoder": MISSING_ENCODER_PATH + "-other"},
        },
    ],
)
def test_unused_text_encoder_is_rejected(tmp_path, options):
    with pytest.raises(InputError, match="text_encoder has no effect"):
        fit_toy_model(text_encoder=MISSING_ENCODER_PATH, out=tmp_path, **options)
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": TextEncoderReadingToy, "rounds": 0},
        {"backbone": SpecStoringToy, "rounds": 0},
        {"recipe": "guided", "plugins": [AdvisorPlugin(TextEncoderReadingToy)]},
    ],
)
def test_text_encoder_that_backbone_or_advisor_reads_is_accepted(options):
    assert (
        fit_toy_model(text_encoder=MISSING_ENCODER_PATH, **options).record["text_encoder"]
        == MISSING_ENCODER_PATH
    )


def test_text_encoder_for_advisor_can_be_added_when_resuming_with_rounds(tmp_path):
    options = {"recipe": "guided", "plugins": [AdvisorPlugin(TextEncoderReadingToy)]}
    train_model = functools.partial(fit_toy_model, out=tmp_path / "toy", resume=True, **options)
    train_model(rounds=0)
    with pytest.raises(InputError, match="text_encoder has no effect"):
        train_model(rounds=0, text_encoder=MISSING_ENCODER_PATH)
    assert has_equal_weights(
        train_model(text_encoder=MISSING_ENCODER_PATH),
        fit_toy_model(text_encoder=MISSING_ENCODER_PATH, **options),
    )

    train_model = functools.partial(
        train_model, backbone=TextEncoderReadingToy, out=tmp_path / "encoder"
    )
    train_model(rounds=0)
    with pytest.raises(InputError, match="text_encoder was None"):
        train_model(text_encoder=MISSING_ENCODER_PATH)


def test_saved_model_continues_with_its_moved_text_encoder(cli, data_arguments, tmp_path):
    encoder = create_sentence_encoder(tmp_path / "encoder")
    with h5py.File("features.h5", "w") as store:  # the embedding dimension is 16
        store.update({row.video: TRAIN.frames(row.video)[:, :16] for row in TRAIN.annotations.rows})
    command = ["train", *data_arguments, "--rounds", 0]
    assert cli(*command, "--text-encoder", encoder, "--out", "run").status == 0
    Path(encoder).rename("moved")
    result = cli(*command, "--backbone", "./run", "--text-encoder", "moved", "--out", "next")
    assert result.status == 0, result.stderr
    assert Grounder.load("next").record["text_encoder"] == str(tmp_path / "moved")


def test_word_vectors_are_rejected_unless_backbone_reads_them(vectors_path):
    with pytest.raises(InputError, match="word_vectors has no effect: Toy does not use it"):
        fit_toy_model(word_vectors=vectors_path)
    model = fit_toy_model(backbone="cpl", word_vectors=vectors_path, rounds=0)
    assert model.preparation.word_vectors.shape[1] == 2


def test_word_vectors_for_advisor_do_not_limit_backbone_vocabulary(tmp_path, vectors_path):
    train_model = functools.partial(
        fit_toy_model, recipe="guided", word_vectors=vectors_path, out=tmp_path / "run", resume=True
    )
    assert train_model().preparation.vocabulary == fit_toy_model(rounds=0).preparation.vocabulary
    vectors_path.write_text("the 0 2\ndoor 3 5\n")
    with pytest.raises(InputError, match="word_vectors was"):
        train_model()


@pytest.mark.parametrize(
    ("options", "option_name"),
    [
        ({"plugins": [object()]}, "The plugin object"),
        ({"data": DataLoader(TRAIN, 4), "workers": 2}, "workers"),
        ({"data": DataLoader(TRAIN, batch_sampler=[range(12)]), "batch_size": 2}, "batch_size"),
    ],
)
def test_other_unused_options_are_rejected(options, option_name):
    with pytest.raises(InputError, match=f"{option_name} has no effect"):
        fit_toy_model(**options)


def test_run_with_unused_options_replays_and_resumes(cli, data_arguments, tmp_path):
    """Release 0.1.0 accepted unused options and recorded them in run.json."""
    with disable_unused_option_check():
        fit_toy_model(
            backbone="cpl",
            out="first",
            rounds=0,
            text_encoder=MISSING_ENCODER_PATH,
            settings={"momentum": 0.5},
        )
    replay_command = ["train", *data_arguments, "--config", "first/run.json"]
    assert cli(*replay_command, "--out", "second", "--rounds", 1).status == 0
    assert json.loads((tmp_path / "second/run.json").read_text())["recipe"]["momentum"] == 0.5
    assert cli("train", "--out", "second", "--resume", "--rounds", 2).status == 0
    result = cli(*replay_command, "--out", "third", "--set", "momentum=0.6")
    assert (result.status, "recipe.momentum has no effect" in result.stderr) == (2, True)


def test_saved_model_accepts_matching_preset_and_settings(cli, data_arguments):
    command = ["train", *data_arguments, "--rounds", 0]
    assert cli(*command, "--preset", "charades", "--out", "run").status == 0
    command += ["--backbone", "./run"]
    saved_options = ["--preset", "charades", "--set", "width=128"]
    assert cli(*command, *saved_options, "--out", "explicit").status == 0
    assert cli(*command, "--out", "implicit").status == 0
    assert has_equal_weights(Grounder.load("explicit"), Grounder.load("implicit"))
    assert cli("train", "--out", "explicit", "--resume", "--preset", "charades").status == 0
    result = cli(*command, "--preset", "small", "--out", "other")
    assert result.status == 2
    assert "saved model with preset='charades'" in result.stderr


@pytest.mark.parametrize(
    ("options", "option_name"),
    [
        ({"text_encoder": MISSING_ENCODER_PATH, "recipes": ["backbone", "paper"]}, "text_encoder"),
        ({"preset": "charades"}, "preset"),
        ({"settings": {"views": "V"}}, "recipe.views"),
        ({"settings": {"momentum": 0.5}, "recipes": ["paper"]}, "recipe.momentum"),
        ({"variants": [Variant("x", {"momentum": 0.5})], "recipes": ["paper"]}, "recipe.momentum"),
    ],
)
def test_compare_rejects_option_that_no_run_uses(tmp_path, options, option_name):
    with pytest.raises(InputError, match=f"{option_name} has no effect on any run"):
        run_comparison(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"text_encoder": MISSING_ENCODER_PATH, "backbones": [Toy, TextEncoderReadingToy]},
        {"preset": "charades", "backbones": [Toy, "match"]},
        {"settings": {"momentum": 0.5}, "recipes": ["paper", "mean-teacher"]},
    ],
)
def test_compare_accepts_option_that_one_run_uses(tmp_path, options):
    comparison = run_comparison(tmp_path, **options)
    assert len(comparison.results) >= 2


def test_interrupted_compare_does_not_suggest_resume(cli, data_arguments, monkeypatch):
    def interrupt_on_step(report, event):
        original_on_event(report, event)
        if event.kind == "step":
            signal.raise_signal(signal.SIGINT)

    original_on_event = TerminalReporter.on_event
    command = ["compare", *data_arguments, "--test", "test.jsonl", "--out", "out", "--seeds", 1]
    with monkeypatch.context() as patch:
        patch.setattr(TerminalReporter, "on_event", interrupt_on_step)
        result = cli(*command, "--recipes", "backbone")
    assert result.status == 130
    assert "Run the same command again to continue" in result.stderr
    assert "--resume" not in result.stderr
    assert cli(*command, "--recipes", "backbone").status == 0
