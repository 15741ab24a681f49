"""Reading GloVe and word2vec text files. Only the requested words are parsed."""

import unicodedata
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from selftrain.errors import InputError
from selftrain.io.text_files import format_value, open_text, read_bounded_lines
from selftrain.utils.filesystem import PathLike

_MAX_WORD_LENGTH = 200
_BINARY_SUFFIXES = (".pkl", ".pickle", ".bin", ".pt", ".npy", ".npz", ".gz", ".zip")


def read_word_vectors(path: PathLike, words: Iterable[str]) -> dict[str, NDArray[np.float32]]:
    """Return the vectors of those `words` that the file contains.

    The first exact match is used, or else the first match after NFC normalization and lowercasing.
    """
    path, requested_words = Path(path), set(words)
    if path.suffix.lower() in _BINARY_SUFFIXES:
        raise InputError(
            f"{path} has the unsupported binary format {path.suffix!r} (loading a pickle could run "
            "code). Expected GloVe or word2vec text, with one word and its vector per line. "
            "Decompress or convert the file."
        )
    exact_matches: dict[str, NDArray[np.float32]] = {}
    folded_matches: dict[str, NDArray[np.float32]] = {}
    with open_text(path, max_bytes=None) as file:
        numbered_lines = enumerate(read_bounded_lines(file, path), 1)
        lines = (item for item in numbered_lines if not item[1].isspace())
        first_lines = list(islice(lines, 2))
        declared_count, vector_dim = _parse_header([line for _, line in first_lines], path)
        word_count = 0
        for line_number, line in chain(first_lines[declared_count is not None :], lines):
            word_count += 1
            word = line[:_MAX_WORD_LENGTH].lstrip(" ").partition(" ")[0].partition("\t")[0]
            if line.count(" ") < vector_dim and len(line.split()) <= vector_dim:
                raise _create_format_error(word, vector_dim, f"{path}, line {line_number}")
            # The same normalization as in `tokenize`.
            key = word if word in requested_words else unicodedata.normalize("NFC", word).lower()
            vectors = exact_matches if key == word else folded_matches
            if key not in requested_words or key in vectors or key in exact_matches:
                continue
            if (
                vector := _parse_vector(line, vector_dim, f"{path}, line {line_number}")
            ) is not None:
                vectors[key] = vector
                if len(exact_matches) == len(requested_words):
                    return exact_matches
    if declared_count is not None and word_count < declared_count:
        raise InputError(
            f"{path} has {word_count:,} of the {declared_count:,} words that its first line "
            "declares. It was truncated: copy it again."
        )
    return folded_matches | exact_matches


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _count_trailing_numbers(line: str) -> int:
    fields = line.split()[:0:-1]
    return next((index for index, field in enumerate(fields) if not _is_number(field)), len(fields))


def _parse_header(first_lines: list[str], path: Path) -> tuple[int | None, int]:
    """Return the word count, if a word2vec header declares it, and the vector dimension."""
    header_fields = first_lines[0].split() if first_lines else []
    if len(header_fields) == 2 and all(
        field.isdecimal() and len(field) < 12 for field in header_fields
    ):
        word_count, vector_dim = map(int, header_fields)
        # Otherwise it is the word "7" with a vector of one number.
        if vector_dim and (
            len(first_lines) == 1 or vector_dim == 1 or _count_trailing_numbers(first_lines[1]) > 1
        ):
            return word_count, vector_dim
    if not first_lines or not (vector_dim := _count_trailing_numbers(first_lines[0])):
        raise InputError(
            f"{path}, line 1: {format_value(first_lines[0].strip() if first_lines else '')} is not "
            "a word followed by numbers. Pass word vectors as GloVe or word2vec text."
        )
    return None, vector_dim


def _create_format_error(word: str, vector_dim: int, location: str) -> InputError:
    return InputError(
        f"{location}: {format_value(word)} is not followed by {vector_dim} numbers, as the first "
        "line requires. Fix or remove that line, or copy the file again if it was truncated."
    )


def _parse_vector(line: str, vector_dim: int, location: str) -> NDArray[np.float32] | None:
    """Parse a line's vector. Return None if its token contains spaces, as some GloVe tokens do."""
    word, *fields = filter(None, line.rstrip("\n").replace("\t", " ").split(" "))
    if any(field.isdigit() or not _is_number(field) for field in fields[:-vector_dim]):
        return None
    if len(fields) != vector_dim or not all(map(_is_number, fields)):
        raise _create_format_error(word, vector_dim, location)
    with np.errstate(over="ignore"):
        vector = np.array([float(field) for field in fields], np.float32)
    if not np.isfinite(vector).all():
        raise InputError(
            f"{location}: the vector of {format_value(word)} is not finite. Remove that line."
        )
    return vector
