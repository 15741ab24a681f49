"""The base class of the built-in methods: the settings of `Recipe`, and per-row loss weights."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import attrs
import torch
from torch import Tensor

from selftrain import (
    Batch,
    EpochInfo,
    EpochPlan,
    HookDispatcher,
    Recipe,
    Schedule,
    SelfTrainingMethod,
    TrainingContext,
    compute_rank_weights,
    create_choice_field,
    enable_dropout,
)

_COMMON_SETTINGS = ("teacher", "self_train", "views")
_RECONSTRUCTION_SETTINGS = ("teacher_margin", "negative_margin", "hidden_share")
_DROPOUT_PROBE_ROW_COUNT = 8


@attrs.frozen
class RecipeMethod(Recipe, SelfTrainingMethod):
    """A method with the fields of `Recipe`, of which it reads those in `used_settings`."""

    used_settings: ClassVar[tuple[str, ...]] = ()

    @property
    def has_rounds(self) -> bool:
        """Whether self-training rounds follow pretraining."""
        return self.self_train

    def compute_weights(self, uncertainty: Tensor, scale: float) -> Tensor:
        """Return (N,) weights with a mean of about ½ for the (N,) uncertainties. `scale` is λ."""
        if self.weighting == "printed":
            return torch.sigmoid(scale * uncertainty)
        if self.weighting == "none":
            return torch.full_like(uncertainty, 0.5)
        return compute_rank_weights(uncertainty)

    def report_missing_dropout(self, context: TrainingContext) -> None:
        """Before the first targets, log a message if their uncertainty would be 0."""
        if context.targets is not None or self.weighting == "none":
            return
        if not context.evaluate_sample("student", _has_dropout, _DROPOUT_PROBE_ROW_COUNT):
            context.log_message(
                "The backbone has no dropout that changes its proposals, so its uncertainty as a "
                "teacher is 0 and all rows have equal weight. Add torch.nn.Dropout to it."
            )

    def list_auxiliary_backbones(self, student: HookDispatcher) -> Sequence[Any] | None:
        """Return an empty sequence: by default, no auxiliary model is trained."""
        return ()

    def list_unused_hooks(self) -> Sequence[str]:
        """Return the names of the hooks that this method never calls."""
        return ("advisor",)

    def find_unused_settings(self, can_reconstruct: bool) -> dict[str, str]:
        """Map the qualified name of each setting that has no effect to the reason."""
        reasons: dict[str, str] = {}
        if self.weighting != "printed":
            reason = f"it needs weighting=printed, not {self.weighting}"
            reasons |= dict.fromkeys(("student_lambda", "teacher_lambda"), reason)
        if not (self.reconstruction and can_reconstruct):
            reason = "the backbone has no reconstruction_loss"
            reason = reason if self.reconstruction else "it needs recipe.reconstruction=true"
            reasons |= dict.fromkeys((*_RECONSTRUCTION_SETTINGS, "reconstruction_weight"), reason)
        for name in (*attrs.fields_dict(Recipe), "strong_views", "weak_mask"):
            if name not in (*_COMMON_SETTINGS, *self.used_settings):
                reasons[name] = f"teacher={self.teacher} does not use it"
        unused_settings = super().find_unused_settings(can_reconstruct)
        if "ordered" not in self.used_settings:
            unused_settings["ordered"] = f"teacher={self.teacher} does not use it"
        return unused_settings | {
            f"{'schedule' if name in attrs.fields_dict(Schedule) else 'recipe'}.{name}": reason
            for name, reason in reasons.items()
        }


@attrs.frozen
class NoTeacher(RecipeMethod):
    """Continue with the backbone loss, on one strong view if `views` is not empty."""

    teacher: Literal["none"] = create_choice_field("none")

    def plan_epoch(self, epoch: EpochInfo, schedule: Schedule) -> EpochPlan:
        """Train the student without targets."""
        return EpochPlan()

    def list_unused_hooks(self) -> Sequence[str]:
        """Return `advisor`, and the augmentation hooks unless a view is used."""
        is_augmented = self.self_train and self.views
        return ("advisor",) if is_augmented else ("advisor", "augment", "predicate_frames")


def _has_dropout(model: HookDispatcher, batches: Iterator[Batch]) -> bool:
    """Return whether two forward passes with dropout enabled differ."""
    enable_dropout(model.backbone)
    outputs = [(model.proposals(batch), model.proposals(batch)) for batch in batches]
    return not all(
        first.spans.equal(second.spans) and first.scores.equal(second.scores)
        for first, second in outputs
    )
