"""Reading the `durations` argument, and filling in the rows that have no duration."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from selftrain.errors import InputError
from selftrain.io.annotations.data_frames import (
    find_table_library,
    is_parquet,
    read_data_frame,
    read_parquet,
)
from selftrain.io.annotations.fields import find_columns
from selftrain.io.annotations.tables import read_table
from selftrain.io.annotations.values import LocatedRecord, parse_duration, parse_video_id
from selftrain.io.rows import Annotations, Row
from selftrain.io.text_files import format_value, open_text, read_bounded_lines
from selftrain.io.video_ids import VideoIdMatcher
from selftrain.utils.filesystem import PathLike

Durations = PathLike | Sequence[PathLike] | Mapping[str, float]


def _read_records(table: Any) -> Iterable[LocatedRecord]:
    if find_table_library(table):
        records, _ = read_data_frame(table)
    elif is_parquet(path := Path(table)):
        records, _ = read_parquet(path)
    else:
        with open_text(path) as file:
            return read_table(read_bounded_lines(file, path), path, ("video", "duration"))[0]
    return [(f"record {index}", record) for index, record in (records or {0: {}}).items()]


def _iter_duration_entries(source: Any) -> Iterator[tuple[str, Any, Any, float]]:
    """Yield (location, video id, raw duration, seconds per unit) for every entry."""
    is_single_table = isinstance(source, str | os.PathLike) or find_table_library(source)
    if not is_single_table and hasattr(source, "items"):  # a mapping or a pandas Series
        for key, value in source.items():
            yield f"durations[{format_value(key)}]", key, value, 1.0
        return
    for table in [source] if is_single_table else source:
        name = "durations" if find_table_library(table) else str(table)
        for location, record in _read_records(table):
            columns = find_columns(tuple(record))
            if not columns.keys() >= {"video", "duration"}:
                raise InputError(f"{name} needs the columns 'video' and 'duration'.")
            video_column, duration_column = columns["video"], columns["duration"]
            yield (
                f"{name}, {location}",
                record[video_column.name],
                record[duration_column.name],
                duration_column.unit,
            )


def _read_durations(source: Durations) -> dict[str, float]:
    seconds_by_video: dict[str, float] = {}
    for location, key, value, unit in _iter_duration_entries(source):
        try:
            video, seconds = parse_video_id(key), parse_duration(value, unit)
        except InputError as error:
            raise InputError(f"{location}: {error}") from None
        if seconds is not None and seconds_by_video.setdefault(video, seconds) != seconds:
            raise InputError(
                f"{location}: the video {format_value(video)} has duration {seconds:g} s, but an "
                f"earlier entry has {seconds_by_video[video]:g} s. Remove the incorrect entry."
            )
    return seconds_by_video


def attach_durations(annotations: Annotations, source: Durations | None) -> Annotations:
    """Attach the listed durations, and fill in each row that has none.

    Conflicts are left to `DurationResolver`, whose tolerance depends on the features.
    """
    if source is not None:
        provided_durations = _read_durations(source)
        id_matcher = VideoIdMatcher(provided_durations, "The durations")
        matched_durations = {
            video: provided_durations[key]
            for video in dict.fromkeys(row.video for row in annotations.rows)
            if (key := video if video in provided_durations else id_matcher.find_nearest(video))
        }
        listed_durations = {**annotations.listed_durations, **matched_durations}
        annotations = attrs.evolve(annotations, listed_durations=listed_durations)
    rows = annotations.rows
    seconds_by_video = {**annotations.listed_durations}
    seconds_by_video |= {row.video: row.duration for row in rows if row.duration is not None}
    if not any(row.duration is None and row.video in seconds_by_video for row in rows):
        return annotations
    filled_rows = (
        Row(
            row.qid,
            row.video,
            row.sentence,
            seconds_by_video.get(row.video),
            row.windows,
            extras=row.extras,
        )
        if row.duration is None
        else row
        for row in rows
    )
    return attrs.evolve(annotations, rows=tuple(filled_rows))
