"""The WSTAN backbone: a 2D candidate map trained by video-paragraph matching."""

from collections.abc import Sequence

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftrain import (
    Batch,
    DataSpec,
    Inputs,
    Phase,
    PresetBackbone,
    Progress,
    Proposals,
    Update,
    Warp,
)
from selftrain_backbones.layers import Dropout, Linear, SimilarityRefiner, WordEmbedding
from selftrain_backbones.wstan.candidates import CandidateMap
from selftrain_backbones.wstan.convolutions import ConvolutionStack
from selftrain_backbones.wstan.losses import compute_match_logits, compute_refinement_loss
from selftrain_backbones.wstan.paragraphs import ParagraphIndex
from selftrain_backbones.wstan.settings import PRESETS, WSTANSettings


@attrs.frozen(eq=False)
class WSTANCache:
    """Activations of the positive pairs, which `WSTAN.proposals` passes to `WSTAN.loss`."""

    moments: Tensor  # (K, B, C) Wf + b
    sentences: Tensor  # (B, C) q
    alignment_logits: Tensor  # (B, K) a
    ranking_logits: Tensor  # (B, K) z, or a without that head


class WSTAN(PresetBackbone[WSTANSettings]):
    """Weakly Supervised Temporal Adjacent Network: scores a fixed map of candidate spans.

    Args:
        preset: "charades", "activitynet", "small", or None to let the trainer select one.
        **settings: Overrides of `WSTANSettings`.

    Raises:
        InputError: If the preset or a setting is unknown or invalid.
    """

    presets = PRESETS
    refiner: SimilarityRefiner | None

    def inputs(self) -> Inputs:
        """Request `clips * frames_per_clip` frames, no punctuation, and per-video batches."""
        return Inputs(
            frames=self.settings.clips * self.settings.frames_per_clip,
            normalise=self.settings.normalise,
            max_words=self.settings.max_words,
            vocabulary=self.settings.vocabulary,
            min_word_count=self.settings.min_word_count,
            punctuation=False,
            group_by_video=True,
        )

    def build(self, spec: DataSpec) -> None:
        """Create and initialize the layers for the dimensions in `spec`."""
        settings, width = self.settings, self.settings.width
        self.dropout = Dropout(settings.dropout)
        self.frame_layer = Linear(spec.feature_width, width)
        self.candidates = CandidateMap(settings.clips, width)
        self.moment_layer = Linear(width, width)
        self.words = WordEmbedding(spec, settings.word_width)
        self.lstm = (
            nn.LSTM(self.words.embedding_dim, width, settings.text_layers, batch_first=True)
            if settings.text_layers
            else None
        )
        self.sentence_layer = nn.Linear(
            self.words.embedding_dim if self.lstm is None else width, width
        )
        self.stack = ConvolutionStack(
            self.candidates.cells, width, settings.layers, settings.kernel
        )
        self.alignment_head = nn.Linear(width, 1)
        # The complementary head is parameterized as a zero-initialized offset from the alignment
        # head, so both rank identically until it is trained.
        self.head_difference = (
            nn.Parameter(torch.zeros(width + 1)) if settings.complementary else None
        )
        # Default-initialized biases would dominate the small video and LSTM activations.
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                if "bias" in name:
                    parameter.mul_(0.01)
            # Rare words keep their initial embeddings, so their norm must be small.
            for vectors in self.words.parameters():
                vectors.mul_(0.1)
        bin_count = settings.similarity_bins
        self.refiner = SimilarityRefiner(spec, bin_count) if bin_count else None

    def phases(self) -> Sequence[Phase]:
        """Return one phase whose single update trains every trainable parameter."""
        trainable_parameters = [
            parameter for parameter in self.parameters() if parameter.requires_grad
        ]
        learning_rate, clip = self.settings.learning_rate, self.settings.clip
        return [Phase([Update(trainable_parameters, learning_rate=learning_rate, clip=clip)])]

    def proposals(self, batch: Batch) -> Proposals:
        """Return the (B, K, 2) fixed spans, with (B, K) sigmoid scores and softmax weights.

        With a refiner, return its result for these spans and their logits.
        """
        moments, sentences = self._encode_moments(batch), self._encode_sentences(batch)
        alignment_logits, ranking_logits = self._compute_logits(moments, sentences)
        proposals = Proposals(
            spans=self.candidates.spans.expand(len(batch), -1, -1),
            scores=ranking_logits.sigmoid(),
            weights=ranking_logits.softmax(dim=1),
            nms=self.settings.nms,
            cache=WSTANCache(moments, sentences, alignment_logits, ranking_logits),
        )
        if self.refiner is None:
            return proposals
        refined_proposals: Proposals = self.refiner(
            batch, attrs.evolve(proposals, scores=ranking_logits)
        )
        return refined_proposals

    def loss(self, batch: Batch, proposals: Proposals, progress: Progress) -> dict[str, Tensor]:
        """Return the scalar loss terms, each averaged over the batch's videos.

        "mil" is L_MIL, "complementary" is L_CB, and "self_discriminating" is λ·L_SD.
        "similarity" is the refiner's loss, averaged over the rows.
        """
        settings, cache = self.settings, proposals.cache
        paragraphs = ParagraphIndex(batch.videos)
        sentence_mask = paragraphs.sample_sentence_mask(drop_one=settings.drop_sentence)

        spans = self.candidates.spans.expand(len(batch), -1, -1)

        def compute_mean_refinement_loss(logits: Tensor, source_logits: Tensor) -> Tensor:
            row_losses = compute_refinement_loss(
                logits, source_logits, spans, one_hot=settings.one_hot_labels
            )
            return (row_losses * sentence_mask).sum() / paragraphs.video_count

        terms = {"mil": self._compute_mil_loss(batch, cache, paragraphs, sentence_mask)}
        if self.refiner is not None:
            terms["similarity"] = self.refiner.compute_loss(batch)
        discrimination_loss = compute_mean_refinement_loss(
            cache.alignment_logits, cache.alignment_logits
        )
        if settings.complementary and progress.epoch > settings.complementary_after:
            terms["complementary"] = compute_mean_refinement_loss(
                cache.ranking_logits, cache.alignment_logits
            )
            discrimination_loss = discrimination_loss + compute_mean_refinement_loss(
                cache.ranking_logits, cache.ranking_logits
            )
        return terms | {"self_discriminating": settings.self_discriminating * discrimination_loss}

    def _compute_mil_loss(
        self, batch: Batch, cache: WSTANCache, paragraphs: ParagraphIndex, sentence_mask: Tensor
    ) -> Tensor:
        """Return the scalar L_MIL = -log m(V, P) - log(1 - m(V⁻, P)) - log(1 - m(V, P⁻))."""

        def compute_paragraph_logits(logits: Tensor, keep_mask: Tensor) -> Tensor:
            paragraph_mask = paragraphs.same_video & keep_mask
            return compute_match_logits(
                logits, paragraph_mask, use_max_pooling=self.settings.match == "max"
            )

        # Rows of a view have different warps, so align each score map with its paragraph's first.
        first_row_warp = Warp(
            batch.warp.scale[paragraphs.first_rows], batch.warp.shift[paragraphs.first_rows]
        )
        aligned_indices = self.candidates.get_warped_indices(
            first_row_warp.inverse().then(batch.warp)
        )
        losses = F.softplus(
            -compute_paragraph_logits(
                cache.alignment_logits.gather(1, aligned_indices), sentence_mask
            )
        )

        negative_sentence_masks = [sentence_mask]
        if self.settings.negative_paragraph:
            negative_sentence_masks.append(paragraphs.sample_sentence_mask(drop_one=True))
        for keep_mask in negative_sentence_masks:
            negative_rows = paragraphs.sample_negative_videos()
            logits, _ = self._compute_logits(
                cache.moments.index_select(1, negative_rows), cache.sentences
            )
            losses = losses + F.softplus(compute_paragraph_logits(logits, keep_mask)) * (
                negative_rows != paragraphs.first_rows
            )
        return (losses * paragraphs.row_weights).sum()

    def _encode_moments(self, batch: Batch) -> Tensor:
        """Return (K, B, C) candidate features, projected for fusion."""
        frames = self.dropout(self.frame_layer(batch.frames).relu())
        clips = frames.unflatten(1, (self.settings.clips, -1)).mean(dim=2)
        moments: Tensor = self.moment_layer(self.candidates(clips))
        return moments

    def _encode_sentences(self, batch: Batch) -> Tensor:
        """Return (B, C) features from the last valid LSTM output, or from the mean embedding."""
        words, mask = self.words(batch.word_ids), batch.word_mask
        if self.lstm is not None:
            words = self.lstm(words)[0]
            mask = mask & ~F.pad(mask[:, 1:], (0, 1))
        pooled_words = (words * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(
            min=1
        )
        sentences: Tensor = self.dropout(self.sentence_layer(pooled_words))
        return sentences

    def _compute_logits(self, moments: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        """Fuse (K, B, C) `moments` with (B, C) `sentences`; return the (B, K) logits a and z."""
        maps = self.dropout(self.stack(F.normalize(moments * sentences, dim=-1)))
        alignment_parameters = torch.cat([self.alignment_head.weight[0], self.alignment_head.bias])
        head_parameters = alignment_parameters[None]
        if self.head_difference is not None:
            head_parameters = torch.stack(
                [alignment_parameters, alignment_parameters.detach() + self.head_difference]
            )
        # In bfloat16, adjacent candidates would tie.
        with torch.autocast(maps.device.type, enabled=False):
            logits = F.linear(
                maps.to(head_parameters.dtype), head_parameters[:, :-1], head_parameters[:, -1]
            )
        return logits[..., 0].T, logits[..., -1].T
