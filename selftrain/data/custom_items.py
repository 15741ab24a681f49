"""Parsing the items of a custom Dataset and the result of a custom collate function."""

import functools
import math
import numbers
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from selftrain.errors import InputError
from selftrain.io.annotations.fields import parse_field_name
from selftrain.io.annotations.values import parse_time_fields
from selftrain.io.features import convert_to_frames
from selftrain.io.features.arrays import Frames

_FRAME_KEYS = ("frames", "features", "video_feat", "video_features")
_SENTENCE_KEYS = ("sentence", "sentences", "query", "text")
_VIDEO_KEYS = ("video", "vid", "video_id")
_WINDOW_KEYS = ("windows", "relevant_windows")
_MASK_KEYS = ("frame_mask", "mask", "lengths")
_TIME_KEYS = ("window", "timestamp", "timestamps", "start", "end", "start_time", "end_time")
_RESERVED_KEYS = {*_FRAME_KEYS[:2], *_SENTENCE_KEYS, *_VIDEO_KEYS, *_WINDOW_KEYS, *_MASK_KEYS}
_RESERVED_KEYS |= {*_TIME_KEYS, "span", "spans", "moment"}
_LABEL_FIELDS = ("windows", "start", "end", "moment_length")
# In an item, these may be a frame count or the item's own id.
_AMBIGUOUS_KEYS = ("length", "id", "name")
_ALIAS_TYPES: dict[str, Any] = {"sentence": str, "video": (str, numbers.Integral, os.PathLike)}
_FORMAT_HINT = (
    'Return a list of items, (frames, sentences), or a dict with "frames", "sentence" and, if '
    'padded, "frame_mask" or "lengths".'
)


@attrs.frozen(eq=False)
class Item:
    """One (video, sentence) pair. Fields that hold timestamps are excluded from `extras`."""

    frames: Frames
    sentence: str
    video: str | None
    windows: Any
    extras: Mapping[str, Any]


