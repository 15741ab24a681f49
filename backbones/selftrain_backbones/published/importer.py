"""Conversion of a published checkpoint and its vocabulary to a `Grounder`."""

import os
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from selftrain import Grounder, InputError, Preparation, Vocabulary
from selftrain_backbones.published.checkpoint import convert_checkpoint, convert_parameter_name
from selftrain_backbones.published.vocabulary import read_vocabulary

_CHECKPOINT_HINT = "Pass a .pt file saved by the published CPL or CNM implementation."


def import_checkpoint(
    checkpoint: str | os.PathLike[str], vocabulary: str | os.PathLike[str]
) -> Grounder:
    """Import a published CPL or CNM checkpoint, without executing code from either file.

    Args:
        checkpoint: Path of the .pt file.
        vocabulary: Path of the glove.pkl that the checkpoint was trained with.

    Returns:
        A model that preprocesses frames and words as the published implementation does.

    Raises:
        InputError: If a file is corrupted or in another format, or the two do not match.
        OSError: If a file cannot be opened.
    """
    checkpoint, vocabulary = Path(checkpoint), Path(vocabulary)
    checkpoint_data = _load_checkpoint(checkpoint)
    try:
        if (model_name := checkpoint_data["config"]["model"]["name"]) not in ("CPL", "CNM"):
            raise ValueError(f"config.model.name is {model_name!r}, expected 'CPL' or 'CNM'")
        weights = {
            convert_parameter_name(key): value
            for key, value in checkpoint_data["model_parameters"].items()
        }
        words, vectors = read_vocabulary(
            vocabulary, int(checkpoint_data["config"]["dataset"]["vocab_size"])
        )
        _validate_vocabulary_shape(vocabulary, vectors, weights)
        backbone = convert_checkpoint(checkpoint_data, vectors)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        if isinstance(error, InputError) and str(vocabulary) in str(error):
            raise
        raise InputError(
            f"{checkpoint} is not a published checkpoint ({type(error).__name__}: "
            f"{str(error)[:300]}). {_CHECKPOINT_HINT}"
        ) from error
    if non_finite_keys := [
        key for key, value in backbone.state_dict().items() if not value.isfinite().all()
    ]:
        source_path = vocabulary if non_finite_keys[0].endswith("vectors") else checkpoint
        raise InputError(
            f"{source_path}: {non_finite_keys[0]} is not finite: it contains NaN or infinity. "
            "Import an uncorrupted copy of the file."
        )
    inputs = attrs.evolve(
        backbone.inputs(), pooling="published", normalise="none", unknown_words="drop"
    )
    feature_dims = (backbone.network.frame_layer.in_features,)
    preparation = Preparation(
        inputs, feature_dims, Vocabulary(words, has_unknown_id=False), vectors
    )
    return Grounder(backbone, preparation, {"imported_from": checkpoint.name})


def _load_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch's message recommends the unsafe weights_only=False
            raise InputError(
                f"{path} is corrupted or contains objects other than tensors and primitive values. "
                f"{_CHECKPOINT_HINT}"
            ) from error


def _validate_vocabulary_shape(path: Path, vectors: Tensor, weights: dict[str, Tensor]) -> None:
    vocabulary_size = len(weights["network.vocabulary_layer.bias"])
    embedding_dim = len(weights["network.start_vector"])
    if vectors.shape != (vocabulary_size, embedding_dim):
        raise InputError(
            f"{path} has {len(vectors) - 1:,} words of dimension {vectors.shape[1]}, but the "
            f"checkpoint expects {vocabulary_size - 1:,} of dimension {embedding_dim}. "
            "Pass the glove.pkl of the dataset that the checkpoint was trained on."
        )
