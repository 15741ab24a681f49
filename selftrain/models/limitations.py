"""Warnings about predictions that the user should not trust."""

import reprlib
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from selftrain.core.backbone import Inputs
from selftrain.io.predictions import PRESENCE_THRESHOLD

_MAX_SECONDS_PER_FRAME = 8.0  # about the length of a typical moment
_PACKAGE_PREFIX = str(Path(__file__).parent)


class LowPresenceWarning(UserWarning):
    """A sentence is more likely absent from its video than present."""


def _warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PREFIX,))


def warn_of_unreliable_weights(record: Mapping[str, Any], is_random: bool) -> None:
    """Warn if the predictions are random, or the training run failed its label-free check."""
    if is_random:
        _warn_caller(
            "The model is untrained and uses no text encoder, so its predictions are random. "
            "Train it for at least one epoch, on at least two videos."
        )
    check = record.get("check")
    if isinstance(check, Mapping) and isinstance(check.get("failure"), str):
        _warn_caller(f"The model failed its training check. {check['failure']}")


def warn_of_downsampling(inputs: Inputs, video_lengths: Iterable[tuple[int, float]]) -> None:
    """Warn of a low time resolution. `video_lengths` are (feature row count, seconds) pairs."""
    frame_count = inputs.frames or inputs.max_frames
    # A fixed frame count resamples every video by design, which harms only long ones.
    min_duration = frame_count * _MAX_SECONDS_PER_FRAME if inputs.frames else 0
    downsampled_lengths = (
        (seconds, count) for count, seconds in video_lengths if count >= 2 * frame_count
    )
    duration, row_count = max(downsampled_lengths, default=(0, 0))
    if duration > min_duration:
        _warn_caller(
            f"A video of {row_count:,} feature rows is downsampled to {frame_count:,} frames, "
            f"a time resolution of {duration / frame_count:.3g} seconds. Shorter moments may "
            "be missed. Split long videos, or train a model with more frames."
        )


def warn_of_low_presence(sentence: str, presence: float) -> None:
    """Warn if `sentence` is more likely absent from its video than present."""
    if presence < PRESENCE_THRESHOLD:
        _warn_caller(
            f"The video probably does not contain {reprlib.repr(sentence)}: "
            f"presence={presence:.2f}. The moments are only its closest matches.",
            LowPresenceWarning,
        )
