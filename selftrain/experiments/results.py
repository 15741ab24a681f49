"""The results of single runs and of a whole comparison."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np

from selftrain.experiments.grid import BACKBONE_RECIPE, CONTROL_RECIPE, NO_VARIANT, RunSpec
from selftrain.io.rows import Row
from selftrain.metrics.functional import Floats
from selftrain.metrics.scoring import FIXED_SPAN, Scores
from selftrain.metrics.statistics import compute_bootstrap_intervals
from selftrain.utils.filesystem import write_atomically

TEST_INPUT, WRONG_VIDEO, AUGMENTED_INPUT = "test", "wrong video", "augmented input"


def _to_floats(values: Any) -> Floats:
    return np.asarray(values, dtype=np.float64)


@attrs.frozen(eq=False)
class Evaluation:
    """One pass over the test rows: metrics in percent, and each row's top-1 IoU."""

    values: dict[str, float]
    ious: Floats = attrs.field(converter=_to_floats)


@attrs.frozen(eq=False)
class RunResult:
    """The result of one run. The fields after `directory` are the keys of its JSON file.

    Attributes:
        directory: The run's output directory, which `Grounder.load` reads.
        trials: Evaluations by input: "test", "wrong video" and, if requested, "augmented input".
        answers: (rows, 3) start, end and confidence of each row's top-1 prediction.
        costs: training_seconds, rows_per_second, memory_mb and parameters.
        history: The run's log records.
    """

    directory: Path
    seed: int
    trials: dict[str, Evaluation]
    answers: Floats = attrs.field(converter=_to_floats)
    costs: dict[str, float | None]
    history: list[dict[str, Any]]
    best_epoch: str | None
    preset: str | None
    device: str

    def save(self, path: Path) -> None:
        content = {key: value for key, value in attrs.asdict(self).items() if key != "directory"}
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(content, default=np.ndarray.tolist), "utf-8")

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return None if the file is missing or corrupted, so that the run is evaluated again."""
        try:
            content = json.loads(path.read_bytes())
            trials = {
                name: Evaluation(**evaluation) for name, evaluation in content["trials"].items()
            }
            return cls(path.parent, **content | {"trials": trials})
        except OSError, ValueError, TypeError, KeyError:
            return None


@attrs.frozen
class MetricSummary:
    """The evaluations of one model on one input, by seed."""

    by_seed: Mapping[int, Evaluation | Scores]

    @property
    def metric_names(self) -> list[str]:
        return list(next(iter(self.by_seed.values())).values)

    @property
    def ious(self) -> Floats:
        """(rows,) means over the seeds."""
        return _to_floats(
            np.mean([evaluation.ious for evaluation in self.by_seed.values()], axis=0)
        )

    def compute_mean(self, metric: str) -> float:
        """Return the mean of `metric` over seeds, in percent. Raise KeyError if it is unknown."""
        return statistics.fmean(evaluation.values[metric] for evaluation in self.by_seed.values())

    def compute_std(self, metric: str) -> float | None:
        """Return the sample standard deviation over seeds, or None for a single seed."""
        values = [evaluation.values[metric] for evaluation in self.by_seed.values()]
        return statistics.stdev(values) if len(values) > 1 else None

    def as_json(self) -> dict[str, Any]:
        stds = {name: self.compute_std(name) for name in self.metric_names}
        return {name: self.compute_mean(name) for name in stds} | {"spread": stds}


@attrs.frozen
class Gain:
    """The mIoU difference between a table row and a baseline, on the seeds that both have.

    Attributes:
        over: The baseline's name, such as "match control" or "fixed span".
        points: The mean difference over seeds, in percentage points.
        low, high: The 95% interval of `points`, from a paired bootstrap over test videos.
        by_seed: The difference for each seed, in percentage points.
    """

    over: str
    points: float
    low: float
    high: float
    by_seed: tuple[float, ...]

    @property
    def significant_sign(self) -> int:
        """1 or -1 if the interval, as printed, and every seed have that sign; otherwise 0."""
        values = [round(self.low, 1), round(self.high, 1), *self.by_seed]
        return (min(values) > 0) - (max(values) < 0)

    def as_json(self) -> dict[str, Any]:
        interval = self.low, self.high
        return {
            "over": self.over,
            "mIoU": self.points,
            "interval": interval,
            "by_seed": self.by_seed,
        }


@attrs.frozen(eq=False)
class Result:
    """One table row: a backbone, recipe and variant, with its completed runs.

    Attributes:
        spec: The row's `backbone`, `recipe` and `variant` names.
        runs: One `RunResult` for each completed seed.
        gains: Gains by the baseline's role: "control", "backbone", "no variant", "wrong video" or
            "fixed span". Roles that do not apply to the row are absent.
    """

    spec: RunSpec
    runs: Sequence[RunResult]
    gains: dict[str, Gain] = attrs.field(factory=dict)

    @property
    def summaries(self) -> dict[str, MetricSummary]:
        """The metrics on each input that the runs were evaluated on."""
        return {
            name: MetricSummary({run.seed: run.trials[name] for run in self.runs})
            for name in (TEST_INPUT, WRONG_VIDEO, AUGMENTED_INPUT)
            if name in self.runs[0].trials
        }

    @property
    def mean_costs(self) -> dict[str, float | None]:
        """The mean of each cost over the runs, or None if no run measured it."""
        costs = {name: [run.costs[name] for run in self.runs] for name in self.runs[0].costs}
        measured_costs = {
            name: [value for value in values if value is not None] for name, values in costs.items()
        }
        return {
            name: statistics.fmean(measured_values) if measured_values else None
            for name, measured_values in measured_costs.items()
        }

    def compute_miou_by_confidence(self, group_count: int = 4) -> list[float | None]:
        """Return the mIoU of equally sized groups of rows, in ascending order of confidence."""
        sorted_ious = []
        for run in self.runs:  # ties get their mean IoU, so the order of the rows has no effect
            _, ranks, counts = np.unique(run.answers[:, 2], return_inverse=True, return_counts=True)
            tie_means = np.bincount(ranks, run.trials[TEST_INPUT].ious) / counts
            sorted_ious.append(np.repeat(tie_means, counts))
        groups = np.array_split(np.stack(sorted_ious), group_count, axis=1)
        return [100 * float(group.mean()) if group.size else None for group in groups]

    def as_json(self) -> dict[str, Any]:
        """Return this row's entry of "results" in results.json, without its settings."""
        summaries = {name: summary.as_json() for name, summary in self.summaries.items()}
        return {
            **self.spec.as_json(),
            **summaries[TEST_INPUT],
            "seeds": len(self.runs),
            "gains": {role: gain.as_json() for role, gain in self.gains.items()},
            AUGMENTED_INPUT: summaries.get(AUGMENTED_INPUT),
            "mIoU_by_confidence": self.compute_miou_by_confidence(),
            **self.mean_costs,
            "preset": self.runs[0].preset,
            "runs": [
                {
                    "seed": run.seed,
                    **run.trials[TEST_INPUT].values,
                    "best_epoch": run.best_epoch,
                    "device": run.device,
                    "folder": f"{run.directory.parent.name}/{run.directory.name}",
                }
                for run in self.runs
            ],
        }


