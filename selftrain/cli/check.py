"""`selftrain check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from selftrain.cli.options import (
    AnnotationFile,
    AsJson,
    Durations,
    Layout,
    SecondsPerFeature,
    TextFeatures,
)
from selftrain.utils.console import print_json, print_stdout

if TYPE_CHECKING:
    from selftrain.io.dataset_validation import ValidationReport

_DISTRIBUTION_TITLES = {
    "words": "Words per sentence",
    "seconds": "Video duration in seconds",
    "lengths": "Feature rows per video",
}


def run(
    annotations: AnnotationFile,
    features: Annotated[
        list[Path] | None,
        Option("--features", help="Features to validate. Repeat for each stream."),
    ] = None,
    durations: Durations = None,
    layout: Layout = None,
    seconds_per_feature: SecondsPerFeature = None,
    text_features: TextFeatures = None,
    as_json: AsJson = False,
) -> None:
    """Summarize and validate a dataset. Exit with status 2 if it is invalid for training."""
    from selftrain.io.dataset_validation import validate_dataset

    report = validate_dataset(
        annotations,
        features or None,
        layout=layout,
        durations=durations,
        seconds_per_feature=seconds_per_feature,
        text_features=text_features,
    )
    if as_json:
        print_json(report.as_json())
    else:
        _print_report(report)
    report.raise_errors()


def _print_report(report: ValidationReport) -> None:
    summary = report.summary
    print_stdout(f"Annotations: {summary['annotations']} ({summary['layout']})")
    print_stdout(f"Rows: {summary['rows']:,} ({summary['labelled_rows']:,} labeled)")
    print_stdout(f"Videos: {summary['videos']:,}")
    for name, feature_dim in zip(
        summary.get("features", ()), summary.get("widths", ()), strict=True
    ):
        print_stdout(f"Features: {name} (dimension {feature_dim:,})")
    if text_dim := summary.get("text_feature_dim"):
        print_stdout(f"Text features: dimension {text_dim:,}")
    for key, title in _DISTRIBUTION_TITLES.items():
        if distribution := summary.get(key):
            template = "{}: {min:,g} to {max:,g}, median {median:,g}"
            print_stdout(template.format(title, **distribution))
    for warning in report.warnings:
        print_stdout(f"Note: {warning}")
    if not report.errors:
        features_hint = "" if "features" in summary else " Pass --features to validate features."
        print_stdout(f"No errors found.{features_hint}")
