"""`selftrain import-checkpoint`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from selftrain.errors import InputError
from selftrain.utils.console import print_stderr
from selftrain.utils.registry import load_extension


def run(
    checkpoint: Annotated[Path, Argument(help="A .pt checkpoint of the official CPL or CNM code.")],
    vocabulary: Annotated[Path, Option(help="The glove.pkl that it was trained with.")],
    out: Annotated[Path, Option(help="The output directory for the model.")],
) -> None:
    """Convert an official CPL or CNM checkpoint to a saved model."""
    from selftrain.models.serialization import contains_model

    if contains_model(out):
        raise InputError(f"--out {out} already holds a model or a run. Choose another directory.")
    model = load_extension("importer", "published")(checkpoint, vocabulary)
    model.save(out)
    print_stderr(
        f"Saved {type(model.backbone).__name__} to {out}. Feature dimension: "
        f"{sum(model.preparation.widths)}. Vocabulary size: "
        f"{len(model.preparation.vocabulary.words):,}; other words are dropped."
    )
