"""Recognizing a `duration` field that holds the length of the moment and not of the video."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import attrs

from selftrain.io.rows import Row

STRICT_TOLERANCE_SECONDS = 0.11  # times rounded to one decimal
_LOOSE_TOLERANCE_SECONDS = 1.01  # times rounded to integer seconds, or an inclusive end
_MAX_OVERRUN_SECONDS = 2.0  # by which a label's end may exceed the video duration


def clear_moment_length_durations(
    rows: Sequence[Row], open_ended_indices: Collection[int]
) -> tuple[list[Row], int]:
    """Clear every duration that is a moment's length. Return the rows and the number cleared.

    Args:
        open_ended_indices: The rows that have a start but no end field. Their window is
            provisionally (start, start + duration).
    """
    if open_ended_indices and _has_video_durations([rows[index] for index in open_ended_indices]):
        return [
            attrs.evolve(row, windows=None) if index in open_ended_indices else row
            for index, row in enumerate(rows)
        ], 0
    rows_with_start = [(row, row.windows[0][0]) for row in rows if row.windows and row.duration]
    # A moment that starts at 0 is uninformative: its length equals its end time.
    offset_rows = [row for row, start in rows_with_start if start > _MAX_OVERRUN_SECONDS]
    applies_to_all = (
        bool(open_ended_indices)
        or 2 * sum(row.is_duration_window_length(_LOOSE_TOLERANCE_SECONDS) for row in offset_rows)
        > len(offset_rows)
        or (
            all(
                row.is_duration_window_length(STRICT_TOLERANCE_SECONDS)
                for row, _ in rows_with_start
            )
            and any(start > STRICT_TOLERANCE_SECONDS for _, start in rows_with_start)
        )
    )
    updated_rows, cleared_count = list(rows), 0
    for index, row in enumerate(rows):
        has_start_offset = _get_start(row) > _MAX_OVERRUN_SECONDS
        if row.duration and (
            applies_to_all
            or (has_start_offset and row.is_duration_window_length(STRICT_TOLERANCE_SECONDS))
        ):
            updated_rows[index] = attrs.evolve(row, duration=None)
            cleared_count += 1
    return updated_rows, cleared_count


def _get_start(row: Row) -> float:
    return row.windows[0][0] if row.windows else 0.0


def _has_video_durations(rows: Sequence[Row]) -> bool:
    """Return whether each video has one duration above all its starts, and some start varies."""
    durations: dict[str, set[float | None]] = defaultdict(set)
    for row in rows:
        durations[row.video].add(row.duration)
    return (
        all(_get_start(row) < (row.duration or 0) for row in rows)
        and all(len(values) == 1 for values in durations.values())
        and len({(row.video, _get_start(row)) for row in rows}) > len(durations)
    )
