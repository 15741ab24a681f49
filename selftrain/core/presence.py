"""Presence: whether a sentence matches a video better than unrelated sentences do by chance.

The test statistic is the sentence's peak similarity to the normalized sum of 1, 3 and 9
consecutive frames. Its null distribution is normal, fitted to the peaks of unrelated sentences.
"""

import functools
import math
from typing import Self

import attrs
import torch
from torch import Tensor
from torch.nn import functional

WINDOW_RADIUS = 4  # frames on each side of the widest window
FALSE_ALARM_RATE = 0.1  # of unrelated sentences, at presence 0.5
# n videos count as n**0.9 independent trials, since a sentence's scores on them are correlated.
TRIAL_EXPONENT = 0.9
_MAX_CPU_CHUNK_ELEMENTS, _MIN_CHUNK_LENGTH = 2**16, 128  # frame values, and frames
_HUBNESS_WEIGHT = 0.5
_MAD_TO_STD = 1.4826
_MIN_STD = 1e-3  # of a cosine similarity
_SINGLE_WINDOW_PENALTY = 1.25  # standard deviations


@attrs.frozen(eq=False)
class NullModel:
    """Unrelated sentences, for a backbone whose similarity is `(frame - center) · sentence`.

    Attributes:
        sentence_embeddings: (N, D) embeddings of sentences that a video is unlikely to contain.
        center: (D,) the mean frame, or zeros.
    """

    sentence_embeddings: Tensor
    center: Tensor

    def reduce_hubness(self, sentence_embeddings: Tensor) -> Tensor:
        """Shift (..., D) embeddings, to penalize frames that are similar to every sentence."""
        return sentence_embeddings - _HUBNESS_WEIGHT * self.sentence_embeddings.mean(dim=0)

    def compute_peaks(
        self, frames: Tensor, frame_mask: Tensor, sentence_embeddings: Tensor
    ) -> Tensor:
        """Return the highest similarity to a window of each of the 3 sizes.

        Args:
            frames: (V, T, D) unit-norm frames of V videos, zero at padding.
            frame_mask: (V, T) bool, False at padding.
            sentence_embeddings: (R, D) or (V, R, D) embeddings.

        Returns:
            (V, R, 3) peaks; -inf for a video whose `frame_mask` is all False.
        """
        sentence_embeddings = self.reduce_hubness(sentence_embeddings)
        length = chunk_length = frames.shape[1]
        if frames.is_cpu:  # long videos are several times faster in chunks that fit in the cache
            chunk_length = max(_MAX_CPU_CHUNK_ELEMENTS // frames[:, 0].numel(), _MIN_CHUNK_LENGTH)
        chunk_peaks = []
        for start in range(0, length, chunk_length):
            margin = min(start, WINDOW_RADIUS)
            chunk = frames[:, start - margin : start + chunk_length + WINDOW_RADIUS]
            curves = torch.stack(sum_windows(chunk @ sentence_embeddings.mT), dim=1)
            curves = curves.mul_(compute_inverse_norms(chunk)[..., None])[
                :, :, margin : margin + chunk_length
            ]
            is_padding = ~frame_mask[:, None, start : start + chunk_length, None]
            if not is_padding.is_cpu or is_padding.any():
                curves.masked_fill_(is_padding, -torch.inf)
            chunk_peaks.append(curves.amax(dim=2))
        peaks = functools.reduce(torch.maximum, chunk_peaks)
        return peaks.mT - (sentence_embeddings @ self.center)[..., None]

    def estimate_presence(
        self, frames: Tensor, frame_mask: Tensor, sentence_embeddings: Tensor
    ) -> Tensor:
        """Return the (V, R) presence of each video's sentences. See `compute_peaks`."""
        all_embeddings = torch.cat(
            [self.sentence_embeddings.expand(len(frames), -1, -1), sentence_embeddings], dim=1
        )
        null_peaks, peaks = self.compute_peaks(frames, frame_mask, all_embeddings).tensor_split(
            [len(self.sentence_embeddings)], dim=1
        )
        return compute_presence(NullDistribution.from_peaks(null_peaks).standardize_peaks(peaks))


@attrs.frozen(eq=False)
class NullDistribution:
    """The (..., 1, 3) location and scale of chance peaks, for each window size."""

    median: Tensor
    std: Tensor

    @classmethod
    def from_peaks(cls, peaks: Tensor) -> Self:
        """Fit (..., N, 3) peaks robustly, since some of the null sentences are really present."""
        median = peaks.median(dim=-2, keepdim=True).values
        median_absolute_deviation = (peaks - median).abs().median(dim=-2, keepdim=True).values
        return cls(median, (_MAD_TO_STD * median_absolute_deviation).clamp(min=_MIN_STD))

    def standardize_peaks(self, peaks: Tensor) -> Tensor:
        """Return the (..., R) z-score of (..., R, 3) peaks, or -inf where there is no peak.

        It is the mean over the window sizes, unless one size is much stronger, as for a moment of
        one frame.
        """
        z_scores = (peaks - self.median) / self.std
        z_scores = z_scores.mean(dim=-1).maximum(z_scores.amax(dim=-1) - _SINGLE_WINDOW_PENALTY)
        return z_scores.nan_to_num(-torch.inf, neginf=-torch.inf)


def sum_windows(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the centered sums of 1, 3 and 9 rows of (..., T, C) `values`, in the same shape."""
    padded_values = functional.pad(values, (0, 0, WINDOW_RADIUS, WINDOW_RADIUS))
    sums_of_3 = (padded_values[..., :-2, :] + padded_values[..., 1:-1, :]).add_(
        padded_values[..., 2:, :]
    )
    sums_of_9 = (sums_of_3[..., :-6, :] + sums_of_3[..., 3:-3, :]).add_(sums_of_3[..., 6:, :])
    return values, sums_of_3[..., 3:-3, :], sums_of_9


def compute_inverse_norms(frames: Tensor) -> Tensor:
    """Return the (..., 3, T) factors that scale `sum_windows(frames)` to the norm of one frame."""
    norms = torch.stack([sums.norm(dim=-1) for sums in sum_windows(frames)], dim=-2)
    return norms[..., :1, :] / norms.clamp(min=1e-3)


def compute_presence(z_scores: Tensor, trial_count: int = 1) -> Tensor:
    """Convert z-scores to float64 probabilities, for the best of `trial_count` videos.

    With p = 1 − Φ(z)^n, the probability of such a score in n effective trials (Šidák's
    correction), the odds of presence are (1 − p)/p · α/(1 − α), where α is `FALSE_ALARM_RATE`.
    """
    log_cdf = trial_count**TRIAL_EXPONENT * torch.special.log_ndtr(z_scores.double())
    log_inverse_odds = torch.expm1(-log_cdf).log()
    return (math.log(FALSE_ALARM_RATE / (1 - FALSE_ALARM_RATE)) - log_inverse_odds).sigmoid()
