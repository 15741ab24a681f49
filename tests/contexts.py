"""A `TrainingContext` without a run, for calling a method's loss directly."""

from types import SimpleNamespace

from selftrain import EpochInfo, EpochPlan, Progress
from selftrain.training.context import LoopContext
from selftrain.training.logging import MetricAccumulator


def create_context(method, schedule, train_states, targets=None, trained_model="student"):
    loop = SimpleNamespace(
        is_ordered=False,
        method=method,
        model=SimpleNamespace(schedule=schedule),
        train_states=train_states,
        auxiliary_loops={},
        targets=targets,
        metrics=MetricAccumulator(),
    )
    epoch = SimpleNamespace(info=EpochInfo(0, 0, Progress()), plan=EpochPlan(trained_model))
    return LoopContext(loop, epoch)
