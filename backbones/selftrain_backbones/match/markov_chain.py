"""A two-state Markov chain that defines a distribution over all spans, in time linear in T.

Each frame is labeled foreground or background. A labeling's log weight is the sum of `evidence`
over its foreground frames plus the sum of `transition_logits` over its label changes. A moment is
a run: a maximal interval of foreground frames. A labeling can contain several runs.
"""

import math

import numpy as np
import torch
from torch import Tensor

from selftrain import sample_quantile_indices

# Within these limits, odds and their gradients fit in float64. Beyond them, a label is certain.
_MAX_EVIDENCE, _MIN_TRANSITION_LOGIT = 200.0, -60.0
_ZERO_ODDS = math.exp(-_MAX_EVIDENCE)
# The R2 low-discrepancy sequence on the unit square: inverse powers of the plastic number.
_R2_INCREMENTS = (0.7548776662466927, 0.5698402909980532)


def sample_runs(
    evidence: Tensor, transition_logits: Tensor, mask: Tensor, sample_count: int
) -> tuple[Tensor, Tensor]:
    """Sample runs in proportion to their probability times their length.

    A foreground anchor frame is sampled first; given it, the start and end are independent. The
    quantiles are a fixed low-discrepancy sequence, so the result is deterministic.

    Args:
        evidence: (C, B, T) float64 foreground log odds, for C chains on each of B rows.
        transition_logits: (C, B or 1, T + 1) log weight, at most 0, of a change before each frame
            and after the last.
        mask: (B or 1, T) True at real frames.
        sample_count: The number of runs M for each chain and row.

    Returns:
        The runs' (C, B, M, 2) edge indices, and (C, B, M) uniform weights that have the gradient of
        the runs' log probabilities.
    """
    evidence = evidence.masked_fill(~mask, -math.inf).clamp_(-_MAX_EVIDENCE, _MAX_EVIDENCE)
    # Axis 0 is time and axis 1 the direction: forward, then backward.
    likelihood_ratios = _stack_directions(evidence.exp())
    transition_weights = _stack_directions(transition_logits.clamp(min=_MIN_TRANSITION_LOGIT).exp())
    transition_weights = transition_weights[:-1]
    is_sequential = evidence.is_cpu and not (
        evidence.requires_grad or transition_weights.requires_grad
    )
    odds = (_compute_odds_sequentially if is_sequential else _compute_odds_in_parallel)(
        likelihood_ratios, transition_weights
    )
    marginal_odds = odds[1:, 0] * odds[1:, 1].flip(0) / likelihood_ratios[:, 0]
    marginals = (marginal_odds / (marginal_odds + 1)).flatten(1).T.contiguous()
    # −log P(the previous frame is foreground | this one is), in each direction.
    hazards = (transition_weights / odds[:-1]).add_(1).log_().flatten(1)
    cumulative_hazards = (
        hazards.T.clone(memory_format=torch.contiguous_format).cumsum_(dim=1).unflatten(0, (2, -1))
    )

    anchors = sample_quantile_indices(marginals, sample_count)
    length = evidence.shape[2]
    anchor_hazards = cumulative_hazards.gather(2, torch.stack([anchors, length - 1 - anchors]))
    midpoints = torch.arange(sample_count, dtype=odds.dtype, device=odds.device) + 0.5
    quantiles = torch.stack([midpoints * increment for increment in _R2_INCREMENTS]).frac_()
    boundaries = torch.searchsorted(cumulative_hazards, anchor_hazards + quantiles.log_()[:, None])
    shape = *evidence.shape[:2], sample_count
    edges = torch.stack([boundaries[0], length - boundaries[1]], dim=2).view(*shape, 2)
    if not odds.requires_grad:
        return edges, odds.new_full(shape, 1 / sample_count)
    boundary_hazards = hazards.T.unflatten(0, (2, -1)).gather(2, boundaries)
    boundary_logits = (-torch.expm1(-boundary_hazards)).log() + (
        cumulative_hazards.gather(2, boundaries) - anchor_hazards
    )
    logits = marginals.gather(1, anchors).log() + boundary_logits.sum(dim=0)
    return edges, (logits - logits.detach()).softmax(dim=1).view(shape)


def _stack_directions(values: Tensor) -> Tensor:
    """Map (C, B, T) to (T, 2, C, B): in the order of time, and reversed."""
    values = values.permute(2, 0, 1).contiguous()
    return torch.stack([values, values.flip(0)], dim=1)


def _compute_odds_sequentially(likelihood_ratios: Tensor, transition_weights: Tensor) -> Tensor:
    """Run the forward algorithm: r₀ ≈ 0 and rₜ₊₁ = eₜ(cₜ + rₜ) / (1 + cₜrₜ).

    It takes O(T) operations where the prefix scan takes O(T log T), and no logarithms.

    Args:
        likelihood_ratios: (T, ...) e.
        transition_weights: (T, ...) c, which broadcasts to e.

    Returns:
        (T + 1, ...) r, the foreground odds of the last of the first t frames, given only those.
    """
    odds = np.empty((len(likelihood_ratios) + 1, *likelihood_ratios.shape[1:]))
    odds[0] = _ZERO_ODDS
    previous_odds, denominator, ones = odds[0], odds[0].copy(), np.ones_like(odds[0])
    for ratios, weights, current_odds in zip(
        likelihood_ratios.numpy(), transition_weights.numpy(), odds[1:], strict=True
    ):
        np.multiply(weights, previous_odds, denominator)
        denominator += ones
        np.add(weights, previous_odds, current_odds)
        current_odds /= denominator
        current_odds *= ratios
        previous_odds = current_odds
    return torch.from_numpy(odds)


def _compute_odds_in_parallel(likelihood_ratios: Tensor, transition_weights: Tensor) -> Tensor:
    """Run the forward algorithm for autograd or a GPU, as a prefix scan of 2×2 matrices."""
    emission_logits, change_logits = torch.broadcast_tensors(
        likelihood_ratios.log(), transition_weights.log()
    )
    background_logits = torch.zeros_like(emission_logits)
    matrices = torch.stack(
        [background_logits, change_logits + emission_logits, change_logits, emission_logits]
    ).unflatten(0, (2, 2))
    stride = 1
    while stride < len(emission_logits):
        left, right = matrices[:, :, :-stride], matrices[:, :, stride:]
        products = torch.logaddexp(left[:, :1] + right[:1], left[:, 1:] + right[1:])
        matrices = torch.cat([matrices[:, :, :stride], products], dim=2)
        stride *= 2
    odds = (matrices[0, 1] - matrices[0, 0]).exp()
    return torch.cat([torch.full_like(odds[:1], _ZERO_ODDS), odds])
