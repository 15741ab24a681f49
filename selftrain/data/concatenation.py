"""Merging the parts of a `ConcatDataset` into one dataset, whose features stay lazy."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from selftrain.data.dataset import GroundingDataset
from selftrain.data.stream_order import check_same_extractor
from selftrain.errors import InputError
from selftrain.io.features import Features, Frames
from selftrain.io.features.store import MemoryStore
from selftrain.io.features.streams import Stream
from selftrain.io.rows import Annotations

type _Source = tuple[GroundingDataset, str]  # a part, and a video's id in it


class _StreamView(Mapping[str, Frames]):
    """One feature stream of the merged videos."""

    def __init__(self, sources: Mapping[str, _Source], stream_index: int) -> None:
        self._sources, self._stream_index = sources, stream_index

    def __getitem__(self, video: str) -> Frames:
        part, part_video = self._sources[video]
        return part.features.streams[self._stream_index].read(part.get_source_video(part_video))

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def merge_datasets(parts: Sequence[GroundingDataset]) -> GroundingDataset:
    """Return the rows of all `parts` in order, with their labels, durations and text features.

    If two parts share a qid, every row's qid becomes its index. A video id that denotes different
    frames in two parts gets the suffix " (dataset N)" in the later one.

    Raises:
        InputError: The parts differ in their streams' dimensions or in having text features.
    """
    _validate_parts(parts)
    sources: dict[str, _Source] = {}
    rows = []
    for part_index, part in enumerate(parts):
        merged_ids = {}
        for video in dict.fromkeys(row.video for row in part.annotations.rows):
            first_part, _ = sources.setdefault(video, (part, video))
            if first_part is not part and not np.array_equal(
                first_part.frames(video), part.frames(video)
            ):
                merged_ids[video] = f"{video} (dataset {part_index})"
                sources[merged_ids[video]] = part, video
        for index, row in enumerate(part.annotations.rows):
            duration = row.duration
            with contextlib.suppress(InputError):  # training needs no duration
                duration = part.duration(index)
            video = merged_ids.get(row.video, row.video)
            rows.append(attrs.evolve(row, video=video, duration=duration))
    if len({row.qid for row in rows}) < len(rows):
        rows = [attrs.evolve(row, qid=index) for index, row in enumerate(rows)]
    annotations = Annotations(
        tuple(rows),
        " + ".join(dict.fromkeys(part.annotations.name for part in parts)),
        "records",
        tuple(message for part in parts for message in part.annotations.timestamp_errors),
        tuple(warning for part in parts for warning in part.annotations.warnings),
    )
    text_features = [feature for part in parts for feature in part.get_text_features() or ()]
    if text_features and len(text_features) < len(rows):
        raise InputError(
            "Only some parts of the ConcatDataset have text features. Pass text_features to every "
            "part or to none."
        )
    features_by_qid = dict(zip((row.qid for row in rows), text_features, strict=False))
    has_store = any(part.text_features is not None for part in parts)
    return GroundingDataset(
        annotations,
        _merge_features(parts, sources),
        text_features=features_by_qid if has_store else None,
    ).restore_padding()  # each part already removes its padding


def _validate_parts(parts: Sequence[GroundingDataset]) -> None:
    first_features = parts[0].features
    for index, part in enumerate(parts):
        if part.features.widths != first_features.widths:
            raise InputError(
                f"Part {index} of the ConcatDataset has the feature dimensions "
                f"{part.features.widths}, but part 0 has {first_features.widths}. Use the same "
                "feature streams in every part."
            )
        check_same_extractor(first_features.extractor, part.features.extractor, part.features.name)


def _merge_features(parts: Sequence[GroundingDataset], sources: Mapping[str, _Source]) -> Features:
    streams = []
    for index, first_stream in enumerate(parts[0].features.streams):
        store = MemoryStore(_StreamView(sources, index))
        store.name = first_stream.store.name
        store.extractor_record = first_stream.store.extractor_record
        streams.append(Stream(store))
    return Features(streams)
