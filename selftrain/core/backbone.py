"""The interface between the engine and a backbone, and validation of its proposals."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, get_args, runtime_checkable

import attrs
import torch
from torch import Tensor, nn

from selftrain.core.batch import Batch
from selftrain.core.optimizers import EagerAdam
from selftrain.core.spans import gather_spans
from selftrain.errors import PluginError
from selftrain.utils.config import create_bounded_field, create_choice_field
from selftrain.utils.pretrained import PretrainedModel

# 1 is release 0.1.0. Version 2 keeps combining marks with their letters, lets sentence-transformers
# run its encoders, gives Match the word vectors, and adds new words when training continues.
PREPROCESSING_VERSION = 2


@attrs.frozen(eq=False)
class Proposals:
    """K candidate moments for each of B rows, in the time coordinates of `Batch.frames`.

    Attributes:
        spans: (B, K, 2) float32 video fractions with 0 ≤ start ≤ end ≤ 1.
        scores: (B, K) ranking scores, higher is better; -inf marks an unused slot.
        weights: (B, K) weights of the spans in the consistency loss, with rows summing to 1. None
            means one-hot at the best span. With fixed spans, the gradient flows through these.
        confidence: (B, K) in [0, 1]. None means each span's expected IoU with the row's proposals.
        nms: IoU threshold of non-maximum suppression at prediction time; None disables it.
        cache: Intermediate values to pass to the backbone's `loss`.
        presence: (B,) probability that the row's video contains its sentence. None means no
            estimate, which is reported as 0.5.
    """

    spans: Tensor
    scores: Tensor
    weights: Tensor | None = None
    confidence: Tensor | None = None
    nms: float | None = None
    cache: Any = None
    presence: Tensor | None = None

    def best(self) -> Tensor:
        """Return the (B, 2) highest-scoring span of each row, as video fractions."""
        return gather_spans(self.spans, self.scores.argmax(dim=1, keepdim=True))[:, 0]

    def compute_probabilities(self) -> Tensor:
        """Return the (B, K) span probabilities: `weights`, or else the softmax of `scores`."""
        return self.scores.float().softmax(dim=1) if self.weights is None else self.weights.float()


@attrs.frozen
class Progress:
    """The position in training. Self-training continues the last phase, at `fraction` 1.

    Attributes:
        phase: `Phase.name` of the current phase.
        update: `Update.name` of the optimizer step that the loss is computed for.
        fraction: `epoch` divided by the phase's epoch count, in (0, 1].
        epoch: One-based epoch within the phase. It keeps increasing during self-training.
    """

    phase: str = "main"
    update: str = "main"
    fraction: float = 1.0
    epoch: int = 1


@runtime_checkable
class Backbone(Protocol):
    """The protocol of a grounding model: a `torch.nn.Module` with these two methods.

    No base class is needed. `Hooks` specifies the optional methods, and
    `selftrain.testing.check_backbone` tests an implementation.
    """

    def proposals(self, batch: Batch) -> Proposals:
        """Run the forward pass. In eval mode, a row's result must not depend on other rows.

        Args:
            batch: B (video, sentence) rows.

        Returns:
            K candidate moments per row.
        """

    def loss(self, batch: Batch, proposals: Proposals, progress: Progress) -> Mapping[str, Tensor]:
        """Compute the weakly supervised backbone loss, L_init.

        Args:
            batch: The batch that was passed to `proposals`.
            proposals: The result of that call, including its `cache`.
            progress: The current phase, update and epoch.

        Returns:
            Scalar tensors by name. The loop logs each term and minimizes their sum.
        """


@attrs.frozen
class Inputs:
    """The preprocessing that a backbone requires.

    Attributes:
        frames: Frame count T to which every video is resampled; None keeps each video's length.
        max_frames: With `frames=None`, a longer video is mean-pooled to this count, not truncated.
        pooling: "mean" averages all feature rows into equal bins. "published" is the pooling of the
            published CPL and CNM checkpoints, which omits the last row.
        normalise: "standardise" gives each channel mean 0 and variance 1 over the training videos,
            "l2" gives each stream of each frame unit norm, and "none" changes nothing.
        max_words: Token count at which sentences are truncated.
        vocabulary: Maximum number of words with an id, selected by frequency.
        punctuation: Whether punctuation marks are tokens.
        unknown_words: "keep" maps out-of-vocabulary words to the last id; "drop" removes them.
        group_by_video: Keep a video's sentences in one batch. The batch size then counts videos.
        min_word_count: Minimum frequency of a word with an id. None means 2, or 1 if there are word
            vectors or if words that occur once are more than a fifth of all tokens.
        require_word_vectors: With word vectors, exclude words that have none from the vocabulary.
        token_features: Fill `Batch.token_features` and `token_mask` from (S, F) text features.

    Raises:
        InputError: A value is out of range or is not a listed choice.
    """

    frames: int | None = create_bounded_field(64, 1, 2**20)
    max_frames: int = create_bounded_field(4096, 1, 2**20)
    pooling: Literal["mean", "published"] = create_choice_field("mean")
    normalise: Literal["standardise", "l2", "none"] = create_choice_field("standardise")
    max_words: int = create_bounded_field(20, 1, 4096)
    vocabulary: int = create_bounded_field(8000, 1)
    punctuation: bool = True
    unknown_words: Literal["keep", "drop"] = create_choice_field("keep")
    group_by_video: bool = False
    min_word_count: int | None = create_bounded_field(None, 1)
    require_word_vectors: bool = True
    token_features: bool = False


@attrs.frozen(eq=False)
class DataSpec:
    """The data-dependent sizes that `build` receives. Loading a model calls `build` again.

    Attributes:
        feature_width: The feature dimension D of `Batch.frames`.
        vocabulary_size: The number of word ids V, including padding and the unknown word.
        word_vectors: (V, E) pretrained embeddings or None. Padding and the unknown word are zero.
        sentences: The training sentences, indexed by `Batch.rows`. Empty when a model is loaded.
        text_encoder: The name of a Hugging Face model that shares the features' embedding space.
        encoder: The same model, pinned to the revision that the run or saved model recorded.
        words: The vocabulary. `words[0]` has the id 1.
        preprocessing_version: 1 for a model or resumed run of release 0.1.0, otherwise 2.
        text_feature_dim: The dimension E of `Batch.text_features`; None without text features.
        token_feature_dim: The dimension F of `Batch.token_features`; None without them.
        text_feature_offset: The first of the E frame channels that share the text features'
            embedding space, or None if no stream does. It is estimated without labels.
    """

    feature_width: int
    vocabulary_size: int
    word_vectors: Tensor | None = None
    sentences: Sequence[str] = ()
    text_encoder: str | None = None
    encoder: PretrainedModel | None = None
    words: Sequence[str] = ()
    preprocessing_version: int = PREPROCESSING_VERSION
    text_feature_dim: int | None = None
    token_feature_dim: int | None = None
    text_feature_offset: int | None = None


def create_fused_adam(
    parameters: Sequence[nn.Parameter], learning_rate: float
) -> torch.optim.Optimizer:
    """Return the default optimizer of an `Update`: fused Adam."""
    return EagerAdam(parameters, lr=learning_rate, fused=True)


EngineTerm = Literal["consistency", "rank", "reconstruction"]


@attrs.frozen(eq=False)
class Update:
    """One optimizer step per batch, with a separate forward pass.

    Attributes:
        parameters: The parameters to optimize.
        name: The value of `Progress.update` during this step.
        learning_rate: The peak learning rate.
        warmup: With n > 0, the rate rises linearly from 1e-7 over n steps and then decays as
            1/√steps. With 0 it is constant.
        schedule: A function from the completed step count to the learning rate. It overrides
            `warmup`.
        clip: The maximum gradient norm; None disables clipping.
        optimiser: An optimizer factory, called with the parameters and the learning rate.
        engine_terms: The self-training losses added to this update. "consistency" is any loss on
            the pseudo-labels, such as Eq. 4-5. "rank" is Eq. 6 and "reconstruction" is Eq. 7.

    Raises:
        InputError: `engine_terms` has another value.
    """

    parameters: Sequence[nn.Parameter] = attrs.field(converter=tuple[nn.Parameter, ...])
    name: str = "main"
    learning_rate: float = 1e-3
    warmup: int = 0
    schedule: Callable[[int], float] | None = None
    clip: float | None = 10.0
    optimiser: Callable[[Sequence[nn.Parameter], float], torch.optim.Optimizer] = create_fused_adam
    engine_terms: tuple[EngineTerm, ...] = create_choice_field(get_args(EngineTerm))

    def get_learning_rate(self, step_count: int) -> float:
        """Return the learning rate after `step_count` updates."""
        if self.schedule is not None:
            return self.schedule(step_count)
        if step_count < self.warmup:
            return 1e-7 + (self.learning_rate - 1e-7) * step_count / self.warmup
        return self.learning_rate * (math.sqrt(self.warmup / step_count) if self.warmup else 1)


@attrs.frozen(eq=False)
class Phase:
    """A stage of pretraining with its own optimizers. Self-training continues the last phase.

    Attributes:
        updates: The optimizer steps applied to each batch, in order.
        name: The value of `Progress.phase`, and the argument of the `begin_phase` hook.
        length: The epoch count as a multiple of `Schedule.epochs`, rounded to at least 1.
    """

    updates: Sequence[Update]
    name: str = "main"
    length: float = 1.0


@attrs.frozen
class Strength:
    """The augmentation strength of a view. The defaults are the identity.

    Attributes:
        stretch: The maximum time-stretch factor, at least 1.
        shift: The maximum offset of the crop, in either direction, as a fraction of the stretched
            video.
        mask: The fraction of frames set to zero.
        drop_words: The probability that a word is dropped.
    """

    stretch: float = 1.0
    shift: float = 0.0
    mask: float = 0.0
    drop_words: float = 0.0


_BOUNDS_TOLERANCE = 1e-5


def validate_proposals(proposals: Proposals, batch_size: int) -> None:
    """Raise PluginError if `proposals` violate the protocol. It synchronizes with the device."""
    for error in _iter_proposal_errors(proposals, batch_size):
        raise PluginError(f"Proposals.{error}")


def _get_shape(value: object) -> tuple[int, ...] | str:
    return tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__


def _format_range(values: Tensor) -> str:
    return f"from {values.min().item():.3g} to {values.max().item():.3g}"


def _iter_proposal_errors(proposals: Proposals, batch_size: int) -> Iterator[str]:
    """Yield error messages. Each check assumes that the previous ones passed."""
    spans, weights, confidence = proposals.spans, proposals.weights, proposals.confidence
    shape = _get_shape(spans)
    if isinstance(shape, str) or len(shape) != 3 or shape[::2] != (batch_size, 2) or not shape[1]:
        yield (
            f"spans must be a (B, K, 2) tensor with B = {batch_size} here, not {shape}. "
            "For one span per row, pass spans[:, None]; for fixed spans, spans.expand(B, -1, -1)."
        )
    if spans.dtype != torch.float32:
        yield f"spans must be float32, not {spans.dtype}. Pass spans.float()."
    for name in ("scores", "weights", "confidence"):
        value = getattr(proposals, name)
        if (value is not None or name == "scores") and _get_shape(value) != shape[:2]:
            yield f"{name} must be a (B, K) tensor, here {shape[:2]}, not {_get_shape(value)}."
    if not spans.isfinite().all():
        yield (
            f"spans are not finite: {int((~spans.isfinite()).sum())} values are NaN or infinite. "
            "Check for a division by a count that can be zero."
        )
    low, high = map(float, spans.detach().aminmax())
    if low < -_BOUNDS_TOLERANCE or high > 1 + _BOUNDS_TOLERANCE:
        yield (
            f"spans must be fractions of the video, in [0, 1], but range from {low:.3g} to "
            f"{high:.3g}. Divide seconds or frame numbers by the video's length, and clamp(0, 1)."
        )
    if (spans[..., 0] > spans[..., 1] + _BOUNDS_TOLERANCE).any():
        yield (
            "spans must be (start, end), but a span ends before it starts. Convert centers and "
            "widths with selftrain.spans_from_centres."
        )
    if not proposals.scores.amax(dim=1).isfinite().all():
        yield (
            "scores must be finite, or -inf in unused slots, with at least one finite score per "
            "row. Check for a division by a count that can be zero."
        )
    if weights is not None and not (
        (weights >= 0).all() and ((weights.float().sum(dim=1) - 1).abs() < 1e-2).all()
    ):
        yield (
            "weights must be non-negative and sum to 1 in each row, but the minimum is "
            f"{weights.min().item():.3g} and the row sums are "
            f"{_format_range(weights.sum(dim=1))}. Use softmax(dim=1)."
        )
    if confidence is not None and not ((confidence - 0.5).abs() <= 0.5 + _BOUNDS_TOLERANCE).all():
        yield (
            f"confidence must lie in [0, 1], but the values are {_format_range(confidence)}. "
            "Apply a sigmoid, or omit confidence."
        )
    if proposals.nms is not None and not 0 <= proposals.nms <= 1:
        yield f"nms is an IoU threshold and must be in [0, 1] or None, not {proposals.nms}."
