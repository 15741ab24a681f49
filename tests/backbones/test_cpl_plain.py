"""The benchmark baselines match the published computation, and CPL matches its baseline."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain.cnm import PlainCNM
from benchmarks.plain.cpl import PlainCPL
from benchmarks.plain.cpl_network import sample_masked_words
from selftrain import Progress
from selftrain_backbones.published.checkpoint import convert_checkpoint, convert_parameter_name
from tests.batches import create_random_batch
from tests.golden import GoldenReference


def run_golden_forward(backbone_class, golden, *progress):
    baseline = backbone_class(
        golden.values["word_vectors"], feature_width=12, width=16, dropout=0.0
    )
    baseline.load_state_dict(golden.checkpoint["model_parameters"])
    return baseline, baseline(golden.create_batch(), golden.values["hidden_words"], *progress)


def assert_outputs_match(golden, outputs):
    for name, value in outputs.items():
        golden.assert_value_matches(name, value.reshape(golden.values[name].shape))


def test_plain_cpl_matches_golden_reference():
    golden = GoldenReference.load("cpl")
    baseline, outputs = run_golden_forward(PlainCPL, golden, float(golden.values["progress"]))

    losses = baseline.compute_losses(outputs)
    losses["loss"].backward()

    assert_outputs_match(golden, outputs | losses)
    golden.assert_gradients_match(lambda name: baseline.get_parameter(name).grad)


def test_plain_cnm_matches_golden_reference():
    golden = GoldenReference.load("cnm")
    baseline, outputs = run_golden_forward(PlainCNM, golden)

    for loss_name, parameters in baseline.get_parameters_by_loss().items():
        outputs[loss_name].backward(inputs=parameters, retain_graph=True)

    assert_outputs_match(golden, outputs)
    golden.assert_gradients_match(lambda name: baseline.get_parameter(name).grad)


def test_plain_cpl_has_published_parameter_count_and_flops():
    batch = create_random_batch(
        batch_size=1, frame_count=200, feature_dim=1024, word_count=10, vocabulary_size=1112
    )
    baseline = PlainCPL(torch.randn(1112, 300))

    with FlopCounterMode(display=False) as counter:
        baseline.compute_losses(baseline(batch, sample_masked_words(batch)))["loss"].backward()

    assert sum(parameter.numel() for parameter in baseline.parameters()) == 5_375_680
    # Every product is per row, so a batch of 32 costs 32 times this.
    assert 32 * counter.get_total_flops() == pytest.approx(706e9, rel=0.05)


def test_cpl_matches_plain_baseline_at_published_size():
    """The golden model is too small to cover the convolution, fused and folded code paths."""
    torch.manual_seed(0)
    batch = create_random_batch(
        batch_size=1, frame_count=200, feature_dim=1024, word_count=10, vocabulary_size=1112
    )
    vectors, masked_words = torch.randn(1112, 300), sample_masked_words(batch)
    baseline = PlainCPL(vectors, dropout=0.0)
    config = GoldenReference.load("cpl").checkpoint["config"]
    config["dataset"]["max_num_frames"] = 200
    config["model"]["config"] |= {"hidden_size": 256, "frames_input_size": 1024}
    backbone = convert_checkpoint(
        {"config": config, "model_parameters": baseline.state_dict()}, vectors
    )
    backbone.select_masked_words = lambda batch: masked_words

    expected = baseline.compute_losses(baseline(batch, masked_words))["loss"]
    loss = sum(backbone.loss(batch, backbone.proposals(batch), Progress()).values())
    (expected + loss).backward()

    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)
    for name, parameter in baseline.named_parameters():
        max_difference = (
            (backbone.get_parameter(convert_parameter_name(name)).grad - parameter.grad).abs().max()
        )
        assert max_difference <= 1e-4 * parameter.grad.abs().max(), name
