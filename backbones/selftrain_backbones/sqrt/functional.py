"""The grounding branch's pooling, scores and losses. Scores are in log space."""

import torch
from torch import Tensor

from selftrain import Batch, span_iou

MATCHED_CHANNEL, UNMATCHED_CHANNEL = 0, 1


def compute_pooling_weights(
    centers: Tensor, widths: Tensor, frame_mask: Tensor, *, sigma: float
) -> Tensor:
    """Evaluate Eq. 7 at the center of each valid frame and normalize to sum 1.

    Maps (B, K) `centers` and `widths` and a (B, T) `frame_mask` to (B, K, T) weights.
    """
    frame_indices = torch.arange(frame_mask.shape[1], device=frame_mask.device)
    times = (frame_indices + 0.5) / frame_mask.sum(dim=1, keepdim=True)
    distances = (times[:, None] - centers[..., None]) * sigma / widths.clamp(min=0.01)[..., None]
    return (-distances.square() / 2).where(frame_mask[:, None], -torch.inf).softmax(dim=2)


def compute_log_scores(class_logits: Tensor, rank_logits: Tensor) -> Tensor:
    """Eq. 12-14: (B, K, 2) log s from (B, K, 2) `class_logits` and (B, K, 1) `rank_logits`."""
    return class_logits.float().log_softmax(dim=2) + rank_logits.float().log_softmax(dim=1)


def compute_pseudo_labels(
    spans: Tensor, pseudo_spans: Tensor, *, min_iou: float, max_iou: float
) -> Tensor:
    """Eq. 15: (B, K) soft labels, linear in the IoU with (B, 2) `pseudo_spans` and clamped."""
    return (
        (span_iou(spans.detach(), pseudo_spans[:, None]) - min_iou) / (max_iou - min_iou)
    ).clamp(0, 1)


def compute_video_loss(scores: Tensor, channel: int) -> Tensor:
    """A term of Eq. 16: (B,) -log Σ_k s_k on one channel of (B, K, 2) log scores."""
    return -scores[..., channel].logsumexp(dim=1)


def compute_intra_sample_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """Eq. 17: (B,) Σ_k BCE(s_k, y_k), from (B, K) log scores and labels."""
    log_complement = (-scores.clamp(max=-1e-7).expm1()).log()
    return -(labels * scores + (1 - labels) * log_complement).sum(dim=1)


def sample_negative_sentences(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return (B,) random indices of negative rows, and a (B,) mask of the rows that have one.

    A sentence is a negative if its text differs from every sentence of this video in the batch.
    """
    has_same_words = (batch.word_ids[:, None] == batch.word_ids).all(dim=2)
    has_same_video = batch.videos[:, None] == batch.videos
    is_negative = (has_same_video.float() @ has_same_words.float()) == 0
    priorities = torch.rand_like(is_negative, dtype=torch.float32) + is_negative
    return priorities.where(is_negative, 0).argmax(dim=1), is_negative.any(dim=1)
