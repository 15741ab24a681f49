"""Reading pandas, Polars and Arrow tables, and Parquet files. The libraries are optional."""

import importlib.util
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import time, timedelta
from pathlib import Path
from typing import Any

from selftrain.errors import InputError
from selftrain.io.annotations.fields import parse_field_name
from selftrain.io.annotations.values import is_blank
from selftrain.utils.registry import optional_module

_PARQUET_MAGIC = b"PAR1"
_TABLE_CLASSES = {
    "pandas": ("DataFrame",),
    "polars": ("DataFrame", "LazyFrame"),
    "pyarrow": ("Table", "RecordBatch"),
}

type Table = tuple[dict[int, dict[str, Any]], list[str]]  # records by row; unrecognized columns


def find_table_library(value: object) -> str | None:
    """Return the library of a data frame, without importing any, or None for another value."""
    for base in type(value).__mro__:
        library = base.__module__.partition(".")[0]
        if base.__name__ in _TABLE_CLASSES.get(library, ()):
            return library
    return None


def read_data_frame(data_frame: Any) -> Table:
    """Convert the recognized columns to built-in values or None, and skip the blank rows."""
    library = find_table_library(data_frame)
    if library == "pandas":
        if index_levels := [
            name for name in data_frame.index.names if name and name not in data_frame.columns
        ]:
            data_frame = data_frame.reset_index(index_levels)
        names = list(data_frame.columns)
    else:
        names = (
            data_frame.collect_schema().names() if library == "polars" else data_frame.schema.names
        )
    fields_by_column = {
        name: parsed_name[0] for name in names if (parsed_name := parse_field_name(name))
    }
    if repeated_names := [name for name in fields_by_column if names.count(name) > 1]:
        raise InputError(f"The table has several columns {repeated_names[0]!r}. Keep only one.")
    columns: Mapping[str, Any]
    if library == "pandas":
        columns = {
            name: data_frame[name].astype(object).where(data_frame[name].notna(), None)
            for name in fields_by_column
        }
    elif library == "polars":
        columns = (
            data_frame.lazy().select(list(fields_by_column)).collect().to_dict(as_series=False)
        )
    else:
        columns = data_frame.select(list(fields_by_column)).to_pydict()
    rows = zip(
        *(
            [_convert_cell(cell, fields_by_column[name]) for cell in columns[name]]
            for name in fields_by_column
        ),
        strict=True,
    )
    unused_names = [str(name) for name in names if name not in fields_by_column]
    records = {
        index: dict(zip(fields_by_column, row, strict=True))
        for index, row in enumerate(rows)
        if not all(map(is_blank, row))
    }
    return records, unused_names


def _convert_cell(cell: Any, field: str) -> Any:
    # Seconds as text with a suffix, which overrides the unit in the column's name.
    if isinstance(cell, timedelta):
        return f"{cell.total_seconds()}s"
    if isinstance(cell, time):
        return cell.isoformat()
    # pandas converts a column of integers to floats if a cell is missing.
    if field in ("video", "qid") and isinstance(cell, float) and cell.is_integer():
        return int(cell)
    if field == "windows" and isinstance(cell, str):  # as read_csv leaves it
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def is_parquet(path: Path) -> bool:
    """Return whether `path` starts like a Parquet file, or is a directory named *.parquet."""
    if not path.is_file():  # reading a pipe would consume it
        return path.is_dir() and path.suffix.lower() == ".parquet"
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_PARQUET_MAGIC)) == _PARQUET_MAGIC
    return False


def read_parquet(path: Path) -> Table:
    """Read the recognized columns with pyarrow, or with Polars if only that is installed."""
    uses_polars = not importlib.util.find_spec("pyarrow") and importlib.util.find_spec("polars")
    library = optional_module("polars" if uses_polars else "pyarrow.dataset", "parquet")
    try:
        if uses_polars:
            return read_data_frame(library.scan_parquet(path.absolute(), glob=False))
        dataset = library.dataset(path.absolute(), format="parquet", partitioning="hive")
        names = dataset.schema.names
        records, _ = read_data_frame(dataset.to_table(list(filter(parse_field_name, names))))
    except Exception as error:  # the two libraries share no exception class
        raise InputError(
            f"{path} could not be read as Parquet ({str(error)[:200]}). Copy or export it again."
        ) from error
    return records, [name for name in names if not (parse_field_name(name) or name[:2] == "__")]
