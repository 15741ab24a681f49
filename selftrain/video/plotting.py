"""Plotting a prediction: the score over time, with thumbnails of the moments."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from selftrain.core.hooks import HookDispatcher
from selftrain.errors import InputError
from selftrain.io.predictions import Moment
from selftrain.models.grounder import Grounder
from selftrain.utils.console import escape_control_characters
from selftrain.utils.filesystem import write_atomically
from selftrain.utils.registry import optional_module
from selftrain.video.container import read_timeline
from selftrain.video.decoding import decode_thumbnail
from selftrain.video.timestamps import format_timestamp

_IMAGE_FORMATS = ("png", "jpg", "jpeg", "svg", "pdf")
_MAX_THUMBNAIL_COUNT = 5
_THUMBNAIL_SHORT_SIDE = 180
_TOP_MOMENT_COLOR, _MOMENT_COLOR, _SCORE_COLOR = "#d55e00", "#999999", "#0072b2"


def get_image_format(path: Path) -> str:
    """Return the Matplotlib format for the suffix of `path`, or raise `InputError`."""
    image_format = path.suffix.lower().removeprefix(".")
    if image_format not in _IMAGE_FORMATS:
        raise InputError(
            f"The plot path {path} (--picture) must end in one of: .{', .'.join(_IMAGE_FORMATS)}"
        )
    return image_format


@torch.no_grad()
def compute_frame_scores(model: Grounder, frames: Any, sentence: str) -> NDArray[Any]:
    """Return (T,) scores for (T, D) `frames`.

    The score is the backbone's `similarity` if it defines one, and otherwise the total
    probability of the proposals that contain the frame.
    """
    batch = model.batch(frames, [sentence])
    if callable(similarity := getattr(model.backbone, "similarity", None)):
        return np.asarray(similarity(batch)[0].float().cpu())
    proposals = HookDispatcher(model.backbone).proposals(batch)
    frame_count = len(frames)
    start_indices, end_indices = (
        (proposals.spans[0].cpu() * frame_count).round().long().unbind(dim=1)
    )
    probabilities = proposals.compute_probabilities()[0].cpu()
    probability_deltas = torch.zeros(frame_count + 1).index_add(0, start_indices, probabilities)
    probability_deltas.index_add_(0, end_indices, -probabilities)
    return probability_deltas.cumsum(dim=0)[:frame_count].numpy()


def save_plot(
    path: Path, video_path: Path, sentence: str, scores: NDArray[Any], moments: Sequence[Moment]
) -> None:
    """Write a plot of the (T,) `scores` and the top `moments` of `video_path` to `path`."""
    timeline, plotted_moments = read_timeline(video_path), moments[:_MAX_THUMBNAIL_COUNT]
    figure_class = optional_module("matplotlib.figure", "video").Figure
    figure = figure_class(figsize=(12, 6), layout="constrained")
    title = textwrap.fill(escape_control_characters(sentence), 120, max_lines=2)
    figure.suptitle(title, parse_math=False, usetex=False)
    timeline_figure, thumbnail_figure = figure.subfigures(2, 1, height_ratios=(2, 1))

    score_axes, rank_axes = timeline_figure.subplots(2, 1, sharex=True, height_ratios=(5, 2))
    edges = np.linspace(0, timeline.duration, len(scores) + 1)
    score_axes.plot(
        edges, np.append(scores, scores[-1]), drawstyle="steps-post", color=_SCORE_COLOR, lw=1
    )
    score_axes.set(xlim=(0, timeline.duration), ylabel="score")
    score_axes.axvspan(
        plotted_moments[0].start, plotted_moments[0].end, color=_TOP_MOMENT_COLOR, alpha=0.2
    )
    rank_axes.set(yticks=range(1, len(plotted_moments) + 1), ylim=(len(plotted_moments) + 0.6, 0.4))
    rank_axes.set(xlabel="seconds", ylabel="rank")
    thumbnail_axes = thumbnail_figure.subplots(1, len(plotted_moments), squeeze=False)[0]
    for rank, (moment, axes) in enumerate(
        zip(plotted_moments, thumbnail_axes, strict=True), start=1
    ):
        color = _TOP_MOMENT_COLOR if rank == 1 else _MOMENT_COLOR
        center_seconds = (moment.start + moment.end) / 2
        # The edge line keeps a bar visible when it is narrower than one pixel.
        rank_axes.barh(
            rank, moment.end - moment.start, 0.6, moment.start, color=color, ec=color, lw=2
        )
        axes.imshow(decode_thumbnail(video_path, timeline, center_seconds, _THUMBNAIL_SHORT_SIDE))
        axes.set_axis_off()
        time_range = f"{format_timestamp(moment.start)} to {format_timestamp(moment.end)}"
        axes.set_title(f"{rank}. {time_range}\nconfidence {moment.confidence:.2f}", fontsize=10)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=get_image_format(path), dpi=110)
