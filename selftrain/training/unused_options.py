"""Finding the options that were provided for a run and would not affect it."""

import copy
import gc
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from selftrain.core.backbone import DataSpec
from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import DEFAULT_PRESET
from selftrain.methods.base import PRETRAINING_SETTINGS
from selftrain.models.grounder import get_trained_preparation
from selftrain.training.data_module import TrainingData
from selftrain.training.run_config import RunConfig
from selftrain.training.run_record import DEFAULT_METRIC
from selftrain.training.train_state import list_plugin_hooks
from selftrain.utils.config import change_settings
from selftrain.utils.rng import fork_seeded_rng

# These only set the compute budget of self-training, so every recipe accepts them.
BUDGET_SETTINGS = frozenset(
    {
        "schedule.rounds",
        "schedule.student_epochs",
        "schedule.teacher_epochs",
        "schedule.strong_views",
        "recipe.passes",
    }
)
_SPEC_FIELDS = {"text_encoder": ("text_encoder", "encoder"), "word_vectors": ("word_vectors",)}


@attrs.frozen
class UnusedOption:
    """An option without effect. It raises InputError if `is_error`, and is logged otherwise."""

    name: str  # a keyword of SelfTrainer, or a setting with its owner's prefix
    reason: str
    is_error: bool = True

    @property
    def message(self) -> str:
        return f"{self.name} has no effect: {self.reason}.{' Omit it.' if self.is_error else ''}"


def find_unused_options(config: RunConfig, data: TrainingData) -> list[UnusedOption]:
    """Return the options without effect. A value that the run would have anyway is never one."""
    model = HookDispatcher(copy.deepcopy(config.backbone), config.plugins)
    base_schedule, method = model.schedule(DEFAULT_PRESET), config.method
    round_count = change_settings(base_schedule, config.schedule_changes).rounds
    unused_options = list(_find_unused_plugins(config))
    reasons_by_name = method.find_unused_settings(model.can_reconstruct)
    for owner, base_settings in (("schedule", base_schedule), ("recipe", config.recipe)):
        for key, value in config.changes[owner].items():
            name = f"{owner}.{key}"
            is_for_pretraining = owner == "schedule" and key in PRETRAINING_SETTINGS
            disables_rounds = name in ("schedule.rounds", "recipe.self_train") and not value
            if is_for_pretraining or disables_rounds or value == getattr(base_settings, key):
                continue
            reason = "the recipe has no self-training rounds"
            if reason := reasons_by_name.get(name, "") if method.has_rounds else reason:
                unused_options.append(UnusedOption(name, reason, name not in BUDGET_SETTINGS))
            elif round_count == 0:
                # It applies once rounds are added on resume, where it can no longer be set.
                unused_options.append(UnusedOption(name, "rounds is 0", is_error=False))
    has_rounds = method.has_rounds and round_count > 0
    order_reason = (
        reasons_by_name.get("ordered") if has_rounds else "there are no self-training rounds"
    )
    return [
        *unused_options,
        *_find_unused_validation_options(config, data, order_reason),
        *_find_unused_inputs(config, data, model, has_rounds),
    ]


def _find_unused_validation_options(
    config: RunConfig, data: TrainingData, order_reason: str | None
) -> Iterator[UnusedOption]:
    """`order_reason` is why training ignores `ordered`, or None if it may use it."""
    if data.validation is None:
        reason = "it needs validation rows (--val, or the second argument of fit)"
        if config.early_stopping_epochs is not None:
            yield UnusedOption("early_stopping_epochs", reason)
        if config.selection_metric != DEFAULT_METRIC:
            yield UnusedOption("selection_metric", reason)
    if len(data.metadata.video_ids) == len(data.metadata):
        order_reason = "no training video has more than one sentence"
    if config.is_ordered and order_reason and data.validation is None:
        yield UnusedOption("ordered", f"{order_reason}, and there is no validation", is_error=False)


def _find_unused_plugins(config: RunConfig) -> Iterator[UnusedOption]:
    for plugin in config.plugins:
        name = f"The plugin {type(plugin).__name__}"
        if not (hook_names := list_plugin_hooks(config.backbone, plugin)):
            yield UnusedOption(name, "it has no method of selftrain.Hooks, and no state_dict")
        elif hook_names <= set(config.method.list_unused_hooks()):
            reason = f"the recipe does not call {' or '.join(sorted(hook_names))}"
            yield UnusedOption(name, reason, is_error=False)


def _find_unused_inputs(
    config: RunConfig, data: TrainingData, model: HookDispatcher, has_rounds: bool
) -> Iterator[UnusedOption]:
    """Check `text_encoder` and `word_vectors` against the backbone and the auxiliary ones."""
    backbone_name, field_names = type(model.backbone).__name__, []
    if (encoder := config.text_encoder) is not None:
        backbone_encoder = model.get_text_encoder_name()
        recorded_encoders = [
            config.inherited_encoder,
            (data.metadata.extractor or {}).get("text_encoder"),
        ]
        if backbone_encoder and not _is_same_encoder(encoder, backbone_encoder):
            reason = f"{backbone_name} has its own, {os.fspath(backbone_encoder)!r}"
            yield UnusedOption("text_encoder", reason)
        elif not any(
            _is_same_encoder(encoder, other_encoder)
            for other_encoder in (backbone_encoder, *recorded_encoders)
            if other_encoder
        ):
            field_names.append("text_encoder")
    # `build_model` decides whether a trained model can take word vectors.
    if data.word_vector_path is not None and get_trained_preparation(model.backbone) is None:
        field_names.append("word_vectors")

    for field_name in field_names:
        if reads_spec_field(model.backbone, field_name, data):
            continue
        if has_rounds and config.method.list_auxiliary_backbones(model) is None:
            continue
        auxiliary_backbones = config.create_auxiliary_backbones() if has_rounds else []
        if not any(
            reads_spec_field(backbone, field_name, data) for backbone in auxiliary_backbones
        ):
            names = " or ".join(type(backbone).__name__ for backbone in auxiliary_backbones)
            detail = f"nor does the auxiliary {names}" if names else "and no other model is trained"
            yield UnusedOption(field_name, f"{backbone_name} does not use it, {detail}")


def _is_same_encoder(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def reads_spec_field(backbone: nn.Module, field_name: str, data: TrainingData) -> bool:
    """Return whether `build` reads a field of its `DataSpec`, or retains the spec for later use."""
    if get_trained_preparation(backbone) is not None:
        return False
    accessed_fields = set()

    class ProbeSpec(DataSpec):
        def __getattribute__(self, name: str) -> Any:
            if name in _SPEC_FIELDS[field_name]:
                accessed_fields.add(name)
                raise LookupError(name)  # the rest of the build is not needed
            return super().__getattribute__(name)

    model = HookDispatcher(copy.deepcopy(backbone))
    spec = ProbeSpec(sum(data.metadata.feature_dims), 2, sentences=data.metadata.sentences)
    try:
        with fork_seeded_rng("unused options"):
            model.schedule(DEFAULT_PRESET)
            model.hook.build(spec=spec)
    except Exception:  # any other error is inconclusive, and the real build will report it
        return True
    spec_reference = weakref.ref(spec)
    del spec
    if not accessed_fields and spec_reference() is not None:
        gc.collect()  # only a reference cycle may be holding it
    return bool(accessed_fields) or spec_reference() is not None
