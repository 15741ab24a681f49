"""Proposals for moments of a few frames, which the decoder's distributions treat as noise.

A brief peak of the similarity is trusted only with independent evidence: cuts on both sides, or a
video so short that every moment is a few frames.
"""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from selftrain import Proposals, span_iou
from selftrain_backbones.match.similarity_curves import compute_dot_products
from selftrain_backbones.match.time_scale import compute_duplicate_threshold

_MAX_SPAN_LENGTH = 4  # frames
_PROPOSAL_COUNT = 8
_MIN_ELEMENTS_FOR_PRUNING = 2**13  # of the curves; below it, computing all medians is faster
_MAX_MIXTURE_WEIGHT = 0.8
# Each pair is the range over which a factor of the probability rises from 0 to 1.
_CUT_DISTANCE_RANGE = (0.45, 0.65)  # the smaller boundary distance; motion within a shot is lower
_RELATIVE_CUT_DISTANCE_RANGE = (1.4, 2.2)  # that distance, divided by the median distance
_FRAME_COUNT_RANGE = (14.0, 8.0)
_PROMINENCE_RANGE = (0.3, 0.6)  # excess over the higher neighbor, as a fraction of the height
_MARGIN_RANGE = (-0.1, 0.2)  # excess over every moving median, as a fraction of the height
_HEIGHT_RANGE = (0.5, 0.8)  # height above the median, relative to the highest frame
_HEIGHT_EXPONENT = 4  # of a span's relative height, in its weight


@torch.no_grad()
def add_short_moments(
    proposals: Proposals, frames: Tensor, visible_mask: Tensor, mask: Tensor, sentences: Tensor
) -> Proposals:
    """Mix short spans into the distribution of `proposals`, and update the expected IoUs.

    Args:
        proposals: K spans per row, with weights, and scored by expected IoU.
        frames: (V, T, D) unit vectors, where V is B, or 1 if all rows have one video.
        visible_mask: (V, T) True at real frames that are not zero.
        mask: (V, T) True at real frames.
        sentences: (B, D) unit vectors. Their dtype is the dtype of the computation.

    Returns:
        K + 8 proposals per row.
    """
    assert proposals.weights is not None
    assert proposals.confidence is not None
    products = compute_dot_products(frames[:, 1:], frames[:, :-1])
    adjacent_distances = (2 - 2 * products).clamp(min=0).sqrt().to(sentences.dtype)
    evidence = _compute_cut_evidence(adjacent_distances, visible_mask, mask).flatten(1)
    # Most videos have evidence for few spans, or none. Selecting them would synchronize with a GPU.
    candidates = torch.arange(evidence.shape[1], device=evidence.device)
    if evidence.is_cpu:
        candidates = candidates[evidence.any(dim=0)]
    if not len(candidates):
        return _append_unused_slots(proposals)
    curve = (sentences.to(frames.dtype).unflatten(0, (len(frames), -1)) @ frames.mT).flatten(0, 1)
    edges, plausibility, weights = _find_short_spans(
        curve.to(sentences.dtype), visible_mask, candidates, evidence[:, candidates]
    )
    spans = (edges / mask.sum(dim=1)[:, None, None]).clamp(max=1).float()
    mixture_weight = _MAX_MIXTURE_WEIGHT * plausibility.float()
    weights = mixture_weight * weights.float()
    spans = spans.where(weights[..., None] > 0, proposals.spans[:, :1])  # ties depend on padding
    all_spans = torch.cat([proposals.spans, spans], dim=1)
    ious = span_iou(all_spans[:, :, None], spans[:, None])
    original_expected_ious = (ious[:, :-_PROPOSAL_COUNT] * proposals.weights[..., None]).sum(dim=1)
    scores = (1 - mixture_weight) * torch.cat([proposals.scores, original_expected_ious], dim=1)
    scores = scores + (ious * weights[:, None]).sum(dim=2)
    is_unused = functional.pad(weights == 0, (proposals.spans.shape[1], 0))
    return attrs.evolve(
        proposals,
        spans=all_spans,
        scores=scores.masked_fill(is_unused, -torch.inf),
        weights=torch.cat([(1 - mixture_weight) * proposals.weights, weights], dim=1),
        confidence=scores.clamp(max=1) * proposals.confidence.any(dim=1, keepdim=True),
    )


def _append_unused_slots(proposals: Proposals) -> Proposals:
    """Return the result of `add_short_moments` where no short span is plausible."""
    assert proposals.weights is not None
    assert proposals.confidence is not None
    spans = proposals.spans
    confidence = proposals.confidence[:, :1].expand(-1, _PROPOSAL_COUNT)
    return attrs.evolve(
        proposals,
        spans=torch.cat([spans, spans[:, :1].expand(-1, _PROPOSAL_COUNT, -1)], dim=1),
        scores=functional.pad(proposals.scores, (0, _PROPOSAL_COUNT), value=-torch.inf),
        weights=functional.pad(proposals.weights, (0, _PROPOSAL_COUNT)),
        confidence=torch.cat([proposals.confidence, confidence], dim=1),
    )


