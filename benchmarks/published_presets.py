"""Train the published presets on `charades-large` with GloVe vectors, and score the dev rows.

    python benchmarks/published_presets.py DATASET GLOVE OUT [--runs NAME ...] [--seeds 0 1 2]

DATASET contains train.jsonl, dev.jsonl and features.h5, and GLOVE is CPL's glove.pkl. A run's name
is BACKBONE/PRESET/RECIPE. The recipes of one preset share their pretraining, and SQRT's first stage
is the result of cpl/PRESET/backbone. Each completed run is appended to OUT/published_presets.jsonl
and is not repeated, and an interrupted run resumes.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import attrs
import torch
from run_log import RunLog

from selftrain import Event, Grounder, GroundingDataset, SelfTrainer, StopTraining, hookimpl
from selftrain.utils.filesystem import write_atomically
from selftrain_backbones.published.vocabulary import read_vocabulary
from selftrain_backbones.sqrt import SQRT

RUN_NAMES = [
    *(f"cpl/charades/{recipe}" for recipe in ("backbone", "control", "guided", "paper")),
    "cpl/activitynet/backbone",
    *(
        f"{backbone}/{preset}/guided"
        for backbone in ("cnm", "wstan", "sqrt")
        for preset in ("charades", "activitynet")
    ),
]


@attrs.define
class TimeoutPlugin:
    """A plugin that stops training at the first step after `deadline`, a `time.monotonic`."""

    deadline: float
    last_step: str | None = None

    @hookimpl
    def on_event(self, event: Event) -> None:
        if event.kind == "step":
            self.last_step = "{label}, step {step}/{steps}".format_map(event.values)
            if time.monotonic() > self.deadline:
                raise StopTraining("the benchmark's timeout has expired")


def write_word_vectors(glove_path: Path, output_path: Path) -> None:
    words, vectors = read_vocabulary(glove_path, sys.maxsize)
    with output_path.open("w", encoding="utf-8") as file:
        for word, vector in zip(words, vectors[1:].tolist(), strict=True):
            print(word, *vector, file=file)


def measure_run(run_name: str, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    """Train one model, and return the dev metrics of its last epoch."""
    backbone, preset, recipe = run_name.split("/")
    train_dataset, dev_dataset = (
        GroundingDataset(arguments.dataset / f"{split}.jsonl", arguments.dataset / "features.h5")
        for split in ("train", "dev")
    )
    output_directory = arguments.out / f"{backbone}-{preset}-{seed}"
    cpl_directory = arguments.out / f"cpl-{preset}-{seed}" / "backbone"
    timeout_plugin = TimeoutPlugin(time.monotonic() + 60 * arguments.minutes)
    trainer = SelfTrainer(
        SQRT(preset, Grounder.load(cpl_directory)) if backbone == "sqrt" else backbone,
        preset=preset,
        recipe=recipe,
        rounds=None if recipe == "backbone" else arguments.rounds,
        seed=seed,
        word_vectors=None if backbone == "sqrt" else arguments.out / "glove.txt",
        first_stage=output_directory / "pretraining.safetensors",
        out=output_directory / recipe,
        resume=True,
        plugins=[timeout_plugin],
        quiet=True,
    )
    model = trainer.fit(train_dataset)
    scores = model.evaluate(dev_dataset)
    return {
        **{metric: round(scores[metric], 2) for metric in ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")},
        "last step": timeout_plugin.last_step,
        "seconds": round(sum(entry["seconds"] for entry in trainer.history)),
        "check": model.record.get("check"),
        "device": torch.cuda.get_device_name() if model.device.type == "cuda" else "cpu",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("dataset", "glove", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--runs", nargs="+", default=RUN_NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--rounds", type=int, default=15, help="A higher count resumes a run.")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="Timeout per run.")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with write_atomically(arguments.out / "glove.txt") as vectors_path:  # concurrent runs read it
        write_word_vectors(arguments.glove, vectors_path)
    run_log = RunLog(arguments.out / "published_presets.jsonl")
    for seed in arguments.seeds:
        for name in arguments.runs:
            if (key := f"{name}, rounds {arguments.rounds}, seed {seed}") not in run_log.results:
                result = measure_run(name, seed, arguments)
                run_log.add_result(key, result)
            print(f"{key}: {run_log.results[key]}", flush=True)


if __name__ == "__main__":
    main()
