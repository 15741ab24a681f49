"""The format-independent representation of annotations."""

from collections.abc import Mapping
from typing import Any

import attrs

Window = tuple[float, float]


@attrs.frozen
class Row:
    """One (video, sentence) pair.

    Attributes:
        qid: The query id. Readers default it to the 0-based row index.
        video: The video id.
        sentence: The query text.
        duration: The video's duration in seconds, if known.
        windows: The labeled (start, end) intervals in seconds, if any. Only scoring uses them.
        extras: Additional fields of a custom dataset's item, for `Batch.extras`, and a
            record's text features.
    """

    qid: int | str
    video: str
    sentence: str
    duration: float | None = None
    windows: tuple[Window, ...] | None = None
    extras: Mapping[str, Any] | None = attrs.field(default=None, eq=False, repr=False, kw_only=True)

    def is_duration_window_length(self, tolerance: float) -> bool:
        """Return whether `duration` equals the first window's length ± `tolerance` seconds."""
        if not self.windows or self.duration is None:
            return False
        start, end = self.windows[0]
        return abs(end - start - self.duration) <= tolerance


@attrs.frozen
class Annotations:
    """The rows of one annotation source, as `read_annotations` returns them.

    Attributes:
        rows: The rows, in source order.
        name: Identifies the source in messages and scores.
        layout: The name of the layout or custom reader.
        timestamp_errors: One message per row with invalid timestamps. Those rows have no `windows`:
            training accepts them, and scoring rejects them.
        warnings: The reader's warnings.
        listed_durations: Seconds by video id, from the `durations` argument.
    """

    rows: tuple[Row, ...] = attrs.field(repr=lambda rows: f"<{len(rows)} rows>")
    name: str
    layout: str
    timestamp_errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    listed_durations: Mapping[str, float] = attrs.field(factory=dict, eq=False, repr=False)
