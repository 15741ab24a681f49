"""Size-limited reading of text and JSON files, and formatting of values for messages."""

import contextlib
import gc
import io
import json
import re
import reprlib
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, TextIO

from selftrain.errors import InputError

MAX_FILE_BYTES = 2**30
MAX_JSON_CHARACTERS = 2**28  # of one document, which is parsed all at once
MAX_LINE_CHARACTERS = 2**20
MAX_NESTING = 100

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls
_JSON_STRING_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, 1 and -1
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[{]}"))

_SHORT_REPR = reprlib.Repr(maxstring=80, maxother=80, maxlevel=3)


def format_value(value: object) -> str:
    """Return the `repr` of `value`, truncated for a message."""
    return _SHORT_REPR.repr(value)


def format_examples(values: Collection[object], max_count: int = 3) -> str:
    """Format the first `max_count` values, followed by the count of the remaining ones."""
    suffix = f" and {len(values) - max_count:,} more" if len(values) > max_count else ""
    return ", ".join(map(format_value, islice(values, max_count))) + suffix


def pluralize_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def open_text(path: Path, *, max_bytes: int | None = MAX_FILE_BYTES) -> Iterator[TextIO]:
    """Open a UTF-8 file of at most `max_bytes` bytes, and convert read errors to InputError."""
    try:
        if max_bytes is not None and path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes. Split it.")
        with path.open("rb") as binary_file:
            signature = binary_file.peek(8)[:8]
            if signature.startswith(_WORKBOOK_SIGNATURES):
                raise InputError(
                    f"{path} is an Excel workbook or another archive, not a text file. In Excel, "
                    "choose File > Save As > 'CSV UTF-8'. Unpack an archive first."
                )
            if b"\0" in signature:  # it may decode as UTF-8, with a NUL after every letter
                raise _create_encoding_error(path, b"")
            with io.TextIOWrapper(binary_file, encoding="utf-8-sig") as file:
                yield file
    except UnicodeDecodeError as error:
        raise _create_encoding_error(path, error.object[: error.start]) from error
    except OSError as error:
        raise InputError(
            f"{path} could not be read: {error.strerror or error}. Check the path."
        ) from error


def _create_encoding_error(path: Path, decodable_bytes: bytes) -> InputError:
    context = decodable_bytes[-40:].rpartition(b"\n")[2].decode(errors="ignore")
    location = f" after {format_value(context)}" if context else ""
    return InputError(
        f"{path} is not UTF-8 text{location}. Excel's 'CSV', 'Text' and 'Unicode Text' formats "
        "use other encodings: choose File > Save As > 'CSV UTF-8'. In a text editor, save it with "
        "the encoding UTF-8."
    )


def read_bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield every line with its ending. A line above the length limit raises InputError."""
    for line_number, line in enumerate(
        iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), 1
    ):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {line_number}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Write one row per line."
            )
        yield line


def read_numbered_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the stripped non-blank lines, with their 1-based line numbers."""
    return (
        (line_number, text) for line_number, line in enumerate(lines, 1) if (text := line.strip())
    )


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # The default keeps only the last of two equal keys, which would silently drop rows.
    if len(result := dict(pairs)) < len(pairs):
        key = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"the key {format_value(key)} appears twice in one object")
    return result


_JSON_DECODER = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys)


def _exceeds_max_nesting(text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    depth_deltas = _JSON_STRING_PATTERN.sub(b"", text.encode()).translate(
        _DEPTH_DELTAS, _NON_BRACKET_BYTES
    )
    return any(map(MAX_NESTING.__lt__, accumulate(array("b", depth_deltas))))


def parse_json(text: str, path: Path, line_number: int | None = None) -> Any:
    """Parse one JSON value. `path` and `line_number` locate it in error messages."""
    try:
        if _exceeds_max_nesting(text):
            raise ValueError(f"JSON is nested above the limit of {MAX_NESTING} levels")
        return _JSON_DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line_number or error.lineno}, column {error.colno}: not valid JSON "
            f"({error.msg}). Fix the syntax, or copy the file again if it was truncated."
        ) from error
    except ValueError as error:
        location = f"{path}, line {line_number}" if line_number else path
        raise InputError(f"{location}: {error}. Fix or remove that entry.") from error


def read_json(file: TextIO, path: Path) -> Any:
    if len(text := file.read(MAX_JSON_CHARACTERS + 1)) > MAX_JSON_CHARACTERS:
        raise InputError(
            f"{path} is longer than the limit of {MAX_JSON_CHARACTERS:,} characters for one JSON "
            "document. Write it as JSON lines, one row per line."
        )
    return parse_json(text, path)


@contextlib.contextmanager
def disable_gc() -> Iterator[None]:
    """Pause the cyclic garbage collector, which would repeatedly traverse the growing rows."""
    if was_enabled := gc.isenabled():  # unconditional disabling would race with other threads
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
