"""The sequence of epochs in a run."""

from collections.abc import Sequence

import attrs

from selftrain.core.backbone import Phase, Progress
from selftrain.core.presets import Schedule
from selftrain.errors import PluginError
from selftrain.methods.base import STUDENT, EpochInfo, EpochPlan, SelfTrainingMethod


@attrs.frozen
class Epoch:
    """One pass over the data.

    Attributes:
        stage: "backbone" in pretraining, "continued" while the student has no targets, and
            otherwise the name of the trained model.
        phase_index: The index of the backbone's phase.
        round: The self-training round, from 1; 0 in pretraining.
        info: None in pretraining.
    """

    stage: str
    phase_index: int
    progress: Progress
    label: str
    round: int = 0
    info: EpochInfo | None = None
    plan: EpochPlan = attrs.field(factory=EpochPlan)


def plan_epochs(
    phases: Sequence[Phase], schedule: Schedule, method: SelfTrainingMethod | None
) -> list[Epoch]:
    """Return all epochs. Their number is the same for every method with rounds."""
    epochs: list[Epoch] = []
    epoch_count = 0
    for phase_index, phase in enumerate(phases):
        epoch_count = max(round(schedule.epochs * phase.length), 1) if schedule.epochs else 0
        prefix = f"{phase.name} " if len(phases) > 1 else ""
        for epoch_number in range(1, epoch_count + 1):
            progress = Progress(phase.name, fraction=epoch_number / epoch_count, epoch=epoch_number)
            epochs.append(
                Epoch(
                    "backbone", phase_index, progress, f"{prefix}epoch {epoch_number}/{epoch_count}"
                )
            )
    if method is None or not method.has_rounds:
        return epochs
    _validate_model_name(method, "get_result_model_name", method.get_result_model_name(schedule))
    round_length, has_targets = schedule.student_epochs + schedule.teacher_epochs, False
    for epoch_index in range(schedule.rounds * round_length):
        round_index, index_in_round = divmod(epoch_index, round_length)
        progress = Progress(phases[-1].name, epoch=epoch_count + epoch_index + 1)
        info = EpochInfo(epoch_index, index_in_round, progress)
        if not isinstance(plan := method.plan_epoch(info, schedule), EpochPlan):
            raise PluginError(
                f"{type(method).__name__}.plan_epoch returned {plan!r}. Return an EpochPlan."
            )
        _validate_model_name(method, "plan_epoch", plan.trained_model)
        has_targets = has_targets or plan.update_targets
        stage = plan.trained_model if has_targets or plan.trained_model != STUDENT else "continued"
        label = f"round {round_index + 1}, {stage} epoch {index_in_round + 1}"
        epochs.append(Epoch(stage, len(phases) - 1, progress, label, round_index + 1, info, plan))
    return epochs


def _validate_model_name(method: SelfTrainingMethod, function_name: str, name: str) -> None:
    if name not in (STUDENT, *method.teacher_names):
        raise PluginError(
            f"{type(method).__name__}.{function_name} names the model {name!r}. Expected "
            f"{STUDENT!r} or one of teacher_names={method.teacher_names!r}."
        )
