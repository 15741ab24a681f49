"""Pools frames into bins of the content's time scale, for invariance to the sampling rate."""

from collections.abc import Callable, Sequence
from typing import Self

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from selftrain import is_expanded
from selftrain_backbones.match import time_scale
from selftrain_backbones.match.row_groups import (
    RowGroups,
    collapse_rows,
    expand_row,
    map_video_chunks,
)
from selftrain_backbones.match.similarity_curves import matmul_in_chunks, subtract_mean
from selftrain_backbones.match.time_scale_cache import get_time_scales

_LONG_ROW_RATIO = 2  # a row is long if its bin count exceeds the batch median by this factor
_MAX_SHORT_ROW_LENGTH = 64  # bins; less padding costs less than a second pass

type _BinFunction = Callable[[Bins, Tensor | slice], Sequence[Tensor]]


@attrs.frozen(eq=False)
class Bins:
    """Up to N bins for each of B rows.

    Attributes:
        frames: (B, N, D) the mean of each bin's visible frames.
        mask: (B, N) True at real bins, which come first.
        visible_mask: (B, N) True at bins with a frame that no view has set to zero.
        edges: (B, N + 1) the boundaries as fractions of the video, 1 at padding.
    """

    frames: Tensor
    mask: Tensor
    visible_mask: Tensor
    edges: Tensor

    def map_by_length(self, function: _BinFunction) -> Sequence[Tensor]:
        """Return `function(bins, rows)` for all rows, with long rows run separately on a CPU.

        This avoids padding most rows to the length of a few. Each output has rows on axis 0.
        """
        if not self.mask.is_cpu or len(self.mask) == 1:
            return function(self, slice(None))
        bin_counts = self.mask.sum(dim=1)
        is_long = bin_counts > _LONG_ROW_RATIO * bin_counts.median()
        if not is_long.any() or bin_counts.max() <= _MAX_SHORT_ROW_LENGTH:
            return function(self, slice(None))
        row_subsets = (~is_long).nonzero()[:, 0], is_long.nonzero()[:, 0]
        return _map_row_subsets(function, row_subsets, self._select_rows)

    def _select_rows(self, rows: Tensor) -> Bins:
        length = int(self.mask[rows].sum(dim=1).max())
        return Bins(
            self.frames[rows, :length],
            self.mask[rows, :length],
            self.visible_mask[rows, :length],
            self.edges[rows, : length + 1],
        )


@attrs.frozen(eq=False)
class SharedBins:
    """The bins of B rows of one video, which is pooled once for each distinct bin count.

    Attributes:
        video: The video, as one row.
        bin_counts: (B, 1) the number of bins of each row.
    """

    video: VideoFrames
    bin_counts: Tensor

    def map_by_length(self, function: _BinFunction) -> Sequence[Tensor]:
        """Return `function(bins, rows)` for all rows, with one call for each bin count."""

        def pool_video(rows: Tensor) -> Bins:
            bins = self.video.pool_frames(self.bin_counts[rows[:1]])
            return Bins(
                *(expand_row(field, len(rows)) for field in attrs.astuple(bins, recurse=False))
            )

        counts = self.bin_counts[:, 0]
        row_subsets = [(counts == count).nonzero()[:, 0] for count in counts.unique()]
        return _map_row_subsets(function, row_subsets, pool_video)


def _map_row_subsets(
    function: _BinFunction, row_subsets: Sequence[Tensor], get_bins: Callable[[Tensor], Bins]
) -> Sequence[Tensor]:
    """Call `function` on each subset of a partition of the rows, and restore the rows' order."""
    subset_results = [function(get_bins(rows), rows) for rows in row_subsets]
    inverse_permutation = torch.cat(list(row_subsets)).argsort()
    return [
        torch.cat(subset_outputs)[inverse_permutation]
        for subset_outputs in zip(*subset_results, strict=True)
    ]


