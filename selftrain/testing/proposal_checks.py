"""Checks of the shapes, determinism and invariances of a backbone's proposals."""

import contextlib

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from selftrain.core.backbone import validate_proposals
from selftrain.core.batch import Batch
from selftrain.data.synthetic import FEATURE_DIM
from selftrain.errors import PluginError
from selftrain.methods.pseudo_labeling import enable_dropout
from selftrain.testing.fixture import (
    BackboneFixture,
    add_error_note,
    are_proposals_close,
    predict_proposals,
)

_DROPOUT_PASSES = 8
_EXTRA_PADDING_LENGTH = 5
_CHECKED_ROW_COUNT = 4


def check_shapes(fixture: BackboneFixture) -> None:
    """Check that proposals are valid on edge-case batches, and that inputs are not mutated."""
    batch, model = fixture.create_batch(), fixture.model
    feature_dim_hint = (
        f"The demo features have dimension {FEATURE_DIM}. For another one, pass data=."
    )
    with (
        contextlib.nullcontext() if fixture.has_custom_data else add_error_note(feature_dim_hint),
        torch.no_grad(),
    ):
        fixture.begin_phase(0)
        model.hook.proposals(batch=fixture.create_batch())
    masked_frames = batch.frames * (torch.arange(batch.frames.shape[1]) % 2)[:, None]
    cases = {
        "an ordinary batch": batch,
        "a batch of one row": fixture.create_batch([0]),
        "sentences with no word left": batch.keeping_words(torch.zeros_like(batch.word_mask)),
        "a view with frames set to zero": attrs.evolve(batch, frames=masked_frames),
    }
    for description, case_batch in cases.items():
        # One row is enough for a prediction, but not for batch normalization to train.
        for is_training in (False, True) if len(case_batch) > 1 else (False,):
            original_inputs = [tensor.clone() for tensor in _list_input_tensors(case_batch)]
            model.backbone.train(is_training)
            mode = "train" if is_training else "eval"
            with (
                add_error_note(f"The failure occurred in {mode} mode, on {description}."),
                torch.no_grad(),
            ):
                validate_proposals(model.proposals(case_batch), len(case_batch))
            if not all(
                map(torch.equal, original_inputs, _list_input_tensors(case_batch), strict=True)
            ):
                raise PluginError(
                    "proposals changed the batch in place, and other views share its tensors. "
                    "Write x = x * y for x *= y, and omit inplace=True."
                )


def _list_input_tensors(batch: Batch) -> list[Tensor]:
    return [batch.frames, batch.frame_mask, batch.word_ids, batch.word_tags]


def check_repeatability(fixture: BackboneFixture) -> None:
    """Check that two forward passes in eval mode give the same proposals."""
    first, second = (predict_proposals(fixture.model, fixture.create_batch()) for _ in range(2))
    if not are_proposals_close(first, second):
        raise PluginError(
            "Two passes in eval mode gave different predictions. Sample random numbers only if "
            "self.training; functional.dropout needs training=self.training."
        )


@torch.no_grad()
def check_dropout(fixture: BackboneFixture) -> None:
    """Check that Monte Carlo dropout passes differ, so that uncertainty is not always 0."""
    batch, model = fixture.create_batch(), fixture.model
    enable_dropout(model.backbone)
    proposals_by_pass = [model.proposals(batch) for _ in range(_DROPOUT_PASSES)]
    # An untrained model may always select the same span, so the probabilities are compared too.
    outputs = [
        torch.cat([proposals.best(), proposals.compute_probabilities()], dim=1)
        for proposals in proposals_by_pass
    ]
    if all(
        torch.allclose(outputs[0], other_output, rtol=1e-6, atol=1e-9)
        for other_output in outputs[1:]
    ):
        raise PluginError(
            f"{_DROPOUT_PASSES} passes in train mode gave the same prediction, so the uncertainty "
            "would be 0 and all pseudo-labels would have equal weight. Add a torch.nn.Dropout "
            'before the spans or scores, or pass skip=["dropout"].'
        )


def check_batch_independence(fixture: BackboneFixture) -> None:
    """Check that a row's proposals in eval mode do not depend on the other rows of its batch."""
    batch = fixture.create_batch()
    batch_proposals = predict_proposals(fixture.model, batch)
    for row in range(len(batch))[-_CHECKED_ROW_COUNT:]:
        single_row_batch = _pad_batch(
            fixture.create_batch([row]), batch.frames.shape[1], batch.word_ids.shape[1]
        )
        # `Grounder.predict` uses row and video indices that start at 0.
        single_row_batch = attrs.evolve(
            single_row_batch, rows=single_row_batch.rows * 0, videos=single_row_batch.videos * 0
        )
        if not are_proposals_close(
            predict_proposals(fixture.model, single_row_batch), batch_proposals, slice(row, row + 1)
        ):
            raise PluginError(
                "In eval mode a prediction changes with the other rows of its batch. Look for a "
                "mean, softmax or normalization over dim 0, an attention layer without "
                "batch_first=True, or a use of batch.rows. Compare rows only in loss."
            )


def check_padding(fixture: BackboneFixture) -> None:
    """Check that proposals are invariant to word and frame padding."""
    inputs = fixture.built_model.batcher.preparation.inputs
    for row in range(len(fixture.create_batch()))[:_CHECKED_ROW_COUNT]:
        batch = fixture.create_batch([row])
        unpadded_proposals = predict_proposals(fixture.model, batch)
        frame_count, word_count = batch.frames.shape[1], batch.word_ids.shape[1]
        padded_word_count = min(word_count + _EXTRA_PADDING_LENGTH, inputs.max_words)
        if not are_proposals_close(
            predict_proposals(fixture.model, _pad_batch(batch, frame_count, padded_word_count)),
            unpadded_proposals,
        ):
            raise PluginError(
                "A prediction changes when its sentence is padded. Mask with batch.word_mask, "
                "and divide by its sum (at least 1) instead of by the padded length."
            )
        padded_frame_count = inputs.frames or min(
            frame_count + _EXTRA_PADDING_LENGTH, inputs.max_frames
        )
        with add_error_note(
            "If the backbone requires a fixed frame count, return Inputs(frames=N) from inputs()."
        ):
            padded_proposals = predict_proposals(
                fixture.model, _pad_batch(batch, padded_frame_count, word_count)
            )
        if not are_proposals_close(padded_proposals, unpadded_proposals):
            raise PluginError(
                "A prediction changes when its frames are padded. Mask with batch.frame_mask and "
                "normalize time over the unpadded frames, or return Inputs(frames=N) from "
                "inputs()."
            )


def _pad_batch(batch: Batch, frame_count: int, word_count: int) -> Batch:
    frame_padding = frame_count - batch.frames.shape[1]
    word_padding = word_count - batch.word_ids.shape[1]
    return attrs.evolve(
        batch,
        frames=functional.pad(batch.frames, (0, 0, 0, frame_padding)),
        frame_mask=functional.pad(batch.frame_mask, (0, frame_padding)),
        word_ids=functional.pad(batch.word_ids, (0, word_padding)),
        word_tags=functional.pad(batch.word_tags, (0, word_padding)),
    )
