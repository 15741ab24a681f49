"""SigLIP's image tower, with two approximations for speed on a CPU.

- int8 matrix products. See `Int8Linear`.
- The erf form of GELU, which is within 5e-4 of the tanh form and five times as fast.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from selftrain import Int8Linear, PretrainedLayers

_IMAGES_PER_THREAD = 2  # in one pass, so that activations stay in the CPU's cache


class SiglipImageTower(PretrainedLayers):
    """Encodes images with the `vision_model` tensors of a SigLIP model of fixed resolution.

    Args:
        directory: The model's directory.
        dtype: The type of the activations: float32 or bfloat16.
        quantize: Compute the matrix products of the transformer layers in int8.
        head_count: The number of attention heads.
    """

    def __init__(
        self, directory: Path, dtype: torch.dtype, quantize: bool, head_count: int = 12
    ) -> None:
        super().__init__(directory, "vision_model.", head_count)
        self.convert_weights(dtype)
        self._dtype, self._quantize = dtype, quantize
        self._int8_layers: dict[tuple[str, ...], Int8Linear] = {}

    @torch.no_grad()
    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Return the (B, D) float32 embeddings of (B, 3, H, W) normalized `pixels`."""
        chunks = pixels.to(self._dtype).split(_IMAGES_PER_THREAD * torch.get_num_threads())
        with torch.autocast("cpu", enabled=False):
            return torch.cat([self._encode_chunk(chunk) for chunk in chunks]).float()

    def apply_linear(self, states: Tensor, name: str) -> Tensor:
        if self._quantize and name.startswith("encoder."):
            return self.apply_linears(states, (name,))[0]
        return super().apply_linear(states, name)

    def apply_linears(self, states: Tensor, names: tuple[str, ...]) -> Sequence[Tensor]:
        if not self._quantize:
            return super().apply_linears(states, names)
        if names not in self._int8_layers:  # joined, so that `states` is quantized once
            weight, bias = map(torch.cat, zip(*map(self.get_parameters, names), strict=True))
            self._int8_layers[names] = Int8Linear(weight.float(), bias)
        return self._int8_layers[names].forward(states).chunk(len(names), dim=-1)

    def _encode_chunk(self, pixels: Tensor) -> Tensor:
        weight, bias = self.get_parameters("embeddings.patch_embedding")
        patches = functional.conv2d(pixels, weight, bias, stride=weight.shape[-1])
        tokens = self.apply_siglip_encoder(patches.flatten(2).mT, "none")
        tokens = self.apply_norm(tokens, "post_layernorm")

        # The pooling head: one learned query attends to all tokens.
        inputs = (self.weights["head.probe"].expand(len(tokens), -1, -1), tokens, tokens)
        weights, biases = (
            self.weights[f"head.attention.in_proj_{name}"].chunk(3) for name in ("weight", "bias")
        )
        pooled_states = self.apply_attention(
            *map(functional.linear, inputs, weights, biases, strict=True)
        )
        pooled_states = self.apply_linear(pooled_states[:, 0], "head.attention.out_proj")
        return pooled_states + self.apply_mlp(
            self.apply_norm(pooled_states, "head.layernorm"), "head.mlp", "none"
        )
