"""Writing CSV that spreadsheets open without evaluating its text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from selftrain.utils.console import escape_control_characters

# An apostrophe prevents formula evaluation. Spreadsheets split fields on "," or ";".
_FORMULA_START = r"""(?=[\s"]*[=+\-@])"""
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# Text that a spreadsheet converts to a number, a date, a time or a Boolean.
_CONVERTIBLE_PATTERN = re.compile(
    rf"(?=\D*\d)(?:[\d\s.,:/%$()-]+(?:e[-+]?\d+|[ap]m?)?|[\d\s./-]*{_MONTH}[\d\s./-]*)|true|false",
    re.IGNORECASE,
)


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    """Return CSV text with a header, starting with the byte order mark that Excel needs.

    A string that a spreadsheet would evaluate or convert gets an apostrophe.
    """
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns)
    writer.writeheader()
    writer.writerows({key: _escape_text(value) for key, value in row.items()} for row in rows)
    return "\ufeff" + buffer.getvalue()


def _escape_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = escape_identifier(escape_control_characters(value).replace("\n", " "))
    return re.sub(rf"(^|[;,]){_FORMULA_START}", r"\1'", text)


def escape_identifier(identifier: int | str) -> str:
    """Prefix an apostrophe if a spreadsheet would change `identifier`, as it does 007 or 1E5."""
    text = str(identifier)
    is_short_integer = re.fullmatch(r"0|[1-9]\d{0,10}", text, re.ASCII)
    return f"'{text}" if not is_short_integer and _CONVERTIBLE_PATTERN.fullmatch(text) else text


def unescape_cell(cell: str) -> str:
    """Remove the apostrophes that `format_csv` and `escape_identifier` insert."""
    if "'" not in cell:
        return cell
    cell = re.sub(rf"(^|[;,])'{_FORMULA_START}", r"\1", cell)
    return cell[1:] if cell.startswith("'") and _CONVERTIBLE_PATTERN.fullmatch(cell[1:]) else cell
