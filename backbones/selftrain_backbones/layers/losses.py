"""The ranking and diversity losses of the reconstruction-based backbones."""

import torch
from torch import Tensor

from selftrain_backbones.layers.masks import PUBLISHED_MASK_LENGTH


def compute_ranking_loss(
    positive_errors: Tensor, negative_errors: Tensor, *, margin: float
) -> Tensor:
    """Compute the margin ranking loss max(E⁺ - E⁻ + margin, 0), without reduction.

    Args:
        positive_errors: (B, 1) or (B, M) reconstruction errors E⁺, which should be lower.
        negative_errors: (B, M) reconstruction errors E⁻ under the negative masks.
        margin: Required difference, in nats per token.

    Returns:
        (B, M) losses.
    """
    return (positive_errors - negative_errors + margin).relu()


def compute_diversity_loss(masks: Tensor, *, overlap: float) -> Tensor:
    """Compute CPL's diversity loss ‖A Aᵀ - λI‖²_F, where A holds the masks normalized to sum 1.

    Args:
        masks: (B, K, T) non-negative masks, each with a positive sum.
        overlap: λ as published, for T = 50. Larger values give narrower masks. The diagonal of
            A Aᵀ scales as 1/T, so λ·50/T is used, which targets the same width at any T.

    Returns:
        (B,) float32 losses.
    """
    proposal_count, mask_length = masks.shape[1:]
    target_gram = (
        overlap
        * PUBLISHED_MASK_LENGTH
        / mask_length
        * torch.eye(proposal_count, device=masks.device)
    )
    with torch.autocast(masks.device.type, enabled=False):
        normalized_masks = masks.float() / masks.float().sum(dim=-1, keepdim=True)
        return (normalized_masks @ normalized_masks.mT - target_gram).square().sum(dim=(1, 2))
