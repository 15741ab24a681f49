"""The Match backbone, which embeds a sentence in the feature space of the frames."""

from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from selftrain import (
    Batch,
    DataSpec,
    EagerAdam,
    Inputs,
    NullModel,
    Phase,
    PresetBackbone,
    PretrainedModel,
    Progress,
    Proposals,
    TrainingContext,
    Update,
)
from selftrain_backbones.contrastive import compute_contrastive_loss
from selftrain_backbones.match.binning import Bins, VideoFrames
from selftrain_backbones.match.decoder import create_contrastive_table, decode_proposals
from selftrain_backbones.match.lazy_proposals import LazyProposals, get_fields_except
from selftrain_backbones.match.losses import (
    compute_novelty_weights,
    pool_window_scores,
)
from selftrain_backbones.match.null_sentences import NullSentences, estimate_presence
from selftrain_backbones.match.ridge import LinearDirections
from selftrain_backbones.match.row_groups import collapse_rows
from selftrain_backbones.match.sentence_embedding import SentenceEmbedding
from selftrain_backbones.match.settings import PRESETS, SCHEDULE, MatchSettings
from selftrain_backbones.match.short_moments import add_short_moments
from selftrain_backbones.match.similarity_curves import (
    REFERENCE_FRAME_COUNT,
    compute_length_factor,
    compute_masked_mean,
)
from selftrain_backbones.match.span_prior import NEGATIVE_SENTENCE_COUNT, SpanPrior
from selftrain_backbones.match.state_cache import StateCache
from selftrain_backbones.match.teacher import CrossFittedTeacher
from selftrain_backbones.match.text_encoder import TextEncoder
from selftrain_backbones.stems import compute_stem_ids

_MIN_DECAY_STEPS = 300
_RESIDUAL_LEARNING_RATE_FACTOR = 0.1  # with a text encoder, word embeddings learn a residual
_PRIOR_LEARNING_RATE_FACTOR = 20.0
_PRIOR_LOSS_ROW_COUNT = 8  # of each batch
_TRAINING_SAMPLE_COUNT = 12  # spans per chain; sufficient for a gradient


