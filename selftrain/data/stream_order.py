"""Matching the feature streams that a model receives to those that it was trained on."""

import hashlib
import itertools
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from selftrain.errors import InputError
from selftrain.utils.pretrained import PretrainedModel

_MAX_PERMUTATIONS = math.factorial(7)
_MAX_CHANNEL_DISTANCE = 4.0  # a constant channel would otherwise outweigh all others
_LABELED_PATH_PARTS = 3

type Permutation = tuple[int, ...]  # for each provided stream, the index of the training stream
type Streams = Sequence[StreamRecord]
type Vector = NDArray[np.float64]
type SampleStatistics = tuple[Vector, Vector, int]  # mean, standard deviation, video count


@attrs.frozen
class StreamRecord:
    """One feature stream.

    Attributes:
        name: its file name, or "" if it has none.
        labels: hashes of the words of its path that the other streams' paths lack.
        extractor: the extractor record, if `extract` wrote the stream.
        mean, deviation: the mean and standard deviation of each channel over the training frames.
            They are recorded only if there are several streams.
    """

    width: int
    name: str = ""
    labels: Sequence[str] = ()
    extractor: Mapping[str, Any] | None = None
    mean: Sequence[float] | None = None
    deviation: Sequence[float] | None = None


@attrs.frozen(eq=False)
class ProvidedFeatures:
    """Features that a model is about to receive.

    Attributes:
        name: for error messages.
        compute_statistics: returns the (D,) mean and standard deviation, and the video count.
    """

    name: str
    streams: tuple[StreamRecord, ...]
    compute_statistics: Callable[[], SampleStatistics]


def compute_path_labels(paths: Sequence[str]) -> list[list[str]]:
    """Return `StreamRecord.labels` for each path. Hashing keeps paths out of a saved model."""
    words = [
        set(re.findall(r"[^\W_]+", " ".join(PurePath(path).parts[-_LABELED_PATH_PARTS:]).lower()))
        for path in paths
    ]
    distinctive_words = (path_words - path_words.intersection(*words) for path_words in words)
    return [
        sorted(hashlib.sha256(word.encode()).hexdigest()[:8] for word in group)
        for group in distinctive_words
    ]


def check_same_extractor(
    training_extractor: Mapping[str, Any] | None,
    provided_extractor: Mapping[str, Any] | None,
    features_name: str,
) -> None:
    if (
        training_extractor
        and provided_extractor
        and not _is_same_extractor(training_extractor, provided_extractor)
    ):
        actual, expected = (
            PretrainedModel(
                str(record.get("model")), record.get("revision"), record.get("version")
            ).describe()
            for record in (provided_extractor, training_extractor)
        )
        raise InputError(
            f"{features_name} was extracted with {actual}, but the model's training videos with "
            f"{expected}. Extract both with one model, unchanged. If it has only moved, pass its "
            "new path as --text-encoder."
        )


def _is_same_extractor(
    extractor: Mapping[str, Any] | None, other_extractor: Mapping[str, Any] | None
) -> bool:
    """Return False if two records of `extract` name different encoders. The rate is ignored."""
    if not (extractor and other_extractor):
        return True
    models = (
        PretrainedModel.from_extractor_record(extractor),
        PretrainedModel.from_extractor_record(other_extractor),
    )
    if models[0] and models[1]:
        return models[0].is_same_model(models[1])
    names = [str(record.get("model")) for record in (extractor, other_extractor)]
    if extractor.get("version") != other_extractor.get("version"):
        return False
    # An equal version identifies a model whose directory has moved, but not any two named models.
    may_have_moved = "extractor" not in extractor or all(
        PurePath(name).is_absolute() for name in names
    )
    return names[0] == names[1] or (may_have_moved and bool(extractor.get("version")))


def find_column_permutation(
    training_streams: Streams, provided_features: ProvidedFeatures
) -> NDArray[np.int64] | None:
    """Return the column indices that restore the training order, or None if it is unchanged.

    The permutations are filtered by feature dimension, extractor, statistics and name, in order.
    """
    identity = tuple(range(len(training_streams)))
    permutations = _filter_by_feature_dim(training_streams, provided_features)
    is_concatenated = len(provided_features.streams) != len(training_streams)
    if not is_concatenated:
        permutations = _filter_by_extractor(permutations, training_streams, provided_features)
    if len(permutations) > 1 and all(stream.mean for stream in training_streams):
        permutations = _filter_by_statistics(permutations, training_streams, provided_features)
    if len(permutations) > 1 and not is_concatenated:
        permutations = _filter_by_name(permutations, training_streams, provided_features.streams)
    if len(permutations) > 1 and not (is_concatenated and identity in permutations):
        names = ", ".join(stream.name for stream in training_streams)
        message = (
            f"{provided_features.name}: neither names nor statistics distinguish the streams, "
            f"which must be in the training order ({names})."
        )
        if identity not in permutations:
            raise InputError(
                f"{message} The provided order differs. Reorder the features argument."
            )
        warnings.warn(f"{message} They are used in the provided order.", stacklevel=2)
    if identity in permutations:
        return None
    return np.argsort(_get_training_columns(permutations[0], training_streams))


