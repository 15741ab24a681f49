"""Writes the training log to TensorBoard."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from selftrain import Event, optional_module

_METRIC_NAMES = (
    *("losses", "metrics", "validation"),
    *("uncertainty", "agreement", "width", "width_deviation"),
)


class TensorBoard:
    """Writes each epoch's metrics to `log_directory`.

    By default that is `tensorboard` in the output directory, or TensorBoard's `runs` without one.

    Raises:
        PluginError: The `tensorboard` extra is not installed.
    """

    def __init__(self, log_directory: str | Path | None = None) -> None:
        tensorboard = optional_module("torch.utils.tensorboard", "tensorboard")
        self._log_directory, self._create_writer = log_directory, tensorboard.SummaryWriter

    def on_event(self, event: Event) -> None:
        """Open the writer on `start`, write the metrics on `epoch`, and close it on `end`."""
        if event.kind == "start":
            self._open_writer(event.values["out"])
        elif event.kind == "epoch":
            self._write_entry(event.values)
        elif event.kind == "end":
            self._writer.close()

    def _open_writer(self, output_directory: str | None) -> None:
        log_directory = self._log_directory or (
            output_directory and Path(output_directory) / "tensorboard"
        )
        # A resumed run, or one with shared pretraining, rewrites its complete history.
        log_lines = (
            Path(output_directory, "log.jsonl").read_text(encoding="utf-8").splitlines()
            if output_directory
            else []
        )
        self._writer = self._create_writer(
            log_directory and str(log_directory), purge_step=1 if log_lines else None
        )
        for log_line in log_lines:
            self._write_entry(json.loads(log_line))

    def _write_entry(self, entry: Mapping[str, Any]) -> None:
        for name in _METRIC_NAMES:
            metric = entry.get(name)
            if isinstance(metric, Mapping):
                for key, value in metric.items():
                    self._writer.add_scalar(f"{name}/{key}", value, entry["epoch"])
            elif metric is not None:
                self._writer.add_scalar(name, metric, entry["epoch"])
        self._writer.flush()
