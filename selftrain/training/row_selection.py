"""Selecting the rows to label, and writing them for a spreadsheet."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from selftrain.io.predictions import Prediction
from selftrain.utils.spreadsheets import escape_identifier, format_csv

_COLUMNS = ("qid", "video", "video_duration", "sentence", "start", "end")


def select_row_indices(
    predictions: Sequence[Prediction], count: int, seed: int, labeled_videos: Iterable[str] = ()
) -> list[int]:
    """Select one row from each of `count` confidence strata, from distinct videos if possible.

    The sample is representative, so that the score and the calibration on it are unbiased.

    Args:
        predictions: The model's prediction for each row.
        count: The maximum number of rows.
        seed: The seed of the sample.
        labeled_videos: Videos to avoid, because they have labels already.

    Returns:
        Indices into `predictions`, shuffled so that any prefix is representative too.
    """
    generator, row_counts_by_video = random.Random(seed), Counter(labeled_videos)
    sorted_indices = np.argsort(
        [prediction.moments[0].confidence for prediction in predictions], kind="stable"
    )
    strata = np.array_split(sorted_indices, min(count, len(sorted_indices)))
    generator.shuffle(strata)
    indices = []
    for stratum in strata:
        candidates = generator.sample(stratum.tolist(), len(stratum))
        indices.append(
            min(candidates, key=lambda index: row_counts_by_video[predictions[index].video])
        )
        row_counts_by_video[predictions[indices[-1]].video] += 1
    return indices


def format_labeling_csv(predictions: Iterable[Prediction], durations: Iterable[float]) -> str:
    """Return CSV text with each row's top moment, rounded to 0.1 seconds, as its start and end."""
    records = []
    for prediction, duration in zip(predictions, durations, strict=True):
        moment = prediction.moments[0]
        digits = 1 if moment.end - moment.start > 0.2 else 4  # rounding must keep start < end
        column_values = (
            escape_identifier(prediction.qid),
            escape_identifier(prediction.video),
            round(duration, 2),
            prediction.sentence,
            round(moment.start, digits),
            round(moment.end, digits),
        )
        records.append(dict(zip(_COLUMNS, column_values, strict=True)))
    return format_csv(_COLUMNS, records)
