"""The teachers of `guided`, and the label-free check of their held-out predictions."""

import functools
from typing import Any

import attrs
import torch
from torch import Tensor

from selftrain import (
    Batch,
    HookDispatcher,
    TrainingCheck,
    TrainingContext,
    enable_dropout,
    gather_spans,
    load_extension,
    span_iou,
)

_ADVISOR_SAMPLE_COUNT = 8  # from each of a row's two models
_MIN_VIDEO_COUNT_FOR_FAILURE = 50
_MIN_USEFUL_ACCURACY = 0.56
_FULL_WEIGHT_ACCURACY = 0.6
_CONFIDENCE_Z_SCORE = 2.5  # standard errors


@attrs.frozen
class MatchingAccuracy:
    """How often a held-out sentence scores higher on its own video than on another; 0.5 by chance.

    Attributes:
        mean: Over the rows that could be compared; NaN if there are none.
        standard_error: Of the mean, with the rows of one video as a cluster.
        video_count: The videos of those rows.
    """

    mean: float
    standard_error: float
    video_count: float

    @classmethod
    def from_rows(cls, accuracies: Tensor, videos: Tensor) -> MatchingAccuracy:
        """Summarize (N,) accuracies, NaN for a row with no comparison, of (N,) video indices."""
        is_valid = ~accuracies.isnan()
        accuracies = accuracies[is_valid]
        unique_videos, cluster_indices = videos[is_valid].unique(return_inverse=True)
        cluster_residual_sums = torch.zeros(len(unique_videos)).index_add_(
            0, cluster_indices, accuracies - accuracies.mean()
        )
        return cls(
            float(accuracies.mean()),
            float(cluster_residual_sums.norm() / len(accuracies)),
            len(unique_videos),
        )

    @property
    def has_failed(self) -> bool:
        """Whether there is clear evidence that sentences and videos are unrelated."""
        upper_bound = self.mean + _CONFIDENCE_Z_SCORE * self.standard_error
        return (
            self.video_count >= _MIN_VIDEO_COUNT_FOR_FAILURE and upper_bound < _MIN_USEFUL_ACCURACY
        )

    @property
    def teacher_weight(self) -> float:
        """0 without clear evidence of a signal, rising to 1."""
        if not self.video_count:
            return 0.0
        lower_bound = self.mean - _CONFIDENCE_Z_SCORE * max(
            self.standard_error, 0.2 / self.video_count**0.5
        )
        return min(max((lower_bound - 0.5) / (_FULL_WEIGHT_ACCURACY - 0.5), 0), 1)

    def format_summary(self) -> str:
        """Return the progress message."""
        if not self.video_count:
            return "Too few videos have different sentences to measure held-out matching accuracy."
        return (
            f"Held-out matching accuracy: {self.mean:.1%} ± {self.standard_error:.1%} "
            "(a sentence's own video against another; chance is 50%)."
            + (
                ""
                if self.has_failed or self.teacher_weight
                else " This is inconclusive: add videos."
            )
        )

    def to_check(self) -> TrainingCheck:
        """Return the check that is saved with the model."""
        metrics = {"matching_accuracy": self.mean, "standard_error": self.standard_error}
        failure_message = (
            f"Training found no relation between the sentences and their videos: held-out matching "
            f"accuracy is {self.mean:.1%} over {self.video_count:,.0f} videos, and chance is 50%. "
            "Check that each row has the right video id, that the features show what the sentences "
            "describe, and that the videos do not all show the same events."
        )
        return TrainingCheck(
            metrics if self.video_count else {}, failure_message if self.has_failed else None
        )


def create_default_advisor() -> Any:
    """Return a new backbone from the entry point `advisor.default`, which has `create_teacher`."""
    return load_extension("advisor", "default")().advisor()


def cross_fit_advisor(context: TrainingContext, pass_count: int) -> tuple[Tensor, Tensor]:
    """Label each row with two models from the `advisor` hook that were not trained on its video.

    The videos are split in half twice, and one model is trained on each of the four halves.

    Returns:
        (N, K, 3) starts, ends and probabilities, and the (N,) mean IoU between the two models'
        spans, which is 0 where either learned nothing.
    """
    video_indices, create_advisor = context.video_indices, context.models["student"].hook.advisor
    sample_batch_spans = functools.partial(
        sample_spans, sample_count=_ADVISOR_SAMPLE_COUNT, pass_count=pass_count
    )
    samples = torch.zeros(2, len(video_indices), _ADVISOR_SAMPLE_COUNT, 2)
    for split_index, split_samples in enumerate(samples):
        half_indices = torch.randperm(int(video_indices.max()) + 1)[video_indices] % 2
        for half_index in half_indices.unique().tolist() if half_indices.any() else ():
            name = f"advisor {2 * split_index + half_index + 1}"
            is_training_row = half_indices == half_index
            context.log_message(f"Training {name} of 4.")
            if context.train_auxiliary_model(name, create_advisor, is_training_row):
                split_samples += context.map_rows(
                    name, sample_batch_spans, split_samples.shape[1:], row_mask=~is_training_row
                )
    agreement = span_iou(samples[0, :, :, None], samples[1, :, None]).mean(dim=(1, 2))
    spans, is_labeled = torch.cat(list(samples), dim=1), samples.any(dim=(2, 3)).all(dim=0)
    probabilities = torch.full_like(spans[..., :1], 1 / spans.shape[1])
    return torch.cat([spans, probabilities], dim=2), agreement.clamp(min=1e-3) * is_labeled


def sample_spans(model: HookDispatcher, batch: Batch, sample_count: int, pass_count: int) -> Tensor:
    """Return (B, sample_count, 2) spans from the proposals' `weights`, or else by MC dropout."""
    proposals = model.proposals(batch)
    if proposals.weights is not None:
        indices = torch.multinomial(
            proposals.compute_probabilities(), sample_count, replacement=True
        )
        return gather_spans(proposals.spans, indices)
    enable_dropout(model.backbone)
    spans = [proposals.best(), *(model.proposals(batch).best() for _ in range(pass_count - 1))]
    return torch.stack([spans[index % pass_count] for index in range(sample_count)], dim=1)
