"""The assignment of rows to batches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from selftrain.errors import InputError
from selftrain.utils.rng import derive_seed, fork_seeded_rng

MAX_PADDING_RATIO = 4
_NEGLIGIBLE_FRAME_COUNT = 2**13  # a padded batch up to this size is never split


def is_overpadded(padded_frame_count: int, unpadded_frame_count: int) -> bool:
    """Return whether a batch has enough padding to be split."""
    return padded_frame_count > max(
        MAX_PADDING_RATIO * unpadded_frame_count, _NEGLIGIBLE_FRAME_COUNT
    )


def split_by_length(rows: Sequence[int], frame_counts: NDArray[np.int64]) -> list[list[int]]:
    """Split a batch into the largest parts that are not overpadded, longest videos first.

    Shorter videos fill a part up to `MAX_PADDING_RATIO`, so a long video has in-batch negatives.

    Args:
        rows: Row indices of one batch. Their order is kept within each part.
        frame_counts: (N,) number of frames of every row in the dataset.
    """
    counts = frame_counts[list(rows)]
    if not is_overpadded(len(counts) * int(counts.max()), int(counts.sum())):
        return [list(rows)]
    parts: list[list[int]] = [[]]
    unpadded_count = 0
    for index in np.argsort(-counts, kind="stable").tolist():
        part, unpadded_count = parts[-1], unpadded_count + counts[index]
        if part and is_overpadded((len(part) + 1) * counts[part[0]], unpadded_count):
            parts.append([])
            unpadded_count = counts[index]
        parts[-1].append(index)
    return [[rows[index] for index in sorted(part)] for part in parts]


@attrs.frozen(eq=False)
class EpochBatchSampler:
    """The batches of each epoch, keyed by seed and epoch so that they can be shared and resumed.

    Attributes:
        group_indices: (N,) the index of the unit that each row is shuffled with: itself or a video.
        custom_batch_sampler: The user's batch sampler, which replaces the shuffling.
        frame_counts: (N,) frames of each row, to split batches that would be mostly padding.
        row_mask: (N,) True at the rows to use, or None for all. Row indices stay global.
    """

    group_indices: NDArray[np.int64]
    batch_size: int
    drop_last: bool = False
    custom_batch_sampler: Any = None
    frame_counts: NDArray[np.int64] | None = None
    row_mask: NDArray[np.bool_] | None = None

    def change_batch_size(
        self, batch_size: int, row_mask: NDArray[np.bool_] | None
    ) -> EpochBatchSampler:
        """Return a sampler of the rows in `row_mask`, in batches of `batch_size`."""
        batch_sampler = (
            None
            if self.custom_batch_sampler is None
            else RebatchedSampler(self.custom_batch_sampler, batch_size, row_mask)
        )
        # The masked shards of a DistributedSampler would give the processes different step counts.
        if row_mask is not None and isinstance(
            get_row_sampler(self.custom_batch_sampler), DistributedSampler
        ):
            batch_sampler = None
        return attrs.evolve(
            self, batch_size=batch_size, custom_batch_sampler=batch_sampler, row_mask=row_mask
        )

    def get_sequential_batches(self) -> list[list[int]]:
        """Return every row once, unshuffled."""
        return self.split_overpadded_batches(self._split_into_batches(None))

    def split_overpadded_batches(self, batches: list[list[int]]) -> list[list[int]]:
        """Split the batches whose videos differ too much in length."""
        if self.frame_counts is None:
            return batches
        return [part for rows in batches for part in split_by_length(rows, self.frame_counts)]

    def get_epoch_batches(
        self, seed: int, epoch: int, rank: int = 0, world_size: int = 1
    ) -> list[list[int]]:
        """Return one rank's batches. The first ones repeat so that all ranks have equal counts."""
        if self.custom_batch_sampler is None:
            batches = self._split_into_batches(np.random.default_rng(derive_seed(seed, epoch)))
        else:
            sampler = get_row_sampler(self.custom_batch_sampler)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            row_count = len(self.group_indices)
            with fork_seeded_rng("sampler", seed, epoch):
                batches = [
                    normalize_row_indices(rows, row_count) for rows in self.custom_batch_sampler
                ]
            if not batches:
                raise InputError(
                    f"The DataLoader's sampler yields no batch in epoch {epoch}. Set "
                    "drop_last=False or reduce batch_size."
                )
            if not all(batches):
                raise InputError(
                    f"The DataLoader's sampler yields an empty batch in epoch {epoch}. Expected at "
                    "least one row index in each batch."
                )
            if isinstance(sampler, DistributedSampler) and world_size > 1:
                return batches  # splitting would give the processes different step counts
        batches = self.split_overpadded_batches(batches)
        step_count = -(-len(batches) // world_size)
        return [batches[(step * world_size + rank) % len(batches)] for step in range(step_count)]

    def _split_into_batches(self, rng: np.random.Generator | None) -> list[list[int]]:
        """Batch complete groups. With `rng`, shuffle them and apply `drop_last`."""
        rows = np.arange(len(self.group_indices))
        if self.row_mask is not None and not len(rows := rows[self.row_mask]):
            return []
        groups, group_positions = np.unique(self.group_indices[rows], return_inverse=True)
        if rng is not None:
            group_positions = rng.permutation(len(groups))[group_positions]
        order = np.argsort(group_positions, kind="stable")
        boundaries = np.flatnonzero(np.diff(group_positions[order] // self.batch_size)) + 1
        batches = [batch.tolist() for batch in np.split(rows[order], boundaries)]
        is_last_partial = len(groups) > self.batch_size and len(groups) % self.batch_size
        return batches[:-1] if rng is not None and self.drop_last and is_last_partial else batches


@attrs.frozen
class RebatchedSampler:
    """The rows of a user's batch sampler, in its order, in batches of another size."""

    batch_sampler: Any
    batch_size: int
    row_mask: NDArray[np.bool_] | None = None

    @property
    def sampler(self) -> Any:
        return get_row_sampler(self.batch_sampler)

    def __iter__(self) -> Iterator[list[int]]:
        rows = itertools.chain.from_iterable(self.batch_sampler)
        selected_rows = (row for row in rows if self.row_mask is None or self.row_mask[row])
        return map(list, itertools.batched(selected_rows, self.batch_size, strict=False))


def normalize_row_indices(rows: Iterable[Any], row_count: int) -> list[int]:
    """Convert a sampler's indices to non-negative ints."""
    indices = list(map(int, rows))
    if indices and not -row_count <= min(indices) <= max(indices) < row_count:
        raise InputError(
            f"The DataLoader's sampler yields indices from {min(indices)} to {max(indices)}, out "
            f"of range for a dataset of {row_count:,} rows. Create the sampler for this dataset."
        )
    return [index % row_count for index in indices]


def get_row_sampler(batch_sampler: Any) -> Any:
    return getattr(batch_sampler, "sampler", batch_sampler)


def get_batch_size(data: Any) -> int | None:
    """Return the batch size of a DataLoader's batch sampler, or None if it has none."""
    batch_size = (
        getattr(data.batch_sampler, "batch_size", None) if isinstance(data, DataLoader) else None
    )
    return batch_size if isinstance(batch_size, int) else None


def get_sampled_rows(data: Any) -> list[int] | None:
    """Return the sorted row indices that a DataLoader's custom sampler yields, or None for all."""
    if not isinstance(data, DataLoader) or data.batch_sampler is None:
        return None
    batch_sampler = get_custom_batch_sampler(data)
    if batch_sampler is None or isinstance(get_row_sampler(batch_sampler), DistributedSampler):
        return None
    if type(batch_sampler) is BatchSampler:  # scoring includes the last partial batch
        batch_sampler = BatchSampler(
            batch_sampler.sampler, batch_sampler.batch_size, drop_last=False
        )
    sampler = EpochBatchSampler(np.arange(len(data.dataset)), 1, custom_batch_sampler=batch_sampler)  # type: ignore[arg-type]
    return sorted(set(itertools.chain.from_iterable(sampler.get_epoch_batches(0, 0))))


def get_custom_batch_sampler(loader: DataLoader[Any]) -> Any:
    """Return the loader's batch sampler, or None if it is a standard one over every row."""
    if loader.batch_sampler is None:
        raise InputError("The DataLoader has batch_size=None. Set it to a positive integer.")
    sampler = getattr(loader.batch_sampler, "sampler", None)
    is_uniform = type(sampler) is SequentialSampler or (
        type(sampler) is RandomSampler and not sampler.replacement
    )
    is_complete = is_uniform and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
    return (
        None if is_complete and type(loader.batch_sampler) is BatchSampler else loader.batch_sampler
    )
