"""Restricting a DataLoader to the rows that its sampler can yield."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from selftrain.data.samplers import get_custom_batch_sampler, get_row_sampler, normalize_row_indices
from selftrain.errors import InputError
from selftrain.utils.rng import fork_seeded_rng

# A dry run of an unknown sampler ends after this many consecutive epochs without a new row.
_STABLE_EPOCH_COUNT = 256


@attrs.frozen(eq=False)
class _SubsetBatchSampler:
    """Yields the batches of `batch_sampler`, with indices into the subset of sampled rows."""

    batch_sampler: Any
    subset_indices: Mapping[int, int]
    row_count: int

    @property
    def sampler(self) -> Any:
        return get_row_sampler(self.batch_sampler)

    @property
    def drop_last(self) -> bool:
        return getattr(self.batch_sampler, "drop_last", False)

    def __iter__(self) -> Iterator[list[int]]:
        for batch in self.batch_sampler:
            rows = normalize_row_indices(batch, self.row_count)
            if undeclared_rows := [row for row in rows if row not in self.subset_indices]:
                raise InputError(
                    f"The DataLoader's sampler yielded row {undeclared_rows[0]}, which was "
                    "excluded from training because a dry run did not yield it. Set "
                    "`loader.sampler_rows` to the indices of all rows that it can yield."
                )
            yield [self.subset_indices[row] for row in rows]


def restrict_to_sampler_rows(
    data: Any,
    checkpoint_record: Mapping[str, Any] | None = None,
    *,
    use_dataset_order: bool = False,
) -> tuple[Any, list[str]]:
    """Return a loader over only the rows that the sampler can yield, or `data` if it yields all.

    The other rows then contribute nothing to the vocabulary or the feature statistics. The second
    result has a message if that changes the row indices in `Batch.rows`.

    Args:
        checkpoint_record: The record of the run being resumed. If that run was built from all
            rows, its weights require their vocabulary, so the loader is not restricted.
        use_dataset_order: Sort the row indices of a `SubsetRandomSampler` in ascending order.
    """
    is_loader = isinstance(data, DataLoader) and data.batch_sampler is not None
    if (
        not is_loader
        or not hasattr(data.dataset, "__len__")
        or get_custom_batch_sampler(data) is None
    ):
        return data, []
    batch_sampler, row_count = data.batch_sampler, len(data.dataset)
    options: dict[str, Any]
    warnings = []
    if type(batch_sampler) is BatchSampler and type(batch_sampler.sampler) is SubsetRandomSampler:
        # Equivalent to shuffling a Subset, which permits resuming within an epoch.
        rows = normalize_row_indices(batch_sampler.sampler.indices, row_count)
        rows = sorted(rows) if use_dataset_order else rows
        options = {"batch_size": batch_sampler.batch_size, "drop_last": batch_sampler.drop_last}
    elif (checkpoint_record or {}).get("data", {}).get("rows") == row_count:
        return data, []
    else:
        rows = sorted(set(normalize_row_indices(_find_sampler_rows(data, row_count), row_count)))
        if len(rows) == row_count:
            return data, []
        subset_indices = {row: index for index, row in enumerate(rows)}
        options = {"batch_sampler": _SubsetBatchSampler(batch_sampler, subset_indices, row_count)}
        if rows and rows[-1] >= len(rows):
            warnings.append(
                f"The sampler yields {len(rows):,} of {row_count:,} rows. Batch.rows indexes those "
                "rows in ascending order, not the whole dataset."
            )
    if not rows:
        raise InputError(
            "The DataLoader's sampler yields no batch. Expected at least one row index."
        )
    for name in ("num_workers", "worker_init_fn", "multiprocessing_context", "collate_fn"):
        options[name] = getattr(data, name)
    return DataLoader(Subset(data.dataset, rows), **options), warnings


def _find_sampler_rows(loader: Any, row_count: int) -> Iterable[Any]:
    if hasattr(loader, "sampler_rows"):
        return list(loader.sampler_rows)
    batch_sampler = loader.batch_sampler
    if type(batch_sampler) is BatchSampler:
        sampler: Any = batch_sampler.sampler
        if type(sampler) is WeightedRandomSampler:
            return torch.nonzero(sampler.weights).flatten().tolist()
        if type(sampler) in (RandomSampler, SequentialSampler):
            return range(len(sampler.data_source))
        if type(sampler) in (range, list, tuple) or hasattr(sampler, "__array__"):
            return list(sampler)
    try:
        sampler_copy = copy.deepcopy(batch_sampler, {id(loader.dataset): loader.dataset})
    except Exception:  # it holds an open file, a lock or a generator
        sampler_copy = copy.copy(batch_sampler)
        if type(sampler_copy) is BatchSampler:
            sampler_copy.sampler = copy.copy(sampler_copy.sampler)
    return _dry_run_sampler(sampler_copy, row_count)


def _dry_run_sampler(batch_sampler: Any, row_count: int) -> set[int]:
    """Return the rows yielded by any rank in successive epochs. It advances the sampler's state."""
    sampler = get_row_sampler(batch_sampler)
    replica_count = getattr(sampler, "num_replicas", 1)
    sampled_rows: set[int] = set()
    epoch = last_growth_epoch = 0
    with fork_seeded_rng("sampler dry run"):
        while (
            len(sampled_rows) < row_count and epoch <= 2 * last_growth_epoch + _STABLE_EPOCH_COUNT
        ):
            previous_count = len(sampled_rows)
            try:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
                for rank in range(replica_count):
                    if replica_count > 1:
                        sampler.rank = rank
                    sampled_rows.update(map(int, itertools.chain.from_iterable(batch_sampler)))
            except Exception:
                if not epoch:
                    raise
                break  # its schedule is defined only for the epochs of the run
            if len(sampled_rows) > previous_count:
                last_growth_epoch = epoch
            epoch += 1
    return sampled_rows
