"""Match's hyperparameters. All presets share the same values."""

import attrs

from selftrain import Preset, Schedule, create_bounded_field, normalize_model_name


def _normalize_encoder_name(name: str | None) -> str | None:
    return normalize_model_name(name) if name else None


@attrs.frozen
class MatchSettings:
    """Match's hyperparameters. docs/backbones/match.md describes the algorithm.

    Attributes:
        text_encoder: Hugging Face model name or directory; by default the dataset's.
        max_frames: Longer videos are average-pooled to this many frames.
        vocabulary: Maximum vocabulary size, as in `Inputs`.
        min_word_count: Minimum frequency of a vocabulary word, as in `Inputs`.
        width: Word embedding dimension.
        stem: Prefix length in characters. Words with equal prefixes share a stem embedding.
        dropout: Word dropout probability.
        learning_rate: Peak learning rate; multiplied by 0.1 with a text encoder.
        temperature: InfoNCE temperature.
        whole_video_epochs: Warmup epochs that use mean pooling instead of window pooling.
        scenery: Background weight: the fraction of a video's mean similarity that is subtracted
            from its score in the loss.
        novelty: Weight of the loss's novelty term, which applies to videos over 80 frames.
        epsilon: Adam's `eps`. A large value keeps the embeddings of rare words near zero.
        feedback: Weight of pseudo-relevance feedback in the similarity curve.
        cuts: Weight of the scene change score, which lowers the cost of a span boundary.
        threshold: Foreground threshold, as a fraction of the similarity curve's peak.
        noise_margin: Noise standard deviations that are subtracted from that threshold.
        doubt: Mixture weight of the fallback chain on a noisy curve whose peak is at chance level.
        span_posterior: Whether to mix in the span posterior, with its learned prior. The presets
            enable it; it is False for a model of release 0.1.0.
        draws: Spans sampled at inference from each chain and from the span posterior.
        nms: IoU threshold of non-maximum suppression.

    Raises:
        InputError: A value is outside its field's bounds.
    """

    text_encoder: str | None = attrs.field(default=None, converter=_normalize_encoder_name)
    max_frames: int = create_bounded_field(2**15, 1, 2**20)
    vocabulary: int = create_bounded_field(8000, 1)
    min_word_count: int | None = create_bounded_field(None, 1)
    width: int = create_bounded_field(128, 1, 4096)
    stem: int = create_bounded_field(4, 1)
    dropout: float = create_bounded_field(0.3, 0, 0.9)
    learning_rate: float = create_bounded_field(1e-2, 0)
    temperature: float = create_bounded_field(0.05, 1e-3)
    whole_video_epochs: int = create_bounded_field(1, 0)
    scenery: float = create_bounded_field(0.5, 0, 1)
    novelty: float = create_bounded_field(0.5, 0)
    epsilon: float = create_bounded_field(1e-2, 1e-12)
    feedback: float = create_bounded_field(1.0, 0)
    cuts: float = create_bounded_field(1.0, 0)
    threshold: float = create_bounded_field(0.6, 0, 1)
    noise_margin: float = create_bounded_field(1.2, 0)
    doubt: float = create_bounded_field(0.4, 0)
    span_posterior: bool = False
    draws: int = create_bounded_field(48, 1, 128)
    nms: float = create_bounded_field(0.5, 0, 1)


SCHEDULE = Schedule(epochs=7, rounds=1)
PRESETS = dict.fromkeys(
    ("small", "charades", "activitynet"), Preset(MatchSettings(span_posterior=True), SCHEDULE)
)
