"""The base class and settings of reconstruction-based backbones, such as CPL and CNM."""

import abc
from collections.abc import Iterable
from typing import Any

import attrs
from torch import Tensor, nn

from selftrain import (
    Batch,
    Inputs,
    Phase,
    PresetBackbone,
    Update,
    compute_word_priorities,
    create_bounded_field,
    mask_top_k,
    sample_word_mask,
    span_widths,
)
from selftrain_backbones.layers.network import NetworkSettings, ReconstructionNetwork
from selftrain_backbones.layers.similarity import SimilarityRefiner


@attrs.frozen
class ReconstructionSettings(NetworkSettings):
    """`NetworkSettings` plus the preprocessing, loss and optimizer settings.

    Attributes:
        vocabulary: Maximum number of words that get an id.
        min_word_count: Minimum word frequency for an id, or None for the default of `Inputs`.
        max_words: Length at which sentences are truncated.
        hide: Fraction of each sentence's words to mask.
        whole_margin: Ranking margin against the whole video.
        negative_margin: Ranking margin against a negative mask.
        learning_rate: Peak learning rate of Adam.
        warmup: Number of warmup steps, after which the rate decays as 1/√steps.
    """

    vocabulary: int = create_bounded_field(8000, 1)
    min_word_count: int | None = create_bounded_field(None, 1)
    max_words: int = create_bounded_field(20, 1, 4096)
    hide: float = create_bounded_field(1 / 3, 0, 1)
    whole_margin: float = create_bounded_field(0.10, 0)
    negative_margin: float = create_bounded_field(0.15, 0)
    learning_rate: float = create_bounded_field(4e-4, 0)
    warmup: int = create_bounded_field(400, 0)


# `ReconstructionSettings` keywords shared by the `small` presets of CPL and CNM.
SMALL_SETTINGS: dict[str, Any] = {
    "width": 64,
    "word_width": 64,
    "heads": 2,
    "video_layers": 1,
    "text_layers": 1,
    "frames": 16,
    "frame_dropout": 0.4,
    "hide": 1.0,
    "learning_rate": 3e-3,
    "warmup": 50,
}


class ReconstructionBackbone[S: ReconstructionSettings](PresetBackbone[S], abc.ABC):
    """Base class of backbones that score a span by reconstructing the sentence from its frames.

    A subclass defines `presets`, `create_masks`, and the hooks `build`, `proposals` and `loss`.
    docs/layers.md has an example.

    Args:
        preset: A key of `presets`, or None to let the trainer select one.
        **settings: Overrides of the preset's settings.

    Attributes:
        network: The `ReconstructionNetwork`, which `build` must assign.
        refiner: The `SimilarityRefiner`, if `build` assigns one, and otherwise None.

    Raises:
        InputError: If the preset or a setting is unknown or invalid.
    """

    network: ReconstructionNetwork

    def __init__(self, preset: str | None = None, **settings: Any) -> None:
        super().__init__(preset, **settings)
        self.refiner: SimilarityRefiner | None = None

    @abc.abstractmethod
    def create_masks(self, centers: Tensor, widths: Tensor) -> Tensor:
        """Convert spans to frame masks. `reconstruction_loss` calls it on arbitrary spans.

        Args:
            centers: (B, K) centers, as fractions of the video.
            widths: (B, K) widths, as fractions of the video. They may be 0.

        Returns:
            (B, K, settings.mask_length) non-negative masks.
        """

    def inputs(self) -> Inputs:
        """Return the frame count and vocabulary limits from the settings."""
        settings = self.settings
        return Inputs(
            frames=settings.frames,
            max_words=settings.max_words,
            vocabulary=settings.vocabulary,
            min_word_count=settings.min_word_count,
        )

    def phases(self) -> list[Phase]:
        """Return one phase whose single update trains every parameter."""
        return [Phase([self.create_update(self.parameters())])]

    def reconstruction_loss(self, batch: Batch, spans: Tensor, hidden: Tensor) -> Tensor:
        """Compute the reconstruction error under each span's mask.

        Args:
            batch: The videos and sentences.
            spans: (B, K, 2) (start, end), as fractions of the video.
            hidden: (B, L) bool tensor, True at masked words.

        Returns:
            (B, K) errors E(m), differentiable with respect to `spans`.
        """
        network = self.network
        frames = network.embed_frames(network.subsample_frames(batch.frames))
        inputs = network.prepare_inputs(batch, frames, network.embed_words(batch), hidden)
        return network.compute_errors(
            inputs, self.create_masks(spans.mean(dim=-1), span_widths(spans))
        )

    def select_masked_words(self, batch: Batch) -> Tensor:
        """Return a (B, L) bool tensor, True at the `settings.hide` fraction of words to mask.

        Training mode samples them. Evaluation mode selects the rarest content words, so that
        predictions are deterministic.
        """
        if self.training:
            return sample_word_mask(batch, self.settings.hide)
        rarity = batch.word_ids / self.network.vocabulary_layer.out_features
        return mask_top_k(batch, compute_word_priorities(batch) + rarity, self.settings.hide)

    def create_update(self, parameters: Iterable[nn.Parameter], **options: Any) -> Update:
        """Create an `Update` with the settings' `learning_rate` and `warmup`.

        Args:
            parameters: The parameters to optimize.
            **options: Other fields of `Update`, such as `name` and `engine_terms`.

        Returns:
            An update for a `Phase`.
        """
        learning_rate, warmup = self.settings.learning_rate, self.settings.warmup
        return Update(tuple(parameters), learning_rate=learning_rate, warmup=warmup, **options)
