"""A layer that refines and rescores proposals with a frame-sentence similarity curve."""

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from selftrain import Batch, DataSpec, Proposals, span_iou, span_widths
from selftrain_backbones.contrastive import compute_contrastive_loss
from selftrain_backbones.layers.embeddings import WordEmbedding
from selftrain_backbones.stems import compute_stem_ids

MAX_SIMILARITY_BINS = 128  # the grid has bins² / 2 spans

_WORD_EMBEDDING_DIM = 64
_WORD_DROPOUT = 0.3
_STEM_LENGTH = 4
_HALF_WEIGHT_RANK = 4  # the frequency rank at which a word has weight ½
_IOU_WEIGHT = 10.0  # κ, in nats per unit of IoU
_REFINEMENT_STEPS = 2
_CONTRASTIVE_TEMPERATURE = 0.1
_POOLING_TEMPERATURE = 0.03
# With 1, the loss would not distinguish a moment from its complement.
_BACKGROUND_WEIGHT = 0.5
# The layer shares its backbone's Adam rate. These scales set its effective rates.
_EMBEDDING_SCALE, _PROJECTION_SCALE, _COEFFICIENT_SCALE = 0.003, 0.3, 10.0
_INITIAL_CONTRAST_WEIGHT = 2.0
_DIRECTION_GRADIENT_SCALE = 0.25  # from span losses, whose noisy targets the words would memorize


