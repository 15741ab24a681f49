"""Training on the pseudo-labels of a cross-fitted teacher."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from selftrain import (
    MIN_VISIBLE_FRACTION,
    Batch,
    EpochInfo,
    EpochPlan,
    HookDispatcher,
    LossFn,
    LossTerms,
    Proposals,
    Schedule,
    Targets,
    TrainingCheck,
    TrainingContext,
    Update,
    compute_expected_iou,
    condition_on_order,
    create_backbone_loss_fn,
    create_choice_field,
    gather_spans,
    sample_quantile_indices,
    sample_word_mask,
    span_iou,
)
from selftrain_plugins.methods.base import RecipeMethod
from selftrain_plugins.methods.guided_teachers import (
    MatchingAccuracy,
    create_default_advisor,
    cross_fit_advisor,
)

TARGET_SAMPLE_COUNT = 16  # spans that represent a row's target distribution
_IOU_TEMPERATURE = 0.1
_ERROR_TEMPERATURE = 0.05  # reconstruction errors differ by hundredths between proposals


@attrs.frozen
class Guided(RecipeMethod):
    """Trains on pseudo-labels from models that were not trained on the rows that they label.

    The targets are computed once. `extras["draws"]` has the (N, M, 2) sampled spans of the N
    training rows, unless the student was fitted to them in closed form. `extras["matching"]` has
    the fields of `MatchingAccuracy`.
    """

    teacher: Literal["advisor"] = create_choice_field("advisor")

    used_settings = (
        *("weighting", "passes", "reconstruction", "ordered"),
        *("overlap_weight", "coverage_weight", "choice_weight", "reconstruction_weight"),
    )

    def plan_epoch(self, epoch: EpochInfo, schedule: Schedule) -> EpochPlan:
        """Train the student, and compute the targets before the first epoch only."""
        return EpochPlan(update_targets=epoch.index == 0, relative_cost=2)

    def list_auxiliary_backbones(self, student: HookDispatcher) -> Sequence[Any]:
        """Return the factory of the teacher's backbone."""
        return [create_default_advisor if student.hook.advisor() is None else student.hook.advisor]

    def list_unused_hooks(self) -> Sequence[str]:
        """Return an empty sequence: this method calls every hook."""
        return ()

    def compute_targets(self, context: TrainingContext) -> Targets:
        """Label each row with models that were not trained on it, and weight it by their agreement.

        A row's uncertainty is 1 − agreement × held-out matching accuracy.
        """
        if context.models["student"].hook.advisor() is not None:
            proposals, agreement = cross_fit_advisor(context, self.passes)
            return self._create_targets(_condition_on_row_order(context, proposals), agreement)
        context.log_message("Fitting the cross-fitted teacher.")
        teacher, can_train_student = _create_teacher(context)
        proposals, accuracies, confidence = teacher.label_rows()
        accuracy = MatchingAccuracy.from_rows(accuracies, context.video_indices)
        context.log_message(accuracy.format_summary())
        proposals = _condition_on_row_order(context, proposals)
        # A text encoder's spans do not depend on the pairs being true.
        has_signal = teacher.uses_encoder or not accuracy.has_failed
        targets = self._create_targets(proposals, confidence * has_signal)
        extras = {**targets.extras, "matching": torch.tensor(attrs.astuple(accuracy))}
        if can_train_student:
            teacher.train_student(
                proposals, targets.weights, accuracy.teacher_weight, has_failed=accuracy.has_failed
            )
            del extras["draws"]
        return attrs.evolve(targets, extras=extras)

    def _create_targets(self, proposals: Tensor, confidence: Tensor) -> Targets:
        """Summarize (N, K, 3) weighted proposals. A row whose (N,) confidence is 0 has weight 0."""
        spans = _select_best_spans(proposals)
        if self.weighting == "falling":  # u is a probability here, so it needs no ranks
            weights = confidence / confidence.mean().clamp(min=1e-12)
        else:
            weights = 2 * self.compute_weights(1 - confidence, 1.0) * (confidence > 0)
        return Targets(spans, 1 - confidence, weights, {"draws": _sample_target_spans(proposals)})

    def check_training(self, targets: Targets) -> TrainingCheck | None:
        """Report held-out matching accuracy, unless a custom advisor made the targets."""
        matching_statistics = targets.extras.get("matching")
        return (
            None
            if matching_statistics is None
            else MatchingAccuracy(*matching_statistics.tolist()).to_check()
        )

    def create_loss_fn(self, context: TrainingContext, batch: Batch) -> LossFn:
        """Return the loss L_init + overlap + coverage + choice + reconstruction on one view."""
        student, strength = context.models["student"], self.get_view_strength(context.schedule)
        # User-defined `augment` hooks are called even if `views` is empty.
        view = student.augment(batch, strength, torch.default_generator)
        if (targets := context.targets) is None or "draws" not in targets.extras:
            return create_backbone_loss_fn(student, view, context.epoch.progress)
        samples = view.warp.crop(targets.extras["draws"][batch.rows])[0]
        spans, visible_fraction = view.warp.crop(targets.spans[batch.rows])
        weights = targets.weights[batch.rows] * (visible_fraction >= MIN_VISIBLE_FRACTION)

        def compute_terms(update: Update, proposals: Proposals) -> LossTerms:
            terms = self._compute_row_terms(student, view, samples, spans, update, proposals)
            context.log_metric("agreement", span_iou(spans, proposals.best()).mean())
            return {f"self/{name}": (weights * term).mean() for name, term in terms.items()}

        return create_backbone_loss_fn(student, view, context.epoch.progress, compute_terms)

    def _compute_row_terms(
        self,
        student: HookDispatcher,
        view: Batch,
        samples: Tensor,
        target_spans: Tensor,
        update: Update,
        proposals: Proposals,
    ) -> dict[str, Tensor]:
        """Return (B,) terms for the (B, M, 2) samples and (B, 2) spans in the view's time."""
        enabled_terms = update.engine_terms
        expected_ious = compute_expected_iou(proposals.spans, samples)
        terms, logits = {}, _get_proposal_logits(proposals)
        if "consistency" in enabled_terms:
            terms["overlap"] = self.overlap_weight * compute_overlap_loss(proposals, expected_ious)
            if proposals.spans.requires_grad:
                terms["coverage"] = self.coverage_weight * compute_coverage_loss(proposals, samples)
        uses_targets = "consistency" in enabled_terms or "rank" in enabled_terms
        has_choice_loss = uses_targets and self.choice_weight > 0 and expected_ious.shape[1] > 1
        has_reconstruction_loss = self.reconstruction and "reconstruction" in enabled_terms
        # Scores without a gradient are assumed to be reconstruction errors, and are recomputed.
        needs_logits = has_choice_loss and logits is None and "rank" in enabled_terms
        if student.can_reconstruct and (needs_logits or has_reconstruction_loss):
            spans = [target_spans[:, None], *([proposals.spans.detach()] if needs_logits else [])]
            word_mask = sample_word_mask(view, 1.0)  # so that only the video can predict the words
            errors = student.reconstruction_loss(view, torch.cat(spans, 1), word_mask)
            if has_reconstruction_loss:
                terms["reconstruction"] = self.reconstruction_weight * errors[:, 0]
            if needs_logits:
                logits = -errors[:, 1:] / _ERROR_TEMPERATURE
        if has_choice_loss and logits is not None:
            logits = logits.masked_fill(proposals.scores == -torch.inf, -torch.inf)
            terms["choice"] = self.choice_weight * compute_choice_loss(logits, expected_ious)
        return terms


