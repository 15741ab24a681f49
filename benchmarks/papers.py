"""Reproduce the tables of the self-training paper and of SQRT, next to the published scores.

    python benchmarks/papers.py ANNOTATIONS OUT --word-vectors glove.txt \\
        --i3d i3d_features.hdf5 --c3d sub_activitynet_v1-3.c3d.hdf5

ANNOTATIONS contains charades-cpl/{train,test}.json, the files that CPL ships, and
activitynet/{train,val_2}.json. Omit --i3d or --c3d to skip a dataset. It prints a time
estimate first. Rerun it to resume. It has not been run on the real features.
"""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import tables
from published import ACTIVITYNET, CHARADES, TABLES, ModelConfig, PublishedRow, PublishedTable

from selftrain import GroundingDataset, InputError, SelfTrainer, SelftrainError, compare
from selftrain.experiments.grid import Variant, plan_runs
from selftrain.experiments.reports.tables import Table, format_gain, format_metric
from selftrain.experiments.results import Comparison

# Training file, test file, and the test file's row count.
ANNOTATION_FILES = {
    CHARADES: ("charades-cpl/train.json", "charades-cpl/test.json", 3158),
    ACTIVITYNET: ("activitynet/train.json", "activitynet/val_2.json", 17031),
}
FULL_CHARADES_FILES = ("charades/charades_sta_train.txt", "charades/charades_sta_test.txt", 3720)
_TIMED_ROW_COUNT = 64
DatasetPair = tuple[GroundingDataset, GroundingDataset]


@attrs.frozen
class ComparisonJob:
    """One comparison: every row of every table that uses one model."""

    model_config: ModelConfig
    recipes: list[str]
    variants: list[Variant]
    datasets: DatasetPair
    preset: str
    settings: dict[str, Any]
    trainer_options: dict[str, Any]

    def estimate_seconds(self) -> float:
        """Estimate one seed's training time from an epoch of each stage on a few rows."""
        train = self.datasets[0]
        train_subset = train.replace_rows(train.annotations.rows[:_TIMED_ROW_COUNT])
        specs = plan_runs([self.model_config.backbone], self.recipes, self.variants, {})
        short_schedule = {
            "epochs": 1,
            "rounds": int(self.recipes != ["backbone"]),
            "student_epochs": 1,
        }
        trainer = SelfTrainer(
            self.model_config.backbone,
            recipe="paper",
            preset=self.preset,
            settings=self.settings | short_schedule,
            quiet=True,
            **self.trainer_options,
        )
        for _ in range(2):  # the first pass includes imports and device warm-up
            trainer.fit(train_subset)
        seconds_by_stage: Counter[str] = Counter()
        for record in trainer.history:
            seconds_by_stage[record["stage"]] += record["seconds"] * len(train) / len(train_subset)
        # Only variants that change the backbone need separate pretraining.
        pretraining_count = 1 + sum(
            spec.recipe == "backbone" and bool(spec.variant) for spec in specs
        )
        round_seconds = sum(
            4 * seconds_by_stage["backbone"]
            if spec.recipe in ("control", "augment")
            else 3 * seconds_by_stage["student"] + seconds_by_stage["teacher"]
            for spec in specs
            if spec.recipe != "backbone"
        )
        return (
            pretraining_count * self.settings["epochs"] * seconds_by_stage["backbone"]
            + self.settings["rounds"] * round_seconds
        )

    def run_comparison(self, options: argparse.Namespace) -> Comparison:
        model_config = self.model_config
        return compare(
            *self.datasets,
            options.out / f"{model_config.dataset}-{model_config.backbone}-{model_config.epochs}",
            backbones=[model_config.backbone],
            recipes=self.recipes,
            variants=self.variants,
            seeds=options.seeds,
            preset=self.preset,
            settings=self.settings,
            augmented=model_config.backbone == "cpl",
            jobs=options.jobs,
            **self.trainer_options,
        )


def open_datasets(
    dataset_name: str, features_path: Path, options: argparse.Namespace
) -> DatasetPair:
    *files, expected_row_count = (
        FULL_CHARADES_FILES
        if dataset_name == CHARADES and options.full_charades
        else ANNOTATION_FILES[dataset_name]
    )
    directory, durations = options.annotations, None
    if files[0].endswith(".txt"):
        durations = [directory / f"charades/Charades_v1_{split}.csv" for split in ("train", "test")]
    train, test = (
        GroundingDataset(directory / file_name, features_path, durations=durations)
        for file_name in files
    )
    if len(test) != expected_row_count and not options.smoke:
        raise InputError(
            f"{directory / files[1]} has {len(test):,} rows, expected {expected_row_count:,}. "
            "Scores on other rows are not comparable with the papers'. Use the published file."
        )
    return train, test


