import numpy as np
from pytest import approx  # noqa: PT013

from selftrain.retrieval.index import Occurrence
from selftrain.retrieval.quotes import replace_moments_with_quote


def test_quote_replaces_model_moments_only_at_high_similarity():
    similarities = np.float32([0.1, 0.5, 0.7, 0.9, 0.5, 0.7, -np.inf])
    moments = np.array([[0, 7, 0.3]])
    quote_moments = replace_moments_with_quote(Occurrence(5, 0, 1, 6, similarities, 0.5), moments)
    assert quote_moments == approx(np.array([[2, 4, 0.8]]))
    assert (
        replace_moments_with_quote(Occurrence(5, 0, 1, 6, similarities / 2, 0.25), moments)
        is moments
    )