class SimilarityRefiner(nn.Module):
    """Moves proposals toward the frames that match the sentence, and rescores them.

    A bag of words maps linearly to a direction in feature space. Its cosine similarity to the
    frames, standardized within the video, and a learned prior on length and position define a
    posterior p over the G spans between bin edges.

    Args:
        spec: The `DataSpec` passed to the `build` hook.
        bin_count: Number of equal bins N to which each video is pooled.
    """

    word_weights: Tensor  # (V,)
    stem_ids: Tensor  # (V,) the first word id with the same prefix
    grid_spans: Tensor  # (G, 2)
    contrast_weights: Tensor  # (N, G)
    prior_features: Tensor  # (G, 6)

    def __init__(self, spec: DataSpec, bin_count: int) -> None:
        super().__init__()
        self.bin_count = bin_count
        edges = torch.triu_indices(bin_count + 1, bin_count + 1, offset=1).T
        for name, buffer in {
            "word_weights": _compute_word_weights(spec.vocabulary_size),
            "stem_ids": compute_stem_ids(spec.words, spec.vocabulary_size, _STEM_LENGTH),
            "grid_spans": edges / bin_count,
            "contrast_weights": _compute_contrast_weights(edges, bin_count),
            "prior_features": _compute_prior_features(edges / bin_count),
        }.items():
            self.register_buffer(name, buffer, persistent=False)
        self.embedding = WordEmbedding(spec, _WORD_EMBEDDING_DIM)
        self.projection = nn.Linear(self.embedding.embedding_dim, spec.feature_width, bias=False)
        self.contrast_weight = nn.Parameter(
            torch.tensor(_INITIAL_CONTRAST_WEIGHT / _COEFFICIENT_SCALE)
        )
        self.prior_weights = nn.Parameter(torch.zeros(self.prior_features.shape[1]))
        with torch.no_grad():
            self.projection.weight.mul_(_PROJECTION_SCALE)
            for vectors in self.embedding.parameters():
                vectors.mul_(_EMBEDDING_SCALE)

    def forward(self, batch: Batch, proposals: Proposals) -> Proposals:
        """Refine and rescore proposals in float32.

        Args:
            batch: The videos and sentences.
            proposals: (B, K) proposals whose scores are logits.

        Returns:
            K refined spans. A span's `confidence` is its expected IoU under p, its score is the
            input score plus κ times that, and `weights` is the scores' softmax. `nms` and `cache`
            are unchanged.
        """
        with torch.autocast(batch.frames.device.type, enabled=False):
            logits, spans = self.compute_span_logits(batch)[:, None], proposals.spans
            # Mean shift, with the kernel exp(κ·IoU).
            for _ in range(_REFINEMENT_STEPS):
                kernel_logits = _IOU_WEIGHT * span_iou(spans[:, :, None], self.grid_spans)
                spans = (logits + kernel_logits).softmax(dim=2) @ self.grid_spans
            ious = span_iou(spans.detach()[:, :, None], self.grid_spans)
            expected_ious = (logits.softmax(dim=2) * ious).sum(dim=2)
            scores = proposals.scores.float() + _IOU_WEIGHT * expected_ious
        return attrs.evolve(
            proposals,
            spans=spans.clamp(0, 1),
            scores=scores,
            weights=scores.softmax(dim=1),
            confidence=expected_ious.detach(),
        )

    def compute_span_logits(self, batch: Batch) -> Tensor:
        """Return the (B, G) logits of p, for the spans in `grid_spans`."""
        curves = (self._embed_sentences(batch)[:, None] @ self._pool_frames(batch).mT)[:, 0]
        curves = curves.detach().lerp(curves, _DIRECTION_GRADIENT_SCALE)
        contrasts = (
            functional.layer_norm(curves, [self.bin_count], eps=1e-8) @ self.contrast_weights
        )
        return _COEFFICIENT_SCALE * (
            self.contrast_weight * contrasts + self.prior_features @ self.prior_weights
        )

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the scalar symmetric InfoNCE loss of the (B, B) video-sentence scores.

        A score is the soft maximum of the curve's moving average, minus half of its mean. Rows of
        the same video are not negatives.
        """
        with torch.autocast(batch.frames.device.type, enabled=False):
            curves = (self._pool_frames(batch) @ self._embed_sentences(batch).T).mT  # (B, B, N)
        window_means = functional.avg_pool1d(curves, max(self.bin_count // 8, 1), stride=1)
        peaks = _POOLING_TEMPERATURE * (window_means / _POOLING_TEMPERATURE).logsumexp(dim=2)
        logits = (peaks - _BACKGROUND_WEIGHT * curves.mean(dim=2)) / _CONTRASTIVE_TEMPERATURE
        return compute_contrastive_loss(logits, batch.videos)

    def _embed_sentences(self, batch: Batch) -> Tensor:
        """Return (B, D) unit directions; zero for a sentence with no words."""
        word_ids = batch.word_ids
        word_weights = functional.dropout(self.word_weights[word_ids], _WORD_DROPOUT, self.training)
        vectors = self.embedding(word_ids) + self.embedding(self.stem_ids[word_ids])
        directions = self.projection((word_weights[:, None] @ vectors)[:, 0])
        return functional.normalize(directions, dim=1, eps=1e-6)

    def _pool_frames(self, batch: Batch) -> Tensor:
        """Return (B, N, D) unit vectors: the mean of the unpadded frames in each bin."""
        frames = batch.frames
        frame_indices = torch.arange(frames.shape[1], device=frames.device)
        edge_indices = torch.arange(self.bin_count + 1, device=frames.device)[:, None]
        edges = batch.frame_mask.sum(dim=1)[:, None, None] * edge_indices / self.bin_count
        bin_overlaps = (edges - frame_indices).clamp(0, 1).diff(dim=1)  # (B, N, T)
        return functional.normalize(bin_overlaps @ frames, dim=2)


def _compute_word_weights(vocabulary_size: int) -> Tensor:
    """Return (V,) weights that are 0 for padding and low for frequent words, whose ids are low."""
    word_ids = torch.arange(vocabulary_size - 1)
    # The unknown word has the last id, which changes when the vocabulary grows. Its weight is 1.
    return functional.pad(word_ids / (word_ids + _HALF_WEIGHT_RANK), (0, 1), value=1)


def _compute_contrast_weights(edges: Tensor, bin_count: int) -> Tensor:
    """Return (N, G) weights that map a standardized curve to each span's inside-outside z-score."""
    bin_indices, lengths = torch.arange(bin_count)[:, None], span_widths(edges)
    is_inside = (edges[:, 0] <= bin_indices) & (bin_indices < edges[:, 1])
    # Adding 1 to the variance keeps the weights of the whole video finite.
    return is_inside / (lengths * (1 - lengths / bin_count) + 1).sqrt()


def _compute_prior_features(spans: Tensor) -> Tensor:
    """Return (G, 6) quadratics in log width and center, and flags for touching each video end."""
    log_widths, centers = (4 * span_widths(spans)).log(), spans.sum(dim=1) - 1
    features = [log_widths, log_widths**2, centers, centers**2, spans[:, 0] == 0, spans[:, 1] == 1]
    return torch.stack(features, dim=1)
