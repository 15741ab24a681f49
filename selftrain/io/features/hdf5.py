"""HDF5 files, flat or nested, read without following references to other files.

h5py's low-level interface is used because it opens a small array several times faster.
"""

import contextlib
import json
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t

from selftrain.errors import InputError
from selftrain.io.features import arrays
from selftrain.io.features.arrays import (
    KeySelector,
    parse_frame_shape,
    select_feature_key,
)
from selftrain.io.features.store import FileStore, wrap_decoding_errors
from selftrain.io.text_files import MAX_NESTING, format_value

MAX_SOFT_LINKS = 8
SPEECH_GROUP = ".speech"  # in a store from `extract`, whose image modality is the root group


def _create_external_data_error(location: str) -> InputError:
    return InputError(
        f"{location} points to data in another file, which is not followed. Copy the array itself "
        "into this file."
    )


def _resolve_path(group: Any, path: bytes, location: str) -> Any:
    """Return the object at `path`, or None. Each link is checked before it is followed."""
    parts, link_count = path.split(b"/")[::-1], 0
    while parts:
        if (part := parts.pop()) in (b"", b"."):
            continue
        if not isinstance(group, h5g.GroupID) or not group.links.exists(part):
            return None
        link_type = group.links.get_info(part).type
        if link_type == h5l.TYPE_HARD:
            group = h5o.open(group, part)
        elif link_type != h5l.TYPE_SOFT:
            raise _create_external_data_error(location)
        elif (link_count := link_count + 1) > MAX_SOFT_LINKS:
            raise InputError(
                f"{location} has a soft link cycle, or a chain of more than {MAX_SOFT_LINKS} "
                "links. Replace the link with the array."
            )
        else:
            target = group.links.get_val(part)
            parts += target.split(b"/")[::-1]
            group = h5o.open(group, b"/") if target.startswith(b"/") else group
    return group


def _list_members(group: Any) -> list[bytes]:
    # One pass: a group's iterator restarts from the first link for every name.
    names: list[bytes] = []
    group.links.iterate(names.append)
    return names


def walk_arrays(root: Any, location: str) -> Iterator[tuple[bytes, Any]]:
    """Yield every dataset with its path, following only hard links, each at most once.

    Paths are relative to the group `root`. Its member `SPEECH_GROUP` is skipped.
    """
    pending_prefixes, visited_addresses = [b""], set()
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        if prefix.count(b"/") > MAX_NESTING:
            raise InputError(
                f"{location} nests groups above the limit of {MAX_NESTING} levels. Flatten the "
                "hierarchy."
            )
        group = h5o.open(root, prefix or b".")
        for member in _list_members(group):
            if prefix + member == SPEECH_GROUP.encode():
                continue
            if (link := group.links.get_info(member)).type == h5l.TYPE_HARD:
                if isinstance(node := h5o.open(group, member), h5d.DatasetID):
                    yield prefix + member, node
                elif isinstance(node, h5g.GroupID) and link.u not in visited_addresses:
                    visited_addresses.add(link.u)
                    pending_prefixes.append(prefix + member + b"/")


def _get_dataset(
    node: Any, location: str, select_key: KeySelector = select_feature_key
) -> tuple[Any, Any]:
    """Return a dataset, or the one with a group's features, and its creation property list."""
    if isinstance(node, h5g.GroupID):
        members = {os.fsdecode(member): member for member in _list_members(node)}
        node = _resolve_path(node, members[select_key(members, location)], location)
    if not isinstance(node, h5d.DatasetID):
        raise InputError(f"{location} is not an HDF5 dataset. Store one (T, D) array per video.")
    creation_properties = node.get_create_plist()
    # Checked first, since even reading the shape of a virtual dataset can open other files.
    if creation_properties.get_layout() == h5d.VIRTUAL or creation_properties.get_external_count():
        raise _create_external_data_error(location)
    return node, creation_properties


def _is_video_group(group: Any, location: str) -> bool:
    """Return whether `group` holds one video's features, and not a directory of videos."""
    try:
        _get_dataset(group, location)
    except InputError:
        return False
    return True


def _read_node_array(node: Any, location: str, select_key: KeySelector) -> Any:
    node, creation_properties = _get_dataset(node, location, select_key)
    shape, dtype = node.shape or (), node.dtype
    chunk_shape = (
        creation_properties.get_chunk() if creation_properties.get_layout() == h5d.CHUNKED else (0,)
    )
    arrays.validate_header(shape, dtype, node.get_storage_size(), location, chunk_shape)
    array = np.empty(shape, dtype)
    node.read(h5s.ALL, h5s.ALL, array)
    return array


def read_hdf5_file(path: Path, select_key: KeySelector) -> Any:
    """Read a file that holds one video."""
    with h5py.File(path, "r") as file:
        return _read_node_array(h5o.open(file.id, b"/"), str(path), select_key)


