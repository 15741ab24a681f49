"""Stems: words with the same prefix share a stem id."""

from collections.abc import Sequence

import torch
from torch import Tensor


def compute_stem_ids(words: Sequence[str], vocabulary_size: int, stem_length: int) -> Tensor:
    """Return (V,) the id of the first word with each word's prefix of `stem_length` characters.

    `words[0]` has the id 1. An id without a word, such as padding, is its own stem.
    """
    stem_ids = list(range(vocabulary_size))
    first_id_by_prefix: dict[str, int] = {}
    for word_id, word in enumerate(words, start=1):
        stem_ids[word_id] = first_id_by_prefix.setdefault(word[:stem_length], word_id)
    return torch.tensor(stem_ids)
