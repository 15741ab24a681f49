"""Eq. 2-7 against precomputed values, through the loss functions of the method."""

import math

import attrs
import pytest
import torch
from pytest import approx  # noqa: PT013
from torch import nn

from selftrain import (
    HookDispatcher,
    Proposals,
    Schedule,
    Targets,
    Update,
    Warp,
    compute_consistency_loss,
    compute_rank_weights,
    compute_span_distance,
    predict_with_mc_dropout,
)
from selftrain.training.train_state import TrainState
from selftrain_plugins.methods import AlternatingTeacher
from tests.batches import create_random_batch
from tests.contexts import create_context

METHOD = AlternatingTeacher()


class FixedSpanBackbone(nn.Module):
    """Its best span is a parameter, and a span's error is gain · (start + 2 · end).

    Its strong views are t → 2t − 0.2 and then t → t − 0.1.
    """

    def __init__(self, span, warps=((2.0, -0.2), (1.0, -0.1))):
        super().__init__()
        self.span, self.gain = nn.Parameter(torch.tensor(span)), nn.Parameter(torch.tensor(1.0))
        self.warps, self.word_masks = list(warps), []

    def proposals(self, batch):
        spans = torch.stack([torch.tensor([0.0, 1.0]), self.span]).expand(len(batch), 2, 2)
        return Proposals(spans, torch.tensor([0.0, 1.0]).expand(len(batch), 2))

    def loss(self, batch, proposals, progress):
        return {"backbone": 7 * self.gain}

    def reconstruction_loss(self, batch, spans, hidden):
        self.word_masks.append(hidden)
        return self.gain * (spans[..., 0] + 2 * spans[..., 1])

    def augment(self, batch, strength):
        if strength.shift == 0:
            return batch
        return batch.warped(
            Warp(*(torch.full((len(batch),), value) for value in self.warps.pop(0)))
        )


@pytest.fixture
def batch():
    return create_random_batch(batch_size=2, word_count=10)


def compute_terms(models, trained_model, batch, target, **update_options):
    """The row weights average 0.8 for the student and 0.6 for the teacher."""
    extras = {"teacher_weights": torch.tensor([0.5, 0.7])}
    spans = torch.tensor(target).expand(2, 2)
    targets = Targets(spans, torch.zeros(2), torch.tensor([0.9, 0.7]), extras)
    states = {name: TrainState(model, ()) for name, model in models.items()}
    context = create_context(METHOD, Schedule(strong_views=2), states, targets, trained_model)
    loss_fn = METHOD.create_loss_fn(context, batch)
    return loss_fn(Update(models[trained_model].parameters(), **update_options))


def compute_student_terms(student, batch, target=(0.2, 0.5), **update_options):
    return compute_terms({"student": student}, "student", batch, target, **update_options)


def compute_teacher_terms(teacher, student, batch):
    return compute_terms({"student": student, "teacher": teacher}, "teacher", batch, (0.0, 0.0))


def convert_to_floats(terms):
    return {name: term.item() for name, term in terms.items()}


def test_mc_dropout_returns_mean_and_variance_in_original_time(batch):
    class StochasticBackbone(FixedSpanBackbone):
        def proposals(self, batch):
            assert self.training
            self.span.data = torch.tensor(spans.pop())
            return super().proposals(batch)

    spans = [(0.2, 0.4), (0.6, 0.6), (0.4, 0.8)]
    view = batch.warped(Warp(torch.full((2,), 2.0), torch.zeros(2)))
    actual = predict_with_mc_dropout(HookDispatcher(StochasticBackbone((0.0, 1.0)).eval()), view, 3)
    # Halved, starts and ends both lie 0.1, 0 and 0.1 from their means.
    assert actual[0].tolist() == approx([0.2, 0.3, 2 * 0.02 / 3])
    assert not actual.requires_grad


def test_printed_weight_increases_and_rank_weight_decreases_with_uncertainty():
    uncertainty = torch.tensor([0.0, math.log(3), 0.5, 0.5])
    assert METHOD.compute_weights(uncertainty, 1.0)[:2].tolist() == approx([1 / 2, 3 / 4])
    assert METHOD.compute_weights(uncertainty, 2.0)[:2].tolist() == approx([1 / 2, 9 / 10])
    rank_weights = compute_rank_weights(uncertainty)
    assert rank_weights.tolist() == [7 / 8, 1 / 8, 1 / 2, 1 / 2]


