"""The examples of docs/tuning.md, and runs in concurrent threads."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import optuna
import torch

from selftrain import Grounder, blind_baselines, fork_seeded_rng
from selftrain.data.synthetic import write_demo_data
from tests.manual import get_code_blocks, run_commands
from tests.toys import EventRecorder, fit_toy_model, has_equal_weights

PAGE = "docs/tuning.md"


def test_examples_run_and_trials_match_serial_runs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=12, test_videos=6))
    shutil.copy("test.jsonl", "val.jsonl")
    original_create_study = optuna.create_study

    def create_study_with_fixed_trials(**options):
        """Later trials have low learning rates, so they are pruned under any thread timing."""
        study = original_create_study(**options)
        for learning_rate in (0.1, 0.09, 0.08, 0.07, 1e-4, 2e-4, 3e-4, 4e-4):
            study.enqueue_trial({"learning_rate": learning_rate})
        return study

    monkeypatch.setattr(optuna, "create_study", create_study_with_fixed_trials)
    namespace = {}
    for code in get_code_blocks(PAGE, "python"):
        exec(code, namespace)
    assert namespace["model"].record["backbone"]["arguments"]["learning_rate"] == 1e-3
    (result,) = run_commands(cli, get_code_blocks(PAGE, "sh")[0])
    validation_score = Grounder.load("cli-run").record["validation"]["mIoU"]
    whole_video_score = blind_baselines(namespace["validation"])["whole video"]["mIoU"]
    assert re.search(rf"mIoU +{validation_score:.2f} +{whole_video_score:.2f}", result.stdout)
    assert has_equal_weights(Grounder.load("cli-run"), Grounder.load("run"))
    assert cli("train", "--out", "cli-run", "--resume").status == 0
    assert Grounder.load("cli-run").record["early_stopping_epochs"] == 2

    trials = namespace["study"].trials
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    serial_study = create_study_with_fixed_trials(pruner=optuna.pruners.NopPruner())
    serial_study.optimize(namespace["objective"], n_trials=len(trials))
    scores_by_learning_rate = {
        serial_trial.params["learning_rate"]: serial_trial.intermediate_values
        for serial_trial in serial_study.trials
    }
    for trial in trials:
        assert (
            trial.intermediate_values.items()
            <= scores_by_learning_rate[trial.params["learning_rate"]].items()
        )


def test_run_in_thread_is_independent_of_seeded_code_in_another_thread(tmp_path):
    expected, is_finished = fit_toy_model(backbone="cpl"), threading.Event()

    def sample_random_numbers():
        while not is_finished.wait(1e-4):
            with fork_seeded_rng(0):
                torch.manual_seed(1)
                torch.rand(3)

    with ThreadPoolExecutor(2) as executor:
        sampling_future = executor.submit(sample_random_numbers)
        training_future = executor.submit(
            fit_toy_model, backbone="cpl", out=tmp_path, plugins=[EventRecorder()]
        )
        training_future.add_done_callback(lambda _: is_finished.set())
        assert has_equal_weights(training_future.result(), expected)
        sampling_future.result()
