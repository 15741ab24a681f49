"""SQRT's settings and presets."""

from typing import Literal

import attrs

from selftrain import (
    ACTIVITYNET,
    CHARADES,
    InputError,
    Preset,
    Schedule,
    create_bounded_field,
    create_choice_field,
)
from selftrain_backbones.layers import MAX_SIMILARITY_BINS, validate_width

MaskingStrategy = Literal["mined", "random", "nouns"]


@attrs.frozen
class SQRTSettings:
    """SQRT's settings. The defaults are the published values for Charades-STA.

    Attributes:
        variant: The full model, or an ablation from Table 3.
        reconstruction_length: Ratio of stage one's epochs to stage two's.
        hiding: Word masking strategy for mining (Table 4).
        groups: Number of word masks L per sentence in mining.
        width: Hidden dimension d.
        heads: Number of attention heads.
        video_layers: Depth of the decoder.
        text_layers: Depth of the encoder.
        word_width: Dimension of learned word embeddings.
        dropout: Dropout probability.
        frame_positions: Whether to add a positional encoding to the frames.
        proposals: Number of proposals K.
        sigma: σ, the ratio of a proposal's width to its standard deviation.
        interaction: The proposal-sentence interaction (Table 6).
        lowest_iou: t_min of Eq. 15, the IoU at which the soft label is 0.
        highest_iou: t_max of Eq. 15, the IoU at which the soft label is 1.
        overlap: λ of the diversity loss (Eq. 9).
        inter_weight: α₁, the weight of the inter-sample loss.
        intra_weight: α₂, the weight of the intra-sample loss.
        diversity_weight: α₃, the weight of the diversity loss.
        learning_rate: Constant learning rate of Adam in stage two.
        similarity_bins: Bin count of the `SimilarityRefiner`; 0 disables it, as published.

    Raises:
        InputError: If a value is out of range, `lowest_iou` is not below `highest_iou`, or `width`
            is odd or not a multiple of `heads`.
    """

    variant: Literal["full", "rec-only", "rec-grounding"] = create_choice_field("full")
    reconstruction_length: float = create_bounded_field(30 / 50, 0)
    hiding: Literal["mined", "random", "nouns"] = create_choice_field("mined")
    groups: int = create_bounded_field(3, 1, 64)
    width: int = create_bounded_field(256, 4, 8192)
    heads: int = create_bounded_field(4, 1)
    video_layers: int = create_bounded_field(3, 1, 64)
    text_layers: int = create_bounded_field(3, 1, 64)
    word_width: int = create_bounded_field(300, 1, 8192)
    dropout: float = create_bounded_field(0.1, 0, 0.99)
    frame_positions: bool = False
    proposals: int = create_bounded_field(8, 1, 256)
    sigma: float = create_bounded_field(9.0, 0.01)
    interaction: Literal["product-concat", "product", "non-local", "none"] = create_choice_field(
        "product-concat"
    )
    lowest_iou: float = create_bounded_field(0.3, 0, 1)
    highest_iou: float = create_bounded_field(0.7, 0, 1)
    overlap: float = create_bounded_field(0.146, 0)
    inter_weight: float = create_bounded_field(1.0, 0)
    intra_weight: float = create_bounded_field(1.0, 0)
    diversity_weight: float = create_bounded_field(1.0, 0)
    learning_rate: float = create_bounded_field(1e-4, 0)
    similarity_bins: int = create_bounded_field(0, 0, MAX_SIMILARITY_BINS)

    def __attrs_post_init__(self) -> None:
        if self.lowest_iou >= self.highest_iou:
            raise InputError(
                f"lowest_iou={self.lowest_iou} must be below highest_iou={self.highest_iou}. "
                "Decrease lowest_iou or increase highest_iou."
            )
        validate_width(self.width, self.heads)


PRESETS = {
    "charades": Preset(SQRTSettings(), attrs.evolve(CHARADES, epochs=50, bfloat16=True)),
    "activitynet": Preset(
        SQRTSettings(groups=5, overlap=0.06), attrs.evolve(ACTIVITYNET, epochs=50, bfloat16=True)
    ),
    "small": Preset(
        SQRTSettings(
            reconstruction_length=0.67,
            width=64,
            word_width=64,
            heads=2,
            video_layers=1,
            text_layers=1,
            # With σ = 9, a proposal would pool only about two of the small preset's 32 frames.
            sigma=4.0,
            overlap=0.066,
            inter_weight=10.0,
            diversity_weight=100.0,
            learning_rate=1e-3,
            similarity_bins=32,
        ),
        Schedule(epochs=4, rounds=1),
    ),
}
