"""A text encoder that is a Python object: a `SentenceTransformer` or a callable."""

import contextlib
import copy
import json
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import nn

from selftrain.data.encoder_directory import EncoderDirectoryScheme
from selftrain.data.text_inputs import TextFeatureRecord
from selftrain.errors import InputError
from selftrain.io.text_features import TextFeature
from selftrain.utils.registry import loading_pretrained, optional_module, wrap_plugin_errors
from selftrain.utils.rng import fork_seeded_rng

_BATCH_SIZE = 256
_CACHE_CAPACITY = 2**17  # sentences
_MAX_PROBE_ERROR = 0.02  # relative; it permits half precision
_ZERO_SHOT_PROBE_SENTENCE = "a person opens a door"
_DIRECTORY_SCHEME = EncoderDirectoryScheme("sentence-transformer-")
_CALL_HINT = "It must map a list of B sentences to a (B, D) array, or to B arrays of shape (L, D)."


def is_custom_encoder(text_encoder: object) -> bool:
    """Return whether a `text_encoder` argument is an object, and not a name, a path or None."""
    if isinstance(text_encoder, str | os.PathLike):
        return False
    return callable(text_encoder) or callable(getattr(text_encoder, "encode", None))


class CustomEncoder:
    """Computes and caches text features with a user's object, without gradients or dropout.

    Args:
        encoder: An object with an `encode` method or a callable, from a list of B sentences to B
            arrays. A `SentenceTransformer` is copied, so later changes to it have no effect.

    Attributes:
        is_serializable: Whether it consists of the built-in modules of sentence-transformers.
    """

    def __init__(self, encoder: Any) -> None:
        library = sys.modules.get("sentence_transformers")
        self._is_sentence_transformer = bool(
            library and isinstance(encoder, library.SentenceTransformer)
        )
        self.is_serializable = self._is_sentence_transformer and all(
            _is_in_sentence_transformers(type(module).__module__) for module in (encoder, *encoder)
        )
        self._encoder = copy.deepcopy(encoder) if self.is_serializable else encoder
        self.name: str = getattr(encoder, "__name__", type(encoder).__name__)
        self._cache: dict[str, TextFeature] = {}
        self._lock = threading.Lock()

    @classmethod
    def from_object(cls, encoder: Any) -> CustomEncoder:
        """Wrap `encoder`, unless it is wrapped already."""
        return encoder if isinstance(encoder, cls) else cls(encoder)

    def __reduce__(self) -> tuple[Any, ...]:
        return CustomEncoder, (self._encoder,)

    def __deepcopy__(self, _: object) -> CustomEncoder:
        return self

    def encode(self, sentences: Sequence[str]) -> list[TextFeature]:
        """Return each sentence's features.

        Raises:
            InputError: The encoder's result does not have one array per sentence.
            PluginError: The encoder raised an exception.
        """
        with self._lock:
            features = {text: self._cache[text] for text in sentences if text in self._cache}
            uncached_sentences = sorted(
                dict.fromkeys(text for text in sentences if text not in features), key=len
            )
            for batch in batched(uncached_sentences, _BATCH_SIZE, strict=False):
                features.update(zip(batch, self._encode_batch(list(batch)), strict=True))
            if len(self._cache) > _CACHE_CAPACITY:
                self._cache.clear()
            self._cache |= features
        return [features[text] for text in sentences]

    def _encode_batch(self, sentences: list[str]) -> list[TextFeature]:
        options = {"show_progress_bar": False} if self._is_sentence_transformer else {}
        with (
            wrap_plugin_errors(f"text_encoder={self.name} failed", _CALL_HINT),
            _use_eval_mode(self._encoder),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            arrays = getattr(self._encoder, "encode", self._encoder)(sentences, **options)
        shape = tuple(getattr(arrays, "shape", ()))
        is_batch = isinstance(arrays, list | tuple) or len(shape) > 1
        if not is_batch or len(arrays) != len(sentences):
            result_description = f"shape {shape}" if shape else f"a {type(arrays).__name__}"
            raise InputError(
                f"text_encoder={self.name} returned {result_description} for {len(sentences)} "
                f"sentences. {_CALL_HINT}"
            )
        name = f"The result of text_encoder={self.name}"
        # Copied, since the encoder may reuse its output buffer.
        return [
            TextFeature.from_value(TextFeature.from_value(array, name).read_token_features(), name)
            for array in arrays
        ]

    def create_zero_shot_record(self, widths: Sequence[int]) -> TextFeatureRecord:
        """Return an untrained model's record: the first stream of equal dimension shares the space.

        Raises:
            InputError: No stream has the encoder's dimension.
        """
        (feature,) = self.encode([_ZERO_SHOT_PROBE_SENTENCE])
        if (dim := len(feature.read_sentence_vector())) not in widths:
            raise InputError(
                f"text_encoder={self.name} has dimension {dim}; expected one of widths={widths}. "
                "Pass the model that extracted the features, or train a projection with fit."
            )
        offset = sum(widths[: widths.index(dim)])
        return self.add_to_record(
            TextFeatureRecord(dim, offset).add_probe(_ZERO_SHOT_PROBE_SENTENCE, feature)
        )

    def add_to_record(self, record: TextFeatureRecord) -> TextFeatureRecord:
        return attrs.evolve(record, encoder=self.name, is_encoder_saved=self.is_serializable)

    def verify_record(self, record: TextFeatureRecord) -> None:
        """Raise InputError unless this encoder reproduces the training features' embedding."""
        actual = self.encode([record.probe_sentence])[0].read_sentence_vector().astype(np.float64)
        expected = np.array(record.probe)
        if len(actual) != len(expected):
            mismatch_description = f"has dimension {len(actual)}; expected {len(expected)}"
        elif np.linalg.norm(actual - expected) > _MAX_PROBE_ERROR * np.linalg.norm(expected):
            mismatch_description = f"embeds {record.probe_sentence!r} differently than in training"
        else:
            return
        raise InputError(
            f"text_encoder={self.name} {mismatch_description}. Pass the encoder that computed "
            f"the training features{f', {record.encoder}' if record.encoder else ''}."
        )

    def save(self, directory: Path) -> None:
        """Write a serializable encoder to `directory`, atomically."""
        directory.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(
                dir=directory.parent, prefix=".encoder-"
            ) as staging_directory,
            loading_pretrained(f"text encoder {self.name}", "text"),
        ):
            self._encoder.save(str(Path(staging_directory, "model")), create_model_card=False)
            shutil.rmtree(directory, ignore_errors=True)
            Path(staging_directory, "model").rename(directory)


