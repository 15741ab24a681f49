"""Matching video ids that differ by a `v_` prefix, an extension or Unicode normalization."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from selftrain.errors import InputError
from selftrain.io.text_files import format_examples, format_value

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".wmv", ".asf"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".vob", ".flv", ".ogv", ".mxf", ".dv", ".gif"),
    ".y4m",
)
_PREFIX_PATTERN = re.compile("(?:v_)*")


def _parse_id(video: str) -> tuple[int, str, list[str]]:
    """Return the number of `v_` prefixes, the core id, and the trailing video extensions."""
    # Windows writes paths with backslashes, and macOS decomposes accented letters.
    text = unicodedata.normalize("NFC", video).replace("\\", "/").removeprefix("./")
    core_id = _PREFIX_PATTERN.sub("", text, count=1)
    segments = core_id.split(".")
    stem_length = len(segments)
    while stem_length > 1 and f".{segments[stem_length - 1].lower()}" in VIDEO_SUFFIXES:
        stem_length -= 1
    prefix_count = (len(text) - len(core_id)) // 2
    suffixes = [segment.lower() for segment in segments[stem_length:]]
    return prefix_count, ".".join(segments[:stem_length]), suffixes


def compute_id_distance(first_id: str, second_id: str) -> int | None:
    """Count the edits between two ids: at most one `v_` and one extension. Otherwise None."""
    prefix_count, core_id, suffixes = _parse_id(first_id)
    other_prefix_count, other_core_id, other_suffixes = _parse_id(second_id)
    edit_counts = abs(prefix_count - other_prefix_count), abs(len(suffixes) - len(other_suffixes))
    common_suffix_count = min(len(suffixes), len(other_suffixes))
    is_related = (
        core_id == other_core_id
        and suffixes[:common_suffix_count] == other_suffixes[:common_suffix_count]
    )
    return sum(edit_counts) if is_related and max(edit_counts) <= 1 else None


class VideoIdMatcher:
    """An index of ids, for looking up those that have no exact match."""

    def __init__(self, ids: Iterable[str], source_name: str) -> None:
        self._source_name = source_name
        self._keys_by_core_id: dict[str, list[str]] = defaultdict(list)
        for key in ids:
            self._keys_by_core_id[_parse_id(key)[1]].append(key)

    def find_nearest(self, video: str) -> str | None:
        """Return the nearest id, or None. A tie raises InputError."""
        keys_by_distance: dict[int, list[str]] = defaultdict(list)
        for key in self._keys_by_core_id.get(_parse_id(video)[1], ()):
            if (distance := compute_id_distance(video, key)) is not None:
                keys_by_distance[distance].append(key)
        if not keys_by_distance:
            return None
        if len(nearest_keys := keys_by_distance[min(keys_by_distance)]) > 1:
            raise InputError(
                f"{self._source_name}: the video {format_value(video)} is ambiguous: it matches "
                f"{format_examples(nearest_keys)}. Use one of these ids exactly, or remove the "
                "others."
            )
        return nearest_keys[0]
