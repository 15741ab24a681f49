"""Resolving a video's duration from every source that states one."""

import functools
from collections import defaultdict

import attrs

from selftrain.errors import InputError
from selftrain.io.features import Features
from selftrain.io.rows import Annotations, Row
from selftrain.io.text_files import format_value

ROUNDING_SECONDS = 1.0
_TOLERATED_ROW_COUNT = 2
_RATE_TOLERANCE = 0.01  # of a rounded seconds_per_feature, such as 0.53 for 16 frames at 30 fps

_CONFLICT_HINT = (
    "A duration is the length of the video, not of a moment. Correct or remove one of the values."
)
_STALE_STORE_HINT = (
    "If the file was truncated or replaced, run `selftrain extract --overwrite` on the "
    "complete video. Otherwise correct or remove the stated duration."
)


class DurationConflictError(InputError):
    """Two sources disagree about a duration."""


class StaleStoreError(DurationConflictError):
    """The features were extracted from another video than the annotated one."""


@attrs.frozen
class DurationCandidate:
    """One source's value for a video's duration.

    Attributes:
        is_recorded: Whether `extract` measured the value.
        is_moment_length: Whether it equals its row's window length, so may describe the moment.
        tolerance: Additional allowed difference from another source, in seconds.
    """

    seconds: float
    source: str
    is_recorded: bool = False
    is_moment_length: bool = False
    tolerance: float = 0.0


class DurationResolver:
    """Collects the sources of each video's duration, and verifies that they agree.

    In order of precedence: a store written by `extract`, the row, the video's other rows,
    `durations`, and `seconds_per_feature` times the number of feature rows.

    Args:
        row_counts: Cache of the number of feature rows by video.
    """

    def __init__(
        self,
        annotations: Annotations,
        features: Features | None = None,
        seconds_per_feature: float | None = None,
        row_counts: dict[str, int] | None = None,
    ) -> None:
        self.annotations, self._features = annotations, features
        self._seconds_per_feature = seconds_per_feature
        self._row_counts = {} if row_counts is None else row_counts
        self._duration_cache: dict[tuple[str, float | None], float | None] = {}

    @functools.cached_property
    def _row_duration_ranges(self) -> dict[str, tuple[float, float]]:
        """The shortest and the longest duration among each video's rows."""
        durations = defaultdict(set)
        for row in self.annotations.rows:
            if row.duration is not None:
                durations[row.video].add(row.duration)
        return {video: (min(values), max(values)) for video, values in durations.items()}

    @functools.cached_property
    def _durations_equal_window_lengths(self) -> bool:
        """True if every moment starts at 0 and ends at its row's duration, which is ambiguous."""
        rows = self.annotations.rows
        return all(
            row.is_duration_window_length(ROUNDING_SECONDS / 2) for row in rows if row.duration
        )

    def resolve_row(self, row: Row) -> float | None:
        """Return the duration of the row's video in seconds, or None if no source states one."""
        key = row.video, row.duration
        if key not in self._duration_cache:
            self._duration_cache[key] = self._select_duration(
                row.video, self._collect_candidates(row)
            )
        return self._duration_cache[key]

    def _select_duration(self, video: str, candidates: list[DurationCandidate]) -> float | None:
        """Return the first candidate's duration, after verifying that all `candidates` agree.

        They may differ by rounding or by two feature rows. A value that equals its moment's length
        is ignored if another source has a longer duration.
        """
        reliable_seconds = [
            candidate.seconds for candidate in candidates if not candidate.is_moment_length
        ]
        min_seconds = max(reliable_seconds, default=0) - ROUNDING_SECONDS
        candidates = [
            candidate
            for candidate in candidates
            if not candidate.is_moment_length or candidate.seconds >= min_seconds
        ]
        for group in filter(
            None, ([candidate for candidate in candidates if not candidate.is_recorded], candidates)
        ):
            shortest, longest = (
                select(group, key=lambda candidate: candidate.seconds) for select in (min, max)
            )
            difference = longest.seconds - shortest.seconds - longest.tolerance - shortest.tolerance
            if difference > ROUNDING_SECONDS and (
                self._features is None
                or difference
                > _TOLERATED_ROW_COUNT * shortest.seconds / self._count_rows(video) + 1e-9
            ):
                is_stale_store = shortest.is_recorded or longest.is_recorded
                raise (StaleStoreError if is_stale_store else DurationConflictError)(
                    f"The video {format_value(video)} has conflicting durations: "
                    f"{shortest.seconds:g} s in {shortest.source} and {longest.seconds:g} s in "
                    f"{longest.source}. {_STALE_STORE_HINT if is_stale_store else _CONFLICT_HINT}"
                )
        return candidates[0].seconds if candidates else None

    def _count_rows(self, video: str) -> int:
        assert self._features is not None
        if video not in self._row_counts:
            self._row_counts[video] = self._features.count_rows(video)
        return self._row_counts[video]

    def _collect_candidates(self, row: Row) -> list[DurationCandidate]:
        video, streams = row.video, self._features.streams if self._features else ()
        candidates = [
            DurationCandidate(seconds, stream.store.name, is_recorded=True)
            for stream in streams
            if (seconds := stream.get_recorded_duration(video))
        ]
        row_durations = filter(None, (row.duration, *self._row_duration_ranges.get(video, ())))
        name, is_moment_length = self.annotations.name, self._durations_equal_window_lengths
        candidates += [
            DurationCandidate(value, name, False, is_moment_length) for value in row_durations
        ]
        if listed_seconds := self.annotations.listed_durations.get(video):
            candidates.append(DurationCandidate(listed_seconds, "--durations"))
        if self._seconds_per_feature and streams:
            row_count = self._count_rows(video)
            source = f"{row_count:,} rows at --seconds-per-feature {self._seconds_per_feature:g}"
            seconds = row_count * self._seconds_per_feature
            candidates.append(
                DurationCandidate(seconds, source, tolerance=_RATE_TOLERANCE * seconds)
            )
        for stream in streams:
            if candidates and stream.padding and stream.padding.rows_per_second:
                row_count, seconds = self._count_rows(video), candidates[0].seconds
                if stream.padding.is_too_short(row_count, seconds):
                    raise DurationConflictError(
                        f"The video {format_value(video)} has duration {seconds:g} s, but its "
                        f"{row_count:,} rows cover "
                        f"{row_count / stream.padding.rows_per_second:.3g} s at the feature rate "
                        f"of the padded videos in {stream.store.name}. It may have been truncated "
                        "or downsampled. Save every video at full length and without padding."
                    )
        return candidates
