"""Checks that the loop can train a backbone, and that it learns."""

import functools
from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from selftrain.core.backbone import Progress, Update, validate_proposals
from selftrain.core.batch import sample_word_mask
from selftrain.core.hooks import HookDispatcher
from selftrain.data.synthetic import create_demo_data
from selftrain.errors import PluginError
from selftrain.experiments.baselines import wrong_video
from selftrain.methods.losses import LossTerms, compute_span_distance
from selftrain.testing.fixture import (
    CPU,
    SHORT_RUN_EPOCH_COUNT,
    BackboneFixture,
    CheckNotApplicable,
    add_error_note,
)
from selftrain.training.train_state import TrainState
from selftrain.training.trainer import SelfTrainer

_STEP_COUNT = 2  # zero-initialized layers block some gradients until the second step
_TEST_VIDEO_COUNT = 250
_MIN_MIOU_GAIN = 5.0  # mIoU points above the wrong-video baseline


def check_hooks(fixture: BackboneFixture) -> None:
    """Check that the hooks are valid and that the backbone builds."""
    _ = fixture.model  # HookDispatcher validates the hooks


def _compute_gradients(loss: Tensor | int, parameters: Iterable[Tensor]) -> list[Tensor]:
    trainable_parameters = [parameter for parameter in parameters if parameter.requires_grad]
    if not (isinstance(loss, Tensor) and loss.requires_grad and trainable_parameters):
        return []
    gradients = torch.autograd.grad(
        loss, trainable_parameters, retain_graph=True, allow_unused=True
    )
    return [gradient for gradient in gradients if gradient is not None]


def _require_gradient(gradients: list[Tensor], zero_gradient_message: str) -> None:
    if not all(gradient.isfinite().all() for gradient in gradients):
        raise PluginError(
            "The gradient is not finite. Check for a square root, logarithm or norm at zero, or "
            "a softmax over a fully masked row."
        )
    if not any(gradient.any() for gradient in gradients):
        raise PluginError(zero_gradient_message)


def check_loss(fixture: BackboneFixture) -> None:
    """Check for finite losses and gradients in every phase. The model stays in its last phase."""
    state, has_loss = TrainState(fixture.model.backbone, ()), False
    for phase_index in range(len(fixture.model.phases())):
        progress = fixture.begin_phase(phase_index)
        state.configure_optimizers(phase_index)
        for step in range(1, _STEP_COUNT + 1):
            loss_fn = functools.partial(
                _compute_backbone_terms, fixture, progress, step == _STEP_COUNT
            )
            has_loss |= bool(state.apply_updates(loss_fn, fixture.distributed))
    if not has_loss:
        raise CheckNotApplicable(
            "loss returns no terms, so only self-training can update the backbone."
        )


def _compute_backbone_terms(
    fixture: BackboneFixture, progress: Progress, is_last_step: bool, update: Update
) -> LossTerms:
    batch, model = fixture.create_batch(), fixture.model
    proposals = model.proposals(batch)
    validate_proposals(proposals, len(batch))
    terms = model.loss(batch, proposals, attrs.evolve(progress, update=update.name))
    for name, term in terms.items():
        if not term.isfinite():
            raise PluginError(
                f"The loss term {name!r} is {term.item()}; expected a finite value. Check it for "
                "a logarithm, square root or division at zero."
            )
    gradients = _compute_gradients(sum(terms.values()), update.parameters)
    if terms and (is_last_step or any(gradient.any() for gradient in gradients)):
        _require_gradient(
            gradients,
            f"No gradient reaches the parameters of the update {update.name!r} in the phase "
            f"{progress.phase!r}. Check for detach(), item() or no_grad, and check the parameters "
            "in phases().",
        )
    return terms


def get_consistency_parameters(model: HookDispatcher) -> list[Tensor]:
    """Return the parameters that the consistency loss may change."""
    updates = [
        update for update in model.phases()[-1].updates if "consistency" in update.engine_terms
    ]
    return list(dict.fromkeys(parameter for update in updates for parameter in update.parameters))