def _get_first_present_field(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def read_item(raw_item: Any, index: int) -> Item:
    """Accept (frames, sentence), or a dict with those keys and any others."""
    if hasattr(raw_item, "_asdict"):
        raw_item = raw_item._asdict()
    elif isinstance(raw_item, tuple | list):
        raw_item = dict(zip(("frames", "sentence"), raw_item, strict=False))
    fields = _resolve_aliases(raw_item) if isinstance(raw_item, Mapping) else {}
    frames = _get_first_present_field(fields, _FRAME_KEYS)
    sentence = _get_first_present_field(fields, _SENTENCE_KEYS)
    if frames is None or not isinstance(sentence, str):
        raise InputError(
            f"Item {index} of the dataset has no frames, or no sentence of type str. Return "
            f'(frames, sentence) or {{"frames": ..., "sentence": ...}}, with (T, D) frames.'
        )
    if (video := _get_first_present_field(fields, _VIDEO_KEYS)) is not None:
        video = str(video.item() if isinstance(video, torch.Tensor) else video)
    name = f"item {index}" if video is None else f"video {video!r} (item {index})"
    frames = _remove_padding(convert_to_frames(frames, f"{name} of the dataset"), fields, name)
    excluded_keys = _find_excluded_keys(tuple(fields))
    extras = {key: value for key, value in fields.items() if key not in excluded_keys}
    return Item(frames, sentence, video, _get_windows(fields), extras)


@functools.lru_cache(maxsize=64)
def _parse_keys(keys: tuple[Any, ...]) -> list[tuple[str, str, float]]:
    """Return the (field, key, unit) of the keys that a table's header may use, by precedence."""
    parsed_keys = [
        (parsed_name, key)
        for key in keys
        if (parsed_name := parse_field_name(key)) and key.lower() not in _AMBIGUOUS_KEYS
    ]
    parsed_keys.sort(key=lambda entry: entry[0][1])
    return [(field, key, unit) for (field, _, unit), key in parsed_keys]


@functools.lru_cache(maxsize=64)
def _find_excluded_keys(keys: tuple[Any, ...]) -> frozenset[str]:
    """Return the keys that are not extras: the inputs, and every name of a timestamp."""
    label_keys = [key for field, key, _ in _parse_keys(keys) if field in _LABEL_FIELDS]
    frame_keys = [key for key in _FRAME_KEYS if key in keys][:1]
    return frozenset((*_RESERVED_KEYS, *frame_keys, *label_keys))


def _resolve_aliases(item: Mapping[str, Any]) -> dict[str, Any]:
    """Add the standard key of each field that the item has only under a table's column name."""
    fields = dict(item)
    for field, key, unit in _parse_keys(tuple(item)):
        value = item[key]
        if field == "duration" and (number := get_scalar_field(item, key)) is not None:
            fields.setdefault("duration", number * unit)
        elif field == "qid":
            fields.setdefault("qid", value)
        elif field in _ALIAS_TYPES and isinstance(value, _ALIAS_TYPES[field]):
            standard_keys = _SENTENCE_KEYS if field == "sentence" else _VIDEO_KEYS
            if _get_first_present_field(fields, standard_keys) is None:
                fields[field] = value
    return fields


def get_scalar_field(fields: Mapping[str, Any], name: str) -> float | None:
    """Return a field that holds one finite number, as a scalar, an array or a tensor."""
    value = fields.get(name)
    if isinstance(value, torch.Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def _get_windows(fields: Mapping[str, Any]) -> Any:
    if (windows := _get_first_present_field(fields, _WINDOW_KEYS)) is not None:
        return windows
    time_fields = {
        key: fields[key].tolist() if hasattr(fields[key], "tolist") else fields[key]
        for field, key, _ in _parse_keys(tuple(fields))
        if field in _LABEL_FIELDS or key == "duration"
    }
    return parse_time_fields(time_fields) if time_fields.keys() - {"duration"} else None


def _remove_padding(frames: Frames, fields: Mapping[str, Any], item_name: str) -> Frames:
    """Remove the frames that the item's mask or length marks as padding."""
    for key in (key for key in _MASK_KEYS if fields.get(key) is not None):
        field_value = np.asarray(fields[key])
        if field_value.dtype.kind not in "biuf":
            continue
        mask = (
            np.arange(len(frames)) < field_value
            if field_value.ndim == 0
            else field_value.astype(bool)
        )
        if key == "frame_mask":
            if mask.shape != (len(frames),) or not mask.any():
                raise InputError(
                    f"The frame_mask of {item_name} has shape {mask.shape} and {int(mask.sum())} "
                    f"True values. Expected shape ({len(frames)},), True at the non-padding "
                    "frames, of which there must be at least one."
                )
            return frames if mask.all() else frames[mask]
        # A plain "mask" or "lengths" may be the sentence's, or true at the padding, as torch's is.
        # Padding must be a single constant.
        for is_content in (mask, ~mask) if field_value.ndim else (mask,):
            if (
                is_content.shape == (len(frames),)
                and is_content.any()
                and len(np.unique(frames[~is_content])) <= 1
            ):
                return frames if is_content.all() else frames[is_content]
    return frames


def collate_extras(row_extras: Sequence[Mapping[str, Any] | None]) -> dict[str, Any]:
    """Return `Batch.extras`: each field as one tensor if its values stack, otherwise as a list."""
    rows = [fields or {} for fields in row_extras]
    names = dict.fromkeys(name for fields in rows for name in fields)
    return {name: _stack_values([fields.get(name) for fields in rows]) for name in names}


def _stack_values(values: list[Any]) -> Any:
    is_numeric = all(
        isinstance(value, torch.Tensor | np.number | int | float)
        or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
        for value in values
    )
    if is_numeric and len({tuple(np.shape(value)) for value in values}) == 1:
        return torch.stack([torch.as_tensor(value) for value in values])
    return values


def collate_items(
    collate: Callable[[list[Any]], Any], raw_items: list[Any], rows: Sequence[int]
) -> list[Item]:
    """Apply a custom collate function, and return its result as items in the order of `rows`."""
    try:
        original_items = list(map(read_item, raw_items, rows, strict=True))
    except InputError:  # items in a format that only collate_fn accepts
        original_items = []
    items = list(
        map(read_item, _split_collated_batch(collate(raw_items), len(rows)), rows, strict=True)
    )
    # Many collate functions sort by length, whereas targets are indexed by row.
    key_functions: list[Callable[[Item], Hashable]] = [
        lambda item: (item.sentence, item.frames[0].tobytes()),
        lambda item: item.sentence,
        lambda item: item.frames[0].tobytes(),
    ]
    for get_key in key_functions:
        if Counter(map(get_key, items)) == Counter(map(get_key, original_items)):
            items_by_key = defaultdict(list)
            for item in items:
                items_by_key[get_key(item)].append(item)
            return [items_by_key[get_key(item)].pop(0) for item in original_items]
    return items


def _split_collated_batch(collated_batch: Any, batch_size: int) -> list[Any]:
    """Split a collate function's result into one item for each row."""
    if hasattr(collated_batch, "_asdict"):
        collated_batch = collated_batch._asdict()
    elif isinstance(collated_batch, tuple | list) and not all(map(_is_item, collated_batch)):
        collated_batch = _map_columns_to_fields(collated_batch, batch_size)
    if isinstance(collated_batch, Mapping):
        columns = {
            key: value for key, value in collated_batch.items() if _is_column(value, batch_size)
        }
        collated_batch = [{key: columns[key][row] for key in columns} for row in range(batch_size)]
    if not isinstance(collated_batch, tuple | list):
        raise InputError(f"collate_fn returned {type(collated_batch).__name__}. {_FORMAT_HINT}")
    _require_item_count(len(collated_batch), batch_size)
    return list(collated_batch)


def _require_item_count(actual_count: int, expected_count: int) -> None:
    if actual_count != expected_count:
        raise InputError(
            f"collate_fn returned {actual_count} items, but must keep all {expected_count} "
            "items. Filter rows in the dataset instead."
        )


def _is_column(value: Any, batch_size: int) -> bool:
    is_sequence = isinstance(value, torch.Tensor | np.ndarray | list | tuple)
    return is_sequence and getattr(value, "ndim", 1) > 0 and len(value) == batch_size


def _is_item(value: Any) -> bool:
    """Return whether an element of a collate_fn result is one item rather than a column."""
    if isinstance(value, tuple | list) and len(value) > 1:
        return not isinstance(value[0], str) and any(isinstance(part, str) for part in value)
    return isinstance(value, Mapping)


def _map_columns_to_fields(columns: Sequence[Any], batch_size: int) -> dict[str, Any]:
    """Interpret a collate function's tuple: frames first, then sentences and a mask or lengths."""
    text_indices = [
        index
        for index, column in enumerate(columns)
        if isinstance(column, tuple | list) and all(isinstance(value, str) for value in column)
    ]
    if not text_indices or text_indices[0] == 0 or (text_indices[0] > 1 and text_indices[1:]):
        types = ", ".join(type(column).__name__ for column in columns)
        raise InputError(
            f"collate_fn returned a {len(columns)}-tuple ({types}), which does not "
            f"consist of the frames followed by one list of sentences. {_FORMAT_HINT}"
        )
    named_columns = {"frames": columns[0], "sentence": columns[text_indices[0]]}
    _require_item_count(len(named_columns["sentence"]), batch_size)
    for column in columns[1:]:
        # `_remove_padding` applies these only if the rows that they remove are constant.
        is_candidate = _is_column(column, batch_size) and not isinstance(column, tuple)
        first_value = column[0] if is_candidate else None
        if isinstance(first_value, torch.Tensor | np.ndarray | np.integer | int):
            named_columns.setdefault("mask" if np.ndim(first_value) else "lengths", column)
    return named_columns
