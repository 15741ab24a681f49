"""Reading CSV and TSV files, including spreadsheet exports."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import attrs

from selftrain.errors import InputError
from selftrain.io.annotations.fields import (
    FIELD_NAMES,
    TIME_FIELDS,
    Column,
    find_columns,
    parse_field_name,
)
from selftrain.io.annotations.values import LocatedRecord, build_annotations
from selftrain.io.rows import Annotations
from selftrain.io.text_files import format_examples, format_value, parse_json
from selftrain.utils.spreadsheets import unescape_cell

DELIMITERS = ",\t;|"
MAX_HEADER_LINE = 50  # titles and comments may precede the header

_INTEGER_PATTERN = re.compile(r"0|-?[1-9]\d{0,17}", re.ASCII)
_GROUPED_NUMBER_PATTERNS = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{group}'’ \xa0\u202f]\d{{3}})+(?:[{mark}]\d+)?")
    for mark, group in (".,", ",.")
}
_UNGROUPED_NUMBER_PATTERNS = {
    mark: re.compile(rf"[-+−]?\d*[{mark}]\d+(?:[eE][-+]?\d+)?(?:\s*s\w*)?") for mark in ".,"
}

Record = dict[str, Any]


def read_table(
    lines: Iterable[str], path: Path, required_fields: tuple[str, str]
) -> tuple[Iterator[LocatedRecord], list[str]]:
    """Return the records, keyed by the recognized column names, and the unrecognized names."""
    lines = iter(lines)
    first_lines = list(islice(lines, MAX_HEADER_LINE))
    header_index, delimiter, header = _find_header(first_lines, path, required_fields)
    try:
        columns = find_columns(tuple(header))
    except InputError as error:
        raise InputError(f"{path}, line {header_index + 1}: {error}") from None
    body_start = header_index + 1
    body_rows = _iter_rows(chain(first_lines[body_start:], lines), path, delimiter, body_start)
    records = [
        (line_number, _create_record(cells, header, columns, path, line_number))
        for line_number, cells in body_rows
        if cells != header  # concatenated tables repeat it
    ]
    time_columns = {columns[field].name for field in TIME_FIELDS if field in columns}
    time_cells = {record[name] for _, record in records for name in time_columns}
    decimal_marks = _detect_decimal_marks(time_cells)
    normalized_cells = {cell: _normalize_number(cell, decimal_marks) for cell in time_cells}
    for _, record in records:
        for name in time_columns:
            record[name] = normalized_cells[record[name]]
    used_indices = {column.index for column in columns.values()}
    unused_names = [name for index, name in enumerate(header) if name and index not in used_indices]
    return ((f"line {line_number}", record) for line_number, record in records), unused_names


def read_table_annotations(lines: Iterable[str], path: Path, layout: str) -> Annotations:
    records, unused_names = read_table(lines, path, ("video", "sentence"))
    return add_unused_column_warning(build_annotations(records, str(path), layout), unused_names)


def add_unused_column_warning(annotations: Annotations, unused_names: list[str]) -> Annotations:
    warnings = [f"Ignored columns: {format_examples(unused_names, 10)}."] if unused_names else []
    return attrs.evolve(annotations, warnings=(*warnings, *annotations.warnings))


def _find_header(
    first_lines: list[str], path: Path, required_fields: tuple[str, str]
) -> tuple[int, str, list[str]]:
    """Return the line index, delimiter and cells of the first line with `required_fields`."""
    for header_index, line in enumerate(first_lines):
        for delimiter in DELIMITERS:
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            if {
                parsed_name[0] for parsed_name in map(parse_field_name, cells) if parsed_name
            }.issuperset(required_fields):
                return header_index, delimiter, [cell.strip() for cell in cells]
    if not (first_line := next((line.strip() for line in first_lines if line.strip()), "")):
        raise InputError(
            f"{path} is empty. Expected a table with the header '{','.join(required_fields)}'."
        )
    expected = " and ".join(
        f"a {field} column ({', '.join(' '.join(FIELD_NAMES[field]).split()[:5])}, ...)"
        for field in required_fields
    )
    raise InputError(
        f"{path} starts with {format_value(first_line)}, and none of its first {MAX_HEADER_LINE} "
        f"lines is a header with {expected}. Add or fix the header, such as "
        f"'{','.join(required_fields)}'."
    )


def _iter_rows(
    lines: Iterable[str], path: Path, delimiter: str, line_offset: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the starting line number and the stripped cells of each non-blank row."""
    row_lines: list[str] = []

    def buffer_lines() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    line_number = line_offset + 1
    try:
        for cells in csv.reader(buffer_lines(), delimiter=delimiter, skipinitialspace=True):
            if len(row_lines) > 1 or row_lines[0].count('"') % 2:
                # An unclosed quote would consume the following rows, so parse strictly.
                list(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
            if any(stripped_cells := [cell.strip() for cell in cells]):
                yield line_number, stripped_cells
            line_number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{path}, line {line_number}: a cell is longer than the limit of "
                f"{csv.field_size_limit():,} characters. Shorten it or remove its column."
                + " It spans several lines, so a closing quote may be missing."
                * (len(row_lines) > 1)
            ) from error
        raise InputError(
            f"{path}, line {line_number}: the row could not be split into cells ({error}). Close "
            'its quotes, and write a quote within a cell as "".'
        ) from error


