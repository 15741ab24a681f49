"""The HDF5 store of `extract`. It is replaced atomically: an interrupted write would corrupt it.

Each finished video is first saved as a single-video part file in a hidden directory next to the
store. `merge_part_files` adds the parts to a copy of the store and renames it over the original.
"""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import attrs
import h5py
import numpy as np

from selftrain.errors import InputError
from selftrain.io.features.hdf5 import SPEECH_GROUP, read_attribute, read_video_id, walk_arrays
from selftrain.utils.filesystem import acquire_lock, write_atomically
from selftrain.video.encoding import EncodedVideo
from selftrain.video.extractor import describe_record_differences
from selftrain.video.sources import FileFingerprint
from selftrain.video.subtitles import Cue

IMAGE_GROUP = "/"
_READ_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError)


@attrs.frozen
class VideoEntry:
    """The metadata of one stored array.

    Attributes:
        source_fingerprint: The video file, or in the speech modality the subtitle file.
        is_moved: Whether the file now has another id. This id stays readable, but is not listed.
        is_sdr: False if written before HDR frames were tone-mapped.
    """

    dataset_name: str
    source_fingerprint: FileFingerprint
    is_moved: bool = False
    is_sdr: bool = True


class ExtractionStore:
    """One modality of a store: the features of one encoder. Hold `lock_store` while using it.

    Args:
        group_name: `IMAGE_GROUP` or `SPEECH_GROUP`.

    Attributes:
        entries: The merged videos by id. Pending changes are not reflected.

    Raises:
        InputError: An existing store or part file is unreadable, or incompatible with
            `extractor_record`.
    """

    def __init__(
        self, path: Path, extractor_record: Mapping[str, Any], group_name: str = IMAGE_GROUP
    ) -> None:
        self.path, self.extractor_record, self._group_name = path, extractor_record, group_name
        self._parts_directory = _get_parts_directory(path, group_name)
        self._entry_updates: dict[str, VideoEntry | None] = {}
        self.reload_entries()
        for part_path in self._parts_directory.glob("*.h5"):
            self._read_compatible_entries(part_path)

    def reload_entries(self) -> None:
        self.entries = self._read_compatible_entries(self.path) if self.path.exists() else {}

    def get_source_paths(self) -> dict[str, Path]:
        return {
            video_id: Path(entry.source_fingerprint.path)
            for video_id, entry in self.entries.items()
        }

    def read_video(self, video_id: str) -> EncodedVideo:
        return self._read_entry(self.path, self.entries[video_id])

    def add_video(self, video_id: str, encoded_video: EncodedVideo) -> None:
        """Write the video to a part file, which persists if the process is killed."""
        part_path = self._parts_directory / f"{_hash_video_id(video_id)}.h5"
        with self._open_for_writing(part_path) as group:
            _write_video(group, video_id, encoded_video)

    def update_entry(self, video_id: str, entry: VideoEntry | None) -> None:
        """At the next merge, replace a video's metadata, or delete it if `entry` is None."""
        if entry != self.entries.get(video_id):
            self._entry_updates[video_id] = entry

    def merge_part_files(self) -> None:
        """Apply the entry updates and the part files to the store, and delete the part files."""
        part_paths = sorted(self._parts_directory.glob("*.h5"))
        if part_paths or self._entry_updates:
            with self._open_for_writing(self.path, copy_existing=self.path.exists()) as group:
                self._apply_changes(group, part_paths)
            self._entry_updates = {}
            self.reload_entries()
        shutil.rmtree(self._parts_directory, ignore_errors=True)

    def _apply_changes(self, group: Any, part_paths: list[Path]) -> None:
        for video_id, updated_entry in self._entry_updates.items():
            if updated_entry is None:
                del group[self.entries[video_id].dataset_name]
            else:
                _write_source_fingerprint(
                    group[updated_entry.dataset_name],
                    updated_entry.source_fingerprint,
                    updated_entry.is_moved,
                )
        replaced_ids = set()
        for part_path in part_paths:
            for video_id, entry in self._read_compatible_entries(part_path).items():
                if previous_entry := self.entries.get(video_id):
                    del group[previous_entry.dataset_name]
                    if previous_entry.source_fingerprint.digest != entry.source_fingerprint.digest:
                        replaced_ids.add(video_id)
                _write_video(group, video_id, self._read_entry(part_path, entry))
        # A replaced video's speech belongs to its previous content.
        if replaced_ids and isinstance(speech_group := group.get(SPEECH_GROUP), h5py.Group):
            for video_id, entry in _read_entries(speech_group).items():
                if video_id in replaced_ids:
                    del speech_group[entry.dataset_name]

    def _read_entry(self, path: Path, entry: VideoEntry) -> EncodedVideo:
        with h5py.File(path, "r") as file:
            dataset = file[self._group_name][entry.dataset_name]
            cues = [Cue(*cue) for cue in json.loads(read_attribute(dataset.id, "cues") or "[]")]
            return EncodedVideo(
                dataset[()], float(dataset.attrs["duration"]), entry.source_fingerprint, cues
            )

    @contextlib.contextmanager
    def _open_for_writing(self, path: Path, copy_existing: bool = False) -> Iterator[Any]:
        with write_atomically(path) as temporary_path:
            if copy_existing:
                shutil.copy(path, temporary_path)
            # Write through a Python file object, so that a full disk raises OSError.
            with (
                temporary_path.open("r+b" if copy_existing else "w+b") as raw_file,
                h5py.File(raw_file, "r+" if copy_existing else "w") as file,
            ):
                group = file.require_group(self._group_name)
                group.attrs["selftrain"] = _to_fixed_string(json.dumps(self.extractor_record))
                yield group

    def _read_compatible_entries(self, path: Path) -> dict[str, VideoEntry]:
        location = (
            path if path == self.path else f"{self._parts_directory} (an unfinished extraction)"
        )
        try:
            with h5py.File(path, "r") as file:
                records = _read_extractor_records(file)
                if self._group_name not in records:
                    return {}
                record, entries = records[self._group_name], _read_entries(file[self._group_name])
        except _READ_ERRORS as error:
            raise InputError(
                f"{location} was not written by `selftrain extract`, or cannot be read. It was "
                "not modified. Choose another --out."
            ) from error
        if mismatch := describe_record_differences(record, self.extractor_record):
            is_version_mismatch = mismatch.startswith(("version=", "revision="))
            hint = "Use the same model files" if is_version_mismatch else "Omit those options"
            raise InputError(
                f"{location} was extracted with {mismatch}. It was not modified. {hint} to "
                "continue with its settings, or choose another --out."
            )
        # An existing store keeps its record, which checkpoints compare.
        self.extractor_record = record
        return entries


