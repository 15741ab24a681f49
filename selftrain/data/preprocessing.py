"""The preprocessing of frames and text, fitted to the training rows and saved with the model."""

import functools
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from selftrain.core.backbone import PREPROCESSING_VERSION, DataSpec, Inputs
from selftrain.core.batch import Batch, move_tensor
from selftrain.core.spans import Warp
from selftrain.data import tokenization
from selftrain.data.custom_encoder import CustomEncoder
from selftrain.data.dataset import GroundingDataset
from selftrain.data.metadata import DatasetMetadata
from selftrain.data.provenance import Provenance
from selftrain.data.stream_order import ProvidedFeatures, StreamRecord
from selftrain.data.tokenization import Vocabulary, Words, select_words, tokenize, tokenize_input
from selftrain.errors import InputError
from selftrain.io.features import Frames
from selftrain.io.text_features import TextFeature
from selftrain.io.text_files import format_examples
from selftrain.io.word_vectors import read_word_vectors
from selftrain.utils.filesystem import PathLike


@functools.lru_cache(maxsize=1024)
def _compute_bins(
    length: int, frame_count: int, pooling: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each bin's start index and size. Sizes are 1 unless length > frame_count."""
    if pooling == "published":
        edges = np.minimum(
            np.round(np.arange(frame_count + 1) * length / frame_count).astype(int), length - 1
        )
    elif length > frame_count:
        edges = (2 * np.arange(frame_count + 1) * length + frame_count) // (2 * frame_count)
    else:
        nearest_indices = (2 * np.arange(frame_count) + 1) * length // (2 * frame_count)
        return nearest_indices, np.ones(frame_count, np.int64)
    return edges[:-1], np.maximum(np.diff(edges), 1)


def upsample_batch(videos: Sequence[Tensor], frame_count: int, pooling: str) -> Tensor:
    """Upsample (T_i, D) videos with T_i <= `frame_count` to one (B, frame_count, D) tensor."""
    lengths = [len(video) for video in videos]
    offsets = np.cumsum(lengths) - lengths
    frame_indices = (
        np.stack([_compute_bins(length, frame_count, pooling)[0] for length in lengths])
        + offsets[:, None]
    )
    index = move_tensor(torch.from_numpy(frame_indices.ravel()), videos[0].device)
    return torch.cat(list(videos)).index_select(0, index).view(*frame_indices.shape, -1)


def resample_frames(frames: Tensor, frame_count: int, pooling: str) -> Tensor:
    """Resample (T, D) to (frame_count, D), by bin means or, if upsampling, the nearest frame."""
    starts, sizes = _compute_bins(len(frames), frame_count, pooling)
    if sizes.max() == 1:
        return frames.index_select(0, torch.from_numpy(starts))
    offsets = np.cumsum(sizes) - sizes
    frame_indices = np.arange(sizes.sum()) + np.repeat(starts - offsets, sizes)
    # Weighting before summing keeps features near the largest float32 finite.
    weights = torch.from_numpy(np.repeat(1 / sizes, sizes)).to(frames.dtype)
    index, bag_offsets = torch.from_numpy(frame_indices), torch.from_numpy(offsets)
    return functional.embedding_bag(
        index, frames, bag_offsets, mode="sum", per_sample_weights=weights
    )


# Bounds the z-scores of rare values in a nearly constant channel.
_MAX_STANDARD_SCORE = 10.0
_MAX_LISTED_WORDS = 10
_UNUSED_TEXT_FEATURES_WARNING = (
    "text_features is ignored: the model was trained without text features."
)


@attrs.frozen(eq=False)
class WordVectors:
    """A file's vectors for every word of some sentences, read once for all the models of a run."""

    path: PathLike
    sentences: Sequence[str]

    @functools.cached_property
    def vectors_by_word(self) -> Mapping[str, NDArray[np.float32]]:
        versions = range(1, PREPROCESSING_VERSION + 1)
        words = {
            word
            for text in self.sentences
            for version in versions
            for word in tokenize(text, version)
        }
        return read_word_vectors(self.path, words)


@attrs.frozen(eq=False, slots=False)
class Preparation:
    """Converts raw samples to a `Batch`, identically in training and in prediction.

    Attributes:
        inputs: the backbone's input specification.
        widths: the feature dimension of each stream, in order.
        vocabulary: the mapping from words to ids.
        word_vectors: (V, E) pretrained vectors by word id, or None.
        mean, scale: (D,) float64, for standardization. A constant channel has scale 0.
        provenance: the features and the text encoder that the model was trained on.
        version: the `PREPROCESSING_VERSION` that the model was trained with.
        column_permutation: the raw columns in the training order. `align_streams` sets it, and it
            is never saved.
        custom_encoder: computes the text features that a caller does not provide.
    """

    inputs: Inputs
    widths: tuple[int, ...]
    vocabulary: Vocabulary
    word_vectors: Tensor | None = None
    mean: Tensor | None = None
    scale: Tensor | None = None
    provenance: Provenance = attrs.field()
    version: int = PREPROCESSING_VERSION
    column_permutation: NDArray[np.int64] | None = None
    custom_encoder: CustomEncoder | None = None

    @provenance.default
    def _create_provenance(self) -> Provenance:
        return Provenance(tuple(map(StreamRecord, self.widths)))

    @classmethod
    def fit(
        cls,
        inputs: Inputs,
        metadata: DatasetMetadata,
        word_vectors: WordVectors | None = None,
        version: int = PREPROCESSING_VERSION,
    ) -> Preparation:
        """Build the vocabulary and the normalization statistics from the training data.

        Args:
            inputs: The backbone's input specification.
            metadata: The scanned training set.
            word_vectors: Pretrained word vectors, or None to learn an embedding.
            version: The preprocessing version to reproduce.

        Raises:
            InputError: `word_vectors` contains none of the training words.
        """
        if version == 1:
            inputs = attrs.evolve(inputs, require_word_vectors=True)
        vectors = None if word_vectors is None else word_vectors.vectors_by_word
        embedding_table = mean = scale = None
        words = select_words(metadata.sentences, inputs, version, vectors)
        vocabulary = Vocabulary(tuple(words), has_unknown_id=inputs.unknown_words == "keep")
        if word_vectors is not None:
            if word_vectors.vectors_by_word.keys().isdisjoint(words):
                raise InputError(
                    f"word_vectors={word_vectors.path} has no word of the training sentences. Pass "
                    "vectors for their language, or omit word_vectors to learn an embedding."
                )
            new_vectors = _stack_vectors(words, word_vectors.vectors_by_word)
            embedding_table = functional.pad(new_vectors, (0, 0, 1, int(vocabulary.has_unknown_id)))
        if inputs.normalise == "standardise":
            mean, std = torch.tensor(metadata.mean), torch.tensor(metadata.std)
            scale = (1 / std).where(std > 1e-7 * mean.abs(), 0)
        provenance = Provenance.from_metadata(metadata)
        return cls(
            inputs,
            metadata.feature_dims,
            vocabulary,
            embedding_table,
            mean,
            scale,
            provenance,
            version,
        )

    def add_words(
        self, sentences: Sequence[str], word_vectors: WordVectors | None = None
    ) -> Preparation:
        """Return a copy whose vocabulary also has the words that `fit` would select.

        In a model with word vectors, new words take theirs from `word_vectors`, or else are random.
        """
        vectors = None if word_vectors is None else word_vectors.vectors_by_word
        embedding_table = self.word_vectors
        if word_vectors is not None:
            self._check_word_vectors(word_vectors)
        selected_words = select_words(sentences, self.inputs, self.version, vectors)
        if not (words := [word for word in selected_words if word not in self.vocabulary.ids]):
            return self
        if embedding_table is not None:
            if vectors is None:
                new_vectors = embedding_table.std() * torch.randn(
                    len(words), embedding_table.shape[1]
                )
            else:
                new_vectors = _stack_vectors(words, vectors)
            insert_index = 1 + len(self.vocabulary.words)
            embedding_table = torch.cat(
                [embedding_table[:insert_index], new_vectors, embedding_table[insert_index:]]
            )
        vocabulary = Vocabulary((*self.vocabulary.words, *words), self.vocabulary.has_unknown_id)
        return attrs.evolve(self, vocabulary=vocabulary, word_vectors=embedding_table)

    def _check_word_vectors(self, word_vectors: WordVectors) -> None:
        embedding_table, ids = self.word_vectors, self.vocabulary.ids
        if embedding_table is None:
            raise InputError(
                f"word_vectors={word_vectors.path} was passed, but the model was trained without "
                "word vectors. Omit word_vectors."
            )
        vectors = word_vectors.vectors_by_word
        vector_matches = [
            np.array_equal(embedding_table[ids[word]], vectors[word])
            for word in vectors
            if word in ids
        ]
        vector_dims = {len(vector) for vector in vectors.values()}
        # Words that were added without a file have random vectors, so one equal vector suffices.
        is_mismatch = bool(vector_matches) and not any(vector_matches)
        if vector_dims != {embedding_table.shape[1]} or is_mismatch:
            raise InputError(
                f"word_vectors={word_vectors.path} does not have the word vectors that the model "
                "was trained with. Pass the same file, or omit word_vectors."
            )

    def create_data_spec(self, sentences: Sequence[str] = ()) -> DataSpec:
        """Return the `DataSpec` that a backbone is built from, with the training `sentences`."""
        encoder, text_record = self.provenance.encoder, self.provenance.text_features
        return DataSpec(
            feature_width=sum(self.widths),
            vocabulary_size=len(self.vocabulary),
            word_vectors=None if self.word_vectors is None else self.word_vectors.clone(),
            sentences=sentences,
            text_encoder=None if encoder is None else encoder.repository,
            encoder=encoder,
            words=self.vocabulary.words,
            preprocessing_version=self.version,
            text_feature_dim=None if text_record is None else text_record.dim,
            token_feature_dim=None if text_record is None else text_record.token_dim,
            text_feature_offset=None if text_record is None else text_record.offset,
        )

    def align_streams(self, provided_features: ProvidedFeatures) -> Preparation:
        """Validate `provided_features`, and return a preparation with their column permutation."""
        column_permutation = self.provenance.match_feature_streams(provided_features)
        if column_permutation is self.column_permutation:
            return self
        return attrs.evolve(self, column_permutation=column_permutation)

    def preprocess_frames(self, raw_frames: Frames) -> Tensor:
        """Preprocess (n, D) raw features. Upsampling is deferred to `collate_batch`.

        A cached short video therefore occupies only its own length.
        """
        if self.column_permutation is not None:
            raw_frames = raw_frames[:, self.column_permutation]
        frames = torch.from_numpy(np.require(raw_frames, requirements=["C", "W"]))
        if self.inputs.normalise == "l2":
            frames = _normalize_l2(frames, self.widths)
        if len(frames) > (max_frame_count := self.inputs.frames or self.inputs.max_frames):
            frames = resample_frames(frames, max_frame_count, self.inputs.pooling)
        if self.mean is None or self.scale is None:
            return frames
        z_scores = (frames - self.mean).mul_(self.scale)
        return z_scores.clamp_(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE).float()

    def _encode_sentence(self, sentence: str) -> tuple[Words, list[int], list[int]]:
        """Return the words, word ids and tags of `sentence`."""
        ids = self.vocabulary.ids
        if not ids and self.inputs.unknown_words == "drop":
            return (), [], []  # every word is dropped, so the tokenizer and tagger are not imported
        if sentence not in self._sentence_cache:
            if len(self._sentence_cache) >= 2**19:
                self._sentence_cache.clear()
            words = tokenize_input(sentence, self.inputs, self.version)
            tagged_words = [
                (word, tag)
                for word, tag in zip(words, tokenization.tag_words(words), strict=True)
                if self.vocabulary.has_unknown_id or word in ids
            ][: self.inputs.max_words]
            self._sentence_cache[sentence] = (
                tuple(word for word, _ in tagged_words),
                [ids.get(word, len(ids) + 1) for word, _ in tagged_words],
                [int(tag) for _, tag in tagged_words],
            )
        return self._sentence_cache[sentence]

    @functools.cached_property
    def _sentence_cache(self) -> dict[str, tuple[Words, list[int], list[int]]]:
        return {}

    def collate_batch(
        self,
        frames: Sequence[Tensor],
        sentences: Sequence[str],
        rows: Sequence[int],
        videos: Sequence[int],
        extras: dict[str, Any] | None = None,
    ) -> Batch:
        """Collate B samples into a padded `Batch`.

        Args:
            frames: (T_i, D) tensors from `Preparation.preprocess_frames`. A single tensor is
                expanded to all rows, without a copy for each.
            sentences: The raw query texts.
            rows: Each sample's row index in the dataset.
            videos: Each sample's video index.
            extras: The value of `Batch.extras`.
        """
        words, ids, tags = zip(*map(self._encode_sentence, sentences), strict=True)
        max_word_count = max(1, *map(len, words))
        lengths = np.array([len(video) for video in frames])

        def pad_id_sequences(sequences: Iterable[list[int]]) -> Tensor:
            return torch.from_numpy(
                np.array(
                    [sequence + [0] * (max_word_count - len(sequence)) for sequence in sequences]
                )
            )

        if (frame_count := self.inputs.frames) and lengths.min() < frame_count:
            batch_frames = upsample_batch(frames, frame_count, self.inputs.pooling)
            lengths[:] = frame_count
        elif lengths.min() == lengths.max():
            batch_frames = torch.stack(list(frames))
        else:
            batch_frames = pad_sequence(list(frames), batch_first=True)
        frame_mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])
        return Batch(
            rows=torch.tensor(rows),
            videos=torch.tensor(videos),
            frames=batch_frames.expand(len(rows), -1, -1),
            frame_mask=frame_mask.expand(len(rows), -1),
            word_ids=pad_id_sequences(ids),
            word_tags=pad_id_sequences(tags),
            words=words,
            text=tuple(sentences),
            warp=Warp.identity(len(rows)),
            extras=extras or {},
        )

    def add_zero_shot_encoder(self, text_encoder: Any) -> Preparation:
        """Return a copy that encodes sentences with an object that shares the frames' space."""
        encoder = CustomEncoder.from_object(text_encoder)
        record = encoder.create_zero_shot_record(self.widths)
        provenance = attrs.evolve(self.provenance, text_features=record)
        return attrs.evolve(self, provenance=provenance, custom_encoder=encoder)

    def add_text_features(self, batch: Batch, features: Sequence[TextFeature] | None) -> Batch:
        """Return `batch` with the text features that the model uses, if it uses any.

        Args:
            batch: B rows.
            features: The rows' B precomputed features. With None, `custom_encoder` computes them.

        Raises:
            InputError: The model needs text features and has none, or their dimension is wrong.
        """
        if (record := self.provenance.text_features) is None:
            return batch
        if features is None and self.custom_encoder is not None:
            features = self.custom_encoder.encode(batch.text)
        if features is not None:
            return record.collate_features(batch, features)
        if record.is_required:
            raise InputError(
                f"The model was trained with text features of dimension {record.dim}, but none "
                "were provided. Pass text_features= to predict or GroundingDataset, or "
                "--text-features. To compute them, pass their encoder as Grounder.load(path, "
                "text_encoder=callable)."
            )
        return batch

    def add_text_features_by_row(
        self, batch: Batch, features: Sequence[TextFeature] | None
    ) -> Batch:
        """Call `add_text_features` with the entries of `features` that `batch.rows` indexes."""
        return self.add_text_features(
            batch, features and [features[row] for row in batch.rows.tolist()]
        )

    def get_text_features(self, dataset: GroundingDataset) -> list[TextFeature] | None:
        """Return the features of every row, and warn if the model cannot use them."""
        record, features = self.provenance.text_features, dataset.get_text_features()
        if record and record.encoder and dataset.text_features is None:
            return None  # as in training, the encoder takes precedence over a field of the rows
        if features is not None and record is None:
            warnings.warn(_UNUSED_TEXT_FEATURES_WARNING, stacklevel=1)
        return features

    def parse_text_features(self, values: Any, sentence_count: int) -> list[TextFeature] | None:
        """Wrap one (D,) or (L, D) array per sentence. None is returned unchanged.

        Raises:
            InputError: The length of `values` is not `sentence_count`.
        """
        if values is None:
            return None
        is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 1
        if not is_sequence or len(values) != sentence_count:
            actual = f"length {len(values)}" if is_sequence else f"type {type(values).__name__}"
            raise InputError(
                f"text_features has {actual}. Expected one (D,) or (L, D) array for each of the "
                f"{sentence_count} sentences."
            )
        if self.provenance.text_features is None:
            warnings.warn(_UNUSED_TEXT_FEATURES_WARNING, stacklevel=1)
        return [TextFeature.from_value(value, "text_features") for value in values]

    def describe_word_coverage(self, sentences: Iterable[str]) -> str | None:
        """Return a summary of the unknown and truncated words, or None if there are none.

        It names the most frequent unknown words.
        """
        unknown_words: Counter[str] = Counter()
        word_count = truncated_count = all_unknown_count = 0
        ids, max_word_count = self.vocabulary.ids, self.inputs.max_words
        for sentence in sentences:
            words = tokenize_input(sentence, self.inputs, self.version)
            known_words = [word for word in words if word in ids]
            word_count += len(words)
            unknown_words.update(word for word in words if word not in ids)
            truncated_count += max(
                len(words if self.vocabulary.has_unknown_id else known_words) - max_word_count, 0
            )
            all_unknown_count += all(map(tokenization.is_punctuation, known_words))
        if not (unknown_words or truncated_count or all_unknown_count):
            return None
        names = format_examples(
            [word for word, _ in unknown_words.most_common()], _MAX_LISTED_WORDS
        )
        return (
            f"Words unknown to the model: {unknown_words.total():,} of {word_count:,}. Truncated "
            f"by max_words={max_word_count}: {truncated_count:,}. Sentences with no "
            f"known word: {all_unknown_count:,}.{f' Unknown words: {names}.' if names else ''}"
        )

    def __deepcopy__(self, _: object) -> Preparation:
        return self  # it is immutable, and copies share the sentence cache


def _stack_vectors(words: Sequence[str], vectors: Mapping[str, NDArray[np.float32]]) -> Tensor:
    """Return the (len(words), E) word vectors, with zeros for a word that has none."""
    zeros = np.zeros_like(next(iter(vectors.values())))
    return torch.from_numpy(np.stack([vectors.get(word, zeros) for word in words])).float()


def _normalize_l2(frames: Tensor, feature_dims: Sequence[int]) -> Tensor:
    """Scale each stream of each frame to unit norm, unless it is all zeros."""
    if len(feature_dims) > 1:
        return torch.cat(
            [_normalize_l2(part, ()) for part in frames.split(list(feature_dims), 1)], dim=1
        )
    # Dividing by the largest entry first keeps the squares in range at any scale. A zero frame
    # becomes NaN, and any other has a norm of at least 1.
    scaled_frames = frames / frames.abs().amax(dim=1, keepdim=True)
    return scaled_frames.div_(
        torch.linalg.vector_norm(scaled_frames, dim=1, keepdim=True)
    ).nan_to_num_(0)
