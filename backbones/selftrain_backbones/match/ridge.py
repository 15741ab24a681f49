"""Ridge regression from sentences to directions, in time linear in the row count."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

FOLD_COUNT = 8
_L2_PENALTY = 10.0  # λ, for inputs whose mean squared norm is 1
_MAX_TERM_COUNT = 2048
_CHUNK_ROW_COUNT = 4096


class LinearDirections(nn.Module):
    """A linear map from words and encodings to directions. It is zero until a teacher fits it."""

    words: Tensor  # (V, D)
    encodings: Tensor  # (E, D)
    null_sentences: Tensor  # (N, D) its values for random combinations of the training sentences
    residual_weight: Tensor  # () of what the backbone's loss adds to an encoding in frame space

    def __init__(
        self, vocabulary_size: int, encoding_dim: int, null_count: int, feature_dim: int
    ) -> None:
        super().__init__()
        self.register_buffer("words", torch.zeros(vocabulary_size, feature_dim))
        self.register_buffer("encodings", torch.zeros(encoding_dim, feature_dim))
        self.register_buffer("null_sentences", torch.zeros(null_count, feature_dim))
        self.register_buffer("residual_weight", torch.ones(()))

    def forward(self, sentences: Tensor, word_ids: Tensor, encodings: Tensor | None) -> Tensor:
        """Add the map of (B, L) word ids and (B, E) encodings to (B, D) unit `sentences`."""
        directions = functional.embedding_bag(word_ids, self.words, mode="sum").to(sentences.dtype)
        if encodings is not None:
            encodings = encodings.to(sentences.dtype)
            directions = directions + encodings @ self.encodings.to(sentences.dtype)
        return self._add_directions(sentences, encodings, directions)

    def adjust_null_sentences(self, null_sentences: Tensor, encodings: Tensor) -> Tensor:
        """Add the stored null directions to (N, D) `null_sentences`, given (N, E) encodings."""
        encodings = functional.normalize(encodings).to(null_sentences.dtype)
        return self._add_directions(null_sentences, encodings, self.null_sentences)

    def _add_directions(
        self, sentences: Tensor, encodings: Tensor | None, directions: Tensor
    ) -> Tensor:
        if encodings is not None and encodings.shape == sentences.shape:
            sentences = encodings.lerp(sentences, self.residual_weight.to(sentences.dtype))
        return functional.normalize(sentences + directions, eps=1e-4)

    def set_weights(self, words: Tensor, encodings: Tensor, null_sentences: Tensor) -> None:
        """Copy the arguments into the buffers of the same names."""
        self.words.copy_(words)
        self.encodings.copy_(encodings)
        self.null_sentences.copy_(null_sentences)

    def reset_weights(self) -> None:
        """Restore the state in which `forward` returns its `sentences`."""
        self.set_weights(*torch.zeros(3))
        self.residual_weight.fill_(1)


class CrossFittedRidge:
    """Two ridge models for each row, trained on disjoint folds other than the row's own.

    The model of a set of folds S is (XᵀX + λI)⁻¹ X_SᵀY_S. The first factor depends on the sentences
    alone, so one inverse serves every model, and a row's target never reaches its own prediction.

    Args:
        word_ids: (N, L), 0 at padding.
        word_features: (V, P) from `create_word_features`. A sentence's input is their sum.
        encodings: (N, E) further inputs, where E may be 0.
        folds: (N,) each row's fold, below `FOLD_COUNT`.
    """

    def __init__(
        self, word_ids: Tensor, word_features: Tensor, encodings: Tensor, folds: Tensor
    ) -> None:
        self._word_ids, self._word_features = word_ids, word_features
        self._encodings, self._folds = encodings, folds
        gram = _L2_PENALTY * torch.eye(word_features.shape[1] + encodings.shape[1])
        for _, _, inputs in self._iterate_inputs():
            gram.addmm_(inputs.T, inputs)
        inverse_gram = torch.cholesky_inverse(torch.linalg.cholesky(gram))
        # With the inverse folded into the features, X(XᵀX + λI)⁻¹ is a sum over a row's words.
        inverse_gram_word_rows, self._inverse_gram_encoding_rows = inverse_gram.split_with_sizes(
            [word_features.shape[1], encodings.shape[1]]
        )
        self._preconditioned_words = word_features @ inverse_gram_word_rows

    def predict_held_out(self, targets: Tensor) -> Tensor:
        """Return the (N, 2, D) predictions of the even and of the odd folds, for (N, D) targets.

        Their sum is the prediction of all folds but the row's own.
        """
        cross_products = self._compute_fold_cross_products(targets)
        predictions = targets.new_zeros(len(targets), 2, targets.shape[1])
        for fold, rows, preconditioned_inputs in self._iterate_inputs(apply_inverse_gram=True):
            for parity in range(2):
                other_folds = [
                    other_fold for other_fold in range(parity, FOLD_COUNT, 2) if other_fold != fold
                ]
                predictions[rows, parity] = preconditioned_inputs @ cross_products[other_folds].sum(
                    dim=0
                )
        return predictions

    def fit_all_rows(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (V, D) and (E, D) weights of `LinearDirections`, for (N, D) targets."""
        cross_product = self._compute_fold_cross_products(targets).sum(dim=0)
        return (
            self._preconditioned_words @ cross_product,
            self._inverse_gram_encoding_rows @ cross_product,
        )

    def _compute_fold_cross_products(self, targets: Tensor) -> Tensor:
        """Return each fold's XᵀY, of shape (FOLD_COUNT, P + E, D)."""
        cross_products = targets.new_zeros(
            FOLD_COUNT, self._preconditioned_words.shape[1], targets.shape[1]
        )
        for fold, rows, inputs in self._iterate_inputs():
            cross_products[fold].addmm_(inputs.T, targets[rows])
        return cross_products

    def _iterate_inputs(
        self, *, apply_inverse_gram: bool = False
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield a fold, the indices of some of its rows, and their X or else X(XᵀX + λI)⁻¹."""
        embedding_table = self._preconditioned_words if apply_inverse_gram else self._word_features
        for fold in self._folds.unique().tolist():
            for rows in (self._folds == fold).nonzero()[:, 0].split(_CHUNK_ROW_COUNT):
                word_sums = functional.embedding_bag(
                    self._word_ids[rows], embedding_table, mode="sum", padding_idx=0
                )
                if apply_inverse_gram:
                    yield (
                        fold,
                        rows,
                        word_sums + self._encodings[rows] @ self._inverse_gram_encoding_rows,
                    )
                else:
                    yield fold, rows, torch.cat([word_sums, self._encodings[rows]], dim=1)


def create_word_features(word_ids: Tensor, stem_ids: Tensor, vectors: Tensor | None) -> Tensor:
    """Return (V, P) features: the most frequent words and stems by IDF, then any word vectors.

    Args:
        word_ids: (N, L) the training sentences, 0 at padding.
        stem_ids: (V,) the stem of each word id, as an id below V.
        vectors: (V, E) unit word vectors, or None.
    """
    word_counts = word_ids.flatten().bincount(minlength=len(stem_ids)).float()
    word_counts[0] = 0
    stem_counts = torch.zeros(len(stem_ids)).index_add_(0, stem_ids, word_counts)
    # A stem with only one word would repeat that word's column.
    stem_counts[stem_ids.bincount(minlength=len(stem_ids)) == 1] = 0
    term_counts = torch.cat([word_counts, stem_counts])
    term_ids = term_counts.argsort(descending=True, stable=True)[:_MAX_TERM_COUNT]
    term_ids = term_ids[: max(int(term_counts.count_nonzero()), 1)]
    inverse_frequencies = (len(word_ids) / term_counts.clamp(min=1)).log().clamp(min=0)
    has_term = (torch.arange(len(stem_ids))[:, None] == term_ids) | (
        stem_ids[:, None] == term_ids - len(stem_ids)
    )
    feature_blocks = [has_term * inverse_frequencies[term_ids]]
    if vectors is not None:
        feature_blocks.append(vectors * inverse_frequencies[: len(stem_ids), None])
    block_scales = [
        (word_counts @ block.square().sum(dim=1) / len(word_ids) + 1e-6).rsqrt()
        for block in feature_blocks
    ]
    features = torch.cat(list(map(torch.mul, feature_blocks, block_scales, strict=True)), dim=1)
    return features * (torch.arange(len(stem_ids)) > 0)[:, None]
