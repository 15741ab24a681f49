import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from selftrain import DataSpec
from selftrain_backbones.layers import (
    Attention,
    DecoderStack,
    Dropout,
    Linear,
    NetworkSettings,
    ReconstructionNetwork,
    SpanLayer,
    WordEmbedding,
    add_positional_encoding,
    compute_diversity_loss,
    compute_padding_bias,
    create_gaussian_masks,
)
from tests.batches import create_random_batch


@pytest.fixture(autouse=True)
def _seed_rng():
    torch.manual_seed(0)


def assert_values_and_gradients_close(actual, expected, inputs):
    output_gradient = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    gradients = (
        torch.autograd.grad(value, inputs, output_gradient) for value in (actual, expected)
    )
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


def test_linear_matches_matmul_for_large_inputs(monkeypatch):
    monkeypatch.setattr("selftrain_backbones.layers.linear._HAS_AVX512", True)
    layer, inputs = Linear(128, 96), torch.randn(7, 128, 111, requires_grad=True)

    actual, expected = layer(inputs.mT), inputs.mT @ layer.weight.T + layer.bias

    assert_values_and_gradients_close(actual, expected, [inputs, *layer.parameters()])


@pytest.mark.parametrize(
    ("query_count", "key_count"),
    [(9, 9), (60, 60), (2, 40), (40, 3)],
    ids=["unfused", "fused", "few queries", "few keys"],
)
def test_attention_matches_torch_on_every_code_path(query_count, key_count):
    attention, reference = Attention(64, 4), nn.MultiheadAttention(64, 4, batch_first=True)
    for parameter in attention.parameters():
        nn.init.normal_(parameter, std=0.1)
    reference.in_proj_weight, reference.in_proj_bias = (
        attention.project.weight,
        attention.project.bias,
    )
    reference.out_proj = attention.output
    states, memory = (
        torch.randn(3, count, 64, requires_grad=True) for count in (query_count, key_count)
    )
    key_mask = torch.arange(key_count) < torch.tensor([[key_count], [2], [1]])

    actual = attention(states, memory, compute_padding_bias(key_mask))
    expected, _ = reference(states, memory, memory, key_padding_mask=~key_mask)

    assert_values_and_gradients_close(actual, expected, [states, memory, *attention.parameters()])


@pytest.mark.parametrize("length", [6, 60])
def test_stack_with_broadcast_biases_matches_separate_calls(length):
    stack, states, bias = (
        DecoderStack(16, 2, 2, 0),
        torch.randn(2, length, 16),
        torch.randn(2, 3, length),
    )

    broadcast_output = stack(states[:, None], bias)

    separate_outputs = torch.stack(
        [stack(states, bias[:, mask_index]) for mask_index in range(3)], dim=1
    )
    torch.testing.assert_close(broadcast_output, separate_outputs)


@pytest.mark.parametrize("causal", [True, False])
def test_stack_ignores_later_positions_only_when_causal(causal):
    stack, states = DecoderStack(16, 2, 2, 0, causal=causal), torch.randn(2, 7, 16)

    full_output = stack(states)

    assert torch.allclose(full_output[:, :4], stack(states[:, :4]), atol=1e-5) == causal
    torch.testing.assert_close(stack(states, last_only=True), full_output[:, -1:])


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5])
def test_dropout_zeroes_expected_fraction_and_preserves_mean(probability):
    dropout, ones = Dropout(probability), torch.ones(1001, 333)

    output = dropout(ones)

    assert (output == 0).float().mean() == pytest.approx(probability, rel=0.2, abs=1e-4)
    assert output.mean() == pytest.approx(1, abs=0.005)
    assert torch.equal(dropout.eval()(ones), ones)


def test_positional_encoding_matches_closed_form():
    low_frequency = 1e-4
    expected = [[0] * 4] + [
        [
            math.sin(position),
            math.sin(position * low_frequency),
            math.cos(position),
            math.cos(position * low_frequency),
        ]
        for position in (1, 2)
    ]

    torch.testing.assert_close(add_positional_encoding(torch.zeros(3, 4)), torch.tensor(expected))


