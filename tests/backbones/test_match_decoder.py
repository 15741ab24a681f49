import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from selftrain import compute_expected_iou, gather_spans, rank_spans, span_iou
from selftrain_backbones.contrastive import compute_contrastive_loss
from selftrain_backbones.match import MatchSettings, similarity_curves
from selftrain_backbones.match.binning import VideoFrames
from selftrain_backbones.match.decoder import decode_proposals
from selftrain_backbones.match.losses import pool_window_scores
from selftrain_backbones.match.markov_chain import sample_runs

FEATURE_DIM = 64


def enumerate_run_weights(evidence, transition_logits):
    """Return the (T, T) weight of each run, summed over all 2^T labelings."""
    length = len(evidence)
    weights = torch.zeros(length, length, dtype=torch.float64)
    for labels in itertools.product([0, 1], repeat=length):
        change_indices = [
            index
            for index, (previous_label, label) in enumerate(itertools.pairwise([0, *labels, 0]))
            if previous_label != label
        ]
        weight = (
            evidence @ torch.tensor(labels).double() + transition_logits[change_indices].sum()
        ).exp()
        for start, end in zip(change_indices[::2], change_indices[1::2], strict=True):
            weights[start, end - 1] += weight
    return weights


def create_random_chain(length, padding, seed, evidence_scale=1):
    """Return the (1, 1, T) evidence, the (1, 1, T + 1) transition logits and the (1, T) mask."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(length + padding)[None] < length
    evidence = evidence_scale * torch.randn(1, *mask.shape, generator=generator).double()
    return evidence, -2 * torch.rand(1, 1, length + padding + 1, generator=generator).double(), mask


@given(st.integers(1, 6), st.integers(0, 3), st.integers(0, 99))
def test_run_frequency_is_proportional_to_probability_times_length(length, padding, seed):
    evidence, transition_logits, mask = create_random_chain(length, padding, seed)
    weights = enumerate_run_weights(evidence[0, 0, :length], transition_logits[0, 0, : length + 1])
    expected = weights * (torch.arange(length) - torch.arange(length)[:, None] + 1)
    starts, ends = sample_runs(evidence, transition_logits, mask, 4096)[0][0, 0].T
    counts = torch.bincount(starts * length + ends - 1, minlength=length**2).view(length, length)
    torch.testing.assert_close(counts.double() / 4096, expected / expected.sum(), atol=4e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_run_weights_have_gradient_of_enumerated_log_probabilities(seed):
    evidence, transition_logits, mask = create_random_chain(6, 2, seed)
    edges, weights = sample_runs(evidence.requires_grad_(), transition_logits, mask, 16)
    starts, ends = edges[0, 0].T
    run_weights = enumerate_run_weights(evidence[0, 0, :6], transition_logits[0, 0, :7])
    logits = run_weights[starts, ends - 1].log()
    actual, expected = (
        torch.autograd.grad((sample_weights * ends).sum(), evidence)[0]
        for sample_weights in (weights, (logits - logits.detach()).softmax(dim=0))
    )
    assert expected.any()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("evidence_scale", [1, 30, 10_000])
def test_sequential_and_parallel_filters_sample_equal_runs(evidence_scale):
    evidence, transition_logits, mask = create_random_chain(500, 9, 0, evidence_scale)
    expected_edges, _ = sample_runs(evidence, transition_logits, mask, 48)
    edges, weights = sample_runs(evidence.requires_grad_(), transition_logits, mask, 48)
    assert torch.equal(edges, expected_edges)
    assert torch.autograd.grad(weights[0, 0, 0], evidence)[0].isfinite().all()


def test_expected_iou_matches_reference_values():
    spans = torch.tensor([[[0, 0.5], [0.25, 0.75], [0.75, 1]]])
    scores = compute_expected_iou(spans, spans, torch.tensor([[0.6, 0.3, 0.1]]))
    torch.testing.assert_close(scores, torch.tensor([[0.6 + 0.3 / 3, 0.6 / 3 + 0.3, 0.1]]))


def test_expected_iou_is_batch_independent():
    generator = torch.Generator().manual_seed(0)
    spans = torch.rand(31, 207, 2, generator=generator).sort(dim=2).values
    weights = torch.rand(31, 207, generator=generator).softmax(dim=1)
    scores = compute_expected_iou(spans, spans, weights)
    expected = (span_iou(spans[:, :, None], spans[:, None]) * weights[:, None]).sum(dim=2)
    torch.testing.assert_close(scores, expected)
    assert torch.equal(scores[-1:], compute_expected_iou(spans[-1:], spans[-1:], weights[-1:]))


def test_null_peak_ratio_is_ratio_of_squared_peaks():
    sentence_curve = torch.tensor([[0.0, 0, 3, 3, 0, 0, 0, 0]])
    null_curves = torch.stack([sentence_curve / 2 + 7, -sentence_curve], dim=2)
    ratio = similarity_curves.compute_null_peak_ratio(
        sentence_curve[..., None], null_curves, torch.ones(1, 8, dtype=torch.bool)
    )
    assert ratio.item() == pytest.approx((1 / 4 + 1) / 2)


def test_window_pooling_equals_reference_loop():
    similarity = torch.randn(1, 12, 1, generator=torch.Generator().manual_seed(0)) / 10
    curve = similarity[0, :9, 0]
    centered_curve = curve - curve.mean()
    window_means = torch.stack([centered_curve[max(t - 2, 0) : t + 3].sum() / 5 for t in range(9)])
    expected = 0.015 * (window_means / 0.015).exp().mean().log() + 0.75 * curve.mean()
    scores = pool_window_scores(similarity, torch.arange(12)[None] < 9, background_weight=0.25)
    torch.testing.assert_close(scores[0, 0], expected)


def test_contrastive_loss_excludes_negatives_from_same_video():
    # Rows 0 and 1 have two candidates and row 2 has three, in each direction.
    loss = compute_contrastive_loss(torch.zeros(3, 3), torch.tensor([5, 5, 8]))
    assert loss.item() == pytest.approx(2 * (2 * math.log(2) + math.log(3)) / 3)


def decode_scenes(length, scenes, noise_std=0.1):
    """Decode random frames in which each (start, end, height) adds `height` times the sentence."""
    generator = torch.Generator().manual_seed(length)
    frames = torch.randn(1, length, FEATURE_DIM, generator=generator) * noise_std
    frames[..., 1] += 1
    for start, end, height in scenes:
        frames[:, start:end, 0] += height
    null_sentences = functional.normalize(torch.randn(32, FEATURE_DIM, generator=generator), dim=1)
    mask = torch.ones(1, length, dtype=torch.bool)
    sentence = torch.eye(FEATURE_DIM)[:1]
    frames = functional.normalize(frames, dim=2)
    bins = VideoFrames.from_frames(frames, mask).pool_for_sentences(
        sentence.double(), null_sentences.double()
    )
    return decode_proposals(bins, sentence.double(), null_sentences.double(), MatchSettings(), 48)


@pytest.mark.parametrize("noise_std", [0, 0.03, 0.1])
@pytest.mark.parametrize(
    ("length", "start", "end"),
    [
        (3600, 3501, 3506),
        (3600, 1203, 2103),
        (3600, 1800, 3600),
        (30000, 0, 5),
        (60, 17, 32),
        (60, 0, 30),
        (8, 4, 6),
        (1, 0, 1),
    ],
)
def test_best_span_has_exact_boundaries_when_similarity_is_a_plateau(length, start, end, noise_std):
    best_span = decode_scenes(length, [(start, end, 1)], noise_std).best()[0] * length
    assert best_span.tolist() == pytest.approx([start, end], abs=0.01)


def test_short_scene_outranks_long_scene_with_lower_similarity():
    proposals = decode_scenes(3600, [(100, 1500, 0.3), (3400, 3405, 0.6)], noise_std=0.01)
    assert (proposals.best()[0] * 3600).round().tolist() == [3400, 3405]


def test_top_five_are_distinct_and_include_both_occurrences_when_scene_repeats():
    proposals = decode_scenes(100, [(10, 30, 1), (70, 85, 1)])
    ranked_indices = rank_spans(proposals.spans, proposals.scores, top=5, nms=proposals.nms)
    assert ranked_indices.min() >= 0
    top_spans = gather_spans(proposals.spans, ranked_indices)[0]
    assert (top_spans[:2] * 100).round().tolist() == [[10, 30], [70, 85]]
    assert span_iou(top_spans[:, None], top_spans).triu(diagonal=1).max() <= 0.5


def test_confidence_increases_with_signal_strength():
    confidences = [
        decode_scenes(80, [(20, 35, height)]).confidence.max().item() for height in (0, 0.2, 1)
    ]
    assert confidences == sorted(confidences)
    assert confidences[0] < 0.6 < 0.9 < confidences[2]


def test_scores_equal_expected_iou_under_proposal_weights():
    proposals = decode_scenes(40, [(5, 20, 0.15)])
    spans, weights = proposals.spans[0], proposals.weights[0]
    assert weights.sum().item() == pytest.approx(1, abs=1e-6)
    torch.testing.assert_close(proposals.scores[0], span_iou(spans[:, None], spans) @ weights)
