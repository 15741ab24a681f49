"""Training on the predictions of the student's exponential moving average."""

from typing import Literal

import attrs

from selftrain import Schedule, TrainingContext, create_choice_field
from selftrain_plugins.methods.self_labeling import SelfLabeling


@attrs.frozen
class MeanTeacher(SelfLabeling):
    """The EMA teacher provides the targets and is the result."""

    teacher: Literal["mean"] = create_choice_field("mean")  # type: ignore[assignment]

    teacher_names = ("teacher",)
    used_settings = (*SelfLabeling.used_settings, "momentum")

    def on_step_end(self, context: TrainingContext) -> None:
        """Update the teacher's weights with the EMA decay `momentum`."""
        context.update_ema("teacher", self.momentum)

    def get_result_model_name(self, schedule: Schedule) -> str:
        """Return "teacher"."""
        return "teacher"
