"""Incremental updates of a store: which files are unchanged, moved, duplicated or new."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Mapping
from pathlib import Path

import attrs

from selftrain.errors import InputError
from selftrain.training.distributed import DistributedContext
from selftrain.video.container import is_hdr_video, require_file
from selftrain.video.encoding import EncodedVideo
from selftrain.video.sources import FileFingerprint, compute_fingerprint
from selftrain.video.store import ExtractionStore, VideoEntry

# Yields each video id with its features, its error, or None if the file has nothing to encode.
EncodeFiles = Callable[
    [Mapping[str, Path]], Generator[tuple[str, EncodedVideo | InputError | None]]
]


@attrs.define
class UpdateResult:
    """The result for each video id of `update_store`. An id is in one attribute.

    Attributes:
        origin_ids: For each id whose features were copied, the id with the same file contents.
        empty_ids: Ids whose file has nothing to encode.
    """

    encoded_ids: list[str] = attrs.Factory(list)
    unchanged_ids: list[str] = attrs.Factory(list)
    origin_ids: dict[str, str] = attrs.Factory(dict)
    empty_ids: list[str] = attrs.Factory(list)
    errors: dict[str, str] = attrs.Factory(dict)

    def merge_result(self, other: UpdateResult) -> None:
        self.encoded_ids += other.encoded_ids
        self.unchanged_ids += other.unchanged_ids
        self.origin_ids |= other.origin_ids
        self.empty_ids += other.empty_ids
        self.errors |= other.errors


def update_store(
    store: ExtractionStore,
    paths: Mapping[str, Path],
    encode_files: EncodeFiles,
    context: DistributedContext,
    *,
    overwrite: bool,
) -> UpdateResult:
    """Make a locked store contain `paths`, encoding each distinct file content at most once.

    Every process of `context` must call this. The main process plans and merges, and all encode.

    Args:
        paths: The files by video id.
        overwrite: Replace the features of an id whose file contents differ from the stored ones.
    """
    result, remaining_paths = UpdateResult(), paths
    if context.is_main_process:
        store.merge_part_files()  # of an interrupted run
    # Duplicates of a new file are copied in the second pass, once that file is stored.
    for defer_duplicates in (True, False):
        planner = _UpdatePlanner(store, paths, overwrite, defer_duplicates)
        try:
            if context.is_main_process:
                planner.plan_files(remaining_paths)
            new_paths, remaining_paths = context.broadcast_object(
                (planner.new_paths, planner.deferred_paths)
            )
            shard = _select_shard(new_paths, context)
            _encode_into_store(store, shard, encode_files, planner.result)
            for process_result in context.gather(planner.result):
                result.merge_result(process_result)
            for video_id in result.empty_ids:
                store.update_entry(video_id, None)
        finally:
            if context.is_main_process:
                store.merge_part_files()
        if not remaining_paths:
            break
    if context.reduce_any(not context.is_main_process):  # also a barrier after the merge
        store.reload_entries()
    return result


def _select_shard(paths: Mapping[str, Path], context: DistributedContext) -> Mapping[str, Path]:
    """Return this process's files. Sorting by size balances the shards."""
    if context.world_size == 1:
        return paths
    video_ids = sorted(paths, key=lambda video_id: (_get_file_size(paths[video_id]), video_id))
    return {video_id: paths[video_id] for video_id in context.shard_items(video_ids)}


def _get_file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # reported when the file is read
        return -1


def _encode_into_store(
    store: ExtractionStore,
    paths: Mapping[str, Path],
    encode_files: EncodeFiles,
    result: UpdateResult,
) -> None:
    with contextlib.closing(encode_files(paths)) as encoding_results:
        for video_id, encoding_result in encoding_results:
            if isinstance(encoding_result, InputError):
                result.errors[video_id] = _describe_failure(store, video_id, encoding_result)
            elif encoding_result is None:
                result.empty_ids.append(video_id)
            else:
                store.add_video(video_id, encoding_result)
                result.encoded_ids.append(video_id)


