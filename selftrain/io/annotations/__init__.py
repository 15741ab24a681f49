"""Reading (video, sentence) rows from annotation files or from Python records."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from selftrain.errors import InputError
from selftrain.io.annotations import data_frames, published
from selftrain.io.annotations.durations import Durations, attach_durations
from selftrain.io.annotations.tables import add_unused_column_warning, read_table_annotations
from selftrain.io.annotations.values import LocatedRecord, build_annotations
from selftrain.io.rows import Annotations
from selftrain.io.text_files import (
    MAX_LINE_CHARACTERS,
    disable_gc,
    format_examples,
    format_value,
    open_text,
    parse_json,
    read_bounded_lines,
    read_json,
)
from selftrain.utils.config import format_choices
from selftrain.utils.filesystem import PathLike
from selftrain.utils.registry import list_extension_names, load_extension, wrap_plugin_errors

__all__ = ["LAYOUTS", "AnnotationSource", "Durations", "Reader", "read_annotations"]

AnnotationSource = PathLike | Iterable[Any] | Annotations
Reader = Callable[[Path], Iterable[Any]]

_TABLE_LAYOUTS = ("csv", "tsv")
_LINE_READERS: dict[str, Callable[[Iterable[str], Path], Iterator[LocatedRecord]]] = {
    "charades": published.read_charades_rows,
    "jsonl": published.read_jsonl_rows,
}
_DOCUMENT_READERS: dict[str, Callable[[Any, Path], Iterator[LocatedRecord]]] = {
    "cpl": published.read_array_rows,
    "json": published.read_array_rows,
    "activitynet": partial(published.read_keyed_rows, are_frame_numbers=False),
    "charades-cd": partial(published.read_keyed_rows, are_frame_numbers=False),
    "tacos": partial(published.read_keyed_rows, are_frame_numbers=True),
}
LAYOUTS = (*_TABLE_LAYOUTS, *_LINE_READERS, *_DOCUMENT_READERS, "parquet")


def read_annotations(
    source: AnnotationSource,
    *,
    layout: str | Reader | None = None,
    durations: Durations | None = None,
) -> Annotations:
    """Read annotation rows in their original order. No row is dropped.

    Args:
        source: A file path, a pandas, Polars or Arrow table, or records: dicts, `Row`s or
            (video, sentence) pairs.
        layout: A name in `LAYOUTS`, an installed reader's name, or a function from a path to
            records. None detects a built-in layout from the file's content.
        durations: Video durations in seconds for rows that have none: one or more CSV paths, or a
            mapping from video id to duration.

    Returns:
        The validated rows. A row with invalid timestamps is kept, with `windows=None` and a message
        in `Annotations.timestamp_errors`.

    Raises:
        InputError: The source is unreadable, empty, malformed or above a size limit.
        PluginError: A custom reader raised an exception, or no library can read Parquet.
    """
    with disable_gc():
        if isinstance(source, Annotations):
            annotations = source
        elif isinstance(source, str | os.PathLike):
            annotations = _read_layout(Path(source), layout)
        elif data_frames.find_table_library(source):
            annotations = _read_table(data_frames.read_data_frame(source), "the table", "records")
        elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
            annotations = _read_records(enumerate(source), "the annotations", "records")
        else:
            raise InputError(
                f"annotations={format_value(source)} has the unsupported type "
                f"{type(source).__name__}. Pass a file path, a DataFrame or a list of records."
            )
        return attach_durations(annotations, durations)


def _read_records(records: Iterable[tuple[int, Any]], name: str, layout: str) -> Annotations:
    located_records = ((f"record {index}", record) for index, record in records)
    return build_annotations(located_records, name, layout)


def _read_table(table: data_frames.Table, name: str, layout: str) -> Annotations:
    records, unused_names = table
    try:
        return add_unused_column_warning(_read_records(records.items(), name, layout), unused_names)
    except InputError as error:
        if not unused_names:
            raise
        raise InputError(
            f"{error} Unrecognized columns: {format_examples(unused_names, 10)}."
        ) from None


def _read_layout(path: Path, layout: str | Reader | None) -> Annotations:
    if layout is None or (isinstance(layout, str) and layout.lower() in LAYOUTS):
        return _read_builtin_layout(path, layout and layout.lower())
    if isinstance(layout, str):
        if (name := layout.lower()) not in (installed_names := list_extension_names("reader")):
            hint = format_choices(name, [*LAYOUTS, *installed_names])
            raise InputError(f"Unknown layout {layout!r}. {hint}")
        reader = load_extension("reader", name)
    else:
        name, reader = getattr(layout, "__name__", type(layout).__name__), layout
    hint = "Check that the file has the format that this reader expects."
    with wrap_plugin_errors(f"The reader {name!r} failed on {path}", hint):
        records = list(reader(path))
    return _read_records(enumerate(records), str(path), name)


def _read_builtin_layout(path: Path, layout: str | None) -> Annotations:
    """Read a file in a built-in `layout`. With None, the layout is detected from the content."""
    if layout == "parquet" or (layout is None and data_frames.is_parquet(path)):
        return _read_table(data_frames.read_parquet(path), str(path), "parquet")
    with open_text(path) as file:
        if layout is None:
            if not file.seekable():
                raise InputError(
                    f"{path} is not seekable, so its layout cannot be detected. Pass --layout, or "
                    "save it to a regular file."
                )
            layout = _detect_line_layout(file.read(MAX_LINE_CHARACTERS), path)
            file.seek(0)
        lines = read_bounded_lines(file, path)
        if layout in _TABLE_LAYOUTS:
            return read_table_annotations(lines, path, layout)
        if layout in _LINE_READERS:
            return build_annotations(_LINE_READERS[layout](lines, path), str(path), layout)
        document = read_json(file, path)
    if layout is not None:
        return build_annotations(_DOCUMENT_READERS[layout](document, path), str(path), layout)
    if isinstance(document, dict) and _is_record(document):  # one multi-line record
        document = [document]
    read_rows = (
        published.read_keyed_rows if isinstance(document, dict) else published.read_array_rows
    )
    return build_annotations(
        read_rows(document, path), str(path), _detect_document_layout(document)
    )


def _is_record(value: Any) -> bool:
    """Return whether a JSON value is a single record rather than a document of records."""
    if isinstance(value, list):
        return bool(value) and not isinstance(value[0], list | dict)
    return any(isinstance(field, str) for field in value.values()) and not any(
        isinstance(field, dict) and "sentences" in field for field in value.values()
    )


def _detect_line_layout(prefix: str, path: Path) -> str | None:
    """Detect a line-based layout from a file's `prefix`. Return None for a JSON document."""
    first_line, _, remainder = prefix.lstrip().partition("\n")
    if not first_line:
        raise InputError(f"{path} is empty. Expected at least one row with a video and a sentence.")
    if first_line.startswith("{") or (
        first_line.startswith("[") and first_line[1:].lstrip()[:1] in '[{"]'
    ):
        try:
            return "jsonl" if _is_record(parse_json(first_line, path)) else None
        except InputError:
            # Either way the file is parsed next, and a syntax error is reported with its line.
            return (
                "jsonl"
                if first_line.startswith("{") and remainder.lstrip().startswith('{"')
                else None
            )
    if first_line.startswith(("```", "//", "/*")) and remainder.lstrip().startswith(("{", "[")):
        raise InputError(
            f"{path} starts with {format_value(first_line)}, which is not JSON. Remove that line."
        )
    lines = [first_line, *remainder.split("\n", 3)[:3]]
    if any(published.parse_charades_line(line) for line in lines):
        return "charades"
    return "tsv" if any("\t" in line for line in lines) else "csv"


def _detect_document_layout(document: Any) -> str:
    if isinstance(document, list):
        return "cpl" if document and isinstance(document[0], list) else "json"
    if not isinstance(record := next(iter(document.values()), None), dict):
        return "activitynet"
    if published.uses_frame_numbers(record):
        return "tacos"
    return "charades-cd" if "video_duration" in record else "activitynet"
