"""Models and runs of release 0.1.0 keep their tokenization, vocabulary and mean pooling."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from selftrain import Grounder
from tests.formats.make import Stopper
from tests.formats.make_text import create_inputs, describe_text_processing, train_model

FIXTURE_DIRECTORY = Path(__file__).with_name("1-text").absolute()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_inputs()


def assert_text_processing_matches_release(model, tolerance):
    expected = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
    actual = describe_text_processing(model)
    np.testing.assert_allclose(actual.pop("embeddings"), expected.pop("embeddings"), atol=tolerance)
    assert actual == expected


def test_model_is_unchanged_by_loading_saving_and_moving_its_encoder():
    model = Grounder.load(FIXTURE_DIRECTORY / "model", device="cpu")
    assert_text_processing_matches_release(model, 1e-5)
    model.save("saved")
    Path("encoder").rename("moved")
    for path in ("saved", FIXTURE_DIRECTORY / "model"):
        assert_text_processing_matches_release(
            Grounder.load(path, None, "cpu", text_encoder="moved"), 1e-5
        )


@pytest.mark.parametrize("name", ["new", "continued"])
def test_text_processing_is_preserved_when_run_is_resumed_twice(name):
    Path("run").mkdir()
    shutil.copy(FIXTURE_DIRECTORY / f"{name}.safetensors", "run/checkpoint.safetensors")
    initial_model = (
        Grounder.load(FIXTURE_DIRECTORY / "model", device="cpu") if name == "continued" else None
    )
    for remaining_steps in (1, 0):  # the second time from a checkpoint of the current format
        step_counter = Stopper()
        train_model(step_counter, "run", initial_model)
        assert step_counter.step_count == remaining_steps
        assert_text_processing_matches_release(Grounder.load("run", device="cpu"), 1e-3)
