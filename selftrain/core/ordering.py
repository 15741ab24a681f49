"""Joint decoding of a video's sentences, given that they occur in the order of their rows."""

import math

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from selftrain.core.backbone import Proposals
from selftrain.core.spans import (
    DEFAULT_NMS,
    compute_expected_iou,
    gather_spans,
    sample_quantile_indices,
)
from selftrain.errors import InputError

_SAMPLE_COUNT = 96  # spans that represent a row's posterior
_GRID_STEPS = 2048  # time resolution of the order constraint
_OUT_OF_ORDER_ODDS = 0.025

# Asymptotic values for many rows. With few rows, spans often overlap, so these are scaled down.
_EXCLUSIVE_FRACTION = 0.8  # the central part of a span that its neighbors' must not overlap
_HALF_SPAN_WEIGHT = 0.5
_BACKGROUND_WEIGHT = 0.3

_HALF_SPAN_FRACTIONS = torch.tensor([[0.0, 0.5], [0.25, 0.75], [0.5, 1.0]], dtype=torch.float64)
_BACKGROUND_COUNT = 128
_BACKGROUND_COVERAGE = 0.6  # of the video, by one background span of median width per row


@torch.no_grad()
def condition_on_order(proposals: Proposals, videos: Tensor) -> Proposals:
    """Condition each row's proposals on the order of its video's rows.

    A row's proposals are a distribution over spans, `Proposals.compute_probabilities`. It is
    extended with their halves and with background spans, so that the order can also shorten or move
    a moment. Forward-backward inference then yields each row's posterior, under which a row may be
    out of order with a small probability. The result is deterministic, and time and memory are
    linear in B.

    Args:
        proposals: K proposals for each of B rows, in original time coordinates.
        videos: (B,) video indices. The rows of one video are in temporal order, and need not be
            adjacent.

    Returns:
        K + 96 proposals per row, without gradients: the original spans with weight 0, then
        equally weighted samples of the posterior. Scores and confidences are expected IoUs under
        the posterior. The only row of a video keeps its scores, probabilities and confidences.

    Raises:
        InputError: `videos` does not have the shape (B,).
    """
    spans, probabilities = proposals.spans.float().cpu(), proposals.compute_probabilities().cpu()
    if videos.shape != spans.shape[:1]:
        raise InputError(
            f"videos must have one index per row, shape ({len(spans)},), not {tuple(videos.shape)}."
        )
    samples = spans.new_zeros(len(spans), _SAMPLE_COUNT, 2)
    is_joint = torch.zeros(len(spans), 1, dtype=torch.bool)
    sorted_videos, row_order = videos.cpu().sort(stable=True)
    for rows in row_order.split(sorted_videos.unique_consecutive(return_counts=True)[1].tolist()):
        if len(rows) > 1:
            samples[rows] = _sample_ordered_posterior(
                spans[rows].double(), probabilities[rows].double()
            )
            is_joint[rows] = True

    def merge_row_results(
        joint_values: Tensor, independent_values: Tensor, padding: float
    ) -> Tensor:
        padded_values = functional.pad(
            independent_values.float().cpu(), (0, _SAMPLE_COUNT), value=padding
        )
        return joint_values.where(is_joint, padded_values).to(proposals.spans.device)

    candidates = torch.cat([spans, samples], dim=1)
    sample_weights = torch.full(samples.shape[:2], 1 / _SAMPLE_COUNT)
    expected_ious = compute_expected_iou(candidates, samples, sample_weights)
    is_unused = functional.pad(proposals.scores.cpu() == -math.inf, (0, _SAMPLE_COUNT))
    confidence = proposals.confidence
    if confidence is None:
        confidence = compute_expected_iou(spans, spans, probabilities)
    return attrs.evolve(
        proposals,
        spans=candidates.to(proposals.spans.device),
        scores=merge_row_results(
            expected_ious.masked_fill(is_unused, -math.inf), proposals.scores, -math.inf
        ),
        weights=merge_row_results(
            functional.pad(sample_weights, (spans.shape[1], 0)), probabilities, 0
        ),
        confidence=merge_row_results(expected_ious, confidence, 0),
        cache=None,
        nms=DEFAULT_NMS if proposals.nms is None and is_joint.any() else proposals.nms,
    )