def _describe_failure(store: ExtractionStore, video_id: str, error: InputError) -> str:
    suffix = " The store keeps its previous features." if video_id in store.entries else ""
    return f"{error}{suffix}"


class _UpdatePlanner:
    """Compares files with the store, and applies every change that needs no encoder."""

    def __init__(
        self,
        store: ExtractionStore,
        all_paths: Mapping[str, Path],
        overwrite: bool,
        defer_duplicates: bool,
    ) -> None:
        self._store, self._all_paths = store, all_paths
        self._overwrite, self._defer_duplicates = overwrite, defer_duplicates
        self._ids_by_digest = defaultdict(list)
        for video_id, entry in store.entries.items():
            self._ids_by_digest[entry.source_fingerprint.digest].append(video_id)
        self._new_digests: set[str] = set()
        self.new_paths: dict[str, Path] = {}
        self.deferred_paths: dict[str, Path] = {}
        self.result = UpdateResult()

    def plan_files(self, paths: Mapping[str, Path]) -> None:
        sizes = {video_id: _get_file_size(path) for video_id, path in paths.items()}
        size_counts = Counter(
            entry.source_fingerprint.size for entry in self._store.entries.values()
        )
        size_counts.update(sizes.values())
        for video_id, path in paths.items():
            try:
                require_file(path)
                if video_id not in self._store.entries and size_counts[sizes[video_id]] == 1:
                    self.new_paths[video_id] = path  # a unique size needs no digest
                else:
                    self._plan_file(video_id, path)
            except InputError as error:
                self.result.errors[video_id] = _describe_failure(self._store, video_id, error)

    def _plan_file(self, video_id: str, path: Path) -> None:
        entries = self._store.entries
        entry = entries.get(video_id)
        fingerprint = compute_fingerprint(path, entry.source_fingerprint if entry else None)
        is_unchanged = entry is not None and entry.source_fingerprint.digest == fingerprint.digest
        if entry and not (is_unchanged or self._overwrite):
            # An edited file is indistinguishable from a different video mounted at the same path.
            raise InputError(
                f"{path} differs from the source of the stored video with id {video_id!r}, which "
                f"was {entry.source_fingerprint.path}. Rename the file or choose another --out to "
                "keep both, or pass --overwrite to replace the stored features."
            )
        same_content_ids = self._ids_by_digest[fingerprint.digest]
        reusable_ids = (
            stored_id
            for stored_id in same_content_ids
            if entries[stored_id].is_sdr or not is_hdr_video(path)
        )
        if entry and is_unchanged and (entry.is_sdr or not is_hdr_video(path)):
            self._store.update_entry(
                video_id, attrs.evolve(entry, source_fingerprint=fingerprint, is_moved=False)
            )
            self.result.unchanged_ids.append(video_id)
        elif (origin_id := next(reusable_ids, None)) is not None:
            encoded_video = self._store.read_video(origin_id)
            self._store.add_video(
                video_id, attrs.evolve(encoded_video, source_fingerprint=fingerprint)
            )
            self.result.origin_ids[video_id] = origin_id
        elif self._defer_duplicates and fingerprint.digest in self._new_digests:
            self.deferred_paths[video_id] = path
        else:
            self._new_digests.add(fingerprint.digest)
            self.new_paths[video_id] = path
        for other_id in same_content_ids:
            if other_id not in self._all_paths and _has_file_moved(entries[other_id], fingerprint):
                moved_entry = attrs.evolve(
                    entries[other_id], source_fingerprint=fingerprint, is_moved=True
                )
                self._store.update_entry(other_id, moved_entry)


def _has_file_moved(entry: VideoEntry, fingerprint: FileFingerprint) -> bool:
    """Return whether `fingerprint`, which has `entry`'s digest, is its moved file, not a copy."""
    stored_path = entry.source_fingerprint.path
    return stored_path == fingerprint.path or not os.path.exists(stored_path)  # noqa: PTH110
