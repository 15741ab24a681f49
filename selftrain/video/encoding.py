"""The extraction pipeline: a background thread decodes while the main thread encodes."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from selftrain.errors import InputError, PluginError
from selftrain.video.container import read_timeline
from selftrain.video.decoding import RGBImage, compute_sample_times, decode_images_at
from selftrain.video.extractor import Extractor
from selftrain.video.sources import FileFingerprint, compute_fingerprint
from selftrain.video.subtitles import Cue

_PREFETCH_BATCH_COUNT = 4


@attrs.frozen(eq=False)
class EncodedVideo:
    """One video's (T, D) features. Row i covers the i-th of T equal segments of `duration`."""

    features: NDArray[np.float32]
    duration: float
    source_fingerprint: FileFingerprint
    cues: Sequence[Cue] = ()  # of the speech modality


@attrs.frozen
class ThroughputEstimate:
    """The size of one encoded batch, and its cost per frame that is not a duplicate."""

    frame_count: int
    feature_dim: int
    seconds_per_frame: float


@attrs.frozen(eq=False)
class _ImageBatch:
    """Run-length encoded consecutive frames of one video.

    `repeat_counts[0]` frames duplicate the previous batch's last image. For i > 0,
    `repeat_counts[i]` frames equal `images[i - 1]`.
    """

    images: list[RGBImage]
    repeat_counts: list[int]
    video_frame_count: int
    duration: float
    source_fingerprint: FileFingerprint
    decoding_seconds: float


def encode_videos(
    paths: Sequence[Path],
    extractor: Extractor,
    fps: float,
    batch_size: int,
    on_batch: Callable[[ThroughputEstimate], None],
) -> Generator[EncodedVideo | InputError]:
    """Yield, in the order of `paths`, each video's features or its `InputError`.

    Args:
        on_batch: Called after each batch of at most `batch_size` frames.

    Raises:
        PluginError: `extractor.encode` returned a wrong shape or non-finite values.
    """
    short_side = extractor.side
    # Warm-up: exclude weight loading and kernel selection from the throughput estimate.
    _encode_images(extractor, [np.full((short_side, short_side, 3), 128, np.uint8)])

    def decode_videos() -> Generator[_ImageBatch | InputError]:
        for path in paths:
            try:
                yield from _decode_batches(path, fps, short_side, batch_size)
            except InputError as error:
                yield error

    with contextlib.closing(_prefetch_batches(decode_videos())) as batches:
        for _ in paths:
            yield _encode_next_video(batches, extractor, on_batch)


def _encode_next_video(
    batches: Iterator[_ImageBatch | InputError],
    extractor: Extractor,
    on_batch: Callable[[ThroughputEstimate], None],
) -> EncodedVideo | InputError:
    features, start_index = np.empty((0, 0), np.float32), 0
    while not isinstance(batch := next(batches), InputError):
        seconds_per_frame = batch.decoding_seconds / sum(batch.repeat_counts)
        if carryover_count := batch.repeat_counts[0]:
            features[start_index : start_index + carryover_count] = features[start_index - 1]
        end_index = start_index + sum(batch.repeat_counts)
        if batch.images:
            start_time = time.perf_counter()
            embeddings = _encode_images(extractor, batch.images)
            seconds_per_frame = max(
                seconds_per_frame, (time.perf_counter() - start_time) / len(embeddings)
            )
            if not start_index:
                features = np.empty((batch.video_frame_count, embeddings.shape[1]), np.float32)
            features[start_index + carryover_count : end_index] = embeddings.repeat(
                batch.repeat_counts[1:], axis=0
            )
        on_batch(ThroughputEstimate(end_index - start_index, features.shape[1], seconds_per_frame))
        start_index = end_index
        if start_index == batch.video_frame_count:
            return EncodedVideo(features, batch.duration, batch.source_fingerprint)
    return batch


def _encode_images(extractor: Extractor, images: list[RGBImage]) -> NDArray[np.float32]:
    with torch.no_grad():
        output: Any = extractor.encode(images)
    embeddings = np.asarray(output.float().cpu() if torch.is_tensor(output) else output, np.float32)
    if embeddings.ndim != 2 or len(embeddings) != len(images) or not embeddings.size:
        raise PluginError(
            f"encode() of extractor {extractor.model!r} returned shape {embeddings.shape} for "
            f"{len(images)} images. Return shape ({len(images)}, feature_dim), feature_dim >= 1."
        )
    if not np.isfinite(embeddings).all():
        raise PluginError(
            f"encode() of extractor {extractor.model!r} returned NaN or infinity. "
            "Return finite values."
        )
    return embeddings


def _decode_batches(
    path: Path, fps: float, short_side: int, batch_size: int
) -> Iterator[_ImageBatch]:
    # Fingerprint before decoding, so that the next run detects a concurrent modification.
    fingerprint = compute_fingerprint(path)
    timeline = read_timeline(path)
    times = compute_sample_times(path, timeline.duration, fps)
    image_iterator, previous_image = decode_images_at(path, timeline, times, short_side), None
    for _ in range(0, len(times), batch_size):
        start_time = time.perf_counter()
        images, repeat_counts = [], [0]
        for image in itertools.islice(image_iterator, batch_size):
            if image is not previous_image:
                images.append(previous_image := image)
                repeat_counts.append(0)
            repeat_counts[-1] += 1
        decoding_seconds = time.perf_counter() - start_time
        yield _ImageBatch(
            images, repeat_counts, len(times), timeline.duration, fingerprint, decoding_seconds
        )


def _prefetch_batches[T](batches: Generator[T]) -> Generator[T]:
    """Yield `batches`, computing up to `_PREFETCH_BATCH_COUNT` ahead in a background thread."""
    pool = ThreadPoolExecutor(1, thread_name_prefix="decoder")
    try:
        futures = deque(pool.submit(next, batches, None) for _ in range(_PREFETCH_BATCH_COUNT))
        while (batch := futures.popleft().result()) is not None:
            futures.append(pool.submit(next, batches, None))
            yield batch
    finally:
        pool.shutdown(cancel_futures=True)
        batches.close()