class Hdf5Store(FileStore):
    """`file[id]` is an array, or a group with one such as `c3d_features`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._renamed_paths: dict[str, bytes] | None = None
        with wrap_decoding_errors(self.name):
            record = read_attribute(self._get_root(), "selftrain")
            self.extractor_record = None if record is None else dict(json.loads(record))

    def _open_file(self) -> tuple[Any, Any]:
        file = h5py.File(self._path, "r")
        return file, h5o.open(file.id, b"/")

    def get_speech_group(self) -> Any:
        """Return the group of the speech modality, or None if `extract` wrote none."""
        with wrap_decoding_errors(self.name):
            group = _resolve_path(self._get_root(), SPEECH_GROUP.encode(), self.name)
            return group if group is not None and read_attribute(group, "selftrain") else None

    def _get_root(self) -> Any:
        return self._get_file()[1]

    def _get_node(self, key: str) -> Any:
        root, location = self._get_root(), self.format_location(key)
        key_bytes = key.encode(errors="surrogatepass")
        # HDF5 would normalize an id such as 'a//b' or './a' to another video's.
        is_literal = "\0" not in key and {"", "."}.isdisjoint(key.split("/"))
        node = _resolve_path(root, key_bytes, location) if is_literal else None
        if self.extractor_record is None or (
            isinstance(node, h5d.DatasetID) and read_video_id(node) is None
        ):
            return node
        path = self._get_renamed_paths().get(key)
        return None if path is None else _resolve_path(root, path, location)

    def _get_renamed_paths(self) -> dict[str, bytes]:
        """Return the paths of the extracted videos whose ids are not valid HDF5 names."""
        if self._renamed_paths is None:
            datasets = walk_arrays(self._get_root(), self.name)
            self._renamed_paths = {
                key: path for path, node in datasets if (key := read_video_id(node))
            }
        return self._renamed_paths

    def __iter__(self) -> Iterator[str]:
        with wrap_decoding_errors(self.name):
            datasets = walk_arrays(self._get_root(), self.name)
            if self.extractor_record is not None:
                yield from (read_video_id(node) or os.fsdecode(path) for path, node in datasets)
            else:
                yield from map(os.fsdecode, _list_members(self._get_root()))
                yield from (os.fsdecode(path) for path, _ in datasets if b"/" in path)

    def list_videos(self) -> list[str]:
        with wrap_decoding_errors(self.name):
            root = self._get_root()
            if self.extractor_record is not None:
                return [
                    read_video_id(node) or os.fsdecode(path)
                    for path, node in walk_arrays(root, self.name)
                    if not read_attribute(node, "moved")
                ]
            videos: list[str] = []
            for member in _list_members(root):
                node = _resolve_path(root, member, self.name)
                if isinstance(node, h5g.GroupID) and not _is_video_group(node, self.name):
                    paths = (member + b"/" + path for path, _ in walk_arrays(node, self.name))
                    videos += map(os.fsdecode, paths)
                else:
                    videos.append(os.fsdecode(member))
            return videos

    def __contains__(self, key: str) -> bool:
        with wrap_decoding_errors(self.format_location(key)):
            return self._get_node(key) is not None

    def read_array(self, key: str, select_key: KeySelector) -> Any:
        with wrap_decoding_errors(location := self.format_location(key)):
            return _read_node_array(self._get_node(key), location, select_key)

    def read_row_count(self, key: str) -> int:
        with wrap_decoding_errors(location := self.format_location(key)):
            dataset, _ = _get_dataset(self._get_node(key), location)
            return parse_frame_shape(dataset.shape or (), location)[0]

    def read_duration(self, key: str) -> float | None:
        if self.extractor_record is None:  # in a third-party file, its unit is unknown
            return None
        with wrap_decoding_errors(location := self.format_location(key)):
            value = read_attribute(self._get_node(key), "duration")
            if value is not None and not 0 < float(value) < math.inf:
                raise InputError(
                    f"{location} has duration={format_value(value)}, but expected a finite number "
                    "> 0. Extract the video again."
                )
            return None if value is None else float(value)

    def read_source_path(self, key: str) -> Path | None:
        if self.extractor_record is None:
            return None
        with wrap_decoding_errors(self.format_location(key)):
            source = read_attribute(self._get_node(key), "source")
            if source is None:
                return None
            fingerprint = json.loads(source)
            path, size = Path(fingerprint["path"]), int(fingerprint["stamp"].partition(" ")[0])
        with contextlib.suppress(OSError):  # the reader of a missing file reports it
            if path.stat().st_size != size:
                warnings.warn(
                    f"{path} has changed since its features were extracted, so its results may "
                    "show other content. Run `selftrain extract` with --overwrite.",
                    stacklevel=2,
                )
        return path


def read_video_id(node: Any) -> str | None:
    """Return the `id` attribute, which `extract` writes if the id differs from the dataset path."""
    video = read_attribute(node, "id")
    return None if video is None else os.fsdecode(video)


def read_attribute(node: Any, name: str) -> Any:
    """Return a scalar number or fixed-length string attribute, or None if it is absent."""
    if not h5a.exists(node, name.encode()):
        return None
    attribute = h5a.open(node, name.encode())
    # HDF5 crashes on a corrupted type, and can loop forever on a corrupted string of variable
    # length.
    datatype = attribute.get_type()
    is_fixed_string = datatype.get_class() == h5t.STRING and not datatype.is_variable_str()
    if (
        not (is_fixed_string or datatype.get_class() in (h5t.FLOAT, h5t.INTEGER))
        or attribute.shape != ()
    ):
        raise ValueError(f"attribute {name!r} must be a scalar number or a fixed-length string")
    attribute.read(value := np.empty((), datatype.dtype))
    return value[()]