def _condition_on_row_order(context: TrainingContext, proposals: Tensor) -> Tensor:
    """Condition (N, K, 3) weighted proposals on the order of the rows, if it is known."""
    if not context.is_ordered:
        return proposals
    spans, probabilities = proposals[..., :2], proposals[..., 2]
    conditioned_proposals = condition_on_order(
        Proposals(spans, probabilities, probabilities), context.video_indices
    )
    return torch.cat(
        [conditioned_proposals.spans, conditioned_proposals.compute_probabilities()[..., None]],
        dim=2,
    )


def _create_teacher(context: TrainingContext) -> tuple[Any, bool]:
    """Return the default teacher, and whether it can train the student in closed form."""
    create_teacher = getattr(context.models["student"].backbone, "create_teacher", None)
    if create_teacher and (teacher := create_teacher(context, "student")):
        return teacher, True
    context.train_auxiliary_model("advisor", create_default_advisor, settings={"epochs": 0})
    advisor: Any = context.models["advisor"].backbone
    return advisor.create_teacher(context, "advisor"), False


def _sample_target_spans(proposals: Tensor) -> Tensor:
    """Return (N, M, 2) spans at evenly spaced quantiles of (N, K, 3) weighted proposals."""
    offsets = torch.rand(len(proposals), 1) * 0.98 + 0.01
    indices = sample_quantile_indices(proposals[..., 2], TARGET_SAMPLE_COUNT, offsets)
    return gather_spans(proposals[..., :2], indices)


def _select_best_spans(proposals: Tensor) -> Tensor:
    """Return the (N, 2) span with the highest expected IoU under (N, K, 3) weighted proposals."""
    spans = proposals[..., :2]
    return Proposals(spans, compute_expected_iou(spans, spans, proposals[..., 2])).best()


def compute_overlap_loss(proposals: Proposals, expected_ious: Tensor) -> Tensor:
    """Return (B,) 1 − Σ_k w_k·q_k for (B, K) expected IoUs q.

    w is `proposals.weights`, or else one-hot at the highest score.
    """
    if proposals.weights is None:
        return 1 - expected_ious.gather(1, proposals.scores.argmax(dim=1, keepdim=True))[:, 0]
    return 1 - (proposals.weights * expected_ious).sum(dim=1)


def compute_coverage_loss(proposals: Proposals, samples: Tensor) -> Tensor:
    """Return (B,) mean_m min_k |span_k − sample_m| for (B, M, 2) samples."""
    distances = (proposals.spans[:, :, None] - samples[:, None]).abs().sum(dim=3)
    is_unused = proposals.scores[..., None] == -torch.inf
    return distances.masked_fill(is_unused, 2).amin(dim=1).mean(dim=1)


def compute_choice_loss(logits: Tensor, expected_ious: Tensor) -> Tensor:
    """Return the (B,) cross-entropy of (B, K) logits against softmax(expected_ious / τ).

    A logit of -inf marks an unused proposal slot.
    """
    is_unused = logits == -torch.inf
    target = (
        (expected_ious.detach() / _IOU_TEMPERATURE)
        .masked_fill(is_unused, -torch.inf)
        .softmax(dim=1)
    )
    log_probabilities = functional.log_softmax(logits.float(), dim=1).masked_fill(is_unused, 0)
    return -(target * log_probabilities).sum(1)


def _get_proposal_logits(proposals: Proposals) -> Tensor | None:
    if proposals.weights is not None:
        return proposals.weights.float().clamp(min=1e-20).log()
    return proposals.scores if proposals.scores.requires_grad else None
