"""CNM's settings and presets."""

import attrs

from selftrain import ACTIVITYNET, CHARADES, InputError, Preset, Schedule, create_bounded_field
from selftrain_backbones.layers import MAX_SIMILARITY_BINS, SMALL_SETTINGS, ReconstructionSettings


@attrs.frozen
class CNMSettings(ReconstructionSettings):
    """`ReconstructionSettings` plus CNM's mask and scoring settings.

    Attributes:
        sharpness: α in the mask exp(-α (t - c)² / w²).
        max_width: Maximum span width, as a fraction of the video.
        probes: Number of evenly spaced masks whose errors form the attention prior; 0 disables it.
        judge: Whether prediction computes a score and a confidence, at the cost of two
            reconstructions.
        similarity_bins: Bin count of the `SimilarityRefiner`; 0 disables it, as published.

    Raises:
        InputError: If a value is out of range, or `probes` is set without `locate_by_content`.
    """

    sharpness: float = create_bounded_field(5.5, 0.01, 50)
    max_width: float = create_bounded_field(0.45, 0.01, 1)
    probes: int = create_bounded_field(0, 0, 256)
    judge: bool = True
    similarity_bins: int = create_bounded_field(0, 0, MAX_SIMILARITY_BINS)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.probes and not self.locate_by_content:
            raise InputError(
                f"probes={self.probes} requires locate_by_content=true, but it is false. "
                "Set locate_by_content=true or probes=0."
            )


_SMALL_SETTINGS = SMALL_SETTINGS.copy()
_SMALL_SETTINGS.update(frames=32, kept_frames=16)

PRESETS = {
    "charades": Preset(
        CNMSettings(vocabulary=1111), attrs.evolve(CHARADES, batch_size=128, bfloat16=True)
    ),
    "activitynet": Preset(
        CNMSettings(sharpness=5.0, max_width=1.0),
        attrs.evolve(ACTIVITYNET, batch_size=128, bfloat16=True),
    ),
    "small": Preset(
        CNMSettings(
            **_SMALL_SETTINGS,
            causal_video=False,
            locate_by_content=True,
            probes=5,
            similarity_bins=32,
        ),
        Schedule(epochs=3, rounds=1),
    ),
}
