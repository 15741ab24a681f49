"""The self-contained HTML report, rendered from a Jinja2 template with autoescaping."""

import base64
import hashlib
from importlib import resources

import jinja2
import numpy as np

from selftrain.experiments.reports import charts
from selftrain.experiments.reports.tables import FIXED_SPAN_NOTE, build_tables
from selftrain.experiments.results import TEST_INPUT, WRONG_VIDEO, Comparison, Result
from selftrain.metrics.scoring import FIXED_SPAN
from selftrain.utils.console import escape_control_characters

_MAX_TIMELINES = 40
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8b5cf6", "#8c564b")


def render_html(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_format_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    script = resources.read_text(__package__, "templates/report.js", encoding="utf-8")
    results_by_backbone: dict[str, list[Result]] = {}
    for result in comparison.results:
        results_by_backbone.setdefault(result.spec.backbone, []).append(result)
    labels = dict.fromkeys(result.spec.label for result in comparison.results)
    summaries = [summary for result in comparison.results for summary in result.summaries.values()]
    mious = [
        evaluation.values["mIoU"]
        for summary in summaries
        for evaluation in summary.by_seed.values()
    ]
    mious += [summary.compute_mean("mIoU") for summary in comparison.baselines.values()]
    row_count = len(comparison.rows)
    timeline_indices = (
        np.linspace(0, row_count - 1, min(row_count, _MAX_TIMELINES)).round().astype(int)
    )
    return environment.get_template("report.html").render(
        comparison=comparison,
        results_by_backbone=results_by_backbone,
        tables=build_tables(comparison),
        charts=charts,
        colors={FIXED_SPAN: "#8a8f98"}
        | {label: _get_color(index) for index, label in enumerate(labels)},
        max_miou=charts.compute_ticks(0, max(mious))[-1],
        timeline_indices=timeline_indices.tolist(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        TEST_INPUT=TEST_INPUT,
        WRONG_VIDEO=WRONG_VIDEO,
        FIXED_SPAN=FIXED_SPAN,
        FIXED_SPAN_NOTE=FIXED_SPAN_NOTE,
    )


def _format_value(value: object) -> object:
    """Print floats to one decimal and escape control characters, except in a macro's markup."""
    if hasattr(value, "__html__"):
        return value
    return f"{value:.1f}" if isinstance(value, float) else escape_control_characters(value)


def _get_color(index: int) -> str:
    """Return a color of a colorblind-safe palette, or after those, golden-angle hues."""
    return _COLORS[index] if index < len(_COLORS) else f"hsl({index * 137 % 360} 55% 45%)"
