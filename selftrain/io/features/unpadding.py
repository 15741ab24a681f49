"""Detecting and removing the rows with which a store pads its videos to a common length.

A run of equal rows at one end of a video is either padding or content (silence, a static scene).
It counts as padding only if a sample of the store confirms it: the rows before the run are
proportional to the videos' durations while the stored rows are not, or, without durations, most
videos have one length and end in such a run.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Literal

import attrs
import numpy as np
from numpy.typing import NDArray

from selftrain.io.features.arrays import Frames

type PaddingLayout = Literal["trailing", "leading", "centered", "looped"]

_LAYOUTS: tuple[PaddingLayout, ...] = ("trailing", "leading", "centered", "looped")
_MIN_PADDING_ROWS = 3
_MAX_PERIOD_CANDIDATES = 8
_SCREENING_SAMPLE_SIZE = 4
PADDING_SAMPLE_SIZE = 48
# Deviation of a video's row count from duration * rows_per_second: absolute plus relative.
_ROW_TOLERANCE, _RELATIVE_TOLERANCE = 2, 0.02


@attrs.frozen
class Padding:
    """How a store is padded.

    Attributes:
        layout: Position of the padding. "looped" repeats the video after its last row.
        is_constant_fill: Whether the padding is a constant such as 0, not a repeated content row.
        has_constant_content: Whether the content has rows equal to the padding, as in silence.
        rows_per_second: The feature rate, if it is constant. It separates padding from equal
            rows that belong to the video.
    """

    layout: PaddingLayout
    is_constant_fill: bool
    rows_per_second: float | None
    has_constant_content: bool

    def remove_from(self, frames: Frames, duration: float | None) -> Frames:
        end_padded_frames = _move_padding_to_end(frames, self.layout)
        if self.is_constant_fill and not _is_fill_value(end_padded_frames[-1]):
            return frames
        row_count = _count_content_rows(end_padded_frames)
        if self.rows_per_second and duration:
            expected_count = self.rows_per_second * duration
            tolerance = 1 if self.has_constant_content else _get_row_count_tolerance(expected_count)
            if expected_count - row_count > tolerance or not row_count:
                row_count = max(round(expected_count), 1)
        # Looped content may itself be periodic, so its rows are copied from the original frames.
        end_padded_frames = frames if self.layout == "looped" else end_padded_frames
        return _copy_content_rows(end_padded_frames, row_count, self.layout)

    def is_too_short(self, row_count: int, duration: float) -> bool:
        """Return whether `row_count` rows cannot cover `duration` seconds at the store's rate."""
        expected_count = (self.rows_per_second or 0) * duration
        return expected_count - row_count > 2 * _get_row_count_tolerance(expected_count)


@attrs.frozen
class _VideoProfile:
    """Measurements of one video, oriented so that any padding is at the end.

    Attributes:
        has_long_run: The final run of equal rows is much longer than any repetition before it.
        has_distinct_run: In addition, its value does not occur before it.
        has_interior_run: The content itself has blank or repeated rows.
    """

    duration: float | None
    total_count: int
    content_count: int
    ends_in_fill: bool
    has_long_run: bool
    has_distinct_run: bool
    has_interior_run: bool


