"""From subtitle cues to the passages that are embedded, and from their embeddings to rows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from selftrain.video.subtitles import Cue

ROWS_PER_SECOND = 1.0
_MAX_CLAUSE_WORDS = 14
_CONTEXT_STRIDE_SECONDS = 4.0
_MAX_PAUSE_SECONDS = 3.0  # a shorter pause belongs to the preceding clause
_MIN_CUE_SECONDS = 0.1
_FORWARD_FILL_ROW_COUNT = 30  # of silence after speech
_FILL_DECAY_ROW_COUNT = 15  # the time constant of the exponential decay
_FILL_CONTEXT_ROW_COUNT = 6
_LOCAL_MEAN_ROW_COUNT = 41
_LOCAL_MEAN_WEIGHT = 0.2


def create_passages(cues: Sequence[Cue]) -> list[Cue]:
    """Cover each instant of speech with two passages: its clause, and its context.

    The clause locates a quoted sentence. The context, which is the words of the current and the
    previous 4 s, joins sentences that are split across cues.

    Args:
        cues: Nonempty cues, by start time.
    """
    clauses = [clause for cue in cues for clause in _split_into_clauses(cue)]
    words_by_stride = defaultdict(list)
    for start, end, text in clauses:
        words = text.split()
        for index, word in enumerate(words):
            word_time = start + (end - start) * (index + 0.5) / len(words)
            words_by_stride[word_time // _CONTEXT_STRIDE_SECONDS].append(word)
    passages = []
    for (start, end, text), next_clause in itertools.zip_longest(clauses, clauses[1:]):
        if next_clause and end < next_clause.start <= end + _MAX_PAUSE_SECONDS:
            end = next_clause.start
        passages.append(Cue(start, end, text))
        for index, context_start, context_end in _split_interval(
            start, end, _CONTEXT_STRIDE_SECONDS
        ):
            if context := " ".join(words_by_stride[index - 1] + words_by_stride[index]):
                passages.append(Cue(context_start, context_end, context))
    return passages


def _split_into_clauses(cue: Cue) -> Iterator[Cue]:
    """Split a cue into parts of equal word count, assuming a constant speaking rate."""
    words = cue.text.split()
    seconds_per_word = max(cue.end - cue.start, _MIN_CUE_SECONDS) / len(words)
    clause_count = math.ceil(len(words) / _MAX_CLAUSE_WORDS)
    for start_index, end_index in itertools.pairwise(
        len(words) * i // clause_count for i in range(clause_count + 1)
    ):
        start, end = (
            round(cue.start + index * seconds_per_word, 6) for index in (start_index, end_index)
        )
        yield Cue(start, end, " ".join(words[start_index:end_index]))


def _split_interval(start: float, end: float, step: float) -> Iterator[tuple[int, float, float]]:
    """Yield (i, start, end) of the interval's overlap with each [i * step, (i + 1) * step]."""
    for index in range(math.floor(start / step), math.ceil(end / step)):
        yield index, max(start, index * step), min(end, (index + 1) * step)


def pool_passages(passages: Sequence[Cue], embeddings: NDArray[np.float32]) -> NDArray[np.float32]:
    """Average (N, D) passage embeddings into rows, weighted by their overlap in time.

    Returns:
        (T, D) rows up to the last passage's end: unit vectors, or zeros where there is no passage.
    """
    row_count = math.ceil(max(passage.end for passage in passages) * ROWS_PER_SECOND)
    rows = np.zeros((row_count, embeddings.shape[1]), np.float32)
    for passage, embedding in zip(passages, embeddings, strict=True):
        for index, start, end in _split_interval(passage.start, passage.end, 1 / ROWS_PER_SECOND):
            rows[index] += (end - start) * embedding
    return _normalize_rows(rows)


def forward_fill_silent_rows(
    rows: NDArray[np.float32], empty_text_embedding: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Fill up to 30 zero rows after speech, since action follows narration.

    They decay from the mean of the last speech to the (D,) unit vector `empty_text_embedding`.

    Returns:
        (T + 30, D) rows, from the (T, D) rows of `pool_passages`.
    """
    padded_rows = np.pad(rows, ((0, _FORWARD_FILL_ROW_COUNT), (0, 0)))
    is_speech, filled_rows = padded_rows.any(axis=1), padded_rows.copy()
    weights = np.exp(-np.arange(1, _FORWARD_FILL_ROW_COUNT + 1)[:, None] / _FILL_DECAY_ROW_COUNT)
    for end_index in np.flatnonzero(is_speech[:-1] & ~is_speech[1:]) + 1:
        context_rows = padded_rows[max(0, end_index - _FILL_CONTEXT_ROW_COUNT) : end_index]
        context = _normalize_rows(context_rows.sum(axis=0))
        fill_rows = weights * context + np.sqrt(1 - weights**2) * empty_text_embedding
        fill_slice = slice(end_index, end_index + _FORWARD_FILL_ROW_COUNT)
        is_before_next_speech = ~np.logical_or.accumulate(is_speech[fill_slice])
        filled_rows[fill_slice][is_before_next_speech] = fill_rows[is_before_next_speech]
    return _normalize_rows(filled_rows)


def subtract_local_mean(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Subtract a fifth of the surrounding 41 rows' mean from each nonzero row, and normalize it.

    Overlapping passages and filled rows smooth the (T, D) rows, which lengthens predicted moments.
    """
    local_means = torch.nn.functional.avg_pool1d(
        torch.from_numpy(rows).T,
        _LOCAL_MEAN_ROW_COUNT,
        stride=1,
        padding=_LOCAL_MEAN_ROW_COUNT // 2,
        count_include_pad=False,
    ).T.numpy()
    local_means[~rows.any(axis=1)] = 0
    return _normalize_rows(rows - _LOCAL_MEAN_WEIGHT * local_means)


def _normalize_rows(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    norms: NDArray[np.float32] = np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows / norms.clip(min=1e-12)