def _get_training_columns(permutation: Permutation, training_streams: Streams) -> NDArray[np.int64]:
    """For each provided column, its index in the training layout."""
    offsets = np.cumsum([0, *(stream.width for stream in training_streams)])
    return np.concatenate([np.arange(offsets[index], offsets[index + 1]) for index in permutation])


def _filter_by_feature_dim(
    training_streams: Streams, provided_features: ProvidedFeatures
) -> list[Permutation]:
    expected_dims = [stream.width for stream in training_streams]
    provided_dims = [stream.width for stream in provided_features.streams]
    permutations = list(
        itertools.islice(itertools.permutations(range(len(training_streams))), _MAX_PERMUTATIONS)
    )
    if provided_dims == [sum(expected_dims)]:
        return permutations
    # With very many streams, the enumeration above may not reach the order that the names give.
    indices = {stream.name: index for index, stream in enumerate(training_streams)}
    name_permutation = tuple(indices.get(stream.name, -1) for stream in provided_features.streams)
    if sorted(name_permutation) == list(permutations[0]) and name_permutation not in permutations:
        permutations.append(name_permutation)
    if permutations := [
        permutation
        for permutation in permutations
        if [expected_dims[index] for index in permutation] == provided_dims
    ]:
        return permutations
    provided_text, expected_text = (
        " + ".join(map(str, values)) for values in (provided_dims, expected_dims)
    )
    raise InputError(
        f"{provided_features.name} has feature dimension {provided_text}, but the model "
        f"was trained on {expected_text}. Pass (T, D) features from the same extractors."
    )


def _filter_by_extractor(
    permutations: list[Permutation], training_streams: Streams, provided_features: ProvidedFeatures
) -> list[Permutation]:
    conflicts = {
        (provided_index, index)
        for provided_index, stream in enumerate(provided_features.streams)
        for index, training_stream in enumerate(training_streams)
        if not _is_same_extractor(training_stream.extractor, stream.extractor)
    }
    compatible_permutations = [
        permutation for permutation in permutations if conflicts.isdisjoint(enumerate(permutation))
    ]
    if not compatible_permutations:
        for stream, index in zip(provided_features.streams, permutations[0], strict=True):
            check_same_extractor(
                training_streams[index].extractor, stream.extractor, provided_features.name
            )
    return compatible_permutations


def _filter_by_statistics(
    permutations: list[Permutation], training_streams: Streams, provided_features: ProvidedFeatures
) -> list[Permutation]:
    """Omit the permutations that fit the training statistics much worse than the best one does."""
    mean, std, video_count = provided_features.compute_statistics()
    training_mean = np.concatenate([stream.mean or () for stream in training_streams])
    training_std = np.concatenate([stream.deviation or () for stream in training_streams])

    def compute_distances(permutation: Permutation) -> Vector:
        columns = _get_training_columns(permutation, training_streams)
        expected_mean, expected_std = training_mean[columns], training_std[columns]
        squared_distance = (mean - expected_mean) ** 2 + (std - expected_std) ** 2
        variance = std**2 + expected_std**2 + 1e-200
        return np.asarray(np.minimum(squared_distance / variance, _MAX_CHANNEL_DISTANCE))

    best_permutation = min(
        permutations, key=lambda permutation: compute_distances(permutation).sum()
    )
    best_columns = _get_training_columns(best_permutation, training_streams)
    best_distances = compute_distances(best_permutation)

    def is_plausible(permutation: Permutation) -> bool:
        is_moved = _get_training_columns(permutation, training_streams) != best_columns
        if not is_moved.any():
            return True
        # The ratio allows for domain shift, and the margin for the noise of a small sample.
        margin = (0.1 + 4 / is_moved.sum()) / math.sqrt(video_count)
        distance = compute_distances(permutation)[is_moved].mean()
        return bool(distance < 2 * best_distances[is_moved].mean() + margin)

    return list(filter(is_plausible, permutations))


def _filter_by_name(
    permutations: list[Permutation], training_streams: Streams, provided_streams: Streams
) -> list[Permutation]:
    def count_matches(permutation: Permutation) -> tuple[int, int]:
        pairs = [
            (training_streams[index], stream)
            for index, stream in zip(permutation, provided_streams, strict=True)
        ]
        return (
            sum(training_stream.name == stream.name for training_stream, stream in pairs),
            sum(
                len(set(training_stream.labels) & set(stream.labels))
                for training_stream, stream in pairs
            ),
        )

    max_match_counts = max(map(count_matches, permutations))
    return [
        permutation
        for permutation in permutations
        if count_matches(permutation) == max_match_counts
    ]
