"""Decodes frames and sentence embeddings into proposals."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from selftrain import Proposals, compute_expected_iou
from selftrain_backbones.match.binning import Bins, SharedBins
from selftrain_backbones.match.markov_chain import sample_runs
from selftrain_backbones.match.row_groups import RowGroups, collapse_rows, map_video_chunks
from selftrain_backbones.match.settings import MatchSettings
from selftrain_backbones.match.similarity_curves import (
    MIN_NOISE_STD,
    compute_boundary_cost,
    compute_foreground_evidence,
    compute_length_factor,
    compute_null_peak_ratio,
    compute_relevance_feedback,
    compute_residuals,
    compute_scene_changes,
    estimate_noise_std,
    standardize_curve,
)
from selftrain_backbones.match.span_posterior import MAX_BIN_COUNT, SpanTable
from selftrain_backbones.match.span_prior import compute_mixture_weight_and_offsets

_MAX_FALLBACK_PROBABILITY = 0.8
_ZERO_FRAME_PENALTY = 0.5  # log odds per frame


def decode_proposals(
    bins: Bins | SharedBins,
    sentences: Tensor,
    null_sentences: Tensor,
    settings: MatchSettings,
    sample_count: int,
    prior_parameters: Tensor | None = None,
) -> Proposals:
    """Sample spans from two Markov chains and the span posterior, and score them by expected IoU.

    The primary chain thresholds the similarity curve. The fallback chain has a higher entropy, and
    its mixture weight grows with the peaks of the null sentences relative to the sentence's peak.

    Args:
        bins: T bins for each of B rows. The curves and chains treat a bin as one frame.
        sentences: (B, D) unit vectors. Their dtype is the dtype of the computation.
        null_sentences: (N, D) unit vectors of unrelated sentences.
        settings: The decoder's hyperparameters.
        sample_count: Spans to sample from each of the three distributions.
        prior_parameters: The (8,) output of `SpanPrior`, or None to use the chains alone.

    Returns:
        K = 3 * sample_count + 15 proposals per row, as fractions of the video.
    """
    spans, scores, weights, confidence = bins.map_by_length(
        lambda subset, rows: _decode_rows(
            subset, sentences[rows], null_sentences, settings, sample_count, prior_parameters
        )
    )
    return Proposals(spans, scores, weights=weights, confidence=confidence, nms=settings.nms)


def _decode_rows(
    bins: Bins,
    sentences: Tensor,
    null_sentences: Tensor,
    settings: MatchSettings,
    sample_count: int,
    prior_parameters: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the (B, K, 2) spans and their (B, K) scores, weights and confidences."""
    curve, change_scores, null_peak_ratio, noise_gate, null_curves = map_video_chunks(
        lambda rows, groups: _compute_frame_statistics(
            groups.select_first_rows(bins.frames[rows]),
            groups.select_first_rows(bins.visible_mask[rows]),
            sentences[rows],
            groups,
            null_sentences,
            settings,
        ),
        bins.frames,
        bins.visible_mask,
    )
    # If all rows have one video, what depends only on the video has one row, and broadcasts.
    mask, visible_mask, change_scores, null_curves = map(
        collapse_rows, (bins.mask, bins.visible_mask, change_scores, null_curves)
    )
    chain_edges, chain_weights = _sample_chains(
        curve, change_scores, mask, visible_mask, settings, sample_count
    )
    fallback_probability = (settings.doubt * null_peak_ratio).clamp(max=_MAX_FALLBACK_PROBABILITY)
    edge_indices = [*chain_edges]
    weights = [
        chain_weights[0] * (1 - fallback_probability),
        chain_weights[1] * fallback_probability,
    ]
    if prior_parameters is not None:
        mixture_weight, prior_offsets = compute_mixture_weight_and_offsets(
            prior_parameters, noise_gate
        )
        length_gate = (2 - 2 * mask.sum(dim=1, keepdim=True) / MAX_BIN_COUNT).clamp(0, 1)
        mixture_weight = mixture_weight * length_gate
        # A row that is too long for the posterior repeats the primary chain's spans, with weight 0.
        posterior_edges, posterior_weights = chain_edges[0], chain_weights[0]
        if not length_gate.is_cpu or length_gate.any():
            posterior_edges, logits = SpanTable.from_curves(
                curve[:, None], null_curves, change_scores, mask, visible_mask
            ).sample_spans(prior_offsets, sample_count)
            posterior_edges = posterior_edges.where(length_gate[..., None] > 0, chain_edges[0])
            posterior_weights = (logits - logits.detach()).softmax(dim=1)
        edge_indices.append(posterior_edges)
        weights = [torch.cat(weights, 1) * (1 - mixture_weight), posterior_weights * mixture_weight]
    sampled_spans = bins.edges.gather(1, torch.cat(edge_indices, dim=1).flatten(1))
    dyadic_spans = _get_dyadic_spans(mask.device).expand(len(curve), -1, -1)
    spans = torch.cat([sampled_spans.view(len(curve), -1, 2), dyadic_spans], dim=1)
    probabilities = functional.pad(torch.cat(weights, dim=1).float(), (0, dyadic_spans.shape[1]))
    scores = compute_expected_iou(spans, spans, probabilities.detach())
    return spans, scores, probabilities, scores * _is_nonconstant(curve)


