"""`selftrain predict`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from selftrain.cli import options
from selftrain.errors import InputError
from selftrain.io.predictions import PRESENCE_THRESHOLD, Prediction, write_predictions
from selftrain.utils.console import create_progress_bar, print_stderr

if TYPE_CHECKING:
    from selftrain import Grounder, GroundingDataset

OrderedFlag = Annotated[
    bool, Option("--ordered", help="Each video's sentences occur in the order of their rows.")
]


def predict_with_progress(
    model: Grounder,
    dataset: GroundingDataset,
    batch_size: int = 64,
    top: int = 10,
    *,
    ordered: bool = False,
) -> Iterator[Prediction]:
    """Predict the `top` moments of each row with a progress bar, and warn of unknown words."""
    from selftrain.video.localization import depends_on_vocabulary

    sentences = (row.sentence for row in dataset.annotations.rows)
    if depends_on_vocabulary(model) and (coverage_warning := model.coverage(sentences)):
        print_stderr(coverage_warning)
    with create_progress_bar() as progress_bar:
        task_id = progress_bar.add_task("predicting", total=len(dataset))
        return model.iter_predictions(
            dataset, batch_size, top, lambda n: progress_bar.advance(task_id, n), ordered=ordered
        )


def _warn_of_low_presence(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    """Yield `predictions`, then report how many sentences are probably absent."""
    absent_count = 0
    for prediction in predictions:
        absent_count += prediction.moments[0].presence < PRESENCE_THRESHOLD
        yield prediction
    if absent_count:
        print_stderr(
            f"Warning: Sentences with presence below {PRESENCE_THRESHOLD}, which their videos "
            f"probably do not contain: {absent_count:,}. See pred_presence in the output."
        )


def run(
    model: options.Model,
    annotations: options.AnnotationFile,
    data_options: options.DataOptions,
    out: Annotated[Path, Option(help="The JSONL file to write.")],
    top: Annotated[int, Option(min=1, help="Top-k moments per sentence.")] = 10,
    batch_size: Annotated[int, Option(min=1, help="Rows per batch.")] = 64,
    ordered: OrderedFlag = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    backbone: options.BackboneClass = None,
    text_encoder: options.TextEncoderPath = None,
    device: options.Device = None,
) -> None:
    """Predict each sentence's moments, and write them in Moment-DETR's JSONL format."""
    input_paths = [annotations, *(data_options.features or ()), *(data_options.durations or ())]
    options.validate_output_path(out, input_paths, overwrite)
    if out.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise InputError(
            f"--out {out} has a spreadsheet extension, but predictions are JSON Lines. "
            f"Use --out {out.with_suffix('.jsonl')}."
        )
    from selftrain.models.zero_shot import load_model_or_encoder

    dataset = data_options.open_dataset(annotations)
    grounder = load_model_or_encoder(
        model, dataset.features, backbone, device, text_encoder=text_encoder
    )
    predictions = predict_with_progress(grounder, dataset, batch_size, top, ordered=ordered)
    write_predictions(out, _warn_of_low_presence(predictions))
    print_stderr(f"Wrote {len(dataset):,} predictions to {out}.")
    if "finetuning" not in grounder.record:
        print_stderr(
            "Confidence is a ranking score, not an expected IoU, until `selftrain finetune`."
        )
