"""Resolving the user's options into a backbone, a method, settings and plugins."""

import contextlib
import copy
import json
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
from torch import nn

from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import DEFAULT_PRESET, PresetBackbone, Schedule
from selftrain.data.custom_encoder import is_custom_encoder
from selftrain.errors import InputError, PluginError
from selftrain.methods.base import VIEW_LETTERS, SelfTrainingMethod
from selftrain.methods.recipe import Recipe, RecipeLike, create_method, resolve_recipe
from selftrain.models.factory import (
    format_class_path,
    instantiate_backbone,
    list_setting_names,
    resolve_backbone_factory,
)
from selftrain.models.grounder import Grounder, get_backbone, get_trained_preparation
from selftrain.models.migration import restore_implicit_settings
from selftrain.training.optimizer_settings import (
    OPTIMIZER_SETTINGS,
    apply_optimizer_settings,
    select_optimizer_settings,
)
from selftrain.training.run_record import DEFAULT_METRIC, RunRecord, find_differences
from selftrain.utils.config import (
    change_settings,
    contains_class_reference,
    format_choices,
    get_class_defaults,
    suggest_name,
)
from selftrain.utils.filesystem import PathLike
from selftrain.utils.registry import find_backbone_extension, list_extension_names, load_extension
from selftrain.utils.rng import fork_seeded_rng

_DEFAULT_RECIPE_SETTINGS = Recipe()


@attrs.frozen(eq=False)
class RunConfig:
    """The options of one run, resolved and validated without its data.

    Attributes:
        backbone: A new backbone, before `build`.
        method: The method, with `changes["recipe"]` applied.
        recipe: The recipe or method before `changes`.
        recipe_name: The string that selected `recipe`, or None for an object or a class.
        changes: The user's settings, by owner.
        recorded_schedule: The schedule of the run that is resumed or repeated, or else empty.
        text_encoder: The encoder's name that the user provided for this run.
        inherited_encoder: The encoder in the record of a trained input model.
        is_ordered, selection_metric, early_stopping_epochs: The options of `SelfTrainer`.
    """

    backbone: nn.Module
    method: SelfTrainingMethod
    recipe: Recipe | SelfTrainingMethod
    recipe_name: str | None
    changes: Mapping[str, Mapping[str, Any]]
    recorded_schedule: Mapping[str, Any]
    plugins: list[object]
    default_plugins: list[object]
    text_encoder: PathLike | None
    inherited_encoder: str | None
    is_ordered: bool = False
    selection_metric: str = DEFAULT_METRIC
    early_stopping_epochs: int | None = None

    @property
    def method_settings(self) -> dict[str, Any]:
        return _serialize_settings(self.method, attrs.asdict(self.method))

    @property
    def default_method_settings(self) -> dict[str, Any]:
        """The class defaults of the settings, for a checkpoint that predates one."""
        return _serialize_settings(self.method, get_class_defaults(type(self.recipe)))

    @property
    def schedule_changes(self) -> dict[str, Any]:
        """The overrides of the backbone's schedule."""
        return {**self.recorded_schedule, **self.changes["schedule"]}

    @property
    def method_reference(self) -> dict[str, str | None] | None:
        """The method's entry point and class. None for a `Recipe`, whose settings identify it."""
        if not isinstance(self.recipe, SelfTrainingMethod):
            return None
        name = (self.recipe_name or "").lower()
        is_registered = name in list_extension_names("recipe")
        return {
            "name": name if is_registered else None,
            "class": format_class_path(type(self.method)),
        }

    def resolve_schedule(self) -> Schedule:
        """Return the backbone's schedule under the default preset, with the changes applied."""
        schedule = HookDispatcher(copy.deepcopy(self.backbone)).schedule(DEFAULT_PRESET)
        return change_settings(schedule, self.schedule_changes)

    def create_auxiliary_backbones(self) -> list[nn.Module]:
        """Return a new instance of each auxiliary backbone that the method declares."""
        student = HookDispatcher(self.backbone, [*self.default_plugins, *self.plugins])
        with fork_seeded_rng("auxiliary backbones"):
            sources = self.method.list_auxiliary_backbones(student) or ()
            return [create_auxiliary_backbone(source, {}) for source in sources]


