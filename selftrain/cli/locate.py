"""`selftrain locate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from selftrain.cli import options
from selftrain.errors import InputError
from selftrain.utils.console import print_json, print_table
from selftrain.video import DEFAULT_EXTRACTOR, DEFAULT_FPS
from selftrain.video.timestamps import format_timestamp


def run(
    video: Annotated[Path, Argument(help="A video file.")],
    sentence: Annotated[str, Argument(help="A description of the moment to find.")],
    model: Annotated[
        str | None,
        Option(help="A trained model or a CLIP-like Hugging Face model. Default: SigLIP 2."),
    ] = None,
    top: Annotated[int, Option(help="Maximum number of moments.")] = 5,
    picture: Annotated[
        Path | None, Option(help="Save a plot of the frame scores and moments to this file.")
    ] = None,
    fps: Annotated[
        float | None, Option(help=f"Frames per second. Default: the model's, or {DEFAULT_FPS:g}.")
    ] = None,
    extractor: Annotated[
        str | None, Option(help=f"Extractor name. Default: the model's, or {DEFAULT_EXTRACTOR}.")
    ] = None,
    cache: Annotated[
        Path | None, Option(help="Feature cache directory. Default: ~/.cache/selftrain.")
    ] = None,
    backbone: options.BackboneClass = None,
    text_encoder: options.TextEncoderPath = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Find the moments of a video file that a sentence describes, zero-shot or trained."""
    with options.exempt_imports_from_gc():
        from selftrain.io.predictions import Prediction
        from selftrain.models.grounder import Grounder
        from selftrain.video.localization import locate

    grounder = None
    if backbone or text_encoder:
        if not model:
            option = "--backbone" if backbone else "--text-encoder"
            raise InputError(f"{option} requires a trained model. Pass its directory as --model.")
        grounder = Grounder.load(model, backbone, device, text_encoder=text_encoder)
    moments = locate(
        video,
        sentence,
        grounder or model,
        top=top,
        picture=picture,
        fps=fps,
        extractor=extractor,
        cache=cache,
        device=device,
    )
    if as_json:
        print_json(Prediction(0, video.stem, sentence, tuple(moments)).as_json())
    else:
        rows = [
            (
                rank,
                *map(format_timestamp, (moment.start, moment.end)),
                f"{moment.score:.3f}",
                f"{moment.confidence:.2f}",
                f"{moment.presence:.2f}",
            )
            for rank, moment in enumerate(moments, start=1)
        ]
        print_table(("rank", "start", "end", "score", "confidence", "presence"), rows)