def detect_padding(
    read_frames: Callable[[str], Frames | None],
    durations: Mapping[str, float | None],
    other_videos: Iterable[str] = (),
) -> Padding | None:
    """Infer a store's padding from a bounded sample. An unpadded store usually costs four reads.

    Args:
        read_frames: Returns a video's stored rows, or None if they cannot be read.
        durations: The videos in use, each with its duration in seconds if that is known.
        other_videos: Further videos of the store, used if `durations` has too few.
    """
    videos = sorted(durations, key=lambda video: durations[video] or np.inf)
    layouts = {
        layout
        for frames in map(read_frames, videos[:_SCREENING_SAMPLE_SIZE])
        for layout in _LAYOUTS
        if frames is not None and _ends_in_run(_move_padding_to_end(frames, layout))
    }
    if not layouts:
        return None
    # The shortest videos have the most padding, and may be the only ones with any.
    shortest_count = PADDING_SAMPLE_SIZE // 3
    stride = max(len(videos) // (PADDING_SAMPLE_SIZE - shortest_count), 1)
    sample = videos[:shortest_count] + videos[shortest_count::stride]
    if len(sample) < _SCREENING_SAMPLE_SIZE:
        sample += [
            video for video in islice(other_videos, PADDING_SAMPLE_SIZE) if video not in durations
        ]
    profiles: dict[PaddingLayout, list[_VideoProfile]] = {
        key: [] for key in _LAYOUTS if key in layouts
    }
    for video in sample:
        if (frames := read_frames(video)) is not None and (frames != frames[0]).any():
            for layout, layout_profiles in profiles.items():
                end_padded_frames = _move_padding_to_end(frames, layout)
                layout_profiles.append(_profile_video(end_padded_frames, durations.get(video)))
    return next(filter(None, (_fit_padding(*item) for item in profiles.items())), None)


def estimate_feature_rate(videos: Sequence[tuple[int, float]]) -> float | None:
    """Return the rows per second of (row count, duration) pairs, if nearly all share one rate."""
    if not videos:
        return None
    row_counts, seconds = np.array(videos, float).T
    rate = float(np.median(row_counts / seconds))
    return rate if _is_within_tolerance(row_counts, rate * seconds).mean() >= 0.9 else None


def remove_padding_at_rate(
    frames: Frames, duration: float, rows_per_second: float | None, *, fill_only: bool = False
) -> Frames:
    """Remove a single video's padding, if exactly the other rows cover `duration` at this rate.

    With `fill_only`, a repeated real row is never padding.
    """
    expected_count = (rows_per_second or 0) * duration
    tolerance = _get_row_count_tolerance(expected_count)
    if not rows_per_second or len(frames) - expected_count <= tolerance:
        return frames
    for layout in _LAYOUTS:
        end_padded_frames = _move_padding_to_end(frames, layout)
        if not np.array_equal(end_padded_frames[-1], end_padded_frames[-2]):
            continue
        profile = _profile_video(end_padded_frames, duration)
        is_candidate = profile.has_long_run and (profile.ends_in_fill or not fill_only)
        if is_candidate and abs(profile.content_count - expected_count) <= tolerance:
            return _copy_content_rows(end_padded_frames, profile.content_count, layout)
    return frames


def _copy_content_rows(end_padded_frames: Frames, row_count: int, layout: PaddingLayout) -> Frames:
    # A copy, so that a cache of the result does not keep the padding in memory.
    return end_padded_frames[: row_count or None][:: -1 if layout == "leading" else 1].copy()


def _get_row_count_tolerance[T: (float, NDArray[np.float64])](row_count: T) -> T:
    return _ROW_TOLERANCE + _RELATIVE_TOLERANCE * row_count


def _is_within_tolerance(
    row_counts: NDArray[np.float64], expected_counts: NDArray[np.float64]
) -> NDArray[np.bool_]:
    return np.asarray(
        np.abs(row_counts - expected_counts) <= _get_row_count_tolerance(expected_counts)
    )


def _move_padding_to_end(frames: Frames, layout: PaddingLayout) -> Frames:
    """Return the content followed by a run of equal rows, if `frames` are padded in this layout."""
    if layout in ("trailing", "leading"):
        return frames[:: -1 if layout == "leading" else 1]
    if layout == "looped":
        period = _find_period(frames)
        return np.pad(frames[:period], ((0, len(frames) - period), (0, 0)))
    is_content = (frames != frames[-1]).any(axis=1)
    leading_count, trailing_count = int(is_content.argmax()), int(is_content[::-1].argmax())
    is_centered = abs(leading_count - trailing_count) <= 1
    return np.roll(frames, -leading_count, axis=0) if is_centered else frames


def _find_period(frames: Frames) -> int:
    """Return the index at which the video starts again, or its length if it does not."""
    is_first_row = (frames == frames[0]).all(axis=1)
    restart_indices = np.flatnonzero(is_first_row[1:] & ~is_first_row[:-1]) + 1
    for index in restart_indices[:_MAX_PERIOD_CANDIDATES].tolist():
        if not is_first_row[index:].all() and np.array_equal(frames[index:], frames[:-index]):
            return int(index)
    return len(frames)


def _ends_in_run(frames: Frames) -> bool:
    tail = frames[-_MIN_PADDING_ROWS:]
    return len(frames) > _MIN_PADDING_ROWS and bool((tail == tail[-1]).all())


def _is_fill_value(row: Frames) -> bool:
    """Return whether a row is one constant, such as 0 or -1, rather than repeated content."""
    return bool(row.min() == row.max()) and (len(row) > 1 or not row.any())


def _count_content_rows(frames: Frames) -> int:
    differing_indices = np.flatnonzero((frames != frames[-1]).any(axis=1))
    run_start = int(differing_indices[-1]) + 1 if len(differing_indices) else 0
    return run_start if _is_fill_value(frames[-1]) else run_start + 1


def _profile_video(frames: Frames, duration: float | None) -> _VideoProfile:
    content_count = _count_content_rows(frames)
    content, padding_count = frames[:content_count], len(frames) - content_count
    last_row_recurs = bool((content[:-1] == frames[-1]).all(axis=1).any())
    is_constant_fill, longest_run = _is_fill_value(frames[-1]), 1
    if not is_constant_fill:
        change_indices = np.flatnonzero((content[1:] != content[:-1]).any(axis=1))
        longest_run = int(np.diff(change_indices, prepend=-1, append=content_count - 1).max())
    has_long_run = padding_count > 2 * longest_run
    run_flags = (
        has_long_run,
        has_long_run and not last_row_recurs,
        last_row_recurs or longest_run > 1,
    )
    return _VideoProfile(duration, len(frames), content_count, is_constant_fill, *run_flags)


def _fit_padding(layout: PaddingLayout, profiles: list[_VideoProfile]) -> Padding | None:
    is_uniform = (
        len(profiles) > 1
        and len({profile.total_count for profile in profiles}) == 1
        and 2 * sum(profile.has_distinct_run for profile in profiles) >= len(profiles)
    )
    if layout == "looped" and len({profile.content_count for profile in profiles}) < 2:
        return None  # periodic content
    profiles_with_duration = [profile for profile in profiles if profile.duration]
    if len(profiles_with_duration) < 2:
        return _create_padding(layout, profiles, None) if is_uniform else None
    seconds, total_counts, content_counts, long_run_flags = np.array(
        [
            (profile.duration, profile.total_count, profile.content_count, profile.has_long_run)
            for profile in profiles_with_duration
        ],
        float,
    ).T
    # Silence only shortens the content, so the feature rate is the upper envelope of the ratios.
    upper_rate = np.quantile((content_counts - 1) / seconds, 0.95, method="higher")
    rate = float(
        np.quantile(
            (content_counts / seconds)[_is_within_tolerance(content_counts, upper_rate * seconds)],
            0.6,
        )
    )
    inliers = _is_within_tolerance(content_counts, rate * seconds)
    unpadded_rate = np.quantile(total_counts / seconds, 0.5, method="lower")
    has_more_inliers = (
        inliers.sum() > _is_within_tolerance(total_counts, unpadded_rate * seconds).sum()
    )
    has_excess_rows = (total_counts > rate * seconds) & ~_is_within_tolerance(
        total_counts, rate * seconds
    )
    confirmed_count = (inliers & has_excess_rows & (long_run_flags > 0)).sum()
    excess_content_count = (~inliers & (content_counts > rate * seconds)).sum()
    padding = _create_padding(layout, profiles, rate)
    if has_more_inliers and confirmed_count > max(
        excess_content_count, 0.2 * has_excess_rows.sum()
    ):
        # Outliers end in silence if the store has any. Otherwise they have another frame rate.
        is_rate_constant = (
            padding.has_constant_content
            or (inliers | (content_counts == total_counts)).mean() >= 0.9
        )
        return padding if is_rate_constant else attrs.evolve(padding, rows_per_second=None)
    if not is_uniform:
        return None
    if inliers.mean() >= 0.9:  # all durations are nearly equal
        return padding
    if not np.ptp(content_counts) or (
        np.ptp(seconds) and np.corrcoef(seconds, content_counts)[0, 1] > 0.5
    ):
        return attrs.evolve(padding, rows_per_second=None)
    return None


def _create_padding(
    layout: PaddingLayout, profiles: list[_VideoProfile], rate: float | None
) -> Padding:
    padded_profiles = [profile for profile in profiles if profile.has_long_run]
    is_constant_fill = 2 * sum(profile.ends_in_fill for profile in padded_profiles) > len(
        padded_profiles
    )
    has_constant_content = any(
        profile.has_interior_run for profile in profiles if profile.ends_in_fill == is_constant_fill
    )
    return Padding(layout, is_constant_fill, rate, has_constant_content)
