"""Reading precomputed text features: one (E,) or (S, E) array for each query id."""

import functools
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from selftrain.errors import InputError
from selftrain.io.annotations.fields import TEXT_FEATURE_FIELDS
from selftrain.io.features import convert_to_frames, open_store
from selftrain.io.features.arrays import KeySelector, select_feature_key
from selftrain.io.rows import Row
from selftrain.io.text_files import format_examples, format_value, pluralize_count

type Pooling = Literal["pooled", "mean"]

SENTENCE_FEATURES_KEY, TOKEN_FEATURES_KEY = "text_features", "token_features"
_POOLED_ARRAY_NAMES = (SENTENCE_FEATURES_KEY, "text_embeds", "sentence_embedding", "pooler_output")
_TOKEN_ARRAY_NAMES = (TOKEN_FEATURES_KEY, "last_hidden_state", "token_embeddings")


class TextFeature:
    """The precomputed features of one sentence, read on demand.

    The source is one array, or named arrays such as `pooler_output` and `last_hidden_state`.
    """

    def __init__(self, read_array: Callable[[KeySelector], Any], name: str) -> None:
        self._read_array, self.name = read_array, name
        self._vectors_by_pooling: dict[Pooling, NDArray[np.float32]] = {}

    @classmethod
    def from_value(cls, value: Any, name: str) -> TextFeature:
        """Wrap an array, a tensor, a list of numbers or a mapping of named arrays."""
        return cls(functools.partial(_get_in_memory_array, value), name)

    def read_sentence_vector(self, pooling: Pooling = "pooled") -> NDArray[np.float32]:
        """Return the (E,) pooled array, or the token mean if it is absent or `pooling="mean"`."""
        if pooling not in self._vectors_by_pooling:
            rows = (
                self.read_token_features()
                if pooling == "mean"
                else self._read_rows(_POOLED_ARRAY_NAMES)
            )
            self._vectors_by_pooling[pooling] = rows.mean(axis=0)
        return self._vectors_by_pooling[pooling]

    def read_token_features(self) -> NDArray[np.float32]:
        """Return the (S, F) token features. A sentence vector is one token."""
        return self._read_rows(_TOKEN_ARRAY_NAMES)

    def discard_token_features(self) -> TextFeature:
        """Return a copy that holds only the two results of `read_sentence_vector`."""
        arrays_by_name = {
            SENTENCE_FEATURES_KEY: self.read_sentence_vector(),
            TOKEN_FEATURES_KEY: self.read_sentence_vector("mean"),
        }
        return TextFeature.from_value(arrays_by_name, self.name)

    def _read_rows(self, preferred_names: Sequence[str]) -> NDArray[np.float32]:
        """Return the rows of the preferred array, without all-zero padding."""
        select_array_name = functools.partial(_select_array_name, preferred_names)
        array = self._read_array(select_array_name)
        if isinstance(array, TextFeature):  # an entry of a merged dataset
            return array._read_rows(preferred_names)
        if isinstance(array, Mapping):
            array = array[select_array_name(array, self.name)]
        if len(shape := getattr(array, "shape", ())) == 1:
            array = array[None]
        elif not shape and isinstance(array, Sequence) and array and np.isscalar(array[0]):
            array = [array]
        try:
            rows = convert_to_frames(array, self.name)
        except InputError as error:
            problem = str(error).partition(", but expected")[0].partition(". ")[0]
            raise InputError(
                f"{problem}. Text features must be a finite numeric array of shape (D,) or (L, D)."
            ) from None
        is_token = rows.any(axis=1)
        return rows[is_token] if is_token.any() else rows[:1].copy()


def _get_in_memory_array(value: Any, _: KeySelector) -> Any:
    return value


def _select_array_name(
    preferred_names: Sequence[str], array_names: Collection[str], name: str
) -> str:
    candidates = (*preferred_names, *_POOLED_ARRAY_NAMES, *_TOKEN_ARRAY_NAMES)
    return next((key for key in candidates if key in array_names), None) or select_feature_key(
        array_names, name
    )


def stack_sentence_vectors(
    features: Sequence[TextFeature], pooling: Pooling, dim: int
) -> NDArray[np.float32]:
    """Return the (N, `dim`) sentence vectors. Another dimension raises InputError."""
    for feature in features:
        validate_dimension(feature, len(feature.read_sentence_vector(pooling)), dim)
    return np.stack([feature.read_sentence_vector(pooling) for feature in features])