def test_student_loss_matches_eq_4_6_and_7(batch):
    student = FixedSpanBackbone((0.3, 0.6))
    # The views map the target to (0.2, 0.8) and (0.1, 0.4): distances 0.3 and 0.4.
    # In original time the student's span is (0.25, 0.4). Errors: teacher 1.2, student 1.05,
    # before 0.5, after 2.4.
    assert convert_to_floats(compute_student_terms(student, batch)) == approx(
        {
            "backbone": 7,
            "self/consistency": 10 * 0.8 * (0.3 + 0.4) / 2,
            "self/rank": (1.2 - 1.05 + 0.10) + (1.05 - 0.5 + 0.15 + 0) / 2,
            "self/reconstruction": 1.2 + 1.05,
        }
    )
    (word_mask,) = student.word_masks
    assert word_mask.sum(dim=1).tolist() == [3, 3]


def test_teacher_loss_matches_eq_5_6_and_7(batch):
    # In original time the student predicts (0.25, 0.4) and (0.4, 0.7), on average (0.325, 0.55).
    # Errors: teacher 1.2, student 1.425, before 0.65, after 2.55.
    assert convert_to_floats(
        compute_teacher_terms(FixedSpanBackbone((0.2, 0.5)), FixedSpanBackbone((0.3, 0.6)), batch)
    ) == approx(
        {
            "backbone": 7,
            "self/consistency": 10 * 0.6 * (0.125 + 0.05),
            "self/rank": 0 + (1.425 - 0.65 + 0.15 + 0) / 2,
            "self/reconstruction": 1.2 + 1.425,
        }
    )


@pytest.mark.parametrize(
    ("term", "span_gradient", "gain_gradient"),
    [
        ("self/consistency", [8 * (1 + 1) / 2, 8 * (-1 + 1) / 2], 0),
        # Original time halves the slope. The negative before the span ends at its start.
        ("self/rank", [(-1 + (1 - 2) / 2) / 2, (-2 + 2 / 2) / 2], 0.15 + 0.55 / 2),
        ("self/reconstruction", [1 / 2, 2 / 2], 2.25),
    ],
)
def test_student_terms_have_expected_gradients(batch, term, span_gradient, gain_gradient):
    student = FixedSpanBackbone((0.3, 0.6))
    actual = torch.autograd.grad(
        compute_student_terms(student, batch)[term],
        [student.span, student.gain],
        materialize_grads=True,
    )
    assert (actual[0].tolist(), actual[1].item()) == (approx(span_gradient), approx(gain_gradient))


@pytest.mark.parametrize(
    ("term", "span_gradient"),
    [("self/consistency", [-6, -6]), ("self/rank", [0, 0]), ("self/reconstruction", [1, 2])],
)
def test_teacher_terms_have_gradients_only_for_teacher(batch, term, span_gradient):
    teacher, student = FixedSpanBackbone((0.2, 0.5)), FixedSpanBackbone((0.3, 0.6))
    compute_teacher_terms(teacher, student, batch)[term].backward()
    assert teacher.span.grad.tolist() == approx(span_gradient)
    assert [parameter.grad for parameter in student.parameters()] == [None, None]
    assert not student.word_masks


def test_eq_4_has_no_gradient_to_target_or_weight(batch):
    student = FixedSpanBackbone((0.3, 0.6))
    span, weight = torch.full((2, 2), 0.5, requires_grad=True), torch.ones(2, requires_grad=True)
    compute_consistency_loss([(student.proposals(batch), batch.warp)], span, weight).backward()
    assert (span.grad, weight.grad) == (None, None)


def test_target_is_clipped_to_view_and_ignored_if_mostly_outside(batch):
    # The target (0.2, 0.6) maps to (-0.1, 0.3), which is 75% visible, and to (-0.3, 0.1).
    student = FixedSpanBackbone((0.3, 0.6), warps=[(1.0, -0.3), (1.0, -0.5)])
    terms = compute_student_terms(student, batch, target=(0.2, 0.6))
    assert terms["self/consistency"].item() == approx(10 * 0.8 * (0.3 + 0.3 + 0) / 2)


def test_span_distance_backpropagates_to_weights_when_spans_are_fixed():
    weights = torch.tensor([[0.25, 0.75]], requires_grad=True)
    proposals = Proposals(torch.tensor([[[0.0, 0.5], [0.5, 1.0]]]), torch.zeros(1, 2), weights)
    loss = compute_span_distance(proposals, torch.tensor([[0.1, 0.5]]))
    loss.backward()
    assert loss.item() == approx(0.25 * 0.1 + 0.75 * 0.9)
    assert weights.grad[0].tolist() == approx([0.1, 0.9])
    assert (
        compute_span_distance(attrs.evolve(proposals, weights=None), torch.zeros(1, 2)).item()
        == 0.5
    )


def test_update_receives_only_its_engine_terms(batch):
    terms = compute_student_terms(FixedSpanBackbone((0.3, 0.6)), batch, engine_terms=("rank",))
    assert set(terms) == {"backbone", "self/rank"}
