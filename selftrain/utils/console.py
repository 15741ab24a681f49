"""Terminal output: results on stdout, diagnostics on stderr. Markup is not interpreted."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

# Control characters, lone surrogates and bidirectional override characters.
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]"
)


def escape_control_characters(text: object) -> str:
    """Return `text` with terminal control characters replaced by escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], str(text))


def print_stdout(text: object) -> None:
    """Print a line of a command's result."""
    stdout.print(escape_control_characters(text))


def print_stderr(text: object) -> None:
    """Print a diagnostic message."""
    stderr.print(escape_control_characters(text))


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*map(escape_control_characters, header), box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    # A pipe has no terminal width, so cells are not wrapped.
    console = stdout if stdout.is_terminal else Console(markup=False, emoji=False, width=1000)
    console.print(table)


def create_progress_bar() -> progress.Progress:
    """Return a transient progress bar with an ETA, disabled if stderr is not a terminal."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
        redirect_stdout=False,
    )