class Match(PresetBackbone[MatchSettings]):
    """A contrastive backbone that predicts the span whose frames are most similar to the sentence.

    Keyword arguments override the fields of `MatchSettings`.

    Attributes:
        accepts_expanded_frames: In prediction, the rows of a long video may be views of one array.
        sentences: The sentence embedding module.
        centre: (D,) mean of the training bins.
        spread: Scalar RMS distance of the training bins from `centre`.
        prior: The prior of the span posterior. None unless `span_posterior` is set.
        linear: The part of a sentence's direction that `guided` fits. None if `prior` is.
    """

    presets = PRESETS
    accepts_expanded_frames = True
    centre: Tensor
    spread: Tensor

    @staticmethod
    def create_text_encoder(source: PretrainedModel) -> TextEncoder:
        """Return an uncached encoder, with which `extract` embeds subtitles as queries are."""
        return TextEncoder(source, feature_dim=None, use_cache=False)

    def inputs(self) -> Inputs:
        """Request L2-normalized frames at their original rate, and in-vocabulary words only."""
        return Inputs(
            frames=None,
            max_frames=self.settings.max_frames,
            normalise="l2",
            max_words=64,
            punctuation=False,
            unknown_words="drop",
            vocabulary=self.settings.vocabulary,
            min_word_count=self.settings.min_word_count,
            require_word_vectors=False,
        )

    def build(self, spec: DataSpec) -> None:
        """Create the parameters for the feature dimension and vocabulary of `spec`."""
        encoder_name = self.settings.text_encoder or spec.text_encoder
        self.settings = attrs.evolve(self.settings, text_encoder=encoder_name)
        self.sentences = SentenceEmbedding(spec, self.settings)
        planned_steps = SCHEDULE.epochs * len(spec.sentences) / SCHEDULE.batch_size
        self._decay_steps = max(planned_steps, _MIN_DECAY_STEPS)
        self.null_sentences = NullSentences(spec, self.sentences.blended_encodings.shape[1])
        self._null_model_cache: StateCache[tuple[Tensor, NullModel | None]] = StateCache()
        self._predicts_short_moments = spec.preprocessing_version > 1  # False for a 0.1.0 model
        self.register_buffer("centre", torch.zeros(spec.feature_width))
        self.register_buffer("spread", torch.ones(()))
        self._words = spec.words
        self._learning_rate_factor = (
            _RESIDUAL_LEARNING_RATE_FACTOR if self.sentences.is_in_frame_space else 1.0
        )
        self.prior: SpanPrior | None = None
        self.linear: LinearDirections | None = None
        if self.settings.span_posterior:
            null_count, encoding_dim = self.sentences.blended_encodings.shape
            encoding_dim *= bool(encoder_name or spec.text_feature_dim)
            self.prior = SpanPrior(_PRIOR_LEARNING_RATE_FACTOR / self._learning_rate_factor)
            self.linear = LinearDirections(
                spec.vocabulary_size, encoding_dim, null_count, spec.feature_width
            )

    def phases(self) -> list[Phase]:
        """Return one Adam phase whose learning rate decays linearly to a tenth of its peak."""
        peak_learning_rate = self.settings.learning_rate * self._learning_rate_factor
        update = Update(
            list(self.parameters()),
            learning_rate=peak_learning_rate,
            schedule=lambda step: peak_learning_rate * max(0.1, 1 - step / self._decay_steps),
            clip=None,
            optimiser=lambda parameters, rate: EagerAdam(
                parameters, rate, eps=self.settings.epsilon, fused=True
            ),
        )
        return [Phase([update])]

    def begin_phase(self, batches: Iterable[Batch]) -> None:
        """Compute the word statistics, `centre` and `spread` from the training `batches`.

        Weights that a teacher fitted to earlier data are reset, since the loss cannot correct them.
        """
        if self.linear is not None and self.prior is not None:
            self.linear.reset_weights()
            self.prior.set_teacher_parameters(self.prior.fitted, 0)
        frame_sum = torch.zeros_like(self.centre)
        square_sum = torch.zeros_like(self.spread)
        bin_count = 0
        stem_ids: dict[str, int] = {}
        for batch in batches:
            self.sentences.update_statistics(batch, stem_ids)
            self.null_sentences.add_batch(batch, self.sentences.get_encodings(batch))
            videos = VideoFrames.from_frames(batch.frames, batch.frame_mask)
            bins = self._pool_for_loss(videos)
            frames = bins.frames * bins.mask[..., None]
            frame_sum += frames.sum(dim=(0, 1))
            square_sum += frames.square().sum()
            bin_count += int(bins.mask.sum())
        self.centre.copy_(frame_sum / bin_count)
        self.spread.copy_(
            (square_sum / bin_count - self.centre.square().sum()).clamp(min=1e-4).sqrt()
        )

    def similarity(self, batch: Batch) -> Tensor:
        """Return the (B, T) cosine similarity of frames to their row's sentence; 0 at padding."""
        encodings = self.sentences.get_encodings(batch)
        directions = self._add_linear_directions(
            self.embed_sentences(batch), batch.word_ids, encodings
        )
        return (directions.to(batch.frames.dtype)[:, None] @ batch.frames.mT)[:, 0]

    def create_teacher(self, context: TrainingContext, name: str) -> CrossFittedTeacher | None:
        """Return the teacher of `guided`, or None without `span_posterior`.

        Args:
            context: The context of `compute_targets`.
            name: This model's name in `context.models`.
        """
        return None if self.prior is None else CrossFittedTeacher(self, context, name)

    def compute_stem_ids(self) -> Tensor:
        """Return (V,) the id of the first word with each word's stem."""
        return compute_stem_ids(self._words, len(self.sentences.stems), self.settings.stem)

    def embed_sentences(self, batch: Batch) -> Tensor:
        """Return the (B, D) unit vectors that search and presence compare with the frames.

        They omit the linear directions, which contrast frames within a video and rank videos worse.
        """
        sentences: Tensor = self.sentences(batch, torch.float32)
        return sentences

    @torch.no_grad()
    def create_null_model(self) -> NullModel | None:
        """Return the unrelated sentences that calibrate presence, or None if there are none."""
        if (inputs := self.null_sentences.get_inputs(self.sentences)) is None:
            return None
        return NullModel(self.sentences.embed_inputs(*inputs, torch.float32), self.centre)

    def proposals(self, batch: Batch) -> Proposals:
        """Return (B, K) proposals scored by expected IoU. In training they are decoded lazily."""
        # Sampling amplifies rounding errors, so inference uses float64 for batch independence.
        dtype = torch.float32 if self.training else torch.float64
        sample_count = _TRAINING_SAMPLE_COUNT if self.training else self.settings.draws
        device_type = batch.frames.device.type
        with torch.autocast(device_type, enabled=False):
            sentences = self.sentences(batch, dtype)
            if self.training:
                null_sentences, null_model = self.sentences.compute_null_sentences(dtype), None
            else:
                null_sentences, null_model = self._null_model_cache.get_value(
                    lambda: (
                        self.sentences.compute_null_sentences(dtype),
                        self.create_null_model(),
                    ),
                    self.sentences,
                    self.null_sentences,
                )
            videos = VideoFrames.from_frames(batch.frames, batch.frame_mask)

        cache = (sentences, null_sentences, videos)

        def decode_videos() -> tuple[Proposals, Tensor]:
            with torch.autocast(device_type, enabled=False):
                encodings, null_directions = self.sentences.get_encodings(batch), null_sentences
                directions = self._add_linear_directions(sentences, batch.word_ids, encodings)
                if self.linear is not None:
                    blended_encodings = self.sentences.blended_encodings
                    null_directions = self.linear.adjust_null_sentences(
                        null_directions, blended_encodings
                    )
                bins = videos.pool_for_sentences(directions, null_directions)
                prior_parameters = None if self.prior is None else self.prior()
                proposals = decode_proposals(
                    bins, directions, null_directions, self.settings, sample_count, prior_parameters
                )
                return proposals, directions

        def compute_presence() -> dict[str, Tensor | None]:
            with torch.autocast(device_type, enabled=False):
                return {"presence": estimate_presence(null_model, videos, sentences)}

        if self.training:
            return LazyProposals.from_factory(
                lambda: get_fields_except(decode_videos()[0], "cache"), cache=cache
            )
        proposals, directions = decode_videos()
        if self._predicts_short_moments:
            video_count = len(collapse_rows(videos.visible_mask))
            frames, visible_mask, mask = (
                rows[:video_count] for rows in (batch.frames, videos.visible_mask, batch.frame_mask)
            )
            with torch.autocast(device_type, enabled=False):
                proposals = add_short_moments(proposals, frames, visible_mask, mask, directions)
        fields = get_fields_except(proposals, "presence") | {"cache": cache}
        return LazyProposals.from_factory(compute_presence, **fields)

    def loss(self, batch: Batch, proposals: Proposals, progress: Progress) -> dict[str, Tensor]:
        """Return the scalars `contrastive` and `prior`.

        `contrastive` is the symmetric InfoNCE of (B, B) video-sentence scores. `prior` is the
        InfoNCE of a few rows' sentences against others on the same video, and trains only `prior`.
        """
        directions, null_sentences, videos = proposals.cache
        bins, sentences = self._pool_for_loss(videos), directions.float() / self.spread
        with torch.autocast(sentences.device.type, enabled=False):
            (pair_scores,) = bins.map_by_length(
                lambda subset, _: [self._score_pairs(subset, sentences, progress)]
            )
        # The maximum over more windows is noisier, so long videos get a higher temperature.
        temperature_scale = compute_length_factor(bins.visible_mask).mean().float().clamp(max=3)
        logits = pair_scores / (self.settings.temperature * temperature_scale)
        terms = {"contrastive": compute_contrastive_loss(logits, batch.videos)}
        if self.prior and len(batch) > NEGATIVE_SENTENCE_COUNT and progress.epoch > 1:
            rows = torch.arange(_PRIOR_LOSS_ROW_COUNT, device=logits.device)
            indices = (rows[:, None] + rows[: 1 + NEGATIVE_SENTENCE_COUNT]) % len(batch)
            with torch.autocast(logits.device.type, enabled=False):
                span_table = create_contrastive_table(
                    bins, directions[indices].float(), null_sentences.float(), self.settings
                )
                prior_loss = self.prior.compute_loss(span_table, self.sentences.counts[0] + 1)
            # On a single video the directions stay random, and every term must report 0.
            terms["prior"] = prior_loss * (terms["contrastive"].detach() > 0)
        return terms

    def _add_linear_directions(
        self, sentences: Tensor, word_ids: Tensor, encodings: Tensor | None
    ) -> Tensor:
        """Return the (B, D) unit directions for decoding. The loss uses `sentences` alone."""
        return sentences if self.linear is None else self.linear(sentences, word_ids, encodings)

    def _pool_for_loss(self, videos: VideoFrames) -> Bins:
        """Use the widest bins without a text encoder, when similarities start as noise."""
        return videos.pool_for_any_sentence(use_max_width=not self.sentences.is_in_frame_space)

    def _score_pairs(self, bins: Bins, sentences: Tensor, progress: Progress) -> Tensor:
        """Return the (B, N) score of each video for each of (N, D) sentences."""
        similarity, visible_mask = (
            bins.frames @ sentences.T - sentences @ self.centre,
            bins.visible_mask,
        )
        # From random weights, window pooling can converge to the complement of a word's frames.
        # A mean-pooling warmup prevents that. The last epoch always uses window pooling.
        if progress.epoch <= self.settings.whole_video_epochs and progress.fraction < 1:
            pair_scores = compute_masked_mean(similarity, visible_mask[..., None])[:, 0]
        else:
            pair_scores = pool_window_scores(
                similarity, visible_mask, background_weight=self.settings.scenery
            )
        if self.settings.novelty and visible_mask.shape[1] > REFERENCE_FRAME_COUNT:
            novelty_scores = (
                compute_novelty_weights(bins.frames, visible_mask)[:, None] @ similarity
            )
            pair_scores = pair_scores + self.settings.novelty * novelty_scores[:, 0]
        return pair_scores
