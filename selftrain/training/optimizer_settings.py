"""The settings of a trained backbone that may change when its training continues."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import PresetBackbone
from selftrain.models.grounder import get_trained_preparation
from selftrain.utils.config import change_settings

OPTIMIZER_SETTINGS = ("learning_rate", "warmup", "epsilon", "clip", "weight_decay", "betas")


def select_optimizer_settings(backbone: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` that configure the optimizer of `backbone`, if it is trained."""
    if get_trained_preparation(backbone) is None:
        return {}
    arguments = HookDispatcher(backbone).arguments()
    return {
        key: settings[key] for key in OPTIMIZER_SETTINGS if key in settings and key in arguments
    }


def apply_optimizer_settings(backbone: nn.Module, settings: Mapping[str, Any]) -> None:
    """Change a trained backbone in place, through its `settings` or attributes of these names."""
    for name, value in select_optimizer_settings(backbone, settings).items():
        if isinstance(backbone, PresetBackbone) and hasattr(backbone.settings, name):
            backbone.settings = change_settings(backbone.settings, {name: value})
        elif hasattr(backbone, name):
            setattr(backbone, name, value)
