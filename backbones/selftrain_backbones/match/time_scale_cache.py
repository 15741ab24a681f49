"""Estimates the time scale of a batch's videos, and caches it by a digest of their frames.

Training and the teacher of `guided` see each video many times. The estimates are computed in
float64, so that they do not depend on the batch in which a video was first seen.
"""

import functools
import hashlib

import torch
from torch import Tensor

from selftrain_backbones.match import time_scale
from selftrain_backbones.match.similarity_curves import matmul_in_chunks

_PROJECTION_DIM = 32
_CACHE_CAPACITY_BYTES = 2**26
_ENTRY_OVERHEAD_BYTES = 200

type _TimeScale = tuple[float, Tensor | None]  # bin width, and adjacent distances if it exceeds 1


class _TimeScaleCache(dict[bytes, _TimeScale]):
    """Time scales by digest of the frames. It is cleared when full."""

    used_bytes = 0

    def add_entry(self, key: bytes, entry: _TimeScale) -> None:
        if self.used_bytes > _CACHE_CAPACITY_BYTES:
            self.clear()
            self.used_bytes = 0
        self[key] = entry
        self.used_bytes += _ENTRY_OVERHEAD_BYTES + (0 if entry[1] is None else entry[1].nbytes)


_CACHE = _TimeScaleCache()


@torch.no_grad()
def get_time_scales(
    frames: Tensor, visible_mask: Tensor, frame_counts: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the time scale of (B, T, D) frames, given a (B, T) mask and (B, 1) frame counts.

    Returns:
        The (B, 1) bin widths, and the (B, T - 1) distances between adjacent frames, which matter
        only where the width exceeds 1. The distances are None if no row will be pooled.
    """
    if frames.shape[1] < time_scale.MIN_BIN_COUNT * time_scale.MIN_BIN_WIDTH:
        return torch.ones_like(frame_counts), None
    if not frames.is_cpu:  # a lookup would synchronize with the GPU
        return _estimate_time_scales(_project_frames(frames), visible_mask, frame_counts)
    lengths = frame_counts[:, 0].tolist()
    keys = _compute_digests(frames, lengths)
    entries = {key: entry for key in keys if (entry := _CACHE.get(key))}
    if uncached_rows := list(
        {key: row for row, key in enumerate(keys) if key not in entries}.values()
    ):
        length = max(3, *(lengths[row] for row in uncached_rows))  # the variogram needs lag 2
        projected_frames = torch.cat(
            [_project_frames(frames[row, None, :length]) for row in uncached_rows]
        )
        widths, distances = _estimate_time_scales(
            projected_frames, visible_mask[uncached_rows, :length], frame_counts[uncached_rows]
        )
        for index, (row, width) in enumerate(
            zip(uncached_rows, widths[:, 0].tolist(), strict=True)
        ):
            row_distances = distances[index, : lengths[row] - 1].clone() if width > 1 else None
            entries[keys[row]] = width, row_distances
            _CACHE.add_entry(keys[row], entries[keys[row]])
    widths = torch.tensor([[entries[key][0]] for key in keys], dtype=torch.float64)
    if all(entry[1] is None for entry in entries.values()):
        return widths, None
    distances = widths.new_zeros(len(keys), frames.shape[1] - 1)
    for row, key in enumerate(keys):
        if (row_distances := entries[key][1]) is not None:
            distances[row, : len(row_distances)] = row_distances
    return widths, distances


def _compute_digests(frames: Tensor, lengths: list[int]) -> list[bytes]:
    """Hash a random projection of each unpadded video, which is faster than hashing its values."""
    direction = _get_projection_matrix(frames.shape[2], frames.device)[:, 0].float().numpy()
    return [
        hashlib.blake2b(video[:length] @ direction, digest_size=16).digest()
        for video, length in zip(frames.detach().float().numpy(), lengths, strict=True)
    ]


def _project_frames(frames: Tensor) -> Tensor:
    """Return the (B, T, S) float64 random projection of (B, T, D) frames."""
    return matmul_in_chunks(frames, _get_projection_matrix(frames.shape[2], frames.device))


def _estimate_time_scales(
    projected_frames: Tensor, visible_mask: Tensor, frame_counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each row's (B, 1) bin width and (B, T - 1) adjacent distances, NaN at padding."""
    indices = torch.arange(visible_mask.shape[1], device=visible_mask.device)
    if not (visible_mask.is_cpu and visible_mask.all()):
        # A masked frame repeats the last visible one, so that masking does not look like motion.
        first_visible_indices = visible_mask.byte().argmax(dim=1, keepdim=True)
        source_indices = indices.where(visible_mask, first_visible_indices).cummax(dim=1).values
        projected_frames = time_scale.select_frames(projected_frames, source_indices)
    distances = torch.linalg.vector_norm(projected_frames.diff(dim=1), dim=2)
    distances.masked_fill_(indices[1:] >= frame_counts, torch.nan)
    bin_widths = time_scale.estimate_bin_width(
        projected_frames, distances, frame_counts, visible_mask.sum(1, keepdim=True)
    )
    return bin_widths, distances


@functools.cache
def _get_projection_matrix(feature_dim: int, device: torch.device) -> Tensor:
    """Return a fixed (D, S) float64 random matrix that approximately preserves distances."""
    generator = torch.Generator().manual_seed(0)
    matrix: Tensor = (
        torch.randn(feature_dim, _PROJECTION_DIM, generator=generator) / _PROJECTION_DIM**0.5
    )
    return matrix.to(device, torch.float64)
