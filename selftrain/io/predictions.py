"""Predictions and their file format: Moment-DETR's JSON lines."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from selftrain.errors import InputError
from selftrain.io.annotations.values import parse_qid
from selftrain.io.text_files import (
    disable_gc,
    format_value,
    open_text,
    parse_json,
    read_bounded_lines,
    read_numbered_lines,
)
from selftrain.utils.filesystem import PathLike, write_atomically

WINDOWS_KEY, CONFIDENCES_KEY = "pred_relevant_windows", "pred_confidences"
PRESENCE_KEY = "pred_presence"
PRESENCE_THRESHOLD = 0.5  # below it, a sentence is more likely absent than present


def _convert_nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


@attrs.frozen
class Moment:
    """A predicted time interval of a video.

    Attributes:
        start: Start time in seconds.
        end: End time in seconds.
        score: Ranking score, comparable only among the moments of one sentence.
        confidence: In [0, 1]: a score that ranks predictions across sentences. Only after
            `finetune_model` is it an expected IoU. NaN if read from a file without confidences.
        presence: The probability that the video contains the sentence at all. It is 0.5 if the
            backbone has no estimate, and NaN if read from a file without it.
    """

    start: float
    end: float
    score: float
    confidence: float = attrs.field(default=math.nan, eq=_convert_nan_to_none)
    presence: float = attrs.field(default=math.nan, eq=_convert_nan_to_none)

    def to_record(self) -> dict[str, float | None]:
        """Return the attributes as a dict of JSON values, with None for NaN."""
        return {name: _convert_nan_to_none(value) for name, value in attrs.asdict(self).items()}


@attrs.frozen
class Prediction:
    """The predicted moments for one annotation row.

    Attributes:
        qid: The row's query id.
        video: The video id, or "" if read from a file that omits it.
        sentence: The query text, or "" if read from a file that omits it.
        moments: The moments in rank order, best first.
    """

    qid: int | str
    video: str
    sentence: str
    moments: tuple[Moment, ...] = attrs.field(converter=tuple[Moment, ...])

    def to_records(self, top: int | None = None) -> list[dict[str, Any]]:
        """Return one flat dict of JSON values for each of the `top` moments, by default for all.

        The keys are `qid`, `video`, `sentence`, the one-based `rank`, and those of `Moment`.
        """
        row = {"qid": self.qid, "video": self.video, "sentence": self.sentence}
        return [
            {**row, "rank": rank, **moment.to_record()}
            for rank, moment in enumerate(self.moments[:top], start=1)
        ]

    def as_json(self) -> dict[str, Any]:
        """Return the JSON record: [start, end, score] windows and separate confidences."""
        line: dict[str, Any] = {
            "qid": self.qid,
            "query": self.sentence,
            "vid": self.video,
            WINDOWS_KEY: [
                [float(moment.start), float(moment.end), float(moment.score)]
                for moment in self.moments
            ],
        }
        confidences = [float(moment.confidence) for moment in self.moments]
        if not any(map(math.isnan, confidences)):
            line[CONFIDENCES_KEY] = confidences
        if self.moments and not math.isnan(self.moments[0].presence):
            line[PRESENCE_KEY] = float(self.moments[0].presence)
        return line


class PredictionLine(NamedTuple):
    """A validated line of a predictions file. Scoring uses it to avoid an object per moment."""

    qid: int | str
    video: str
    sentence: str
    windows: list[list[float]]  # [start, end, score]
    confidences: list[float] | None = None
    presence: float = math.nan


def write_predictions(path: PathLike, predictions: Iterable[Prediction]) -> None:
    """Write predictions atomically, as Moment-DETR JSON lines.

    Args:
        path: The output file. An existing file is replaced.
        predictions: One `Prediction` per row.

    Raises:
        InputError: A qid is invalid or a moment is not finite. `path` is left unchanged.
    """
    with (
        write_atomically(Path(path)) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        for prediction in predictions:
            line = prediction.as_json()
            location = f"The prediction for the qid {format_value(prediction.qid)}"
            # Parsing validates the line, and converts a NumPy qid to int.
            line["qid"] = parse_prediction_line(line, location).qid
            file.write(json.dumps(line) + "\n")


def read_predictions(path: PathLike) -> list[Prediction]:
    """Read a file of Moment-DETR JSON lines.

    Args:
        path: The predictions file.

    Returns:
        One `Prediction` per line, in file order. Missing scores are 0 and missing confidences NaN.

    Raises:
        InputError: The file is unreadable or a line is malformed.
    """
    predictions = []
    with disable_gc():
        for line in read_prediction_lines(Path(path)):
            qid, video, sentence, windows, confidences, presence = line
            windows_and_confidences = zip(
                windows, confidences or [math.nan] * len(windows), strict=True
            )
            moments = (
                Moment(start, end, score, confidence, presence)
                for (start, end, score), confidence in windows_and_confidences
            )
            predictions.append(Prediction(qid, video, sentence, tuple(moments)))
    return predictions


def read_prediction_lines(path: Path) -> Iterator[PredictionLine]:
    with open_text(path) as file:
        for line_number, text in read_numbered_lines(read_bounded_lines(file, path)):
            if text.startswith("["):
                raise InputError(
                    f"{path}, line {line_number}: got a JSON array, but expected JSON lines. Write "
                    "one object per line."
                )
            yield parse_prediction_line(
                parse_json(text, path, line_number), f"{path}, line {line_number}"
            )


def _are_finite_lists(lists: list[Any], expected_length: int) -> bool:
    """Return whether each item is a list of `expected_length` finite numbers."""
    try:
        return (
            set(map(type, lists)) <= {list, tuple}
            and set(map(len, lists)) <= {expected_length}
            and set(map(type, values := list(chain.from_iterable(lists)))) <= {float, int}
            and all(map(math.isfinite, values))
        )
    except OverflowError:  # an integer too large to be a float
        return False


def parse_prediction_line(record: Any, location: str) -> PredictionLine:
    if not isinstance(record, dict) or type(record.get(WINDOWS_KEY)) is not list:
        raise InputError(
            f'{location} is not a prediction. Write each line as {{"qid": 0, "{WINDOWS_KEY}": '
            "[[start, end, score], ...]}."
        )
    windows, confidences = record[WINDOWS_KEY], record.get(CONFIDENCES_KEY)
    try:
        qid = parse_qid(record.get("qid"))
    except InputError as error:
        raise InputError(
            f"{location}: {error} Use the row's qid or, if the annotations have none, its 0-based "
            "index."
        ) from error
    if not _are_finite_lists(windows, 3):
        if not _are_finite_lists(windows, 2):
            invalid_window = next(
                window for window in windows if not _are_finite_lists([window], 3)
            )
            raise InputError(
                f"{location}: {format_value(invalid_window)} is not a window. Write [start, end, "
                "score], as three finite numbers."
            )
        windows = [[*pair, 0.0] for pair in windows]  # with no scores, the order is the ranking
    if confidences is not None and not _are_finite_lists([confidences], len(windows)):
        raise InputError(
            f"{location}: {CONFIDENCES_KEY} is {format_value(confidences)}, but expected "
            f"{len(windows)} values, one finite number for each window. Fix or remove the key."
        )
    presence = record.get(PRESENCE_KEY)
    if presence is not None and not _are_finite_lists([[presence]], 1):
        raise InputError(
            f"{location}: {PRESENCE_KEY} is {format_value(presence)}, but expected one finite "
            "number. Fix or remove the key."
        )
    video, sentence = (record.get(key) for key in ("vid", "query"))
    return PredictionLine(
        qid,
        "" if video is None else str(video),
        str(sentence or ""),
        windows,
        confidences,
        math.nan if presence is None else presence,
    )
