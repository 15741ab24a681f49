"""`selftrain compare`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from selftrain.cli import options
from selftrain.errors import InputError
from selftrain.utils.console import print_json, print_stderr

if TYPE_CHECKING:
    from selftrain.experiments.grid import Variant


def parse_variant(text: str) -> Variant:
    """Parse NAME:KEY=VALUE,... The keys `backbone`, `recipe` and `plugin` are not settings."""
    from selftrain.experiments.grid import Variant

    name, _, overrides = (part.strip() for part in text.partition(":"))
    # Only a comma or space before another KEY= is a separator, so a value may be a JSON list.
    assignments = re.split(r"[,\s]+(?=[\w.]+\s*=)", overrides.rstrip(","))
    if not name or not all("=" in assignment[1:] for assignment in assignments):
        raise InputError(
            f"Invalid --variant {text!r}: expected NAME:KEY=VALUE, such as only-v:views=V."
        )
    settings = options.parse_overrides(assignments)
    plugins = settings.pop("plugin", [])
    plugins = tuple(map(str, plugins if isinstance(plugins, list) else [plugins]))
    backbone, recipe = (settings.pop(key, None) for key in ("backbone", "recipe"))
    return Variant(name, settings, backbone and str(backbone), recipe and str(recipe), plugins)


def _split_names(option_values: list[str]) -> list[str]:
    return [name for text in option_values for name in text.replace(",", " ").split()]


def run(
    *,
    train: Annotated[Path, Option(help=options.TRAIN_HELP)],
    test: Annotated[Path, Option(help="Labeled test annotations, used only for scoring.")],
    data_options: options.DataOptions,
    out: Annotated[Path, Option(help="Output directory. Completed runs in it are reused.")],
    backbones: Annotated[
        list[str] | None, Option(help="Installed names or module:Class, as a,b. Default: match.")
    ] = None,
    recipes: Annotated[
        list[str] | None, Option(help="Names or file.py:Class, as a,b. Default: backbone,guided.")
    ] = None,
    seeds: Annotated[int, Option(help="The number of seeds, starting at 0.")] = 3,
    variant: Annotated[
        list[str] | None,
        Option(metavar="NAME:KEY=VALUE,...", help="Add rows with other settings or plugins."),
    ] = None,
    val: options.ValidationFile = None,
    overrides: options.Overrides = None,
    trainer_options: options.TrainerOptions,
    augmented: Annotated[
        bool, Option("--augmented", help="Also evaluate on strongly augmented views.")
    ] = False,
    jobs: Annotated[int, Option(help="Concurrent runs, each on one thread.")] = 1,
    scoring_options: options.ScoringOptions,
    as_json: options.AsJson = False,
) -> None:
    """Train backbones and recipes over several seeds, and compare them with baselines."""
    from selftrain import compare
    from selftrain.experiments.reports import REPORT_RENDERERS
    from selftrain.experiments.reports.tables import print_comparison

    variants = [parse_variant(text) for text in variant or ()]
    comparison = compare(
        data_options.open_dataset(train),
        data_options.open_dataset(test),
        out,
        backbones=_split_names(backbones or ["match"]),
        recipes=_split_names(recipes or ["backbone", "guided"]),
        variants=variants,
        seeds=seeds,
        validation=val and data_options.open_dataset(val),
        settings=options.parse_overrides(overrides),
        augmented=augmented,
        convention=scoring_options.create_convention(),
        jobs=jobs,
        **trainer_options.get_trainer_kwargs(),
    )
    if as_json:
        print_json(comparison.as_json())
    else:
        print_comparison(comparison)
    print_stderr(f"Wrote {', '.join(REPORT_RENDERERS)} to {out}.")
    if comparison.failures:
        print_stderr(f"Failed runs: {len(comparison.failures)}. Rerun the command to retry them.")
        raise Exit(1)
