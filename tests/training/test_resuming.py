"""An interrupted and resumed run has the weights of an uninterrupted one."""

import errno
import os
import random
import shutil
import signal
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from benchmarks import kills
from selftrain import DataSpec, Grounder, GroundingDataset, InputError, wrap
from selftrain.training import checkpointer
from selftrain.utils.registry import list_extension_names
from tests.toys import (
    RECIPES,
    EventRecorder,
    Toy,
    create_toy_data,
    create_trainer,
    fit_toy_model,
    has_equal_weights,
    requires_fork,
    run_in_processes,
)

TRAIN, TEST = create_toy_data()
ITEMS = [TRAIN[row] for row in range(len(TRAIN))]


@pytest.fixture(scope="module")
def uninterrupted_model():
    return fit_toy_model()


def create_interrupter(step, signal_number=signal.SIGINT):
    return EventRecorder(
        lambda completed_steps: completed_steps == step and signal.raise_signal(signal_number)
    )


def interrupt_run(output_directory, step, *data, plugins=(), **options):
    with pytest.raises(KeyboardInterrupt):
        fit_toy_model(
            *data,
            out=output_directory,
            resume=True,
            plugins=[create_interrupter(step), *plugins],
            **options,
        )


def resume_run(output_directory, *data, plugins=(), **options):
    """Resume the run, and return its model and the number of steps executed."""
    recorder = EventRecorder()
    model = fit_toy_model(
        *data, out=output_directory, resume=True, plugins=[recorder, *plugins], **options
    )
    return model, len(recorder.get_events("step"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def clear_elapsed_seconds(history):
    return [entry | {"seconds": None} for entry in history]


@pytest.mark.parametrize("recipe", RECIPES)
def test_resume_after_every_step_is_exact(tmp_path, recipe):
    options = {"recipe": recipe, "rounds": 2, "batch_size": 6}
    step_recorder = EventRecorder()
    uninterrupted_trainer = create_trainer(plugins=[step_recorder], **options)
    expected = uninterrupted_trainer.fit(TRAIN, TEST)
    for _ in step_recorder.get_events("step"):
        interrupt_run(tmp_path, 1, TRAIN, TEST, **options)
    resumed_trainer = create_trainer(
        out=tmp_path, resume=True, plugins=[EventRecorder()], **options
    )
    assert has_equal_weights(resumed_trainer.fit(TRAIN, TEST), expected)
    assert clear_elapsed_seconds(resumed_trainer.history) == clear_elapsed_seconds(
        uninterrupted_trainer.history
    )


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
@requires_fork
def test_resume_after_sigkill_is_exact(tmp_path, backbone):
    counts = kills.run_kill_trials(backbone, "guided", 2, tmp_path, random.Random(backbone))
    assert (counts["timed_kills"], counts["save_kills"], counts["mismatches"]) == (1, 1, 0)


def test_sigterm_saves_exits_and_restores_handlers(tmp_path, uninterrupted_model):
    original_handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit) as exit_info:
        fit_toy_model(out=tmp_path, plugins=[create_interrupter(5, signal.SIGTERM)])
    assert exit_info.value.code == 143
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)) == original_handlers
    model, step_count = resume_run(tmp_path)
    assert has_equal_weights(model, uninterrupted_model)
    assert step_count == 4


@requires_fork
def test_checkpoint_is_saved_when_process_group_with_workers_is_signaled(
    tmp_path, uninterrupted_model
):
    def train_with_workers():
        os.setpgrp()  # so that the signal reaches only this run
        interrupter = EventRecorder(
            lambda completed_steps: completed_steps == 4 and os.killpg(os.getpid(), signal.SIGTERM)
        )
        fit_toy_model(DataLoader(ITEMS, 4, num_workers=1), out=tmp_path, plugins=[interrupter])

    assert run_in_processes(train_with_workers) == [143]
    model, step_count = resume_run(tmp_path, ITEMS)
    assert step_count == 5
    assert has_equal_weights(model, uninterrupted_model)


def test_signal_before_advisor_training_exits_immediately(tmp_path):
    class SignalingAdvisor(EventRecorder):
        def advisor(self):
            if self.on_step:
                signal.raise_signal(signal.SIGTERM)
            self.was_called = True
            return Toy()

    plugin = SignalingAdvisor(on_step=int)
    with pytest.raises(SystemExit):
        fit_toy_model(out=tmp_path, recipe="guided", plugins=[plugin])
    assert not hasattr(plugin, "was_called")
    model = fit_toy_model(out=tmp_path, recipe="guided", plugins=[SignalingAdvisor()], resume=True)
    assert has_equal_weights(model, fit_toy_model(recipe="guided", plugins=[SignalingAdvisor()]))


def test_second_sigint_exits_immediately(tmp_path):
    double_interrupter = EventRecorder(
        lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)]
    )
    with pytest.raises(KeyboardInterrupt):
        fit_toy_model(out=tmp_path, plugins=[double_interrupter])
    assert not list(tmp_path.glob("checkpoint*"))


