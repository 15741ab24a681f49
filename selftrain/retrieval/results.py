"""The results of a search."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs


@attrs.frozen
class SearchResult:
    """A moment of a corpus that matches a sentence.

    Attributes:
        video: The video id.
        start: Start time in seconds.
        end: End time in seconds.
        presence: The probability that the match is not due to chance, given the size of the
            searched corpus. It is 0.5 if the model has no estimate.
        confidence: The expected IoU with the true moment, in [0, 1], assuming that it is present.
        score: Ranking score, comparable only among the results of one search.
        modality: What matched: "image", "speech" or "image+speech". It is "features" unless the
            store was written by `extract`.
        path: The video file, if `extract` recorded it.
        transcript: The subtitles during the moment, or "".
    """

    video: str
    start: float
    end: float
    presence: float
    confidence: float
    score: float
    modality: str
    path: Path | None = None
    transcript: str = ""

    def as_json(self) -> dict[str, Any]:
        """Return the attributes as JSON values."""
        return attrs.asdict(self) | {"path": self.path and str(self.path)}


type ResultsBySentence = Mapping[str, Sequence[SearchResult]]
