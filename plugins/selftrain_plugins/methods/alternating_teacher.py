"""The method of Huang, Yang and Sato (CVPR 2023): student and teacher are trained in turns."""

from typing import Literal

import attrs
import torch

from selftrain import (
    Batch,
    EpochInfo,
    EpochPlan,
    LossFn,
    LossTerms,
    Proposals,
    Schedule,
    Targets,
    TrainingContext,
    Update,
    compute_span_distance,
    create_backbone_loss_fn,
    create_choice_field,
    span_iou,
    to_original_time,
)
from selftrain_plugins.methods.self_labeling import SelfLabeling


@attrs.frozen
class AlternatingTeacher(SelfLabeling):
    """Each round trains the student for `student_epochs`, then the teacher for `teacher_epochs`."""

    teacher: Literal["alternating"] = create_choice_field("alternating")  # type: ignore[assignment]

    teacher_names = ("teacher",)
    used_settings = (*SelfLabeling.used_settings, "teacher_lambda")

    def plan_epoch(self, epoch: EpochInfo, schedule: Schedule) -> EpochPlan:
        """Train the student, then the teacher, and update the targets at each round's start."""
        model_name = "student" if epoch.index_in_round < schedule.student_epochs else "teacher"
        return EpochPlan(
            trained_model=model_name,
            update_targets=epoch.index_in_round == 0,
            run_validation=model_name == self.get_result_model_name(schedule),
            relative_cost=1 + schedule.strong_views,
        )

    def compute_targets(self, context: TrainingContext) -> Targets:
        """Return the targets, with the (N,) weights of Eq. 5 in `extras["teacher_weights"]`."""
        targets = super().compute_targets(context)
        weights = self.compute_weights(targets.uncertainty, self.teacher_lambda)
        return attrs.evolve(targets, extras={"teacher_weights": weights})

    def create_loss_fn(self, context: TrainingContext, batch: Batch) -> LossFn:
        """The teacher's loss is L_init on the weak view + 10·L_t + L_rank + L_rec.

        Eq. 5: L_t = w · |p_t − mean_i p_s,i|, with the student's (k, B, 2) spans as constants.
        """
        if context.plan.trained_model == "student" or context.targets is None:
            return super().create_loss_fn(context, batch)
        teacher, student = context.models["teacher"], context.models["student"]
        weights = context.targets.extras["teacher_weights"][batch.rows]
        weak_view = context.create_weak_view("teacher", batch)
        views = context.create_strong_views("student", batch)
        student.backbone.eval()
        with torch.no_grad():
            student_spans = torch.stack(
                [to_original_time(student.proposals(view).best(), view.warp) for view in views]
            )

        def compute_terms(update: Update, proposals: Proposals) -> LossTerms:
            spans = to_original_time(proposals.best(), weak_view.warp)
            mean_spans = student_spans.mean(dim=0)
            context.log_metric("agreement", span_iou(spans, mean_spans).mean())
            terms = self.compute_reconstruction_terms(teacher, weak_view, spans, mean_spans, update)
            if "consistency" in update.engine_terms:
                cropped_spans = torch.stack(
                    [weak_view.warp.crop(view_spans)[0] for view_spans in student_spans]
                )
                loss = (
                    weights * compute_span_distance(proposals, cropped_spans.mean(dim=0))
                ).mean()
                terms["self/consistency"] = self.consistency_weight * loss
            return terms

        return create_backbone_loss_fn(teacher, weak_view, context.epoch.progress, compute_terms)

    def get_result_model_name(self, schedule: Schedule) -> str:
        """Return "teacher", or "student" if the schedule has no teacher epochs."""
        return "teacher" if schedule.teacher_epochs else "student"
