"""The cross-fitted teacher of `guided`: ridge directions, decoded by Match's decoder."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from selftrain import Batch, TrainingContext
from selftrain_backbones.match.binning import Bins, VideoFrames
from selftrain_backbones.match.decoder import create_contrastive_table, decode_proposals
from selftrain_backbones.match.losses import compute_novelty_weights
from selftrain_backbones.match.ridge import FOLD_COUNT, CrossFittedRidge, create_word_features
from selftrain_backbones.match.sentence_embedding import NULL_SENTENCE_COUNT
from selftrain_backbones.match.similarity_curves import (
    compute_masked_mean,
    smooth_centered_curves,
    standardize_curve,
    subtract_mean,
)
from selftrain_backbones.match.span_posterior import SpanTable
from selftrain_backbones.match.span_prior import (
    NEGATIVE_SENTENCE_COUNT,
    POSTERIOR_ONLY_PARAMETERS,
    fit_prior,
)

if TYPE_CHECKING:
    from selftrain_backbones.match.model import Match

_VIDEO_MEAN_WEIGHT = 0.1  # of a video's mean frame in the regression target
_COVARIANCE_SHRINKAGE = 0.3  # of the covariance, relative to its variance-weighted mean eigenvalue
# The norm of a perfect ridge direction, relative to the unit direction that it is added to.
_DIRECTION_NORM_WITH_ENCODER, _DIRECTION_NORM_WITHOUT_ENCODER = 0.8, 3.0
_MIN_ENCODER_ACCURACY, _SUFFICIENT_ENCODER_ACCURACY = 0.6, 0.8
_MIN_ACCURACY_GAIN = 0.05  # of the words over an encoder
_NEGATIVE_ROW_COUNT = 31
_SPAN_SAMPLE_COUNT = 16  # from each of the decoder's distributions
_COVARIANCE_ROW_COUNT = 512
_PRIOR_ROW_COUNT = 2048
_MAX_SPAN_TABLE_ELEMENTS = 2**23  # of the span tables that are kept to fit the prior


class CrossFittedTeacher:
    """Labels the training rows, each with two models that were not trained on its video.

    A row's direction pair holds the (2, D) directions of those models. Their sum is its direction.

    Attributes:
        uses_encoder: After `label_rows`, whether the directions start from a text encoder.

    Args:
        match: The model whose vocabulary, encodings and decoder are used. Its weights are not.
        context: The context of `compute_targets`.
        name: The name of `match` in `context.models`.
    """

    def __init__(self, match: Match, context: TrainingContext, name: str) -> None:
        self._match, self._context, self._model_name = match, context, name
        shuffled_video_indices = torch.randperm(int(context.video_indices.max()) + 1)[
            context.video_indices
        ]
        _, sentence_indices = self._map_rows(_hash_sentences).unique(dim=0, return_inverse=True)
        self._negative_rows = select_negative_rows(shuffled_video_indices, sentence_indices)
        self._is_same_fold_parity = (shuffled_video_indices[:, None] % 2 == torch.arange(2))[
            ..., None
        ]

        max_words, sentence_embedding = match.inputs().max_words, match.sentences
        word_ids = self._map_rows(
            lambda batch: functional.pad(batch.word_ids, (0, max_words - batch.word_ids.shape[1]))
        ).long()
        self._encodings = self._map_rows(self._get_encodings)
        word_vectors = (
            None if sentence_embedding.vectors is None else sentence_embedding.vectors.cpu()
        )
        word_features = create_word_features(word_ids, match.compute_stem_ids(), word_vectors)
        self._ridge = CrossFittedRidge(
            word_ids, word_features, self._encodings, shuffled_video_indices % FOLD_COUNT
        )

        self._whitening_matrix = context.evaluate_sample(
            name, lambda _, batches: _compute_whitening(batches), _COVARIANCE_ROW_COUNT
        )
        video_means, self._event_directions = self._map_rows(
            _compute_mean_and_event_direction
        ).unbind(dim=1)
        self._mean_frame = video_means.mean(dim=0)
        self._centered_video_means = video_means - self._mean_frame
        self._prior_parameters = POSTERIOR_ONLY_PARAMETERS

    def label_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Alternate between fitting directions to spans and decoding spans from directions.

        Returns:
            The (N, K, 3) start, end and probability of each row's proposals; each row's (N,)
            strictly held-out matching accuracy, or NaN; and its (N,) confidence, in [0, 1].
        """
        direction_pairs, self._accuracies, self.uses_encoder = self._initialize_direction_pairs()
        self._direction_norm = max(2 * _average_accuracies(self._accuracies) - 1, 0)
        self._direction_norm *= (
            _DIRECTION_NORM_WITH_ENCODER if self.uses_encoder else _DIRECTION_NORM_WITHOUT_ENCODER
        )

        targets = self._compute_regression_targets(self._decode_rows(direction_pairs))
        direction_pairs = self._fit_direction_pairs(
            targets * self._accuracies.nan_to_num(1)[:, None]
        )
        if self.uses_encoder:
            direction_pairs = (
                self._encodings[:, None] / 2
                + self._compute_direction_scale(direction_pairs) * direction_pairs
            )
        self._prior_parameters = self._context.evaluate_sample(
            self._model_name,
            lambda _, batches: fit_prior(list(self._iterate_span_tables(batches, direction_pairs))),
            _PRIOR_ROW_COUNT,
        )
        accuracies, agreement = self._evaluate_direction_pairs(direction_pairs)
        # The floor lets the agreement rank the rows whose accuracy is 0.
        confidence = agreement * accuracies.nan_to_num(1).clamp(min=1e-3)
        return self._decode_rows(direction_pairs), self._accuracies, confidence

    def train_student(
        self, proposals: Tensor, weights: Tensor, teacher_weight: float, *, has_failed: bool
    ) -> None:
        """Fit the model's linear directions to pseudo-labels in closed form, and set its prior.

        Args:
            proposals: (N, K, 3) as `label_rows` returns them.
            weights: (N,) of each row in the regression.
            teacher_weight: In [0, 1], the factor of the new directions and of the new prior.
            has_failed: Whether the pairs have no signal, so that the default prior is restored.
        """
        linear_directions, prior = self._match.linear, self._match.prior
        assert linear_directions is not None
        assert prior is not None
        targets = self._compute_regression_targets(proposals) * weights[:, None]
        direction_pairs = self._fit_direction_pairs(targets)
        scale = teacher_weight * self._compute_direction_scale(direction_pairs)
        word_weights, encoding_weights = (
            scale * solution @ self._whitening_matrix
            for solution in self._ridge.fit_all_rows(_center_targets(targets))
        )
        null_sentences = _sample_null_directions(scale * direction_pairs.sum(dim=1))
        linear_directions.set_weights(word_weights, encoding_weights, null_sentences)
        prior.set_teacher_parameters(
            self._prior_parameters * (not has_failed), max(teacher_weight, has_failed)
        )
        is_encoder_informative = _average_accuracies(self._accuracies) > _MIN_ENCODER_ACCURACY
        if self.uses_encoder and (is_encoder_informative or has_failed):
            # Half of the mismatched pairs are below chance. The backbone's loss memorizes them all.
            matched_fraction = (self._accuracies[~self._accuracies.isnan()] - 0.5).sign().mean()
            linear_directions.residual_weight.fill_(matched_fraction.clamp(min=0) ** 4)

    def _initialize_direction_pairs(self) -> tuple[Tensor, Tensor, bool]:
        """Start from the encoder, unless there is none or the words alone match clearly better.

        Returns:
            The (N, 2, D) direction pairs, their (N,) strictly held-out matching accuracies, and
            whether they are the encoder's.
        """
        has_encoder = self._match.sentences.is_in_frame_space
        if has_encoder:
            encoder_direction_pairs = self._encodings[:, None].expand(-1, 2, -1) / 2
            encoder_accuracies, _ = self._evaluate_direction_pairs(encoder_direction_pairs)
            if _average_accuracies(encoder_accuracies) > _SUFFICIENT_ENCODER_ACCURACY:
                return encoder_direction_pairs, encoder_accuracies, True
        # A row's pair affects the labels of other rows, and through them its own direction. Until
        # the evaluation, each half of the folds therefore labels only its own rows.
        direction_pairs = self._fit_direction_pairs(
            self._centered_video_means + self._event_directions
        )
        proposals = self._decode_rows(direction_pairs * self._is_same_fold_parity)
        direction_pairs = self._fit_direction_pairs(self._compute_regression_targets(proposals))
        accuracies, _ = self._evaluate_direction_pairs(direction_pairs * ~self._is_same_fold_parity)
        if has_encoder and not (accuracies - encoder_accuracies).nanmean() > _MIN_ACCURACY_GAIN:
            return encoder_direction_pairs, encoder_accuracies, True
        return direction_pairs, accuracies, False

    def _map_rows(self, function: Callable[[Batch], Tensor]) -> Tensor:
        """Return `function(batch)` for all rows. The first batch determines the shape."""
        context, name = self._context, self._model_name
        shape = context.evaluate_sample(name, lambda _, batches: function(next(batches)).shape, 1)

        def apply_in_float32(_: object, batch: Batch) -> Tensor:
            with torch.autocast(batch.frames.device.type, enabled=False):
                return function(batch)

        return context.map_rows(name, apply_in_float32, shape[1:])

    def _get_encodings(self, batch: Batch) -> Tensor:
        """Return the frozen (B, E) encodings of the sentences, where E is 0 if there are none."""
        encodings = self._match.sentences.get_encodings(batch)
        return batch.frames.new_zeros(len(batch), 0) if encodings is None else encodings

    def _fit_direction_pairs(self, targets: Tensor) -> Tensor:
        """Return the (N, 2, D) whitened held-out predictions of (N, D) `targets`."""
        return self._ridge.predict_held_out(_center_targets(targets)) @ self._whitening_matrix

    def _compute_direction_scale(self, direction_pairs: Tensor) -> float:
        """Return the factor that gives the pairs' sums a mean norm of `_direction_norm`."""
        return self._direction_norm / (float(direction_pairs.sum(dim=1).norm(dim=1).mean()) + 1e-12)

    def _decode_rows(self, direction_pairs: Tensor) -> Tensor:
        """Return (N, K, 3): the start, end and probability of each row's proposals."""
        directions = functional.normalize(direction_pairs.sum(dim=1))
        null_sentences = functional.normalize(_sample_null_directions(directions))

        def decode_batch(batch: Batch) -> Tensor:
            sentences = _select_batch_rows(directions, batch)
            null_directions, prior_parameters = (
                null_sentences.to(sentences),
                self._prior_parameters.to(sentences),
            )
            videos = VideoFrames.from_frames(batch.frames, batch.frame_mask)
            bins = videos.pool_for_sentences(sentences, null_directions)
            proposals = decode_proposals(
                bins,
                sentences,
                null_directions,
                self._match.settings,
                _SPAN_SAMPLE_COUNT,
                prior_parameters,
            )
            return torch.cat([proposals.spans, proposals.compute_probabilities()[..., None]], dim=2)

        return self._map_rows(decode_batch)

    def _compute_regression_targets(self, proposals: Tensor) -> Tensor:
        """Return (N, D): the expected mean frame inside the span, less most of the video's mean."""

        def average_spans(batch: Batch) -> Tensor:
            starts, ends, probabilities = _select_batch_rows(proposals, batch)[..., None].unbind(
                dim=2
            )
            mask = batch.frame_mask
            indices = torch.arange(mask.shape[1], device=mask.device)
            centers = (indices + 0.5) / mask.sum(dim=1)[:, None, None]
            is_inside = (starts < centers) & (centers < ends)
            frame_weights = probabilities / is_inside.sum(dim=2, keepdim=True).clamp(min=1)
            weights = subtract_mean((is_inside * frame_weights).sum(dim=1), mask)
            return (weights[:, None] @ batch.frames)[:, 0]

        return self._map_rows(average_spans) + _VIDEO_MEAN_WEIGHT * self._centered_video_means

    def _evaluate_direction_pairs(self, direction_pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate each row's held-out models without labels.

        Returns:
            (N,) the fraction of its fold's other videos on which a sentence scores lower than on
            its own, or NaN if there are none. Then (N,) the correlation of the two models' curves,
            mapped to [0, 1], or 0 if the row has no direction.
        """
        directions, negative_rows = (
            functional.normalize(direction_pairs.sum(dim=1)),
            self._negative_rows,
        )
        mean_frame_scores = directions @ self._mean_frame

        def score_batch(batch: Batch) -> Tensor:
            bins, rows = _pool_videos(batch), batch.rows.cpu()
            indices = torch.cat([rows[:, None], negative_rows[rows]], dim=1)
            vectors = torch.cat(
                [directions[indices], functional.normalize(direction_pairs[rows], dim=2)], 1
            )
            similarity, curves = (bins.frames @ vectors.to(bins.frames).mT).tensor_split([-2], 2)
            scores = compute_masked_mean(similarity, bins.visible_mask[..., None])[:, 0]
            scores += smooth_centered_curves(similarity, bins.visible_mask).amax(dim=1)
            scores -= mean_frame_scores[indices].to(scores)
            scores -= scores[:, 1:].mean(dim=1, keepdim=True)  # some videos match any sentence
            curve_products = standardize_curve(curves, bins.visible_mask[..., None]).prod(dim=2)
            return torch.cat(
                [compute_masked_mean(curve_products, bins.visible_mask), scores], dim=1
            )

        row_statistics = self._map_rows(score_batch)
        correlations, positive_scores, negative_scores = (
            row_statistics[:, 0],
            row_statistics[:, 1],
            row_statistics[:, 2:],
        )
        sentence_rows = negative_rows[negative_rows >= 0]
        comparison_outcomes = (
            1 + (positive_scores[sentence_rows] - negative_scores[negative_rows >= 0]).sign()
        ) / 2
        correct_counts = torch.zeros(len(row_statistics)).index_add_(
            0, sentence_rows, comparison_outcomes
        )
        accuracies = correct_counts / sentence_rows.bincount(minlength=len(row_statistics))
        return accuracies, (1 + correlations) / 2 * directions.any(dim=1)

    def _iterate_span_tables(
        self, batches: Iterator[Batch], direction_pairs: Tensor
    ) -> Iterator[SpanTable]:
        """Yield the evidence for each row's sentence and for random others, up to a size limit."""
        directions = functional.normalize(direction_pairs.sum(dim=1))
        null_sentences, element_count = functional.normalize(_sample_null_directions(directions)), 0
        for batch in batches:
            negative_rows = torch.randint(len(directions), (len(batch), NEGATIVE_SENTENCE_COUNT))
            indices = torch.cat([batch.rows.cpu()[:, None], negative_rows], dim=1)
            sentences = directions[indices].to(batch.frames)
            span_table = create_contrastive_table(
                _pool_videos(batch), sentences, null_sentences.to(sentences), self._match.settings
            )
            yield span_table
            if (
                element_count := element_count + span_table.evidence.numel()
            ) > _MAX_SPAN_TABLE_ELEMENTS:
                return


def select_negative_rows(video_indices: Tensor, sentence_indices: Tensor) -> Tensor:
    """Return (N, P) rows of each row's fold whose sentence does not describe its video, or -1.

    No model that labels a row was trained on a video of its fold, so the comparison is unbiased.

    Args:
        video_indices: (N,) video indices. A video's fold is its index modulo `FOLD_COUNT`.
        sentence_indices: (N,) indices that are equal for equal sentences.
    """
    negative_rows, folds = (
        torch.full((len(video_indices), _NEGATIVE_ROW_COUNT), -1),
        video_indices % FOLD_COUNT,
    )
    for fold in folds.unique():
        rows = (folds == fold).nonzero()[:, 0]
        rows = rows[video_indices[rows].argsort(stable=True)]
        for index in range(_NEGATIVE_ROW_COUNT):
            shift = (index + 1) * len(rows) // (_NEGATIVE_ROW_COUNT + 1)
            negative_rows[rows, index] = rows.roll(shift)
    pair_id_offsets = video_indices * len(video_indices)
    is_true_pair = torch.isin(
        pair_id_offsets[:, None] + sentence_indices[negative_rows],
        pair_id_offsets + sentence_indices,
    )
    return negative_rows.masked_fill(is_true_pair, -1)


def _hash_sentences(batch: Batch) -> Tensor:
    """Return (B, 8) bytes of a digest of each sentence."""
    digests = [
        hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
        for text in batch.text
    ]
    return torch.tensor(list(map(list, digests)))


def _average_accuracies(accuracies: Tensor) -> float:
    """Return the mean of (N,) accuracies that are not NaN, or else the chance level."""
    return float(accuracies.nanmean().nan_to_num(0.5))


def _center_targets(targets: Tensor) -> Tensor:
    """Subtract the mean target, a component such as speech presence that all moments share."""
    return targets - targets.mean(dim=0)


def _select_batch_rows(row_values: Tensor, batch: Batch) -> Tensor:
    return row_values[batch.rows.cpu()].to(batch.frames)


def _pool_videos(batch: Batch) -> Bins:
    videos = VideoFrames.from_frames(batch.frames, batch.frame_mask)
    return videos.pool_for_any_sentence()


def _compute_mean_and_event_direction(batch: Batch) -> Tensor:
    """Return (B, 2, D): the mean frame, and the direction of a long video's brief events."""
    bins = _pool_videos(batch)
    event_directions = (
        compute_novelty_weights(bins.frames, bins.visible_mask)[:, None] @ bins.frames
    )
    return torch.cat(
        [compute_masked_mean(bins.frames, bins.visible_mask[..., None]), event_directions], dim=1
    )


def _compute_whitening(batches: Iterator[Batch]) -> Tensor:
    """Return the (D, D) inverse of the shrunk covariance of frames within videos, up to scale."""
    residuals = (
        subtract_mean(bins.frames, bins.visible_mask[..., None])[bins.visible_mask]
        for bins in map(_pool_videos, batches)
    )
    covariance = functools.reduce(
        torch.add, (batch_residuals.T @ batch_residuals for batch_residuals in residuals)
    ).cpu()
    covariance = covariance / covariance.trace().clamp(min=1e-12)
    shrinkage = _COVARIANCE_SHRINKAGE * covariance.square().sum() + 1e-6
    whitening: Tensor = torch.linalg.inv(covariance / shrinkage + torch.eye(len(covariance)))
    return whitening


def _sample_null_directions(directions: Tensor) -> Tensor:
    """Return null sentences: Gaussian combinations of (N, D) directions, of the same mean size."""
    coefficients = torch.randn(NULL_SENTENCE_COUNT, len(directions))
    null_directions: Tensor = coefficients @ directions / len(directions) ** 0.5
    return null_directions