def read_stored_extractor_record(
    path: Path, group_name: str = IMAGE_GROUP
) -> dict[str, Any] | None:
    """Return a modality's extractor record from a store or its unfinished extraction, or None."""
    for hdf5_path in (path, next(_get_parts_directory(path, group_name).glob("*.h5"), path)):
        # `ExtractionStore` reports a file that exists and is unreadable.
        with contextlib.suppress(*_READ_ERRORS), h5py.File(hdf5_path, "r") as file:
            return _read_extractor_records(file)[group_name]
    return None


def _read_extractor_records(file: Any) -> dict[str, dict[str, Any]]:
    """Return the record of each modality by group name. Raise KeyError if there is none."""
    records = {
        name: dict(json.loads(record))
        for name in (IMAGE_GROUP, SPEECH_GROUP)
        if name in file and (record := read_attribute(file[name].id, "selftrain"))
    }
    if not records:
        raise KeyError("selftrain")
    return records


def _read_entries(group: Any) -> dict[str, VideoEntry]:
    return {
        read_video_id(array) or name.decode(): VideoEntry(
            name.decode(),
            FileFingerprint(**json.loads(fingerprint_json)),
            is_moved=bool(read_attribute(array, "moved")),
            is_sdr=bool(read_attribute(array, "sdr")),
        )
        for name, array in walk_arrays(group.id, "The store")
        if (fingerprint_json := read_attribute(array, "source"))
    }


def _get_parts_directory(path: Path, group_name: str) -> Path:
    return path.with_name(f".{path.name}{group_name.strip('/')}.parts")


def lock_store(path: Path, *, wait: bool) -> contextlib.AbstractContextManager[None]:
    """Acquire the store's inter-process write lock. If it is held, block (`wait`) or raise."""
    return acquire_lock(path.with_name(f".{path.name}.lock"), path, "extraction", wait=wait)


def _to_fixed_string(value: str) -> np.bytes_:
    """Encode a fixed-length string, the only string type that `read_attribute` accepts."""
    return np.bytes_(value.encode())


def _hash_video_id(video_id: str) -> str:
    return hashlib.sha256(video_id.encode()).hexdigest()[:32]


def _write_video(group: Any, video_id: str, encoded_video: EncodedVideo) -> None:
    # The ids "a" and "a/b" conflict as HDF5 paths: "a" is either a dataset or a group.
    parent_groups = PurePosixPath(video_id).parents[:-1]
    is_valid_dataset_name = PurePosixPath(video_id).name not in ("", SPEECH_GROUP) and not (
        any(isinstance(group.get(str(parent)), h5py.Dataset) for parent in parent_groups)
        or video_id in group
    )
    dataset = group.create_dataset(
        video_id if is_valid_dataset_name else _hash_video_id(video_id),
        data=encoded_video.features,
        track_order=bool(encoded_video.cues),  # removes the limit of 64 KiB on attributes
    )
    dataset.attrs["duration"] = encoded_video.duration
    dataset.attrs["sdr"] = 1
    _write_source_fingerprint(dataset, encoded_video.source_fingerprint, is_moved=False)
    if not is_valid_dataset_name:
        dataset.attrs["id"] = _to_fixed_string(video_id)
    if encoded_video.cues:
        dataset.attrs["cues"] = _to_fixed_string(json.dumps(encoded_video.cues))


def _write_source_fingerprint(dataset: Any, fingerprint: FileFingerprint, is_moved: bool) -> None:
    dataset.attrs["source"] = _to_fixed_string(json.dumps(attrs.asdict(fingerprint)))
    dataset.attrs["moved"] = int(is_moved)
