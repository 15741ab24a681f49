"""pseudo_labels.jsonl: a run's targets, as predictions for the user's training rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from selftrain.data.metadata import DatasetMetadata
from selftrain.io.predictions import CONFIDENCES_KEY, Moment, Prediction
from selftrain.methods.base import Targets
from selftrain.utils.filesystem import write_atomically


def write_pseudo_labels(path: Path, targets: Targets, metadata: DatasetMetadata) -> None:
    """Write one JSON line per training row, atomically."""
    # A Subset or a sampler may repeat a row, and scoring accepts one prediction for each.
    written_rows = set()
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        for record in _iterate_records(targets, metadata):
            if (key := (record["qid"], record["vid"], record["query"])) not in written_rows:
                written_rows.add(key)
                file.write(json.dumps(record) + "\n")


def describe_pseudo_labels(path: Path, metadata: DatasetMetadata) -> str:
    """Return the message that ends a run with targets."""
    text = f"The pseudo-labels of the training rows are in {path}."
    if missing_count := sum(row.duration is None for row in metadata.identities):
        text += (
            f" {missing_count:,} of {len(metadata):,} rows have no duration, so they have "
            "span_fractions and no window in seconds. To add the windows, resume with --durations "
            "or --seconds-per-feature."
        )
    return text


def _iterate_records(targets: Targets, metadata: DatasetMetadata) -> Iterator[dict[str, Any]]:
    for (qid, video, duration), sentence, span, weight, uncertainty in zip(
        metadata.identities,
        metadata.sentences,
        targets.spans.clamp(0, 1).sort(dim=1).values.tolist(),
        map(_round_to_float32_digits, targets.weights.tolist()),
        map(_round_to_float32_digits, targets.uncertainty.tolist()),
        strict=True,
    ):
        moments = []
        if duration is not None:
            start, end = (min(_round_to_float32_digits(time * duration), duration) for time in span)
            moments.append(Moment(start, end, weight))
        record = Prediction(qid, video, sentence, moments).as_json()
        record.pop(CONFIDENCES_KEY, None)
        yield record | {
            "duration": duration,
            "span_fractions": list(map(_round_to_float32_digits, span)),
            "weight": weight,
            "uncertainty": uncertainty,
        }


def _round_to_float32_digits(value: float) -> float:
    return float(f"{value:.6g}")
