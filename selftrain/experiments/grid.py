"""The grid of backbones, recipes and variants that a comparison runs."""

import json
from collections.abc import Container, Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from selftrain.core.presets import Schedule
from selftrain.data.provenance import Provenance
from selftrain.errors import InputError
from selftrain.methods.base import PRETRAINING_SETTINGS
from selftrain.methods.recipe import RecipeLike, create_method, resolve_recipe
from selftrain.models.grounder import get_backbone, get_trained_preparation
from selftrain.training.run_config import split_settings
from selftrain.utils.config import format_choices, to_builtin

BACKBONE_RECIPE, CONTROL_RECIPE, NO_VARIANT = "backbone", "control", "no variant"
_VIEW_SETTINGS = ("strong_views", "stretch", "shift", "mask", "drop_words", "weak_mask")
_ROUND_SETTINGS = attrs.fields_dict(Schedule).keys() - PRETRAINING_SETTINGS


@attrs.frozen
class Variant:
    """Named overrides that add a table row for each backbone and recipe that they affect.

    Attributes:
        name: The name in the table and in `Comparison.find`.
        settings: Setting overrides, with the keys of --set.
        backbone: Restricts the variant to the backbone with this table name.
        recipe: Restricts the variant to one recipe, which need not be among the compared ones.
        plugins: Objects with hooks, or names of installed plugins. Never applied to `control`.
    """

    name: str
    settings: Mapping[str, Any] = attrs.field(factory=dict)
    backbone: str | None = None
    recipe: RecipeLike | None = None
    plugins: Sequence[Any] = ()


@attrs.frozen
class RunSpec:
    """One table row, identified by its three names.

    Attributes:
        method: The recipe or method that the name `recipe` denotes.
        settings: Overrides with their owner's prefix, as in "schedule.epochs".
        plugins: The plugins of the variant.
    """

    backbone: str
    recipe: str
    variant: str | None = None
    method: RecipeLike = attrs.field(default=BACKBONE_RECIPE, eq=False)
    settings: Mapping[str, Any] = attrs.field(factory=dict, eq=False)
    plugins: tuple[Any, ...] = attrs.field(default=(), eq=False)

    @property
    def label(self) -> str:
        return self.recipe if self.variant is None else f"{self.recipe} [{self.variant}]"

    @property
    def name(self) -> str:
        return f"{self.backbone} {self.label}"

    @property
    def overrides(self) -> dict[str, Any]:
        """Everything that the user set for this row, as JSON values under their --set keys."""
        overrides = {}
        settings = {**_get_instance_settings(self.method, "recipe."), **self.settings}
        for key, value in settings.items():
            owner, _, name = key.partition(".")
            overrides[name if split_settings({name: value}, self.method)[owner] else key] = value
        if plugin_names := [
            plugin if isinstance(plugin, str) else type(plugin).__name__ for plugin in self.plugins
        ]:
            overrides["plugin"] = plugin_names
        return dict(json.loads(_dump_json(overrides), parse_constant=str))

    def as_json(self) -> dict[str, Any]:
        return {"backbone": self.backbone, "recipe": self.recipe, "variant": self.variant}

    def find_baselines(self, specs: Sequence[RunSpec]) -> dict[str, RunSpec]:
        """Return the rows among `specs` that this row's gains are measured over, by role."""
        baselines: dict[str, RunSpec] = {}
        for spec in sorted(specs, key=lambda spec: spec.variant is not None):
            if spec.backbone != self.backbone or spec.variant not in (None, self.variant):
                continue
            if spec.recipe in (CONTROL_RECIPE, BACKBONE_RECIPE) and self.recipe != BACKBONE_RECIPE:
                expected_settings = _select_effective_settings(self.settings, spec.recipe)
                if _select_effective_settings(spec.settings, spec.recipe) == expected_settings:
                    baselines.setdefault(spec.recipe, spec)
            if spec.recipe == self.recipe and spec.variant is None:
                baselines[NO_VARIANT] = spec
        return {role: spec for role, spec in baselines.items() if spec != self}


def format_settings(settings: Mapping[str, Any]) -> list[str]:
    """Return KEY=VALUE strings in the syntax of --set."""
    return [
        f"{key}={value if value and isinstance(value, str) else _dump_json(value)}"
        for key, value in settings.items()
    ]


def _dump_json(value: Any) -> str:
    def convert_to_json(item: Any) -> Any:
        return to_builtin(item) if type(item).__module__ == "numpy" else str(item)

    return json.dumps(value, separators=(",", ":"), skipkeys=True, default=convert_to_json)


def _get_instance_settings(method: Any, prefix: str = "") -> dict[str, Any]:
    """Return the fields of a recipe or method instance that differ from its class's defaults."""
    if not attrs.has(type(method)):
        return {}
    values = attrs.asdict(
        method, recurse=False, filter=lambda field, field_value: field_value != field.default
    )
    return {prefix + name: value for name, value in values.items()}


def assign_table_names(objects: Any, kind: str) -> dict[str, Any]:
    """Map table names to backbones or recipes. `objects` is one of them, a list or a mapping."""
    if isinstance(objects, Mapping):
        return {str(name): value for name, value in objects.items()}
    objects_by_name: dict[str, Any] = {}
    for value in objects if isinstance(objects, list | tuple) else [objects]:
        source = get_backbone(value)
        if isinstance(source, str):
            value = name = source if ":" in source else source.lower()
        else:
            name = getattr(source, "__name__", type(source).__name__).lower()
            if kind == "recipe" and (settings := format_settings(_get_instance_settings(source))):
                name += f"({', '.join(settings)})"
        if objects_by_name.setdefault(name, value) != value:
            raise InputError(
                f"Two {kind}s are both named {name!r}. Pass {kind}s as a dict with unique names."
            )
    return objects_by_name