def test_checkpoint_is_saved_within_epoch_on_timer(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(ZeroDivisionError):
        fit_toy_model(
            out=tmp_path, plugins=[EventRecorder(lambda completed_steps: 1 / (completed_steps - 3))]
        )
    assert resume_run(tmp_path)[1] == 7


def test_resume_restores_plugin_state(tmp_path):
    class StatefulLossPlugin:
        def __init__(self):
            self.state = {("calls", 1): 0, "none": torch.zeros(0, 2), "flag": torch.tensor(True)}

        def loss(self, proposals):
            self.state["calls", 1] += 1
            return {"scaled": self.state["calls", 1] * proposals.spans.mean()}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    interrupt_run(tmp_path, 5, plugins=[StatefulLossPlugin()])
    assert has_equal_weights(
        resume_run(tmp_path, plugins=[StatefulLossPlugin()])[0],
        fit_toy_model(plugins=[StatefulLossPlugin()]),
    )


def test_resume_restarts_epoch_when_sampler_is_custom(tmp_path):
    loader = DataLoader(TRAIN, 4, sampler=WeightedRandomSampler(range(12), 12))
    interrupt_run(tmp_path, 5, loader)
    model, step_count = resume_run(tmp_path, loader)
    assert step_count == 6
    assert has_equal_weights(model, fit_toy_model(loader))


def test_resume_succeeds_when_dataset_has_private_rng(tmp_path):
    class NoisyDataset(list):
        def __getitem__(self, row):
            return ITEMS[row]["frames"] + rng.random(), ITEMS[row]["sentence"]

    rng = np.random.default_rng(0)
    interrupt_run(tmp_path, 5, NoisyDataset(ITEMS))
    assert resume_run(tmp_path, NoisyDataset(ITEMS))[1] == 4


@pytest.mark.parametrize("recipe", ["paper", "guided"])
def test_rounds_can_be_increased_but_not_decreased(tmp_path, recipe):
    for rounds in (0, 1, 2):
        model, _ = resume_run(tmp_path, rounds=rounds, recipe=recipe)
    assert has_equal_weights(model, fit_toy_model(rounds=2, recipe=recipe))
    assert has_equal_weights(model, Grounder.load(tmp_path, Toy))
    with pytest.raises(InputError, match="at least 2"):
        resume_run(tmp_path, rounds=1, recipe=recipe)


@pytest.mark.parametrize("options", [{}, {"epochs": 0, "rounds": 0}])
def test_resume_is_no_op_when_run_is_finished(tmp_path, options):
    finished_model, _ = resume_run(tmp_path, **options)
    original_files = read_files(tmp_path)
    resumed_model, step_count = resume_run(tmp_path, **options)
    assert step_count == 0
    assert has_equal_weights(finished_model, resumed_model)
    assert read_files(tmp_path) == original_files


def create_data_with_changed_feature():
    arrays = {row.video: TRAIN.frames(row.video) for row in TRAIN.annotations.rows}
    arrays["train0005"][3, 4] += 1
    return GroundingDataset(TRAIN.annotations, arrays)


def create_data_with_changed_sentence():
    first_row, *other_rows = TRAIN.annotations.rows
    return TRAIN.replace_rows([attrs.evolve(first_row, sentence="a zebra"), *other_rows])


@pytest.fixture(scope="module")
def interrupted_run_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    interrupt_run(output_directory, 5)
    return output_directory


@pytest.fixture
def run_directory(interrupted_run_directory, tmp_path):
    """A run stopped after step 5, whose previous checkpoint is from step 3."""
    return shutil.copytree(interrupted_run_directory, tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"epochs": 2}, "epochs was 1 and is now 2"),
        ({"batch_size": 3}, "batch_size was 4 and is now 3"),
        ({"recipe": "control"}, "teacher was 'alternating' and is now 'none'"),
        ({"settings": {"width": 4}}, "width was 8 and is now 4"),
        ({"backbone": "match"}, "Match"),
        ({"plugins": [EventRecorder()]}, "plugins was"),
        ({"data": create_data_with_changed_feature()}, "data.features"),
        ({"data": create_data_with_changed_sentence()}, "data.sentences"),
        ({"validation": TEST}, "data.validation"),
    ],
)
def test_resume_with_other_options_reports_difference(run_directory, options, expected_message):
    original_files = read_files(run_directory)
    with pytest.raises(InputError, match=expected_message):
        resume_run(run_directory, **options)
    assert read_files(run_directory) == original_files


def create_random_module(width=8):
    """A module whose weights come from the global generator."""
    module = Toy(width)
    module.build(DataSpec(32, 40))
    return module


def wrap_module(module):
    return wrap(module, lambda network, batch: network.proposals(batch), frames=8)


