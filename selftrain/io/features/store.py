"""The interface of a store: one stream of features, with an array for each video."""

import abc
import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from selftrain.errors import InputError, SelftrainError
from selftrain.io.features.arrays import Frames, KeySelector, convert_to_frames, select_feature_key
from selftrain.io.text_files import format_value


class FeatureStore(abc.ABC):
    """One feature stream, with one array per video. Keys are the video ids exactly as stored."""

    name: str
    extractor_record: dict[str, Any] | None = None
    key_name = "video"  # what a key identifies, for error messages

    # A subclass that does not set it must override `__iter__` and `__contains__`.
    _entries_by_key: Mapping[str, Any]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries_by_key)

    def __contains__(self, key: str) -> bool:
        return key in self._entries_by_key

    def read(self, key: str) -> Frames:
        """Return (T, D) float32 frames that the caller may modify."""
        array = self.read_array(key, select_feature_key)
        return convert_to_frames(array, self.format_location(key))

    @abc.abstractmethod
    def read_array(self, key: str, select_key: KeySelector) -> Any:
        """Return the unconverted array or tensor, which may be 1-D. Do not modify it."""

    def read_row_count(self, key: str) -> int | None:
        """Return T from the array's header, or None if that requires reading the array."""
        return None

    def read_duration(self, key: str) -> float | None:
        """Return the duration in seconds that `extract` recorded, or None."""
        return None

    def read_source_path(self, key: str) -> Path | None:
        """Return the video file's path that `extract` recorded, or None."""
        return None

    def list_videos(self) -> list[str]:
        """Return one key for each video, without aliases."""
        return list(self)

    def format_location(self, key: str) -> str:
        return f"{self.name}, {self.key_name} {format_value(key)}"


class _FileHandle:
    """One process's file handle. Slots and `__reduce__` exclude it from hashes and pickles."""

    __slots__ = ("file", "pid")

    def __init__(self, pid: int | None = None, file: Any = None) -> None:
        self.pid, self.file = pid, file

    def __reduce__(self) -> tuple[Any, ...]:
        return _FileHandle, ()


class FileStore(FeatureStore):
    """A store in one file, which stays open."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        self._handle = _FileHandle()

    @abc.abstractmethod
    def _open_file(self) -> Any: ...

    def _get_file(self) -> Any:
        if self._handle.pid != os.getpid():  # a forked worker must not reuse the parent's handle
            self._handle = _FileHandle(os.getpid(), self._open_file())
        return self._handle.file


@contextlib.contextmanager
def wrap_decoding_errors(location: str) -> Iterator[None]:
    """Convert any exception that a decoder raises on a corrupted file to InputError."""
    try:
        yield
    except SelftrainError:
        raise
    except Exception as error:  # h5py, zipfile, NumPy and torch share no exception class
        raise InputError(
            f"{location} could not be read ({str(error)[:200] or type(error).__name__}). It may be "
            "corrupted or truncated: copy or extract it again."
        ) from error


class MemoryStore(FeatureStore):
    """A mapping from ids to arrays or tensors."""

    def __init__(self, arrays: Mapping[Any, Any]) -> None:
        self.name = "the arrays"
        self._arrays = arrays
        self._entries_by_key = {str(key): key for key in arrays}
        if len(self._entries_by_key) < len(arrays):
            raise InputError(
                f"features has {len(arrays):,} keys but only {len(self._entries_by_key):,} "
                "distinct ones after conversion to str. Use unique strings as video ids."
            )

    def read(self, key: str) -> Frames:
        return super().read(key).copy()

    def read_array(self, key: str, select_key: KeySelector) -> Any:
        return self._arrays[self._entries_by_key[key]]