def _compute_cut_evidence(adjacent_distances: Tensor, visible_mask: Tensor, mask: Tensor) -> Tensor:
    """Return (V, L, T) evidence in [0, 1] that a span is a shot, by length and first frame.

    `adjacent_distances` are (V, T - 1).
    """
    adjacent_distances = functional.pad(adjacent_distances, (1, 0)).masked_fill(
        ~(visible_mask & functional.pad(visible_mask, (1, -1))), torch.nan
    )
    is_motion = adjacent_distances > compute_duplicate_threshold(adjacent_distances)
    median_distance = (
        adjacent_distances.where(is_motion, torch.nan).nanmedian(dim=1).values[:, None, None]
    )
    cut_distances = torch.fmin(
        adjacent_distances[:, None], _stack_shifts(adjacent_distances, torch.nan)[:, 1:]
    )
    evidence = _compute_ramp(cut_distances, _CUT_DISTANCE_RANGE) * _compute_ramp(
        cut_distances / median_distance, _RELATIVE_CUT_DISTANCE_RANGE
    )
    return evidence.maximum(_compute_ramp(mask.sum(dim=1)[:, None, None], _FRAME_COUNT_RANGE))


def _find_short_spans(
    curve: Tensor, visible_mask: Tensor, candidates: Tensor, evidence: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Select the most plausible short spans of a (B, T) curve.

    Args:
        candidates: (C,) spans, each as (length - 1) * T + first frame.
        evidence: (V, C) their cut evidence.

    Returns:
        (B, 8, 2) frame edges, the (B, 1) plausibility in [0, 1] that the moment is one of them,
        and (B, 8) weights that sum to 1 or to 0.
    """
    curve = curve.masked_fill(~visible_mask, torch.nan)
    curve = curve - curve.nanmedian(dim=1, keepdim=True).values
    starts, lengths = candidates % curve.shape[1], candidates // curve.shape[1] + 1
    # (B, C, L + 2): the frame before a span, its frames, and the following ones.
    windows = functional.pad(curve, (1, _MAX_SPAN_LENGTH), value=torch.nan)
    windows = windows.unfold(1, _MAX_SPAN_LENGTH + 2, 1)[:, starts]
    length_indices = lengths[:, None].expand(len(curve), -1, -1)
    sums = windows[..., 1:].cumsum(dim=2).gather(2, length_indices - 1)[..., 0]
    heights = (sums / lengths).nan_to_num().clamp(min=0)
    neighbor_heights = torch.fmax(windows[..., 0], windows.gather(2, length_indices + 1)[..., 0])
    prominences = 1 - neighbor_heights.nan_to_num() / heights.clamp(min=1e-6)

    margins = 1 - _compute_max_moving_median(curve, visible_mask) / heights.clamp(min=1e-6)
    plausibility = (
        evidence
        * _compute_ramp(prominences, _PROMINENCE_RANGE)
        * _compute_ramp(margins, _MARGIN_RANGE)
    )
    relative_heights = heights / curve.nan_to_num().amax(dim=1, keepdim=True).clamp(min=1e-6)
    weights = plausibility * prominences.clamp(0, 1) * relative_heights**_HEIGHT_EXPONENT
    weights, indices = functional.pad(weights, (0, _PROPOSAL_COUNT)).topk(_PROPOSAL_COUNT, dim=1)
    return (
        torch.stack([starts, starts + lengths], dim=1)[indices.clamp(max=len(starts) - 1)],
        (plausibility * _compute_ramp(relative_heights, _HEIGHT_RANGE)).amax(dim=1, keepdim=True),
        weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-30),
    )


def _compute_max_moving_median(curve: Tensor, visible_mask: Tensor) -> Tensor:
    """Return the (B, 1) maximum of the median over 2L − 1 frames, which removes the brief peaks.

    The (B, T) `curve` has the median 0, and is NaN where `visible_mask` is False.
    """
    window_length = 2 * _MAX_SPAN_LENGTH - 1
    padded_curve = functional.pad(curve, (_MAX_SPAN_LENGTH - 1,) * 2, value=torch.nan)
    windows = padded_curve.unfold(1, window_length, 1)
    if not curve.is_cpu or curve.numel() < _MIN_ELEMENTS_FOR_PRUNING:
        return windows.nanmedian(dim=2).values.where(visible_mask, 0).amax(dim=1, keepdim=True)
    # The window with the highest sum gives a lower bound. Few windows have a majority above it.
    max_sum_indices = functional.avg_pool1d(padded_curve.nan_to_num(), window_length, 1).argmax(
        1, keepdim=True
    )
    lower_bounds = windows.take_along_dim(max_sum_indices[..., None], dim=1).nanmedian(dim=2).values
    lower_bounds = lower_bounds.where(visible_mask.take_along_dim(max_sum_indices, dim=1), 0).clamp(
        min=0
    )
    comparison_signs = (padded_curve > lower_bounds).char() - (padded_curve <= lower_bounds).char()
    sign_sums = sum(
        comparison_signs[:, shift : shift + curve.shape[1]] for shift in range(window_length)
    )
    rows, indices = ((sign_sums > 0) & visible_mask).nonzero(as_tuple=True)
    medians = windows[rows, indices].nanmedian(dim=1).values
    return lower_bounds[:, 0].scatter_reduce(0, rows, medians, "amax")[:, None]


def _stack_shifts(values: Tensor, fill_value: float) -> Tensor:
    """Return (B, _MAX_SPAN_LENGTH + 1, T) `values[b, t + shift]`, padded with `fill_value`."""
    return functional.pad(values, (0, _MAX_SPAN_LENGTH), value=fill_value).unfold(
        1, values.shape[1], 1
    )


def _compute_ramp(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    """Map `bounds` linearly to 0 and 1, and clamp. NaN becomes 0."""
    return ((values - bounds[0]) / (bounds[1] - bounds[0])).clamp(0, 1).nan_to_num()
