"""Reading an `IterableDataset` or an iterator as a sequence of small datasets."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

from selftrain.data.adapters import convert_to_grounding_dataset
from selftrain.data.custom_items import Item, collate_items, read_item
from selftrain.data.dataset import GroundingDataset
from selftrain.errors import InputError


def is_stream(data: Any) -> bool:
    """Return whether `data` is an iterator, an `IterableDataset` or a DataLoader of one."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    return isinstance(dataset, IterableDataset | Iterator)


def iter_chunks(stream: Any, row_count: int, group_by_video: bool) -> Iterator[GroundingDataset]:
    """Yield the items of `stream` in order, as datasets of up to `row_count` rows.

    Args:
        group_by_video: Extend a dataset to the last row of its last video.

    Raises:
        InputError: An item is invalid or, with `group_by_video`, a video's items are not adjacent.
    """
    finished_videos: set[str | None] = set()
    chunk: list[Item] = []
    offset = 0
    for video, items in itertools.groupby(_iter_items(stream), key=lambda item: item.video):
        if group_by_video:
            if video in finished_videos:
                raise InputError(
                    f"ordered=True requires a stream to yield each video's items consecutively, "
                    f"but {video!r} recurs at item {offset + len(chunk)}. Group the items by "
                    "video, or pass a map-style dataset."
                )
            finished_videos.add(video)
        for group in [items] if group_by_video else ([item] for item in items):
            chunk += group
            if len(chunk) >= row_count:
                yield _create_dataset(chunk, offset)
                chunk, offset = [], offset + len(chunk)
    if chunk:
        yield _create_dataset(chunk, offset)


def load_dataset_or_stream(data: Any) -> GroundingDataset:
    """Convert `data` to a `GroundingDataset`. A stream is read to its end, into memory."""
    if is_stream(data):
        return _create_dataset(list(_iter_items(data)), 0)
    return convert_to_grounding_dataset(data)


def _iter_items(stream: Any) -> Iterator[Item]:
    """Yield items that have a video id. Adjacent ones with equal frames share their array."""
    previous_item = None
    for index, item in enumerate(_parse_items(stream)):
        if previous_item is not None and np.array_equal(previous_item.frames, item.frames):
            previous_item = attrs.evolve(
                item, frames=previous_item.frames, video=item.video or previous_item.video
            )
        else:
            frames = item.frames.copy()  # the stream may reuse its buffer
            previous_item = attrs.evolve(item, frames=frames, video=item.video or f"item {index}")
        yield previous_item


def _parse_items(stream: Any) -> Iterable[Item]:
    if not isinstance(stream, DataLoader):
        return map(read_item, stream, itertools.count())
    if stream.batch_size is None or stream.collate_fn is default_collate:
        return _parse_items(stream.dataset)
    batches = itertools.batched(enumerate(iter(stream.dataset)), stream.batch_size, strict=False)
    return itertools.chain.from_iterable(
        collate_items(stream.collate_fn, [item for _, item in batch], [index for index, _ in batch])
        for batch in batches
    )


def _create_dataset(items: Sequence[Item], offset: int) -> GroundingDataset:
    """Return a dataset of `items`, whose default qids start at `offset`."""
    return convert_to_grounding_dataset(
        [
            {
                "qid": index,
                **item.extras,
                "frames": item.frames,
                "sentence": item.sentence,
                "video": item.video,
                "windows": item.windows,
            }
            for index, item in enumerate(items, start=offset)
        ]
    )
