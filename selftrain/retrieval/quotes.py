"""The boundaries of a query that quotes speech."""

import numpy as np
from numpy.typing import NDArray

from selftrain.retrieval.index import Occurrence

_MIN_QUOTE_SIMILARITY = 0.5  # above that of the corpus's unrelated sentences
_BOUNDARY_FRACTION = 0.75  # of the peak similarity


def replace_moments_with_quote(
    occurrence: Occurrence, moments: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Replace a model's (N, 3) moments by the spoken sentence, if the query nearly equals one.

    A model predicts the event that a sentence describes, which spans all speech on its topic.

    Returns:
        `moments`, or (1, 3) the start row, end row and confidence of the rows around the peak.
        The confidence is their mean similarity, clipped to 1.
    """
    similarities = occurrence.similarities[occurrence.start : occurrence.end]
    peak_row = int(similarities.argmax())
    if similarities[peak_row] < _MIN_QUOTE_SIMILARITY:
        return moments
    is_gap = np.pad(
        similarities < _BOUNDARY_FRACTION * similarities[peak_row], 1, constant_values=True
    )
    gap_rows = np.flatnonzero(is_gap) - 1
    start, end = gap_rows[gap_rows < peak_row][-1] + 1, gap_rows[gap_rows > peak_row][0]
    confidence = min(float(similarities[start:end].mean()), 1.0)
    return np.array([[occurrence.start + start, occurrence.start + end, confidence]])
