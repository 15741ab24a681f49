"""Fine-tuning on 100 labels: the dev score before and after, the mean confidence and the time.

    python benchmarks/finetuning.py DATA OUT [--part NAME] [--seeds 3]

Trained models are saved in OUT and reused. qvh-captions has no labeled100.jsonl, so each seed
samples 100 dev rows, and is scored on the rows of the other videos.
"""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch

from selftrain import Grounder, GroundingDataset, SelfTrainer, finetune_model

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PARTS = {  # the dataset, the backbone and the text encoder
    "charades-large-match": ("charades-large", "match", None),
    "youcook2-speech-match": ("youcook2-speech", "match", TEXT_ENCODER),
    "qvh-captions-match": ("qvh-captions", "match", TEXT_ENCODER),
    "charades-large-cpl": ("charades-large", "cpl", None),
    "charades-clip-match": ("charades-clip", "match", None),
}


def load_splits(directory: Path, seed: int) -> tuple[GroundingDataset, GroundingDataset]:
    """Return 100 labeled rows, and test rows of other videos."""
    dev = GroundingDataset(directory / "dev.jsonl", directory / "features.h5")
    if directory.name == "qvh-captions":
        labeled_dataset = dev.select_rows(random.Random(seed).sample(range(len(dev)), 100))
        labeled_videos = {row.video for row in labeled_dataset.annotations.rows}
        return labeled_dataset, dev.replace_rows(
            r for r in dev.annotations.rows if r.video not in labeled_videos
        )
    # Both Charades datasets have the same rows.
    label_directory = directory.with_name(directory.name.replace("-clip", "-large"))
    return GroundingDataset(label_directory / "labeled100.jsonl", directory / "features.h5"), dev


def score_model(model: Grounder, test: GroundingDataset, label: str) -> dict[str, float]:
    predictions = model.predict_dataset(test)
    confidences = [prediction.moments[0].confidence for prediction in predictions]
    return {
        f"mIoU {label}": model.score_predictions(predictions, test)["mIoU"],
        f"confidence {label}": 100 * float(np.mean(confidences)),
    }


def measure_part(
    data_directory: Path, output_directory: Path, part: str, seed: int
) -> dict[str, float]:
    dataset_name, backbone, encoder = PARTS[part]
    if not (directory := output_directory / f"{part}-{seed}").exists():
        train = GroundingDataset(
            data_directory / dataset_name / "train.jsonl",
            data_directory / dataset_name / "features.h5",
        )
        trainer = SelfTrainer(backbone, seed=seed, text_encoder=encoder, quiet=True)
        trainer.fit(train).save(directory)
    model, (labeled_dataset, test) = (
        Grounder.load(directory),
        load_splits(data_directory / dataset_name, seed),
    )
    start_time = time.process_time()
    finetuned_model = finetune_model(model, labeled_dataset, seed=seed, quiet=True)
    seconds, report = time.process_time() - start_time, finetuned_model.record["finetuning"]
    return {
        **score_model(model, test, "before"),
        **score_model(finetuned_model, test, "after"),
        "cross-validated gain": report["gain"]["mIoU"],
        "head kept": float(report["improved"]),
        "CPU seconds": seconds,
    }


def format_results(runs: list[dict[str, float]]) -> str:
    return ", ".join(f"{name} {np.mean([run[name] for run in runs]):.2f}" for name in runs[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in arguments.part or PARTS:
        runs = []
        for seed in range(arguments.seeds):
            runs.append(measure_part(arguments.data, arguments.out, part, seed))
            print(f"{part}, seed {seed}: {format_results(runs[-1:])}", flush=True)
        print(f"{part}, mean: {format_results(runs)}", flush=True)


if __name__ == "__main__":
    main()
