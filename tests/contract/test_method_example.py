"""The example method's package is installed, compared with `control`, killed and resumed."""

import json
import os
import signal

import pytest

from selftrain import Grounder, compare
from selftrain.backbones import Match
from selftrain.training import checkpointer
from selftrain.training.checkpoint_io import read_checkpoint
from tests.manual import ROOT
from tests.toys import (
    EventRecorder,
    Toy,
    fit_toy_model,
    has_equal_weights,
    requires_fork,
    run_in_processes,
)


@pytest.fixture(scope="module")
def method_site_directory(pip_install):
    return pip_install(ROOT / "examples" / "selftrain-two-teachers")


@pytest.fixture(autouse=True)
def _install_method(add_site_directory, method_site_directory):
    add_site_directory(method_site_directory)


def test_method_is_compared_with_control(tiny_datasets, tmp_path):
    options = {"backbones": [Toy], "seeds": 1, "epochs": 1, "rounds": 1, "device": "cpu"}
    comparison = compare(*tiny_datasets, tmp_path, recipes=["control", "two-teachers"], **options)
    assert comparison.failures == []
    logs = {
        json.loads((path.parent / "run.json").read_text())["context"]["recipe"]: [
            json.loads(line) for line in path.read_text().splitlines()
        ]
        for path in tmp_path.rglob("log.jsonl")
    }
    assert [entry["stage"] for entry in logs["control"]] == ["backbone", *["continued"] * 4]
    assert [entry["stage"] for entry in logs["two-teachers"]] == ["backbone", *["student"] * 4]
    assert logs["control"][0] == logs["two-teachers"][0]


@requires_fork
def test_killed_run_resumes_exactly(tmp_path, monkeypatch):
    options = {"recipe": "two-teachers", "settings": {"ema_decay": 0.5}}
    expected = fit_toy_model(**options)
    options |= {"out": tmp_path, "resume": True}
    monkeypatch.setattr(checkpointer, "SECONDS_BETWEEN_SAVES", 0)

    def kill_on_third_call(call_count):
        if call_count == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    def kill_in_auxiliary_training():
        calls, compute_loss = [], Match.loss

        def loss(self, batch, proposals, progress):
            calls.append(1)
            kill_on_third_call(len(calls))
            return compute_loss(self, batch=batch, proposals=proposals, progress=progress)

        Match.loss = loss
        fit_toy_model(plugins=[EventRecorder()], **options)

    assert run_in_processes(kill_in_auxiliary_training) == [-signal.SIGKILL]
    state = read_checkpoint(tmp_path / "checkpoint.safetensors")["run"]
    assert state["auxiliary"]["auxiliary"]["student"]["steps"] == 2
    recorder = EventRecorder(lambda step: kill_on_third_call(step - 2))
    assert run_in_processes(lambda: fit_toy_model(plugins=[recorder], **options)) == [
        -signal.SIGKILL
    ]
    recorder = EventRecorder()
    assert has_equal_weights(fit_toy_model(plugins=[recorder], **options), expected)
    assert len(recorder.get_events("step")) == 2
    assert Grounder.load(tmp_path, Toy).record["method"]["name"] == "two-teachers"
