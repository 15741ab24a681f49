"""The data and axes of the HTML report's line charts. The template draws them as SVG."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from selftrain.experiments.results import TEST_INPUT, Comparison, Result
from selftrain.metrics.functional import Floats
from selftrain.metrics.scoring import FIXED_SPAN

type Points = list[tuple[float, float | None]]  # y is None at a gap in the line
type LogValueGetter = Callable[[Mapping[str, Any]], float | None]

_CONFIDENCE_GROUP_COUNT = 10
_LEARNING_CURVES: dict[str, LogValueGetter] = {
    "Backbone loss": lambda record: sum(
        value for name, value in record["losses"].items() if not name.startswith("self/")
    ),
    "Validation mIoU": lambda record: record.get("validation", {}).get("mIoU"),
    "Span width (fraction of video)": lambda record: record.get("width"),
    "Teacher-student agreement": lambda record: record.get("agreement"),
    "Teacher uncertainty": lambda record: record.get("uncertainty"),
}


@attrs.frozen
class Chart:
    """Each series is a list of contiguous segments. Ticks map a coordinate to its label."""

    title: str
    x_label: str
    series: Mapping[str, list[Points]]
    x_ticks: Mapping[float, str]
    y_ticks: Sequence[float]
    x_range: tuple[float, float]


def compute_ticks(low: float, high: float, min_step: float = 0.0) -> list[float]:
    """Return about five round numbers that enclose [low, high]."""
    raw_step = max((high - low) / 5, min_step, 0.01 * max(abs(low), abs(high), 1e-3))
    power_of_ten = 10.0 ** math.floor(math.log10(raw_step))
    step = next(
        power_of_ten * factor
        for factor in (1, 2, 5, 10)
        if power_of_ten * factor >= raw_step * 0.999
    )
    first_index = math.floor(low / step)
    return [
        step * index
        for index in range(first_index, max(math.ceil(high / step), first_index + 1) + 1)
    ]


def create_chart(
    title: str, x_label: str, series: Mapping[str, Points], categories: Sequence[str] = ()
) -> Chart | None:
    """Return None if there are no points. With `categories`, x is an index into them."""
    points = [(x, y) for line in series.values() for x, y in line if y is not None]
    if not points:
        return None
    xs, ys = zip(*points, strict=True)
    if categories:
        x_ticks, x_range = dict[float, str](enumerate(categories)), (-0.4, len(categories) - 0.6)
    else:
        min_step = 1 if all(isinstance(x, int) for x in xs) else 0
        x_ticks = {x: f"{x:g}" for x in compute_ticks(min(xs), max(xs), min_step)}
        x_range = (min(x_ticks), max(x_ticks))
    segments = {
        name: [
            list(segment)
            for is_gap, segment in itertools.groupby(line, lambda point: point[1] is None)
            if not is_gap
        ]
        for name, line in series.items()
    }
    return Chart(title, x_label, segments, x_ticks, compute_ticks(min(ys), max(ys)), x_range)


def create_learning_charts(results: Sequence[Result]) -> Iterator[Chart | None]:
    for title, read_value in _LEARNING_CURVES.items():
        series = {
            result.spec.label: _compute_learning_curve(result, read_value) for result in results
        }
        yield create_chart(title, "epoch", series)


def _compute_learning_curve(result: Result, read_value: LogValueGetter) -> Points:
    """Average over seeds, with a gap between phases, since their losses are not comparable."""
    points: Points = []
    phase = None
    for records in zip(*(run.history for run in result.runs), strict=False):
        if phase not in (None, records[0]["phase"]):
            points.append((records[0]["epoch"], None))
        phase = records[0]["phase"]
        if values := [value for value in map(read_value, records) if value is not None]:
            points.append((records[0]["epoch"], statistics.fmean(values)))
    return points


def create_breakdown_charts(
    comparison: Comparison, results: Sequence[Result]
) -> Iterator[Chart | None]:
    """Chart mIoU by confidence, and by the length and position of each row's longest window."""
    series = {result.spec.label: _compute_confidence_curve(result) for result in results}
    yield create_chart("mIoU against confidence", "confidence", series)
    windows = [
        max(row.windows or (), key=lambda window: window[1] - window[0]) for row in comparison.rows
    ]
    starts, ends = np.array(windows).T / comparison.durations
    ious = {result.spec.label: result.summaries[TEST_INPUT].ious for result in results}
    ious[FIXED_SPAN] = comparison.baselines[FIXED_SPAN].ious
    for name, x_label, fractions, bin_edges in (
        ("length", "length", ends - starts, (0, 10, 20, 30, 50, 100)),
        ("position", "center", (starts + ends) / 2, (0, 20, 40, 60, 80, 100)),
    ):
        series, labels = compute_binned_miou(ious, fractions, bin_edges)
        yield create_chart(f"mIoU by moment {name}", f"{x_label} of the moment", series, labels)


def _compute_confidence_curve(result: Result) -> Points:
    """Return the mean confidence and the mIoU of each confidence decile."""
    confidences = np.stack([np.sort(run.answers[:, 2]) for run in result.runs])
    groups = np.array_split(confidences, _CONFIDENCE_GROUP_COUNT, axis=1)
    scores = result.compute_miou_by_confidence(_CONFIDENCE_GROUP_COUNT)
    return [(float(group.mean()), y) for group, y in zip(groups, scores, strict=True) if group.size]


def compute_binned_miou(
    ious: Mapping[str, Floats], fractions: Floats, edges: Sequence[int]
) -> tuple[dict[str, Points], list[str]]:
    """Bin the rows by `fractions`, with `edges` in percent. Return the series and bin labels."""
    bin_indices = np.searchsorted(edges[1:-1], (100 * fractions).round(6), side="right")
    masks = [bin_indices == index for index in range(len(edges) - 1)]
    series: dict[str, Points] = {
        name: [
            (bin_index, 100 * values[bin_mask].mean() if bin_mask.any() else None)
            for bin_index, bin_mask in enumerate(masks)
        ]
        for name, values in ious.items()
    }
    return series, [
        f"{edges[bin_index]}–{edges[bin_index + 1]}%\nn={mask.sum():,}"
        for bin_index, mask in enumerate(masks)
    ]
