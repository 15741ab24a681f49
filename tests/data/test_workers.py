"""DataLoader workers under every start method give the result of a single process."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from selftrain import GroundingDataset, InputError, TrainingError, compare
from selftrain.data import batching
from selftrain.data.synthetic import write_demo_data
from selftrain.data.workers import WorkerPool
from tests.toys import Toy, fit_toy_model, has_equal_weights, requires_fork

pytestmark = pytest.mark.filterwarnings("error:num_workers")


class LazyDataset:
    """Opens its HDF5 file on first access, after which it cannot be pickled. Items are random."""

    def __init__(self, directory, split="train"):
        self.path, self.file = directory / "features.h5", None
        self.rows = GroundingDataset(directory / f"{split}.jsonl", self.path).annotations.rows

    def __len__(self):
        return len(self.rows)

    def open_file(self):
        self.file = self.file or h5py.File(self.path)

    def __getitem__(self, index):
        self.open_file()
        row = self.rows[index]
        frames = self.file[row.video][()] + np.random.rand() + torch.rand(()).item()
        labels = {"duration": row.duration, "windows": row.windows} if row.windows else {}
        return {"frames": frames, "sentence": row.sentence, "video": row.video, **labels}


class WorkerOpenedDataset(LazyDataset):
    """Readable only after `open_in_worker`."""

    def open_file(self):
        assert self.file is not None


def open_in_worker(worker_id):
    dataset = get_worker_info().dataset
    LazyDataset.open_file(dataset)
    with (dataset.path.parent / "workers.txt").open("a") as log:
        print(worker_id, type(multiprocessing.current_process()).__name__, file=log)


def fail_in_worker(worker_id):
    raise OSError("no such device")


def multiply_source(source, factor):
    return source * factor


@pytest.fixture
def data_directory(tmp_path):
    return write_demo_data(tmp_path, train_videos=6, test_videos=3)


@pytest.fixture
def expected_model(data_directory):
    return fit_toy_model(LazyDataset(data_directory))


def test_lazily_opened_dataset_trains_and_stays_picklable(data_directory, expected_model):
    train, test = LazyDataset(data_directory), LazyDataset(data_directory, "test")
    model = fit_toy_model(DataLoader(train, 4, num_workers=2), recipe="paper")
    assert has_equal_weights(model, expected_model)
    scores = model.evaluate(DataLoader(test, 4, num_workers=2))
    assert len(pickle.loads(pickle.dumps(train))) == 12
    assert test.file is None
    assert scores.values == model.evaluate(test).values
    assert multiprocessing.active_children() == []


def test_compare_sends_lazily_opened_dataset_to_jobs(data_directory):
    def compute_losses(jobs):
        train, test = LazyDataset(data_directory), LazyDataset(data_directory, "test")
        options = {"backbones": [Toy], "recipes": "backbone", "seeds": 1, "epochs": 1}
        comparison = compare(
            train, test, data_directory / f"jobs{jobs}", jobs=jobs, device="cpu", **options
        )
        return comparison.results[0].runs[0].history[0]["losses"]

    assert compute_losses(jobs=2) == compute_losses(jobs=1)


def test_workers_use_the_loaders_context_and_init_fn_and_start_once(data_directory):
    loader = DataLoader(
        WorkerOpenedDataset(data_directory),
        4,
        num_workers=2,
        worker_init_fn=open_in_worker,
        multiprocessing_context="spawn",
    )
    model = fit_toy_model(loader, recipe="guided")
    assert has_equal_weights(model, fit_toy_model(LazyDataset(data_directory), recipe="guided"))
    log = (data_directory / "workers.txt").read_text().splitlines()
    assert sorted(log) == ["0 SpawnProcess", "1 SpawnProcess"]


def test_store_larger_than_the_cache_is_read_by_workers(data_directory, monkeypatch):
    dataset = GroundingDataset(data_directory / "train.jsonl", data_directory / "features.h5")
    expected = fit_toy_model(dataset)
    monkeypatch.setattr(batching, "CACHE_BYTES", 0)
    assert has_equal_weights(fit_toy_model(DataLoader(dataset, 4, num_workers=2)), expected)


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_unpicklable_dataset_is_loaded_in_the_main_process(data_directory, expected_model):
    class LocalDataset(LazyDataset):
        pass

    loader = DataLoader(LocalDataset(data_directory), 4, num_workers=2)
    with pytest.warns(UserWarning, match="num_workers=2 is ignored.*LocalDataset"):
        assert has_equal_weights(fit_toy_model(loader), expected_model)


def test_worker_errors_preserve_cause(data_directory):
    with pytest.raises(InputError, match=r"^Item 0 of the dataset"):
        fit_toy_model(DataLoader([1, 2], 2, num_workers=1))
    loader = DataLoader(
        LazyDataset(data_directory), 4, num_workers=1, worker_init_fn=fail_in_worker
    )
    with pytest.raises(TrainingError, match=r"(?s)worker_init_fn failed.*no such device"):
        fit_toy_model(loader)


def test_nested_iterations_share_the_workers():
    factors = [(1,), (2,), (3,)]
    with WorkerPool(10, worker_count=1) as pool:
        results = [
            (outer_result, list(pool.map_tasks(multiply_source, factors)))
            for outer_result in pool.map_tasks(multiply_source, factors)
        ]
    assert results == [(outer_result, [10, 20, 30]) for outer_result in (10, 20, 30)]


TRAINING_SCRIPT = """
import multiprocessing, os, signal, sys
from torch.utils.data import DataLoader
from tests.toys import EventRecorder, fit_toy_model, create_toy_data

def kill_trainer(step):
    print(*(child.pid for child in multiprocessing.active_children()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

def train_model(plugins=()):
    dataset = create_toy_data()[0]
    loader = DataLoader([dataset[index] for index in range(12)], 4, num_workers=2)
    fit_toy_model(loader, plugins=plugins)
    print("trained")
"""


def run_script(directory, last_line):
    (script := directory / "train.py").write_text(TRAINING_SCRIPT + last_line)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    # Files, because a pipe would stay open for as long as an orphaned worker lives.
    with (directory / "stdout").open("w") as stdout, (directory / "stderr").open("w") as stderr:
        process = subprocess.run(
            [sys.executable, script], env=environment, stdout=stdout, stderr=stderr, timeout=300
        )
    return process.returncode, *((directory / name).read_text() for name in ("stdout", "stderr"))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


@requires_fork
def test_workers_exit_when_the_trainer_is_killed(tmp_path):
    last_line = "if __name__ == '__main__': train_model([EventRecorder(kill_trainer)])"
    status, stdout, _ = run_script(tmp_path, last_line)
    worker_pids = stdout.split()
    assert (status, len(worker_pids)) == (-signal.SIGKILL, 2)
    deadline = time.monotonic() + 30
    while any(map(is_running, worker_pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, worker_pids))


def test_script_without_a_main_guard_trains_once(tmp_path):
    status, stdout, stderr = run_script(tmp_path, "train_model()")
    assert (status, stdout) == (0, "trained\n")
    assert "num_workers=2 is ignored" in stderr
