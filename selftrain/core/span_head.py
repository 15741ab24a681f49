"""A log-linear distribution over spans, computed from any backbone's proposals."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from selftrain.core.backbone import Proposals
from selftrain.core.batch import Batch, is_expanded
from selftrain.core.spans import (
    DEFAULT_NMS,
    gather_spans,
    sample_quantile_indices,
    span_iou,
    span_widths,
)

# The features that depend on the span alone. A word adds its own weight to each of them.
POSITION_FEATURE_NAMES = ("log_width", "center", "center_squared", "at_start", "at_end")
SPAN_FEATURE_NAMES = (
    *POSITION_FEATURE_NAMES,
    "log_width_squared",
    "width_ratio_squared",
    "is_proposal",
    "log_iou",
    "log_sharp_iou",
    "coverage",
    "coverage_before",
    "coverage_after",
    "motion",
    "lagged_motion",
    "distance_from_mean",
)
MAX_OCTAVE_COUNT = 6

_SAMPLE_COUNT = 64  # of the proposals; they precede the grid among the candidates
_WIDTHS_PER_OCTAVE, _STARTS_PER_WIDTH = 3, 5
_COVERAGE_STEP_COUNT = 256
_MOTION_LAGS = {"motion": 1, "lagged_motion": 3}  # frames
_MIN_WIDTH = 1e-4
_MAX_LENGTH_RATIO = 4  # of a video's frame count to that of the longest labeled video


@attrs.frozen
class SpanHead:
    """p(span) ∝ exp(weights · features(span)), over a grid and samples of the proposals.

    Attributes:
        octave_count: The grid's widths range from 1 to 2^-octave_count, as video fractions.
        weights: A weight for each name in `SPAN_FEATURE_NAMES`.
        word_weights: By word, offsets to the weights of `POSITION_FEATURE_NAMES`.
        max_frame_count: The frame count of the longest labeled video.
    """

    octave_count: int = attrs.field(validator=attrs.validators.in_(range(MAX_OCTAVE_COUNT + 1)))
    weights: Mapping[str, float]
    word_weights: Mapping[str, Sequence[float]] = attrs.field(repr=False)
    max_frame_count: int

    def refine_proposals(self, batch: Batch, proposals: Proposals) -> Proposals:
        """Replace the backbone's `proposals` with the head's, on the same device."""
        spans, features = compute_span_features(batch, proposals, self.octave_count)
        logits = self.compute_logits(features, batch.words)
        # Widths and positions that were learned as fractions do not apply to a far longer video.
        is_too_long = batch.frame_mask.sum(dim=1) > _MAX_LENGTH_RATIO * self.max_frame_count
        proposal_logits = features[..., SPAN_FEATURE_NAMES.index("is_proposal")].log()
        logits = proposal_logits.where(is_too_long.to(logits.device)[:, None], logits)
        refined_proposals = decode_logits(spans, logits, self.octave_count, proposals.nms)
        return attrs.evolve(refined_proposals, presence=proposals.presence)

    def compute_logits(self, features: Tensor, words: Sequence[Sequence[str]]) -> Tensor:
        """Return the (B, C) logits of (B, C, F) `features`, for each row's `words`."""
        weights = torch.tensor([self.weights[name] for name in SPAN_FEATURE_NAMES]).repeat(
            len(words), 1
        )
        for row_weights, row_words in zip(weights, words, strict=True):
            for word in sorted(self.word_weights.keys() & set(row_words)):
                row_weights[: len(POSITION_FEATURE_NAMES)] += torch.tensor(self.word_weights[word])
        return (features * weights.to(features)[:, None]).sum(dim=2)


