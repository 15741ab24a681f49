"""`selftrain evaluate`."""

from typing import Annotated

from typer import Option

from selftrain.cli import options
from selftrain.cli.predict import OrderedFlag, predict_with_progress
from selftrain.cli.score import print_scores
from selftrain.cli.search import evaluate_corpus_with_progress
from selftrain.errors import InputError
from selftrain.utils.console import print_json, print_stderr
from selftrain.utils.registry import load_extension


def run(
    model: options.Model,
    annotations: options.AnnotationFile,
    data_options: options.DataOptions,
    scoring_options: options.ScoringOptions,
    ordered: OrderedFlag = False,
    corpus: Annotated[
        bool, Option("--corpus", help="Search all the videos for each sentence.")
    ] = False,
    metric: options.Metrics = None,
    backbone: options.BackboneClass = None,
    text_encoder: options.TextEncoderPath = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Evaluate a model on labeled annotations, beside blind baselines."""
    from selftrain.metrics.scoring import get_labeled_rows
    from selftrain.models.zero_shot import load_model_or_encoder

    if corpus and (ordered or metric or scoring_options.nms is not None):
        raise InputError(
            "--corpus cannot be combined with --ordered, --metric or --nms. Omit them."
        )
    for name in metric or ():  # report an unknown name before predicting
        load_extension("metric", name)
    convention = scoring_options.create_convention()
    dataset = data_options.open_dataset(annotations)
    get_labeled_rows(dataset)  # report missing labels before loading the model
    grounder = load_model_or_encoder(
        model, dataset.features, backbone, device, text_encoder=text_encoder
    )
    if corpus:
        scores = evaluate_corpus_with_progress(grounder, dataset, convention)
    else:
        predictions = predict_with_progress(grounder, dataset, ordered=ordered)
        scores = grounder.score_predictions(
            predictions, dataset, convention, metric or (), ordered=ordered
        )
    if not as_json:
        print_scores(scores, as_json)
        return
    record = grounder.record
    model_info = {
        "model": str(model),
        "backbone": type(grounder.backbone).__name__,
        # Release 0.1.0 recorded an epoch only if validation selected it.
        "epoch": record.get("best_epoch") or record.get("last_epoch", "last"),
        "ordered": ordered,
        "finetuned": grounder.preparation.provenance.finetuning is not None,
    }
    for warning in scores.notes:
        print_stderr(warning)
    print_json(model_info | scores.as_json())
