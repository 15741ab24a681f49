"""Selecting ranked moments from a backbone's proposals."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from selftrain.core.backbone import Proposals
from selftrain.core.batch import Batch
from selftrain.core.ordering import condition_on_order
from selftrain.core.spans import compute_expected_iou, gather_spans, rank_spans
from selftrain.errors import InputError
from selftrain.io.predictions import PRESENCE_THRESHOLD, Moment

MomentArray = NDArray[np.float32]  # one row's (N, 5) `Moment` fields, best first

type _Row = tuple[int, int, Proposals, int]  # video, dataset row, its batch's proposals, batch row

_MIN_ROWS_PER_GROUP = 64
_PADDING_VALUES = {"spans": 0, "scores": -math.inf, "weights": 0, "confidence": 0}


def select_moments(
    proposals: Proposals, top: int, calibrate: Callable[[Tensor], Tensor] | None = None
) -> list[MomentArray]:
    """Return each row's `top` moments, with times as video fractions."""
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}.")
    ranked_indices = rank_spans(proposals.spans, proposals.scores, top=top, nms=proposals.nms)
    gather_indices = ranked_indices.clamp(min=0)
    spans = gather_spans(proposals.spans.float(), gather_indices)
    if proposals.confidence is None:
        confidence = compute_expected_iou(spans, proposals.spans, proposals.compute_probabilities())
    else:
        confidence = proposals.confidence.gather(1, gather_indices)
    if calibrate is not None:
        confidence = calibrate(confidence)
    presence = torch.full_like(confidence, PRESENCE_THRESHOLD, dtype=torch.float32)
    if proposals.presence is not None:
        presence.copy_(proposals.presence.clamp(0, 1)[:, None])
    columns = [
        proposals.scores.gather(1, gather_indices).float(),
        confidence.float().clamp(0, 1),
        presence,
    ]
    moment_table = torch.cat([spans, torch.stack(columns, dim=2)], dim=2)
    moment_counts = (ranked_indices >= 0).sum(dim=1).tolist()
    return [
        row[:count] for row, count in zip(moment_table.cpu().numpy(), moment_counts, strict=True)
    ]


def are_proposals_finite(proposals: Proposals) -> bool:
    """Return whether every row has a finite best score, and its used slots have finite values."""
    is_used = proposals.scores != -math.inf
    # x - x is 0 if x is finite, and otherwise NaN.
    slot_fields = (
        *proposals.spans.unbind(2),
        proposals.scores,
        proposals.weights,
        proposals.confidence,
    )
    values = torch.stack([field.float() for field in slot_fields if field is not None])
    finiteness_sum = (values - values).where(is_used, 0).sum()
    if proposals.presence is not None:
        finiteness_sum += proposals.presence.sum()
    return bool(is_used.any(dim=1).all()) and math.isfinite(finiteness_sum)


def iter_ordered_proposals(
    batch_outputs: Iterable[tuple[Batch, Proposals]],
) -> Iterator[tuple[list[int], Proposals]]:
    """Yield the row indices of complete videos and their proposals, conditioned on row order.

    Args:
        batch_outputs: Batches with their proposals. A video's rows are consecutive, and may span
            batches.
    """

    def iter_rows() -> Iterator[_Row]:
        for batch, proposals in batch_outputs:
            weights = proposals.compute_probabilities()
            weighted_proposals = attrs.evolve(proposals, weights=weights, cache=None)
            for index, video_and_row in enumerate(
                zip(batch.videos.tolist(), batch.rows.tolist(), strict=True)
            ):
                yield *video_and_row, weighted_proposals, index

    for group in _iter_video_groups(iter_rows()):
        videos, rows, source_proposals, indices = zip(*group, strict=True)
        fields: dict[str, Tensor] = {}
        for name in (*_PADDING_VALUES, "presence"):
            if getattr(source_proposals[0], name) is not None:
                row_values = [
                    getattr(batch_proposals, name)[index].cpu()
                    for batch_proposals, index in zip(source_proposals, indices, strict=True)
                ]
                fields[name] = (  # K may differ between batches
                    pad_sequence(row_values, batch_first=True, padding_value=_PADDING_VALUES[name])
                    if name in _PADDING_VALUES
                    else torch.stack(row_values)
                )
        proposals = Proposals(**fields, nms=source_proposals[0].nms)
        yield list(rows), condition_on_order(proposals, torch.tensor(videos))


def _iter_video_groups(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    """Yield the rows of several complete videos at once, to amortize the per-call overhead."""
    videos = (list(group) for _, group in itertools.groupby(rows, key=lambda row: row[0]))
    # `condition_on_order` would apply its default NMS to a video's only row too.
    for _, compatible_videos in itertools.groupby(
        videos, key=lambda video: len(video) == 1 and video[0][2].nms is None
    ):
        pending_rows: list[_Row] = []
        for video_rows in compatible_videos:
            pending_rows += video_rows
            if len(pending_rows) >= _MIN_ROWS_PER_GROUP:
                yield pending_rows
                pending_rows = []
        if pending_rows:
            yield pending_rows


def create_moments(moments: MomentArray, duration: float) -> list[Moment]:
    """Convert to seconds, rounded to float32's six digits so that 82 s is not 81.999998."""
    digits = 6 - math.ceil(math.log10(duration))

    def to_seconds(fraction: float) -> float:
        return min(round(fraction * duration, digits), duration)

    return [
        Moment(to_seconds(start), to_seconds(end), *scores)
        for start, end, *scores in moments.tolist()
    ]