def test_pretrained_word_vectors_are_saved_but_frozen():
    vectors = torch.randn(5, 3)

    frozen_embedding, learned_embedding = (
        WordEmbedding(DataSpec(1, 5, table), 8) for table in (vectors, None)
    )

    assert not list(frozen_embedding.parameters())
    assert torch.equal(frozen_embedding.state_dict()["vectors"], vectors)
    assert [parameter.shape for parameter in learned_embedding.parameters()] == [(5, 8)]


@given(st.floats(0, 1), st.floats(0, 1), st.integers(2, 60))
def test_gaussian_mask_has_unit_peak_at_frame_nearest_center(center, width, mask_length):
    mask = create_gaussian_masks(torch.tensor(center), torch.tensor(width), mask_length, sigma=9)

    assert mask.max() == 1
    assert abs(mask.argmax() - center * (mask_length - 1)) <= 0.501


def test_diversity_loss_matches_closed_form():
    left_mask, right_mask = [1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 3.0, 3.0]
    # λ = 0.02 · 50/4 = 1/4. The diagonal costs 2(1/2 - 1/4)², and equal masks add 2(1/2)².
    loss = compute_diversity_loss(
        torch.tensor([[left_mask, right_mask], [left_mask, left_mask]]), overlap=0.02
    )

    torch.testing.assert_close(loss, torch.tensor([0.125, 0.625]))


@pytest.mark.parametrize("mask_length", [25, 50, 200])
def test_diversity_loss_optimal_width_is_independent_of_mask_length(mask_length):
    widths = torch.linspace(0.2, 0.6, 81)[:, None]
    masks = create_gaussian_masks(torch.full_like(widths, 0.5), widths, mask_length, sigma=9)

    optimal_width = widths[compute_diversity_loss(masks, overlap=0.146).argmin()]

    # A normalized Gaussian's squared norm is 1/(2√π·std), with std in frames.
    assert optimal_width == pytest.approx(9 / (2 * math.sqrt(math.pi) * 50 * 0.146), abs=0.02)


@pytest.mark.parametrize("frame_index", [0, 3, 10])
def test_span_layer_centers_on_salient_frame_when_by_content(frame_index):
    layer = SpanLayer(1, 2, by_content=True)
    layer.load_state_dict(
        {"weight": torch.tensor([[50.0], [1], [50], [-1]]), "bias": torch.zeros(4)}
    )

    centers, widths = layer.predict_centers_and_widths(torch.eye(11)[frame_index].view(1, 11, 1))

    torch.testing.assert_close(centers, torch.full((1, 2), frame_index / 10))
    torch.testing.assert_close(widths, torch.tensor([[1.0, -1.0]]).sigmoid())


def test_skipping_negligible_frames_preserves_errors_and_gradients(monkeypatch):
    monkeypatch.setattr("selftrain_backbones.layers.network._GROUP_ELEMENT_COUNT", 4 * 50 * 8)
    settings = NetworkSettings(width=8, heads=2, frames=50, word_width=6)
    network = ReconstructionNetwork(settings, DataSpec(8, 20)).eval()
    batch = create_random_batch(3, 50)
    batch.word_ids[0, 3:] = 0
    centers, widths = torch.rand(2, 3, 5, requires_grad=True)
    frame_counts = []
    network.video_stack.register_forward_pre_hook(
        lambda _, arguments: frame_counts.append(arguments[0].shape[-2])
    )

    def compute_errors_and_gradients(min_mask_weight):
        network.min_mask_weight = min_mask_weight
        frames, words = network.embed_frames(batch.frames), network.embed_words(batch)
        inputs = network.prepare_inputs(batch, frames, words, batch.word_mask)
        errors = network.compute_errors(inputs, create_gaussian_masks(centers, widths, 50, sigma=9))
        sources = [centers, widths, network.frame_layer.weight, network.word_layer.weight]
        return errors, torch.autograd.grad(errors.square().sum(), sources)

    expected = compute_errors_and_gradients(0.0)
    torch.testing.assert_close(compute_errors_and_gradients(1e-7), expected, rtol=1e-4, atol=1e-4)
    assert frame_counts[0] == 50
    assert min(frame_counts) < 25