@pytest.mark.parametrize(
    "create_model",
    [
        lambda seed: fit_toy_model(seed=seed, rounds=0),
        lambda _: wrap_module(create_random_module()),
    ],
)
def test_resume_with_other_initial_model_is_rejected(tmp_path, create_model):
    initial_model, other_model = create_model(1), create_model(2)
    interrupt_run(tmp_path, 2, backbone=initial_model, epochs=0)
    with pytest.raises(InputError, match="trained_model"):
        resume_run(tmp_path, backbone=other_model, epochs=0)
    assert has_equal_weights(
        resume_run(tmp_path, backbone=initial_model, epochs=0)[0],
        fit_toy_model(backbone=initial_model, epochs=0),
    )


def test_randomly_initialized_module_resumes_unless_shapes_changed(tmp_path):
    original_backbone = wrap_module(create_random_module())
    interrupt_run(tmp_path, 2, backbone=original_backbone)
    with pytest.raises(InputError, match="is incompatible with this backbone"):
        resume_run(tmp_path, backbone=wrap_module(create_random_module(width=4)))
    assert has_equal_weights(
        resume_run(tmp_path, backbone=wrap_module(create_random_module()))[0],
        fit_toy_model(backbone=original_backbone),
    )


def test_existing_run_is_not_overwritten_without_resume(run_directory):
    original_files = read_files(run_directory)
    with pytest.raises(InputError, match="--resume"):
        fit_toy_model(out=run_directory)
    assert read_files(run_directory) == original_files


@pytest.mark.parametrize("name", ["run.json", "log.jsonl", "model/user.txt", "model.json"])
@pytest.mark.parametrize("resume", [False, True])
def test_other_files_are_not_overwritten(tmp_path, name, resume):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user content")
    with pytest.raises(InputError, match="another --out"):
        fit_toy_model(out=tmp_path, resume=resume)
    with pytest.raises(InputError, match="cannot be written"):
        fit_toy_model(out=tmp_path / name)
    assert read_files(tmp_path) == {tmp_path / name: b"user content"}


def test_two_runs_cannot_share_output_directory(tmp_path, uninterrupted_model):
    def start_second_run(_):
        with pytest.raises(InputError, match="Another run is using"):
            fit_toy_model(out=tmp_path, resume=True)

    assert has_equal_weights(
        fit_toy_model(out=tmp_path, plugins=[EventRecorder(start_second_run)]), uninterrupted_model
    )


@pytest.mark.parametrize("failing_operation", ["writing", "flushing"])
def test_last_checkpoint_is_preserved_when_disk_is_full(
    run_directory, monkeypatch, uninterrupted_model, failing_operation
):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write_half_and_fail(path, data):
        original_write_bytes(path, data[: len(data) // 2])
        raise_disk_full()

    original_write_bytes, original_files = Path.write_bytes, read_files(run_directory)
    with monkeypatch.context() as patch:
        patch_arguments = (
            (Path, "write_bytes", write_half_and_fail)
            if failing_operation == "writing"
            else (os, "fsync", raise_disk_full)
        )
        with pytest.raises(InputError, match=r"checkpoint.safetensors.*No space left"):
            fit_toy_model(
                out=run_directory,
                resume=True,
                plugins=[EventRecorder(lambda _: patch.setattr(*patch_arguments))],
            )
    assert read_files(run_directory) == original_files
    assert not list(run_directory.glob("*.partial"))
    assert has_equal_weights(resume_run(run_directory)[0], uninterrupted_model)


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda content: b"",
        lambda content: content[:-9],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    ],
)
def test_resume_uses_previous_checkpoint_if_latest_is_corrupted(
    run_directory, uninterrupted_model, corrupt_bytes
):
    path = run_directory / "checkpoint.safetensors"
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    recorder = EventRecorder()
    assert has_equal_weights(
        fit_toy_model(out=run_directory, resume=True, plugins=[recorder]), uninterrupted_model
    )
    assert len(recorder.get_events("step")) == 6
    assert any(
        f"{path} is corrupted" in message["text"] for message in recorder.get_events("message")
    )


def test_corrupted_checkpoints_are_not_overwritten(run_directory):
    for path in run_directory.glob("checkpoint*"):
        path.write_bytes(b"corrupted")
    original_files = read_files(run_directory)
    with pytest.raises(InputError, match=r"is corrupted.*is corrupted"):
        resume_run(run_directory)
    assert read_files(run_directory) == original_files


def test_recipes_share_pretraining_exactly(tmp_path, run_directory, uninterrupted_model):
    pretraining_path = tmp_path / "first"
    resume_run(tmp_path / "control", recipe="control", first_stage=pretraining_path)
    model, step_count = resume_run(tmp_path / "paper", first_stage=pretraining_path)
    assert step_count == 6
    assert has_equal_weights(model, uninterrupted_model)
    with pytest.raises(InputError, match="seed was 0"):
        resume_run(tmp_path / "other", first_stage=pretraining_path, seed=1)
    with pytest.raises(InputError, match="not saved at the end of pretraining"):
        resume_run(tmp_path / "later", first_stage=run_directory / "checkpoint.safetensors")
