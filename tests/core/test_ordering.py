"""Joint decoding of ordered rows."""

import itertools
import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

from selftrain import InputError, Proposals, span_iou
from selftrain.core.backbone import validate_proposals
from selftrain.core.ordering import compute_in_order_marginals, condition_on_order


def create_ambiguous_rows(row_count, seed=0):
    """Return consecutive labels, and proposals that prefer another row's label to their own."""
    generator = torch.Generator().manual_seed(seed)
    boundaries = torch.linspace(0, 1, row_count + 1)
    labels = torch.stack([boundaries[:-1], boundaries[1:]], dim=1)
    offsets = torch.randint(1, row_count, (row_count,), generator=generator)
    distractors = labels[(torch.arange(row_count) + offsets) % row_count]
    scores = torch.tensor([0.6, 0.4]).log().expand(row_count, -1)
    return labels, Proposals(torch.stack([distractors, labels], dim=1), scores)


def decode_rows_in_order(proposals):
    return condition_on_order(proposals, torch.zeros(len(proposals.spans), dtype=torch.int64))


@pytest.mark.parametrize("seed", range(5))
def test_marginals_equal_exhaustive_enumeration(seed):
    generator = torch.Generator().manual_seed(seed)
    intervals = torch.randint(0, 9, (4, 3, 2), generator=generator).sort(dim=2).values * 256
    weights = torch.rand(4, 3, generator=generator, dtype=torch.float64)
    weights[seed % 4, 0] = 0
    skip_index, skip_weight = 3, 0.05
    expected = torch.zeros(4, 4, dtype=torch.float64)
    for proposal_indices in itertools.product(range(4), repeat=4):
        selected_pairs = [
            (row, index) for row, index in enumerate(proposal_indices) if index != skip_index
        ]
        if all(
            intervals[earlier_pair][1] <= intervals[later_pair][0]
            for earlier_pair, later_pair in itertools.pairwise(selected_pairs)
        ):
            weight = math.prod(weights[pair] for pair in selected_pairs)
            expected[range(4), proposal_indices] += weight * skip_weight ** (
                4 - len(selected_pairs)
            )
    torch.testing.assert_close(
        compute_in_order_marginals(intervals, weights, skip_weight),
        (expected / expected[0].sum())[:, :skip_index],
    )


@pytest.mark.parametrize("row_count", [10, 400])
def test_order_resolves_ambiguous_rows(row_count):
    labels, proposals = create_ambiguous_rows(row_count)
    decoded_proposals = decode_rows_in_order(proposals)
    validate_proposals(decoded_proposals, row_count)
    assert span_iou(proposals.best(), labels).max() == 0
    assert (span_iou(decoded_proposals.best(), labels) > 0.45).float().mean() >= 0.9


def test_confident_row_out_of_order_keeps_its_span():
    labels, _ = create_ambiguous_rows(10)
    labels = labels[[8, 0, 1, 2, 3, 4, 5, 6, 7, 9]]
    decoded_proposals = decode_rows_in_order(Proposals(labels[:, None], torch.zeros(10, 1)))
    assert span_iou(decoded_proposals.best(), labels).min() > 0.45


def test_order_separates_rows_with_one_identical_proposal():
    spans = torch.tensor([0.0, 1.0]).expand(8, 1, 2)
    centers = decode_rows_in_order(Proposals(spans, torch.zeros(8, 1))).best().mean(dim=1)
    assert (centers.diff() >= 0).all()
    assert centers[-1] - centers[0] >= 0.5


def test_interleaved_videos_are_independent_and_a_single_row_is_unchanged():
    _, proposals = create_ambiguous_rows(7)
    video_indices = torch.tensor([5, 2, 5, 9, 2, 5, 2])
    decoded_proposals = condition_on_order(proposals, video_indices)
    validate_proposals(decoded_proposals, 7)
    for video in (5, 2):
        row_mask = video_indices == video
        expected = decode_rows_in_order(
            Proposals(proposals.spans[row_mask], proposals.scores[row_mask])
        )
        torch.testing.assert_close(decoded_proposals.spans[row_mask], expected.spans)
        torch.testing.assert_close(decoded_proposals.scores[row_mask], expected.scores)
    assert decoded_proposals.best()[3].equal(proposals.best()[3])
    torch.testing.assert_close(decoded_proposals.confidence[3, :2], torch.tensor([0.6, 0.4]))


@pytest.mark.parametrize("seed", range(10))
def test_random_proposals_give_valid_proposals_and_unused_slots_stay_unused(seed):
    generator = torch.Generator().manual_seed(seed)
    spans = torch.randint(0, 5, (6, 4, 2), generator=generator).sort(dim=2).values / 4
    scores = 50 * torch.randn(6, 4, generator=generator)
    scores[:, 2] = -math.inf
    decoded_proposals = decode_rows_in_order(Proposals(spans, scores))
    validate_proposals(decoded_proposals, 6)
    assert (decoded_proposals.scores[:, 2] == -math.inf).all()


def test_computed_element_count_is_linear_in_row_count():
    class ElementCounter(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.count += result.numel() if isinstance(result, torch.Tensor) else 0
            return result

    element_counts = []
    for row_count in (20, 200):
        _, proposals = create_ambiguous_rows(row_count)
        with ElementCounter() as counter:
            decode_rows_in_order(proposals)
        element_counts.append(counter.count)
    assert element_counts[1] < 10.5 * element_counts[0]


def test_video_indices_with_wrong_length_are_rejected():
    with pytest.raises(InputError, match=r"shape \(3,\), not \(2,\)"):
        condition_on_order(create_ambiguous_rows(3)[1], torch.zeros(2))
