"""Resolving a backbone's name to a class, and instantiating it."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import attrs
from torch import nn

from selftrain.core.presets import PresetBackbone
from selftrain.errors import InputError, PluginError
from selftrain.models.wrapper import ModuleBackboneAdapter
from selftrain.utils.registry import find_backbone_extension, import_object


def resolve_backbone_factory(source: Any) -> Any:
    """Return the class, function or instance that a trusted name refers to, or else `source`."""
    return import_object("backbone", source) if isinstance(source, str) else source


def instantiate_backbone(factory: Any, arguments: Mapping[str, Any]) -> nn.Module:
    """Instantiate the result of `resolve_backbone_factory` with `arguments`."""
    if not callable(factory):
        raise PluginError(
            f"backbone={factory!r} is not a backbone. Pass a torch.nn.Module subclass as "
            "module:Class."
        )
    if isinstance(factory, nn.Module) and not arguments:
        return copy.deepcopy(factory)
    name = getattr(factory, "__name__", type(factory).__name__)
    if mismatch := find_argument_mismatch(factory, arguments):
        raise InputError(
            f"{name} cannot be constructed from the settings {sorted(arguments)}: {mismatch}. "
            "Pass its constructor's keyword arguments with --set KEY=VALUE, or use a factory "
            "function."
        )
    backbone = factory(**arguments)
    if not isinstance(backbone, nn.Module):
        raise PluginError(f"{name} returned a {type(backbone).__name__}, not a torch.nn.Module.")
    if arguments and not hasattr(backbone, "arguments"):
        # Otherwise a saved model would be reloaded with the default arguments.
        vars(backbone)["arguments"] = _ArgumentsHook(dict(arguments)).arguments
    return backbone


def find_argument_mismatch(factory: Any, arguments: Mapping[str, Any]) -> str | None:
    """Return the reason why `factory(**arguments)` is an invalid call, or None."""
    try:
        _get_signature(factory).bind(**arguments)
    except TypeError as error:
        return str(error)
    return None


def list_setting_names(factory: Any) -> list[str] | None:
    """Return the keyword arguments of `factory`, or None if it accepts arbitrary ones."""
    parameters = _get_signature(factory).parameters.values()
    names = [
        parameter.name
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if isinstance(factory, type) and issubclass(factory, PresetBackbone):
        return [*names, *attrs.fields_dict(type(next(iter(factory.presets.values())).settings))]
    return (
        None if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters) else names
    )


def _get_signature(factory: Any) -> inspect.Signature:
    has_no_parameters = isinstance(factory, nn.Module) or factory.__init__ is nn.Module.__init__
    return inspect.Signature() if has_no_parameters else inspect.signature(factory)


@attrs.frozen
class _ArgumentsHook:
    """The `arguments` hook of a backbone that was constructed from settings and defines none."""

    values: Mapping[str, Any]

    def arguments(self) -> Mapping[str, Any]:
        return self.values


def format_class_path(class_object: type) -> str:
    """Return "module:qualname", which identifies a class in saved files."""
    return f"{class_object.__module__}:{class_object.__qualname__}"


def describe_backbone(backbone: nn.Module) -> dict[str, Any]:
    """Return the backbone's registered name, its package and its class path."""
    extension = find_backbone_extension(type(backbone))
    class_path = format_class_path(type(backbone))
    if isinstance(backbone, ModuleBackboneAdapter):
        class_path = f"selftrain:wrap({type(backbone.module).__qualname__})"
    name, package = (extension.name, extension.package) if extension else (None, None)
    return {"name": name, "package": package, "class": class_path}
