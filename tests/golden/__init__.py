"""Reference outputs of the published CPL and CNM code, for small random weights and one batch."""

from pathlib import Path

import attrs
import numpy as np
import torch

from selftrain import DataSpec
from selftrain_backbones.published.checkpoint import convert_checkpoint
from tests.batches import create_batch

GOLDEN_DIRECTORY = Path(__file__).parent


@attrs.frozen
class GoldenReference:
    """A checkpoint of the published code, and `values`: its inputs, outputs and gradients."""

    checkpoint: dict
    values: dict

    @classmethod
    def load(cls, name):
        with np.load(GOLDEN_DIRECTORY / f"{name}.npz") as arrays:
            values = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return cls(torch.load(GOLDEN_DIRECTORY / f"{name}.pt", weights_only=True), values)

    def create_batch(self):
        return create_batch(self.values["frames"], self.values["word_ids"])

    def build_backbone(self, **settings):
        """Return a backbone in training mode with the reference weights and word mask."""
        converted_backbone = convert_checkpoint(self.checkpoint, self.values["word_vectors"])
        backbone = type(converted_backbone)(**converted_backbone.arguments() | settings)
        backbone.build(self.create_spec())
        backbone.load_state_dict(converted_backbone.state_dict())
        backbone.select_masked_words = lambda batch: self.values["hidden_words"]
        return backbone

    def create_spec(self):
        vectors = self.values["word_vectors"]
        return DataSpec(self.values["frames"].shape[-1], len(vectors), vectors)

    def assert_value_matches(self, name, value):
        torch.testing.assert_close(value, self.values[name], atol=1e-5, rtol=0)

    def assert_gradients_match(self, get_gradient):
        """Compare `get_gradient(published_name)` within 1e-4 of each tensor's largest entry."""
        for name in self.checkpoint["model_parameters"]:
            expected = self.values[f"gradient/{name}"]
            max_difference = (get_gradient(name) - expected).abs().max()
            assert max_difference <= 1e-4 * expected.abs().max(), name