def validate_dimension(feature: TextFeature, actual_dim: int, expected_dim: int) -> None:
    if actual_dim != expected_dim:
        raise InputError(
            f"{feature.name} has dimension {actual_dim}, but the training text features have "
            f"{expected_dim}. Compute all text features with the same encoder, as (D,) or (L, D)."
        )


def find_text_feature(fields: Mapping[str, Any], name: str) -> TextFeature | None:
    """Return the text features among the `fields` of a row or item called `name`, or None."""
    for key in TEXT_FEATURE_FIELDS:
        if isinstance(value := fields.get(key), str):
            warnings.warn(f"The field {key} is ignored: it is a str, not an array.", stacklevel=1)
        elif value is not None:
            if fields.get(TOKEN_FEATURES_KEY) is not None:
                value = {
                    SENTENCE_FEATURES_KEY: value,
                    TOKEN_FEATURES_KEY: fields[TOKEN_FEATURES_KEY],
                }
            return TextFeature.from_value(value, f"{key} of {name}")
    return None


def get_inline_features(rows: Sequence[Row], name: str) -> list[TextFeature] | None:
    """Return the text features in the `extras` of every row, or None if no row has any."""
    features = [
        find_text_feature(row.extras, f"{name}, qid {row.qid!r}") if row.extras else None
        for row in rows
    ]
    return require_all_or_no_text_features(features, [row.qid for row in rows], name)


def require_all_or_no_text_features(
    features: Sequence[TextFeature | None], qids: Sequence[int | str], name: str
) -> list[TextFeature] | None:
    """Return `features`, or None if all are None. If only some are, raise InputError."""
    missing_qids = [qid for qid, value in zip(qids, features, strict=True) if value is None]
    if len(missing_qids) == len(qids):
        return None
    if missing_qids:
        raise InputError(
            f"{name} has no text features for the qid {format_examples(missing_qids)}, but other "
            "rows have them. Provide them in every row or in none."
        )
    return list(filter(None, features))


class TextFeatureStore:
    """Text features by query id. The key of qid 7 is "7" or, as in Moment-DETR, "qid7".

    Args:
        source: A path in any layout of `open_features`, or a mapping from qid to array.

    Raises:
        InputError: `source` has another type, or cannot be opened.
    """

    def __init__(self, source: Any) -> None:
        if not isinstance(source, Mapping | str | os.PathLike):
            raise InputError(
                f"text_features has the unsupported type {type(source).__name__}. Pass a path or "
                "a dict from qid to array, such as dict(zip(qids, array))."
            )
        try:
            self._store = open_store(source)
        except InputError as error:
            raise InputError(f"text_features: {error}".replace("per video", "per qid")) from None
        self._store.key_name = "qid"
        if isinstance(source, Mapping):
            self._store.name = "text_features"
        self._features: dict[int | str, TextFeature | None] = {}

    def get_features(self, rows: Sequence[Row]) -> list[TextFeature]:
        """Return each row's features, without reading them.

        Raises:
            InputError: A qid is missing from the store, or denotes two different sentences.
        """
        sentences: dict[int | str, str] = {}
        for row in rows:
            if (sentence := sentences.setdefault(row.qid, row.sentence)) != row.sentence:
                raise InputError(
                    f"The qid {format_value(row.qid)} denotes both {format_value(sentence)} and "
                    f"{format_value(row.sentence)}, but text_features has one entry per qid. "
                    "Assign each sentence a unique qid."
                )
            if row.qid not in self._features:
                self._features[row.qid] = self._find_feature(row.qid)
        if missing_qids := [qid for qid in sentences if self._features[qid] is None]:
            raise InputError(
                f"{self._store.name} lacks text features for "
                f"{pluralize_count(len(missing_qids), 'qid')}: {format_examples(missing_qids, 10)}."
                f" Stored keys include {format_examples(list(islice(self._store, 3))) or 'none'}. "
                "Compute the missing features, or remove their rows."
            )
        return list(filter(None, (self._features[row.qid] for row in rows)))

    def _find_feature(self, qid: int | str) -> TextFeature | None:
        key = next((key for key in (str(qid), f"qid{qid}") if key in self._store), None)
        if key is None:
            return None
        name = f"{self._store.name}, qid {format_value(qid)}"
        return TextFeature(functools.partial(self._store.read_array, key), name)