def _sample_ordered_posterior(spans: Tensor, probabilities: Tensor) -> Tensor:
    """Return (N, 96, 2) posterior samples for the (N, K, 2) spans of one video's ordered rows."""
    row_count = len(spans)
    constraint_strength = (1 - 1 / row_count) ** 4  # 0.06 for 2 rows, 0.41 for 5, 0.66 for 10
    half_span_weight = _HALF_SPAN_WEIGHT * constraint_strength
    background_weight = _BACKGROUND_WEIGHT * constraint_strength
    half_spans = [
        spans[..., :1].lerp(spans[..., 1:], fractions) for fractions in _HALF_SPAN_FRACTIONS
    ]
    background_spans = _create_background_spans(row_count).expand(row_count, -1, -1)
    candidates = torch.cat([spans, *half_spans, background_spans], dim=1)
    prior = torch.cat(
        [
            probabilities * (1 - half_span_weight - background_weight),
            probabilities.repeat(1, len(half_spans)) * half_span_weight / len(half_spans),
            spans.new_full(background_spans.shape[:2], background_weight / _BACKGROUND_COUNT),
        ],
        dim=1,
    )
    margin = (1 - _EXCLUSIVE_FRACTION * constraint_strength) / 2
    exclusive_intervals = candidates[..., :1].lerp(
        candidates[..., 1:], spans.new_tensor([margin, 1 - margin])
    )
    # A random row is at its correct rank with probability 1 / N, so the odds are scaled to match.
    posterior = compute_in_order_marginals(
        (exclusive_intervals.clamp(0, 1) * _GRID_STEPS).round().long(),
        prior,
        _OUT_OF_ORDER_ODDS / row_count,
    )
    skip_probabilities = (1 - posterior.sum(dim=1, keepdim=True)).clamp(min=0)
    posterior[:, : spans.shape[1]] += probabilities * skip_probabilities
    return gather_spans(candidates, sample_quantile_indices(posterior, _SAMPLE_COUNT)).float()


def _create_background_spans(row_count: int) -> Tensor:
    """Return (128, 2) evenly spread spans whose widths are log-uniform over two octaves."""
    indices = torch.arange(_BACKGROUND_COUNT, dtype=torch.float64)
    octaves = 2 * (indices * (math.sqrt(5) - 1) / 2).frac() - 1  # a low-discrepancy sequence
    widths = _BACKGROUND_COVERAGE / row_count * 2**octaves
    starts = (indices + 0.5) / _BACKGROUND_COUNT * (1 - widths)
    return torch.stack([starts, starts + widths], dim=1)


def compute_in_order_marginals(intervals: Tensor, weights: Tensor, skip_weight: float) -> Tensor:
    """Run forward-backward inference over a chain of intervals, in O(N K log K) time.

    Each row either selects an interval, with its weight, or is skipped, with `skip_weight`. A
    selected interval must not start before the previous selected one ends.

    Args:
        intervals: (N, K, 2) int64 start and end, in [0, 2048].
        weights: (N, K) non-negative float64 weights.
        skip_weight: A positive weight.

    Returns:
        (N, K) probability that a row selects each interval. The remainder is that of skipping it.
    """
    log_weights, log_skip = weights.log(), math.log(skip_weight)
    log_forward, log_partition = _compute_log_prefix_weights(intervals, log_weights, log_skip)
    mirrored_intervals = _GRID_STEPS - intervals.flip(0, 2)
    log_backward, _ = _compute_log_prefix_weights(mirrored_intervals, log_weights.flip(0), log_skip)
    return (log_forward + log_weights + log_backward.flip(0) - log_partition).exp()


def _compute_log_prefix_weights(
    intervals: Tensor, log_weights: Tensor, log_skip: float
) -> tuple[Tensor, Tensor]:
    """Return the (N, K) log weight of the chains that may precede an interval, and of all."""
    sorted_ends, end_order = intervals[..., 1].sort(dim=1)
    grid = torch.arange(_GRID_STEPS + 1)
    chain_weights = log_weights.new_zeros(len(grid))  # of the chains that end by each grid step
    prefix_weights = torch.empty_like(log_weights)
    for row in range(len(intervals)):
        prefix_weights[row] = chain_weights[intervals[row, :, 0]]
        extended_chain_weights = (prefix_weights[row] + log_weights[row])[
            end_order[row]
        ].logcumsumexp(dim=0)
        ended_counts = torch.searchsorted(sorted_ends[row], grid, right=True)
        extended_chain_weights = functional.pad(extended_chain_weights, (1, 0), value=-math.inf)[
            ended_counts
        ]
        chain_weights = extended_chain_weights.logaddexp(chain_weights + log_skip)
    return prefix_weights, chain_weights[-1]
