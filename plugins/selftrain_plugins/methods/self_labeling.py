"""Training on pseudo-labels, with Eq. 2-4 and 6-7 of Huang, Yang and Sato (2023)."""

from typing import ClassVar, Literal

import attrs
import torch
from torch import Tensor

from selftrain import (
    Batch,
    EpochInfo,
    EpochPlan,
    HookDispatcher,
    LossFn,
    LossTerms,
    Proposals,
    Schedule,
    Targets,
    TrainingContext,
    Update,
    create_backbone_loss_fn,
    create_choice_field,
    predict_with_mc_dropout,
    sample_word_mask,
    to_original_time,
)
from selftrain_plugins.methods.base import RecipeMethod


@attrs.frozen
class SelfLabeling(RecipeMethod):
    """Before every epoch, the first teacher, or else the student, predicts the pseudo-labels."""

    teacher: Literal["self"] = create_choice_field("self")

    used_settings: ClassVar[tuple[str, ...]] = (
        *("strong_views", "weak_mask", "weighting", "passes", "consistency_weight"),
        *("student_lambda", "reconstruction", "teacher_margin", "negative_margin", "hidden_share"),
    )

    def plan_epoch(self, epoch: EpochInfo, schedule: Schedule) -> EpochPlan:
        """Train the student, and update the targets before every epoch."""
        return EpochPlan(update_targets=True, relative_cost=1 + schedule.strong_views)

    def compute_targets(self, context: TrainingContext) -> Targets:
        """Return the MC-dropout mean and variance on a weak view (Eq. 2-3), and Eq. 4's weights."""
        self.report_missing_dropout(context)
        model_name = next(iter(self.teacher_names), "student")
        pass_count = 1 if self.weighting == "none" else self.passes

        def predict_rows(model: HookDispatcher, batch: Batch) -> Tensor:
            return predict_with_mc_dropout(
                model, context.create_weak_view(model_name, batch), pass_count
            )

        predictions = context.map_rows(model_name, predict_rows, (3,))
        spans, uncertainty = predictions[:, :2], predictions[:, 2].contiguous()
        return Targets(spans, uncertainty, self.compute_weights(uncertainty, self.student_lambda))

    def create_loss_fn(self, context: TrainingContext, batch: Batch) -> LossFn:
        """Return the loss L_init (first strong view) + 10·L_s (all views) + L_rank + L_rec."""
        if context.targets is None:
            return super().create_loss_fn(context, batch)
        student, target_spans = context.models["student"], context.targets.spans[batch.rows]
        views = context.create_strong_views("student", batch)
        weak_view = context.create_weak_view("student", batch) if self.reconstruction else batch

        def compute_terms(update: Update, proposals: Proposals) -> LossTerms:
            spans = to_original_time(proposals.best(), views[0].warp)
            terms = self.compute_reconstruction_terms(
                student, weak_view, target_spans, spans, update
            )
            return terms | self.compute_consistency_terms(context, views, update, proposals)

        return create_backbone_loss_fn(student, views[0], context.epoch.progress, compute_terms)

    def compute_reconstruction_terms(
        self,
        model: HookDispatcher,
        view: Batch,
        teacher_spans: Tensor,
        student_spans: Tensor,
        update: Update,
    ) -> LossTerms:
        """Return Eq. 6-7 as batch means, with `model`'s reconstruction error E on `view`.

        L_rank = [E(p_t) − E(p_s) + m₁]₊ + [E(p_s) − E(p_n) + m₂]₊ and L_rec = E(p_t) + E(p_s). The
        second hinge is the mean over two negatives p_n, the intervals before and after p_s.

        Args:
            teacher_spans, student_spans: (B, 2) p_t and p_s in original time coordinates.
            update: Its `engine_terms` select the terms to return.
        """
        enabled_terms = {"rank", "reconstruction"}.intersection(update.engine_terms)
        if not (enabled_terms and self.reconstruction and model.can_reconstruct):
            return {}
        word_mask = sample_word_mask(view, self.hidden_share)
        start, end = student_spans.unbind(dim=-1)
        left_negative = torch.stack([torch.zeros_like(start), start], dim=-1)
        right_negative = torch.stack([end, torch.ones_like(end)], dim=-1)
        spans = torch.stack([teacher_spans, student_spans, left_negative, right_negative], dim=1)
        errors = model.reconstruction_loss(view, view.warp.crop(spans)[0], word_mask).float()
        teacher_error, student_error, negative_errors = errors[:, 0], errors[:, 1], errors[:, 2:]
        rank_loss = (teacher_error - student_error + self.teacher_margin).relu()
        negative_hinge_losses = (
            student_error[:, None] - negative_errors + self.negative_margin
        ).relu()
        rank_loss = rank_loss + negative_hinge_losses.mean(dim=1)
        terms = {"rank": rank_loss.mean(), "reconstruction": (teacher_error + student_error).mean()}
        return {f"self/{name}": term for name, term in terms.items() if name in enabled_terms}

    def find_unused_settings(self, can_reconstruct: bool) -> dict[str, str]:
        """Map the qualified name of each setting that has no effect to the reason."""
        reasons = super().find_unused_settings(can_reconstruct)
        if self.weighting == "none":
            reasons["recipe.passes"] = "weighting=none makes one pass"
        return reasons
