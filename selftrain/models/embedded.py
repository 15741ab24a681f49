"""The saved model that a checkpoint embeds, so that an unfinished run can predict."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import safetensors

from selftrain.errors import InputError

CHECKPOINT_FILE = "checkpoint.safetensors"
PREVIOUS_CHECKPOINT_FILE = "checkpoint.previous.safetensors"


def find_checkpoint_file(path: Path) -> Path | None:
    """Return `path` if it is a checkpoint file, or the latest checkpoint of an unfinished run."""
    if path.is_file():
        return path if path.name.startswith("checkpoint") or _is_checkpoint(path) else None
    for checkpoint_path in (path / CHECKPOINT_FILE, path / PREVIOUS_CHECKPOINT_FILE):
        if checkpoint_path.is_file():
            warnings.warn(
                f"The run in {path} is unfinished, so the model is loaded from "
                f"{checkpoint_path.name}. --resume (resume=True) finishes the run.",
                stacklevel=4,
            )
            return checkpoint_path
    return None


def _is_checkpoint(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {"json", "sha256"} <= set(file.keys())
    except safetensors.SafetensorError:
        return False


def read_embedded_files(path: Path, names: Sequence[str]) -> list[bytes]:
    """Return the content of the files `names`, which the checkpoint stores as uint8 tensors."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if set(names) <= set(file.keys()):
                return [file.get_tensor(name).tobytes() for name in names]
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is corrupted ({str(error)[:200]}). Load {PREVIOUS_CHECKPOINT_FILE}, or "
            "finish the run with --resume (resume=True)."
        ) from error
    raise InputError(
        f"{path} contains no saved model: it is a first_stage file or a checkpoint of release "
        "0.1.0. Finish the run with --resume (resume=True)."
    )
