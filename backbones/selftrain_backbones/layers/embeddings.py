"""Word embeddings and the sinusoidal positional encoding."""

import math

import torch
from torch import Tensor, nn

from selftrain import DataSpec


class WordEmbedding(nn.Module):
    """A word embedding table: frozen `spec.word_vectors` if provided, and otherwise learned.

    Args:
        spec: The `DataSpec` passed to the `build` hook.
        learned_dim: Dimension of learned embeddings. Pretrained vectors keep their dimension.

    Attributes:
        vectors: (V, embedding_dim) table, a buffer if frozen.
        embedding_dim: Embedding dimension.
    """

    vectors: Tensor

    def __init__(self, spec: DataSpec, learned_dim: int) -> None:
        super().__init__()
        if spec.word_vectors is None:
            self.vectors = nn.Parameter(torch.randn(spec.vocabulary_size, learned_dim))
        else:
            self.register_buffer("vectors", spec.word_vectors.float().clone())
        self.embedding_dim = self.vectors.shape[1]

    def forward(self, word_ids: Tensor) -> Tensor:
        """Map (...) word ids to (..., embedding_dim) embeddings."""
        return nn.functional.embedding(word_ids, self.vectors)


def add_positional_encoding(states: Tensor) -> Tensor:
    """Add the encoding [sin(p·f), cos(p·f)] to each position p > 0. Position 0 is unchanged.

    The frequencies are f_i = 10000^(-i / (d/2 - 1)) for i < d/2.

    Args:
        states: (..., L, d) inputs, with d even and at least 4.

    Returns:
        (..., L, d) outputs.
    """
    length, hidden_dim = states.shape[-2:]
    positions = torch.arange(length, device=states.device)[:, None]
    frequency_indices = torch.arange(hidden_dim // 2, device=states.device)
    angles = positions * (frequency_indices * -(math.log(10000) / (hidden_dim // 2 - 1))).exp()
    encoding = torch.cat([angles.sin(), angles.cos()], dim=1) * (positions > 0)
    return states + encoding.to(states.dtype)
