"""`selftrain finetune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from selftrain.cli import options
from selftrain.errors import InputError
from selftrain.utils.console import print_json, print_stderr, print_stdout


def run(
    model: options.Model,
    annotations: options.AnnotationFile,
    data_options: options.DataOptions,
    out: Annotated[Path, Option(help="The directory of the fine-tuned model.")],
    seed: Annotated[int, Option(help="The seed of the cross-validation folds.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model in --out.")] = False,
    backbone: options.BackboneClass = None,
    text_encoder: options.TextEncoderPath = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Fine-tune a model on about 100 labeled rows, and calibrate its confidence."""
    from selftrain.models.serialization import contains_model
    from selftrain.models.zero_shot import load_model_or_encoder
    from selftrain.training.finetuning import finetune_model, format_report

    if out.is_file():
        raise InputError(f"--out {out} is a file. Pass a directory.")
    if contains_model(out) and not overwrite:
        raise InputError(
            f"--out {out} already contains a model. Choose another directory, or pass --overwrite."
        )
    dataset = data_options.open_dataset(annotations)
    grounder = load_model_or_encoder(
        model, dataset.features, backbone, device, text_encoder=text_encoder
    )
    finetuned_model = finetune_model(grounder, dataset, seed=seed, quiet=True)
    finetuned_model.save(out)
    if as_json:
        print_json(finetuned_model.record["finetuning"])
    else:
        print_stdout(format_report(finetuned_model.record["finetuning"]))
    print_stderr(f"Saved the model to {out}.")
