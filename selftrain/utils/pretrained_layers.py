"""Transformer layers in plain torch, for the default encoders. transformers is slow to import."""

import re
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

# Of google/siglip2-base-patch16-224, for `PretrainedModel.find_matching_directory`.
SIGLIP_DIGESTS = {"config.json": "fe8b5fe6d5734360", "model.safetensors": "c131f2c0f44415b5"}


class PretrainedLayers:
    """The memory-mapped tensors of a model.safetensors, applied by name.

    Args:
        directory: The model's directory.
        prefix: Selects the tensors, and is removed from their names.
        head_count: The number of attention heads.
        epsilon: The constant of layer normalization.

    Attributes:
        weights: The tensors by name.
        layer_count: The number of transformer layers.
    """

    def __init__(
        self, directory: Path, prefix: str, head_count: int, epsilon: float = 1e-6
    ) -> None:
        self.weights = {
            name.removeprefix(prefix): weight
            for name, weight in safetensors.torch.load_file(directory / "model.safetensors").items()
            if name.startswith(prefix)
        }
        self.layer_count = len({m[0] for name in self.weights if (m := re.search(r"\.\d+", name))})
        self._head_count, self._epsilon = head_count, epsilon

    def convert_weights(self, target: torch.device | torch.dtype) -> None:
        """Convert all tensors to a device or a dtype."""
        self.weights = {name: weight.to(target) for name, weight in self.weights.items()}

    def get_parameters(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of the layer `name`."""
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def apply_linear(self, states: Tensor, name: str) -> Tensor:
        """Apply the linear layer `name` to (..., D) `states`."""
        return functional.linear(states, *self.get_parameters(name))

    def apply_linears(self, states: Tensor, names: tuple[str, ...]) -> Sequence[Tensor]:
        """Apply each of several linear layers of equal shape to the same (..., D) `states`."""
        return [self.apply_linear(states, name) for name in names]

    def apply_norm(self, states: Tensor, name: str) -> Tensor:
        """Apply the layer normalization `name` to (..., D) `states`."""
        weight, bias = self.get_parameters(name)
        return functional.layer_norm(states, weight.shape, weight, bias, self._epsilon)

    def apply_attention(self, *inputs: Tensor) -> Tensor:
        """Apply multi-head attention to a query, a key and a value of shape (B, N, D)."""
        query, key, value = (x.unflatten(2, (self._head_count, -1)).transpose(1, 2) for x in inputs)
        return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)

    def apply_siglip_encoder(self, states: Tensor, gelu_approximation: str) -> Tensor:
        """Add the positions to (B, N, D) embeddings, and apply the layers of a SigLIP tower."""
        states = states.contiguous() + self.weights["embeddings.position_embedding.weight"]
        for index in range(self.layer_count):
            prefix = f"encoder.layers.{index}"
            hidden = self.apply_norm(states, f"{prefix}.layer_norm1")
            names = tuple(f"{prefix}.self_attn.{letter}_proj" for letter in "qkv")
            hidden = self.apply_attention(*self.apply_linears(hidden, names))
            states += self.apply_linear(hidden, f"{prefix}.self_attn.out_proj")
            hidden = self.apply_norm(states, f"{prefix}.layer_norm2")
            states += self.apply_mlp(hidden, f"{prefix}.mlp", gelu_approximation)
        return states

    def apply_mlp(self, states: Tensor, name: str, gelu_approximation: str) -> Tensor:
        """Apply `name`.fc1, GELU ("tanh" or "none") and `name`.fc2 to (..., D) `states`."""
        hidden = self.apply_linear(states, f"{name}.fc1")
        hidden = functional.gelu(hidden, approximate=gelu_approximation)
        return self.apply_linear(hidden, f"{name}.fc2")