def resolve_run_config(
    backbone: Any,
    recipe: RecipeLike,
    *,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: Iterable[Any] = (),
    seed: int = 0,
    text_encoder: Any = None,
    record: RunRecord | None = None,
) -> RunConfig:
    """Resolve the arguments of `SelfTrainer`. An invalid setting raises InputError.

    Args:
        record: The run that is resumed or repeated. Its settings replace those of the preset and of
            the named recipe, which may have changed since. The user's settings take precedence.
    """
    base_recipe = resolve_recipe(recipe)
    recorded_schedule = {}
    if record is not None:
        base_recipe = _restore_recipe(recipe, base_recipe, record)
        defaults = attrs.asdict(Schedule())
        recorded_schedule = {key: record.schedule.get(key, defaults[key]) for key in defaults}
    changes = split_settings(settings or {}, base_recipe)
    method = create_method(change_settings(base_recipe, changes["recipe"]))
    _serialize_settings(method, attrs.asdict(method))
    change_settings(Schedule(), changes["schedule"])
    with fork_seeded_rng(seed, "construction"):
        module = _restore_backbone(backbone, preset, changes["backbone"], base_recipe, record)
    plugin_objects = create_plugins(plugins)
    model = HookDispatcher(module, plugin_objects)
    return RunConfig(
        backbone=module,
        method=method,
        recipe=base_recipe,
        recipe_name=recipe if isinstance(recipe, str) else None,
        changes=changes,
        recorded_schedule=recorded_schedule,
        plugins=plugin_objects,
        default_plugins=create_default_plugins(model) if method.has_rounds else [],
        text_encoder=None if is_custom_encoder(text_encoder) else text_encoder,
        inherited_encoder=(
            backbone.record.get("text_encoder") if isinstance(backbone, Grounder) else None
        ),
    )


def _restore_recipe(
    source: RecipeLike, recipe: Recipe | SelfTrainingMethod, record: RunRecord
) -> Recipe | SelfTrainingMethod:
    """Return `recipe` with the recorded settings, if `source` is the recorded name or a class."""
    is_recorded_name = isinstance(source, str) and source.lower() == record.recipe_name.lower()
    if not (is_recorded_name or isinstance(source, type)):
        return recipe  # all settings of an instance are explicit
    fields = attrs.fields_dict(type(recipe))
    # A value with a colon may be "module:Class", and a file must not trigger an import.
    settings = {
        name: value
        for name, value in (get_class_defaults(type(recipe)) | record.recipe_settings).items()
        if name in fields and fields[name].init and not contains_class_reference(value)
    }
    with contextlib.suppress(InputError):  # the comparison of the records reports the difference
        return change_settings(recipe, settings)
    return recipe


def _restore_backbone(
    source: Any,
    preset: str | None,
    settings: Mapping[str, Any],
    recipe: RecipeLike,
    record: RunRecord | None,
) -> nn.Module:
    """`create_backbone`, with the recorded settings in place of the preset's."""
    factory = resolve_backbone_factory(source)
    backbone_class = factory if isinstance(factory, type) else type(factory)
    if record is not None:
        instance = get_backbone(source)
        settings = select_optimizer_settings(instance, record.backbone_arguments) | dict(settings)
    if record is None or not _is_recorded_class(backbone_class, record):
        return create_backbone(source, preset, settings, recipe)
    if factory is backbone_class and preset in (None, record.backbone_arguments.get("preset")):
        # The user's settings may be valid only in combination with the recorded ones.
        setting_names = list_setting_names(factory) or ()
        recorded_settings = {
            name: value
            for name, value in record.backbone_arguments.items()
            if name in setting_names
        }
        settings = recorded_settings | dict(settings)
    backbone = create_backbone(source, preset, settings, recipe)
    if get_trained_preparation(backbone) is None:
        restore_implicit_settings(backbone, record.backbone_arguments)
    return backbone


def _is_recorded_class(backbone_class: type, record: RunRecord) -> bool:
    if not issubclass(backbone_class, PresetBackbone):
        return False
    extension = find_backbone_extension(backbone_class)
    return not record.backbone_names.isdisjoint(
        {format_class_path(backbone_class), extension and extension.name}
    )


