"""Independent and ordered decoding on real features, and the time of ordered decoding.

    python benchmarks/ordering.py DATA OUT [--part NAME] [--seeds 3]

Trained models are saved in OUT and reused. Each video's dev rows are sorted by their labels' start
times, which changes nothing in youcook2-speech and leaks the order into the Charades rows.
"""

import argparse
import random
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from selftrain import Grounder, GroundingDataset, Proposals, SelfTrainer, condition_on_order
from selftrain.backbones import Match

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PARTS = {  # the dataset, the backbone (None: an untrained Match) and the text encoder
    "youcook2-untrained": ("youcook2-speech", None, TEXT_ENCODER),
    "youcook2-match": ("youcook2-speech", "match", TEXT_ENCODER),
    "charades-match": ("charades-large", "match", None),
}


def sort_rows(dataset: GroundingDataset, moved_fraction: float, seed: int) -> GroundingDataset:
    """Sort each video's rows by start time, then move a fraction of all rows to another rank."""
    generator, rows_by_video = random.Random(seed), defaultdict(list)
    for row in sorted(dataset.annotations.rows, key=lambda row: row.windows):
        rows_by_video[row.video].append(row)
    movable_rows = [row for rows in rows_by_video.values() if len(rows) > 1 for row in rows]
    for row in generator.sample(movable_rows, round(moved_fraction * len(dataset))):
        rows = rows_by_video[row.video]
        other_ranks = [rank for rank, other_row in enumerate(rows) if other_row is not row]
        rows.remove(row)
        rows.insert(generator.choice(other_ranks), row)
    return dataset.replace_rows(row for rows in rows_by_video.values() for row in rows)


def measure_part(
    data_directory: Path, output_directory: Path, part: str, seed: int
) -> dict[str, float]:
    dataset_name, backbone, encoder = PARTS[part]
    train, dev = (
        GroundingDataset(
            data_directory / dataset_name / f"{split}.jsonl",
            data_directory / dataset_name / "features.h5",
        )
        for split in ("train", "dev")
    )
    if backbone is None:
        model = Grounder.untrained(Match(), dev.features.widths, encoder)
    elif (directory := output_directory / f"{part}-{seed}").exists():
        model = Grounder.load(directory)
    else:
        model = SelfTrainer(backbone, seed=seed, text_encoder=encoder, quiet=True).fit(train)
        model.save(directory)
    scores = model.evaluate(sort_rows(dev, 0, seed), ordered=True)
    return {
        "independent": model.evaluate(dev)["mIoU"],
        "ordered": scores["mIoU"],
        "a tenth moved": model.evaluate(sort_rows(dev, 0.1, seed), ordered=True)["mIoU"],
        "half moved": model.evaluate(sort_rows(dev, 0.5, seed), ordered=True)["mIoU"],
        "equal segments": scores.baselines["equal segments"]["mIoU"],
    }


def measure_milliseconds_per_row(row_count: int) -> float:
    """Time one video with 111 random proposals per row."""
    generator = torch.Generator().manual_seed(0)
    spans = torch.rand(row_count, 111, 2, generator=generator).sort(dim=2).values
    proposals = Proposals(spans, torch.randn(row_count, 111, generator=generator))
    start_time = time.process_time()
    condition_on_order(proposals, torch.zeros(row_count))
    return 1000 * (time.process_time() - start_time) / row_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in arguments.part or PARTS:
        runs = [
            measure_part(arguments.data, arguments.out, part, seed)
            for seed in range(arguments.seeds)
        ]
        means = (f"{name} {np.mean([run[name] for run in runs]):.1f}" for name in runs[0])
        print(f"{part}: {', '.join(means)}", flush=True)
    for row_count in (10, 100, 1000, 10_000):
        print(f"{row_count:,} rows: {measure_milliseconds_per_row(row_count):.2f} ms per row")


if __name__ == "__main__":
    main()
