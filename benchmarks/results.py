"""Measure the ablations of docs/results.md, with the `small` presets.

    python benchmarks/results.py DATA OUT [--seeds 2] [--jobs 2] [--part NAME ...]

DATA contains the directories charades-clip, qvh-captions and optionally simulated, each with
train.jsonl, dev.jsonl and features.h5. Each part prints its tables and writes them to OUT/NAME.md,
with the full reports in OUT/NAME/. Rerun it to resume or to add seeds: parts share cached runs.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import tables

from selftrain import Grounder, GroundingDataset, InputError, SelftrainError, compare
from selftrain.cli.options import parse_overrides
from selftrain.experiments.grid import Variant
from selftrain.experiments.reports import write_reports
from selftrain.experiments.reports.tables import (
    TABLE_METRICS,
    Table,
    build_tables,
    format_gain,
    format_metric,
)
from selftrain.experiments.results import Comparison
from selftrain_backbones.sqrt import shared_word_overlap

CHARADES, QVH, SIMULATED = "charades-clip", "qvh-captions", "simulated"
DATASETS = {"charades": CHARADES, "qvh": QVH, "simulated": SIMULATED}
PUBLISHED_BACKBONES = ("cpl", "cnm", "wstan", "sqrt")
LOCATE_BY_CONTENT_VARIANT = Variant(
    "by-content", {"locate_by_content": True, "causal_video": False, "diversity_weight": 1}
)
BFLOAT16_VARIANT = Variant("bfloat16", {"bfloat16": True})
ReportBlocks = Iterator[str | Table]


@attrs.define
class BenchmarkRunner:
    options: argparse.Namespace
    part: str = ""
    failure_count: int = 0

    def open_dataset(self, dataset_name: str, split: str) -> GroundingDataset:
        directory = (
            dataset_name == SIMULATED and self.options.simulated
        ) or self.options.data / dataset_name
        return GroundingDataset(directory / f"{split}.jsonl", directory / "features.h5")

    def run_comparison(self, dataset_name: str, **arguments: Any) -> Comparison:
        options = self.options
        if options.skip_recipe:
            arguments["recipes"] = [
                recipe for recipe in arguments["recipes"] if recipe not in options.skip_recipe
            ]
        if options.backbone:
            arguments["backbones"] = [
                backbone for backbone in arguments["backbones"] if backbone in options.backbone
            ]
        comparison = compare(
            self.open_dataset(dataset_name, "train"),
            self.open_dataset(dataset_name, "dev"),
            options.out / "runs" / dataset_name,
            preset="small",
            seeds=options.seeds,
            jobs=options.jobs,
            settings=parse_overrides(options.set),
            **arguments,
        )
        write_reports(comparison, options.out / self.part)
        self.failure_count += len(comparison.failures)
        return comparison


def describe_comparison(comparison: Comparison) -> str:
    return " ".join([comparison.description, *comparison.messages])


def create_grid_part(
    dataset_name: str, backbones: Sequence[str], recipes: Sequence[str], **arguments: Any
) -> Any:
    def run_part(runner: BenchmarkRunner) -> ReportBlocks:
        comparison = runner.run_comparison(
            dataset_name, backbones=backbones, recipes=recipes, **arguments
        )
        yield from (
            describe_comparison(comparison),
            *build_tables(comparison),
            build_confidence_table(comparison),
        )

    return run_part


def build_confidence_table(comparison: Comparison) -> Table:
    return Table(
        "mIoU by quartile of confidence",
        ["backbone", "recipe", "least confident", "second", "third", "most confident"],
        [
            [
                result.spec.backbone,
                result.spec.label,
                *(f"{miou:.1f}" for miou in result.compute_miou_by_confidence()),
            ]
            for result in comparison.results
        ],
    )


def run_pretrained_encoder(runner: BenchmarkRunner) -> ReportBlocks:
    untrained_variant = Variant("untrained", {"epochs": 0, "rounds": 0}, recipe="backbone")
    variants = [
        untrained_variant,
        *(variant for variant in tables.MATCH_VARIANTS if variant.name == "no-cuts"),
    ]
    encoder = runner.options.text_encoder
    yield f"With the text encoder {encoder}."
    yield from create_grid_part(
        QVH, ["match"], ["backbone", "guided"], variants=variants, text_encoder=encoder
    )(runner)


def build_ablation_table(
    title: str,
    comparison: Comparison,
    backbone: str,
    rows: Sequence[tables.Row],
    *baseline_roles: str,
) -> Table:
    metrics, table_rows = TABLE_METRICS, []
    for label, recipe, variant in rows:
        if result := comparison.find(backbone, recipe, variant):
            input_name = tables.get_evaluation_input(label)
            scores = [format_metric(result.summaries[input_name], metric) for metric in metrics]
            gains = result.gains if input_name == "test" else {}
            intervals = [format_gain(gains.get(role)) for role in baseline_roles]
            table_rows.append([label, result.spec.label, *scores, *intervals])
    gain_headers = [
        "mIoU over " + role.replace("no variant", "the full method") for role in baseline_roles
    ]
    return Table(title, ["row", "recipe", *metrics, *gain_headers], table_rows)


def run_cpl_ablations(runner: BenchmarkRunner) -> ReportBlocks:
    paper_tables = {1: tables.CPL_TABLE_1, 3: tables.CPL_TABLE_3, 4: tables.CPL_TABLE_4}
    comparison = runner.run_comparison(
        QVH,
        backbones=["cpl"],
        recipes=tables.list_recipes(*paper_tables.values()),
        variants=tables.CPL_VARIANTS,
        augmented=True,
    )
    yield describe_comparison(comparison)
    for number, rows in paper_tables.items():
        title = f"The rows of the self-training paper's Table {number}"
        table_rows = [*rows, ("(not in the paper)", "control", None)]
        baseline_roles = ("backbone", "control", "no variant")[: 2 if number == 1 else 3]
        yield build_ablation_table(title, comparison, "cpl", table_rows, *baseline_roles)


def run_sqrt_ablations(runner: BenchmarkRunner) -> ReportBlocks:
    comparison = runner.run_comparison(
        QVH, backbones=["sqrt"], recipes=["backbone"], variants=tables.SQRT_VARIANTS
    )
    yield describe_comparison(comparison)
    for number, rows in tables.SQRT_TABLES.items():
        title = f"The rows of SQRT's Table {number}"
        yield build_ablation_table(title, comparison, "sqrt", rows, "no variant")


def create_shared_words_part(dataset_name: str) -> Any:
    def run_part(runner: BenchmarkRunner) -> ReportBlocks:
        comparison = runner.run_comparison(
            dataset_name, backbones=["cpl", "sqrt"], recipes=["backbone"]
        )
        dev, table_rows = runner.open_dataset(dataset_name, "dev"), []
        for result in comparison.results:
            try:
                overlaps = [
                    attrs.astuple(
                        shared_word_overlap(Grounder.load(run.directory), dev, seed=run.seed)
                    )
                    for run in result.runs
                ]
            except InputError as error:  # the dataset may have no two sentences on one video
                yield str(error)
                return
            (pair_count, *_), *columns = zip(*overlaps, strict=True)
            means = ["" if None in ious else f"{statistics.fmean(ious):.1f}" for ious in columns]
            table_rows.append([result.spec.backbone, str(pair_count), *means])
        yield Table(
            "Mean IoU between the moments of two sentences that share words (SQRT's Figure 4)",
            [
                "backbone",
                "pairs",
                "labels",
                "predictions",
                "random words masked",
                "shared words masked",
            ],
            table_rows,
        )

    return run_part


PARTS: dict[str, Callable[[BenchmarkRunner], ReportBlocks]] = {
    "backbones-charades": create_grid_part(
        CHARADES, PUBLISHED_BACKBONES, ["backbone", "paper", "guided"]
    ),
    "backbones-qvh": create_grid_part(QVH, PUBLISHED_BACKBONES, ["backbone", "paper", "guided"]),
    "match-charades": create_grid_part(CHARADES, ["match"], ["backbone", "guided"]),
    "match-qvh": create_grid_part(QVH, ["match"], ["backbone", "guided"]),
    "match-pretrained": run_pretrained_encoder,
    **{
        f"match-ablations-{short_name}": create_grid_part(
            name, ["match"], ["backbone"], variants=tables.MATCH_VARIANTS
        )
        for short_name, name in DATASETS.items()
    },
    **{
        f"guided-{short_name}": create_grid_part(
            name, ["cpl"], ["guided"], variants=tables.GUIDED_VARIANTS
        )
        for short_name, name in DATASETS.items()
    },
    "by-content": create_grid_part(
        CHARADES, ["cpl"], ["guided"], variants=[LOCATE_BY_CONTENT_VARIANT]
    ),
    "bfloat16": create_grid_part(
        QVH, ["cpl", "cnm", "wstan", "sqrt"], ["backbone"], variants=[BFLOAT16_VARIANT]
    ),
    "cpl-ablations": run_cpl_ablations,
    "sqrt-ablations": run_sqrt_ablations,
    "shared-words-qvh": create_shared_words_part(QVH),
    "shared-words-charades": create_shared_words_part(CHARADES),
    "simulated": create_grid_part(SIMULATED, ["cpl", "match"], ["backbone", "guided"]),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--part", nargs="+", action="extend", choices=PARTS, help="default: all")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--simulated", type=Path, help="default: DATA/simulated")
    parser.add_argument("--text-encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--backbone", action="append", help="run only this backbone; repeatable")
    parser.add_argument("--skip-recipe", action="append", help="skip this recipe; repeatable")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="override a setting")
    runner = BenchmarkRunner(parser.parse_args(arguments))
    for part in runner.options.part or PARTS:
        runner.part = part
        try:
            blocks = list(PARTS[runner.part](runner))
        except (SelftrainError, OSError) as error:  # the other parts may need none of its files
            print(f"{runner.part}: {error}", file=sys.stderr)
            runner.failure_count += 1
            continue
        texts = (
            f"{block}\n" if isinstance(block, str) else tables.render_markdown(block)
            for block in blocks
        )
        page = "\n".join([f"## {runner.part}\n", *texts])
        (runner.options.out / f"{runner.part}.md").write_text(page, encoding="utf-8")
        print(page, flush=True)
    return int(runner.failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