def _create_record(
    cells: list[str], header: list[str], columns: dict[str, Column], path: Path, line_number: int
) -> Record:
    if any(cells[len(header) :]):
        raise InputError(
            f"{path}, line {line_number}: the row has {len(cells)} cells, but the header has "
            f"{len(header)}. Quote any sentence or number that contains the delimiter."
        )
    cells += [""] * (len(header) - len(cells))
    record: Record = {
        column.name: unescape_cell(cells[column.index]) for column in columns.values()
    }
    if qid_column := columns.get("qid"):
        text = record[qid_column.name]
        record[qid_column.name] = int(text) if _INTEGER_PATTERN.fullmatch(text) else text or None
    if windows_column := columns.get("windows"):
        text = record[windows_column.name]
        try:
            record[windows_column.name] = parse_json(text, path, line_number) if text else None
        except InputError:
            record[windows_column.name] = text  # reported like any other invalid time
    return record


def _detect_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the unambiguous decimal marks: 2,5 implies the comma, and 1,234 implies nothing."""
    decimal_marks: set[str] = set()
    for cell in cells:
        if len(valid_marks := _find_valid_marks(cell)) == 1:
            decimal_marks.update(mark for mark in valid_marks if mark in cell)
    return decimal_marks


def _find_valid_marks(cell: str) -> list[str]:
    """Return the decimal marks under which `cell` is a well-formed number."""
    return [
        mark
        for mark in ".,"
        if _UNGROUPED_NUMBER_PATTERNS[mark].fullmatch(cell)
        or _GROUPED_NUMBER_PATTERNS[mark].fullmatch(cell)
    ]


def _normalize_number(cell: str, decimal_marks: set[str]) -> str | InputError:
    """Return the number with a decimal point and no grouping, or an error if it is ambiguous."""
    if not (valid_marks := _find_valid_marks(cell)):
        return cell
    if len(valid_marks) > 1 and ("," in cell or ("." in cell and "," in decimal_marks)):
        if len(decimal_marks) != 1:
            return InputError(
                f"{format_value(cell)} is ambiguous: the separator could be a decimal mark or a "
                "thousands separator. Write every time with a decimal point and no digit "
                "grouping."
            )
        valid_marks = list(decimal_marks)
    grouping = "." if valid_marks[0] == "," else ","
    return re.sub(rf"[{grouping}'’\s]", "", cell).replace(",", ".")
