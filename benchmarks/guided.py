"""Measure `guided` against `control`, on true and on shuffled pairs, with the `small` presets.

    python benchmarks/guided.py DATA OUT [--part NAME ...] [--seeds 3]

DATA contains a directory for each dataset, with train.jsonl, dev.jsonl and features.h5. Each
completed run is appended to OUT/guided.jsonl and is not repeated. Runs share their pretraining.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from run_log import RunLog

from selftrain import Grounder, GroundingDataset, SelfTrainer, read_predictions, score

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CHARADES, QVH, YOUCOOK = "charades-large", "qvh-captions", "youcook2-speech"
TRAINER_OPTIONS_BY_RECIPE: dict[str, dict[str, Any]] = {
    "guided": {},
    "control": {"recipe": "control"},
    "unweighted": {"settings": {"weighting": "none"}},
    "untrained": {"recipe": "backbone", "epochs": 0},
    "check only": {"epochs": 1, "settings": {"student_epochs": 1, "teacher_epochs": 0}},
}
GUIDED_AND_CONTROL = ("guided", "control")


class RunConfig(NamedTuple):
    dataset: str
    recipe: str = "guided"
    backbone: str = "match"
    has_encoder: bool = False
    shuffled_fraction: float = 0.0
    trains_on_dev: bool = False  # on its sentences, without their timestamps


MATCH_RUNS = [
    RunConfig(CHARADES),
    RunConfig(QVH, has_encoder=True),
    RunConfig(YOUCOOK, has_encoder=True),
]
PARTS: dict[str, list[RunConfig]] = {
    "match": [
        run._replace(recipe=recipe)
        for run in [*MATCH_RUNS, RunConfig(QVH)]
        for recipe in GUIDED_AND_CONTROL
    ],
    "untrained": [run._replace(recipe="untrained") for run in MATCH_RUNS[1:]],
    "training-rows": [RunConfig(CHARADES, trains_on_dev=True)],
    "partly-shuffled": [
        run._replace(recipe=recipe, shuffled_fraction=0.3)
        for run in (MATCH_RUNS[0], MATCH_RUNS[1], RunConfig(QVH))
        for recipe in GUIDED_AND_CONTROL
    ],
    "shuffled": [
        RunConfig(CHARADES, "check only", shuffled_fraction=1.0),
        *(run._replace(shuffled_fraction=1.0) for run in MATCH_RUNS[1:]),
    ],
    "weights": [
        RunConfig(QVH, "unweighted", shuffled_fraction=fraction) for fraction in (0.0, 0.3)
    ],
    "left-out": [RunConfig("charades-clip", recipe) for recipe in GUIDED_AND_CONTROL],
    "cpl": [
        RunConfig(name, recipe, "cpl") for name in (CHARADES, QVH) for recipe in GUIDED_AND_CONTROL
    ],
    "cpl-left-out": [RunConfig("charades-clip", recipe, "cpl") for recipe in GUIDED_AND_CONTROL],
    **{
        backbone: [RunConfig(name, backbone=backbone) for name in (CHARADES, QVH)]
        for backbone in ("cnm", "wstan", "sqrt")
    },
}


def create_training_set(
    directory: Path, run: RunConfig, seed: int
) -> tuple[GroundingDataset, torch.Tensor]:
    """Return the training rows, and the (N,) mask of those that have another row's sentence."""
    train, dev = (open_split(directory, split) for split in ("train", "dev"))
    rows = list(train.annotations.rows)
    if run.trains_on_dev:
        rows += [attrs.evolve(row, windows=None) for row in dev.annotations.rows]
    shuffled_indices = random.Random(seed).sample(
        range(len(rows)), int(run.shuffled_fraction * len(rows))
    )
    sentences = [rows[index].sentence for index in shuffled_indices]
    for position, index in enumerate(shuffled_indices):
        rows[index] = attrs.evolve(rows[index], sentence=sentences[position - 1])
    is_shuffled = torch.zeros(len(rows), dtype=torch.bool)
    is_shuffled[shuffled_indices] = True
    annotations = attrs.evolve(train.annotations, rows=tuple(rows))
    return GroundingDataset(annotations, directory / "features.h5"), is_shuffled


def open_split(directory: Path, split: str) -> GroundingDataset:
    return GroundingDataset(directory / f"{split}.jsonl", directory / "features.h5")


def measure_run(
    data_directory: Path, output_directory: Path, run: RunConfig, seed: int
) -> tuple[dict[str, float], Grounder]:
    """Train one model, and return its metrics on the dev rows."""
    train, is_shuffled = create_training_set(data_directory / run.dataset, run, seed)
    dev, options = (
        open_split(data_directory / run.dataset, "dev"),
        dict(TRAINER_OPTIONS_BY_RECIPE[run.recipe]),
    )
    if "epochs" not in options:
        stage_name = "-".join(map(str, [*run._replace(recipe="pretraining"), seed]))
        options["first_stage"] = output_directory / f"{stage_name}.safetensors"
    encoder = TEXT_ENCODER if run.has_encoder else None
    with tempfile.TemporaryDirectory() as run_directory:
        trainer = SelfTrainer(
            run.backbone, seed=seed, text_encoder=encoder, out=run_directory, quiet=True, **options
        )
        start_time = time.process_time()
        model = trainer.fit(train)
        metrics = {"CPU seconds": time.process_time() - start_time}
        scores = model.evaluate(dev)
        metrics |= {name: scores[name] for name in ("R1@0.5", "R1@0.7", "mIoU")}
        if label_free_check := model.record.get("check"):
            metrics["matching"] = 100 * label_free_check["metrics"]["matching_accuracy"]
            metrics["failed"] = float(label_free_check["failure"] is not None)
            path = Path(run_directory, "pseudo_labels.jsonl")
            if 0 < run.shuffled_fraction < 1:
                lines = path.read_text(encoding="utf-8").splitlines()
                weights = torch.tensor([json.loads(line)["weight"] for line in lines])
                signs = (weights[~is_shuffled, None] - weights[is_shuffled]).sign()
                metrics["AUC"] = float(50 + 50 * signs.mean())
            if run.trains_on_dev:
                pseudo_labels = list(read_predictions(path))[-len(dev) :]
                metrics["pseudo-label mIoU"] = score(pseudo_labels, dev.annotations)["mIoU"]
    return metrics, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    run_log = RunLog(arguments.out / "guided.jsonl")
    latest_models = {}  # a live model keeps its encoder's cache of sentences
    for run in (run for part in arguments.part for run in PARTS[part]):
        results = []
        for seed in range(arguments.seeds):
            if (key := f"{', '.join(map(str, run))}, seed {seed}") not in run_log.results:
                result, latest_models[run.has_encoder] = measure_run(
                    arguments.data, arguments.out, run, seed
                )
                run_log.add_result(key, result)
            results.append(run_log.results[key])
        columns = {name: [result[name] for result in results] for name in results[0]}
        summaries = (
            f"{name} {statistics.fmean(values):.1f} ± {statistics.pstdev(values):.1f}"
            for name, values in columns.items()
        )
        print(f"{', '.join(map(str, run))}: {', '.join(summaries)}", flush=True)


if __name__ == "__main__":
    main()
