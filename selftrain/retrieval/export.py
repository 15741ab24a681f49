"""Writing search results as JSON, CSV, an HTML page or clips."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import attrs

from selftrain.errors import InputError
from selftrain.retrieval.clips import write_clip
from selftrain.retrieval.page import render_page
from selftrain.retrieval.results import ResultsBySentence, SearchResult
from selftrain.utils.filesystem import PathLike, write_atomically
from selftrain.utils.spreadsheets import format_csv

_RESULT_SUFFIXES = (".html", ".htm", ".csv", ".json", ".jsonl")
_MAX_SLUG_BYTES = 64


def get_result_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, or raise `InputError` if it is not supported."""
    if (suffix := path.suffix.lower()) not in _RESULT_SUFFIXES:
        raise InputError(
            f"The output path {path} (--out) must end in one of: {', '.join(_RESULT_SUFFIXES)}"
        )
    return suffix


def create_json_records(results: ResultsBySentence) -> list[dict[str, Any]]:
    """Return one `{"query": ..., "results": [...]}` record per sentence."""
    return [
        {"query": sentence, "results": [result.as_json() for result in sentence_results]}
        for sentence, sentence_results in results.items()
    ]


def write_search_results(path: PathLike, results: ResultsBySentence) -> None:
    """Write search results atomically, in the format of the path's suffix.

    Args:
        path: A .html, .csv, .json or .jsonl file. An existing file is replaced.
        results: The results of `VideoCorpus.search_moments`, by sentence.

    Raises:
        InputError: The suffix is not supported, or `path` cannot be written.
    """
    output_path, records = Path(path), create_json_records(results)
    match get_result_suffix(output_path):
        case ".json":
            text = json.dumps(records, indent=2) + "\n"
        case ".jsonl":
            text = "".join(json.dumps(record) + "\n" for record in records)
        case ".csv":
            rows = (
                {"query": record["query"], "rank": rank, **result}
                for record in records
                for rank, result in enumerate(record["results"], start=1)
            )
            text = format_csv(["query", "rank", *attrs.fields_dict(SearchResult)], rows)
        case _:
            text = render_page(results, output_path.parent)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_search_clips(directory: PathLike, results: ResultsBySentence) -> list[Path]:
    """Cut each result from its video file, as `SENTENCE_RANK_VIDEO_START-END.mp4`.

    A result whose video file is unknown, missing or corrupted is skipped with a warning.

    Args:
        directory: The output directory. It is created if necessary.
        results: The results of `VideoCorpus.search_moments`, by sentence.

    Returns:
        The paths of the written clips.

    Raises:
        InputError: `directory` cannot be written.
    """
    clip_paths = []
    for sentence, sentence_results in results.items():
        for rank, result in enumerate(sentence_results, start=1):
            stem = f"{_create_slug(sentence)}_{rank:02}_{_create_slug(result.video)}"
            path = Path(directory, f"{stem}_{result.start:.1f}-{result.end:.1f}.mp4")
            try:
                _write_result_clip(path, result)
            except _SourceVideoError as error:
                warnings.warn(f"No clip of {result.video!r} was written: {error}", stacklevel=2)
            else:
                clip_paths.append(path)
    return clip_paths


class _SourceVideoError(Exception):
    """A result's video file cannot be read. Unlike an output error, it affects only that clip."""


def _write_result_clip(path: Path, result: SearchResult) -> None:
    if result.path is None:
        raise _SourceVideoError("The store records no video file for it.")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            write_clip(file, result.path, result.start, result.end)
        except InputError as error:
            raise _SourceVideoError(error) from error


def _create_slug(text: str) -> str:
    """Return a part of a file name that is valid on every file system."""
    slug = re.sub(r"\W+", "-", text).strip("-").encode()[:_MAX_SLUG_BYTES]
    return slug.decode(errors="ignore") or "clip"
