"""The subdirectory of a saved model that contains a copy of its text encoder."""

import hashlib
import shutil
from pathlib import Path

import attrs

_DIGEST_LENGTH = 12


@attrs.frozen
class EncoderDirectoryScheme:
    """Names a copy by its version, so that an interrupted save leaves the previous model's copy."""

    prefix: str

    def format_name(self, version: str) -> str:
        return self.prefix + hashlib.sha256(version.encode()).hexdigest()[:_DIGEST_LENGTH]

    def matches_path(self, path: Path) -> bool:
        return path.match(self.prefix + "[0-9a-f]" * _DIGEST_LENGTH)

    def remove_stale_copies(self, model_directory: Path, current_copy: Path | None) -> None:
        """Delete every copy except `current_copy`. Call it after the new model is written."""
        for path in model_directory.iterdir():
            if self.matches_path(path) and path != current_copy:
                shutil.rmtree(path, ignore_errors=True)
