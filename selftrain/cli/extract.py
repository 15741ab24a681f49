"""`selftrain extract`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from selftrain.cli import options
from selftrain.errors import InputError
from selftrain.utils.console import print_stdout
from selftrain.utils.filesystem import get_process_rank
from selftrain.video import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_EXTRACTOR,
    DEFAULT_FPS,
    DEFAULT_WHISPER_MODEL,
)


def run(
    videos: Annotated[
        list[Path], Argument(help="Video, SRT or WebVTT files, or directories of them.")
    ],
    out: Annotated[Path, Option(help="The HDF5 store to create or update.")],
    model: Annotated[
        str | None,
        Option(help="A CLIP-like Hugging Face model id or directory. Default: SigLIP 2."),
    ] = None,
    fps: Annotated[
        float | None, Option(help=f"Frames sampled per second of video. Default: {DEFAULT_FPS:g}.")
    ] = None,
    extractor: Annotated[
        str | None, Option(help=f"Name of an installed extractor. Default: {DEFAULT_EXTRACTOR}.")
    ] = None,
    batch_size: Annotated[int, Option(help="Frames per encoder batch.")] = DEFAULT_BATCH_SIZE,
    device: options.Device = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the features of videos whose files changed.")
    ] = False,
    subtitles: Annotated[
        bool, Option("--subtitles/--no-subtitles", help="Encode SRT and WebVTT files.")
    ] = True,
    speech_model: Annotated[
        str | None, Option(help="The sentence encoder of subtitles. Default: all-MiniLM-L6-v2.")
    ] = None,
    transcribe: Annotated[
        Path | None,
        Option(metavar="DIR", help="Transcribe videos without subtitles, to DIR/VIDEO_ID.srt."),
    ] = None,
    whisper_model: Annotated[
        str, Option(help="The Whisper model id or directory of --transcribe.")
    ] = DEFAULT_WHISPER_MODEL,
    language: Annotated[
        str | None,
        Option(help="The language code to transcribe, and to prefer among subtitle files."),
    ] = None,
) -> None:
    """Extract features from videos and subtitles. Rerun it to resume, or to add new files.

    An existing store supplies the defaults of --model, --fps, --extractor and --speech-model.
    """
    with options.exempt_imports_from_gc():
        from selftrain.video.extraction import extract

    result = extract(
        videos,
        out,
        model,
        fps=fps,
        extractor=extractor,
        batch_size=batch_size,
        device=device,
        overwrite=overwrite,
        subtitles=subtitles,
        speech_model=speech_model,
        transcribe=transcribe,
        whisper_model=whisper_model,
        language=language,
        distributed=True,
    )
    if get_process_rank() != "0":
        return
    ids_by_status = {"moved or duplicated": result.reused, "transcribed": result.transcribed}
    print_stdout(
        f"{out}: {len(result.extracted)} extracted, {len(result.unchanged)} unchanged, "
        f"{len(result.failed)} failed."
        + "".join(f" {len(ids)} {label}." for label, ids in ids_by_status.items() if ids)
    )
    if result.failed:
        raise InputError(
            "\n  ".join(
                ["extraction failed for these files:", *dict.fromkeys(result.failed.values())]
            )
        )
