import pytest
import torch

from selftrain import Progress
from selftrain_backbones.published.checkpoint import convert_parameter_name
from tests.golden import GoldenReference

golden = GoldenReference.load("cnm")


@pytest.fixture
def backbone():
    return golden.build_backbone()


def test_proposal_and_errors_match_golden_reference(backbone):
    cache = backbone.proposals(golden.create_batch()).cache
    errors = backbone.network.compute_errors(
        cache.inputs, torch.cat([cache.masks, torch.ones(4, 1, 10), 1 - cache.masks], dim=1)
    )

    golden.assert_value_matches("centres", cache.centers)
    golden.assert_value_matches("widths", cache.widths)
    golden.assert_value_matches("masks", cache.masks)
    golden.assert_value_matches("error_proposals", errors[:, :1])
    golden.assert_value_matches("error_whole", errors[:, 1])
    golden.assert_value_matches("error_complement", errors[:, 2])


def test_each_update_matches_golden_loss_and_gradients(backbone):
    batch, gradients = golden.create_batch(), {}
    (phase,) = backbone.phases()

    for update in phase.updates:
        terms = backbone.loss(batch, backbone.proposals(batch), Progress(update=update.name))
        update_gradients = torch.autograd.grad(sum(terms.values()), update.parameters)
        gradients |= dict(zip(update.parameters, update_gradients, strict=True))

        assert list(terms) == [update.name]
        golden.assert_value_matches(f"loss_{update.name}", terms[update.name])

    golden.assert_gradients_match(
        lambda name: gradients[backbone.get_parameter(convert_parameter_name(name))]
    )
