"""A method that uses all of the loop's state, and an auxiliary backbone that records its steps."""

import attrs
import torch

from selftrain import Schedule, SelfTrainingMethod, Targets, compute_rank_weights, span_iou
from tests.toys import Toy


class RecordingToy(Toy):
    """Two epochs in batches of three rows. `interrupt` receives the one-based step number."""

    @classmethod
    def reset(cls, interrupt=lambda step: None):
        cls.rows_by_model, cls.phase_rows, cls.step_count = {}, [], 0
        cls.interrupt = staticmethod(interrupt)

    def schedule(self):
        return Schedule(epochs=2, batch_size=3)

    def begin_phase(self, batches):
        self.phase_rows.append([row for batch in batches for row in batch.rows.tolist()])

    def loss(self, batch, proposals, progress):
        self.rows_by_model.setdefault(self, []).extend(batch.rows.tolist())
        RecordingToy.step_count += 1
        self.interrupt(self.step_count)
        return super().loss(batch, proposals, progress)


@attrs.frozen
class CrossFitting(SelfTrainingMethod):
    """Out-of-fold spans, mixed with a teacher that is updated before the folds are trained."""

    fold_count: int = 2

    teacher_names = ("ema",)

    def compute_targets(self, context):
        context.update_ema("ema", 0.5)
        videos, ema_spans = context.video_indices, context.predict_spans("ema")
        folds = (torch.randperm(int(videos.max()) + 1) % self.fold_count)[videos]
        spans = torch.zeros(len(videos), 2)
        for fold in range(self.fold_count):
            context.train_auxiliary_model(f"fold-{fold}", RecordingToy, folds != fold)
            spans += context.predict_spans(f"fold-{fold}", row_mask=folds == fold)
        uncertainty = 1 - span_iou(spans, ema_spans)
        spans = spans.lerp(ema_spans, torch.rand(len(videos), 1))
        return Targets(spans, uncertainty, compute_rank_weights(uncertainty))
