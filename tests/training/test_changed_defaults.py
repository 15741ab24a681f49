"""Checkpoints, run records and models keep their settings after a preset or a recipe changes."""

import json

import attrs
import pytest

from selftrain import Grounder, InputError, Preset, Recipe
from selftrain.backbones import CPL, SQRT, Match
from selftrain.data.synthetic import write_demo_data
from selftrain.training import run_config
from selftrain.training.checkpoint_io import read_checkpoint, write_checkpoint
from tests.methods import CrossFitting
from tests.toys import EventRecorder, fit_toy_model, has_equal_weights
from tests.training.test_resuming import interrupt_run, resume_run

CPL_SETTINGS = {"width": 8, "word_width": 8, "frames": 8, "video_layers": 1, "text_layers": 1}


def patch_preset(monkeypatch, backbone_class, schedule=None, **settings):
    preset = backbone_class.presets["small"]
    new_preset = Preset(
        attrs.evolve(preset.settings, **settings), attrs.evolve(preset.schedule, **schedule or {})
    )
    monkeypatch.setitem(backbone_class.presets, "small", new_preset)


def patch_named_recipes(monkeypatch, **settings):
    resolve_recipe = run_config.resolve_recipe
    monkeypatch.setattr(
        run_config,
        "resolve_recipe",
        lambda recipe: (
            attrs.evolve(resolve_recipe(recipe), **settings) if isinstance(recipe, str) else recipe
        ),
    )


@pytest.mark.parametrize(
    "create_options",
    [
        lambda: {"backbone": "cpl", "settings": CPL_SETTINGS},
        lambda: {"backbone": CPL(**CPL_SETTINGS)},
        lambda: {"backbone": SQRT("small", reconstruction_settings=CPL_SETTINGS)},
    ],
    ids=["name", "instance", "nested"],
)
def test_resume_ignores_changed_preset_and_recipe(tmp_path, monkeypatch, create_options):
    expected_model = fit_toy_model(**create_options())
    interrupt_run(tmp_path, 5, **create_options())
    for backbone_class in (CPL, SQRT):
        patch_preset(monkeypatch, backbone_class, {"mask": 0.45}, dropout=0.45, proposals=3)
    patch_named_recipes(monkeypatch, weighting="falling")
    assert has_equal_weights(resume_run(tmp_path, **create_options())[0], expected_model)
    assert not has_equal_weights(fit_toy_model(**create_options()), expected_model)


def test_explicit_setting_need_not_be_valid_for_changed_preset(tmp_path, monkeypatch):
    patch_preset(monkeypatch, CPL, heads=2)
    options = {"backbone": "cpl", "rounds": 0, "settings": CPL_SETTINGS | {"width": 6}}
    expected_model, _ = resume_run(tmp_path, **options)
    patch_preset(monkeypatch, CPL, heads=4)
    assert has_equal_weights(resume_run(tmp_path, **options)[0], expected_model)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"settings": {"dropout": 0.45}}, "dropout was 0.25 and is now 0.45"),
        ({"backbone": Match(dropout=0.45)}, "dropout was 0.25 and is now 0.45"),
        ({"settings": {"mask": 0.45}}, "mask was 0.25 and is now 0.45"),
        ({"settings": {"weighting": "falling"}}, "weighting was 'none' and is now 'falling'"),
        ({"recipe": Recipe()}, "weighting was 'none' and is now 'printed'"),
    ],
)
def test_only_explicit_conflict_is_rejected(tmp_path, options, expected_message):
    settings = {"dropout": 0.25, "mask": 0.25, "weighting": "none"}
    expected_model, _ = resume_run(tmp_path, backbone="match", rounds=0, settings=settings)
    with pytest.raises(InputError, match=expected_message):
        resume_run(tmp_path, **{"backbone": "match", "rounds": 0} | options)
    model, _ = resume_run(tmp_path, backbone="match", rounds=None)
    assert model.record["schedule"] == expected_model.record["schedule"]


def remove_settings(record):
    """Make `record` look as if it predated three settings."""
    del record["backbone"]["arguments"]["temperature"]
    del record["schedule"]["weak_mask"], record["recipe"]["student_lambda"]


def test_setting_missing_from_run_has_class_default(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=4, test_videos=1))
    patch_preset(monkeypatch, Match, temperature=type(Match().settings)().temperature)
    command = ["train", "--train", "train.jsonl", "--features", "features.h5", "--recipe", "paper"]
    command += ["--epochs", 1, "--set", "student_epochs=1"]
    assert cli(*command, "--rounds", 1, "--out", "expected").status == 0
    assert cli(*command, "--rounds", 0, "--out", "run").status == 0
    state = read_checkpoint(tmp_path / "run/checkpoint.safetensors")
    remove_settings(state["record"])
    write_checkpoint(tmp_path / "run/checkpoint.safetensors", state)
    (tmp_path / "run/run.json").write_text(json.dumps(state["record"]))

    patch_preset(monkeypatch, Match, {"weak_mask": 0.45}, temperature=0.45)
    patch_named_recipes(monkeypatch, student_lambda=45.0)
    assert cli("train", "--config", "run/run.json", "--rounds", 1, "--out", "repeated").status == 0
    assert cli(*command, "--rounds", 1, "--out", "run", "--resume").status == 0
    expected_model = Grounder.load("expected")
    for model in map(Grounder.load, ("repeated", "run")):
        assert has_equal_weights(model, expected_model)
        assert model.record["recipe"] == expected_model.record["recipe"]


def test_class_reference_in_checkpoint_is_not_restored(tmp_path):
    @attrs.frozen
    class ClassReferenceMethod(CrossFitting):
        source: str = "match"

    options = {"recipe": ClassReferenceMethod, "rounds": 0, "out": tmp_path, "resume": True}
    fit_toy_model(**options, plugins=[EventRecorder()], settings={"source": "tests.toys:Toy"})
    with pytest.raises(InputError, match=r"source was 'tests.toys:Toy' and is now 'match'"):
        fit_toy_model(**options, plugins=[EventRecorder()])


def test_setting_missing_from_saved_model_has_class_default(tmp_path, monkeypatch):
    backbone = SQRT(variant="rec-only", reconstruction_settings=CPL_SETTINGS)
    fit_toy_model(backbone=backbone, epochs=0, rounds=0).save(tmp_path)
    model_json = json.loads((tmp_path / "model.json").read_text())
    arguments = model_json["backbone"]["arguments"]
    del model_json["sha256"], arguments["overlap"], arguments["reconstruction_settings"]["gamma"]
    (tmp_path / "model.json").write_text(json.dumps(model_json))
    patch_preset(monkeypatch, SQRT, overlap=0.45)
    patch_preset(monkeypatch, CPL, gamma=0.45)
    loaded_backbone = Grounder.load(tmp_path).backbone
    assert (loaded_backbone.settings.overlap, loaded_backbone.branch.settings.gamma) == (0.146, 0.5)
