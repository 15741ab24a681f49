"""`selftrain search`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from selftrain.cli import options
from selftrain.errors import InputError
from selftrain.io.predictions import PRESENCE_THRESHOLD
from selftrain.utils.console import (
    create_progress_bar,
    print_json,
    print_stderr,
    print_stdout,
    print_table,
)
from selftrain.video.timestamps import format_timestamp

if TYPE_CHECKING:
    from selftrain import Convention, Grounder, GroundingDataset, Scores, SearchResult

_MAX_TRANSCRIPT_LENGTH = 60  # characters in a table cell


def run(
    features: Annotated[Path, Argument(help="A store from `extract`, or any feature file.")],
    sentences: Annotated[
        list[str] | None, Argument(help="Queries. Default: one per line of standard input.")
    ] = None,
    model: Annotated[
        Path | None,
        Option(help="A trained model or a text encoder. Default: the store's encoders."),
    ] = None,
    top: Annotated[int, Option(min=1, help="Maximum number of results per sentence.")] = 10,
    min_presence: Annotated[
        float, Option(min=0, max=1, help="Minimum presence of a result; 0 disables the filter.")
    ] = PRESENCE_THRESHOLD,
    video: Annotated[list[str] | None, Option(help="Search only this video. Repeatable.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON line per sentence.")] = False,
    out: Annotated[
        Path | None, Option(help="Also write a .html, .csv, .json or .jsonl file.")
    ] = None,
    clips: Annotated[
        Path | None, Option(help="Cut each result from its video into this directory.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    durations: options.Durations = None,
    seconds_per_feature: options.SecondsPerFeature = None,
    backbone: options.BackboneClass = None,
    text_encoder: options.TextEncoderPath = None,
    device: options.Device = None,
) -> None:
    """Search many videos for the moments that a sentence describes, by image and by speech."""
    with options.exempt_imports_from_gc():
        from selftrain.io.features import open_features
        from selftrain.models.zero_shot import load_model_or_encoder
        from selftrain.retrieval import export
        from selftrain.retrieval.corpus import VideoCorpus

    if out is not None:
        export.get_result_suffix(out)
        options.validate_output_path(out, [features, *(durations or ())], overwrite)
    if clips is not None and clips.is_file():
        raise InputError(f"--clips {clips} is a file. Pass a directory.")
    if not all(map(str.strip, sentences or ())):
        raise InputError("A sentence is empty. Pass a description of the moment to find.")
    if model is None and (backbone or text_encoder):
        raise InputError("--backbone and --text-encoder require a trained model. Pass --model.")
    store = open_features(features)
    corpus = VideoCorpus(
        store,
        model and load_model_or_encoder(model, store, backbone, device, text_encoder=text_encoder),
        durations=durations,
        seconds_per_feature=seconds_per_feature,
        video_ids=video or None,
        device=device,
    )
    results = {}
    for sentence in sentences or _read_sentences():
        results[sentence] = corpus.search_moments(sentence, top, min_presence=min_presence)
        if as_json:
            print_json(export.create_json_records({sentence: results[sentence]})[0])
        else:
            _print_results(sentence, results[sentence], min_presence)
        sys.stdout.flush()  # a program may be waiting at the other end of a pipe
    if not results:
        raise InputError(
            'No sentence was provided. Pass one: selftrain search FEATURES "a red car"'
        )
    if out is not None:
        export.write_search_results(out, results)
        print_stderr(f"Wrote {out}.")
    if clips is not None:
        print_stderr(f"Clips written to {clips}: {len(export.write_search_clips(clips, results))}.")


def evaluate_corpus_with_progress(
    model: Grounder, dataset: GroundingDataset, convention: Convention
) -> Scores:
    """Run `evaluate_corpus` with a progress bar."""
    from selftrain.retrieval.evaluation import evaluate_corpus

    with create_progress_bar() as progress_bar:
        task_id = progress_bar.add_task("searching", total=len(dataset))
        return evaluate_corpus(
            model, dataset, convention, progress_callback=lambda n: progress_bar.advance(task_id, n)
        )


def _read_sentences() -> Iterator[str]:
    if sys.stdin.isatty():
        print_stderr("Type one sentence per line. Ctrl-D finishes (Ctrl-Z on Windows).")
    try:
        yield from filter(None, (line.lstrip("\ufeff").strip() for line in sys.stdin))
    except UnicodeDecodeError as error:
        raise InputError(
            f"Standard input is not {error.encoding} text. Save the sentences in that encoding."
        ) from error


def _print_results(sentence: str, results: Sequence[SearchResult], min_presence: float) -> None:
    print_stdout(sentence)
    if not results:
        hint = " For the closest matches, pass --min-presence 0." if min_presence else ""
        print_stdout(f"Not found.{hint}")
        return
    header = ["rank", "video", "start", "end", "presence", "confidence", "matched"]
    if any(result.transcript for result in results):
        header.append("transcript")
    rows = [
        (
            rank,
            result.video.replace("\n", " "),
            *map(format_timestamp, (result.start, result.end)),
            f"{result.presence:.2f}",
            f"{result.confidence:.2f}",
            result.modality,
            _truncate_text(result.transcript),
        )[: len(header)]
        for rank, result in enumerate(results, start=1)
    ]
    print_table(header, rows)


def _truncate_text(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _MAX_TRANSCRIPT_LENGTH else line[:_MAX_TRANSCRIPT_LENGTH] + "..."
