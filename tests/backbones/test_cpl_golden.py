import pytest
import torch

from selftrain import Progress
from selftrain_backbones.layers import create_negative_masks
from selftrain_backbones.published.checkpoint import convert_parameter_name
from tests.golden import GoldenReference

golden = GoldenReference.load("cpl")
progress = Progress(fraction=float(golden.values["progress"]))


@pytest.fixture
def backbone():
    return golden.build_backbone()


def test_proposals_match_golden_reference(backbone):
    proposals = backbone.proposals(golden.create_batch())

    golden.assert_value_matches("centres", proposals.cache.centers)
    golden.assert_value_matches("widths", proposals.cache.widths)
    golden.assert_value_matches("masks", proposals.cache.masks)
    golden.assert_value_matches("error_proposals", -proposals.scores)


def test_negative_mask_errors_match_golden_reference(backbone):
    cache = backbone.proposals(golden.create_batch()).cache
    gap_fraction = progress.fraction**0.5 / 2
    negative_masks = create_negative_masks(
        cache.centers.reshape(-1, 1),
        cache.widths.reshape(-1, 1),
        10,
        gap_fraction=gap_fraction,
        sigma=9,
    )
    left_masks, right_masks = negative_masks.view(4, 8, 2, 10).unbind(dim=2)

    golden.assert_value_matches(
        "error_left", backbone.network.compute_errors(cache.inputs, left_masks)
    )
    golden.assert_value_matches(
        "error_right", backbone.network.compute_errors(cache.inputs, right_masks)
    )
    golden.assert_value_matches(
        "error_whole", backbone.network.compute_errors(cache.inputs, torch.ones(4, 1, 10))[:, 0]
    )


def test_losses_and_gradients_match_golden_reference(backbone):
    batch = golden.create_batch()

    terms = backbone.loss(batch, backbone.proposals(batch), progress)
    sum(terms.values()).backward()

    golden.assert_value_matches("loss_reconstruction", terms["reconstruction"])
    golden.assert_value_matches("loss_ranking", terms["ranking"])
    golden.assert_value_matches("loss_diversity", terms["diversity"] / 5)
    golden.assert_value_matches("loss", sum(terms.values()))
    golden.assert_gradients_match(
        lambda name: backbone.get_parameter(convert_parameter_name(name)).grad
    )
