"""Validation of settings, and their round trip through a saved model's JSON."""

import json
from typing import Any, ClassVar, Literal

import attrs
import numpy as np
import pytest

from selftrain import (
    Grounder,
    InputError,
    Inputs,
    PluginError,
    Preset,
    PresetBackbone,
    Recipe,
    Schedule,
    Update,
)
from selftrain.backbones import CPL, SQRT, WSTAN, Match
from selftrain.utils.config import change_settings


@attrs.frozen
class Settings:
    widths: list[int] = attrs.field(factory=lambda: [8, 16])
    kernels: tuple[tuple[int, int], ...] = attrs.field(default=((3, 1), (5, 2)))
    pooling: tuple[str, float] = attrs.field(default=("mean", 0.5))
    note: Any = attrs.field(default="none")
    untyped = attrs.field(default=1)


def test_settings_round_trip_through_json():
    deserialized_settings = json.loads(json.dumps(attrs.asdict(Settings())))
    assert change_settings(Settings(), deserialized_settings) == Settings()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"widths": [1.5]}, "a list, each item an integer"),
        ({"kernels": [[3]]}, "a list of 2 items"),
        ({"pooling": ["mean", "max"]}, "a string, a number"),
    ],
)
def test_value_of_another_type_is_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        change_settings(Settings(), changes)


def test_numpy_values_become_builtin_values():
    changes = {"widths": np.array([4, 8]), "pooling": (np.str_("max"), np.float32(0.25))}
    settings_json = json.dumps(attrs.asdict(change_settings(Settings(), changes)))
    assert (json.loads(settings_json)["widths"], json.loads(settings_json)["pooling"]) == (
        [4, 8],
        ["max", 0.25],
    )
    assert type(change_settings(Recipe(student_lambda=np.float32(2)), {}).student_lambda) is float
    assert type(Schedule(epochs=np.int64(3)).epochs) is int


def test_model_with_numpy_settings_is_saved_and_loaded(tmp_path):
    backbone = Match(width=np.int64(64), dropout=np.float32(0.5))
    Grounder.untrained(backbone, [4]).save(tmp_path)
    settings = Grounder.load(tmp_path).backbone.settings
    assert (settings.width, settings.dropout) == (64, 0.5)


def test_settings_are_validated_against_the_selected_preset():
    backbone = CPL(width=66)
    backbone.schedule("small")
    assert (backbone.settings.width, backbone.settings.heads) == (66, 2)
    with pytest.raises(InputError, match="66"):
        CPL(width=66).schedule("charades")


@pytest.mark.parametrize(
    ("presets", "message"),
    [
        ({"small": Preset({"width": 8}, Schedule())}, "are a dict.*attrs.frozen"),
        ({"small": Preset(Settings(), {"epochs": 1})}, "is a dict.*Schedule"),
        ({"small": Settings()}, r"Preset\(settings, schedule\)"),
    ],
)
def test_malformed_preset_error_includes_hint(presets, message):
    with pytest.raises(PluginError, match=message):
        type("Custom", (PresetBackbone,), {"presets": presets})()


@pytest.mark.parametrize(
    "settings",
    [
        Inputs(),
        Update([]),
        *(next(iter(backbone.presets.values())).settings for backbone in (CPL, SQRT, WSTAN)),
    ],
    ids=lambda settings: type(settings).__name__,
)
def test_every_literal_field_is_validated_on_construction(settings):
    literal_field_names = [
        field.name for field in attrs.fields(type(settings)) if "Literal" in str(field.type)
    ]
    assert literal_field_names
    for name in literal_field_names:
        with pytest.raises(InputError, match=f"{name} must be .*one of .*invalid"):
            attrs.evolve(settings, **{name: "invalid"})


def test_each_engine_term_is_validated():
    assert Update([], engine_terms=["rank"]).engine_terms == ["rank"]
    with pytest.raises(InputError, match="one of consistency, rank, reconstruction"):
        Update([], engine_terms=("rank", "ranking"))


def test_preset_with_invalid_plain_literal_field_is_rejected():
    @attrs.frozen
    class PlainSettings:
        pooling: Literal["mean", "max"] = "median"

    class Backbone(PresetBackbone):
        presets: ClassVar = {"small": Preset(PlainSettings(), Schedule())}

    with pytest.raises(InputError, match="pooling must be one of mean, max, not 'median'"):
        Backbone()
