"""Gaussian masks over time."""

import torch
from torch import Tensor

# The published values of λ were tuned for masks of this length.
PUBLISHED_MASK_LENGTH = 50


def compute_frame_times(mask_length: int, like: Tensor) -> Tensor:
    """Return the times at which a mask is evaluated.

    Args:
        mask_length: Number of frames.
        like: A tensor on the target device.

    Returns:
        (mask_length,) evenly spaced times from 0 to 1, inclusive.
    """
    return torch.linspace(0, 1, mask_length, device=like.device)


def create_gaussian_masks(
    centers: Tensor, widths: Tensor, mask_length: int, *, sigma: float
) -> Tensor:
    """Create CPL's masks G(c, w, σ)(t) = exp(-(t - c)² / (2 (max(w, 0.01)/σ)²)).

    Args:
        centers: (...) centers c, as fractions of the video.
        widths: (...) widths w, as fractions of the video.
        mask_length: Number of frames.
        sigma: σ, the ratio of a mask's width to its standard deviation.

    Returns:
        (..., mask_length) masks, each divided by its maximum.
    """
    standard_deviations = widths.clamp(min=0.01)[..., None] / sigma
    exponents = (
        -(
            (compute_frame_times(mask_length, centers) - centers[..., None]) / standard_deviations
        ).square()
        / 2
    )
    # Normalizing in log space avoids 0/0 for a narrow mask centered between two frames.
    return (exponents - exponents.amax(dim=-1, keepdim=True)).exp()


def create_negative_masks(
    centers: Tensor, widths: Tensor, mask_length: int, *, gap_fraction: float, sigma: float
) -> Tensor:
    """Create CPL's negative masks, G(a, a, σ/2) and G(1 - b, b, σ/2), on both sides of a proposal.

    a and b are η times the gaps between the proposal and the video's start and end.

    Args:
        centers: (B, 1) proposal centers, as fractions of the video.
        widths: (B, 1) proposal widths, as fractions of the video.
        mask_length: Number of frames.
        gap_fraction: η, in [0, 0.5]. Larger values give negatives closer to the proposal.
        sigma: σ of the positive mask.

    Returns:
        (B, 2, mask_length) masks: left, then right.
    """
    left_gaps = gap_fraction * (centers - widths / 2).clamp(min=0)
    right_gaps = gap_fraction * (1 - centers - widths / 2).clamp(min=0)
    gaps = torch.cat([left_gaps, right_gaps], dim=1)
    return create_gaussian_masks(
        torch.cat([left_gaps, 1 - right_gaps], dim=1), gaps, mask_length, sigma=sigma / 2
    )