def decode_logits(
    spans: Tensor, logits: Tensor, octave_count: int, nms: float | None = None
) -> Proposals:
    """Score (B, C, 2) candidates by their expected IoU under the softmax of the (B, C) `logits`."""
    probabilities = logits.softmax(dim=1)
    sample_ious = span_iou(spans[:, :_SAMPLE_COUNT, None], spans[:, None])
    sample_weights, grid_weights = probabilities[:, None].tensor_split([_SAMPLE_COUNT], dim=2)
    grid_scores = (sample_weights @ sample_ious[..., _SAMPLE_COUNT:])[:, 0]
    grid_scores += grid_weights[:, 0] @ _compute_grid_ious(octave_count, spans.device)
    sample_scores = (sample_ious * probabilities[:, None]).sum(dim=2)
    scores = torch.cat([sample_scores, grid_scores], dim=1).clamp(max=1)
    return Proposals(spans, scores, probabilities, scores, DEFAULT_NMS if nms is None else nms)


def compute_span_features(
    batch: Batch, proposals: Proposals, octave_count: int
) -> tuple[Tensor, Tensor]:
    """Return each row's (B, C, 2) candidates, and (B, C, F) values of `SPAN_FEATURE_NAMES`."""
    samples = _sample_spans(
        proposals.spans.float(), proposals.compute_probabilities(), _SAMPLE_COUNT
    )
    grid = _create_span_grid(octave_count).to(samples.device)
    spans = torch.cat([samples, grid.expand(len(samples), -1, -1)], dim=1)
    starts, ends = spans.unbind(dim=2)
    widths, centers = span_widths(spans).clamp(min=_MIN_WIDTH), starts + ends - 1
    sample_width = span_widths(samples).mean(dim=1, keepdim=True).clamp(min=_MIN_WIDTH)
    log_widths = widths.log() + octave_count * math.log(2) / 2  # 0 at the grid's median width
    ious = span_iou(spans[:, :, None], samples[:, None])

    times = (torch.arange(_COVERAGE_STEP_COUNT, device=spans.device) + 0.5) / _COVERAGE_STEP_COUNT
    coverage = ((times >= samples[..., :1]) & (times < samples[..., 1:])).float().mean(dim=1)
    log_coverage = (coverage + 0.03).log()
    log_coverage = log_coverage - log_coverage.mean(dim=1, keepdim=True)
    step_counts = torch.full_like(sample_width, _COVERAGE_STEP_COUNT)
    features = {
        "log_width": log_widths,
        "center": centers,
        "center_squared": centers.square(),
        "at_start": starts < _MIN_WIDTH,
        "at_end": ends > 1 - _MIN_WIDTH,
        "log_width_squared": log_widths.square(),
        "width_ratio_squared": (widths / sample_width).log().square(),
        "is_proposal": torch.arange(spans.shape[1]).to(spans).expand_as(widths) < samples.shape[1],
        "log_iou": _compute_log_ratio_to_max(ious.mean(dim=2), 0.05),
        "log_sharp_iou": _compute_log_ratio_to_max(ious.square().square().mean(dim=2), 0.02),
        "coverage": _average_curve_over_spans(log_coverage, step_counts, starts, widths),
        "coverage_before": _average_curve_over_spans(
            log_coverage, step_counts, starts - widths / 2, widths / 2
        ),
        "coverage_after": _average_curve_over_spans(log_coverage, step_counts, ends, widths / 2),
    }
    for name, (curve, lengths) in _compute_frame_curves(batch).items():
        features[name] = _average_curve_over_spans(
            curve.to(spans), lengths.to(spans), starts, widths
        )
    return spans, torch.stack([features[name].float() for name in SPAN_FEATURE_NAMES], dim=2)


@functools.cache
def _create_span_grid(octave_count: int) -> Tensor:
    """Return (G, 2) spans with log-spaced widths, and a stride proportional to the width."""
    levels = []
    for level in range(octave_count * _WIDTHS_PER_OCTAVE + 1):
        width = 2 ** (-level / _WIDTHS_PER_OCTAVE)
        starts = torch.linspace(0, 1 - width, math.ceil((1 / width - 1) * _STARTS_PER_WIDTH) + 1)
        levels.append(torch.stack([starts, starts + width], dim=1))
    return torch.cat(levels).clamp(max=1)


