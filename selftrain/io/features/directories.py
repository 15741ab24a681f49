"""Feature stores of NumPy, PyTorch or per-video HDF5 files. Loading never executes code."""

import os
import pickle
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from selftrain.errors import InputError
from selftrain.io.features import arrays
from selftrain.io.features.arrays import (
    MAX_VALUES,
    Frames,
    KeySelector,
    convert_to_frames,
    select_feature_key,
)
from selftrain.io.features.hdf5 import read_hdf5_file
from selftrain.io.features.store import FeatureStore, FileStore, wrap_decoding_errors
from selftrain.io.text_files import format_examples


def _read_array(file: IO[bytes], stored_bytes: int, name: str) -> Any:
    """Read one .npy stream, validating its header before allocating memory."""
    major_version, _ = npy.read_magic(file)
    shape, _, dtype = (
        npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
    )(file)
    arrays.validate_header(shape, dtype, stored_bytes, name)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_npy(path: Path, _: KeySelector) -> Any:
    with path.open("rb") as file:
        return _read_array(file, path.stat().st_size, str(path))


def _list_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {member.filename.removesuffix(".npy"): member for member in archive.infolist()}


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> Any:
    # Python decompresses the other methods without a size limit, and NumPy never writes them.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(
            f"{name} uses ZIP compression method {member.compress_type}, but expected stored (0) "
            "or deflate (8). Save it with numpy.savez or numpy.savez_compressed."
        )
    stored_bytes = min(member.compress_size, Path(str(archive.filename)).stat().st_size)
    arrays.check_compression_ratio(member.file_size, stored_bytes, name)
    with archive.open(member) as file:
        return _read_array(file, stored_bytes, name)


def _read_npz(path: Path, select_key: KeySelector) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = _list_members(archive)
        return _read_member(archive, members[select_key(members, str(path))], str(path))


def _read_pt(path: Path, select_key: KeySelector) -> Any:
    import torch

    name, stored_bytes = str(path), path.stat().st_size
    if stored_bytes > 8 * MAX_VALUES:
        raise InputError(
            f"{name} has {stored_bytes:,} bytes, above the limit of {8 * MAX_VALUES:,} "
            f"({MAX_VALUES:,} values). Split the video."
        )
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            unpacked_bytes = sum(member.file_size for member in archive.infolist())
        arrays.check_compression_ratio(unpacked_bytes, stored_bytes, name)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # Suppress torch's message, which suggests disabling weights_only.
        raise InputError(
            f"{name} is corrupted or contains pickled objects other than tensors, which could run "
            "code and are not loaded. Save a plain tensor with torch.save, or an array with "
            "numpy.save."
        ) from None
    if isinstance(content, Mapping):
        content = content[select_key(content, name)]
    if not isinstance(content, torch.Tensor):
        raise InputError(
            f"{name} contains a {type(content).__name__}, but expected a tensor. Save one (T, D) "
            "tensor."
        )
    arrays.validate_header(content.shape, np.dtype(np.float32), stored_bytes, name)
    return content


READERS_BY_SUFFIX: dict[str, Callable[[Path, KeySelector], Any]] = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".pt": _read_pt,
    ".pth": _read_pt,
    ".h5": read_hdf5_file,
    ".hdf5": read_hdf5_file,
}


class DirectoryStore(FeatureStore):
    """One file per video, such as `<id>.npy`. Only ids in the directory listing become paths."""

    def __init__(self, directory: Path) -> None:
        self.name = str(directory)
        self._directory = directory.absolute()
        suffixes: dict[str, tuple[str, ...]] = {}
        for parent, _, names in os.walk(self._directory):
            subdirectory = Path(parent).relative_to(self._directory).as_posix()
            for name in names:
                stem, dot, suffix = name.rpartition(".")
                # macOS writes a ._ metadata file next to each file that it copies.
                if stem and dot + suffix.lower() in READERS_BY_SUFFIX and not name.startswith("._"):
                    key = stem if subdirectory == "." else f"{subdirectory}/{stem}"
                    suffixes[key] = (*suffixes.get(key, ()), dot + suffix)
        self._entries_by_key = dict(sorted(suffixes.items()))

    def read(self, key: str) -> Frames:
        array = self.read_array(key, select_feature_key)
        return convert_to_frames(array, str(self._directory / (key + self._entries_by_key[key][0])))

    def read_array(self, key: str, select_key: KeySelector) -> Any:
        suffix, *extra_suffixes = suffixes = self._entries_by_key[key]
        if extra_suffixes:
            files = format_examples(sorted(key + suffix for suffix in suffixes))
            raise InputError(
                f"{self.format_location(key)} is ambiguous: it matches {files}. Keep only one file."
            )
        path = self._directory / (key + suffix)
        if not path.is_file():
            raise InputError(
                f"{path} is a broken link or not a regular file. Restore the feature file."
            )
        with wrap_decoding_errors(str(path)):
            return READERS_BY_SUFFIX[suffix.lower()](path, select_key)


class ArchiveStore(FileStore):
    """One .npz file with an array under each id."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with wrap_decoding_errors(self.name):
            self._entries_by_key = _list_members(self._get_file())

    def _open_file(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self._path)

    def read_array(self, key: str, select_key: KeySelector) -> Any:
        with wrap_decoding_errors(location := self.format_location(key)):
            return _read_member(self._get_file(), self._entries_by_key[key], location)
