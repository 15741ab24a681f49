"""Converting the raw values of any layout to validated rows."""

import contextlib
import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from selftrain.errors import InputError
from selftrain.io.annotations.fields import Column, find_columns
from selftrain.io.annotations.moment_lengths import clear_moment_length_durations
from selftrain.io.rows import Annotations, Row, Window
from selftrain.io.text_files import format_examples, format_value, pluralize_count

MAX_SENTENCE_CHARACTERS = 100_000
MAX_ID_CHARACTERS = 4096
MAX_WINDOWS = 10_000

_MISSING_VALUE_MARKERS = frozenset(
    ("", "-", "–", "—", "?", "na", "n/a", "#n/a", "nan", "none", "null")
)
_REAL_TYPES = (numbers.Real, Decimal)
_ASCII_SIGNS = str.maketrans("−．：", "-.:")
_CLOCK_PATTERN = re.compile(r"(-?)(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,5}):([0-5]\d(?:[.,]\d+)?)")
_NUMBER_PATTERN = re.compile(
    r"([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)(?:\s*(s|secs?|seconds?))?"
)


class RawRow(NamedTuple):
    """An unvalidated row. `units` holds seconds per unit of the start, end and duration."""

    video: Any
    sentence: Any
    duration: Any = None
    windows: Any = None
    qid: Any = None
    units: tuple[float, float, float] = (1.0, 1.0, 1.0)
    is_open_ended: bool = False  # no end field: the window's end is its start plus `duration`
    text_features: Any = None


# A record and its location in the file, such as "line 7".
LocatedRecord = tuple[str, Any]


def is_blank(value: Any) -> bool:
    """Return whether `value` is a missing value, such as an empty cell or NaN."""
    if isinstance(value, str):
        return value.strip().lower() in _MISSING_VALUE_MARKERS
    return value is None or (isinstance(value, float) and math.isnan(value))


def to_seconds(value: Any, unit: float = 1.0) -> float:
    """Parse a number, or text such as "65.5", "1:05.5" or "0:01:05", as finite seconds.

    `unit` is the seconds per unit of a number without a suffix. Invalid values raise InputError.
    """
    seconds = math.nan
    if isinstance(value, str):
        text = value.strip().translate(_ASCII_SIGNS)
        if number_match := _NUMBER_PATTERN.fullmatch(text):
            seconds = float(number_match[1]) * (1.0 if number_match[2] else unit)
        elif clock_match := _CLOCK_PATTERN.fullmatch(text):
            sign, hours, minutes, seconds_text = clock_match.groups("0")
            integer_seconds, _, fraction = seconds_text.replace(",", ".").partition(".")
            # Parsed as one decimal string, so that 1:05.1 and 65.1 give the same float.
            total_seconds = int(hours) * 3600 + int(minutes) * 60 + int(integer_seconds)
            seconds = float(f"{sign}{total_seconds}.{fraction}")
    elif type(value) in (float, int) or (
        isinstance(value, _REAL_TYPES) and not isinstance(value, bool)
    ):
        try:
            seconds = float(value) * unit
        except OverflowError:
            seconds = math.inf
    elif isinstance(value, InputError):  # a parsing error deferred by the layout's reader
        raise InputError(*value.args)
    if not math.isfinite(seconds):
        raise InputError(
            f"{format_value(value)} is not a time. Expected finite seconds (65.5) or a clock time "
            "(1:05.5)."
        )
    return seconds


def parse_duration(value: Any, unit: float = 1.0) -> float | None:
    """Return a positive duration in seconds, or None for a missing value."""
    if is_blank(value):
        return None
    seconds = to_seconds(value, unit)
    if seconds <= 0:
        raise InputError(
            f"the duration {format_value(value)} must be > 0. Set it to the video's length in "
            "seconds, or omit it."
        )
    return seconds


def parse_video_id(value: Any) -> str:
    if isinstance(value, str):
        video = value.strip()
    elif isinstance(value, numbers.Integral | PurePath) and not isinstance(value, bool):
        video = str(value)
    else:
        video = ""
    if not 0 < len(video) <= MAX_ID_CHARACTERS:
        raise InputError(
            f"{format_value(value)} is not a video id. Expected an integer or a string of 1 to "
            f"{MAX_ID_CHARACTERS:,} characters."
        )
    return video


def _parse_sentence(value: Any) -> str:
    if not isinstance(value, str) or not (sentence := value.replace("\xa0", " ").strip()):
        raise InputError(
            f"{format_value(value)} is not a sentence. Expected a non-empty string. Fix or remove "
            "the row."
        )
    if len(sentence) > MAX_SENTENCE_CHARACTERS:
        raise InputError(
            f"the sentence has {len(sentence):,} characters, above the limit of "
            f"{MAX_SENTENCE_CHARACTERS:,}. Shorten it."
        )
    return sentence


def parse_qid(value: Any) -> int | str:
    if type(value) is int or isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and value.is_integer():  # data frames store integers as floats
        return int(value)
    raise InputError(f"{format_value(value)} is not a qid. Expected an integer or a string.")


