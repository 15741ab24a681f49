"""Self-training with an EMA teacher and an independently trained second backbone."""

import attrs
import torch

from selftrain import (
    EpochPlan,
    SelfTrainingMethod,
    Targets,
    compute_rank_weights,
    create_bounded_field,
    span_iou,
)


@attrs.frozen
class TwoTeachers(SelfTrainingMethod):
    """Average the spans of two teachers and down-weight rows with a low IoU between them."""

    ema_decay: float = create_bounded_field(0.99, 0, 1)
    auxiliary_backbone: str = "match"

    teacher_names = ("ema",)

    def plan_epoch(self, epoch, schedule):
        """Update the targets before every epoch."""
        return EpochPlan(update_targets=True)

    def compute_targets(self, context):
        """Return (N, 2) pseudo-labels. The auxiliary model is trained on the first call."""
        if context.targets is None:
            context.train_auxiliary_model("auxiliary", self.auxiliary_backbone)
            auxiliary_spans = context.predict_spans("auxiliary")
        else:
            auxiliary_spans = context.targets.extras["auxiliary_spans"]
        ema_spans = context.predict_spans("ema")
        uncertainty = 1 - span_iou(ema_spans, auxiliary_spans)
        return Targets(
            spans=torch.lerp(ema_spans, auxiliary_spans, 0.5),
            uncertainty=uncertainty,
            weights=compute_rank_weights(uncertainty),
            extras={"auxiliary_spans": auxiliary_spans},
        )

    def on_step_end(self, context):
        """Update the EMA teacher."""
        context.update_ema("ema", self.ema_decay)

    def get_result_model_name(self, schedule):
        """Select the EMA teacher as the model that `fit` returns."""
        return "ema"
