"""The `selftrain` command. Each command's module imports torch only when it runs."""

import atexit
import gc
import importlib
import io
import sys
import warnings
from typing import Annotated

import typer

from selftrain import __version__
from selftrain.cli.options import expand_option_groups
from selftrain.errors import SelftrainError
from selftrain.utils.console import print_stderr, print_stdout

COMMANDS = (
    "demo",
    "check",
    "train",
    "predict",
    "evaluate",
    "score",
    "select_rows",
    "finetune",
    "compare",
    "extract",
    "locate",
    "search",
    "import_checkpoint",
    "plugins",
)

app = typer.Typer(
    help="Weakly supervised temporal sentence grounding: train, predict and evaluate.",
    epilog="For an example on synthetic data, run: selftrain demo",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in COMMANDS:
    run = importlib.import_module(f"selftrain.cli.{name}").run
    # By default, typer truncates a command's summary to one line.
    summary = (run.__doc__ or "").partition(". ")[0].rstrip(".")
    app.command(name.replace("_", "-"), short_help=summary)(expand_option_groups(run))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_stdout(f"selftrain {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that need no command."""


def _skip_final_collection() -> None:
    """Skip the garbage collection of torch's objects at exit, which takes 0.3 s."""
    if "triton" in sys.modules:  # it would print its uncollected objects as leaks
        gc.unfreeze()
    else:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv[1:]`), and raise SystemExit.

    The exit status is 0 on success, 1 if a comparison has failed runs or training fails its
    label-free check, 2 for invalid input or an I/O error, and 130 after Ctrl-C.
    """
    if arguments is None:
        atexit.register(_skip_final_collection)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot encode all of Unicode
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_stderr(f"Warning: {message}")
            app(arguments, prog_name="selftrain")
    except (SelftrainError, OSError) as error:
        print_stderr(f"Error: {error}")
        sys.exit(2)
