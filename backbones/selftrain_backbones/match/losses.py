"""Match's multiple-instance contrastive loss over video-sentence pairs."""

import torch
from torch import Tensor

from selftrain_backbones.match.row_groups import map_row_chunks
from selftrain_backbones.match.similarity_curves import (
    compute_length_factor,
    compute_masked_mean,
    smooth_centered_curves,
    standardize_curve,
)

_POOLING_TEMPERATURE = 0.015


def pool_window_scores(similarity: Tensor, mask: Tensor, *, background_weight: float) -> Tensor:
    """Return the (B, N) scores τ·log mean exp(s̄ₜ / τ) - background_weight·mean(s).

    Args:
        similarity: (B, T, N) s, between the frames of B videos and N sentences. s̄ is its moving
            average.
        mask: (B, T) True at valid frames.
        background_weight: The setting `scenery`.
    """
    smoothed_similarity = smooth_centered_curves(similarity, mask)
    peaks = (
        (smoothed_similarity / _POOLING_TEMPERATURE)
        .masked_fill(~mask[..., None], -1e4)
        .logsumexp(dim=1)
    )
    frame_counts = mask.sum(dim=1, keepdim=True).clamp(min=1)
    mean_similarity = compute_masked_mean(similarity, mask[..., None])[:, 0]
    # The clamp handles a video whose frames are all masked.
    return (
        _POOLING_TEMPERATURE * (peaks - frame_counts.log()).clamp(min=-1)
        + (1 - background_weight) * mean_similarity
    )


@torch.no_grad()
def compute_novelty_weights(frames: Tensor, mask: Tensor) -> Tensor:
    """Return (B, T) zero-sum weights that are high at frames unlike earlier and later frames.

    In a long video, an untrained sentence's best window is rarely its moment, which then gets no
    gradient. These weights provide one. They are zero for videos of up to 80 frames.
    """
    lag = max(5, frames.shape[1] // 50)

    def compute_distances(chunk_frames: Tensor, chunk_mask: Tensor) -> Tensor:
        smoothed_frames = smooth_centered_curves(chunk_frames, chunk_mask)
        distances: Tensor = smoothed_frames.roll(lag, dims=1).sub_(smoothed_frames).norm(dim=2)
        return distances

    lagged_distance = map_row_chunks(compute_distances, frames[0].numel(), frames, mask)
    novelty = standardize_curve(
        lagged_distance.minimum(lagged_distance.roll(-lag, dims=1)), mask
    ).clamp(max=3)
    uniform_logits = torch.zeros_like(novelty).masked_fill(~mask, -1e4)
    novelty_logits = uniform_logits + novelty * (compute_length_factor(mask).float() - 1)
    return novelty_logits.softmax(dim=1) - uniform_logits.softmax(dim=1)
