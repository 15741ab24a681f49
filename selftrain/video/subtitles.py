"""Reading SRT and WebVTT subtitles, and writing SRT."""

import html
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from selftrain.errors import InputError
from selftrain.io.text_files import format_value
from selftrain.utils.filesystem import write_atomically
from selftrain.utils.registry import optional_module

SUBTITLE_SUFFIXES = (".srt", ".vtt")

_MAX_FILE_BYTES = 2**26
_TIMESTAMP_REGEX = r"(-?(?:\d{1,4}:)?\d{1,4}:\d\d?(?:[,.:]\d{1,9})?)"
_TIMING_PATTERN = re.compile(rf"{_TIMESTAMP_REGEX}\s*-{{1,3}}>\s*{_TIMESTAMP_REGEX}(?:\s.*)?")
_MALFORMED_TIMING_PATTERN = re.compile(
    r"\d+:\d.{0,20}-->|-->\s*\d+:\d|^\d+:\d+:\d+[,.]\d+\W+\d+:\d+:\d+[,.]\d+$"
)
_LINE_PADDING = " \t\0\x1a\xa0\u200e\u200f"  # includes the bidirectional marks of RTL editors
_METADATA_BLOCK_PATTERN = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")
# Ruby annotations, HTML and WebVTT tags, word timestamps, and ASS overrides such as {\an8}.
# SRT does not escape "<", so other tags, as in "press <Enter>", are text.
_MARKUP_PATTERN = re.compile(
    r"<rt>[^<]*</rt>|</?(?:[bcisu]|em|rt|ruby|strong)(?:\.[^<>\s]*)?\s*>"
    r"|</?(?:div|font|lang|p|span|v)(?:[\s.][^<>]*)?>|<\w+\s[^<>=]*=[^<>]*>|</[a-z][^<>]*>"
    r"|<[\d:.]+>|\{\\[^{}]*\}",
    re.IGNORECASE,
)
_LINE_BREAK_PATTERN = re.compile(r"(?i:<br ?/?>)|\\N|\n")
_TRAILING_NUMBER_PATTERN = re.compile(r"(?<=\S)\n{2,}\d+\n*\Z")  # in a double-spaced file
# A difference of chardet's confidences, times the file size: evidence accumulates with length.
_MIN_ENCODING_MARGIN = 3.0
_MAX_ROLLING_GAP_SECONDS = 0.5
_MIN_ROLLING_FRACTION = 0.3  # of the cues that have a pattern, in a file of rolling captions
_MIN_ROLLING_PAIR_COUNT = 3  # if each repetition could also be a second speaker's
_MIN_PHRASE_WORDS = 3  # fewer may be equal by chance
_MAX_REPEATED_WORDS = 100


class Cue(NamedTuple):
    """Plain text that is spoken from `start` to `end`, in seconds."""

    start: float
    end: float
    text: str


def read_subtitles(path: Path) -> list[Cue]:
    """Read an SRT or WebVTT file in any common text encoding. The suffix is ignored.

    Returns:
        The nonempty cues by start time, without markup or the repetitions of rolling captions.

    Raises:
        InputError: The file is unreadable, has an ambiguous encoding or a malformed timing line,
            or is in another format.
    """
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} exceeds the limit of {_MAX_FILE_BYTES:,} bytes. Split it.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} could not be read: {error.strerror}. Check the path.") from error
    text = _decode_text(data, path).replace("\ufeff", "")
    unique_cues = dict.fromkeys(_parse_cues(re.split(r"\r{0,2}\n|\r", text), path))
    cues = sorted(unique_cues, key=lambda cue: cue.start)
    return [
        Cue(start, end, " ".join(text.split()))
        for start, end, text in _deduplicate_rolling_captions(cues)
    ]


def _decode_text(data: bytes, path: Path) -> str:
    """Decode `data`, unless chardet rates two different decodings almost equally."""
    chardet = optional_module("chardet", "video")
    best_match, *other_matches = chardet.detect_all(
        data,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=_MAX_FILE_BYTES,
        prefer_superset=True,
    )
    text = data.decode(best_match["encoding"] or "utf-8", "replace")
    for match in other_matches:
        margin = (best_match["confidence"] - match["confidence"]) * len(data)
        if margin < _MIN_ENCODING_MARGIN and data.decode(match["encoding"], "replace") != text:
            raise InputError(
                f"{path} is not UTF-8, and its text encoding is ambiguous: it could be "
                f"{best_match['encoding']} or {match['encoding']}. Save it as UTF-8."
            )
    return text