def _serialize_settings(method: SelfTrainingMethod, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` as JSON values, with a class as "module:qualname"."""

    def convert_value(value: Any) -> str:
        if not isinstance(value, type):
            raise PluginError(
                f"A setting of {type(method).__name__} is a {type(value).__name__}. Settings are "
                "stored in run.json, so they must be JSON values or classes."
            )
        return format_class_path(value)

    return dict(json.loads(json.dumps(settings, default=convert_value)))


def _list_settings_by_owner(recipe: RecipeLike | None) -> dict[str, list[str]]:
    setting_names_by_owner = {"schedule": list(attrs.fields_dict(Schedule))}
    if recipe is not None:
        setting_names_by_owner["recipe"] = list(attrs.fields_dict(type(resolve_recipe(recipe))))
    return setting_names_by_owner


def split_settings(
    settings: Mapping[str, Any], recipe: RecipeLike | None = _DEFAULT_RECIPE_SETTINGS
) -> dict[str, dict[str, Any]]:
    """Group settings by owner: the prefix's, else the schedule, `recipe` or the backbone."""
    setting_names_by_owner = _list_settings_by_owner(recipe)
    changes: dict[str, dict[str, Any]] = {
        owner: {} for owner in ("backbone", *setting_names_by_owner)
    }
    for key, value in settings.items():
        owner, _, name = key.partition(".")
        if owner not in changes or not name:
            owners = (owner for owner, names in setting_names_by_owner.items() if key in names)
            owner, name = next(owners, "backbone"), key
        changes[owner][name] = value
    return changes


def create_backbone(
    source: Any,
    preset: str | None,
    settings: Mapping[str, Any],
    recipe: RecipeLike | None = None,
) -> nn.Module:
    """Return a new backbone; `source` is never modified. `recipe` only improves error messages."""
    arguments = {**({} if preset is None else {"preset": preset}), **settings}
    if isinstance(source, str | type):
        factory = resolve_backbone_factory(source)
        try:
            return instantiate_backbone(factory, arguments)
        except InputError:
            if (names := list_setting_names(factory)) is not None:
                _reject_unknown_settings(
                    settings, {"backbone": names, **_list_settings_by_owner(recipe)}
                )
            raise
    backbone: nn.Module = copy.deepcopy(get_backbone(source))
    if arguments:
        apply_optimizer_settings(backbone, arguments)
        _validate_instance_arguments(backbone, arguments, recipe)
    return backbone


def create_auxiliary_backbone(source: Any, settings: Mapping[str, Any]) -> nn.Module:
    """`create_backbone`, which also accepts a function that returns the source."""
    is_function = callable(source) and not isinstance(source, type | nn.Module | Grounder)
    return create_backbone(source() if is_function else source, None, settings)


def _validate_instance_arguments(
    backbone: nn.Module, requested_arguments: Mapping[str, Any], recipe: RecipeLike | None
) -> None:
    """An instance cannot be reconfigured, so only the values that it already has are accepted."""
    arguments = HookDispatcher(backbone).arguments()
    for name, value in requested_arguments.items():
        if name != "preset" and name not in arguments:
            known_names = [key for keys in _list_settings_by_owner(recipe).values() for key in keys]
            raise InputError(
                f"{name}={value!r} is not a setting of the schedule or the recipe, and a backbone "
                "instance takes its settings in its constructor. "
                f"{format_choices(name, known_names)}"
            )
        if find_differences({name: arguments.get(name)}, {name: value}):
            raise InputError(
                f"Cannot set {name}={value!r}: this {type(backbone).__name__} is an instance or a "
                f"saved model with {name}={arguments.get(name)!r}. Omit {name}, or pass the "
                "backbone by name to construct a new one. A trained model accepts new values of "
                f"{', '.join(OPTIMIZER_SETTINGS)}."
            )


def _reject_unknown_settings(
    settings: Iterable[str], setting_names_by_owner: Mapping[str, list[str]]
) -> None:
    """An unknown key is routed to the backbone, but it may be a misspelling of any owner's."""
    known_names = [name for names in setting_names_by_owner.values() for name in names]
    if unknown_names := [name for name in settings if name not in known_names]:
        owner_lines = (
            f"\nThe {owner} has: {', '.join(setting_names_by_owner[owner]) or '(none)'}."
            for owner in setting_names_by_owner
        )
        hint = suggest_name(unknown_names[0], known_names)
        summary = f"There is no setting {unknown_names[0]!r}. {hint}"
        raise InputError(summary.rstrip() + "".join(owner_lines)) from None


def create_plugins(plugins: Iterable[Any]) -> list[object]:
    """Return `plugins`, with each name replaced by an instance of that installed plugin."""
    return [
        load_extension("plugin", plugin)() if isinstance(plugin, str) else plugin
        for plugin in plugins
    ]


def create_default_plugins(model: HookDispatcher) -> list[object]:
    """Return the built-in augmentations, unless the backbone has its own."""
    view_letters = "" if model.implements("augment") else VIEW_LETTERS
    return [load_extension("view", letter)() for letter in view_letters]
