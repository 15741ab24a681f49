"""Metric accumulation and progress output."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from torch import Tensor

from selftrain.core.hooks import Event
from selftrain.errors import TrainingError
from selftrain.training.checkpoint_io import METRIC_PREFIX
from selftrain.utils.console import create_progress_bar, print_stderr


@attrs.define(eq=False)
class MetricAccumulator:
    """The sums of an epoch's losses and metrics. Tensors are read only in `flush_metrics`."""

    sums: dict[str, float] = attrs.field(factory=dict)
    counts: dict[str, int] = attrs.field(factory=dict)
    _step_metrics: dict[str, Tensor | float] = attrs.field(factory=dict)
    _pending_values: list[tuple[str, Tensor | float]] = attrs.field(factory=list)

    def set_metric(self, name: str, value: Tensor | float) -> None:
        value = value.detach() if isinstance(value, Tensor) else value
        self._step_metrics[METRIC_PREFIX + name] = value

    def add_step(self, losses: Mapping[str, Tensor]) -> None:
        self._pending_values += [*losses.items(), *self._step_metrics.items()]
        self._step_metrics.clear()

    def flush_metrics(self, position_label: str) -> None:
        """Read the pending values. Raise at a loss that is not finite, and skip such a metric."""
        for name, pending_value in self._pending_values:
            if math.isfinite(value := float(pending_value)):
                self.sums[name] = self.sums.get(name, 0.0) + value
                self.counts[name] = self.counts.get(name, 0) + 1
            elif not name.startswith(METRIC_PREFIX):
                raise TrainingError(
                    f"The loss term {name!r} became {value} in {position_label}, so training "
                    "stopped. Lower the learning rate, or check that term for a logarithm, square "
                    "root or division at zero."
                )
        self._pending_values.clear()

    def compute_means(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return the means of the losses and of the metrics."""
        losses: dict[str, float] = {}
        metrics: dict[str, float] = {}
        for name, total in self.sums.items():
            means = metrics if name.startswith(METRIC_PREFIX) else losses
            means[name.removeprefix(METRIC_PREFIX)] = total / self.counts[name]
        return losses, metrics


class LazyLosses(dict[str, Any]):
    """Loss tensors that read as floats, so that the GPU is synchronized only by a read."""

    def __getitem__(self, name: str) -> float:
        return float(super().__getitem__(name))

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # the override makes dict(self) and ** use __getitem__

    def __repr__(self) -> str:
        return repr(dict(self))

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]


class TerminalReporter:
    """A progress bar with the time remaining, and a line for each epoch."""

    def __init__(self, metric_name: str) -> None:
        self._metric_name = metric_name
        self._bar = create_progress_bar()
        self._epoch_costs: list[float] = []

    def on_event(self, event: Event) -> None:
        values = event.values
        if event.kind == "start":
            self._epoch_costs = list(values["costs"])
            self._task = self._bar.add_task("starting", total=sum(self._epoch_costs))
            self._bar.start()
        elif event.kind == "step":
            *previous_costs, cost = self._epoch_costs[: values["epoch"]]
            completed = sum(previous_costs) + cost * values["step"] / values["steps"]
            self._bar.update(self._task, completed=completed, description=values["label"])
        elif event.kind == "epoch":
            parts = [f"loss {sum(values['losses'].values()):.3f}"]
            if values["agreement"] is not None:
                parts.append(f"agreement {values['agreement']:.2f}")
            if "validation" in values:
                parts.append(
                    f"validation {self._metric_name} {values['validation'][self._metric_name]:.2f}"
                )
            print_stderr(f"{values['label']}: {', '.join(parts)} ({values['seconds']:.1f} s)")
        elif event.kind == "message":
            print_stderr(values["text"])
        elif event.kind == "end":
            self._bar.stop()