def plan_jobs(options: argparse.Namespace) -> list[ComparisonJob]:
    feature_paths = {CHARADES: options.i3d, ACTIVITYNET: options.c3d}
    datasets_by_name = {
        name: open_datasets(name, path, options) for name, path in feature_paths.items() if path
    }
    rows = [row for table in TABLES for row in table.rows if row.model.dataset in datasets_by_name]
    jobs = []
    for model_config in dict.fromkeys(row.model for row in rows):
        model_rows = [row for row in rows if row.model == model_config]
        short_schedule = {"epochs": 1, "rounds": 1, "student_epochs": 1} if options.smoke else {}
        jobs.append(
            ComparisonJob(
                model_config,
                list(dict.fromkeys(row.recipe for row in model_rows)),
                list({row.variant.name: row.variant for row in model_rows if row.variant}.values()),
                datasets_by_name[model_config.dataset],
                "small" if options.smoke else model_config.dataset,
                model_config.settings | short_schedule,
                {"word_vectors": options.word_vectors, "device": options.device},
            )
        )
    return jobs


def build_comparison_table(
    table: PublishedTable, completed_jobs: Mapping[ModelConfig, tuple[ComparisonJob, Comparison]]
) -> Table:
    def format_row(row: PublishedRow) -> list[str]:
        job, comparison = completed_jobs[row.model]
        result = comparison.find(row.model.backbone, row.recipe, row.variant and row.variant.name)
        summary = result and result.summaries[tables.get_evaluation_input(row.label)]
        cells = [
            f"{format_metric(summary, metric) if summary else 'failed'} / "
            f"{'-' if published_score is None else f'{published_score:.2f}'}"
            for metric, published_score in zip(table.metrics, row.scores, strict=True)
        ]
        rounds = "" if row.recipe == "backbone" else f" + {job.settings['rounds']} rounds"
        test_file_name = Path(job.datasets[1].annotations.name).name
        config_columns = [f"{job.settings['epochs']}{rounds}", f"{row.model.vocabulary_size:,}"]
        gain = format_gain(result.gains.get("control") if result else None)
        return [
            row.label,
            *config_columns,
            f"{test_file_name} ({len(comparison.rows):,})",
            *cells,
            gain,
        ]

    return Table(
        f"{table.title} (measured / published)",
        ["row", "epochs", "vocabulary", "test file", *table.metrics, "mIoU gain over control"],
        [format_row(row) for row in table.rows if row.model in completed_jobs],
    )


def reproduce_tables(options: argparse.Namespace) -> int:
    jobs = plan_jobs(options)
    hours = [job.estimate_seconds() * options.seeds / 3600 for job in jobs]
    for job, job_hours in zip(jobs, hours, strict=True):
        model = job.model_config
        print(f"{model.backbone} on {model.dataset}, {model.epochs} epochs: {job_hours:.1f} h")
    print(
        f"Estimate: roughly {math.ceil(sum(hours))} h in one process, from scratch.\n", flush=True
    )
    if options.estimate:
        return 0
    completed_jobs = {job.model_config: (job, job.run_comparison(options)) for job in jobs}
    blocks = ["Smoke test: the measured scores are not meaningful.\n"] if options.smoke else []
    blocks += [
        tables.render_markdown(table)
        for table in (
            build_comparison_table(published_table, completed_jobs) for published_table in TABLES
        )
        if table.rows
    ]
    messages = (
        message
        for _, comparison in completed_jobs.values()
        for message in (comparison.description, *comparison.messages)
    )
    page = "\n".join([*blocks, *(f"- {message}" for message in dict.fromkeys(messages)), ""])
    (options.out / "papers.md").write_text(page, encoding="utf-8")
    print(page)
    return int(any(comparison.failures for _, comparison in completed_jobs.values()))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("annotations", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--word-vectors", type=Path, required=True, help="300-d GloVe text file")
    parser.add_argument("--i3d", type=Path, help="Charades-STA's features")
    parser.add_argument("--c3d", type=Path, help="ActivityNet's features")
    parser.add_argument(
        "--full-charades",
        action="store_true",
        help="use all 3,720 test rows: charades/charades_sta_*.txt and Charades_v1_*.csv",
    )
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device")
    parser.add_argument("--estimate", action="store_true", help="stop after the time estimate")
    parser.add_argument("--smoke", action="store_true", help="smoke test with small models")
    options = parser.parse_args(arguments)
    if not (options.i3d or options.c3d):
        parser.error("pass --i3d, --c3d or both")
    try:
        return reproduce_tables(options)
    except (SelftrainError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
