"""Every release opens the files of format 1. If a test fails, fix the code and keep the files."""

import json
import shutil
from pathlib import Path

import attrs
import pytest
import torch

from selftrain import Grounder, InputError, read_predictions
from selftrain.models.serialization import FORMAT_VERSION
from selftrain.training import checkpoint_io
from tests.formats.make import (
    BACKBONE_SETTINGS,
    INTERRUPT_STEP,
    Stopper,
    open_split,
    train_model,
)

FORMAT_1_DIRECTORY = Path(__file__).with_name("1")


@pytest.mark.parametrize("backbone", BACKBONE_SETTINGS)
def test_format_1_model_reproduces_saved_predictions(backbone):
    predictions = Grounder.load(FORMAT_1_DIRECTORY / backbone, device="cpu").predict_dataset(
        open_split(FORMAT_1_DIRECTORY, "test")
    )
    for actual, expected in zip(
        predictions, read_predictions(FORMAT_1_DIRECTORY / f"{backbone}.jsonl"), strict=True
    ):
        assert attrs.astuple(actual.moments[0])[:4] == pytest.approx(
            attrs.astuple(expected.moments[0])[:4], abs=1e-3
        )


def test_format_1_checkpoint_resumes_to_uninterrupted_model(tmp_path):
    shutil.copy(FORMAT_1_DIRECTORY / "checkpoint.safetensors", tmp_path)
    step_counter = Stopper()
    resumed_model = train_model(FORMAT_1_DIRECTORY, "match", step_counter, tmp_path)
    assert step_counter.step_count == 9 - INTERRUPT_STEP
    uninterrupted_model = Grounder.load(FORMAT_1_DIRECTORY / "match", device="cpu")
    # Floating-point rounding differs between CPUs.
    torch.testing.assert_close(
        resumed_model.backbone.state_dict(),
        uninterrupted_model.backbone.state_dict(),
        rtol=1e-4,
        atol=1e-5,
    )


def test_newer_model_format_is_rejected(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        Grounder.load(tmp_path)


def test_newer_checkpoint_is_rejected_and_not_treated_as_corrupted(tmp_path, monkeypatch):
    shutil.copy(
        FORMAT_1_DIRECTORY / "checkpoint.safetensors", tmp_path / "checkpoint.previous.safetensors"
    )
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_io, "FORMAT_VERSION", FORMAT_VERSION + 1)
        checkpoint_io.write_checkpoint(tmp_path / "checkpoint.safetensors", {})
    with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        train_model(FORMAT_1_DIRECTORY, "match", Stopper(), tmp_path)
