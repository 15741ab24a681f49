"""A posterior over single spans, from a step model of the curve in its video's own noise.

The noise is what unrelated sentences produce on the same video. `span_prior` learns the prior over
length and position.
"""

import functools
from typing import Self

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from selftrain import sample_quantile_indices
from selftrain_backbones.match.row_groups import map_row_chunks
from selftrain_backbones.match.similarity_curves import REFERENCE_FRAME_COUNT, subtract_mean

MAX_BIN_COUNT = 512  # a prior that is relative to the video does not apply to a longer one
_LENGTH_GROWTH_RATIO = 1.2  # between consecutive candidate lengths
_WHITE_NOISE_VARIANCE = 3.0  # relative to that of the unrelated sentences' curves
_STEP_VARIANCE = 0.25  # of the step height, whose mean is 1
_EVIDENCE_WEIGHT = 0.5  # the noise model is approximate, so its likelihood is tempered
_SCENE_CHANGE_WEIGHT = 0.3  # log odds per standard deviation of scene change at a boundary
_LOG2_MEDIAN_LENGTH = -2.5  # log₂ of the default median length, as a fraction of the video
_LOG_ZERO = -1e4


@attrs.frozen(eq=False)
class SpanTable:
    """C candidate spans for each of B rows of T bins: every start, at log-spaced lengths.

    Attributes:
        starts, ends: (C,) edge indices.
        bin_counts: (B, 1) real bins.
        base_logits: (B, C) the terms that depend on neither the sentence nor the learned prior.
        evidence: (B, R, C) the tempered log likelihood ratio, for each of a row's R curves.
    """

    starts: Tensor
    ends: Tensor
    bin_counts: Tensor
    base_logits: Tensor
    evidence: Tensor

    @classmethod
    def from_curves(
        cls,
        curves: Tensor,
        null_curves: Tensor,
        change_scores: Tensor,
        mask: Tensor,
        visible_mask: Tensor,
    ) -> Self:
        """Score the spans within the first `MAX_BIN_COUNT` bins.

        Args:
            curves: (B, R, T) standardized similarity curves. The others may have B = 1.
            null_curves: (B, T, N) similarities of unrelated sentences.
            change_scores: (B, T + 1) standardized scene changes.
            mask: (B, T) True at real bins.
            visible_mask: (B, T) True at real bins that are not masked.
        """
        length = min(mask.shape[1], MAX_BIN_COUNT)
        starts, ends, log_measure = _list_candidate_spans(length, mask.device)
        bin_counts = mask[:, :length].sum(dim=1, keepdim=True)
        edge_logits = _SCENE_CHANGE_WEIGHT * change_scores.to(curves.dtype)
        base_logits = (
            _select_columns(edge_logits, starts) + _select_columns(edge_logits, ends) + log_measure
        )
        evidence = _compute_log_likelihood_ratio(
            curves[..., :length], null_curves[:, :length], visible_mask[:, :length], starts, ends
        )
        base_logits = base_logits.masked_fill(ends > bin_counts, _LOG_ZERO)
        return cls(starts, ends, bin_counts, base_logits, _EVIDENCE_WEIGHT * evidence)

    def compute_log_prior(self, prior_offsets: Tensor) -> Tensor:
        """Return (B, C) log probabilities, for the (6,) `prior_offsets` from the default prior.

        The log density is normal in log₂ length, plus a term for starting at the first bin, one
        for ending at the last, and a quadratic in the center.
        """
        (
            median_offset,
            log_std,
            video_start_logit,
            video_end_logit,
            center_slope,
            center_curvature,
        ) = prior_offsets.to(self.base_logits.dtype)
        bin_counts = self.bin_counts.to(self.base_logits.dtype)
        log2_lengths = (self.ends - self.starts).to(bin_counts.dtype).log2()
        log2_lengths = log2_lengths - bin_counts.clamp(max=REFERENCE_FRAME_COUNT).log2()
        centers = (self.starts + self.ends) / bin_counts - 1
        logits: Tensor = (
            self.base_logits
            - (log2_lengths - _LOG2_MEDIAN_LENGTH - median_offset).square()
            * (-2 * log_std).exp()
            / 2
            + video_start_logit * (self.starts == 0)
            + video_end_logit * (self.ends == self.bin_counts)
            + (center_slope + center_curvature * centers) * centers
        )
        return logits.masked_fill(self.ends > self.bin_counts, -torch.inf).log_softmax(dim=1)

    def compute_log_marginal(self, prior_offsets: Tensor) -> Tensor:
        """Return (B, R) log Σ_span prior(span)·exp(evidence)."""
        likelihoods, maxima = self._scaled_likelihoods
        marginals = likelihoods @ self.compute_log_prior(prior_offsets).exp()[..., None]
        return (marginals[..., 0] + 1e-30).log() + maxima

    @functools.cached_property
    def _scaled_likelihoods(self) -> tuple[Tensor, Tensor]:
        """(B, R, C) exp(evidence − maximum) and the (B, R) maxima, which `fit_prior` reuses."""
        evidence = self.evidence.masked_fill((self.ends > self.bin_counts)[:, None], _LOG_ZERO)
        maxima = evidence.amax(dim=2)
        return (evidence - maxima[..., None]).clamp(min=-30).exp(), maxima

    def sample_spans(self, prior_offsets: Tensor, sample_count: int) -> tuple[Tensor, Tensor]:
        """Sample the first curve's posterior at evenly spaced quantiles.

        Returns:
            (B, sample_count, 2) edge indices, and their unnormalized log probabilities.
        """
        logits = self.evidence[:, 0] + self.compute_log_prior(prior_offsets)
        indices = sample_quantile_indices(logits.detach().softmax(dim=1), sample_count)
        edges = torch.stack([self.starts[indices], self.ends[indices]], dim=2)
        return edges, logits.gather(1, indices)


