"""Ending a run before its last epoch: a plugin's request, and early stopping."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from selftrain.core.hooks import HookDispatcher
from selftrain.errors import StopTraining
from selftrain.training.epochs import Epoch


@attrs.define(eq=False)
class StopRequest:
    """The first `StopTraining` that an `on_event` hook has raised in this process.

    The loop acts on it at the end of the step. By then all plugins have received the event, the
    state can be saved, and the ranks can agree to stop.
    """

    reason: str | None = None

    def intercept_events(self, model: HookDispatcher) -> None:
        for implementation in model.get_implementations("on_event"):
            function = functools.partial(self._call_hook, implementation.function)
            implementation.function = function  # type: ignore[misc]

    def _call_hook(self, function: Callable[..., object], *arguments: Any) -> None:
        try:
            function(*arguments)
        except StopTraining as error:
            self.reason = self.reason or get_stop_reason(error)


def get_stop_reason(error: StopTraining) -> str:
    return str(error).rstrip(".") or "a plugin raised StopTraining"


def count_epochs_without_improvement(history: Sequence[Mapping[str, Any]], metric: str) -> int:
    """Return the number of validated epochs after the first that reached the best score."""
    scores = [entry["validation"][metric] for entry in history if "validation" in entry]
    return len(scores) - 1 - scores.index(max(scores)) if scores else 0


def is_self_training_pending(epochs: Sequence[Epoch], history: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether `epochs` compute targets, and no epoch with targets is validated yet."""
    first_index = next(
        (index for index, epoch in enumerate(epochs) if epoch.plan.update_targets), None
    )
    return first_index is not None and not any(
        "validation" in entry for entry in history[first_index:]
    )