def find_finetuned_provenance(backbone: Any) -> Provenance | None:
    """Return the provenance of a fine-tuned model, or of a fine-tuned part of a module."""
    source = get_backbone(backbone)
    modules = source.modules() if isinstance(source, nn.Module) else ()
    preparations = filter(None, map(get_trained_preparation, modules))
    provenances = (preparation.provenance for preparation in preparations)
    return next((provenance for provenance in provenances if provenance.finetuning), None)


def mark_finetuned_names(backbones: Mapping[str, Any]) -> dict[str, Any]:
    """Append "(fine-tuned)" to the table names of models that have learned from timestamps."""
    return {
        f"{name} (fine-tuned)" if find_finetuned_provenance(backbone) else name: backbone
        for name, backbone in backbones.items()
    }


def _select_effective_settings(settings: Mapping[str, Any], recipe: str) -> dict[str, Any]:
    """Exclude the settings of teachers and views if `recipe` is `backbone` or `control`."""
    if recipe not in (BACKBONE_RECIPE, CONTROL_RECIPE):
        return dict(settings)
    unused_keys = {
        f"schedule.{name}"
        for name in (_VIEW_SETTINGS if recipe == CONTROL_RECIPE else _ROUND_SETTINGS)
    }
    return {
        key: value
        for key, value in settings.items()
        if key not in unused_keys and not key.startswith("recipe.")
    }


def _exclude_recipe_fields(settings: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {
        key: value for key, value in settings.items() if key.removeprefix("recipe.") not in names
    }


def qualify_settings(settings: Mapping[str, Any], recipe_fields: Container[str]) -> dict[str, Any]:
    """Prefix each key with its owner. `recipe_fields` are the fields of all compared recipes."""
    qualified_settings = {}
    for key, value in settings.items():
        owner, (name,) = next(item for item in split_settings({key: value}).items() if item[1])
        is_method_field = owner == "backbone" and key in recipe_fields
        qualified_settings[f"{'recipe' if is_method_field else owner}.{name}"] = value
    return qualified_settings


def list_recipe_fields(*recipes: RecipeLike) -> set[str]:
    return {name for recipe in recipes for name in attrs.fields_dict(type(resolve_recipe(recipe)))}


def plan_runs(
    backbones: Sequence[str], recipes: Any, variants: Sequence[Variant], settings: Mapping[str, Any]
) -> list[RunSpec]:
    """Return the table rows in order. Each self-training row has a control with its schedule."""
    recipes = assign_table_names(recipes, "recipe")
    if not backbones or not recipes:
        raise InputError(
            f"backbones={list(backbones)} and recipes={list(recipes)}: expected at least one of "
            "each."
        )
    variant_recipes = [
        recipes
        if variant.recipe is None
        else {name: recipes[name] for name in recipes if variant.recipe in (name, recipes[name])}
        or assign_table_names(variant.recipe, "recipe")
        for variant in variants
    ]
    all_fields = list_recipe_fields(
        *(method for methods in (recipes, *variant_recipes) for method in methods.values())
    )
    specs: dict[RunSpec, RunSpec] = {}

    def add_spec(backbone: str, recipe: str, method: RecipeLike, variant: Variant) -> RunSpec:
        is_baseline = recipe in (BACKBONE_RECIPE, CONTROL_RECIPE)
        if is_baseline and resolve_recipe(method) != resolve_recipe(recipe):
            raise InputError(
                f"The name {recipe!r} in recipes is reserved for the built-in recipe. Choose "
                "another name."
            )
        # A row skips the fields that only other recipes have. Baselines skip all recipe fields.
        skipped_fields = all_fields - (set() if is_baseline else list_recipe_fields(method))
        shared_settings = _exclude_recipe_fields(
            qualify_settings(settings, all_fields), skipped_fields
        )
        variant_settings = _exclude_recipe_fields(
            qualify_settings(variant.settings, all_fields), skipped_fields
        )
        variant_settings = _select_effective_settings(variant_settings, recipe)
        plugins = () if recipe == CONTROL_RECIPE else tuple(variant.plugins)
        name = variant.name if variant_settings or plugins else None
        spec = RunSpec(backbone, recipe, name, method, shared_settings | variant_settings, plugins)
        if not is_baseline and create_method(method).has_rounds:
            add_spec(backbone, CONTROL_RECIPE, CONTROL_RECIPE, variant)
        existing_spec = specs.setdefault(spec, spec)
        if (existing_spec.settings, existing_spec.plugins) != (spec.settings, plugins):
            raise InputError(f"Two variants have the same name: {spec.name}. Rename one of them.")
        return spec

    for backbone in backbones:
        for recipe in sorted(recipes, key=lambda name: name != BACKBONE_RECIPE):
            add_spec(backbone, recipe, recipes[recipe], Variant(""))
    for variant, methods in zip(variants, variant_recipes, strict=True):
        if variant.backbone is not None and variant.backbone not in backbones:
            raise InputError(
                f"The variant {variant.name!r} has backbone={variant.backbone!r}, which is "
                f"not being compared. {format_choices(variant.backbone, backbones)}"
            )
        variant_specs = [
            add_spec(backbone, recipe, method, variant)
            for backbone in ([variant.backbone] if variant.backbone else backbones)
            for recipe, method in methods.items()
        ]
        if not any(spec.variant for spec in variant_specs):
            raise InputError(
                f"The variant {variant.name!r} changes none of the rows that it applies to. Give "
                "it a nonempty name, and a setting or plugin that one of its recipes uses."
            )
    return sorted(specs, key=lambda spec: backbones.index(spec.backbone))
