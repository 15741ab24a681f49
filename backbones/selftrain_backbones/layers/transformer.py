"""Post-norm transformer decoder layers."""

import math

from torch import Tensor, nn

from selftrain import InputError
from selftrain_backbones.layers.attention import Attention
from selftrain_backbones.layers.dropout import Dropout
from selftrain_backbones.layers.linear import Linear


def validate_width(width: int, heads: int) -> None:
    """Raise `InputError` unless the hidden dimension `width` is even and a multiple of `heads`."""
    if width % 2 or width % heads:
        raise InputError(
            f"width={width} must be even and a multiple of heads={heads}. "
            f"Set width to a multiple of {math.lcm(2, heads)}, or change heads."
        )


class DecoderLayer(nn.Module):
    """Self-attention, optional cross-attention, and a ReLU feed-forward block of dimension 2d.

    Args:
        width: Hidden dimension d.
        heads: Number of attention heads.
        dropout: Dropout probability on each residual branch.
        causal: Whether self-attention is causal.
        cross: Whether to create the cross-attention block.
    """

    def __init__(self, width: int, heads: int, dropout: float, *, causal: bool, cross: bool):
        super().__init__()
        self.causal = causal
        self.dropout = Dropout(dropout)
        self.self_attention = Attention(width, heads)
        self.self_norm = nn.LayerNorm(width)
        if cross:
            self.cross_attention = Attention(width, heads)
            self.cross_norm = nn.LayerNorm(width)
        self.expand = Linear(width, 2 * width)
        self.contract = Linear(2 * width, width)
        self.final_norm = nn.LayerNorm(width)

    def forward(
        self,
        states: Tensor,
        bias: Tensor | None,
        memory: Tensor | None,
        memory_bias: Tensor | None,
        *,
        last_only: bool,
    ) -> Tensor:
        """Apply the layer. The arguments and result are those of `DecoderStack.forward`."""
        if last_only:
            attention_output = self.self_attention(states[..., -1:, :], states, bias)
            states = states[..., -1:, :]
        else:
            attention_output = self.self_attention.self_attend(states, bias, causal=self.causal)
        states = self._add_and_normalize(states, attention_output, self.self_norm)
        if memory is not None:
            attention_output = self.cross_attention(states, memory, memory_bias)
            states = self._add_and_normalize(states, attention_output, self.cross_norm)
        return self._add_and_normalize(
            states, self.contract(self.expand(states).relu()), self.final_norm
        )

    def _add_and_normalize(
        self, states: Tensor, sublayer_output: Tensor, norm: nn.LayerNorm
    ) -> Tensor:
        normalized_states: Tensor = norm(states + self.dropout(sublayer_output))
        return normalized_states


class DecoderStack(nn.Module):
    """A sequence of `DecoderLayer`s.

    Args:
        width: Hidden dimension d.
        heads: Number of attention heads.
        depth: Number of layers.
        dropout: Dropout probability on each residual branch.
        causal: Whether self-attention is causal.
        cross: Whether the layers have cross-attention. False gives an encoder.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        depth: int,
        dropout: float,
        *,
        causal: bool = True,
        cross: bool = True,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            DecoderLayer(width, heads, dropout, causal=causal, cross=cross) for _ in range(depth)
        )

    def forward(
        self,
        states: Tensor,
        bias: Tensor | None = None,
        memory: Tensor | None = None,
        memory_bias: Tensor | None = None,
        *,
        last_only: bool = False,
    ) -> Tensor:
        """Apply the layers. The leading axes of all arguments broadcast.

        Args:
            states: (..., L, d) inputs.
            bias: (..., L) self-attention bias of each key, as from `compute_padding_bias`.
            memory: (..., S, d) sequence to cross-attend to. None skips cross-attention.
            memory_bias: (..., S) cross-attention bias of each key.
            last_only: Whether the final layer computes only the last position.

        Returns:
            (..., L, d) outputs, or (..., 1, d) with `last_only`.
        """
        for layer in self.layers:
            skip_other_positions = last_only and layer is self.layers[-1]
            states = layer(states, bias, memory, memory_bias, last_only=skip_other_positions)
        return states
