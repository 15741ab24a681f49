"""Validating a dataset's rows and features before training."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import Any

import attrs

from selftrain.errors import InputError
from selftrain.io.annotations import AnnotationSource, Durations, read_annotations
from selftrain.io.durations import DurationConflictError, DurationResolver, StaleStoreError
from selftrain.io.features import Features, FeatureSource, Frames, open_features
from selftrain.io.features.arrays import OrientationProbe
from selftrain.io.features.streams import Stream
from selftrain.io.rows import Annotations
from selftrain.io.text_features import TextFeatureStore, get_inline_features, stack_sentence_vectors
from selftrain.io.text_files import disable_gc, format_examples, format_value, pluralize_count

_MAX_LISTED_MESSAGES = 3
_CLIPPING_HINT = "Training ignores timestamps; scoring clips them only with --clip-labels."
# By key of `ValidationReport.counts`. The placeholder takes the count and some examples.
_WARNING_TEMPLATES = {
    "repeated_rows": "Duplicate rows, by qid: {}. All are kept.",
    "repeated_qids": "Duplicate qids: {}. Scoring requires unique qids.",
    "no_words": "Rows whose sentence has no letter or digit, by qid: {}. They are kept.",
    "reversed": "Rows with start >= end, by qid: {}. Training ignores timestamps; scoring counts a "
    "miss.",
    "overrun": "Rows with an end past the video's duration, by qid: {}. " + _CLIPPING_HINT,
    "negative_start": "Rows with a negative start, by qid: {}. " + _CLIPPING_HINT,
    "unlabelled": (
        "Rows with no timestamps in a partly labeled file, by qid: {}. Training ignores "
        "timestamps. To score, label or remove these rows."
    ),
    "cut_streams": (
        "Videos whose streams differ in length by 1 or 2 rows: {}. Each is truncated to its "
        "shortest stream."
    ),
    "zero_features": "Videos whose features are all zero: {}. They are kept, but their extraction "
    "may have failed.",
    "conflicting_durations": "Videos whose rows give slightly different durations: {}. Each row "
    "keeps its own.",
    "missing_duration": (
        "Videos with no duration: {}. Training does not require durations. To predict, pass "
        "--durations or --seconds-per-feature."
    ),
}


@attrs.define
class ValidationReport:
    """The result of dataset validation.

    Attributes:
        summary: Dataset statistics, such as the row and video counts.
        errors: Messages for the problems that prevent training.
        warnings: Warning messages.
        counts: Number of affected rows or videos, by warning key.
    """

    summary: dict[str, Any] = attrs.Factory(dict)
    errors: list[str] = attrs.Factory(list)
    warnings: list[str] = attrs.Factory(list)
    counts: dict[str, int] = attrs.Factory(dict)

    def as_json(self) -> dict[str, Any]:
        return {
            **self.summary,
            "counts": self.counts,
            "errors": self.errors,
            "notes": self.warnings,
        }

    def raise_errors(self) -> None:
        if self.errors:
            raise InputError("\n".join(self.errors))

    def add_warning(self, key: str, items: Collection[object]) -> None:
        """Record the qids or video ids that have the problem `key`, if there are any."""
        self.counts[key] = len(items)
        if items:
            self.warnings.append(
                _WARNING_TEMPLATES[key].format(f"{len(items):,} ({format_examples(items)})")
            )

    def add_errors(self, title: str, messages: Sequence[str]) -> None:
        if messages:
            self.errors.append(f"{title}: {len(messages):,}.{_format_messages(messages)}")


def validate_dataset(
    annotations: AnnotationSource,
    features: FeatureSource | None = None,
    *,
    layout: str | None = None,
    durations: Durations | None = None,
    seconds_per_feature: float | None = None,
    text_features: Any = None,
) -> ValidationReport:
    """Validate every row and, if `features` is provided, read and validate each video once."""
    annotations = read_annotations(annotations, layout=layout, durations=durations)
    # An open store belongs to a dataset, which has detected the padding from all of its rows.
    if features is not None and not isinstance(features, Features):
        features = open_features(features).remove_padding(annotations)
    report = ValidationReport()
    for _ in iter_valid_videos(report, annotations, features, seconds_per_feature):
        pass
    try:
        _check_text_features(report, annotations, text_features)
    except InputError as error:
        report.errors.append(str(error))
    return report


def _check_text_features(report: ValidationReport, annotations: Annotations, source: Any) -> None:
    if source is None:
        features = get_inline_features(annotations.rows, annotations.name)
    else:
        features = TextFeatureStore(source).get_features(annotations.rows)
    if features is not None:
        report.summary["text_feature_dim"] = dim = len(features[0].read_sentence_vector())
        stack_sentence_vectors(features, "pooled", dim)


def iter_valid_videos(
    report: ValidationReport,
    annotations: Annotations,
    features: Features | None,
    seconds_per_feature: float | None,
) -> Iterator[tuple[str, Frames]]:
    """Yield the id and frames of each valid video. `report` is complete once this is exhausted."""
    videos = list(dict.fromkeys(row.video for row in annotations.rows))
    report.warnings += annotations.warnings
    with disable_gc():
        _check_rows(report, annotations, videos)
        _check_windows(report, annotations)
    row_counts = {}
    if features is not None:
        row_counts = yield from _check_features(report, features, videos)
    _check_durations(report, annotations, features, seconds_per_feature, row_counts)


def _check_durations(
    report: ValidationReport,
    annotations: Annotations,
    features: Features | None,
    seconds_per_feature: float | None,
    row_counts: dict[str, int],
) -> None:
    """Resolve every row's duration. `row_counts` has the videos with readable features."""
    resolver = DurationResolver(annotations, features, seconds_per_feature, row_counts)
    annotation_resolver = DurationResolver(annotations)
    missing_videos: dict[str, None] = {}
    conflicts: dict[str, DurationConflictError] = {}
    for row in annotations.rows:
        if row.video not in conflicts:
            row_resolver = resolver if row.video in row_counts else annotation_resolver
            try:
                if row_resolver.resolve_row(row) is None and not seconds_per_feature:
                    missing_videos[row.video] = None
            except DurationConflictError as error:
                conflicts[row.video] = error
    durations = {row.video: row.duration for row in annotations.rows}
    varying_videos = dict.fromkeys(
        row.video for row in annotations.rows if row.duration != durations[row.video]
    )
    report.add_warning(
        "conflicting_durations", [video for video in varying_videos if video not in conflicts]
    )
    report.counts["conflicting_durations"] += len(conflicts)
    stale_messages = [
        str(error) for error in conflicts.values() if isinstance(error, StaleStoreError)
    ]
    report.add_errors(
        "Videos whose extracted duration conflicts with the annotations", stale_messages
    )
    if conflict_messages := [
        str(error) for error in conflicts.values() if not isinstance(error, StaleStoreError)
    ]:
        report.warnings.append(
            f"Videos with conflicting durations: {len(conflict_messages):,}. Training ignores "
            f"durations; prediction rejects these videos.{_format_messages(conflict_messages)}"
        )
    report.add_warning("missing_duration", missing_videos)