def check_gradient(fixture: BackboneFixture) -> None:
    """Check that the consistency loss has a nonzero gradient for the trained parameters."""
    model, batch = fixture.model, fixture.create_batch()
    if not (parameters := get_consistency_parameters(model)):
        raise PluginError(
            "No update of the last phase includes the consistency loss, so pseudo-labels would "
            'have no effect. Add "consistency" to the engine_terms of the update that trains the '
            "spans."
        )
    model.backbone.train()
    target = torch.rand(len(batch), 2).sort(dim=1).values
    _require_gradient(
        _compute_gradients(
            compute_span_distance(model.proposals(batch), target).mean(), parameters
        ),
        "No gradient of the consistency loss reaches the trained parameters. Compute the spans "
        "without detach(), argmax or rounding. If they are fixed or chosen, pass "
        "Proposals(weights=scores.softmax(dim=1)).",
    )


def check_reconstruction(fixture: BackboneFixture) -> None:
    """Check that `reconstruction_loss` is finite, (B, K) and differentiable in its spans."""
    if not fixture.model.can_reconstruct:
        raise CheckNotApplicable("it has no reconstruction_loss, so Eq. 6-7 are omitted.")
    batch = fixture.create_batch()
    fixture.model.backbone.train()
    # Eq. 6 also passes the empty interval before a span that starts at 0.
    spans = torch.tensor([[0.2, 0.6], [0.0, 1.0], [0.0, 0.0], [1.0, 1.0]]).repeat(len(batch), 1, 1)
    reconstruction_errors = fixture.model.reconstruction_loss(
        batch, spans.requires_grad_(), sample_word_mask(batch)
    )
    if (
        not isinstance(reconstruction_errors, Tensor)
        or reconstruction_errors.shape != spans.shape[:2]
    ):
        raise PluginError(
            f"reconstruction_loss must return a (B, K) tensor, here {tuple(spans.shape[:2])}, not "
            f"{getattr(reconstruction_errors, 'shape', type(reconstruction_errors).__name__)}. "
            "Average over the masked words only, not over rows or spans."
        )
    if not reconstruction_errors.isfinite().all():
        raise PluginError(
            "reconstruction_loss is not finite. It is also called with spans of width 0: "
            "clamp the width before dividing by it."
        )
    _require_gradient(
        _compute_gradients(reconstruction_errors.sum(), [spans]),
        "reconstruction_loss has no gradient with respect to spans. Weight the frames with a "
        "soft mask of the span, such as a Gaussian.",
    )


def check_self_training(fixture: BackboneFixture) -> None:
    """Check that one round of the recipe `paper` completes."""
    trainer = SelfTrainer(
        fixture.unbuilt_backbone,
        recipe="paper",
        epochs=1,
        rounds=1,
        settings={"student_epochs": 1},
        device=CPU,
        quiet=True,
    )
    with add_error_note(
        "The failure occurred in one round of the recipe paper, whose views warp time and drop "
        "words."
    ):
        trainer.fit(fixture.data)


def check_learning(fixture: BackboneFixture) -> None:
    """Check that the trained backbone's mIoU on the demo data exceeds the wrong-video baseline."""
    if fixture.has_custom_data:
        raise CheckNotApplicable("it is evaluated on the demo data only.")
    if not (epochs := fixture.built_model.schedule.epochs):
        raise CheckNotApplicable("its schedule has epochs=0, so there is no pretraining.")
    test_data = create_demo_data(test_videos=_TEST_VIDEO_COUNT)[1]
    # Most backbones pass after a few epochs, which avoids running the full schedule.
    for epoch_count in sorted({min(SHORT_RUN_EPOCH_COUNT, epochs), epochs}):
        model = fixture.train_model(epoch_count)
        miou, wrong_video_miou = (
            model.evaluate(dataset).values["mIoU"]
            for dataset in (test_data, wrong_video(test_data))
        )
        if miou >= wrong_video_miou + _MIN_MIOU_GAIN:
            return
    raise PluginError(
        f"After {epochs} epochs on the demo data it scores mIoU {miou:.1f}, and "
        f"{wrong_video_miou:.1f} on the wrong videos; expected a difference of at least "
        f"{_MIN_MIOU_GAIN:.0f}. Check that loss trains the scores or spans that proposals "
        "returns, that a higher score means a better span, and the learning rate in phases()."
    )