def _parse_cues(raw_lines: Sequence[str], path: Path) -> list[Cue]:
    """Split at timing lines, since blank lines between cues may be missing or doubled."""
    lines = [line.strip(_LINE_PADDING) for line in raw_lines]
    is_webvtt = next(filter(None, lines), "").startswith("WEBVTT")
    times_by_line_index = {}
    for index, line in enumerate(lines):
        match = _TIMING_PATTERN.fullmatch(line)
        start, end = map(_parse_timestamp, match.groups()) if match else (0.0, 0.0)
        if end < start or (not match and _MALFORMED_TIMING_PATTERN.search(line)):
            raise InputError(
                f"{path}, line {index + 1}: invalid timing {format_value(line)}. Expected "
                "'00:01:02,500 --> 00:01:04,000', with start <= end. Fix or remove the cue."
            )
        if match:
            times_by_line_index[index] = start, end
    if not times_by_line_index and not is_webvtt and any(lines):
        raise InputError(
            f"{path} has no timing line such as '00:01:02,500 --> 00:01:04,000'. Convert it to "
            "SRT or WebVTT."
        )
    cues = []
    for index, next_index in itertools.pairwise([*times_by_line_index, len(lines)]):
        text_lines = lines[index + 1 : next_index]
        # The last line may be the next cue's number, or its WebVTT identifier.
        has_identifier = is_webvtt and not raw_lines[next_index - 2]
        if (
            next_index < len(lines)
            and text_lines
            and (text_lines[-1].isdecimal() or has_identifier)
        ):
            text_lines.pop()
            blocks = "\n".join(text_lines).split("\n\n")
        else:
            blocks = _TRAILING_NUMBER_PATTERN.sub("", "\n".join(text_lines)).split("\n\n")
        if is_webvtt:
            blocks[1:] = itertools.takewhile(
                lambda block: not _METADATA_BLOCK_PATTERN.match(block.lstrip()), blocks[1:]
            )
        if text := _remove_markup("\n".join(blocks)):
            cues.append(Cue(*times_by_line_index[index], text))
    return cues


def _parse_timestamp(timestamp: str) -> float:
    """Convert [H:]M:S[.fraction] to seconds. A negative time, from a shifted file, becomes 0."""
    if timestamp.count(":") == 3:  # a colon before the milliseconds
        timestamp = ".".join(timestamp.rsplit(":", 1))
    fields = timestamp.replace(",", ".").split(":")
    seconds = sum(float(field) * 60**power for power, field in enumerate(reversed(fields)))
    return 0.0 if timestamp.startswith("-") else round(seconds, 3)


def _remove_markup(text: str) -> str:
    lines = (_MARKUP_PATTERN.sub("", line) for line in _LINE_BREAK_PATTERN.split(text))
    return "\n".join(filter(None, (html.unescape(line).strip() for line in lines)))


def _deduplicate_rolling_captions(cues: list[Cue]) -> list[Cue]:
    """Keep each word of rolling captions once, at its first appearance.

    The decision is per file, so that repetitions and simultaneous speakers in ordinary subtitles
    are kept.
    """
    repeated_counts = [_count_repeated_words(*pair) for pair in itertools.pairwise(cues)]
    if not _has_rolling_text(cues, repeated_counts):
        if not _has_rolling_times(cues):
            return cues
        repeated_counts = [0] * len(repeated_counts)
    deduplicated_cues = cues[:1]
    for cue, repeated_count in zip(cues[1:], repeated_counts, strict=True):
        previous_cue = deduplicated_cues[-1]
        if words := cue.text.split()[repeated_count:]:
            if previous_cue.start < cue.start < previous_cue.end:
                deduplicated_cues[-1] = previous_cue._replace(end=cue.start)
            deduplicated_cues.append(cue._replace(text=" ".join(words)))
        else:
            deduplicated_cues[-1] = previous_cue._replace(end=max(previous_cue.end, cue.end))
    return deduplicated_cues


def _has_rolling_text(cues: Sequence[Cue], repeated_counts: Sequence[int]) -> bool:
    """Return whether cues start with the previous cue's text, other than as speakers' replies."""
    carryover_flags = []
    for (previous_cue, cue), count in zip(itertools.pairwise(cues), repeated_counts, strict=True):
        if count:
            is_simultaneous = cue.start < previous_cue.end - _MAX_ROLLING_GAP_SECONDS
            is_simultaneous_duplicate = is_simultaneous and count == len(cue.text.split())
            carryover_flags.append(
                not is_simultaneous_duplicate and (count >= _MIN_PHRASE_WORDS or "\n" in cue.text)
            )
    pair_count = len(carryover_flags)
    return pair_count > _MIN_ROLLING_FRACTION * len(repeated_counts) and (
        any(carryover_flags) or pair_count >= _MIN_ROLLING_PAIR_COUNT
    )


def _has_rolling_times(cues: Sequence[Cue]) -> bool:
    """Return whether each line stays on a two-line display until the second next line appears."""
    match_count = sum(
        first.start < second.start < third.start and abs(first.end - third.start) < 0.05
        for first, second, third in zip(cues, cues[1:], cues[2:], strict=False)
    )
    return match_count > max(1, _MIN_ROLLING_FRACTION * len(cues))


def _count_repeated_words(previous_cue: Cue, cue: Cue) -> int:
    """Return the word count of the longest suffix of `previous_cue` that is a prefix of `cue`."""
    if cue.start > previous_cue.end + _MAX_ROLLING_GAP_SECONDS:
        return 0
    previous_words, words = previous_cue.text.split(), cue.text.split()
    last_line_length = len(previous_cue.text.rpartition("\n")[2].split())
    min_count = min(last_line_length, _MIN_PHRASE_WORDS)
    max_count = min(len(previous_words), len(words), _MAX_REPEATED_WORDS)
    counts = range(max_count, min_count - 1, -1)
    return next((count for count in counts if previous_words[-count:] == words[:count]), 0)


def write_subtitles(path: Path, cues: Iterable[Cue], backup_path: Path | None = None) -> None:
    """Write a UTF-8 SRT file atomically. An existing file is moved to `backup_path`, if set."""
    blocks = (
        f"{number}\n{_format_timestamp(start)} --> {_format_timestamp(end)}\n{text}\n\n"
        for number, (start, end, text) in enumerate(cues, 1)
    )
    with write_atomically(path, backup_path) as temporary_path:
        temporary_path.write_text("".join(blocks), encoding="utf-8")


def _format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", ",")
