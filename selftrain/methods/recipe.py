"""The settings of the built-in methods, and the resolution of `recipe=` to a method."""

import difflib
import inspect
from typing import Any, Literal

import attrs

from selftrain.errors import InputError, PluginError
from selftrain.methods.base import STUDENT, VIEW_LETTERS, SelfTrainingMethod, validate_views
from selftrain.utils.config import create_bounded_field, create_choice_field, format_choices
from selftrain.utils.registry import (
    import_object,
    list_extension_names,
    load_extension,
    wrap_plugin_errors,
)

DEFAULT_RECIPE = "guided"


@attrs.frozen
class Recipe:
    """The settings of the built-in methods. The defaults are the paper's, as printed.

    Attributes:
        teacher: Selects the method. "alternating" trains teacher and student in alternation,
            "mean" is the student's EMA, "self" is the student itself, "advisor" is cross-fitted,
            by default or from the `advisor` hook, and "none" continues with the backbone loss.
        self_train: Whether any rounds follow pretraining.
        views: The strong augmentations: V (stretch and shift), M (mask frames), D (drop words).
        weighting: A row's weight, from the teacher's uncertainty u: "printed" is σ(λu), "falling"
            is one minus u's normalized rank, and "none" is ½, with no dropout passes.
        passes: D, the number of the teacher's forward passes with dropout.
        consistency_weight: The weight of L_s and L_t.
        student_lambda, teacher_lambda: The uncertainty scales λ₁ of L_s and λ₂ of L_t.
        reconstruction: Whether to add L_rank and L_rec, if the backbone can reconstruct.
        teacher_margin, negative_margin: m₁ and m₂ of L_rank.
        hidden_share: The fraction of words that L_rank and L_rec mask.
        momentum: The EMA decay of the mean teacher, per batch.
        overlap_weight, coverage_weight, choice_weight, reconstruction_weight: The weights of the
            terms that replace Eq. 4-7 with an advisor.

    Raises:
        InputError: A value is out of range or is not a listed choice.
    """

    teacher: Literal["alternating", "mean", "self", "advisor", "none"] = create_choice_field(
        "alternating"
    )
    self_train: bool = True
    views: str = attrs.field(default=VIEW_LETTERS, validator=validate_views)
    weighting: Literal["printed", "falling", "none"] = create_choice_field("printed")
    passes: int = create_bounded_field(5, 2)
    consistency_weight: float = create_bounded_field(10.0, 0)
    student_lambda: float = 1.0
    teacher_lambda: float = 2.0
    reconstruction: bool = True
    teacher_margin: float = 0.10
    negative_margin: float = 0.15
    hidden_share: float = create_bounded_field(0.3, 0, 1)
    momentum: float = create_bounded_field(0.99, 0, 1)
    overlap_weight: float = create_bounded_field(5.0, 0)
    coverage_weight: float = create_bounded_field(3.0, 0)
    choice_weight: float = create_bounded_field(1.0, 0)
    reconstruction_weight: float = create_bounded_field(2.0, 0)


type RecipeLike = str | Recipe | SelfTrainingMethod | type[SelfTrainingMethod]


def resolve_recipe(recipe: RecipeLike) -> Recipe | SelfTrainingMethod:
    """Return the settings object for `recipe`. A `file.py:Class` runs code and must be trusted."""
    resolved_recipe: Any = recipe
    if isinstance(recipe, str):
        recipe_names = list_extension_names("recipe")
        if ":" in recipe or recipe.endswith(".py"):
            resolved_recipe = import_object("method", recipe)
        elif recipe.lower() in recipe_names:
            resolved_recipe = load_extension("recipe", recipe)
        else:
            raise InputError(
                f"There is no recipe {recipe!r}. {format_choices(recipe, recipe_names)}"
            )
    if isinstance(resolved_recipe, type) and issubclass(
        resolved_recipe, Recipe | SelfTrainingMethod
    ):
        error_message = f"The method {resolved_recipe.__name__} cannot be constructed"
        with wrap_plugin_errors(error_message, "Give every field a default, or pass an instance."):
            resolved_recipe = resolved_recipe()
    if isinstance(resolved_recipe, SelfTrainingMethod):
        _validate_method_class(type(resolved_recipe))
    if not isinstance(resolved_recipe, Recipe | SelfTrainingMethod):
        raise PluginError(
            f"recipe={recipe!r} is not a method. Expected a recipe's name, a Recipe, or a subclass "
            "or instance of selftrain.SelfTrainingMethod."
        )
    return resolved_recipe


def create_method(recipe: RecipeLike) -> SelfTrainingMethod:
    """Return the method for `recipe`. A `Recipe` selects the entry point `teacher.TEACHER`."""
    resolved_recipe = resolve_recipe(recipe)
    if isinstance(resolved_recipe, SelfTrainingMethod):
        return resolved_recipe
    settings = {name: getattr(resolved_recipe, name) for name in attrs.fields_dict(Recipe)}
    method: SelfTrainingMethod = load_extension("teacher", resolved_recipe.teacher)(**settings)
    return method


def _validate_method_class(method_class: type[SelfTrainingMethod]) -> None:
    """Reject declarations that attrs or the loop would ignore, and invalid `teacher_names`."""
    class_name, teacher_names = method_class.__name__, method_class.teacher_names
    if "__attrs_attrs__" not in vars(method_class):
        annotations = inspect.get_annotations(method_class)
        if setting_names := [
            name for name, annotation in annotations.items() if "ClassVar" not in str(annotation)
        ]:
            raise PluginError(
                f"{class_name} declares the settings {setting_names} but is not an attrs class. "
                "Decorate it with @attrs.frozen."
            )
    if not isinstance(teacher_names, tuple | list) or len({STUDENT, *teacher_names}) <= len(
        teacher_names
    ):
        raise PluginError(
            f"{class_name}.teacher_names must be a class variable without an annotation, holding "
            f"a tuple of distinct names other than {STUDENT!r}, not {teacher_names!r}."
        )
    # A new name is a misspelling if it is close to a member that no earlier MRO class overrides.
    field_names = attrs.fields_dict(method_class).keys()
    inherited_names = {
        name for name in vars(SelfTrainingMethod).keys() - field_names if name[0] != "_"
    }
    for defining_class in method_class.__mro__:
        inherited_names -= vars(defining_class).keys()
        for name in vars(defining_class).keys() - field_names:
            is_new = name[0] != "_" and not any(
                hasattr(base, name) for base in defining_class.__bases__
            )
            if is_new and (matches := difflib.get_close_matches(name, inherited_names, 1, 0.85)):
                raise PluginError(
                    f"{defining_class.__name__}.{name} overrides nothing, so the loop would not "
                    f"use it. Did you mean {matches[0]!r}? If it is a helper, rename it to "
                    f"_{name}."
                )
