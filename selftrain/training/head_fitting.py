"""The supervised objectives of fine-tuning. `fit` never imports this module."""

from collections import Counter
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from selftrain.core.optimizers import EagerLBFGS
from selftrain.core.span_head import (
    POSITION_FEATURE_NAMES,
    SPAN_FEATURE_NAMES,
    SpanHead,
    convert_ious_to_logits,
)

_TARGET_SHARPNESS = 15.0
_WEIGHT_STD, _WORD_WEIGHT_STD = 0.6, 0.3  # of the normal priors
_MIN_WORD_ROW_COUNT, _MAX_WORD_COUNT = 3, 1000
_MIN_CALIBRATION_SLOPE = 0.05  # positive, so that calibration preserves the order of confidences


@attrs.frozen(eq=False)
class LabeledSpans:
    """C candidate spans for each of N labeled rows.

    Attributes:
        spans: (N, C, 2) video fractions.
        features: (N, C, F) span features.
        ious: (N, C) IoU with the row's best-matching labeled window.
        words: Each row's tokens.
        octave_count, max_frame_count: As in `SpanHead`.
    """

    spans: Tensor
    features: Tensor
    ious: Tensor
    words: Sequence[Sequence[str]]
    octave_count: int
    max_frame_count: int

    def select_rows(self, indices: Tensor) -> LabeledSpans:
        return attrs.evolve(
            self,
            spans=self.spans[indices],
            features=self.features[indices],
            ious=self.ious[indices],
            words=[self.words[index] for index in indices.tolist()],
        )


def fit_span_head(labeled_spans: LabeledSpans) -> SpanHead:
    """Minimize Σ_rows CE(softmax(κ·IoU), softmax(logits)) plus normal priors, which is convex.

    The IoUs and logits are (N, C). κ is `_TARGET_SHARPNESS`.
    """
    word_sets = [set(words) for words in labeled_spans.words]
    word_counts = Counter(word for words in word_sets for word in sorted(words))
    vocabulary = [
        word
        for word, count in word_counts.most_common(_MAX_WORD_COUNT)
        if count >= _MIN_WORD_ROW_COUNT
    ]
    word_indicators = torch.tensor([[word in words for word in vocabulary] for words in word_sets])
    word_frequencies = word_indicators.float().mean(dim=0)
    centered_indicators = word_indicators.float() - word_frequencies
    targets = (_TARGET_SHARPNESS * labeled_spans.ious).softmax(dim=1)
    features = labeled_spans.features.mT.contiguous()
    padding = (0, len(SPAN_FEATURE_NAMES) - len(POSITION_FEATURE_NAMES))

    def compute_loss(weights: Tensor, word_weights: Tensor) -> Tensor:
        word_offsets = functional.pad(centered_indicators @ word_weights, padding)
        row_weights = _WEIGHT_STD * weights + _WORD_WEIGHT_STD * word_offsets
        logits = (row_weights[:, None] @ features)[:, 0]
        penalty = (weights.square().sum() + word_weights.square().sum()) / 2
        return functional.cross_entropy(logits, targets) + penalty / len(targets)

    weights, word_weights = _minimize_loss(
        compute_loss,
        torch.zeros(len(SPAN_FEATURE_NAMES)),
        torch.zeros(len(vocabulary), len(POSITION_FEATURE_NAMES)),
    )
    word_weights = _WORD_WEIGHT_STD * word_weights
    weights = _WEIGHT_STD * weights - functional.pad(word_frequencies @ word_weights, padding)
    return SpanHead(
        labeled_spans.octave_count,
        dict(zip(SPAN_FEATURE_NAMES, weights.tolist(), strict=True)),
        dict(zip(vocabulary, word_weights.tolist(), strict=True)),
        labeled_spans.max_frame_count,
    )


def fit_calibration(expected_ious: Tensor, ious: Tensor) -> tuple[float, float]:
    """Return the slope a and intercept b that minimize Σ BCE(σ(a·logit(expected) + b), IoU).

    Both tensors are (N,). A prior pulls a to 1, and a far weaker one keeps b finite, so the mean
    confidence is close to the mean IoU.
    """
    logits, targets = convert_ious_to_logits(expected_ious.double()), ious.double()

    def compute_loss(slope: Tensor, intercept: Tensor) -> Tensor:
        loss = functional.binary_cross_entropy_with_logits(
            slope.clamp(min=_MIN_CALIBRATION_SLOPE) * logits + intercept, targets, reduction="sum"
        )
        return loss + (slope - 1).square() / 2 + intercept.square() / 20

    slope, intercept = _minimize_loss(compute_loss, logits.new_ones(()), logits.new_zeros(()))
    return max(float(slope), _MIN_CALIBRATION_SLOPE), float(intercept)


def _minimize_loss(compute_loss: Callable[..., Tensor], *initial_values: Tensor) -> list[Tensor]:
    parameters = [value.requires_grad_() for value in initial_values]
    optimizer = EagerLBFGS(
        parameters, max_iter=60, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def compute_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss(*parameters)
        loss.backward()
        return loss.detach()

    optimizer.step(compute_gradients)  # type: ignore[no-untyped-call]
    return [parameter.detach() for parameter in parameters]
