"""Embeds sentences in the feature space of the frames."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from selftrain import Batch, DataSpec, InputError, PretrainedModel
from selftrain_backbones.match.settings import MatchSettings
from selftrain_backbones.match.text_encoder import get_shared_encoder

NULL_SENTENCE_COUNT = 32
_MIN_SENTENCE_COUNT_FOR_UNSCALED_RESIDUAL = 100


class SentenceEmbedding(nn.Module):
    """A projected bag of word embeddings, plus the sentence's frozen encoding if there is one.

    The encoding comes from the text features or else from the text encoder. It is added directly
    if it is in the frames' space, and otherwise through a learned projection.

    It also stores N null sentences: Gaussian linear combinations of the training sentences, which
    estimate the similarity that an unrelated sentence reaches by chance.
    """

    stems: Tensor  # (V,) each word's stem id: the id of the first word with the same prefix
    vectors: Tensor | None  # (V, E) pretrained word vectors, L2-normalized
    counts: Tensor  # (2V,) document frequency of each word, then stem; [0] is the sentence count
    blended_words: Tensor  # (N, V) each null sentence's coefficient for each word
    blended_encodings: Tensor  # (N, E) the same combinations of the encodings
    encoding_sum: Tensor  # (E,) over the training sentences; only with a learned projection

    def __init__(self, spec: DataSpec, settings: MatchSettings) -> None:
        super().__init__()
        vocabulary_size, feature_dim = spec.vocabulary_size, spec.feature_width
        self.settings = settings
        self.encoder = None
        self._text_feature_dim = spec.text_feature_dim
        self._projects_encodings = bool(spec.text_feature_dim) and spec.text_feature_offset is None
        self._text_feature_offset = spec.text_feature_offset or 0
        if (name := settings.text_encoder) and not spec.text_feature_dim:
            source = spec.encoder
            if source is None or name not in (source.name, source.repository):
                source = PretrainedModel.from_name(name)
            self.encoder = get_shared_encoder(source, feature_dim)
        self._vocabulary = spec.words
        # V word embeddings, followed by V stem embeddings.
        self.words = nn.Parameter(0.01 * torch.randn(2 * vocabulary_size, settings.width))
        self.projection = nn.Linear(settings.width, feature_dim, bias=False)
        if self.is_in_frame_space:
            nn.init.zeros_(self.projection.weight)
        vectors = None
        if spec.word_vectors is not None and spec.preprocessing_version > 1:
            vectors = functional.normalize(spec.word_vectors, dim=1)
            self.vector_projection = nn.Parameter(
                0.01 * torch.randn(vectors.shape[1], settings.width)
            )
        self.register_buffer("vectors", vectors, persistent=False)
        self.register_buffer("stems", torch.arange(vocabulary_size))
        self.register_buffer("counts", torch.zeros(2 * vocabulary_size))
        self.register_buffer("blended_words", torch.zeros(NULL_SENTENCE_COUNT, vocabulary_size))
        encoding_dim = (self._projects_encodings and spec.text_feature_dim) or feature_dim
        if self._projects_encodings:
            self.encoding_projection = nn.Parameter(
                0.01 * torch.randn(encoding_dim, settings.width)
            )
            self.register_buffer("encoding_sum", torch.zeros(encoding_dim))
        # Before training, the null sentences are isotropic.
        random_directions = torch.randn(
            NULL_SENTENCE_COUNT, encoding_dim, generator=torch.Generator().manual_seed(0)
        )
        self.register_buffer("blended_encodings", 1e-3 * random_directions)

    @property
    def is_in_frame_space(self) -> bool:
        """Whether there are encodings, and their dot product with a frame is a similarity."""
        return not self._projects_encodings and bool(self.encoder or self._text_feature_dim)

    def get_encodings(self, batch: Batch) -> Tensor | None:
        """Return the frozen (B, E) float32 unit encodings of the sentences, or None.

        If `is_in_frame_space`, E is the frames' dimension, with zeros in any other stream.

        Raises:
            InputError: The model was built for text features, and `batch` has none.
        """
        if not self._text_feature_dim:
            return self.encoder(batch.text, batch.frames.device) if self.encoder else None
        if batch.text_features is None:
            raise InputError(
                f"Batch.text_features is None; expected shape (B, {self._text_feature_dim})."
            )
        start_padding = self._text_feature_offset
        end_padding = self.blended_encodings.shape[1] - self._text_feature_dim - start_padding
        return functional.pad(
            functional.normalize(batch.text_features, dim=1), (start_padding, end_padding)
        )

    def prefetch_sentences(self, sentences: Sequence[str]) -> None:
        """Let the text encoder process the `sentences` of the following batches together."""
        if self.encoder:
            self.encoder.queue_sentences(sentences)

    def update_statistics(self, batch: Batch, stem_ids: dict[str, int]) -> None:
        """Add a training batch to the stems, document frequencies and null sentences.

        `stem_ids` maps a word prefix to its stem id. Pass the same dict for every batch.
        """
        if not stem_ids:
            # When training continues, previously seen words keep their trained stem embeddings.
            for word, stem_id, document_frequency in zip(
                self._vocabulary, self.stems[1:].tolist(), self.counts[1:].tolist(), strict=False
            ):
                if document_frequency:
                    stem_ids[word[: self.settings.stem]] = stem_id
        stem_by_word_id = {
            word_id: stem_ids.setdefault(word[: self.settings.stem], word_id)
            for words, word_ids in zip(batch.words, batch.word_ids.tolist(), strict=True)
            for word, word_id in zip(words, word_ids, strict=False)
        }
        self.stems[list(stem_by_word_id)] = self.stems.new_tensor(list(stem_by_word_id.values()))
        term_ids = functional.pad(
            self._stack_word_and_stem_ids(batch.word_ids).movedim(0, 1).flatten(1), (1, 0)
        )
        occurrences = self.counts.new_zeros(len(batch), len(self.counts)).scatter_(1, term_ids, 1)
        self.counts += occurrences.sum(dim=0)
        coefficients = torch.randn(NULL_SENTENCE_COUNT, len(batch), device=self.stems.device)
        word_coefficients = (coefficients[..., None] * batch.word_mask).flatten(1)
        self.blended_words.index_add_(1, batch.word_ids.flatten(), word_coefficients)
        if (encodings := self.get_encodings(batch)) is not None:
            if self._projects_encodings:
                self.encoding_sum += encodings.sum(dim=0)
            self.blended_encodings += coefficients @ self._center_encodings(encodings)

    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """Return (B, D) unit vectors; zero with no in-vocabulary word and no encoding."""
        return self.embed_inputs(batch.word_ids, self.get_encodings(batch), dtype)

    def embed_inputs(
        self, word_ids: Tensor, encodings: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """Compute `forward` from (B, L) `word_ids` and the result of `get_encodings`."""
        word_weights = functional.dropout(
            (word_ids > 0).to(dtype), self.settings.dropout, self.training
        )
        word_sums = (word_weights[:, None] @ self._embed_words(word_ids).to(dtype))[:, 0]
        if encodings is None:
            return self._project_and_normalize(word_sums, word_sums.new_zeros(()))
        return self._project_and_normalize(word_sums, self._center_encodings(encodings))

    @torch.no_grad()
    def compute_null_sentences(self, dtype: torch.dtype) -> Tensor:
        """Return the (N, D) unit vectors of the null sentences."""
        all_word_ids = torch.arange(len(self.stems), device=self.stems.device)
        word_sums = self.blended_words @ self._embed_words(all_word_ids)
        return self._project_and_normalize(word_sums.to(dtype), self.blended_encodings)

    def _stack_word_and_stem_ids(self, word_ids: Tensor) -> Tensor:
        return torch.stack([word_ids, self.stems[word_ids] + len(self.stems)])

    def _embed_words(self, word_ids: Tensor) -> Tensor:
        word_and_stem_ids = self._stack_word_and_stem_ids(word_ids)
        # Down-weight frequent words, which would make all sentence embeddings collinear.
        rarity_weights = 1 - self.counts[word_and_stem_ids] / (self.counts[0] + 1)
        embeddings = (
            functional.embedding(word_and_stem_ids, self.words) * rarity_weights[..., None]
        ).sum(dim=0)
        if self.vectors is None:
            return embeddings
        return (
            embeddings
            + (self.vectors[word_ids] @ self.vector_projection) * rarity_weights[0, ..., None]
        )

    def _center_encodings(self, encodings: Tensor) -> Tensor:
        """Subtract the common direction before a projection, which it would dominate."""
        if not self._projects_encodings:
            return encodings
        return functional.normalize(encodings - self.encoding_sum / (self.counts[0] + 1), dim=1)

    def _project_and_normalize(self, word_sums: Tensor, encodings: Tensor) -> Tensor:
        if self._projects_encodings:
            dtype = word_sums.dtype
            word_sums = word_sums + encodings.to(dtype) @ self.encoding_projection.to(dtype)
            encodings = word_sums.new_zeros(())
        elif self.is_in_frame_space:
            # Shrink the residual on small training sets, where it would overfit.
            word_sums = (
                word_sums
                * (self.counts[0] / _MIN_SENTENCE_COUNT_FOR_UNSCALED_RESIDUAL).clamp(max=1).square()
            )
        vectors = word_sums @ self.projection.weight.to(word_sums.dtype).T + encodings
        return functional.normalize(vectors, dim=1, eps=1e-4)