def _summarize_values(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    return {"min": min(values), "median": statistics.median_low(values), "max": max(values)}


def _check_rows(report: ValidationReport, annotations: Annotations, videos: Sequence[str]) -> None:
    rows = annotations.rows
    durations = {row.video: row.duration for row in rows if row.duration is not None}
    report.summary |= {
        "annotations": annotations.name,
        "layout": annotations.layout,
        "rows": len(rows),
        "videos": len(videos),
        "labelled_rows": sum(1 for row in rows if row.windows),
        "words": _summarize_values([len(row.sentence.split()) for row in rows]),
        "seconds": _summarize_values(list(durations.values())),
    }
    first_indices: dict[object, int] = {}
    duplicate_qids = [
        row.qid
        for index, row in enumerate(rows)
        if first_indices.setdefault((row.video, row.sentence, row.windows), index) != index
    ]
    report.add_warning("repeated_rows", duplicate_qids)
    qid_counts = Counter(row.qid for row in rows)
    report.add_warning("repeated_qids", [qid for qid, count in qid_counts.items() if count > 1])
    report.add_warning(
        "no_words", [row.qid for row in rows if not any(map(str.isalnum, row.sentence))]
    )


def _check_windows(report: ValidationReport, annotations: Annotations) -> None:
    labeled_rows = [row for row in annotations.rows if row.windows]
    predicates: dict[str, Callable[[float, float, float], bool]] = {
        "reversed": lambda start, end, duration: start >= end,
        "overrun": lambda start, end, duration: end > duration,
        "negative_start": lambda start, end, duration: start < 0,
    }
    for key, is_invalid in predicates.items():
        indices = dict.fromkeys(
            index
            for index, row in enumerate(labeled_rows)
            for start, end in row.windows or ()
            if is_invalid(start, end, row.duration or math.inf)
        )
        report.add_warning(key, [labeled_rows[index].qid for index in indices])
    report.counts["unreadable_times"] = len(annotations.timestamp_errors)
    if annotations.timestamp_errors:
        report.warnings.append(
            f"Rows with invalid timestamps: {len(annotations.timestamp_errors):,}. Training "
            "ignores timestamps; scoring rejects these rows."
            f"{_format_messages(annotations.timestamp_errors)}"
        )
    unlabeled_qids = [row.qid for row in annotations.rows if not row.windows]
    report.add_warning("unlabelled", unlabeled_qids if labeled_rows else ())


def _format_messages(messages: Sequence[str]) -> str:
    omitted_count = len(messages) - _MAX_LISTED_MESSAGES
    ellipsis_lines = [f"... and {omitted_count:,} more."] if omitted_count > 0 else []
    return "".join(
        f"\n  {message}" for message in (*messages[:_MAX_LISTED_MESSAGES], *ellipsis_lines)
    )


def _check_video_ids(report: ValidationReport, stream: Stream, videos: Iterable[str]) -> set[str]:
    """Report missing and ambiguous ids, and return the videos that `stream` contains."""
    name = stream.store.name
    videos_by_key: dict[str, list[str]] = defaultdict(list)
    missing_videos: list[str] = []
    errors = []
    for video in videos:
        try:
            key = stream.find_key(video)
        except InputError as error:
            errors.append(str(error))
        else:
            (missing_videos if key is None else videos_by_key[key]).append(video)
    errors += [
        f"{name}: {format_value(key)} is ambiguous, as it is the only match for each of "
        f"{format_examples(matches)}. Use one id per video, each with its own features."
        for key, matches in videos_by_key.items()
        if len(matches) > 1
    ]
    if missing_videos:
        report.errors.append(
            f"{name} lacks {pluralize_count(len(missing_videos), 'video')}: "
            f"{format_examples(missing_videos)}. {stream.get_missing_video_hint()}"
        )
    report.add_errors("Invalid video ids", errors)
    return {video for matches in videos_by_key.values() for video in matches}


def _check_features(
    report: ValidationReport, features: Features, videos: Sequence[str]
) -> Generator[tuple[str, Frames], None, dict[str, int]]:
    """Yield each valid video's id and frames, and return the videos' row counts."""
    available_videos = set.intersection(
        *(_check_video_ids(report, stream, videos) for stream in features.streams)
    )
    lengths, errors, truncated_videos, all_zero_videos = {}, [], [], []
    probes = [OrientationProbe() for _ in features.streams]
    for video in filter(available_videos.__contains__, videos):
        try:
            stream_arrays = [stream.read(video) for stream in features.streams]
            frames = features.concatenate_streams(video, stream_arrays)
        except InputError as error:
            errors.append(str(error))
            continue
        lengths[video] = len(frames)
        for probe, array in zip(probes, stream_arrays, strict=True):
            probe.add_video(array)
        yield video, frames
        if any(len(array) != lengths[video] for array in stream_arrays):
            truncated_videos.append(video)
        if not all(array[0].any() or array.any() for array in stream_arrays):
            all_zero_videos.append(video)
    report.add_errors("Videos with invalid features", errors)
    report.summary |= {
        "features": [stream.store.name for stream in features.streams],
        "widths": list(features.widths),
        "lengths": _summarize_values(list(lengths.values())),
    }
    report.add_warning("cut_streams", truncated_videos)
    report.add_warning("zero_features", all_zero_videos)
    for stream, probe in zip(features.streams, probes, strict=True):
        if warning := probe.get_warning(stream.store.name):
            report.warnings.append(warning)
        if stream.padding is not None:
            report.warnings.append(
                f"The videos of {stream.store.name} are padded to a common length. The padding "
                "rows are removed."
            )
    return lengths
