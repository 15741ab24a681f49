"""Presets: a backbone's sizes together with the engine's schedule and views."""

from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
from torch import nn

from selftrain.errors import InputError, PluginError
from selftrain.utils.config import change_settings, create_bounded_field, format_choices


@attrs.frozen
class Schedule:
    """The length of training and the strength of the augmented views.

    Attributes:
        epochs: The number of pretraining epochs on the backbone loss.
        rounds: The number of self-training rounds, of `student_epochs + teacher_epochs` epochs.
        student_epochs: The student's epochs at the start of each round.
        teacher_epochs: The remaining epochs of each round. Only an alternating teacher is trained
            in them; other methods continue with the student.
        batch_size: Rows per batch, unless a DataLoader specifies it.
        strong_views: The number k of strongly augmented views of each batch.
        stretch, shift, mask, drop_words: The `Strength` of a strong view.
        weak_mask: The fraction of frames set to zero in the teacher's weak view.
        bfloat16: Train under bfloat16 autocast if the hardware supports it.

    Raises:
        InputError: A value is out of range.
    """

    epochs: int = create_bounded_field(10, 0)
    rounds: int = create_bounded_field(2, 0)
    student_epochs: int = create_bounded_field(3, 1)
    teacher_epochs: int = create_bounded_field(1, 0)
    batch_size: int = create_bounded_field(32, 1)
    strong_views: int = create_bounded_field(2, 1, 64)
    stretch: float = create_bounded_field(1.5, 1)
    shift: float = create_bounded_field(0.25, 0, 1)
    mask: float = create_bounded_field(0.1, 0, 1)
    drop_words: float = create_bounded_field(0.5, 0, 1)
    weak_mask: float = create_bounded_field(0.1, 0, 1)
    bfloat16: bool = False


DEFAULT_PRESET = "small"

# The schedules for Charades-STA and ActivityNet Captions in Huang, Yang and Sato (CVPR 2023), 4.1.
CHARADES = Schedule(epochs=15, rounds=15)
ACTIVITYNET = Schedule(epochs=30, rounds=15, strong_views=4, stretch=1.0, shift=0.5, mask=0.3)


@attrs.frozen
class Preset[S]:
    """A named configuration in `PresetBackbone.presets`.

    Attributes:
        settings: The backbone's hyperparameters, a frozen attrs instance of JSON values.
        schedule: The default training schedule for these settings.
    """

    settings: S
    schedule: Schedule


class PresetBackbone[S](nn.Module):
    """An optional base class that adds `preset=` and one keyword argument per setting.

    Args:
        preset: A key of `presets`. With None, the first preset for which `settings` are valid
            applies until `schedule` selects one.
        **settings: Overrides of the preset's settings.

    Attributes:
        presets: The class's presets by name. Subclasses define it.
        settings: The selected preset's settings, with the overrides applied.

    Raises:
        InputError: `preset` or a setting is unknown or invalid.
        PluginError: `presets` is malformed.
    """

    presets: ClassVar[Mapping[str, Preset[Any]]]
    settings: S

    def __init__(self, preset: str | None = None, **settings: Any) -> None:
        super().__init__()
        self._validate_presets()
        if preset is not None and preset not in self.presets:
            hint = format_choices(preset, self.presets)
            raise InputError(f"There is no preset {preset!r}. {hint}")
        self.preset = preset
        self._setting_overrides = settings
        # Until `schedule` selects the preset, the settings need to be valid for any one of them.
        errors = {}
        for name in self.presets if preset is None else [preset]:
            try:
                self._apply_preset(name)
                break
            except InputError as error:
                errors[name] = error
        else:
            raise errors.get(DEFAULT_PRESET) or next(iter(errors.values()))

    def _validate_presets(self) -> None:
        class_name, presets = type(self).__name__, getattr(self, "presets", None)
        if not presets or not all(isinstance(preset, Preset) for preset in presets.values()):
            raise PluginError(
                f"{class_name}.presets must map at least one name to a Preset(settings, schedule), "
                f"not {presets!r}."
            )
        for preset_name, preset in presets.items():
            if not attrs.has(type(preset.settings)):
                raise PluginError(
                    f"The settings of {class_name}.presets[{preset_name!r}] are a "
                    f"{type(preset.settings).__name__}. Declare a class with @attrs.frozen and one "
                    "field per setting, and pass an instance: Preset(MySettings(), Schedule())."
                )
            if not isinstance(preset.schedule, Schedule):
                raise PluginError(
                    f"The schedule of {class_name}.presets[{preset_name!r}] is a "
                    f"{type(preset.schedule).__name__}. Pass a selftrain.Schedule."
                )

    def _apply_preset(self, preset: str) -> None:
        self.settings = change_settings(self.presets[preset].settings, self._setting_overrides)

    def schedule(self, suggested: str) -> Schedule:
        """Return the preset's schedule. If none is selected, select `suggested` or the first."""
        if self.preset is None:
            self.preset = suggested if suggested in self.presets else next(iter(self.presets))
            self._apply_preset(self.preset)
        return self.presets[self.preset].schedule

    def arguments(self) -> dict[str, Any]:
        """Return the preset's name and all settings, as the constructor's keyword arguments."""
        # Every setting is saved, so that a later change to the preset does not affect the model.
        return {"preset": self.preset, **attrs.asdict(self.settings)}  # type: ignore[arg-type]