@functools.lru_cache(maxsize=MAX_BIN_COUNT)
def _list_candidate_spans(length: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return (C,) starts, ends and log measures, such that the measure is uniform in log length."""
    length_grid = [1]
    while length_grid[-1] <= length:
        length_grid.append(max(length_grid[-1] + 1, round(length_grid[-1] * _LENGTH_GROWTH_RATIO)))
    with torch.inference_mode(False):  # the cached tensors are also used in training
        lengths = torch.tensor(length_grid)
        length_indices, starts = (
            (torch.arange(length) + lengths[:-1, None] <= length).nonzero().unbind(dim=1)
        )
        log_measure = (lengths.diff() / lengths[:-1]).log()[length_indices]
        return (
            starts.to(device),
            (starts + lengths[length_indices]).to(device),
            log_measure.to(device),
        )


def _compute_log_likelihood_ratio(
    curves: Tensor, null_curves: Tensor, visible_mask: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    """Return (B, R, C) log p(curve | a step over the span) / p(curve | noise alone).

    The noise has a free mean and the covariance (ZZᵀ + cI) / (1 + c), with Z the (B, T, N)
    `null_curves` scaled to unit variance per bin. By the Woodbury identity its precision is
    κ(I − 11ᵀ/n − UUᵀ), with κ = (1 + c)/c. The step height is N(1, `_STEP_VARIANCE`).
    """
    weights = visible_mask.to(curves.dtype)[:, None]
    visible_counts = weights.sum(dim=2, keepdim=True).clamp(min=1)
    noise = subtract_mean(null_curves.detach().to(curves.dtype), visible_mask[..., None]).mT
    noise = noise * (visible_counts / (noise.square().sum(dim=(1, 2), keepdim=True) + 1e-12)).sqrt()
    identity = torch.eye(noise.shape[1], dtype=noise.dtype, device=noise.device)
    cholesky_factor = torch.linalg.cholesky_ex(
        noise @ noise.mT + _WHITE_NOISE_VARIANCE * identity
    ).L
    noise_basis = torch.linalg.solve_triangular(cholesky_factor, noise, upper=False)
    precision_scale = 1 + 1 / _WHITE_NOISE_VARIANCE

    basis = noise_basis.squeeze(0)  # one video's basis makes one matrix product for all rows
    whitened_curves = precision_scale * (curves - curves @ basis.mT @ basis)
    whitened_curves = (
        whitened_curves
        * ((whitened_curves * curves).sum(dim=2, keepdim=True) / visible_counts + 1e-6).rsqrt()
    )
    prefix_sums = functional.pad(whitened_curves.cumsum(dim=2), (1, 0))
    correlation = _select_columns(prefix_sums, ends) - _select_columns(prefix_sums, starts)

    # |Σ_span U|² for every span, from the Gram matrix of the cumulative sums.
    basis_sums = functional.pad(
        torch.cat([noise_basis, weights * visible_counts.rsqrt()], 1).cumsum(2), (1, 0)
    )
    pair_indices = starts * basis_sums.shape[2] + ends
    cross_products = map_row_chunks(
        lambda sums: _select_columns((sums.mT @ sums).flatten(1), pair_indices),
        basis_sums.shape[2] ** 2,
        basis_sums,
    )
    prefix_counts = functional.pad(weights[:, 0].cumsum(dim=1), (1, 0))
    squared_norms = basis_sums.square().sum(dim=1)
    span_energy = (
        _select_columns(prefix_counts - squared_norms, ends)
        - _select_columns(prefix_counts + squared_norms, starts)
        + 2 * cross_products
    )
    precision = precision_scale * span_energy.clamp(min=0)[:, None] + 1 / _STEP_VARIANCE
    log_normalizer = 1 / _STEP_VARIANCE + (_STEP_VARIANCE * precision).log()
    return (correlation.add_(1 / _STEP_VARIANCE).square() / precision).sub_(log_normalizer).div_(2)


def _select_columns(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[..., indices]` for (C,) indices, several times faster."""
    return values.gather(-1, indices.expand(*values.shape[:-1], -1))
