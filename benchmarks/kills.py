"""Kill runs with SIGKILL, resume them, and compare their weights with an uninterrupted run's.

    python -m benchmarks.kills [--kills N] [--backbones a,b] [--recipes a,b] [--seed N]

Half of the kills occur at a random time, and half immediately before or after a random one of the
file renames of a save. The data is synthetic and small. Every run is forked from this process, so
torch is imported only once.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from selftrain import SelfTrainer
from selftrain.data.synthetic import create_demo_data
from selftrain.models.serialization import WEIGHTS_FILE
from selftrain.training import checkpointer
from selftrain.utils.registry import list_extension_names

_SHORT_RUN_SETTINGS = {"student_epochs": 1, "batch_size": 4, "passes": 2}


def train_model(backbone, recipe, output_directory):
    dataset, _ = create_demo_data(train_videos=6, test_videos=1)
    trainer = SelfTrainer(
        backbone,
        recipe=recipe,
        epochs=2,
        rounds=2,
        settings=_SHORT_RUN_SETTINGS,
        out=output_directory,
        resume=True,
        quiet=True,
        device="cpu",
    )
    trainer.fit(dataset)
    return trainer


def _train_until_killed(backbone, recipe, output_directory, kill_point):
    """Kill points 2n and 2n + 1 are immediately before and after the n-th rename."""
    checkpointer.SECONDS_BETWEEN_SAVES = 0  # after every step, so that runs resume mid-epoch
    kill_point_counter, original_replace = itertools.count(), os.replace

    def kill_if_due():
        if next(kill_point_counter) == kill_point:
            os.kill(os.getpid(), signal.SIGKILL)

    def rename_with_kill_points(*arguments, **options):
        kill_if_due()
        original_replace(*arguments, **options)
        kill_if_due()

    os.replace = rename_with_kill_points
    train_model(backbone, recipe, output_directory)


def _train_in_subprocess(backbone, recipe, output_directory, timeout=None, kill_point=None):
    """Train in a child process. Return whether it was killed before completing."""
    process = multiprocessing.get_context("fork").Process(
        target=_train_until_killed, args=(backbone, recipe, output_directory, kill_point)
    )
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"{backbone}, {recipe}: a run failed with status {process.exitcode}")
    return process.exitcode != 0


def run_kill_trials(backbone, recipe, kill_count, directory, rng):
    """Kill and resume runs `kill_count` times, and count those whose final weights differ."""
    train_model(backbone, recipe, directory / "uninterrupted")
    expected_weights = (directory / "uninterrupted" / "model" / WEIGHTS_FILE).read_bytes()
    start_time = time.perf_counter()
    _train_in_subprocess(backbone, recipe, directory / "run 0")
    uninterrupted_seconds = time.perf_counter() - start_time
    counts = Counter(runs=0, timed_kills=0, save_kills=0, mismatches=0)
    while True:
        output_directory = directory / f"run {counts['runs']}"
        was_killed = counts["runs"] > 0
        while was_killed:
            completed_kills = counts["timed_kills"] + counts["save_kills"]
            if completed_kills == kill_count:
                was_killed = _train_in_subprocess(backbone, recipe, output_directory)
            elif completed_kills % 2:
                was_killed = _train_in_subprocess(
                    backbone,
                    recipe,
                    output_directory,
                    timeout=rng.uniform(0.05, 0.5) * uninterrupted_seconds,
                )
                counts["timed_kills"] += was_killed
            else:
                was_killed = _train_in_subprocess(
                    backbone, recipe, output_directory, kill_point=rng.randrange(64)
                )
                counts["save_kills"] += was_killed
        actual_weights = (output_directory / "model" / WEIGHTS_FILE).read_bytes()
        counts["mismatches"] += actual_weights != expected_weights
        counts["runs"] += 1
        if counts["timed_kills"] + counts["save_kills"] == kill_count:
            return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=8, help="for each backbone and recipe")
    parser.add_argument("--backbones", default=",".join(list_extension_names("backbone")))
    parser.add_argument("--recipes", default="paper,guided")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # Neither OpenMP's threads nor those that autograd starts for a GPU survive a fork.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    rng, total_counts = random.Random(options.seed), Counter()
    for case in itertools.product(options.backbones.split(","), options.recipes.split(",")):
        with tempfile.TemporaryDirectory() as directory:
            counts = run_kill_trials(*case, options.kills, Path(directory), rng)
        print(*case, dict(counts), flush=True)
        total_counts.update(counts)
    print("total", dict(total_counts))
    raise SystemExit(total_counts["mismatches"] > 0)


if __name__ == "__main__":
    main()
