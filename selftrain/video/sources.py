"""Change detection for source files."""

import hashlib
from pathlib import Path

import attrs

from selftrain.video.container import open_file


@attrs.frozen
class FileFingerprint:
    """Identifies a file's contents. The field names are keys of a store's `source` attribute.

    Attributes:
        path: The resolved path.
        stamp: The stat signature, "SIZE MTIME_NS CTIME_NS".
        digest: The SHA-256 of the contents, in hexadecimal.
    """

    path: str
    stamp: str
    digest: str

    @property
    def size(self) -> int:
        """The file size in bytes."""
        return int(self.stamp.partition(" ")[0])


def compute_fingerprint(path: Path, previous: FileFingerprint | None = None) -> FileFingerprint:
    """Hash a file, unless its resolved path and stat signature are those of `previous`."""
    with open_file(path) as file:
        resolved_path, stamp = str(path.resolve()), _get_stat_signature(path)
        if previous and (previous.path, previous.stamp) == (resolved_path, stamp):
            return previous
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return FileFingerprint(resolved_path, stamp, digest)


def _get_stat_signature(path: Path) -> str:
    file_stat = path.stat()
    return f"{file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"
