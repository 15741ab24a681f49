"""The ids and durations of training rows, for reporting results about them."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from selftrain.data.adapters import CustomDatasetAdapter
from selftrain.data.custom_items import Item
from selftrain.data.dataset import GroundingDataset
from selftrain.errors import InputError
from selftrain.io.annotations.moment_lengths import STRICT_TOLERANCE_SECONDS
from selftrain.io.annotations.values import parse_qid


class RowIdentity(NamedTuple):
    """A row's qid and video id in the user's dataset, and the video's duration in seconds."""

    qid: int | str
    video: str
    duration: float | None


def identify_row(dataset: GroundingDataset, index: int) -> RowIdentity:
    row, duration = dataset.annotations.rows[index], None
    with contextlib.suppress(InputError):  # training needs no duration
        duration = dataset.duration(index)
    return RowIdentity(row.qid, row.video, duration)


def identify_item(source: CustomDatasetAdapter, index: int, video: str, item: Item) -> RowIdentity:
    """Without a valid qid, an item has its index in the dataset that any `Subset` selects from."""
    if (dataset := source.annotated_dataset) is not None:
        return identify_row(dataset, index)
    try:
        qid = parse_qid(np.asarray(item.extras.get("qid")).item())
    except ValueError:
        qid = _get_original_index(source.dataset, index)
    duration = source.get_duration(index, item)
    return RowIdentity(qid, video, None if _is_moment_length(duration, item.windows) else duration)


def _get_original_index(dataset: Any, index: int) -> int:
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset)
    return index


def _is_moment_length(duration: float | None, windows: Any) -> bool:
    """Return whether the item's "duration" is the length of its window and not of its video."""
    with contextlib.suppress(ValueError, TypeError):
        start, end = np.asarray(windows, float).ravel()[:2]
        if duration and start > STRICT_TOLERANCE_SECONDS:
            return math.isclose(end - start, duration, abs_tol=STRICT_TOLERANCE_SECONDS)
    return False
