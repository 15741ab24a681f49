"""A small synthetic dataset, for the demo and for tests.

Each video is a sequence of activities. A frame is the sum of codes for its verb, its object and
the video's background, plus noise, and a sentence names one of the activities.
"""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from selftrain.data.dataset import GroundingDataset
from selftrain.utils.filesystem import PathLike

FEATURE_DIM = 32
_SUBJECTS = ("a person", "someone", "a man", "a woman")
_VERBS = ("opens", "washes", "throws", "carries", "paints", "repairs")
_OBJECTS = ("door", "box", "window", "chair", "bottle", "bag", "lamp", "bicycle")

Records = list[dict[str, Any]]


def _generate_splits(
    seed: int, video_counts: dict[str, int]
) -> tuple[dict[str, Records], dict[str, Any]]:
    rng = np.random.default_rng(seed)
    verb_codes, object_codes = (
        rng.standard_normal((len(words), FEATURE_DIM)) for words in (_VERBS, _OBJECTS)
    )
    splits: dict[str, Records] = {split: [] for split in video_counts}
    arrays = {}
    for split, records in splits.items():
        for video_index in range(video_counts[split]):
            video, scene_count = f"{split}{video_index:04}", rng.integers(3, 5)
            boundaries = np.concatenate([[0], np.cumsum(rng.integers(6, 15, scene_count))]).tolist()
            frames = 0.5 * (
                rng.standard_normal(FEATURE_DIM)
                + rng.standard_normal((boundaries[-1], FEATURE_DIM))
            )
            verb_order = rng.permutation(len(verb_codes))
            object_order = rng.permutation(len(object_codes))
            described_scenes = rng.permutation(scene_count)[:2]
            for scene in range(scene_count):
                start, end = boundaries[scene : scene + 2]
                frames[start:end] += (
                    verb_codes[verb_order[scene]] + object_codes[object_order[scene]]
                )
                if scene in described_scenes:
                    action = f"{_VERBS[verb_order[scene]]} the {_OBJECTS[object_order[scene]]}"
                    record = {"qid": len(records), "vid": video, "duration": boundaries[-1]}
                    record["query"] = f"{rng.choice(_SUBJECTS)} {action}."
                    if split == "test":
                        record["relevant_windows"] = [[start, end]]
                    records.append(record)
            arrays[video] = frames.astype(np.float32)
    return splits, arrays


def create_demo_data(
    seed: int = 0, train_videos: int = 400, test_videos: int = 100
) -> tuple[GroundingDataset, GroundingDataset]:
    """Generate a synthetic dataset in memory, with (T, 32) features at one row per second.

    Args:
        seed: The seed of the generator.
        train_videos: The number of training videos, with two sentences each.
        test_videos: The number of test videos, with two sentences each.

    Returns:
        The training set, without timestamps, and the test set, with timestamps.
    """
    splits, arrays = _generate_splits(seed, {"train": train_videos, "test": test_videos})
    return GroundingDataset(splits["train"], arrays), GroundingDataset(splits["test"], arrays)


def write_demo_data(
    directory: PathLike, seed: int = 0, train_videos: int = 400, test_videos: int = 100
) -> Path:
    """Write the data of `create_demo_data` as train.jsonl, test.jsonl and features.h5.

    Args:
        directory: The output directory. It is created if necessary.
        seed: The seed of the generator.
        train_videos: The number of training videos, with two sentences each.
        test_videos: The number of test videos, with two sentences each.

    Returns:
        `directory` as a Path.

    Raises:
        FileExistsError: One of the three files exists.
    """
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    splits, arrays = _generate_splits(seed, {"train": train_videos, "test": test_videos})
    with h5py.File(directory / "features.h5", "x") as store:
        store.update(arrays)
    for split, records in splits.items():
        with (directory / f"{split}.jsonl").open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    return directory
