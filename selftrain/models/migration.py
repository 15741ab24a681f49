"""Upgrading saved models and checkpoint records that an earlier release wrote.

Two rules keep them usable:

- A new setting's class default must reproduce the earlier behavior. A file that lacks the setting
  is read as having that default, whatever value a preset or a named recipe has.
- A change of behavior that is not a setting applies only from a new `PREPROCESSING_VERSION` on.
  A model keeps the version that it was trained with, and a resumed run keeps its checkpoint's.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import attrs
from torch import Tensor, nn

from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import PresetBackbone, Schedule
from selftrain.data.provenance import Provenance
from selftrain.data.stream_order import StreamRecord, compute_path_labels
from selftrain.errors import InputError, SelftrainError
from selftrain.models.factory import instantiate_backbone
from selftrain.utils.config import change_settings, get_class_defaults
from selftrain.utils.filesystem import PathLike
from selftrain.utils.pretrained import PretrainedModel, normalize_model_name
from selftrain.utils.rng import fork_seeded_rng

_ENCODER_REFERENCE_KEY = "$encoder"
_SECTIONS_WITH_ENCODER_NAMES = ("backbone", "provenance", "record")


def deduplicate_encoder_names(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return `description` with references in place of its encoders' names."""
    provenance = description["provenance"]
    extractors = [stream["extractor"] or {} for stream in provenance["streams"]]
    candidate_names = [
        (provenance["encoder"] or {}).get("name"),
        *(record.get(key) for record in extractors for key in ("model", "text_encoder")),
    ]
    names = list(dict.fromkeys(name for name in candidate_names if isinstance(name, str)))

    def replace_names(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {key: replace_names(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [replace_names(item) for item in value]
        # A short Hub id may equal an unrelated setting, unlike an absolute path.
        if value in names and (key in ("model", "text_encoder") or PurePath(value).is_absolute()):
            return {_ENCODER_REFERENCE_KEY: names.index(value)}
        return value

    sections = {
        section: replace_names(description[section]) for section in _SECTIONS_WITH_ENCODER_NAMES
    }
    if provenance["encoder"]:
        sections["provenance"]["encoder"]["name"] = {_ENCODER_REFERENCE_KEY: 0}
    return {**description, **sections, "encoders": names}


def resolve_encoder_names(
    description: Mapping[str, Any], text_encoder: PathLike | None
) -> dict[str, Any]:
    """Return `description` with names in place of references.

    Args:
        text_encoder: Replaces the name of the model's text encoder, whose weights it must have.
    """
    names, encoder = list(description["encoders"]), description["provenance"]["encoder"]
    if encoder:
        names[0] = normalize_model_name(names[0])  # release 0.1.0 saved relative paths
        encoder = PretrainedModel(**{**encoder, "name": names[0]})
    if text_encoder is not None:
        encoder = _relocate_encoder(encoder, text_encoder)
        names[0] = encoder.name

    def replace_references(value: Any) -> Any:
        if isinstance(value, list):
            return [replace_references(item) for item in value]
        if not isinstance(value, Mapping):
            return value
        if _ENCODER_REFERENCE_KEY in value:
            return names[value[_ENCODER_REFERENCE_KEY]]
        return {key: replace_references(item) for key, item in value.items()}

    sections = {
        section: replace_references(description[section])
        for section in _SECTIONS_WITH_ENCODER_NAMES
    }
    sections["provenance"]["encoder"] = encoder and attrs.asdict(encoder)
    return {**description, **sections}


def _relocate_encoder(recorded_encoder: PretrainedModel | None, name: PathLike) -> PretrainedModel:
    if recorded_encoder is None:
        raise InputError(
            f"text_encoder={str(name)!r} was provided, but the model has no text encoder. Omit "
            "--text-encoder (text_encoder=)."
        )
    if normalize_model_name(name) == recorded_encoder.name:
        return recorded_encoder
    encoder = PretrainedModel.from_name(name)
    if recorded_encoder.has_same_weights(encoder) is False:
        raise InputError(
            f"the model was trained with the text encoder {recorded_encoder.describe()}, and "
            f"{encoder.describe()} has other weights or another configuration. Pass a copy of the "
            "original encoder as --text-encoder (text_encoder=)."
        )
    return attrs.evolve(encoder, uses_modules=recorded_encoder.uses_modules)


def upgrade_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the record of a format-1 checkpoint."""
    name = record["text_encoder"]
    return {
        **record,
        "text_encoder": name and normalize_model_name(name),
        "data": {**record["data"], "preprocessing_version": 1},
    }


def upgrade_description(
    description: Mapping[str, Any], mean: Tensor | None, scale: Tensor | None
) -> dict[str, Any]:
    """Convert a format-1 model.json. `mean` and `scale` are the model's, if it standardizes."""
    record, backbone, widths = description["record"], description["backbone"], description["widths"]
    extractor, names = record.get("extractor"), description["stream_names"] or [""] * len(widths)
    streams = [
        StreamRecord(width, name, labels, extractor)
        for width, name, labels in zip(widths, names, compute_path_labels(names), strict=True)
    ]
    if mean is not None and scale is not None and len(streams) > 1:
        deviation = (1 / scale).where(scale > 0, 0)
        streams = [
            attrs.evolve(stream, mean=means.tolist(), deviation=deviations.tolist())
            for stream, means, deviations in zip(
                streams, mean.split(widths), deviation.split(widths), strict=True
            )
        ]
    encoder = None
    backbone_encoder_name = backbone["arguments"].get("text_encoder")
    if name := (isinstance(backbone_encoder_name, str) and backbone_encoder_name) or record.get(
        "text_encoder"
    ):
        store_encoder = PretrainedModel.from_extractor_record(extractor)
        encoder = (
            store_encoder
            if store_encoder and store_encoder.name == name
            else PretrainedModel(name, uses_modules=False)
        )
    is_untrained = backbone["name"] is not None and (
        record.get("seconds") == 0 or record.keys() == {"text_encoder"}
    )
    provenance = Provenance(tuple(streams), encoder, is_untrained=is_untrained)
    return deduplicate_encoder_names(
        {
            **description,
            "preprocessing_version": 1,
            "provenance": attrs.asdict(provenance),
            "record": {**record, "seconds": 0} if is_untrained else record,
        }
    )


def instantiate_saved_backbone(factory: Any, arguments: Mapping[str, Any]) -> nn.Module:
    """`instantiate_backbone` for saved `arguments`. Missing settings get class defaults."""
    backbone = instantiate_backbone(factory, arguments)
    if "preset" in arguments:
        for module in _find_preset_backbones(backbone).values():
            defaults = get_class_defaults(type(module.settings))
            missing_names = (
                defaults.keys() & module.arguments()
            ) - module._setting_overrides.keys()
            missing_settings = {name: defaults[name] for name in missing_names}
            module.settings = change_settings(module.settings, missing_settings)
    return backbone


def restore_implicit_settings(backbone: nn.Module, arguments: Mapping[str, Any]) -> None:
    """Replace the settings that an unbuilt `backbone` took from a preset by saved `arguments`."""
    if not (modules := _find_preset_backbones(backbone)):
        return
    # If the arguments are incompatible, the comparison of the records reports the difference.
    with contextlib.suppress(SelftrainError):
        saved_modules = _find_preset_backbones(
            instantiate_saved_backbone(type(backbone), arguments)
        )
        for name, saved_module in saved_modules.items():
            module = modules.get(name)
            if (
                module
                and type(module) is type(saved_module)
                and module.preset in (None, saved_module.preset)
            ):
                module.settings = change_settings(saved_module.settings, module._setting_overrides)
                module.preset = saved_module.preset


def _find_preset_backbones(backbone: nn.Module) -> dict[str, PresetBackbone[Any]]:
    """Return `backbone` and the submodules whose settings are among its arguments, by path."""
    if not isinstance(backbone, PresetBackbone):
        return {}
    argument_values = list(backbone.arguments().values())
    return {
        name: module
        for name, module in backbone.named_modules()
        if isinstance(module, PresetBackbone)
        and (not name or module.arguments() in argument_values)
    }


def fill_missing_settings(
    record: Mapping[str, Any], backbone: nn.Module, method_defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a checkpoint's record with the defaults of settings added since it was written."""
    arguments = record["backbone"]["arguments"]
    if isinstance(backbone, PresetBackbone) and _has_missing_keys(
        arguments, HookDispatcher(backbone).arguments()
    ):
        # Arguments of another class stay as they are, and the caller reports the difference.
        with contextlib.suppress(SelftrainError), fork_seeded_rng("migration"):
            completed_arguments = HookDispatcher(
                instantiate_saved_backbone(type(backbone), arguments)
            ).arguments()
            arguments = json.loads(json.dumps(completed_arguments))
    return {
        **record,
        "backbone": {**record["backbone"], "arguments": arguments},
        "schedule": attrs.asdict(Schedule()) | record["schedule"],
        "recipe": {**method_defaults, **record["recipe"]},
    }


def _has_missing_keys(saved_value: Any, current_value: Any) -> bool:
    return (
        isinstance(saved_value, Mapping)
        and isinstance(current_value, Mapping)
        and any(
            key not in saved_value or _has_missing_keys(saved_value[key], current_value[key])
            for key in current_value
        )
    )
