"""The contrastive loss that Match and `SimilarityRefiner` share."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_contrastive_loss(logits: Tensor, video_ids: Tensor) -> Tensor:
    """Return symmetric InfoNCE of (B, B) logits. Rows with equal `video_ids` are not negatives."""
    labels = torch.arange(len(video_ids), device=video_ids.device)
    logits = logits.masked_fill(
        (video_ids[:, None] == video_ids) & (labels[:, None] != labels), -torch.inf
    )
    return functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels)
