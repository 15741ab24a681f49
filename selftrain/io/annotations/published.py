"""Readers for the layouts of published datasets. Each yields (location, record) pairs."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from selftrain.errors import InputError
from selftrain.io.annotations.values import LocatedRecord, RawRow, to_seconds
from selftrain.io.text_files import format_value, parse_json, read_numbered_lines


def parse_charades_line(line: str) -> RawRow | None:
    """Parse a line such as `AB12C 2.0 7.5##person folds a map.`. Return None if it is malformed."""
    head, marker, sentence = line.partition("##")
    fields = head.rsplit(maxsplit=2)
    if not marker or len(fields) != 3:
        return None
    try:
        return RawRow(fields[0], sentence, None, [(float(fields[1]), float(fields[2]))])
    except ValueError:
        return None


def read_charades_rows(lines: Iterable[str], path: Path) -> Iterator[LocatedRecord]:
    for line_number, line in read_numbered_lines(lines):
        if (raw_row := parse_charades_line(line)) is None:
            raise InputError(
                f"{path}, line {line_number}: {format_value(line)} is not a Charades-STA row. "
                "Expected 'VIDEO START END##sentence'. Fix or remove the line."
            )
        yield f"line {line_number}", raw_row


def read_jsonl_rows(lines: Iterable[str], path: Path) -> Iterator[LocatedRecord]:
    """Yield one JSON record per line (QVHighlights, Lighthouse and custom files)."""
    for line_number, line in read_numbered_lines(lines):
        yield f"line {line_number}", parse_json(line, path, line_number)


def read_array_rows(document: Any, path: Path) -> Iterator[LocatedRecord]:
    """Yield the elements of a JSON array: CPL's 4-element lists, or records."""
    if not isinstance(document, list):
        raise InputError(
            f"{path}: expected a JSON array of rows, got {type(document).__name__}. Pass another "
            "--layout, or omit it to detect the layout."
        )
    if document and isinstance(document[0], dict) and "num_segments" in document[0]:
        raise InputError(
            f"{path} is in DiDeMo's layout, which has no built-in reader. Convert it to JSON "
            "lines with vid, query and relevant_windows in seconds."
        )
    for item_number, record in enumerate(document, 1):
        yield f"item {item_number}", record


def read_keyed_rows(
    document: Any, path: Path, *, are_frame_numbers: bool | None = None
) -> Iterator[LocatedRecord]:
    """Yield the rows of a JSON object keyed by video id (ActivityNet, TACoS, the -CD variants).

    `are_frame_numbers` is True for timestamps in frames, False for seconds, and None to detect it.
    """
    if not isinstance(document, dict):
        raise InputError(
            f"{path}: expected a JSON object keyed by video id, got {type(document).__name__}. "
            "Pass another --layout, or omit it to detect the layout."
        )
    for video, record in document.items():
        location = f"video {format_value(video)}"
        try:
            raw_rows = _parse_video(video, record, are_frame_numbers)
        except InputError as error:
            raise InputError(f"{path}, {location}: {error}") from None
        for sentence_number, raw_row in enumerate(raw_rows, 1):
            yield f"{location}, sentence {sentence_number}", raw_row


def uses_frame_numbers(record: dict[str, Any]) -> bool:
    """Return whether `record` has `num_frames` and no duration, as in TACoS."""
    return "num_frames" in record and not _has_duration(record)


def _has_duration(record: dict[str, Any]) -> bool:
    return "duration" in record or "video_duration" in record


def _parse_video(video: str, record: Any, are_frame_numbers: bool | None) -> list[RawRow]:
    if not isinstance(record, dict) or not isinstance(record.get("sentences"), list):
        raise InputError(
            '"sentences" is missing or is not a list. Write each video as '
            '{"duration": 80.2, "timestamps": [[0, 9.5]], "sentences": ["A kite rises."]}.'
        )
    sentences, windows = record["sentences"], record.get("timestamps")
    if not windows:
        windows = [None] * len(sentences)
    elif not isinstance(windows, list) or len(windows) != len(sentences):
        # The labels are unusable, but the sentences can still be trained on.
        message = (
            f'"timestamps" is {format_value(windows)}, but expected a list with one window for '
            f'each of the {len(sentences)} "sentences". Make the lengths equal.'
        )
        windows = [InputError(message)] * len(sentences)
    elif (
        are_frame_numbers is None
        and "fps" in record
        and ("num_frames" in record) == _has_duration(record)
    ):
        message = (
            'the unit of "timestamps" is ambiguous. Pass --layout tacos for frame numbers, or '
            "--layout activitynet for seconds."
        )
        windows = [InputError(message)] * len(sentences)
    duration = record.get("duration", record.get("video_duration"))
    if are_frame_numbers or (are_frame_numbers is None and uses_frame_numbers(record)):
        fps = _parse_frame_rate(record.get("fps"))
        windows = [_convert_frames_to_seconds(window, fps) for window in windows]
        duration = _convert_frames_to_seconds(record.get("num_frames"), fps) or duration
    return [
        RawRow(video, sentence, duration, window)
        for sentence, window in zip(sentences, windows, strict=True)
    ]


def _parse_frame_rate(value: Any) -> float:
    with contextlib.suppress(InputError):
        if (fps := to_seconds(value)) > 0:
            return fps
    raise InputError(
        f'"fps" is {format_value(value)}, but timestamps in frames require a frame rate > 0. Set '
        '"fps".'
    )


def _convert_frames_to_seconds(frames: Any, fps: float, depth: int = 2) -> Any:
    """Divide frame numbers by `fps`. Invalid values are left for row validation."""
    if isinstance(frames, list) and depth:
        return [_convert_frames_to_seconds(frame, fps, depth - 1) for frame in frames]
    try:
        return to_seconds(frames) / fps
    except InputError:
        return frames
