"""`selftrain select-rows`."""

from pathlib import Path
from typing import Annotated

import attrs
from typer import Option

from selftrain.cli import options
from selftrain.cli.predict import predict_with_progress
from selftrain.errors import InputError
from selftrain.io.text_files import pluralize_count
from selftrain.utils.console import print_stderr
from selftrain.utils.filesystem import write_atomically


def run(
    model: options.Model,
    annotations: options.AnnotationFile,
    data_options: options.DataOptions,
    out: Annotated[Path, Option(help="The CSV file to write. It must not exist.")],
    count: Annotated[int, Option(min=1, help="The number of rows.")] = 100,
    seed: Annotated[int, Option(help="The seed of the sample.")] = 0,
    backbone: options.BackboneClass = None,
    text_encoder: options.TextEncoderPath = None,
    device: options.Device = None,
) -> None:
    """Write a CSV of rows to label for finetune, prefilled with the model's predictions."""
    if out.exists():
        raise InputError(f"--out {out} already exists and may contain labels. Choose another path.")
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out {out} must end with .csv, so that a spreadsheet opens it.")
    from selftrain.data.provenance import FINETUNING_SPLIT
    from selftrain.models.grounder import Grounder
    from selftrain.models.zero_shot import load_model_or_encoder
    from selftrain.training.row_selection import format_labeling_csv, select_row_indices

    dataset = data_options.open_dataset(annotations)
    grounder = load_model_or_encoder(
        model, dataset.features, backbone, device, text_encoder=text_encoder
    )
    # `finetune` detects unreviewed rows by their prefilled times. Without the span head, these are
    # the same for the original model and for every model that is fine-tuned from it.
    provenance = attrs.evolve(grounder.preparation.provenance, finetuning=None)
    preparation = attrs.evolve(grounder.preparation, provenance=provenance)
    original_model = Grounder(grounder.backbone, preparation, grounder.record)
    predictions = list(predict_with_progress(original_model, dataset, top=1))
    labeled_videos = provenance.find_shared_videos(FINETUNING_SPLIT, dataset)
    indices = select_row_indices(predictions, count, seed, labeled_videos)
    text = format_labeling_csv(
        (predictions[index] for index in indices), map(dataset.duration, indices)
    )
    with write_atomically(out) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")
    print_stderr(
        f"Wrote {pluralize_count(len(indices), 'row')} to {out}. From the top, correct start and "
        "end, in seconds, and blank both to skip a row. Save it as CSV, and pass it to "
        "`selftrain finetune` as --annotations."
    )
