"""The record of a model's text features, and their collation into a `Batch`."""

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from selftrain.core.batch import Batch, move_tensor
from selftrain.data.text_space import (
    MIN_ALIGNMENT_SCORE,
    MIN_PEAK_SCORE,
    TextSpace,
    compute_alignment_score,
    compute_peak_score,
)
from selftrain.errors import InputError
from selftrain.io.text_features import (
    SENTENCE_FEATURES_KEY,
    TOKEN_FEATURES_KEY,
    Pooling,
    TextFeature,
    stack_sentence_vectors,
    validate_dimension,
)

_MIN_VIDEO_COUNT = 10  # fewer videos can neither test the space nor train a projection


@attrs.frozen
class TextFeatureRecord:
    """The text features that a model was trained with. It is saved with the model.

    Attributes:
        dim: The dimension E of a sentence's features.
        offset: The first of the E frame channels that share their space, or None.
        pooling: The argument of `TextFeature.read_sentence_vector`.
        token_dim: The dimension of the token features, if the backbone requests them.
        is_required: Whether the backbone reads them. If not, only a teacher did.
        probe_sentence, probe: One training sentence and its features, which identify an encoder.
        encoder: The name of the custom encoder that computed them, if any.
        is_encoder_saved: Whether the model's directory contains that encoder.
    """

    dim: int
    offset: int | None = None
    pooling: Pooling = "pooled"
    token_dim: int | None = None
    is_required: bool = True
    probe_sentence: str = ""
    probe: Sequence[float] = attrs.field(default=(), converter=tuple[float, ...], repr=False)
    encoder: str | None = None
    is_encoder_saved: bool = False

    @classmethod
    def fit(
        cls,
        features: Sequence[TextFeature],
        videos: NDArray[np.int64],
        video_means: Sequence[NDArray[np.float32]],
        widths: Sequence[int],
        video_segments: Sequence[NDArray[np.float32]] = (),
        text_space: TextSpace = "auto",
    ) -> TextFeatureRecord:
        """Find the stream, if any, whose embedding space the features share. It uses no labels.

        Args:
            features: The text features of N training rows.
            videos: (N,) each row's video index.
            video_means: The (D,) mean frame of each of the first videos.
            widths: The dimension of each stream.
            video_segments: The (S, D) result of `pool_segments` for each of the first videos.
            text_space: "shared" selects the best stream even if it fails both tests, and
                "separate" selects none.

        Raises:
            InputError: `text_space` is "shared", but no stream has the features' dimension.
        """
        dim = len(features[0].read_sentence_vector())
        if text_space == "separate":
            return cls(dim)
        candidates = []
        for compute_score, video_arrays, min_score in (
            (compute_alignment_score, video_means, MIN_ALIGNMENT_SCORE),
            (compute_peak_score, video_segments, MIN_PEAK_SCORE),
        ):
            for score, record in _score_streams(
                compute_score, video_arrays, features, videos, widths
            ):
                if score > min_score or len(video_means) < _MIN_VIDEO_COUNT:
                    return record
                candidates.append((score, record))
        if text_space == "auto":
            return cls(dim)
        if not candidates:
            raise InputError(
                f"text_space='shared' needs a feature stream of the text features' dimension "
                f"{dim}, but the streams have {list(widths)}. Omit text_space (--text-space) to "
                "learn a projection."
            )
        return max(candidates, key=operator.itemgetter(0))[1]

    def add_probe(self, sentence: str, feature: TextFeature) -> TextFeatureRecord:
        probe = feature.read_sentence_vector(self.pooling).tolist()
        return attrs.evolve(self, probe_sentence=sentence, probe=probe)

    def describe(self) -> str:
        """Return a message that states how the features relate to the frames."""
        if self.offset is None:
            return (
                f"The text features (dimension {self.dim}) do not share the frames' embedding "
                "space, so a projection is learned."
            )
        return (
            f"The text features share the embedding space of frame channels {self.offset} to "
            f"{self.offset + self.dim - 1}."
        )

    def add_placeholder_features(self, batch: Batch) -> Batch:
        """Return `batch` with constant features, for a forward pass whose result is unused."""
        arrays_by_name = {
            SENTENCE_FEATURES_KEY: np.ones(self.dim),
            TOKEN_FEATURES_KEY: np.ones(self.token_dim or self.dim),
        }
        return self.collate_features(
            batch, [TextFeature.from_value(arrays_by_name, "")] * len(batch)
        )

    def collate_features(self, batch: Batch, features: Sequence[TextFeature]) -> Batch:
        """Return `batch` with the B `features`. A wrong dimension raises InputError."""
        tensors = {
            "text_features": torch.from_numpy(
                stack_sentence_vectors(features, self.pooling, self.dim)
            )
        }
        if self.token_dim is not None:
            tokens = [torch.from_numpy(feature.read_token_features()) for feature in features]
            for feature, token_features in zip(features, tokens, strict=True):
                validate_dimension(feature, token_features.shape[1], self.token_dim)
            lengths = torch.tensor([len(token_features) for token_features in tokens])
            tensors["token_features"] = pad_sequence(tokens, batch_first=True)
            tensors["token_mask"] = torch.arange(int(lengths.max())) < lengths[:, None]
        device = batch.word_ids.device
        device_tensors = {name: move_tensor(value, device) for name, value in tensors.items()}
        return attrs.evolve(batch, **device_tensors)  # type: ignore[arg-type]


def _score_streams(
    compute_score: Callable[[NDArray[np.float32], Any], float],
    video_arrays: Sequence[NDArray[np.float32]],
    features: Sequence[TextFeature],
    videos: NDArray[np.int64],
    widths: Sequence[int],
) -> Iterator[tuple[float, TextFeatureRecord]]:
    """Yield each pooling's best score and record, among the streams of the features' dimension.

    Args:
        video_arrays: The (..., D) input of `compute_score` for each of the first videos.
    """
    rows = np.flatnonzero(videos < len(video_arrays)).tolist()
    poolings: tuple[Pooling, ...] = ("pooled", "mean")  # BERT's pooler changes the space
    for pooling in poolings if rows else ():
        dim, scores_by_offset = len(features[0].read_sentence_vector(pooling)), {}
        for end, width in zip(np.cumsum(widths).tolist(), widths, strict=True):
            if width == dim:
                sentence_vectors = stack_sentence_vectors(
                    [features[row] for row in rows], pooling, dim
                )
                arrays = [video_arrays[videos[row]][..., end - dim : end] for row in rows]
                scores_by_offset[end - dim] = compute_score(sentence_vectors, arrays)
        if scores_by_offset:
            offset = max(scores_by_offset, key=scores_by_offset.__getitem__)
            yield scores_by_offset[offset], TextFeatureRecord(dim, offset, pooling)


def hash_text_features(features: Sequence[TextFeature]) -> str:
    """Read and validate every sentence vector, and return a digest of them."""
    vectors = stack_sentence_vectors(features, "pooled", len(features[0].read_sentence_vector()))
    return hashlib.sha256(vectors.data).hexdigest()[:16]
