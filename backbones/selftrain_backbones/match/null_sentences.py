"""The unrelated sentences that Match's presence is measured against."""

import contextlib
import hashlib
import os
import tempfile
import time
import warnings
from importlib import resources
from pathlib import Path
from weakref import WeakKeyDictionary

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from selftrain import Batch, DataSpec, NullModel
from selftrain_backbones.match.binning import VideoFrames
from selftrain_backbones.match.row_groups import iterate_chunks
from selftrain_backbones.match.sentence_embedding import SentenceEmbedding
from selftrain_backbones.match.text_encoder import TextEncoder

_MAX_SENTENCE_COUNT = 96
_MIN_SENTENCE_COUNT = 32
_MAX_WORD_COUNT = 24
_SAMPLED_WORD_COUNT = 6
_MIN_ENCODING_SECONDS_TO_CACHE = 0.1  # a faster encoder does not need a file

_GENERIC_ENCODING_CACHE: WeakKeyDictionary[TextEncoder, Tensor] = WeakKeyDictionary()


class NullSentences(nn.Module):
    """An evenly spaced sample of the training sentences, stored as the embedding's inputs.

    A model with too few, such as an untrained one or one of release 0.1.0, uses generic English
    sentences if it has a text encoder, and otherwise random words of its vocabulary.
    """

    word_ids: Tensor  # (N, L), 0 at padding
    encodings: Tensor  # (N, E)
    is_filled: Tensor  # (N,)

    def __init__(self, spec: DataSpec, encoding_dim: int) -> None:
        super().__init__()
        self._is_persistent = spec.preprocessing_version > 1
        self._row_count = max(len(spec.sentences), 1)
        for name, buffer in {
            "word_ids": torch.zeros(_MAX_SENTENCE_COUNT, _MAX_WORD_COUNT, dtype=torch.int64),
            "encodings": torch.zeros(_MAX_SENTENCE_COUNT, encoding_dim),
            "is_filled": torch.zeros(_MAX_SENTENCE_COUNT, dtype=torch.bool),
        }.items():
            self.register_buffer(name, buffer, persistent=self._is_persistent)
        self._filled_slot_count, self._has_encodings = 0, False
        self.register_load_state_dict_post_hook(_cache_fill_state)  # type: ignore[no-untyped-call]

    def add_batch(self, batch: Batch, encodings: Tensor | None) -> None:
        """Store the rows of a training batch that are in the sample, given (B, E) `encodings`."""
        if not self._is_persistent:
            return
        stride = -(-self._row_count // _MAX_SENTENCE_COUNT)
        is_sampled = (batch.rows % stride == 0) & (batch.rows // stride < _MAX_SENTENCE_COUNT)
        slot_indices, word_ids = batch.rows[is_sampled] // stride, batch.word_ids[is_sampled]
        self.word_ids[slot_indices] = functional.pad(
            word_ids, (0, _MAX_WORD_COUNT - word_ids.shape[1])
        )
        self.is_filled[slot_indices] = True
        if encodings is not None:
            self.encodings[slot_indices] = encodings[is_sampled]
        _cache_fill_state(self)

    def get_inputs(self, embedding: SentenceEmbedding) -> tuple[Tensor, Tensor | None] | None:
        """Return (N, L) word ids and (N, E) encodings or None. None if there is no source."""
        if self._filled_slot_count >= (_MIN_SENTENCE_COUNT if embedding.encoder else 2):
            slot_indices = self.is_filled.byte().argsort(descending=True, stable=True)[
                : self._filled_slot_count
            ]
            return self.word_ids[slot_indices], self.encodings[
                slot_indices
            ] if self._has_encodings else None
        if embedding.encoder:
            encodings = _load_generic_encodings(embedding.encoder, self.word_ids.device)
            return self.word_ids.new_zeros(len(encodings), 1), encodings
        frequencies = functional.pad(embedding.counts[1 : len(embedding.stems)], (1, 0)).cpu()
        if not frequencies.any():
            return None
        generator = torch.Generator().manual_seed(0)
        sample_count = _MAX_SENTENCE_COUNT * _SAMPLED_WORD_COUNT
        word_ids = frequencies.multinomial(sample_count, replacement=True, generator=generator)
        return word_ids.view(_MAX_SENTENCE_COUNT, -1).to(self.word_ids.device), None


def _cache_fill_state(module: NullSentences, _: object = None) -> None:
    """Store on the host what `get_inputs` branches on, so that it never waits for a GPU."""
    module._filled_slot_count = int(module.is_filled.sum())
    module._has_encodings = bool(module.encodings.any())


def _load_generic_encodings(encoder: TextEncoder, device: torch.device) -> Tensor:
    """Return the (N, D) encodings of null_sentences.txt, which a slow encoder caches on disk."""
    if encoder not in _GENERIC_ENCODING_CACHE:
        text = resources.read_text(__package__, "null_sentences.txt", encoding="utf-8")
        key = hashlib.sha256(f"{encoder.source!r}{encoder.feature_dim}{text}".encode()).hexdigest()
        cache_home = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache")
        path = Path(os.path.expanduser(cache_home), "selftrain", f"{key[:32]}.safetensors")  # noqa: PTH111
        try:
            encodings = safetensors.torch.load(path.read_bytes())["encodings"]
        except OSError, KeyError, safetensors.SafetensorError:
            encoder.load()
            start_time = time.perf_counter()
            with warnings.catch_warnings(action="ignore"):  # truncation is not the user's concern
                encodings = encoder(text.splitlines(), device).cpu()
            is_pinned = encoder.source.revision or encoder.source.digest
            if is_pinned and time.perf_counter() - start_time > _MIN_ENCODING_SECONDS_TO_CACHE:
                _write_cache_file(path, encodings)
        _GENERIC_ENCODING_CACHE[encoder] = encodings
    return _GENERIC_ENCODING_CACHE[encoder].to(device)


def _write_cache_file(path: Path, encodings: Tensor) -> None:
    with contextlib.suppress(OSError):  # a read-only home directory only costs time
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(safetensors.torch.save({"encodings": encodings}))
        Path(file.name).replace(path)


@torch.no_grad()
def estimate_presence(
    null_model: NullModel | None, videos: VideoFrames, sentences: Tensor
) -> Tensor | None:
    """Return the (B,) presence of each row's (B, D) sentence, or None without a null model."""
    if null_model is None:
        return None
    chunk_results = []
    for rows, groups in iterate_chunks(videos.frames, videos.visible_mask):
        presence = null_model.estimate_presence(
            groups.select_first_rows(videos.frames[rows]).float(),
            groups.select_first_rows(videos.visible_mask[rows]),
            groups.stack_rows(sentences[rows]).float(),
        )
        chunk_results.append(groups.unstack_rows(presence[..., None])[:, 0])
    return torch.cat(chunk_results).float()