def _parse_windows(value: Any, units: tuple[float, ...]) -> tuple[Window, ...] | None:
    if isinstance(value, InputError):
        raise InputError(*value.args)
    if hasattr(value, "tolist"):
        value = value.tolist()
        if isinstance(value, list):  # a data frame read from Parquet holds an array of arrays
            value = [item.tolist() if hasattr(item, "tolist") else item for item in value]
    if not isinstance(value, list | tuple):
        if is_blank(value):
            return None
        value = [value]
    elif len(value) == 2 and not isinstance(value[0], list | tuple):
        value = [value]
    if len(value) > MAX_WINDOWS:
        raise InputError(
            f"the row has {len(value):,} windows, above the limit of {MAX_WINDOWS:,}. Merge "
            "windows or split the row."
        )
    windows = []
    for pair in value:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"{format_value(pair)} is not a window. Write it as [start, end].")
        start, end = pair
        if not (is_blank(start) or is_blank(end)):
            windows.append((to_seconds(start, units[0]), to_seconds(end, units[1])))
        elif not (is_blank(start) and is_blank(end)):
            raise InputError(
                f"the window {format_value(pair)} lacks a start or an end. Set both or neither."
            )
    return tuple(windows) or None


def _parse_mapping(record: Mapping[str, Any]) -> RawRow:
    columns = find_columns(tuple(record))
    for field, default_key in (("video", "vid"), ("sentence", "query")):
        if field not in columns:
            raise InputError(
                f"no {field} among the keys {format_examples(record, 8) or '(none)'}. "
                f"Add it as {default_key!r} or {field!r}."
            )
    fields = {field: record[column.name] for field, column in columns.items()}
    start_unit, end_unit, duration_unit = (
        columns[field].unit if field in columns else 1.0 for field in ("start", "end", "duration")
    )
    windows = fields.get("windows")
    is_open_ended = False
    if windows is not None:
        start_unit = end_unit = 1.0  # a column such as start_ms does not set their unit
    elif "end" not in fields and "moment_length" in fields:
        length_column = columns["moment_length"]
        windows = _create_window(
            fields.get("start"), start_unit, fields["moment_length"], length_column
        )
        start_unit = end_unit = 1.0
        is_open_ended = length_column == columns.get("duration")
    elif "start" in fields or "end" in fields:
        windows = [(fields.get("start"), fields.get("end"))]
    raw_values = (
        fields["video"],
        fields["sentence"],
        fields.get("duration"),
        windows,
        fields.get("qid"),
    )
    return RawRow(
        *raw_values,
        (start_unit, end_unit, duration_unit),
        is_open_ended,
        fields.get("text_features"),
    )


def _create_window(start: Any, start_unit: float, length: Any, length_column: Column) -> Any:
    """Return [(start, start + length)] in seconds, None for no start, or the parsing error."""
    if is_blank(start):
        return None
    try:
        start_seconds = to_seconds(start, start_unit)
        return [(start_seconds, round(start_seconds + to_seconds(length, length_column.unit), 9))]
    except InputError as error:
        return error


def parse_time_fields(fields: Mapping[str, Any]) -> tuple[Window, ...] | None:
    """Return the windows in seconds that a record's `fields` define, or None if none is valid."""
    try:
        raw_row = _parse_mapping({**fields, "vid": None, "query": None})
        return _parse_windows(raw_row.windows, raw_row.units)
    except InputError:
        return None


def _parse_record(record: Any) -> RawRow:
    if isinstance(record, RawRow):
        return record
    if isinstance(record, dict | Mapping):  # the dict check is much faster
        return _parse_mapping(record)
    if isinstance(record, Row):
        return RawRow(record.video, record.sentence, record.duration, record.windows, record.qid)
    if isinstance(record, list | tuple) and len(record) == 2:
        return RawRow(*record)
    if isinstance(record, list | tuple) and len(record) == 4:
        video, duration, window, sentence = record
        return RawRow(video, sentence, duration, window)
    raise InputError(
        f"{format_value(record)} is not a row. Expected an object with a video and a sentence, a "
        "[video, sentence] pair, or [video, duration, [start, end], sentence]."
    )


def _create_extras(text_features: Any) -> dict[str, Any] | None:
    """Return `Row.extras`. The text features are validated when they are read."""
    if is_blank(text_features):
        return None
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if isinstance(text_features, str):  # a table's cell
            text_features = json.loads(text_features)
        if isinstance(text_features, list) or getattr(text_features, "dtype", None) == np.object_:
            text_features = np.array(list(text_features), np.float32)
    return {"text_features": text_features}


def build_annotations(records: Iterable[LocatedRecord], name: str, layout: str) -> Annotations:
    """Validate the records. Errors raise, except those kept in `Annotations.timestamp_errors`."""
    rows: list[Row] = []
    timestamp_errors = []
    open_ended_indices = set()
    for location, record in records:
        try:
            raw_row = _parse_record(record)
            video, sentence = parse_video_id(raw_row.video), _parse_sentence(raw_row.sentence)
            duration = parse_duration(raw_row.duration, raw_row.units[2])
            qid = len(rows) if raw_row.qid is None else parse_qid(raw_row.qid)
        except InputError as error:
            raise InputError(f"{name}, {location}: {error}") from None
        try:
            windows = _parse_windows(raw_row.windows, raw_row.units)
        except InputError as error:
            windows = None
            timestamp_errors.append(f"{name}, {location}: {error}")
        if raw_row.is_open_ended and windows:
            open_ended_indices.add(len(rows))
        extras = _create_extras(raw_row.text_features)
        rows.append(Row(qid, video, sentence, duration, windows, extras=extras))
    if not rows:
        raise InputError(
            f"{name} has no rows. Expected at least one row with a video and a sentence."
        )
    rows, cleared_count = clear_moment_length_durations(rows, open_ended_indices)
    warning = (
        f"In {pluralize_count(cleared_count, 'row')}, the duration equals end minus start, so it "
        "is treated as the moment length. Pass the video durations with --durations."
    )
    return Annotations(
        tuple(rows), name, layout, tuple(timestamp_errors), (warning,) * bool(cleared_count)
    )
