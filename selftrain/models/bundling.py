"""A copy of a pretrained encoder inside a saved model's directory, for offline prediction."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from selftrain.data.encoder_directory import EncoderDirectoryScheme
from selftrain.errors import InputError
from selftrain.utils.filesystem import write_atomically
from selftrain.utils.pretrained import MODULES_FILE, PretrainedModel
from selftrain.utils.registry import loading_pretrained

BUNDLE_KEY = "included_encoder"  # in model.json

_DIRECTORY_SCHEME = EncoderDirectoryScheme("encoder-")
# A local encoder's directory may also hold pickles, logs and other models.
_FILE_PATTERNS = (
    *("*.safetensors", "*.json", "*.txt", "vocab.*", "*.model", "*.spm", "*.codes", "*.jinja"),
    *("LICENSE*", "NOTICE*"),
)


def is_bundled(encoder: PretrainedModel | None) -> bool:
    """Return whether `encoder` is the copy inside some saved model."""
    return bool(
        encoder and encoder.is_local and _DIRECTORY_SCHEME.matches_path(Path(encoder.name).parent)
    )


@contextlib.contextmanager
def bundle_encoder(
    model_directory: Path, encoder: PretrainedModel | None
) -> Iterator[dict[str, Any]]:
    """Copy `encoder` on entry, and delete the replaced model's copy on exit.

    Yields:
        The entries that model.json needs. Without an encoder there are none.

    Raises:
        InputError: The encoder is unavailable, or the copy cannot be written.
    """
    if encoder is None:
        relative_path = None
        yield {}
    else:
        relative_path = _get_relative_path(encoder)
        digest = _copy_encoder(encoder, (model_directory / relative_path).absolute())
        yield {BUNDLE_KEY: {"directory": relative_path.as_posix(), "digest": digest}}
    current_copy = relative_path and model_directory / relative_path.parent
    _DIRECTORY_SCHEME.remove_stale_copies(model_directory, current_copy)


def _get_relative_path(encoder: PretrainedModel) -> Path:
    path = Path(encoder.repository)
    if is_bundled(encoder):
        return Path(path.parent.name, path.name)
    version = encoder.revision or encoder.digest or encoder.name
    return Path(_DIRECTORY_SCHEME.format_name(version), path.name)


def _copy_encoder(encoder: PretrainedModel, target: Path) -> str | None:
    """Copy the files that loading reads to `target`, and return their digest."""
    with loading_pretrained(f"text encoder {encoder.name}", "text"):
        source = encoder.fetch_directory("tokenizer*.json")
        paths = _list_encoder_files(source)
    for path in paths if target.resolve() != source.resolve() else ():
        with write_atomically(target / path.relative_to(source)) as temporary_path:
            shutil.copyfile(path, temporary_path)  # it follows the Hub cache's symbolic links
    return PretrainedModel.from_name(target).digest


def _list_encoder_files(directory: Path) -> set[Path]:
    paths = {path for pattern in _FILE_PATTERNS for path in directory.glob(pattern)}
    if (directory / MODULES_FILE).is_file():
        modules = json.loads((directory / MODULES_FILE).read_bytes())
        for module_directory in (
            directory / module["path"] for module in modules if module["path"]
        ):
            if not module_directory.resolve().is_relative_to(directory.resolve()):
                raise ValueError(f"{MODULES_FILE} refers to {module_directory}, outside the model.")
            paths.update(*map(module_directory.rglob, _FILE_PATTERNS))
    return set(filter(Path.is_file, paths))


def use_bundled_encoder(description: Mapping[str, Any], model_directory: Path) -> dict[str, Any]:
    """Return a model.json `description` whose encoder is the included copy, if there is one."""
    if not (bundle := description.get(BUNDLE_KEY)):
        return dict(description)
    directory = (model_directory / bundle["directory"]).resolve()
    encoder = PretrainedModel.from_name(directory)
    if encoder.digest != bundle["digest"]:
        raise InputError(
            f"The included text encoder {directory} is missing, incomplete or modified. Copy the "
            "full model directory again, or pass the encoder as --text-encoder (text_encoder=)."
        )
    encoder_record = description["provenance"]["encoder"] | {
        "revision": None,
        "digest": encoder.digest,
    }
    return {
        **description,
        "encoders": [encoder.name, *description["encoders"][1:]],
        "provenance": description["provenance"] | {"encoder": encoder_record},
    }