def _sample_spans(spans: Tensor, probabilities: Tensor, sample_count: int) -> Tensor:
    """Return the (B, sample_count, 2) spans at evenly spaced quantiles of `probabilities`."""
    order = spans.sum(dim=2).argsort(dim=1, stable=True)  # stratifies the samples by center
    indices = sample_quantile_indices(probabilities.gather(1, order), sample_count)
    return gather_spans(spans, order.gather(1, indices))


@functools.lru_cache(maxsize=4)
def _compute_grid_ious(octave_count: int, device: torch.device) -> Tensor:
    grid = _create_span_grid(octave_count).to(device)
    return span_iou(grid[:, None], grid)


def _compute_log_ratio_to_max(values: Tensor, floor: float) -> Tensor:
    return (values / values.amax(dim=1, keepdim=True).clamp(min=1e-12) + floor).log()


def _compute_frame_curves(batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
    """Return standardized (B, T') curves of frame distances, and their (B, 1) lengths, by name."""
    frames, mask = batch.frames, batch.frame_mask
    if is_expanded(frames):
        frames = frames[:1]
    mean_frame = frames.sum(dim=1, keepdim=True) / mask[: len(frames)].sum(dim=1)[:, None, None]
    distances = {"distance_from_mean": ((frames - mean_frame).norm(dim=2), mask)}
    for name, lag in _MOTION_LAGS.items():
        distances[name] = (frames[:, lag:] - frames[:, :-lag]).norm(dim=2), mask[:, lag:]
    return {
        name: _standardize_curve(*distances_and_mask)
        for name, distances_and_mask in distances.items()
    }


def _standardize_curve(distances: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    lengths = mask.sum(dim=1, keepdim=True).clamp(min=1)
    distances = distances.nan_to_num(0, 0).double() * mask
    mean = distances.sum(dim=1, keepdim=True) / lengths
    centered_distances = (distances - mean) * mask
    std = (centered_distances.square().sum(dim=1, keepdim=True) / lengths).sqrt()
    return (centered_distances / (std + 1e-3 * mean + 1e-12)).float(), lengths


def _average_curve_over_spans(
    curve: Tensor, lengths: Tensor, starts: Tensor, widths: Tensor
) -> Tensor:
    """Return the (B, C) means of a (B, T) step function that is 0 outside its (B, 1) `lengths`."""
    padded_curve = functional.pad(curve, (0, 2))
    integrals = padded_curve.cumsum(dim=1) - padded_curve

    def integrate_curve(times: Tensor) -> Tensor:
        positions = times.clamp(0, 1) * lengths
        indices = positions.long()
        return integrals.gather(1, indices) + positions.frac() * padded_curve.gather(1, indices)

    return (integrate_curve(starts + widths) - integrate_curve(starts)) / (widths * lengths)


@attrs.frozen
class FinetuningState:
    """The parameters fitted to timestamp labels, excluding the backbone's weights.

    Attributes:
        head: The head, or None if the backbone's own proposals scored higher.
        calibration: (slope, intercept) from the logit of a span's expected IoU under the model's
            distribution to the logit of its confidence.
    """

    head: SpanHead | None
    calibration: tuple[float, float]

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> FinetuningState:
        """Invert `attrs.asdict`."""
        slope, intercept = map(float, values["calibration"])
        return cls(values["head"] and SpanHead(**values["head"]), (slope, intercept))

    def refine_proposals(self, batch: Batch, proposals: Proposals) -> Proposals:
        """Apply the head, if any. The result's confidences are uncalibrated expected IoUs."""
        if self.head is None:
            return attrs.evolve(proposals, confidence=None)
        return self.head.refine_proposals(batch, proposals)

    def calibrate_confidence(self, expected_ious: Tensor) -> Tensor:
        """Map uncalibrated `expected_ious` of any shape to confidences in [0, 1]."""
        slope, intercept = self.calibration
        return (slope * convert_ious_to_logits(expected_ious) + intercept).sigmoid()


def convert_ious_to_logits(expected_ious: Tensor) -> Tensor:
    """Return the logits of `expected_ious`, bounded so that 0 and 1 stay finite."""
    return expected_ious.logit(eps=0.01)
