"""Scores on real features at other rates, and with properties that the original datasets lack.

    python benchmarks/feature_rate.py DATA OUT [--part NAME] [--seeds 3]

Each completed run is appended to OUT/feature-rate.jsonl and is not repeated.
"""

import argparse
import functools
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np
import torch
from run_log import RunLog
from torch import Tensor
from torch.nn import functional

from selftrain import GroundingDataset, Row, SelfTrainer

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
type Transform = Callable[[GroundingDataset], GroundingDataset]


def create_video_transform(function: Callable[[Tensor, float], Tensor]) -> Transform:
    """Return a transform that applies `function(frames, seconds)` to every video."""

    def transform(dataset: GroundingDataset) -> GroundingDataset:
        durations = {row.video: row.duration for row in dataset.annotations.rows}
        arrays = {
            video: function(torch.from_numpy(dataset.frames(video)), seconds)
            for video, seconds in durations.items()
        }
        return GroundingDataset(dataset.annotations, arrays)

    return transform


def create_downsampling_transform(rate: float) -> Transform:
    def average_frames(frames: Tensor, seconds: float) -> Tensor:
        row_count = min(max(round(rate * seconds), 1), len(frames))
        edges = torch.linspace(0, len(frames), row_count + 1).round().long()
        return torch.stack([part.mean(dim=0) for part in frames.split(edges.diff().tolist())])

    return create_video_transform(average_frames)


def interpolate_rows(frames: Tensor, _: float) -> Tensor:
    return functional.interpolate(frames.T[None], scale_factor=4, mode="linear")[0].T


def sparsify_channels(frames: Tensor, _: float) -> Tensor:
    """Non-negative channels, most of them zero, as after the last ReLU of I3D."""
    weights = torch.randn(frames.shape[1], 512, generator=torch.Generator().manual_seed(0))
    return (functional.normalize(frames) @ weights - 0.5).relu()


def pool_overlapping_windows(frames: Tensor, _: float) -> Tensor:
    """Means of 17 rows at a stride of 3: on Charades, 2 s clips at 3 per second."""
    return functional.avg_pool1d(frames.T[None], 17, 3, 8, count_include_pad=False)[0].T


def crop_to_moments(dataset: GroundingDataset) -> GroundingDataset:
    """Give each labeled row a video of its moment and a quarter of that length on either side."""
    rows, arrays = [], {}
    for row in dataset.annotations.rows:
        if not row.windows:
            return dataset
        frames, (start, end) = dataset.frames(row.video), row.windows[0]
        rate, end = len(frames) / row.duration, min(end, row.duration)
        first_index = max(int((start - (end - start) / 4) * rate), 0)
        arrays[str(row.qid)] = crop = frames[
            first_index : int((end + (end - start) / 4) * rate) + 1
        ]
        window = (start - first_index / rate, end - first_index / rate)
        rows.append(Row(row.qid, str(row.qid), row.sentence, len(crop) / rate, (window,)))
    return GroundingDataset(attrs.evolve(dataset.annotations, rows=tuple(rows)), arrays)


def concatenate_alternate_groups(dataset: GroundingDataset) -> GroundingDataset:
    """Concatenate every other group of 33 videos, so that 30 s and 1,000 s occur in one dataset."""
    dataset = create_downsampling_transform(3)(dataset)
    videos = list(dict.fromkeys(row.video for row in dataset.annotations.rows))
    frames_by_target, target_and_offset_by_video = defaultdict(list), {}
    for index, video in enumerate(videos):
        target = videos[index - index % 33] if index // 33 % 2 else video
        target_and_offset_by_video[video] = target, sum(map(len, frames_by_target[target])) / 3
        frames_by_target[target].append(dataset.frames(video))
    arrays, rows = {video: np.concatenate(frames) for video, frames in frames_by_target.items()}, []
    for row in dataset.annotations.rows:
        video, offset = target_and_offset_by_video[row.video]
        windows = row.windows and tuple(
            (start + offset, end + offset) for start, end in row.windows
        )
        rows.append(Row(row.qid, video, row.sentence, len(arrays[video]) / 3, windows))
    return GroundingDataset(attrs.evolve(dataset.annotations, rows=tuple(rows)), arrays)


TRANSFORMS: dict[str, Transform] = {
    "as stored": lambda dataset: dataset,
    **{f"{rate}/s": create_downsampling_transform(rate) for rate in (0.5, 1, 2, 3)},
    "repeated": create_video_transform(lambda frames, _: frames.repeat_interleave(4, dim=0)),
    "interpolated": create_video_transform(interpolate_rows),
    "sparse": create_video_transform(sparsify_channels),
    "overlapping": create_video_transform(pool_overlapping_windows),
    "long moments": crop_to_moments,
    "mixed lengths": concatenate_alternate_groups,
}
UPSAMPLING_TRANSFORMS = ("as stored", "repeated", "interpolated")
# Dataset, backbone, text encoder, and the transforms to train and test with.
PARTS = {
    "dense": ("charades-dense", "match", None, ("as stored", "1/s", "0.5/s", "2/s", "3/s")),
    "cpl": ("charades-dense", "cpl", None, ("as stored", "1/s")),
    "qvh": ("qvh-captions", "match", TEXT_ENCODER, UPSAMPLING_TRANSFORMS),
    "youcook2": ("youcook2-speech", "match", TEXT_ENCODER, UPSAMPLING_TRANSFORMS),
    "properties": ("charades-dense", "match", None, tuple(TRANSFORMS)[-4:]),
}


@functools.cache
def open_dataset(directory: Path, split: str) -> GroundingDataset:
    return GroundingDataset(directory / f"{split}.jsonl", directory / "features.h5")


def measure_run(
    data_directory: Path, part: str, transform_name: str, seed: int
) -> dict[str, float]:
    """Train with the defaults on transformed features, and score on them and on the stored ones."""
    dataset_name, backbone, encoder, _ = PARTS[part]
    train, dev = (open_dataset(data_directory / dataset_name, split) for split in ("train", "dev"))
    train = TRANSFORMS[transform_name](train)
    trainer = SelfTrainer(backbone, seed=seed, text_encoder=encoder, quiet=True)
    start_time = time.process_time()
    model = trainer.fit(train)
    metrics = {"CPU seconds": time.process_time() - start_time}
    metrics["mIoU"] = model.evaluate(TRANSFORMS[transform_name](dev))["mIoU"]
    if transform_name.endswith("/s"):
        metrics["mIoU as stored"] = model.evaluate(dev)["mIoU"]
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    run_log = RunLog(arguments.out / "feature-rate.jsonl")
    for part in arguments.part or PARTS:
        for transform in PARTS[part][3]:
            runs = []
            for seed in range(arguments.seeds):
                if (key := f"{part}, {transform}, seed {seed}") not in run_log.results:
                    result = measure_run(arguments.data, part, transform, seed)
                    run_log.add_result(key, result)
                runs.append(run_log.results[key])
            means = (f"{name} {np.mean([run[name] for run in runs]):.1f}" for name in runs[0])
            print(f"{part}, {transform}: {', '.join(means)}", flush=True)


if __name__ == "__main__":
    main()
