"""`selftrain score`, and the printing of scores that `evaluate` shares."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from selftrain.cli.options import AnnotationFile, AsJson, Durations, Layout, Metrics, ScoringOptions
from selftrain.utils.console import print_json, print_stdout, print_table

if TYPE_CHECKING:
    from selftrain.metrics.scoring import Scores


def print_scores(scores: Scores, as_json: bool) -> None:
    from selftrain.metrics.scoring import FIXED_SPAN

    if as_json:
        print_json(scores.as_json())
        return
    print_stdout(scores.describe())
    header = ["metric", "value", *(name + "*" * (name == FIXED_SPAN) for name in scores.baselines)]
    columns = [column.values for column in (scores, *scores.baselines.values())]
    rows = [
        (name, *(f"{column[name]:6.2f}" if name in column else "" for column in columns))
        for name in scores.values
    ]
    print_table(header, rows)
    if scores.baselines:
        print_stdout(
            "The columns after value are blind baselines, which ignore the features and the "
            "sentence. * Chosen with these labels."
        )
    for warning in scores.notes:
        print_stdout(warning)


def run(
    predictions: Annotated[Path, Argument(help="Predictions in Moment-DETR's JSONL format.")],
    *,
    annotations: AnnotationFile,
    durations: Durations = None,
    layout: Layout = None,
    scoring_options: ScoringOptions,
    metric: Metrics = None,
    as_json: AsJson = False,
) -> None:
    """Score a predictions file against labeled annotations: R@n, mIoU and mAP."""
    from selftrain.io.annotations import read_annotations
    from selftrain.metrics.scoring import score

    convention = scoring_options.create_convention()
    labeled_rows = read_annotations(annotations, layout=layout, durations=durations)
    print_scores(score(predictions, labeled_rows, convention, metric or ()), as_json)
