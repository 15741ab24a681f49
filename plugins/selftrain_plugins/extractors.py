"""Frame features from a CLIP-like Hugging Face model."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor

from selftrain import (
    SIGLIP_DIGESTS,
    InputError,
    PretrainedModel,
    has_bfloat16,
    has_fast_int8,
    loading_pretrained,
    optional_module,
)
from selftrain_plugins.siglip import SiglipImageTower

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
_DEFAULT_MODEL_DIGESTS = SIGLIP_DIGESTS | {"preprocessor_config.json": "9b36b57ebaf20f09"}
_DEFAULT_MODEL_SIZE = 224  # pixels
_FALLBACK_INPUT_SIZE = 384  # for a processor that has no size


class HuggingFaceExtractor:
    """The image encoder of a model that has `get_image_features` and `get_text_features`.

    It implements `selftrain.Extractor`. Weights are loaded on first use.

    Args:
        model: A Hugging Face Hub id with an optional `@revision`, or a directory. None selects
            `DEFAULT_MODEL`. Only safetensors weights are loaded, and remote code is never run.
        device: The PyTorch device. The model runs in bfloat16 if the device supports it.
        exact: If False, the default model runs on a CPU with the approximations of
            `selftrain_plugins.siglip`. Other models and devices always run in transformers.
    """

    def __init__(
        self, model: str | None = None, device: torch.device | str = "cpu", *, exact: bool = False
    ) -> None:
        self._source = PretrainedModel.from_name(model or DEFAULT_MODEL)
        self.model = self.text_encoder = self._source.repository
        # A directory can be fine-tuned in place and a Hub model updated, which changes features.
        self.version, self.revision = self._source.digest, self._source.revision
        self.device = torch.device(device)
        self.dtype = torch.bfloat16 if has_bfloat16(self.device) else torch.float32
        self.exact = exact or self.device.type != "cpu"

    @property
    def side(self) -> int:
        """Twice the model's input size, in pixels."""
        if self._approximate_tower:
            return 2 * _DEFAULT_MODEL_SIZE
        size = dict(getattr(self.processor, "size", None) or {})
        sides = [size.get(key) or 0 for key in ("shortest_edge", "height", "width")]
        # The factor 2 leaves the final resize, which determines the features, to the processor.
        return 2 * (max(sides) or _FALLBACK_INPUT_SIZE)

    @torch.no_grad()
    def encode(self, pictures: Sequence[NDArray[np.uint8]]) -> Tensor:
        """Return (N, D) L2-normalized float32 embeddings of N (height, width, 3) RGB images.

        Raises:
            InputError: The model cannot be loaded, is not an image-text model, or lacks weights.
        """
        if self._approximate_tower:
            embeddings = self._approximate_tower.encode_pixels(_preprocess_images(pictures))
            return torch.nn.functional.normalize(embeddings, dim=1)
        inputs = self.processor(
            images=list(pictures), input_data_format="channels_last", return_tensors="pt"
        )
        output = self.network.get_image_features(**inputs.to(device=self.device, dtype=self.dtype))
        return torch.nn.functional.normalize(output.pooler_output.float(), dim=1)

    @functools.cached_property
    def _approximate_tower(self) -> SiglipImageTower | None:
        """The approximate encoder, if the model's configuration is exactly the default's."""
        if not self.exact and (
            directory := self._source.find_matching_directory(_DEFAULT_MODEL_DIGESTS)
        ):
            with contextlib.suppress(SafetensorError):  # `network` reports it
                return SiglipImageTower(directory, self.dtype, has_fast_int8())
        return None

    @functools.cached_property
    def processor(self) -> Any:
        """The model's image processor, loaded on first access."""
        with loading_pretrained(f"model {self.model}", "video") as transformers:
            return transformers.AutoImageProcessor.from_pretrained(
                self._get_directory(), trust_remote_code=False
            )

    @functools.cached_property
    def network(self) -> Any:
        """The model without its text encoder, in eval mode, loaded on first access."""
        with loading_pretrained(f"model {self.model}", "video") as transformers:
            network, loading_info = transformers.AutoModel.from_pretrained(
                self._get_directory(),
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
        if not (hasattr(network, "get_image_features") and hasattr(network, "get_text_features")):
            raise InputError(
                f"{self.model} is a {type(network).__name__}, which does not embed both images "
                f"and text. Pass a CLIP-like model, such as {DEFAULT_MODEL}."
            )
        if loading_info["missing_keys"]:
            raise InputError(
                f"{self.model} lacks weights such as {min(loading_info['missing_keys'])}, which "
                "would be randomly initialized. Pass a complete checkpoint."
            )
        network.text_model = None  # most of the default model's memory
        return network.to(self.device, self.dtype).eval()

    def _get_directory(self) -> Path:
        return self._source.fetch_directory("config.json", "*processor_config.json")


def _preprocess_images(images: Sequence[NDArray[np.uint8]]) -> Tensor:
    """Return (N, 3, 224, 224) pixels in [-1, 1], as the default model's processor does."""
    pil, size = optional_module("PIL.Image", "video"), (_DEFAULT_MODEL_SIZE, _DEFAULT_MODEL_SIZE)
    resized_images = [
        pil.fromarray(image).resize(size, pil.Resampling.BILINEAR) for image in images
    ]
    return torch.from_numpy(np.stack(resized_images)).permute(0, 3, 1, 2) / 127.5 - 1
