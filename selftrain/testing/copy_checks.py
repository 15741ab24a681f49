"""Checks that deep copies and reloaded models predict identically and share no parameters."""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from selftrain.core.hooks import HookDispatcher
from selftrain.errors import PluginError, SelftrainError
from selftrain.models.factory import describe_backbone, find_argument_mismatch
from selftrain.models.grounder import Grounder
from selftrain.models.serialization import DESCRIPTION_FILE
from selftrain.testing.fixture import (
    CPU,
    BackboneFixture,
    add_error_note,
    are_proposals_close,
    predict_proposals,
)

_SAVING_HINT = (
    "Loading calls the constructor with the result of arguments(), then build (with no "
    "sentences), export and load_state_dict. Return every constructor keyword from arguments(), "
    "store layers in an nn.ModuleList and not a list, and store other tensors with "
    "register_buffer."
)


def check_deep_copy(fixture: BackboneFixture) -> None:
    """Check that a deep copy predicts identically and has independent parameters."""
    model, batch = fixture.model, fixture.create_batch()
    model.backbone.train()
    model.proposals(batch)
    with add_error_note(
        "The teacher is a deep copy created during training. Pass tensors from proposals to loss "
        "in Proposals.cache instead of storing them on self."
    ):
        clone = HookDispatcher(copy.deepcopy(model.backbone))
    expected = predict_proposals(model, batch)
    if not are_proposals_close(predict_proposals(clone, batch), expected):
        raise PluginError(
            "A deep copy predicts differently from the original. Check __deepcopy__ and "
            "__getstate__."
        )
    with _perturb_weights(model.backbone):
        is_independent = are_proposals_close(predict_proposals(clone, batch), expected)
    cloned_parameters = set(clone.backbone.parameters())
    if not is_independent or not all(
        cloned_parameters >= set(update.parameters) for update in clone.phases()[-1].updates
    ):
        raise PluginError(
            "A deep copy still uses the original's weights, so teacher and student would share "
            "parameters. Access layers through self, not through a lambda, a closure or a global."
        )


@contextmanager
def _perturb_weights(backbone: nn.Module) -> Iterator[None]:
    """Add noise to the weights temporarily."""
    weights = [parameter.data for parameter in backbone.parameters() if parameter.requires_grad]
    original_weights = [weight.clone() for weight in weights]
    for weight in weights:
        weight.add_(torch.randn_like(weight))
    try:
        yield
    finally:
        for weight, original_weight in zip(weights, original_weights, strict=True):
            weight.copy_(original_weight)


def check_save_and_load(fixture: BackboneFixture) -> None:
    """Check that `export`, saving and loading preserve the predictions."""
    batch = fixture.create_batch()
    expected = predict_proposals(fixture.model, batch)
    try:
        model = HookDispatcher(copy.deepcopy(fixture.model.backbone))
    except RuntimeError, TypeError:  # check_deep_copy reports this
        model = fixture.model
    model.hook.export()
    if not are_proposals_close(predict_proposals(model, batch), expected):
        raise PluginError(
            "export changed the predictions. It must delete only training-only modules."
        )
    with add_error_note("arguments() must return JSON values: numbers, strings, lists and dicts."):
        arguments = json.loads(json.dumps(model.arguments()))
    backbone_class = type(model.backbone)
    factory: type | nn.Module | None = backbone_class
    if describe_backbone(model.backbone)["name"] is not None:
        factory = None
    elif find_argument_mismatch(backbone_class, arguments):  # for example, the result of `wrap`
        factory = fixture.create_backbone()
    with tempfile.TemporaryDirectory() as directory:
        Grounder(model.backbone, fixture.built_model.batcher.preparation).save(directory)
        try:
            loaded_model = Grounder.load(directory, factory, CPU)
        except SelftrainError as error:
            reason = str(error.__cause__ or error).removeprefix(
                f"{Path(directory) / DESCRIPTION_FILE}: "
            )
            reason = reason.partition(". ")[0]  # remove the hint, which is for end users
            raise PluginError(
                f"The saved model cannot be loaded: {reason}. {_SAVING_HINT}"
            ) from error
    if not are_proposals_close(
        predict_proposals(HookDispatcher(loaded_model.backbone), batch), expected
    ):
        raise PluginError(f"The loaded model predicts differently. {_SAVING_HINT}")
