"""Rejecting hook implementations that pluggy would silently skip or call incorrectly."""

import difflib
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence

import pluggy

from selftrain.errors import PluginError
from selftrain.utils.config import format_choices


def register_plugin(
    manager: pluggy.PluginManager,
    plugin: object,
    hook_arguments: Mapping[str, Sequence[str]],
    backbone_only_hooks: Collection[str],
) -> None:
    """Register `plugin`, and raise PluginError if one of its hooks is invalid or misspelled.

    Args:
        hook_arguments: The argument names of every hook specification.
        backbone_only_hooks: The hooks that this plugin must not implement.
    """
    class_name = type(plugin).__name__
    try:
        manager.register(plugin)
    except pluggy.PluginValidationError as error:
        raise PluginError(
            f"{class_name} has a hook with the wrong argument names or options. "
            f"Declare it as selftrain.Hooks does.\n{error}"
        ) from error
    except ValueError as error:
        raise PluginError(f"{class_name} is passed twice in plugins. Pass it once.") from error
    unimplemented_hooks = hook_arguments.keys() - set(backbone_only_hooks)
    for caller in manager.get_hookcallers(plugin) or ():
        hook = caller.name
        unimplemented_hooks.discard(hook)
        for impl in (impl for impl in caller.get_hookimpls() if impl.plugin is plugin):
            if isinstance(plugin, type) and inspect.isfunction(
                inspect.getattr_static(plugin, hook, None)
            ):
                raise PluginError(f"The plugin {plugin.__name__} is a class. Pass an instance.")
            if hook in backbone_only_hooks:
                raise PluginError(
                    f"The plugin {class_name} implements {hook}, which is called only on the "
                    "backbone. Move it to the backbone's class, or rename it."
                )
            if hook in hook_arguments:
                _validate_arguments(impl, f"{class_name}.{hook}", hook_arguments[hook])
            elif not impl.optionalhook:
                hint = format_choices(hook, hook_arguments)
                raise PluginError(f"{class_name} implements an unknown hook {hook!r}. {hint}")
    for name in dir(plugin):
        for hook in _find_similar_hooks(name, frozenset(unimplemented_hooks)):
            is_registered = manager.parse_hookimpl_opts(plugin, name) is not None
            if not is_registered and _is_misspelled(plugin, name, hook, hook_arguments[hook]):
                raise PluginError(
                    f"{class_name}.{name} is not a hook and would never be called as one. Did you "
                    f"mean {hook!r}? If it is a helper method, rename it, for example to _{name}."
                )


def _validate_arguments(
    impl: pluggy.HookImpl, method_name: str, expected_arguments: Sequence[str]
) -> None:
    parameters = inspect.signature(impl.function).parameters
    omitted_arguments = [name for name in expected_arguments if name not in parameters]
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty
        if parameter.kind is parameter.KEYWORD_ONLY and (name in expected_arguments or is_required):
            raise PluginError(
                f"{method_name} would never receive its argument {name}, because it is "
                "keyword-only. Declare it before the *."
            )
        matches = difflib.get_close_matches(name, omitted_arguments, n=1, cutoff=0.75)
        if matches and not is_required and name not in expected_arguments:
            raise PluginError(
                f"{method_name} would always use the default of {name}, because the hook has no "
                f"such argument. Did you mean {matches[0]!r}?"
            )


@functools.lru_cache(maxsize=4096)
def _find_similar_hooks(name: str, hooks: frozenset[str]) -> list[str]:
    # Requiring the same initial excludes private names, and words such as `report` for `export`.
    candidates = [hook for hook in hooks if hook[0] == name[:1].lower()]
    return difflib.get_close_matches(name.lower(), candidates, cutoff=0.7)


def _is_misspelled(plugin: object, name: str, hook: str, expected_arguments: Sequence[str]) -> bool:
    """Return whether the undecorated attribute `name` is a method with the arguments of `hook`."""
    attribute = inspect.getattr_static(plugin, name, None)  # does not evaluate properties
    if not inspect.isfunction(getattr(attribute, "__func__", attribute)):
        return False
    actual_arguments = set(inspect.signature(getattr(plugin, name)).parameters)
    if expected_arguments and actual_arguments == set(expected_arguments):
        return True
    # A partial or empty argument list is weaker evidence, so the name must be closer.
    is_typo = abs(len(name) - len(hook)) <= 2 and difflib.get_close_matches(name, [hook], 1, 0.8)
    return (
        bool(is_typo)
        and actual_arguments <= set(expected_arguments)
        and bool(actual_arguments or not expected_arguments)
    )