@attrs.frozen
class Failure:
    """A run that raised an exception or whose process exited, with its error message."""

    spec: RunSpec
    seed: int
    error: str

    @property
    def message(self) -> str:
        return f"{self.spec.name}, seed {self.seed}, failed: {self.error}"


@attrs.frozen(eq=False)
class Comparison:
    """The result of `compare`.

    Attributes:
        results: The table rows with at least one completed run.
        baselines: The metrics of "whole video", "fixed span" and "random span".
        failures: The runs that failed.
        description: A sentence that names the data, the seeds and the scoring convention.
        notes: Warnings and context for interpreting the table.
        shared_videos: Test videos that are also in the training rows.
        rows, durations: The test rows and the (rows,) durations of their videos, in seconds.
    """

    results: Sequence[Result]
    baselines: Mapping[str, MetricSummary]
    failures: Sequence[Failure]
    description: str
    notes: Sequence[str]
    shared_videos: Sequence[str]
    rows: Sequence[Row] = attrs.field(repr=False)
    durations: Floats = attrs.field(repr=False)

    @property
    def messages(self) -> list[str]:
        """The failure messages, followed by the notes."""
        return [*(failure.message for failure in self.failures), *self.notes]

    @property
    def baseline_roles(self) -> list[str]:
        """The keys of `gains` that any result has, in column order."""
        roles = (CONTROL_RECIPE, BACKBONE_RECIPE, NO_VARIANT, WRONG_VIDEO, FIXED_SPAN)
        return [role for role in roles if any(role in result.gains for result in self.results)]

    def find(self, backbone: str, recipe: str, variant: str | None = None) -> Result | None:
        """Look up a table row by its names.

        Args:
            backbone: The backbone's name in the table.
            recipe: The recipe's name in the table.
            variant: The variant's name, or None for the row without a variant.

        Returns:
            The row, or None if it does not exist or none of its runs completed.
        """
        spec = RunSpec(backbone, recipe, variant)
        return next((result for result in self.results if result.spec == spec), None)

    def as_json(self) -> dict[str, Any]:
        """Return the content of results.json, with metrics rounded to two decimals."""
        baselines = [
            {"name": name, "chosen_with_the_labels": name == FIXED_SPAN, **summary.as_json()}
            for name, summary in self.baselines.items()
        ] + [
            {"name": WRONG_VIDEO, **result.spec.as_json(), **summary.as_json()}
            for result in self.results
            if (summary := result.summaries.get(WRONG_VIDEO))
        ]
        failures = [
            failure.spec.as_json() | {"seed": failure.seed, "error": failure.error}
            for failure in self.failures
        ]
        return {
            "results": [
                _round_floats(result.as_json()) | {"settings": result.spec.overrides}
                for result in self.results
            ],
            "baselines": _round_floats(baselines),
            "failures": failures,
            "rows": len(self.rows),
            "description": self.description,
            "shared_videos": list(self.shared_videos),
            "notes": list(self.notes),
        }

    def add_gains(self) -> None:
        """Fill in the gains of each result. All intervals use the same resamples of the videos."""
        evaluations = {result.spec: result.summaries[TEST_INPUT].by_seed for result in self.results}
        fixed_span, gain_entries, delta_columns = self.baselines[FIXED_SPAN].by_seed[0], [], []
        for result in self.results:
            evaluations_by_seed = evaluations[result.spec]
            baseline_specs = result.spec.find_baselines([*evaluations])
            baselines = [
                (role, spec.name, evaluations[spec]) for role, spec in baseline_specs.items()
            ]
            if wrong_video := result.summaries.get(WRONG_VIDEO):
                baselines.append((WRONG_VIDEO, WRONG_VIDEO, wrong_video.by_seed))
            baselines.append(
                (FIXED_SPAN, FIXED_SPAN, dict.fromkeys(evaluations_by_seed, fixed_span))
            )
            for role, name, baseline_evaluations in baselines:
                if deltas := [
                    100 * (evaluations_by_seed[seed].ious - baseline_evaluations[seed].ious)
                    for seed in evaluations_by_seed
                    if seed in baseline_evaluations
                ]:
                    gain_entries.append(
                        (result, role, name, tuple(np.mean(deltas, axis=1).tolist()))
                    )
                    delta_columns.append(np.mean(deltas, axis=0))
        if delta_columns:
            videos = [row.video for row in self.rows]
            intervals = compute_bootstrap_intervals(
                np.stack(delta_columns, axis=1), videos
            ).tolist()
            for (result, role, name, by_seed), (low, high) in zip(
                gain_entries, intervals, strict=True
            ):
                result.gains[role] = Gain(name, statistics.fmean(by_seed), low, high, by_seed)


def _round_floats(value: Any) -> Any:
    """Return a copy of a JSON value with every float rounded to two decimals."""
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 2))