@attrs.frozen(eq=False)
class VideoFrames:
    """The frames of B rows with their estimated time scale. Only oversampled rows are pooled.

    If the frames are an expanded view of one video, so are the other attributes.

    Attributes:
        frames: (B, T, D) features.
        visible_mask: (B, T) True at real frames that no view has set to zero.
        frame_counts: (B, 1) real frames.
        bin_widths: (B, 1) frames per bin.
        adjacent_distances: (B, T - 1) between adjacent frames. None if no row will be pooled.
    """

    frames: Tensor
    visible_mask: Tensor
    frame_counts: Tensor
    bin_widths: Tensor
    adjacent_distances: Tensor | None = None

    @classmethod
    def from_frames(cls, frames: Tensor, mask: Tensor) -> Self:
        """Estimate the time scale of (B, T, D) frames with a (B, T) mask."""
        if frames.is_cpu and is_expanded(frames) and is_expanded(mask):
            video = cls.from_frames(frames[:1], mask[:1])
            return video._map_fields(lambda field: expand_row(field, len(frames)))
        visible_mask = mask & (torch.linalg.vector_norm(frames.detach(), dim=2) > 0)
        frame_counts = mask.sum(dim=1, keepdim=True)
        time_scales = get_time_scales(frames, visible_mask, frame_counts)
        return cls(frames, visible_mask, frame_counts, *time_scales)

    def _map_fields(self, function: Callable[[Tensor], Tensor]) -> Self:
        fields = attrs.astuple(self, recurse=False)
        return type(self)(*(function(field) for field in fields if field is not None))

    def pool_for_any_sentence(self, *, use_max_width: bool = False) -> Bins:
        """Return sentence-independent bins. With `use_max_width`, they are up to twice as wide."""
        bin_counts = time_scale.count_bins(self.bin_widths, self.frame_counts)
        if use_max_width:
            widening_factors = time_scale.compute_max_widening(self.frame_counts / bin_counts)
            bin_counts = (bin_counts / widening_factors).round().long()
        return self.pool_frames(bin_counts)

    def pool_for_sentences(self, sentences: Tensor, null_sentences: Tensor) -> Bins | SharedBins:
        """Return bins adapted to each row's (B, D) sentence, given (N, D) null sentences."""
        bin_counts = frame_counts = self.frame_counts
        if self.adjacent_distances is not None:
            curve, null_peak_height = map_video_chunks(
                lambda rows, groups: _compute_similarity_curves(
                    self.frames[rows],
                    self.visible_mask[rows],
                    sentences[rows],
                    null_sentences,
                    groups,
                ),
                self.frames,
                self.visible_mask,
            )
            bin_widths = time_scale.adapt_bin_width(
                self.bin_widths,
                curve,
                null_peak_height,
                collapse_rows(self.visible_mask),
                frame_counts,
            )
            bin_counts = time_scale.count_bins(bin_widths, frame_counts)
        if is_expanded(frame_counts):
            return SharedBins(self._map_fields(collapse_rows), bin_counts)
        return self.pool_frames(bin_counts)

    def pool_frames(self, bin_counts: Tensor) -> Bins:
        """Pool into (B, 1) `bin_counts` bins. If no row is oversampled, each frame is a bin."""
        frames, frame_counts, device = self.frames, self.frame_counts, self.frames.device
        batch_size, length = self.visible_mask.shape
        if self.adjacent_distances is None:
            edges = torch.arange(length + 1, device=device).minimum(frame_counts)
            return Bins(
                frames, edges[:, :-1] < frame_counts, self.visible_mask, edges / frame_counts
            )
        edges = _select_bin_edges(self.adjacent_distances, bin_counts, frame_counts)
        if frames.is_cpu:
            edges = edges[:, : int(bin_counts.max()) + 1]
        bin_offsets = edges[:, :-1] + length * torch.arange(batch_size, device=device)[:, None]
        bin_sums = functional.embedding_bag(
            torch.arange(batch_size * length, device=device),
            frames.flatten(0, 1),
            bin_offsets.flatten(),
            mode="sum",
            per_sample_weights=self.visible_mask.flatten().to(frames.dtype),
        )
        visible_counts = (
            functional.pad(self.visible_mask.cumsum(dim=1), (1, 0)).gather(1, edges).diff(dim=1)
        )
        bin_means = bin_sums.div_(visible_counts.clamp(min=1).view(-1, 1)).unflatten(
            0, bin_offsets.shape
        )
        return Bins(
            bin_means, edges[:, :-1] < frame_counts, visible_counts > 0, edges / frame_counts
        )


@torch.no_grad()
def _compute_similarity_curves(
    frames: Tensor,
    visible_mask: Tensor,
    sentences: Tensor,
    null_sentences: Tensor,
    groups: RowGroups,
) -> tuple[Tensor, Tensor]:
    """Return the centered (B, T) similarity, and the (B, 1) RMS peak of unrelated sentences."""
    videos, video_mask = groups.select_first_rows(frames), groups.select_first_rows(visible_mask)
    directions = torch.cat(
        [null_sentences.expand(len(videos), -1, -1), groups.stack_rows(sentences)], dim=1
    )
    null_curves, curves = subtract_mean(
        matmul_in_chunks(videos, directions.mT), video_mask[..., None]
    ).tensor_split([len(null_sentences)], dim=2)
    null_peak_height = null_curves.square().amax(dim=1).mean(dim=1, keepdim=True).sqrt()
    return groups.unstack_rows(curves.mT).contiguous(), groups.repeat_rows(null_peak_height)


def _select_bin_edges(
    adjacent_distances: Tensor, bin_counts: Tensor, frame_counts: Tensor
) -> Tensor:
    """Return (B, T + 1) frame indices: 0, the inner edges, then `frame_counts` repeated.

    Each evenly spaced edge moves to the largest distance within half a bin, which preserves cuts.
    """
    batch_size, length = len(adjacent_distances), adjacent_distances.shape[1] + 1
    cut_indices = torch.arange(1, length, device=adjacent_distances.device).expand(batch_size, -1)
    edge_indices = ((2 * cut_indices * bin_counts + frame_counts) // (2 * frame_counts)).minimum(
        bin_counts
    )
    edge_offsets = (cut_indices * bin_counts / frame_counts - edge_indices).abs()
    # Among equal distances, prefer the uniform position.
    cut_scores = adjacent_distances.nan_to_num() - 1e-6 * edge_offsets
    max_cut_scores = cut_scores.new_full((batch_size, length + 1), -1).scatter_reduce(
        1, edge_indices, cut_scores, "amax"
    )
    is_selected = (
        (cut_scores == max_cut_scores.gather(1, edge_indices))
        & (edge_indices > 0)
        & (edge_indices < bin_counts)
    )
    edges = frame_counts.expand(-1, length + 1).scatter_reduce(
        1, edge_indices, cut_indices.where(is_selected, frame_counts), "amin"
    )
    return functional.pad(edges[:, 1:], (1, 0))
