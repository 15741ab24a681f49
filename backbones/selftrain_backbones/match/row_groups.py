"""Groups adjacent rows with identical frames, so that each video is processed once."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from selftrain import is_expanded

_MAX_CHUNK_ELEMENTS = 2**22  # bounds the memory of temporary copies
MAX_CPU_CHUNK_ELEMENTS = 2**18  # for CPU inference, where a chunk should fit in the cache


def collapse_rows(rows: Tensor) -> Tensor:
    """Return the (1, ...) first row of expanded `rows`, which broadcasts, and otherwise `rows`."""
    return rows[:1] if is_expanded(rows) else rows


def expand_row(row: Tensor, row_count: int) -> Tensor:
    """Map (1, ...) to (row_count, ...) without copying."""
    return row.expand(row_count, *row.shape[1:])


def map_row_chunks(
    function: Callable[..., Tensor], elements_per_row: int, *tensors: Tensor
) -> Tensor:
    """Return `function(*tensors)`, computed on a CPU for chunks of rows that fit in the cache.

    `elements_per_row` is the size of one row of the function's largest temporary tensor.
    """
    chunk_size = max(MAX_CPU_CHUNK_ELEMENTS // elements_per_row, 1)
    if not tensors[0].is_cpu or len(tensors[0]) <= chunk_size:
        return function(*tensors)
    chunks = zip(*(tensor.split(chunk_size) for tensor in tensors), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])


def compute_group_sizes(frames: Tensor, visible_mask: Tensor) -> list[int]:
    """Return the run lengths of equal rows in (B, T, D) CPU frames with a (B, T) mask.

    `Batch.videos` is insufficient, because augmentation makes the rows of one video differ.
    """
    if len(frames) == 1 or (is_expanded(frames) and is_expanded(visible_mask)):
        return [len(frames)]
    # NumPy compares faster than torch.
    frame_array, mask_array = frames.detach().float().numpy(), visible_mask.numpy()
    differs_from_previous = (mask_array[1:] != mask_array[:-1]).any(axis=1)
    differs_from_previous |= (frame_array[1:, 0] != frame_array[:-1, 0]).any(axis=1)
    for row in np.flatnonzero(~differs_from_previous):
        differs_from_previous[row] = not np.array_equal(frame_array[row], frame_array[row + 1])
    group_sizes: list[int] = np.diff(np.flatnonzero([True, *differs_from_previous, True])).tolist()
    return group_sizes


class RowGroups:
    """Maps tensors between B rows and V distinct videos with up to R rows each.

    Groups of equal size are reshaped, which never synchronizes with a GPU. Unequal sizes require
    CPU tensors.
    """

    def __init__(self, group_sizes: Sequence[int]) -> None:
        self._max_size = max(group_sizes)
        self._has_equal_sizes = min(group_sizes) == self._max_size
        self._video_count = len(group_sizes)
        if not self._has_equal_sizes:
            self._sizes = torch.tensor(group_sizes)
            self._slot_mask = torch.arange(self._max_size) < self._sizes[:, None]

    def select_first_rows(self, rows: Tensor) -> Tensor:
        """Map (B, ...) to (V, ...) by selecting the first row of each video."""
        if self._has_equal_sizes:
            return rows[:: self._max_size]
        return rows.index_select(0, self._sizes.cumsum(0) - self._sizes)

    def repeat_rows(self, videos: Tensor) -> Tensor:
        """Map (V, ...) to (B, ...) by repeating each video for its rows."""
        if self._max_size == 1:
            return videos
        if self._video_count == 1:
            return expand_row(videos, self._max_size)
        repeats = self._max_size if self._has_equal_sizes else self._sizes
        return videos.repeat_interleave(repeats, dim=0)

    def stack_rows(self, rows: Tensor) -> Tensor:
        """Map (B, N) to (V, R, N), zero-padded where a video has fewer than R rows."""
        if self._has_equal_sizes:
            return torch.unflatten(rows, 0, (-1, self._max_size))
        return rows.new_zeros(*self._slot_mask.shape, rows.shape[1]).index_put_(
            (self._slot_mask,), rows
        )

    def unstack_rows(self, stacked_rows: Tensor) -> Tensor:
        """Map (V, R, N) to (B, N), the inverse of `stack_rows`."""
        return (
            stacked_rows.flatten(0, 1) if self._has_equal_sizes else stacked_rows[self._slot_mask]
        )

    def multiply_rows(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Return (B, M): each of (B, N) rows times its video's matrix in (V, N, M) `matrices`."""
        return self.unstack_rows(self.stack_rows(rows) @ matrices)


def iterate_chunks(frames: Tensor, visible_mask: Tensor) -> Iterator[tuple[slice, RowGroups]]:
    """Yield each chunk's slice of rows and its grouping by video."""
    # Comparing rows would synchronize with a GPU, and in training they are rarely equal.
    should_group = frames.is_cpu and not torch.is_grad_enabled()
    group_sizes = compute_group_sizes(frames, visible_mask) if should_group else [1] * len(frames)
    videos_per_chunk = max(
        1, (MAX_CPU_CHUNK_ELEMENTS if should_group else _MAX_CHUNK_ELEMENTS) // frames[0].numel()
    )
    end = 0
    for offset in range(0, len(group_sizes), videos_per_chunk):
        chunk_sizes = group_sizes[offset : offset + videos_per_chunk]
        start, end = end, end + sum(chunk_sizes)
        yield slice(start, end), RowGroups(chunk_sizes)


def map_video_chunks(
    function: Callable[[slice, RowGroups], Sequence[Tensor]], frames: Tensor, visible_mask: Tensor
) -> Sequence[Tensor]:
    """Concatenate the outputs of `function(rows, groups)` for each of `iterate_chunks`."""
    results = [function(*chunk) for chunk in iterate_chunks(frames, visible_mask)]
    return results[0] if len(results) == 1 else list(map(torch.cat, zip(*results, strict=True)))
