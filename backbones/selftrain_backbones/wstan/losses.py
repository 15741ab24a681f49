"""WSTAN's objectives. A row is a sentence; the rows of one video are its paragraph."""

import torch
import torch.nn.functional as F
from torch import Tensor

from selftrain import gather_spans, span_iou


def compute_match_logits(
    logits: Tensor, paragraph_mask: Tensor, *, use_max_pooling: bool = False
) -> Tensor:
    """Compute the logit of m(V, P) = mean_k σ(mean_s a_sk), or of max_k with `use_max_pooling`.

    Args:
        logits: (B, K) alignment logits a.
        paragraph_mask: (B, B) True where the column's sentence is in the row's paragraph.

    Returns:
        (B,) log m - log(1 - m), which stays exact where m itself would round to 0 or 1.
    """
    sentence_weights = paragraph_mask / paragraph_mask.sum(dim=1, keepdim=True)
    with torch.autocast(logits.device.type, enabled=False):
        mean_logits = sentence_weights.to(logits.dtype) @ logits
    if use_max_pooling:
        return mean_logits.amax(dim=1)
    return F.logsigmoid(mean_logits).logsumexp(dim=1) - F.logsigmoid(-mean_logits).logsumexp(dim=1)


def compute_refinement_loss(
    logits: Tensor, source_logits: Tensor, spans: Tensor, *, one_hot: bool
) -> Tensor:
    """Compute R(v|u) per sentence: σ(u_k*) · mean_k BCE(σ(v_k), y_k), with k* = argmax u.

    Args:
        logits: (B, K) v, the trained logits.
        source_logits: (B, K) u, detached to form the pseudo-labels.
        spans: (B, K, 2) candidate spans.
        one_hot: Whether y is one-hot at k*, instead of clamp(2·IoU(k, k*) - 1, 0, 1).

    Returns:
        (B,) one loss per sentence.
    """
    best_logits, best_indices = source_logits.detach().max(dim=1, keepdim=True)
    if one_hot:
        labels = torch.zeros_like(logits).scatter(1, best_indices, 1)
    else:
        labels = (2 * span_iou(spans, gather_spans(spans, best_indices)) - 1).clamp(0, 1)
    cross_entropies = F.binary_cross_entropy_with_logits(
        logits, labels.to(logits.dtype), reduction="none"
    )
    return best_logits[:, 0].sigmoid() * cross_entropies.mean(dim=1)
