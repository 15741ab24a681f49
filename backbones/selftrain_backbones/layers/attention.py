"""Multi-head attention whose leading axes broadcast, so shared projections are computed once."""

import torch
from torch import Tensor, nn

from selftrain_backbones.layers.linear import Linear, apply_linear

# Its softmax weight underflows to 0. Unlike -inf, a fully masked row produces no NaN.
_MASKED_LOGIT = -1e4
_MAX_UNFUSED_KEY_COUNT = 48


def compute_padding_bias(mask: Tensor) -> Tensor:
    """Convert a padding mask to an additive attention bias.

    Args:
        mask: (..., S) bool tensor, False at padding.

    Returns:
        (..., S) bias: 0 at valid keys and -1e4 at padding.
    """
    return ~mask * _MASKED_LOGIT


class Attention(nn.Module):
    """Multi-head attention without dropout. The leading axes of all inputs broadcast.

    Args:
        width: Hidden dimension d, a multiple of `heads`.
        heads: Number of attention heads.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.width = width
        self.scale: float = (width // heads) ** -0.5
        self.project = Linear(width, 3 * width)  # queries, keys and values, stacked
        self.output = Linear(width, width)
        for layer in (self.project, self.output):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def self_attend(self, states: Tensor, bias: Tensor | None, *, causal: bool) -> Tensor:
        """Apply self-attention.

        Args:
            states: (..., L, d) inputs.
            bias: (..., L) added to every query's logit for each key, or None.
            causal: Whether each position attends only to itself and earlier positions.

        Returns:
            (..., L, d) outputs.
        """
        queries, keys, values = self.project(states).chunk(3, dim=-1)
        return self._attend(queries, keys, values, bias, causal=causal)

    def forward(self, states: Tensor, memory: Tensor, bias: Tensor | None = None) -> Tensor:
        """Apply cross-attention from `states` to `memory`.

        If one sequence is much shorter, the longer one's two projections are folded into it by
        associativity, which gives the same result with fewer operations.

        Args:
            states: (..., L, d) queries.
            memory: (..., S, d) keys and values.
            bias: (..., S) added to every query's logit for each key.

        Returns:
            (..., L, d) outputs.
        """
        lengths = states.shape[-2], memory.shape[-2]
        # torch.compile cannot trace sorted() on sizes.
        min_length, max_length = min(lengths), max(lengths)
        should_fold_projections = (
            min_length * (self.width + self.heads * max_length) < max_length * self.width / 2
        )
        if should_fold_projections and lengths[0] == min_length:
            return self._attend_with_few_queries(states, memory, bias)
        split_sizes = [self.width, 2 * self.width]
        weights, biases = (
            self.project.weight.split(split_sizes),
            self.project.bias.split(split_sizes),
        )
        keys, values = apply_linear(memory, weights[1], biases[1]).chunk(2, dim=-1)
        if should_fold_projections:
            return self._attend_with_few_keys(states, keys, values, bias)
        queries = apply_linear(states, weights[0], biases[0])
        return self._attend(queries, keys, values, bias, causal=False)

    def _split_heads(self, states: Tensor) -> Tensor:
        return torch.unflatten(states, -1, (self.heads, -1))

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, *, causal: bool
    ) -> Tensor:
        queries, keys, values = (
            self._split_heads(tensor).transpose(-2, -3) for tensor in (queries, keys, values)
        )
        mask = queries.new_zeros(queries.shape[-2], keys.shape[-2])
        if causal:
            mask = torch.full_like(mask, -torch.inf).triu(1)
        if bias is not None:
            mask = mask + bias[..., None, None, :].to(mask.dtype)
        # On a CPU the fused kernel is slow for few keys or bfloat16, and gives masks no gradient.
        is_fused_kernel_slow = (
            keys.shape[-2] <= _MAX_UNFUSED_KEY_COUNT
            or keys.dtype == torch.bfloat16
            or mask.requires_grad
        )
        if keys.is_cpu and is_fused_kernel_slow:
            attention_output = ((queries * self.scale) @ keys.mT + mask).softmax(dim=-1) @ values
        else:
            attention_output = _apply_fused_attention(queries, keys, values, mask)
        output: Tensor = self.output(attention_output.transpose(-2, -3).flatten(-2))
        return output

    def _attend_with_few_queries(
        self, states: Tensor, memory: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Avoid projecting the memory: q·(W_k m) = (W_kᵀ q)·m and Σ a W_v m = W_v Σ a m."""
        query_weight, key_weight, value_weight = self.project.weight.chunk(3)
        # The key bias adds a constant to each query's logits, which softmax cancels.
        query_bias, _, value_bias = self.project.bias.chunk(3)
        queries = self._split_heads(apply_linear(states, query_weight, query_bias) * self.scale)
        folded_queries = torch.einsum("...hc,dhc->...hd", queries, self._split_heads(key_weight.T))
        logits = folded_queries.flatten(-3, -2) @ memory.mT  # (..., L·heads, S)
        if bias is not None:
            logits = logits + bias[..., None, :].to(logits.dtype)
        pooled_memory = (logits.softmax(dim=-1) @ memory).unflatten(-2, (-1, self.heads))
        attention_output = torch.einsum(
            "...hd,dhc->...hc", pooled_memory, self._split_heads(value_weight.T)
        ).flatten(-2)
        output: Tensor = self.output(attention_output + value_bias.to(attention_output.dtype))
        return output

    def _attend_with_few_keys(
        self, states: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Avoid projecting the states: fold W_q into the keys and W_o into the values."""
        keys, values = self._split_heads(keys * self.scale), self._split_heads(values)
        query_weight, query_bias = (
            self.project.weight[: self.width],
            self.project.bias[: self.width],
        )
        folded_keys = torch.einsum("...shc,dhc->...hsd", keys, self._split_heads(query_weight.T))
        projected_values = torch.einsum(
            "...shc,dhc->...hsd", values, self._split_heads(self.output.weight)
        )
        logit_offsets = (keys * self._split_heads(query_bias)).sum(dim=-1).mT
        if bias is not None:
            logit_offsets = logit_offsets + bias[..., None, :]
        logits = (folded_keys.flatten(-3, -2) @ states.mT).unflatten(-2, (self.heads, -1))
        weights = (logits + logit_offsets[..., None].to(logits.dtype)).softmax(
            dim=-2
        )  # (..., h, S, L)
        attention_output: Tensor = weights.flatten(-3, -2).mT @ projected_values.flatten(-3, -2)
        return attention_output + self.output.bias.to(attention_output.dtype)


def _apply_fused_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Call `scaled_dot_product_attention` with the leading axes flattened, as its kernels need."""
    tensors = queries, keys, values, mask[None] if mask.ndim == 2 else mask
    batch_shape = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in tensors))
    queries, keys, values, mask = (
        tensor.expand(*batch_shape, -1, -1, -1).reshape(-1, *tensor.shape[-3:])
        for tensor in tensors
    )
    attention_output = nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
    return attention_output.view(*batch_shape, *attention_output.shape[1:])
