"""Zero-shot models, which need a pretrained text encoder and no training."""

import re
from pathlib import Path
from typing import Any

from selftrain.errors import InputError
from selftrain.io.features import Features
from selftrain.models.grounder import Grounder
from selftrain.models.serialization import contains_model
from selftrain.utils.devices import choose_device
from selftrain.utils.filesystem import PathLike
from selftrain.utils.pretrained import MODULES_FILE, PretrainedModel
from selftrain.utils.registry import load_extension

ZERO_SHOT_BACKBONE = "match"
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]+(@.+)?")


def create_zero_shot_model(
    encoder: PretrainedModel | None, feature_dim: int, device: str | None = None
) -> Grounder:
    """Return an untrained model for features in the embedding space of `encoder`."""
    backbone = load_extension("backbone", ZERO_SHOT_BACKBONE)()
    model = Grounder.untrained(backbone, [feature_dim], encoder)
    model.backbone.to(choose_device(device))
    return model


def load_model_or_encoder(
    name: PathLike,
    features: Features,
    backbone: Any = None,
    device: str | None = None,
    *,
    text_encoder: PathLike | None = None,
) -> Grounder:
    """Load a saved model, or create a zero-shot model if `name` is a text encoder.

    Args:
        name: A saved model's or a run's directory, an encoder's directory, or a Hub id of the
            form `owner/name`.
        features: The features that the model will read.
        backbone, device, text_encoder: As in `Grounder.load`.

    Raises:
        InputError: `name` is neither, or an encoder is combined with `backbone` or `text_encoder`.
    """
    if not _is_encoder_name(Path(name)):
        return Grounder.load(name, backbone, device, text_encoder=text_encoder)
    encoder = PretrainedModel.from_name(Path(name).as_posix())
    if not (encoder.revision or encoder.digest):
        raise InputError(
            f"{name} contains no saved model, and no encoder with this id was found on the "
            "Hugging Face Hub. Check the path, or the id and the network connection."
        )
    if backbone or text_encoder:
        raise InputError(
            f"--backbone and --text-encoder require a saved model, but {name} is an encoder. "
            "Omit them."
        )
    return create_zero_shot_model(encoder, sum(features.widths), device)


def _is_encoder_name(path: Path) -> bool:
    if path.exists():
        has_config = any((path / name).is_file() for name in ("config.json", MODULES_FILE))
        return has_config and not contains_model(path)
    return bool(_HUB_ID_PATTERN.fullmatch(path.as_posix()))
