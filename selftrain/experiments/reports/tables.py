"""The tables of a comparison as terminal text, CSV and LaTeX. Each format escapes users' text."""

import re
from collections.abc import Sequence
from typing import Any

import attrs

from selftrain.experiments.grid import format_settings
from selftrain.experiments.results import (
    AUGMENTED_INPUT,
    TEST_INPUT,
    WRONG_VIDEO,
    Comparison,
    Gain,
    MetricSummary,
)
from selftrain.metrics.scoring import FIXED_SPAN
from selftrain.utils.console import escape_control_characters, print_stdout, print_table
from selftrain.utils.spreadsheets import format_csv

TABLE_METRICS = ("R1@0.3", "R1@0.5", "R1@0.7", "R5@0.5", "R5@0.7", "mIoU")
FIXED_SPAN_NOTE = "chosen with the labels"  # also a value in results.csv
_COST_COLUMNS = {
    "training_seconds": ("training, s", ",.1f"),
    "rows_per_second": ("predictions/s", ",.0f"),
    "memory_mb": ("peak memory, MB", ",.0f"),
    "parameters": ("parameters", ",.0f"),
}
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # At the start of a row, these would be parsed as options of the preceding line break.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "\n": " "}
)


@attrs.frozen
class Table:
    """Unescaped text. The first two columns identify a row, and the others hold numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_metric(summary: MetricSummary, metric: str) -> str:
    std = summary.compute_std(metric)
    return f"{summary.compute_mean(metric):.1f}" + ("" if std is None else f" ± {std:.1f}")


def format_gain(gain: Gain | None) -> str:
    return "" if gain is None else f"{gain.points:+z.1f} [{gain.low:+z.1f}, {gain.high:+z.1f}]"


def build_scores_table(comparison: Comparison) -> Table:
    """Overrides that all rows share are named in the title, and the others in their rows."""
    rows = []
    overrides = [format_settings(result.spec.overrides) for result in comparison.results]
    shared_overrides = [
        text
        for row in overrides[:1]
        for text in row
        if all(text in other_overrides for other_overrides in overrides)
    ]

    def add_row(name: str, label: str, summary: MetricSummary, wrong_video_miou: str = "") -> None:
        metric_columns = (format_metric(summary, metric) for metric in TABLE_METRICS)
        rows.append([name, label, *metric_columns, wrong_video_miou])

    for result, row_overrides in zip(comparison.results, overrides, strict=True):
        backbone, label, summaries = result.spec.backbone, result.spec.label, result.summaries
        # The label of a method instance includes its settings.
        listed_overrides = [*shared_overrides, *re.split(r"[()]|, ", label)]
        if unlisted_overrides := [text for text in row_overrides if text not in listed_overrides]:
            label += f" ({', '.join(unlisted_overrides)})"
        wrong_video_miou = (
            format_metric(summaries[WRONG_VIDEO], "mIoU") if WRONG_VIDEO in summaries else ""
        )
        add_row(backbone, label, summaries[TEST_INPUT], wrong_video_miou)
        if AUGMENTED_INPUT in summaries:
            add_row(backbone, f"{label}, on {AUGMENTED_INPUT}", summaries[AUGMENTED_INPUT])
    for name, summary in comparison.baselines.items():
        add_row(name, FIXED_SPAN_NOTE if name == FIXED_SPAN else "", summary)
    title = "Scores in percent: mean ± standard deviation over seeds"
    title += f". All models: {', '.join(shared_overrides)}" if shared_overrides else ""
    return Table(title, ["backbone", "recipe", *TABLE_METRICS, f"{WRONG_VIDEO} mIoU"], rows)


def build_tables(comparison: Comparison) -> list[Table]:
    """Return the tables of scores, gains and costs, or only the first if every run failed."""
    roles, gain_rows, cost_rows = comparison.baseline_roles, [], []
    for result in comparison.results:
        names, costs = [result.spec.backbone, result.spec.label], result.mean_costs
        gain_rows.append(names + [format_gain(result.gains.get(role)) for role in roles])
        columns = ((costs[name], format_spec) for name, (_, format_spec) in _COST_COLUMNS.items())
        cost_rows.append(
            names
            + ["" if cost is None else format(cost, format_spec) for cost, format_spec in columns]
        )
    gains_table = Table(
        "Gains in mIoU, with 95% intervals from a paired bootstrap over videos",
        ["backbone", "recipe", *(f"over {role}" for role in roles)],
        gain_rows,
    )
    costs_table = Table(
        "Mean costs over seeds, with the shared pretraining counted in every row",
        ["backbone", "recipe", *(title for title, _ in _COST_COLUMNS.values())],
        cost_rows,
    )
    return [
        table for table in (build_scores_table(comparison), gains_table, costs_table) if table.rows
    ]


def print_comparison(comparison: Comparison) -> None:
    print_stdout(comparison.description)
    for table in build_tables(comparison):
        print_stdout(f"\n{table.title}")
        print_table(table.header, table.rows)
    for message in comparison.messages:
        print_stdout(message)


def render_csv(comparison: Comparison) -> str:
    """Return one row for each model and test input, and one for each blind baseline."""
    rows: list[dict[str, Any]] = []
    for result in comparison.results:
        test_columns: dict[str, Any] = result.mean_costs
        for role, gain in result.gains.items():
            values = {"": gain.points, " low": gain.low, " high": gain.high}
            test_columns |= {f"gain over {role}{suffix}": value for suffix, value in values.items()}
        test_columns["settings"] = ", ".join(format_settings(result.spec.overrides))
        for input_name, summary in result.summaries.items():
            row = result.spec.as_json() | {"input": input_name} | _get_metric_columns(summary)
            rows.append(row | test_columns if input_name == TEST_INPUT else row)
    for name, summary in comparison.baselines.items():
        note = FIXED_SPAN_NOTE if name == FIXED_SPAN else None
        rows.append(
            {"backbone": name, "input": TEST_INPUT, **_get_metric_columns(summary), "note": note}
        )
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return format_csv(
        columns, ({key: _round_number(value) for key, value in row.items()} for row in rows)
    )


def _get_metric_columns(summary: MetricSummary) -> dict[str, Any]:
    means = {name: summary.compute_mean(name) for name in summary.metric_names}
    stds = {f"{name} sd": summary.compute_std(name) for name in summary.metric_names}
    return {"seeds": len(summary.by_seed), **means, **stds}


def _round_number(value: Any) -> Any:
    return value if isinstance(value, str) else value and round(value, 2)


def _escape_latex(text: str) -> str:
    return escape_control_characters(text).translate(_LATEX_ESCAPES)


def render_latex(comparison: Comparison) -> str:
    """Return `table` environments that need no LaTeX package."""
    lines: list[str] = []
    for table in build_tables(comparison):
        details = [] if lines else [comparison.description, *comparison.messages]
        header, *rows = (
            " & ".join(map(_escape_latex, row)) + r" \\" for row in (table.header, *table.rows)
        )
        lines += [
            r"\begin{table}[ht]",
            r"\centering\small",
            rf"\begin{{tabular}}{{ll{'r' * (len(table.header) - 2)}}}",
            *(r"\hline", header, r"\hline", *rows, r"\hline"),
            r"\end{tabular}",
            rf"\caption{{{_escape_latex(' '.join([f'{table.title}.', *details]))}}}",
            r"\end{table}",
            "",
        ]
    return "\n".join(lines)