def _sample_chains(
    curve: Tensor,
    change_scores: Tensor,
    mask: Tensor,
    visible_mask: Tensor,
    settings: MatchSettings,
    sample_count: int,
) -> tuple[Tensor, Tensor]:
    """Return `sample_runs` of the primary and the fallback chain, for a standardized curve."""
    cut_indices = torch.arange(mask.shape[1] + 1, device=mask.device)
    is_inner_cut = (cut_indices > 0) & (cut_indices < mask.sum(dim=1, keepdim=True))
    boundary_cost = compute_boundary_cost(mask)
    primary_logits = (settings.cuts * change_scores - boundary_cost).clamp(max=0) * is_inner_cut
    fallback_logits = (-boundary_cost * 2 / 3).expand_as(primary_logits)
    primary_evidence = compute_foreground_evidence(
        curve, visible_mask, settings.threshold, settings.noise_margin
    )
    evidence = torch.stack([primary_evidence * compute_length_factor(mask), curve / 2])
    if not (mask.is_cpu and torch.equal(mask, visible_mask)):
        # Isolated zero frames come from masking and are neutral. Runs of them are penalized.
        is_far_from_visible_frame = (
            functional.max_pool1d(visible_mask.to(curve.dtype), 3, stride=1, padding=1) == 0
        )
        evidence = evidence - _ZERO_FRAME_PENALTY * is_far_from_visible_frame
    return sample_runs(evidence, torch.stack([primary_logits, fallback_logits]), mask, sample_count)


@torch.no_grad()
def create_contrastive_table(
    bins: Bins, sentences: Tensor, null_sentences: Tensor, settings: MatchSettings
) -> SpanTable:
    """Score the spans of the first B videos of `bins`, each for its (B, R, D) `sentences`."""
    row_count, sentence_count, _ = sentences.shape
    frames, mask, visible_mask = (
        tensor[:row_count, :MAX_BIN_COUNT] for tensor in (bins.frames, bins.mask, bins.visible_mask)
    )
    groups = RowGroups([sentence_count] * row_count)
    curves, change_scores, _, _, null_curves = _compute_frame_statistics(
        frames, visible_mask, sentences.flatten(0, 1), groups, null_sentences, settings
    )
    return SpanTable.from_curves(
        groups.stack_rows(curves).float(),
        groups.select_first_rows(null_curves),
        groups.select_first_rows(change_scores),
        mask,
        visible_mask,
    )


def _compute_frame_statistics(
    videos: Tensor,
    video_mask: Tensor,
    sentences: Tensor,
    groups: RowGroups,
    null_sentences: Tensor,
    settings: MatchSettings,
) -> tuple[Tensor, ...]:
    """Compare (V, T, D) `videos` with the (B, D) `sentences` that `groups` assigns to them.

    Returns:
        The (B, T) curve, (B, T + 1) scene change scores, (B, 1) null peak ratio, (B, 1) noise gate
        and (B, T, N) curves of the null sentences.
    """
    is_temporary_copy = videos.dtype != sentences.dtype and not torch.is_grad_enabled()
    videos, visible_mask = videos.to(sentences.dtype), collapse_rows(groups.repeat_rows(video_mask))
    similarity = groups.stack_rows(sentences) @ videos.mT
    curve = standardize_curve(groups.unstack_rows(similarity).double(), visible_mask)
    null_curves = videos @ null_sentences.T
    residuals = compute_residuals(videos, video_mask, in_place=is_temporary_copy)
    # Feedback and the fallback chain scale with the noise. On a clean curve they would rank a long,
    # less similar scene above the peak. Feedback has the same effect in a long video.
    noise_gate = (4 * (estimate_noise_std(curve, visible_mask) - MIN_NOISE_STD)).clamp(max=1)
    if settings.feedback:
        feedback_weight = settings.feedback * noise_gate / compute_length_factor(visible_mask)
        feedback = compute_relevance_feedback(curve, residuals, visible_mask, groups)
        curve = standardize_curve(curve + feedback_weight * feedback, visible_mask)
    change_scores = functional.pad(compute_scene_changes(residuals, video_mask), (1, 1))
    null_peak_ratio = compute_null_peak_ratio(similarity.detach().mT, null_curves, video_mask)
    null_peak_ratio = (
        groups.unstack_rows(null_peak_ratio[..., None]).clamp(max=2) * noise_gate.square()
    )
    change_scores, null_curves = map(groups.repeat_rows, (change_scores, null_curves))
    return curve, change_scores, null_peak_ratio, noise_gate, null_curves


def _is_nonconstant(curve: Tensor) -> Tensor:
    """Return (B, 1) False where a standardized curve is constant, as for an empty sentence."""
    return curve.abs().amax(dim=1, keepdim=True) > 0.5


@functools.cache
def _get_dyadic_spans(device: torch.device) -> Tensor:
    """Return (15, 2) spans of 1, 1/2, 1/4 and 1/8 of the video, to fill the top k after NMS."""
    heap_indices = torch.arange(1, 16, device=device)
    segment_counts = 2 ** (heap_indices + 0.5).log2().floor()
    return torch.stack(
        [heap_indices / segment_counts - 1, (heap_indices + 1) / segment_counts - 1], dim=1
    )
