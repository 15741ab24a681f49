"""Adapting a user's DataLoader or Dataset to rows and features."""

import contextlib
import functools
import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate

from selftrain.data.concatenation import merge_datasets
from selftrain.data.custom_items import Item, collate_items, get_scalar_field, read_item
from selftrain.data.dataset import GroundingDataset
from selftrain.data.samplers import get_sampled_rows
from selftrain.data.workers import WorkerPool
from selftrain.errors import InputError
from selftrain.io.annotations.data_frames import find_table_library
from selftrain.io.features import Frames
from selftrain.io.features.arrays import OrientationProbe
from selftrain.io.features.unpadding import PADDING_SAMPLE_SIZE, Padding, detect_padding
from selftrain.io.text_features import find_text_feature
from selftrain.utils.rng import fork_seeded_rng


@attrs.frozen(eq=False)
class CustomDatasetAdapter:
    """A custom Dataset. Items are never cached, since it may transform them randomly.

    Attributes:
        uses_preprocessing_v1: Keep padding and omit the extractor record, as version 1 did.
    """

    dataset: Any
    collate: Callable[[list[Any]], Any] | None = None
    uses_preprocessing_v1: bool = False

    def fetch_items(self, rows: Sequence[int]) -> list[Item]:
        items = self._fetch_padded_items(rows)
        if not self.uses_preprocessing_v1 and (padding := self._padding) is not None:
            for index, (row, item) in enumerate(zip(rows, items, strict=True)):
                frames = padding.remove_from(item.frames, self.get_duration(row, item))
                items[index] = attrs.evolve(item, frames=frames)
        return list(map(self._restore_text_features, rows, items, strict=True))

    def _restore_text_features(self, row: int, item: Item) -> Item:
        """Add the underlying dataset's text features, if a subclass or collate_fn omits them."""
        dataset = self.annotated_dataset
        if dataset is None or find_text_feature(item.extras, "") is not None:
            return item
        return attrs.evolve(item, extras={**item.extras, **dataset.read_text_fields(row)})

    def _fetch_padded_items(self, rows: Sequence[int]) -> list[Item]:
        items = [self.dataset[row] for row in rows]
        if self.collate is not None:
            return collate_items(self.collate, items, rows)
        return list(map(read_item, items, rows, strict=True))

    @functools.cached_property
    def _padding(self) -> Padding | None:
        """The padding of items that have no mask, detected once in each process."""
        row_count = len(self.dataset)

        def fetch_sample(sample_size: int) -> dict[int, Item]:
            rows = range(0, row_count, max(row_count // sample_size, 1))[:sample_size]
            return {row: self._fetch_padded_items([row])[0] for row in rows}

        frames_by_digest, durations = {}, {}
        with fork_seeded_rng("padding"):
            if len({len(item.frames) for item in fetch_sample(3).values()}) > 1:
                return None
            for row, item in fetch_sample(PADDING_SAMPLE_SIZE).items():
                frames_digest = hashlib.sha256(item.frames.tobytes()).hexdigest()
                frames_by_digest[frames_digest] = item.frames
                durations[frames_digest] = self.get_duration(row, item)
        return detect_padding(frames_by_digest.get, durations)

    @functools.cached_property
    def annotated_dataset(self) -> GroundingDataset | None:
        return _find_annotated_dataset(self.dataset)

    def get_duration(self, row: int, item: Item) -> float | None:
        if self.annotated_dataset is not None:
            return self.annotated_dataset.annotations.rows[row].duration
        duration = get_scalar_field(item.extras, "duration")
        return duration if duration and duration > 0 else None

    def find_extractor(self) -> dict[str, Any] | None:
        """Return the underlying store's extractor record, if items have its frames unchanged."""
        dataset = self.annotated_dataset
        if self.uses_preprocessing_v1 or dataset is None or dataset.features.extractor is None:
            return None
        row = dataset.annotations.rows[0]
        if row.video not in dataset.features:  # a subclass may read its frames from elsewhere
            return None
        item_frames = self.fetch_items([0])[0].frames
        stored_frames = dataset.features.read(row.video)
        return dataset.features.extractor if np.array_equal(item_frames, stored_frames) else None

    def is_deterministic(self) -> bool:
        """Return whether one seed yields the same items twice. A private generator prevents it."""
        signatures = set()
        for _ in range(2):
            with fork_seeded_rng("repeats"):
                items = [self.fetch_items([row])[0] for row in range(min(len(self.dataset), 16))]
            signatures.add(tuple((item.sentence, hash(item.frames.tobytes())) for item in items))
        return len(signatures) == 1

    def iter_items(self) -> Iterator[tuple[str, Item]]:
        """Yield every item with its video id. Items without one are grouped by equal frames."""
        ids_by_digest: dict[bytes, str] = {}
        used_names = {""}
        probe = OrientationProbe()
        for row in range(len(self.dataset)):
            (item,) = self.fetch_items([row])
            if not (video := item.video):
                digest = hashlib.sha256(item.frames.tobytes()).digest()
                if digest not in ids_by_digest:
                    # "id" may also identify the item, so it names the video but does not group it.
                    name = item.extras.get("id", item.extras.get("name"))
                    is_usable = isinstance(name, str) and name not in used_names
                    used_names.add(video := str(name) if is_usable else f"item {row}")
                    ids_by_digest[digest] = video
                video = ids_by_digest[digest]
            probe.add_video(item.frames)
            yield video, item
        if warning := probe.get_warning("the dataset"):
            warnings.warn(warning, stacklevel=1)


def unwrap_dataset(data: Any) -> GroundingDataset | CustomDatasetAdapter:
    """Return the dataset of a DataLoader or Subset, adapted if it is a custom one."""
    collate = None
    if isinstance(data, DataLoader):
        if data.batch_sampler is not None and data.collate_fn is not default_collate:
            collate = data.collate_fn
        data = data.dataset
    if (
        isinstance(data, IterableDataset | str)
        or find_table_library(data)
        or not (hasattr(data, "__len__") and hasattr(data, "__getitem__"))
    ):
        raise InputError(
            "Expected a DataLoader or a map-style Dataset with __len__ and __getitem__, got "
            f"{type(data).__name__}. For files or a DataFrame, pass "
            "GroundingDataset(annotations, features)."
        )
    if len(data) == 0:
        raise InputError("The dataset is empty. Expected at least one (video, sentence) pair.")
    if collate is None:
        parent = unwrap_dataset(data.dataset) if type(data) is Subset else None
        if isinstance(parent, GroundingDataset):
            return parent.select_rows(data.indices)
        if type(data) is ConcatDataset:
            parts = [unwrap_dataset(part) for part in _list_nonempty_datasets(data)]
            if all(isinstance(part, GroundingDataset) for part in parts):
                return merge_datasets(parts)  # type: ignore[arg-type]
        if all(
            getattr(type(data), method, None) is getattr(GroundingDataset, method)
            for method in ("__len__", "__getitem__", "frames")
        ):
            return data  # type: ignore[no-any-return]
    return CustomDatasetAdapter(data, collate)


def _list_nonempty_datasets(data: Any) -> list[Any]:
    """Return the non-empty datasets of a ConcatDataset."""
    return list(filter(len, data.datasets))


def restore_padding(data: Any) -> Any:
    """Return a copy of an unwrapped dataset that yields its padding, as release 0.1.0 did."""
    if isinstance(data, CustomDatasetAdapter):
        return CustomDatasetAdapter(
            restore_padding(data.dataset), data.collate, uses_preprocessing_v1=True
        )
    if type(data) is ConcatDataset:
        return ConcatDataset(map(restore_padding, data.datasets))
    if type(data) is Subset:
        return Subset(restore_padding(data.dataset), data.indices)
    return data.restore_padding() if isinstance(data, GroundingDataset) else data


def convert_to_grounding_dataset(data: Any) -> GroundingDataset:
    """Convert any dataset for prediction and scoring. A custom one is read into memory."""
    dataset = unwrap_dataset(data)
    if isinstance(dataset, CustomDatasetAdapter) and (
        type(dataset.dataset) is ConcatDataset and dataset.collate is None
    ):
        parts = _list_nonempty_datasets(dataset.dataset)
        dataset = merge_datasets(list(map(convert_to_grounding_dataset, parts)))
    elif isinstance(dataset, CustomDatasetAdapter):
        with WorkerPool(dataset, data, min(getattr(data, "num_workers", 0), 1)) as workers:
            dataset = workers.run_task(_materialize_dataset)
    rows = get_sampled_rows(data)
    return dataset if rows is None else dataset.select_rows(rows)


@fork_seeded_rng("survey")
def _materialize_dataset(source: CustomDatasetAdapter) -> GroundingDataset:
    annotated_dataset = source.annotated_dataset
    records: list[dict[str, Any]] = []
    frames_by_video: dict[str, Frames] = {}
    extras = []
    for index, (video, item) in enumerate(source.iter_items()):
        qid, duration, windows = item.extras.get("qid"), item.extras.get("duration"), item.windows
        if annotated_dataset is not None:
            row = annotated_dataset.annotations.rows[index]
            duration = annotated_dataset.duration(index)
            qid, video, windows = row.qid, row.video, row.windows
        if not np.array_equal(frames_by_video.setdefault(video, item.frames), item.frames):
            video = f"{video} (item {index})"  # the same id with different frames
            frames_by_video[video] = item.frames
        record: dict[str, Any] = {"vid": video, "query": item.sentence}
        for key, value in (("qid", qid), ("duration", duration)):
            record[key] = np.asarray(value).item()
        if windows is not None:
            record["relevant_windows"] = np.reshape(np.asarray(windows, float), (-1, 2)).tolist()
        records.append(record)
        extras.append(item.extras)
    dataset = GroundingDataset(records, frames_by_video)
    dataset.features.streams[0].store.extractor_record = source.find_extractor()
    return dataset.replace_rows(
        attrs.evolve(row, extras=fields)
        for row, fields in zip(dataset.annotations.rows, extras, strict=True)
    )


def _find_annotated_dataset(data: Any) -> GroundingDataset | None:
    """Return the annotated rows of a Subset, a ConcatDataset or a subclass, in its order."""
    if type(data) is Subset and (parent := _find_annotated_dataset(data.dataset)) is not None:
        return parent.select_rows(data.indices)
    if type(data) is ConcatDataset:
        parts = [_find_annotated_dataset(part) for part in _list_nonempty_datasets(data)]
        with contextlib.suppress(InputError):  # subclasses may make the parts compatible
            return None if None in parts else merge_datasets(parts)  # type: ignore[arg-type]
    is_annotated = isinstance(data, GroundingDataset) and len(data) == len(data.annotations.rows)
    return data if is_annotated else None
