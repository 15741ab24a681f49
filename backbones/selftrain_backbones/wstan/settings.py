"""WSTAN's settings and presets."""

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
from selftrain_backbones.layers import MAX_SIMILARITY_BINS


@attrs.frozen
class WSTANSettings:
    """WSTAN's settings. The defaults are the published values for Charades-STA.

    Attributes:
        clips: Number of clips N, the side of the candidate map.
        frames_per_clip: Number of resampled frames averaged into one clip.
        normalise: Feature normalization.
        max_words: Length at which sentences are truncated.
        vocabulary: Maximum number of words that get an id.
        min_word_count: Minimum word frequency for an id, or None for the default of `Inputs`.
        word_width: Dimension of learned word embeddings.
        width: Hidden dimension C.
        text_layers: Depth of the LSTM; 0 averages the word embeddings instead.
        layers: Number of 2D convolutions.
        kernel: Kernel size κ of the 2D convolutions.
        dropout: Dropout probability.
        match: Pooling over candidates in the MIL loss.
        drop_sentence: Whether to drop one random sentence of each multi-sentence paragraph.
        negative_paragraph: Whether to add another video's paragraph as a negative.
        complementary: Whether to create the complementary head.
        complementary_after: Number of epochs before that head's losses start.
        self_discriminating: λ, the weight of the self-discriminating loss.
        one_hot_labels: Whether pseudo-labels are one-hot instead of IoU-based.
        nms: IoU threshold of non-maximum suppression.
        learning_rate: Constant learning rate of Adam.
        clip: Maximum gradient norm.
        similarity_bins: Bin count of the `SimilarityRefiner`; 0 disables it, as published.

    Raises:
        InputError: If a value is out of range or `layers` is odd.
    """

    clips: int = create_bounded_field(16, 1, 128)
    frames_per_clip: int = create_bounded_field(16, 1, 1024)
    normalise: Literal["standardise", "l2", "none"] = create_choice_field("l2")
    max_words: int = create_bounded_field(64, 1, 4096)
    vocabulary: int = create_bounded_field(20000, 1)
    min_word_count: int | None = create_bounded_field(None, 1)
    word_width: int = create_bounded_field(300, 1, 8192)
    width: int = create_bounded_field(512, 1, 8192)
    text_layers: int = create_bounded_field(3, 0, 64)
    layers: int = create_bounded_field(8, 0, 64)
    kernel: int = create_bounded_field(5, 1, 63)
    dropout: float = create_bounded_field(0.1, 0, 0.9)
    match: Literal["mean", "max"] = create_choice_field("mean")
    drop_sentence: bool = True
    negative_paragraph: bool = False
    complementary: bool = True
    complementary_after: int = create_bounded_field(10, 0)
    self_discriminating: float = create_bounded_field(1 / 32, 0)
    one_hot_labels: bool = False
    nms: float = create_bounded_field(0.5, 0, 1)
    learning_rate: float = create_bounded_field(1e-4, 0)
    # The published 10 applies to a loss summed over 32 videos; this loss is their mean.
    clip: float = create_bounded_field(10 / 32, 0)
    similarity_bins: int = create_bounded_field(0, 0, MAX_SIMILARITY_BINS)

    def __attrs_post_init__(self) -> None:
        if self.layers % 2:
            raise InputError(
                f"layers={self.layers} must be even, because half of the layers expand the map "
                f"and half contract it. Set layers to {self.layers - 1} or {self.layers + 1}."
            )


PRESETS = {
    "charades": Preset(WSTANSettings(), attrs.evolve(CHARADES, epochs=100, bfloat16=True)),
    "activitynet": Preset(
        WSTANSettings(
            clips=64,
            frames_per_clip=4,
            layers=4,
            kernel=9,
            drop_sentence=False,
            negative_paragraph=True,
            complementary=False,
            self_discriminating=1 / 4,
            clip=10 / 4,
        ),
        attrs.evolve(ACTIVITYNET, epochs=100, bfloat16=True, batch_size=4),
    ),
    "small": Preset(
        WSTANSettings(
            clips=12,
            frames_per_clip=2,
            normalise="standardise",
            word_width=64,
            width=64,
            text_layers=0,
            layers=2,
            kernel=3,
            drop_sentence=False,
            # On a 12-clip map, L_SD collapses every prediction to a single clip.
            self_discriminating=0.0,
            learning_rate=2e-3,
            clip=10.0,
            similarity_bins=24,
        ),
        Schedule(epochs=6, rounds=1),
    ),
}
