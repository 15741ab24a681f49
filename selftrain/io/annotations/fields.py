"""The accepted names of a row's fields, in a table's header or a record's keys."""

import functools
import re
from collections.abc import Sequence

import attrs

from selftrain.errors import InputError
from selftrain.io.text_files import format_examples

TEXT_FEATURE_FIELDS = ("text_features", "query_feat", "query_feats", "query_features", "text_feat")
# Per field, groups of aliases in descending precedence: `id` is the video id only if there is no
# `video` column. Matching ignores case, whitespace and punctuation.
FIELD_NAMES = {
    "video": (
        "vid",
        "video_id clip_id",
        "video video_name clip clip_name",
        "file filename video_file video_path path youtube_id movie",
        "id name",
    ),
    "sentence": ("query", "sentence", "caption", "description desc text", "annotation narration"),
    "qid": ("qid query_id",),
    "duration": ("video_duration video_length", "duration", "length"),
    "windows": ("relevant_windows", "windows timestamps timestamp window"),
    "start": ("start start_time time_start start_timestamp t_start begin begin_time", "from"),
    "end": ("end end_time time_end end_timestamp t_end stop stop_time stop_timestamp", "to"),
    "text_features": (" ".join(TEXT_FEATURE_FIELDS),),
    "moment_length": (
        "moment_duration moment_length segment_duration segment_length event_duration",
    ),
}
TIME_FIELDS = ("start", "end", "duration", "moment_length")
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds", "mmss", "hhmmss", "hmmss"), 1.0),
    **dict.fromkeys(("ms", "msec", "milliseconds"), 0.001),
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
}
_FIELDS_BY_NAME = {
    name.replace("_", "") + unit: (field, rank, seconds)
    for field, groups in FIELD_NAMES.items()
    for rank, group in enumerate(groups)
    for name in group.split()
    for unit, seconds in (_SECONDS_PER_UNIT.items() if field in TIME_FIELDS else [("", 1.0)])
}


@attrs.frozen
class Column:
    """The index and name of a field's column, and its time unit in seconds."""

    index: int
    name: str
    unit: float


def parse_field_name(name: object) -> tuple[str, int, float] | None:
    """Return the field that `name` denotes, its rank among that field's names, and its unit."""
    normalized_name = re.sub(r"[\W_]+", "", name).lower() if isinstance(name, str) else ""
    return _FIELDS_BY_NAME.get(normalized_name)


@functools.lru_cache(maxsize=64)
def find_columns(names: Sequence[str]) -> dict[str, Column]:
    """Return the column of each field that `names` contains."""
    candidates: dict[str, list[tuple[int, Column]]] = {}
    for index, name in enumerate(names):
        if parsed_name := parse_field_name(name):
            field, rank, unit = parsed_name
            candidates.setdefault(field, []).append((rank, Column(index, name, unit)))
    columns = {}
    for field, ranked_columns in candidates.items():
        best_rank = min(rank for rank, _ in ranked_columns)
        columns[field], *tied_columns = (
            column for rank, column in ranked_columns if rank == best_rank
        )
        if tied_columns:
            examples = format_examples([column.name for column in (columns[field], *tied_columns)])
            raise InputError(
                f"the {field} field is ambiguous: it matches {examples}. Rename all but one."
            )
    if "start" in columns and columns.keys().isdisjoint(("end", "windows", "moment_length")):
        # Without an end, a plain "duration" or "length" may be what delimits the moment.
        generic_columns = [entry for entry in candidates.get("duration", ()) if entry[0] > 0]
        if generic_columns:
            columns["moment_length"] = min(generic_columns, key=lambda entry: entry[0])[1]
    return columns
