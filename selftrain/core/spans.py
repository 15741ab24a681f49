"""Span geometry and time warps. A span is (start, end) on the last axis, as video fractions."""

from typing import Self

import attrs
import torch
from torch import Tensor

# A pseudo-label with a smaller fraction of its width inside a view has no loss on that view.
MIN_VISIBLE_FRACTION = 0.5
DEFAULT_NMS = 0.7  # for spans from sampling or a dense grid, which include near duplicates
_EPSILON = 1e-12
_MAX_CPU_CHUNK_ELEMENTS = 2**17  # a chunk's temporary tensors should fit in the cache
_MAX_GPU_CHUNK_ELEMENTS = 2**24


def span_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the temporal intersection over union.

    Args:
        first, second: (..., 2) spans in the same unit, with broadcastable shapes.

    Returns:
        (...) IoU in [0, 1]; 0 where either span has zero width.
    """
    (first_starts, first_ends), (second_starts, second_ends) = first.unbind(-1), second.unbind(-1)
    latest_starts = torch.maximum(first_starts, second_starts)
    overlap = torch.minimum(first_ends, second_ends).sub_(latest_starts).clamp_(min=0)
    union = ((first_ends - first_starts) + (second_ends - second_starts)).sub_(overlap)
    return overlap / union.clamp(min=_EPSILON)


def compute_expected_iou(
    candidates: Tensor, spans: Tensor, probabilities: Tensor | None = None
) -> Tensor:
    """Compute each candidate's mean IoU with a distribution over spans, in bounded memory.

    Args:
        candidates: (B, N, 2) spans to score.
        spans: (B, K, 2) the spans of each row's distribution.
        probabilities: (B, K) with rows summing to 1. None means uniform.

    Returns:
        (B, N) values in [0, 1], differentiable with respect to every argument.
    """
    max_elements = _MAX_CPU_CHUNK_ELEMENTS if spans.is_cpu else _MAX_GPU_CHUNK_ELEMENTS
    chunk_size = max(max_elements // (candidates.shape[1] * spans.shape[1]), 1)
    candidates, spans = _transpose_storage(candidates), _transpose_storage(spans)
    chunk_results = []
    for start in range(0, max(len(spans), 1), chunk_size):
        rows = slice(start, start + chunk_size)
        ious = span_iou(candidates[rows, :, None], spans[rows, None])
        chunk_results.append(
            ious.mean(dim=2)
            if probabilities is None
            else (ious * probabilities[rows, None]).sum(dim=2)
        )
    return torch.cat(chunk_results).clamp(max=1)


def sample_quantile_indices(
    weights: Tensor, sample_count: int, offsets: Tensor | float = 0.5
) -> Tensor:
    """Sample categorical distributions at evenly spaced quantiles (systematic sampling).

    Args:
        weights: (B, K) non-negative weights, which need not be normalized.
        sample_count: The number of samples M per row.
        offsets: A number or a (B, 1) tensor in (0, 1). Sample m is at quantile (m + offset) / M.

    Returns:
        (B, M) int64 indices in [0, K), in ascending order.
    """
    cdf = weights.detach().cumsum(dim=1)
    ranks = torch.arange(sample_count, dtype=cdf.dtype, device=cdf.device)
    return torch.searchsorted(cdf, cdf[:, -1:] * ((ranks + offsets) / sample_count))


def _transpose_storage(spans: Tensor) -> Tensor:
    """Return equal (B, K, 2) spans with contiguous starts and ends, which compare faster."""
    return spans.mT.contiguous().mT


def span_widths(spans: Tensor) -> Tensor:
    """Return the (...) widths, end - start, of (..., 2) `spans`."""
    return spans[..., 1] - spans[..., 0]


def spans_from_centres(centres: Tensor, widths: Tensor) -> Tensor:
    """Convert centers and widths to (start, end) spans.

    Args:
        centres: (...) span centers, as video fractions.
        widths: (...) span widths, as video fractions.

    Returns:
        (..., 2) spans [center - width / 2, center + width / 2], clamped to [0, 1].
    """
    return torch.stack([centres - widths / 2, centres + widths / 2], dim=-1).clamp(0, 1)


def gather_spans(spans: Tensor, index: Tensor) -> Tensor:
    """Gather spans along the proposal dimension.

    Args:
        spans: (B, K, 2) spans.
        index: (B, N) int64 proposal indices in [0, K).

    Returns:
        (B, N, 2) spans.
    """
    return spans.gather(1, index[..., None].expand(-1, -1, 2))


def rank_spans(spans: Tensor, scores: Tensor, *, top: int, nms: float | None) -> Tensor:
    """Rank proposals by score, with greedy non-maximum suppression.

    Args:
        spans: (B, K, 2) spans.
        scores: (B, K) scores; -inf marks an unused slot. In a tie, the lower index ranks first.
        top: The maximum number of proposals per row, at least 1.
        nms: Suppress a span whose IoU with a higher-ranked one exceeds this; None disables it.

    Returns:
        (B, min(top, K)) proposal indices, best first, padded with -1.
    """
    remaining_scores = scores.detach().float()
    spans = _transpose_storage(spans)
    selected_indices = []
    for _ in range(min(top, scores.shape[1])):
        best_score, best_index = remaining_scores.max(dim=1, keepdim=True)
        selected_indices.append(best_index.masked_fill(best_score == -torch.inf, -1))
        remaining_scores = remaining_scores.scatter(1, best_index, -torch.inf)
        if nms is not None:
            remaining_scores = remaining_scores.masked_fill(
                span_iou(spans, gather_spans(spans, best_index)) > nms, -torch.inf
            )
    return torch.cat(selected_indices, dim=1)


@attrs.frozen(eq=False)
class Warp:
    """A per-row affine map from original time t to a view's time: scale * t + shift.

    Attributes:
        scale: (B,) positive factors.
        shift: (B,) offsets, as fractions of the view.
    """

    scale: Tensor
    shift: Tensor

    @classmethod
    def identity(cls, batch_size: int, device: torch.device | None = None) -> Self:
        """Return the identity warp for `batch_size` rows, on `device`."""
        return cls(torch.ones(batch_size, device=device), torch.zeros(batch_size, device=device))

    def apply(self, times: Tensor) -> Tensor:
        """Map (B, ...) `times` or spans to the view's coordinates, without clamping to [0, 1]."""
        shape = (-1,) + (1,) * (times.ndim - 1)
        return times * self.scale.view(shape) + self.shift.view(shape)

    def inverse(self) -> Warp:
        """Return the warp from the view's time coordinates to the original ones."""
        return Warp(1 / self.scale, -self.shift / self.scale)

    def then(self, other: Warp) -> Warp:
        """Return the composition that applies this warp and then `other`."""
        return Warp(self.scale * other.scale, self.shift * other.scale + other.shift)

    def crop(self, spans: Tensor) -> tuple[Tensor, Tensor]:
        """Map spans to the view's coordinates and clamp them to [0, 1].

        Args:
            spans: (B, ..., 2) spans in original time coordinates.

        Returns:
            The (B, ..., 2) clamped spans, and the (B, ...) fraction of each that is in the view.
        """
        warped_spans = self.apply(spans)
        clamped_spans = warped_spans.clamp(0, 1)
        return clamped_spans, span_widths(clamped_spans) / span_widths(warped_spans).clamp(
            min=_EPSILON
        )