def _is_in_sentence_transformers(module_name: str) -> bool:
    return module_name.startswith("sentence_transformers.")


@contextlib.contextmanager
def _use_eval_mode(encoder: object) -> Iterator[None]:
    modules = list(encoder.modules()) if isinstance(encoder, nn.Module) else []
    training_modules = [module for module in modules if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True


def _get_encoder_directory(model_directory: Path, record: TextFeatureRecord) -> Path:
    return model_directory / _DIRECTORY_SCHEME.format_name(repr(record.probe))


@contextlib.contextmanager
def save_custom_encoder(
    model_directory: Path,
    record: TextFeatureRecord | None,
    encoder: CustomEncoder | None,
    include_encoder: bool = False,
) -> Iterator[None]:
    """Save a `SentenceTransformer` on entry, and delete the replaced model's on exit.

    Raises:
        InputError: `include_encoder` is set, but the encoder cannot be saved.
    """
    directory = None
    if record and encoder and record.is_required:
        if record.is_encoder_saved and encoder.is_serializable:
            encoder.save(directory := _get_encoder_directory(model_directory, record))
        elif include_encoder:
            raise InputError(
                f"include_encoder=True cannot save text_encoder={encoder.name}. Train with a "
                "model's name or a SentenceTransformer, or omit include_encoder and pass the "
                "object to Grounder.load."
            )
    yield
    _DIRECTORY_SCHEME.remove_stale_copies(model_directory, directory)


def load_custom_encoder(
    model_directory: Path, record: TextFeatureRecord | None, text_encoder: Any
) -> CustomEncoder | None:
    """Return the encoder that computes a saved model's text features, or None if it has none.

    Args:
        text_encoder: The argument of `Grounder.load`. An object overrides the saved encoder.

    Raises:
        InputError: The encoder is unavailable or differs from the one in training, or the model
            has no text features.
    """
    is_provided = is_custom_encoder(text_encoder)
    if record is None and is_provided:
        raise InputError(
            f"text_encoder is a {type(text_encoder).__name__}, but the model was not trained with "
            "text features or such an object. Omit text_encoder, or pass its encoder's path."
        )
    if record is None or not record.is_required or not (is_provided or record.encoder):
        return None
    if not is_provided:
        if not record.is_encoder_saved:
            raise InputError(
                f"the model was trained with text_encoder={record.encoder}, a Python object that "
                "cannot be saved. Pass it again: Grounder.load(path, text_encoder=...)."
            )
        text_encoder = _load_sentence_transformer(_get_encoder_directory(model_directory, record))
    encoder = CustomEncoder.from_object(text_encoder)
    encoder.verify_record(record)
    return encoder


def _load_sentence_transformer(directory: Path) -> Any:
    """Load a saved `SentenceTransformer`, without pickles or third-party classes."""
    if not (modules_path := directory / "modules.json").is_file():
        raise InputError(
            f"{modules_path} does not exist. Copy the complete model directory, or pass the "
            "SentenceTransformer as Grounder.load(path, text_encoder=...)."
        )
    class_names = [module["type"] for module in json.loads(modules_path.read_bytes())]
    if not all(map(_is_in_sentence_transformers, class_names)) or any(directory.rglob("*.bin")):
        raise InputError(
            f"{directory} contains a pickle or a third-party module, which could run code. Copy "
            "the model directory again."
        )
    with loading_pretrained(f"text encoder {directory}", "text"), fork_seeded_rng("load"):
        return optional_module("sentence_transformers", "text").SentenceTransformer(
            str(directory), device="cpu", trust_remote_code=False, local_files_only=True
        )
