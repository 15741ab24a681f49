"""CPL's settings and presets."""

from typing import Literal

import attrs

from selftrain import (
    ACTIVITYNET,
    CHARADES,
    Preset,
    Schedule,
    create_bounded_field,
    create_choice_field,
)
from selftrain_backbones.layers import MAX_SIMILARITY_BINS, SMALL_SETTINGS, ReconstructionSettings


@attrs.frozen
class CPLSettings(ReconstructionSettings):
    """`ReconstructionSettings` plus CPL's proposal and loss settings.

    Attributes:
        proposals: Number of proposals K.
        sigma: σ, the ratio of a mask's width to its standard deviation.
        gamma: γ. The negatives approach the best proposal as training progress to this power.
        overlap: λ of the diversity loss, for masks of 50 frames.
        ranking_weight: α₁, the weight of the ranking loss.
        diversity_weight: α₂, the weight of the diversity loss.
        vote: How to rerank proposals by mutual IoU. See `rerank_by_vote`.
        similarity_bins: Bin count of the `SimilarityRefiner`; 0 disables it, as published.

    Raises:
        InputError: If a value is out of range.
    """

    proposals: int = create_bounded_field(8, 1, 256)
    sigma: float = create_bounded_field(9.0, 0.01)
    gamma: float = create_bounded_field(0.5, 0)
    overlap: float = create_bounded_field(0.146, 0)
    ranking_weight: float = create_bounded_field(1.0, 0)
    diversity_weight: float = create_bounded_field(5.0, 0)
    vote: Literal["none", "equal", "weighted"] = create_choice_field("none")
    similarity_bins: int = create_bounded_field(0, 0, MAX_SIMILARITY_BINS)


_SMALL_SETTINGS = SMALL_SETTINGS.copy()
_SMALL_SETTINGS.update(frames=32, kept_frames=16)

PRESETS = {
    "charades": Preset(CPLSettings(vocabulary=1111), attrs.evolve(CHARADES, bfloat16=True)),
    "activitynet": Preset(
        CPLSettings(gamma=0.0, overlap=0.13, ranking_weight=2.0, diversity_weight=0.1),
        attrs.evolve(ACTIVITYNET, bfloat16=True),
    ),
    "small": Preset(
        CPLSettings(
            **_SMALL_SETTINGS,
            ranking_weight=0.1,
            sigma=5.0,
            overlap=0.08,
            similarity_bins=32,
        ),
        Schedule(epochs=4, rounds=1),
    ),
}
