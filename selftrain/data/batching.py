"""Loading, caching and collating dataset rows into batches."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, MutableMapping, Sequence
from itertools import batched, chain, groupby
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from selftrain.core.batch import Batch, move_tensor
from selftrain.data.adapters import CustomDatasetAdapter
from selftrain.data.custom_items import collate_extras
from selftrain.data.metadata import DatasetMetadata
from selftrain.data.preprocessing import Preparation
from selftrain.data.provenance import Provenance
from selftrain.data.samplers import is_overpadded
from selftrain.data.tokenization import Vocabulary
from selftrain.data.workers import WorkerPool
from selftrain.io.features import Features, Frames
from selftrain.io.text_features import TextFeature, find_text_feature
from selftrain.utils.rng import fork_seeded_rng

CACHE_BYTES = 2**30  # preprocessed videos kept in memory; the rest are read again when needed
_MAX_BATCH_VALUES = 2**25  # in the frames of one batch, when predicting
_MAX_RESAMPLED_VALUES_ON_CPU = 2**22
_MAX_COPIED_VIDEO_LENGTH, _MAX_COPIED_FRAMES = 384, 2048  # of one video, and of its copies
_MAX_EXPANDED_FRAMES = 2**20  # rows times length, in one batch

BatchRequest = tuple[Sequence[int], object]  # rows, and a key that seeds a user's random transforms
type PreprocessedRow = tuple[int, int, Tensor, str]  # row index, video index, frames, sentence
type Preprocess = Callable[[Frames], Tensor]
type LoadedRows = tuple[list[Tensor], list[str], dict[str, Any]]  # frames, sentences, extras


@attrs.define(eq=False)
class FrameCache:
    """Preprocessed videos on the device, by id. Batchers with equal preprocessing share one."""

    free_bytes: int
    fits_all_videos: bool
    frames: dict[str, Tensor] = attrs.field(factory=dict)


type FrameCaches = MutableMapping[Hashable, FrameCache]


def _get_frame_cache_key(preparation: Preparation) -> Hashable:
    """Return everything that `Preparation.preprocess_frames` depends on."""
    inputs = preparation.inputs
    arrays = preparation.mean, preparation.scale, preparation.column_permutation
    values = tuple(None if array is None else tuple(array.tolist()) for array in arrays)
    max_frames = inputs.frames or inputs.max_frames
    return max_frames, inputs.pooling, inputs.normalise, tuple(preparation.widths), values


class Batcher:
    """Creates the batch of any rows. Preprocessed videos stay on the device while they fit."""

    def __init__(
        self,
        metadata: DatasetMetadata,
        preparation: Preparation,
        device: torch.device,
        workers: WorkerPool | None = None,
        caches: FrameCaches | None = None,
    ) -> None:
        self.metadata, self.preparation, self.device = metadata, preparation, device
        inputs, is_custom = preparation.inputs, isinstance(metadata.source, CustomDatasetAdapter)
        frame_count = int(np.minimum(metadata.lengths, inputs.frames or inputs.max_frames).sum())
        capacity_bytes = (
            torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else CACHE_BYTES
        )
        cache = FrameCache(
            capacity_bytes, 4 * frame_count * sum(metadata.feature_dims) <= capacity_bytes
        )
        if caches is not None:
            cache = caches.setdefault(_get_frame_cache_key(preparation), cache)
        self._cache = cache
        # Workers only add copying once everything is in memory, and could not share the cache.
        if workers is None or (cache.fits_all_videos and not is_custom):
            workers = WorkerPool(metadata.source)
        self._workers, self._uses_cache = workers, not (is_custom or workers.worker_count)
        # Convert all now, so that raw and preprocessed videos are not both kept in memory.
        while metadata.cached_frames and self._uses_cache:
            self._cache_frames(*metadata.cached_frames.popitem())
        metadata.cached_frames.clear()

    def iterate_batches(self, requests: Sequence[BatchRequest]) -> Iterator[Batch]:
        metadata, row_lists = self.metadata, [list(rows) for rows, _ in requests]
        video_lists = [metadata.videos[rows].tolist() for rows in row_lists]
        # It is pickled with every task, and frame preprocessing needs no text tables or video ids.
        preprocess = attrs.evolve(
            self.preparation,
            vocabulary=Vocabulary(()),
            word_vectors=None,
            provenance=Provenance(),
            custom_encoder=None,
        ).preprocess_frames
        loaded_rows: Iterator[LoadedRows]
        if isinstance(metadata.source, CustomDatasetAdapter):
            tasks = [
                (preprocess, rows, key, metadata.lengths[videos])
                for (rows, key), videos in zip(requests, video_lists, strict=True)
            ]
            loaded_rows = self._workers.map_tasks(_load_items, tasks)
        else:
            id_lists = [[metadata.video_ids[video] for video in videos] for videos in video_lists]
            frame_lists = (
                map(self._get_cached_frames, id_lists)
                if self._uses_cache
                else self._workers.map_tasks(
                    _load_videos, [(preprocess, video_ids) for video_ids in id_lists]
                )
            )
            loaded_rows = (
                (frames, [metadata.sentences[row] for row in rows], {})
                for frames, rows in zip(frame_lists, row_lists, strict=True)
            )
        for rows, videos, (frames, sentences, extras) in zip(
            row_lists, video_lists, loaded_rows, strict=True
        ):
            batch = self.preparation.collate_batch(frames, sentences, rows, videos, extras)
            text_features = self._get_text_features(rows, extras)
            yield self.preparation.add_text_features(batch, text_features).to(self.device)

    def _get_text_features(
        self, rows: Sequence[int], extras: dict[str, Any]
    ) -> list[TextFeature] | None:
        if (features := self.metadata.text_features) is None:
            return None
        if not isinstance(self.metadata.source, CustomDatasetAdapter):
            return [features[row] for row in rows]
        # The items' own values, which have tokens and may be transformed randomly.
        return [
            find_text_feature({key: values[index] for key, values in extras.items()}, f"item {row}")
            or features[row]
            for index, row in enumerate(rows)
        ]

    def __getitem__(self, request: BatchRequest) -> Batch:
        return next(self.iterate_batches([request]))

    def _get_cached_frames(self, video_ids: Sequence[str]) -> list[Tensor]:
        uncached_frames = {
            video: self._cache_frames(video, self._workers.source.read(video))
            for video in dict.fromkeys(video_ids)
            if video not in self._cache.frames
        }
        frames = ChainMap(uncached_frames, self._cache.frames)
        return [frames[video] for video in video_ids]

    def _cache_frames(self, video: str, raw_frames: Frames) -> Tensor:
        frames = move_tensor(self.preparation.preprocess_frames(raw_frames), self.device)
        if frames.nbytes <= self._cache.free_bytes:
            self._cache.free_bytes -= frames.nbytes
            self._cache.frames[video] = frames
        return frames


def _load_videos(
    features: Features, preprocess: Preprocess, video_ids: Sequence[str]
) -> list[Tensor]:
    frames = {video: preprocess(features.read(video)) for video in dict.fromkeys(video_ids)}
    return _share_storage([frames[video] for video in video_ids])


def _load_items(
    source: CustomDatasetAdapter,
    preprocess: Preprocess,
    rows: Sequence[int],
    seed_key: object,
    lengths: Iterable[int],
) -> LoadedRows:
    with fork_seeded_rng("items", seed_key):
        items = source.fetch_items(rows)
    # A collate function may pad with zeros and give no mask. The video's length is known.
    frames = [
        preprocess(
            item.frames[:length]
            if source.collate and not item.frames[length:].any()
            else item.frames
        )
        for item, length in zip(items, lengths, strict=True)
    ]
    extras = collate_extras([item.extras for item in items])
    return _share_storage(frames), [item.sentence for item in items], extras


def _share_storage(frames: list[Tensor]) -> list[Tensor]:
    """In a worker, return views of one tensor: each storage costs a shared-memory segment."""
    if get_worker_info() is None:
        return frames
    return list(torch.cat(frames).split([len(video) for video in frames]))


def stream_batches(
    preparation: Preparation,
    samples: Iterable[PreprocessedRow],
    batch_size: int,
    device: torch.device,
    *,
    expand_frames: bool = False,
) -> Iterator[Batch]:
    """Batch `samples` in order. Long videos shrink a batch.

    With `expand_frames`, a long video with many rows has batches of its own on a CPU, whose
    `frames` and `frame_mask` are `Tensor.expand` views of one row.
    """
    if not expand_frames or device.type != "cpu" or preparation.inputs.frames:
        yield from _stream_copied_batches(preparation, samples, batch_size, device)
        return
    videos = (list(group) for _, group in groupby(samples, key=lambda sample: sample[1]))
    for should_expand, video_group in groupby(videos, key=_should_expand_video):
        if not should_expand:
            group_samples = chain.from_iterable(video_group)
            yield from _stream_copied_batches(preparation, group_samples, batch_size, device)
            continue
        for video_samples in video_group:
            row_count = min(batch_size, max(_MAX_EXPANDED_FRAMES // len(video_samples[0][2]), 1))
            for chunk in batched(video_samples, row_count, strict=False):
                rows, video_indices, frames, sentences = zip(*chunk, strict=True)
                yield preparation.collate_batch(frames[:1], sentences, rows, video_indices)


def _should_expand_video(samples: Sequence[PreprocessedRow]) -> bool:
    """Return whether copying a video for each of its `samples` costs more than another batch."""
    length = len(samples[0][2])
    return length > _MAX_COPIED_VIDEO_LENGTH and length * (len(samples) - 1) > _MAX_COPIED_FRAMES


def _stream_copied_batches(
    preparation: Preparation,
    samples: Iterable[PreprocessedRow],
    batch_size: int,
    device: torch.device,
) -> Iterator[Batch]:
    # CPU inference is faster if a batch fits in the CPU cache. Variable-length inputs are exempt,
    # since the lower limit would force batch size 1 for a long video.
    is_resampled_on_cpu = device.type == "cpu" and preparation.inputs.frames is not None
    max_values = _MAX_RESAMPLED_VALUES_ON_CPU if is_resampled_on_cpu else _MAX_BATCH_VALUES
    pending_samples: list[PreprocessedRow] = []

    def flush_batch() -> Batch:
        rows, videos, frames, sentences = zip(*pending_samples, strict=True)
        pending_samples.clear()
        return preparation.collate_batch(frames, sentences, rows, videos)

    max_length = unpadded_count = 0
    for sample in samples:
        length = preparation.inputs.frames or len(sample[2])
        max_length, unpadded_count = max(max_length, length), unpadded_count + length
        padded_count = max_length * (len(pending_samples) + 1)
        is_too_large = (
            len(pending_samples) == batch_size or padded_count * sample[2].shape[1] > max_values
        )
        if pending_samples and (is_too_large or is_overpadded(padded_count, unpadded_count)):
            yield flush_batch()
            max_length = unpadded_count = length
        pending_samples.append(sample)
    if pending_samples:
        yield flush_batch()
