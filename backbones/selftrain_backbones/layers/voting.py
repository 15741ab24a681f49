"""CPL's vote among proposals."""

from torch import Tensor

from selftrain import gather_spans, span_iou


def rerank_by_vote(spans: Tensor, scores: Tensor, *, weighted: bool) -> Tensor:
    """Rank first the proposal with the largest sum of IoUs with all proposals.

    Args:
        spans: (B, K, 2) proposals as (start, end).
        scores: (B, K) scores; higher is better.
        weighted: Whether to weight each vote by the voter's IoU with the best-scoring proposal.

    Returns:
        (B, K) copy of `scores` in which the selected proposal has the row's maximum plus 0.001.
    """
    votes = span_iou(spans[:, :, None], spans[:, None])
    best_scores, best_indices = scores.max(dim=1, keepdim=True)
    if weighted:
        votes = votes * span_iou(spans, gather_spans(spans, best_indices))[:, None]
    return scores.scatter(1, votes.sum(dim=2).argmax(dim=1, keepdim=True), best_scores + 1e-3)
