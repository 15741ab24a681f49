"""The span posterior and the cross-fitted ridge regression, against direct computations."""

import math

import pytest
import torch

from selftrain_backbones.match import span_posterior
from selftrain_backbones.match.ridge import FOLD_COUNT, CrossFittedRidge, create_word_features
from selftrain_backbones.match.similarity_curves import standardize_curve
from selftrain_backbones.match.span_posterior import SpanTable
from selftrain_backbones.match.span_prior import (
    NEGATIVE_SENTENCE_COUNT,
    _compute_contrastive_losses,
    fit_prior,
)
from selftrain_backbones.match.teacher import select_negative_rows


def create_span_table(curves, null_curves, mask):
    curves = standardize_curve(curves.mT, mask[..., None]).mT
    change_scores = curves.new_zeros(len(mask), mask.shape[1] + 1)
    return SpanTable.from_curves(curves, null_curves, change_scores, mask, mask)


@pytest.mark.parametrize("seed", range(3))
def test_evidence_equals_the_gaussian_likelihood_ratio_and_ignores_padding(seed):
    torch.manual_seed(seed)
    bin_count, curves, null_curves = (
        9,
        torch.randn(1, 1, 12).double(),
        torch.randn(1, 12, 4).double(),
    )
    table = create_span_table(curves, null_curves, torch.arange(12)[None] < bin_count)

    noise = null_curves[0, :bin_count] - null_curves[0, :bin_count].mean(dim=0)
    kernel = noise @ noise.T * bin_count / noise.square().sum()
    covariance = (kernel + 3 * torch.eye(bin_count)) / 4 + 1e7  # 1e7: flat prior on the mean
    curve = curves[0, 0, :bin_count] - curves[0, 0, :bin_count].mean()
    curve = curve / (curve @ covariance.inverse() @ curve / bin_count).sqrt()
    null_log_density = torch.distributions.MultivariateNormal(0 * curve, covariance).log_prob(curve)
    for index in (table.ends <= bin_count).nonzero()[:, 0]:
        step = torch.zeros_like(curve)
        step[table.starts[index] : table.ends[index]] = 1
        step_distribution = torch.distributions.MultivariateNormal(
            step, covariance + step.outer(step) / 4
        )
        expected = (step_distribution.log_prob(curve) - null_log_density) / 2
        assert table.evidence[0, 0, index].item() == pytest.approx(expected.item(), abs=1e-4)


def test_prior_recovers_the_length_and_position_of_synthetic_steps():
    torch.manual_seed(0)
    curves, mask = (
        torch.randn(400, 1 + NEGATIVE_SENTENCE_COUNT, 32),
        torch.ones(400, 32, dtype=torch.bool),
    )
    curves[:, 0, :12] += 1
    table = create_span_table(curves, torch.randn(400, 32, 32), mask)
    best_index = table.compute_log_prior(fit_prior([table])[:6])[0].argmax()
    assert (table.starts[best_index], table.ends[best_index]) == (0, pytest.approx(12, abs=2))


def test_table_size_is_bounded_for_long_videos():
    mask = torch.ones(1, 20_000, dtype=torch.bool)
    table = create_span_table(torch.randn(1, 1, 20_000), torch.randn(1, 20_000, 4), mask)
    assert table.ends.max() == span_posterior.MAX_BIN_COUNT


def test_word_features_have_idf_weights_and_shared_stems():
    word_ids = torch.tensor([[1, 3], [2, 0], [3, 0], [0, 0]])
    features = create_word_features(word_ids, torch.tensor([0, 1, 1, 3]), None)
    # Columns by frequency: door, the stem "open", then its two words. IDFs: 1, 1, 2, 2 bits.
    expected = torch.tensor([[0, 0, 0, 0], [0, 1, 2, 0], [0, 1, 0, 2], [1.0, 0, 0, 0]])
    torch.testing.assert_close(features, expected / math.sqrt((5 + 5 + 2 * 1) / 4))


def test_held_out_predictions_equal_ridge_without_the_fold_and_ignore_its_targets():
    torch.manual_seed(0)
    word_ids, folds = torch.randint(6, (40, 3)), torch.arange(40) % FOLD_COUNT
    features, encodings, targets = torch.randn(6, 5), torch.randn(40, 2), torch.randn(40, 3)
    features[0] = 0
    ridge = CrossFittedRidge(word_ids, features, encodings, folds)
    inputs = torch.cat([features[word_ids].sum(dim=1), encodings], dim=1)
    hat_matrix = inputs @ (inputs.T @ inputs + 10 * torch.eye(7)).inverse() @ inputs.T
    predictions = ridge.predict_held_out(targets)
    for parity in range(2):
        is_training_row = (folds[:, None] != folds) & (folds % 2 == parity)
        torch.testing.assert_close(predictions[:, parity], (hat_matrix * is_training_row) @ targets)
    word_weights, encoding_weights = ridge.fit_all_rows(targets)
    actual = word_weights[word_ids].sum(dim=1) + encodings @ encoding_weights
    torch.testing.assert_close(actual, hat_matrix @ targets)


@pytest.mark.parametrize("seed", range(5))
def test_negative_rows_share_the_fold_but_not_the_video(seed):
    videos = torch.randint(30, (200,), generator=torch.Generator().manual_seed(seed))
    negative_rows = select_negative_rows(videos, torch.arange(200))
    rows, columns = (negative_rows >= 0).nonzero().unbind(dim=1)
    differences = videos[rows] - videos[negative_rows[rows, columns]]
    assert len(rows.unique()) == 200
    assert differences.all()
    assert not (differences % FOLD_COUNT).any()


def test_video_with_the_same_sentence_is_not_a_negative():
    videos, sentences = torch.tensor([0, 0, 1, 1]) * FOLD_COUNT, torch.tensor([0, 1, 0, 2])
    actual = [set(rows) - {-1} for rows in select_negative_rows(videos, sentences).tolist()]
    assert actual == [{3}, {3}, {1}, {1}]


def test_prior_loss_has_finite_gradient_when_line_search_overshoots():
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(40) < torch.tensor([[40], [25]])
    curves, null_curves = torch.randn(2, 2, 8, 40, generator=generator) * mask[:, None]
    table = SpanTable.from_curves(curves, null_curves.mT, torch.zeros(2, 41), mask, mask)
    parameters = torch.tensor([36.0, -50, 17, -1, 6, 2, 100], requires_grad=True)
    _compute_contrastive_losses(table, parameters).sum().backward()
    assert parameters.grad.isfinite().all()
    assert not table.compute_log_prior(parameters[:6] / 6)[1, table.ends > 25].exp().any()
