"""A frozen Hugging Face text encoder whose embedding space is that of the video features."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from selftrain import InputError, PretrainedModel, fork_seeded_rng
from selftrain_backbones.match.encoder_models import (
    MAX_BATCH_SIZE,
    EncoderModel,
    load_encoder_model,
)

_CACHE_CAPACITY = 2**18  # sentences; 800 MB at dimension 768
_MAX_CPU_BATCH_TOKENS, _MAX_GPU_BATCH_TOKENS = 1024, 4096  # a CPU's batch should fit in its cache


class TextEncoder:
    """Encodes sentences as unit vectors, in batches, with lazy loading and an LRU cache.

    It is not an `nn.Module`, so its weights are neither trained nor saved. Deep copies share it.

    Args:
        feature_dim: The required embedding dimension. None accepts any.
        use_cache: Keep the embeddings between calls.
    """

    def __init__(
        self,
        source: PretrainedModel | str,
        feature_dim: int | None,
        use_cache: bool = True,
    ) -> None:
        self._use_cache = use_cache
        self.source = PretrainedModel.from_name(source) if isinstance(source, str) else source
        self.name = self.source.name
        self.feature_dim = feature_dim
        self._cache: OrderedDict[str, tuple[Tensor, bool]] = OrderedDict()  # vector, is_truncated
        self._queued_sentences: dict[str, None] = {}
        self._model: EncoderModel | None = None
        self._lock = threading.RLock()  # models on several threads share one instance

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[PretrainedModel, int | None, bool]]:
        return type(self), (self.source, self.feature_dim, self._use_cache)

    def __call__(self, sentences: Sequence[str], device: torch.device) -> Tensor:
        """Return (B, feature_dim) float32 unit vectors, and warn if a sentence is truncated.

        Raises:
            InputError: The model cannot be loaded, or its dimension is not `feature_dim`.
        """
        self.load()
        with self._lock:
            if uncached_sentences := [text for text in sentences if text not in self._cache]:
                if not self._queued_sentences.keys().isdisjoint(uncached_sentences):
                    uncached_sentences += [
                        text for text in self._queued_sentences if text not in self._cache
                    ]
                    self._queued_sentences.clear()
                self._encode_into_cache(list(dict.fromkeys(uncached_sentences)), device)
            vectors, truncation_flags = zip(*(self._cache[text] for text in sentences), strict=True)
            for text in sentences:
                self._cache.move_to_end(text)
            while len(self._cache) > (_CACHE_CAPACITY if self._use_cache else 0):
                self._cache.popitem(last=False)
        if any(truncation_flags):
            warnings.warn(
                f"A sentence exceeds the limit of {self.load().max_token_count} tokens of the text "
                f"encoder {self.name}, and is truncated. Shorten it.",
                stacklevel=1,
            )
        return torch.stack(vectors).to(device)

    def queue_sentences(self, sentences: Iterable[str]) -> None:
        """Encode all of `sentences` when the first one is requested, which fills larger batches."""
        with self._lock:
            self._queued_sentences = dict.fromkeys(islice(sentences, _CACHE_CAPACITY))

    def load(self) -> EncoderModel:
        """Load the model on the first call. The exceptions are those of `load_encoder_model`."""
        if self._model is None:
            # Creating layers consumes the global RNG, which a run in any thread may have seeded.
            # A training step holds the RNG lock when it acquires `_lock`, so the order must match.
            with fork_seeded_rng("text encoder"), self._lock:
                if self._model is None:
                    self._model = load_encoder_model(self.source)
        return self._model

    def _encode_into_cache(self, sentences: Sequence[str], device: torch.device) -> None:
        model = self.load()
        token_counts = dict(zip(sentences, model.count_tokens(sentences), strict=True))
        max_batch_tokens = _MAX_CPU_BATCH_TOKENS if device.type == "cpu" else _MAX_GPU_BATCH_TOKENS
        for batch in _iterate_batches(token_counts, max_batch_tokens, model.accepts_mixed_lengths):
            # A tokenizer that adds no special tokens maps "" to 0 tokens, which a model rejects.
            texts = tuple(text if token_counts[text] else "." for text in batch)
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                vectors = model.encode(texts, device)
            self._validate_dimension(vectors.shape[1])
            vectors = torch.nn.functional.normalize(vectors, dim=1).cpu()
            for text, vector in zip(batch, vectors, strict=True):
                self._cache[text] = vector.clone(), token_counts[text] > model.max_token_count

    def _validate_dimension(self, embedding_dim: int) -> None:
        if self.feature_dim not in (None, embedding_dim):
            raise InputError(
                f"The text encoder {self.name} has embedding dimension {embedding_dim}; expected "
                f"the feature dimension {self.feature_dim}. Set text_encoder (--text-encoder) to "
                "the model that extracted the features, or omit it. To learn a projection from "
                "another model, pass its output as text_features (--text-features)."
            )


def _iterate_batches(
    token_counts: Mapping[str, int], max_batch_tokens: int, accepts_mixed_lengths: bool
) -> Iterator[tuple[str, ...]]:
    """Yield sentences by length. A batch is never padded, since that would change the rounding."""
    batch: list[str] = []
    batch_token_count = 0
    for text, token_count in sorted(token_counts.items(), key=lambda item: item[1]):
        is_full = len(batch) == MAX_BATCH_SIZE or batch_token_count + token_count > max_batch_tokens
        if batch and (
            is_full or not (accepts_mixed_lengths or token_count == token_counts[batch[0]])
        ):
            yield tuple(batch)
            batch, batch_token_count = [], 0
        batch.append(text)
        batch_token_count += token_count
    yield tuple(batch)


_SHARED_ENCODERS: WeakValueDictionary[tuple[object, ...], TextEncoder] = WeakValueDictionary()


def get_shared_encoder(source: PretrainedModel, feature_dim: int) -> TextEncoder:
    """Return the instance that live models share, so that each sentence is encoded once."""
    # A directory that has changed since another model loaded it must be verified again.
    current_version = PretrainedModel.from_name(source.name) if source.is_local else None
    return _SHARED_ENCODERS.setdefault(
        (source, current_version, feature_dim), TextEncoder(source, feature_dim)
    )
