"""Validated fields of frozen settings classes, and type-checked overrides by name."""

import difflib
import functools
import math
import os
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs

from selftrain.errors import InputError

_get_type_hints = functools.lru_cache(typing.get_type_hints)


def to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar or array to Python numbers and lists. Other values are unchanged."""
    return value.tolist() if type(value).__module__ == "numpy" else value


def create_bounded_field(default: Any, low: float, high: float = math.inf) -> Any:
    """Declare a range-checked numeric setting of an attrs class.

    Args:
        default: The default value.
        low: The inclusive minimum.
        high: The inclusive maximum.

    Returns:
        An attrs field. It converts NumPy scalars, accepts None, and raises InputError on
            construction if the value is out of range.
    """

    def validate_range(_: object, field: attrs.Attribute[Any], value: float | None) -> None:
        if value is not None and not low <= value <= high:
            expected_range = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"The setting {field.name} must be {expected_range}, not {value}.")

    return attrs.field(default=default, validator=validate_range, converter=to_builtin)


def create_choice_field(default: Any) -> Any:
    """Declare a setting of an attrs class whose annotation is `Literal` or `tuple[Literal, ...]`.

    Args:
        default: The default value.

    Returns:
        An attrs field that raises InputError on construction if the value is not a listed choice.
    """

    def validate_choice(instance: Any, field: attrs.Attribute[Any], value: Any) -> None:
        _coerce_setting(instance.__class__, field.name, value)

    return attrs.field(default=default, validator=validate_choice)


def suggest_name(name: object, choices: Iterable[str]) -> str:
    """Return "Did you mean ...? " with the closest of `choices`, or "" if none is close."""
    matches = difflib.get_close_matches(str(name), list(choices), n=1)
    return f"Did you mean {matches[0]!r}? " if matches else ""


def format_choices(name: object, choices: Iterable[str]) -> str:
    """Return the hint for an unknown `name`: the closest match, then all `choices`."""
    choices = list(choices)
    return f"{suggest_name(name, choices)}Choose from: {', '.join(choices) or '(none)'}."


def contains_class_reference(value: Any) -> bool:
    """Return whether a JSON value contains a string that may be "module:Class"."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return any(map(contains_class_reference, value))
    return isinstance(value, str) and ":" in value


def get_class_defaults(settings_class: type) -> dict[str, Any]:
    """Return the defaults of an attrs class, except those that depend on another field."""
    defaults = {}
    for field in attrs.fields(settings_class):
        default: Any = field.default
        if (
            field.init
            and default is not attrs.NOTHING
            and not getattr(default, "takes_self", False)
        ):
            defaults[field.name] = default.factory() if hasattr(default, "takes_self") else default
    return defaults


def change_settings[S](settings: S, changes: Mapping[str, Any]) -> S:
    """Return a copy of an attrs instance with `changes` applied, after checking their types."""
    settings_class: Any = type(settings)
    fields, type_hints = attrs.fields_dict(settings_class), _get_type_hints(settings_class)
    values = {}
    for name, field in fields.items():
        if field.init and name not in changes:
            # The instance may hold a NumPy scalar, or a choice that no validator has checked.
            if typing.get_origin(type_hints.get(name)) is Literal:
                values[name] = _coerce_setting(settings_class, name, getattr(settings, name))
            elif getattr(value := getattr(settings, name), "ndim", None) == 0:
                values[name] = to_builtin(value)
    for name, value in changes.items():
        if name not in fields:
            raise InputError(f"There is no setting {name!r}. {format_choices(name, fields)}")
        values[name] = _coerce_setting(settings_class, name, value)
    return typing.cast(S, attrs.evolve(typing.cast(Any, settings), **values))


def _coerce_setting(settings_class: Any, name: str, value: Any) -> Any:
    """Return `value` converted to the annotated type of the field `name`, or raise InputError."""
    type_hint = _get_type_hints(settings_class).get(name, Any)
    for candidate in (
        _convert_to_builtin_types(value, tuple),
        _convert_to_builtin_types(value, list),
        value,
    ):
        if _matches_type(candidate, type_hint):
            return candidate
    raise InputError(f"The setting {name} must be {_describe_type(type_hint)}, not {value!r}.")


def _convert_to_builtin_types(value: Any, sequence_type: Any) -> Any:
    """Convert NumPy values and paths to built-in types, and sequences to `sequence_type`."""
    value = to_builtin(value)
    if isinstance(value, list | tuple):
        return sequence_type(_convert_to_builtin_types(item, sequence_type) for item in value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _matches_type(value: Any, type_hint: Any) -> bool:
    origin, type_args = typing.get_origin(type_hint), typing.get_args(type_hint)
    if type_hint is Any:
        return True
    if origin is Literal:
        return value in type_args
    if origin is typing.Union:
        return any(_matches_type(value, type_arg) for type_arg in type_args)
    if origin is tuple and ... not in type_args:
        has_expected_length = isinstance(value, tuple) and len(value) == len(type_args)
        return has_expected_length and all(map(_matches_type, value, type_args, strict=True))
    if origin in (tuple, list):
        return isinstance(value, origin) and all(
            _matches_type(item, type_args[0]) for item in value
        )
    if type_hint is float:
        return _matches_type(value, int) or (isinstance(value, float) and math.isfinite(value))
    return isinstance(value, origin or type_hint) and (
        type_hint is bool or not isinstance(value, bool)
    )


def _describe_type(type_hint: Any) -> str:
    origin, type_args = typing.get_origin(type_hint), typing.get_args(type_hint)
    if origin is Literal:
        return "one of " + ", ".join(map(str, type_args))
    if origin is typing.Union:
        return " or ".join(map(_describe_type, type_args))
    if origin is tuple and ... not in type_args:
        return f"a list of {len(type_args)} items: {', '.join(map(_describe_type, type_args))}"
    if origin in (tuple, list):
        return f"a list, each item {_describe_type(type_args[0])}"
    names = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
    return "null" if type_hint is type(None) else names.get(type_hint, str(type_hint))
