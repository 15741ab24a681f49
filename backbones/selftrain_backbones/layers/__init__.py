"""Layers, masks, losses and a base class for writing backbones. See docs/layers.md."""

from selftrain_backbones.layers.attention import Attention, compute_padding_bias
from selftrain_backbones.layers.base import (
    SMALL_SETTINGS,
    ReconstructionBackbone,
    ReconstructionSettings,
)
from selftrain_backbones.layers.dropout import Dropout
from selftrain_backbones.layers.embeddings import WordEmbedding, add_positional_encoding
from selftrain_backbones.layers.linear import Linear
from selftrain_backbones.layers.losses import compute_diversity_loss, compute_ranking_loss
from selftrain_backbones.layers.masks import (
    PUBLISHED_MASK_LENGTH,
    compute_frame_times,
    create_gaussian_masks,
    create_negative_masks,
)
from selftrain_backbones.layers.network import (
    NetworkSettings,
    ReconstructionInputs,
    ReconstructionNetwork,
)
from selftrain_backbones.layers.similarity import MAX_SIMILARITY_BINS, SimilarityRefiner
from selftrain_backbones.layers.span_layer import SpanLayer, apply_in_float32, compute_bin_centers
from selftrain_backbones.layers.transformer import DecoderLayer, DecoderStack, validate_width
from selftrain_backbones.layers.voting import rerank_by_vote

__all__ = [
    "MAX_SIMILARITY_BINS",
    "PUBLISHED_MASK_LENGTH",
    "SMALL_SETTINGS",
    "Attention",
    "DecoderLayer",
    "DecoderStack",
    "Dropout",
    "Linear",
    "NetworkSettings",
    "ReconstructionBackbone",
    "ReconstructionInputs",
    "ReconstructionNetwork",
    "ReconstructionSettings",
    "SimilarityRefiner",
    "SpanLayer",
    "WordEmbedding",
    "add_positional_encoding",
    "apply_in_float32",
    "compute_bin_centers",
    "compute_diversity_loss",
    "compute_frame_times",
    "compute_padding_bias",
    "compute_ranking_loss",
    "create_gaussian_masks",
    "create_negative_masks",
    "rerank_by_vote",
    "validate_width",
]
