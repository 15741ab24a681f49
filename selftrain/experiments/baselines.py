"""Baselines that ignore the video, and the wrong-video control."""

import numpy as np

from selftrain.data.dataset import GroundingDataset
from selftrain.errors import InputError
from selftrain.metrics.baselines import compute_baselines_by_seed
from selftrain.metrics.scoring import Convention, Scores, get_labeled_rows


def blind_baselines(
    dataset: GroundingDataset, seed: int = 0, convention: Convention | None = None
) -> dict[str, Scores]:
    """Score three baselines that use neither the features nor the sentence.

    Args:
        dataset: Labeled rows with known durations.
        seed: Seed of the random spans.
        convention: The scoring convention. Default: `Convention()`.

    Returns:
        Scores in percent under "whole video", "fixed span" (the constant span, in fractions of
        the video, with the highest mIoU on these labels) and "random span" (ten ranked spans per
        row with uniform endpoints).

    Raises:
        InputError: The dataset lacks labels or durations.
    """
    labeled_rows = get_labeled_rows(dataset)
    scores_by_name = compute_baselines_by_seed(labeled_rows, [seed], convention or Convention())
    return {name: scores for name, (scores,) in scores_by_name.items()}


def wrong_video(dataset: GroundingDataset, seed: int = 0) -> GroundingDataset:
    """Replace each video's features with those of another video in the dataset.

    A model that scores as high on the result as on `dataset` does not use the video.

    Args:
        dataset: Rows of at least two videos.
        seed: Seed of the permutation of the videos.

    Returns:
        A dataset with the same sentences, labels and durations.

    Raises:
        InputError: The dataset has only one video.
    """
    rows = dataset.annotations.rows
    videos = list(dict.fromkeys(row.video for row in rows))
    if len(videos) < 2:
        raise InputError(
            f"dataset ({dataset.annotations.name}) has one video, but wrong_video requires at "
            "least 2. Add rows of another video."
        )
    # A shuffled cycle, since adjacent videos in a file are often clips of the same footage.
    shuffled_videos = [
        videos[index] for index in np.random.default_rng(seed).permutation(len(videos))
    ]
    return dataset.substitute_videos(
        dict(zip(shuffled_videos, shuffled_videos[1:] + shuffled_videos[:1], strict=True))
    )
