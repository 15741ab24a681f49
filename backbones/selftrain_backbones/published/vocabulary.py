"""A reader for the published `glove.pkl` that cannot execute code."""

import pickle
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selftrain import InputError


class _DtypeStub:
    """Replaces `numpy.dtype` during unpickling."""

    def __init__(self, type_code: str, *_: object) -> None:
        self.type_code = type_code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _ArrayStub:
    """Replaces `numpy.ndarray`, which a pickle could fill with forged object pointers."""

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) > 3:  # protocol 5 passes the buffer to the constructor
            self.buffer, self.dtype, self.shape = arguments[:3]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, self.dtype, _, self.buffer = state

    def to_numpy(self) -> Any:
        if self.dtype.type_code not in ("f2", "f4", "f8"):
            raise ValueError(f"id2vec has dtype {self.dtype.type_code!r}, expected f2, f4 or f8")
        return np.frombuffer(self.buffer, self.dtype.byte_order + self.dtype.type_code).reshape(
            self.shape
        )


_ALLOWED_GLOBALS: dict[str, Any] = {
    "collections.Counter": dict,
    "numpy.dtype": _DtypeStub,
    "numpy.ndarray": _ArrayStub,
    "numpy.core.multiarray._reconstruct": _ArrayStub,
    "numpy.core.numeric._frombuffer": _ArrayStub,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # protocol 2's encoding of bytes
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if qualified_name not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it references {qualified_name!r}, which could run code")
        return _ALLOWED_GLOBALS[qualified_name]


def read_vocabulary(path: Path, max_word_count: int) -> tuple[list[str], Tensor]:
    """Return the n ≤ `max_word_count` most frequent words and their (n + 1, E) vectors.

    The words have ids 1 to n, and row 0 is padding. Raises `InputError` for an invalid file.
    """
    with path.open("rb") as file:
        try:
            vocabulary_data = _RestrictedUnpickler(file).load()
            words = [
                word for word, _ in Counter(vocabulary_data["counter"]).most_common(max_word_count)
            ]
            embedding_table = vocabulary_data["id2vec"]
            embedding_table = (
                embedding_table.to_numpy()
                if isinstance(embedding_table, _ArrayStub)
                else embedding_table
            )
            selected_vectors = [embedding_table[vocabulary_data["w2id"][word]] for word in words]
            vectors = np.stack(
                [row.to_numpy() if isinstance(row, _ArrayStub) else row for row in selected_vectors]
            )
            if vectors.ndim != 2 or not all(isinstance(word, str) for word in words):
                raise ValueError(
                    f"expected string keys in counter and one id2vec vector per word, "
                    f"but the vectors have shape {vectors.shape}"
                )
            word_vectors = torch.from_numpy(vectors.astype(np.float32))
        except Exception as error:  # a corrupted pickle can raise any exception type
            raise InputError(
                f"{path} is not a published vocabulary ({type(error).__name__}: "
                f"{str(error)[:200]}). Pass the glove.pkl that the checkpoint was trained with, "
                "which contains only counter, w2id and id2vec."
            ) from error
    return words, torch.nn.functional.pad(word_vectors, (0, 0, 1, 0))
