"""Compare the vectorized metrics with per-row reference implementations."""

import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain import Convention, Moment, Prediction, Row, score
from selftrain.io.rows import Annotations


def score_cases(cases, **convention):
    """Score (predicted triples, labeled windows) pairs, in videos of 10 seconds."""
    rows = [Row(qid, "v", "s", 10.0, tuple(labels)) for qid, (_, labels) in enumerate(cases)]
    predictions = [
        Prediction(qid, "v", "s", [Moment(*window) for window in predicted_windows])
        for qid, (predicted_windows, _) in enumerate(cases)
    ]
    # From plain rows, a reader could take the duration for the length of a label.
    annotations = Annotations(tuple(rows), "rows", "records")
    return score(predictions[::-1], annotations, Convention(**convention))


def compute_reference_iou(window, other_window):
    intersection = min(window[1], other_window[1]) - max(window[0], other_window[0])
    return (
        intersection / (window[1] - window[0] + other_window[1] - other_window[0] - intersection)
        if intersection > 0
        else 0
    )


def apply_reference_nms(predicted_windows, threshold):
    selected_windows = []
    for window in sorted(predicted_windows, key=lambda window: -window[2]):
        if all(
            compute_reference_iou(window, selected_window) <= threshold
            for selected_window in selected_windows
        ):
            selected_windows.append(window)
    return selected_windows


def compute_reference_ap(predicted_windows, labels, is_hit):
    unmatched_labels, precisions, hits = list(labels), [], []
    for rank, window in enumerate(sorted(predicted_windows[:10], key=lambda window: -window[2]), 1):
        best_index = max(
            reversed(range(len(unmatched_labels))),
            key=lambda index: compute_reference_iou(window, unmatched_labels[index]),
            default=-1,
        )
        hits.append(
            best_index >= 0 and is_hit(compute_reference_iou(window, unmatched_labels[best_index]))
        )
        if hits[-1]:
            del unmatched_labels[best_index]
        precisions.append(sum(hits) / rank)
    return sum(
        max(precisions[position:]) for position, was_hit in enumerate(hits) if was_hit
    ) / len(labels)


# Small integers, so that ties, empty and reversed windows are common and exact.
time_strategy = st.integers(-1, 12)
prediction_strategy = st.lists(
    st.tuples(time_strategy, time_strategy, st.integers(0, 3)), max_size=14
)
cases_strategy = st.lists(
    st.tuples(
        prediction_strategy,
        st.lists(st.tuples(time_strategy, time_strategy), min_size=1, max_size=4),
    ),
    min_size=1,
    max_size=5,
)


@given(
    cases_strategy, st.booleans(), st.booleans(), st.booleans(), st.sampled_from([None, 0, 0.5, 1])
)
def test_every_convention_matches_reference_implementation(
    cases, strict, clip_labels, clip_predictions, nms
):
    def clip_windows(windows):
        return [
            (*(min(max(time, 0), 10) for time in window[:2]), *window[2:]) for window in windows
        ]

    def create_iou_predicate(threshold):
        return lambda iou: iou > threshold if strict else iou >= threshold

    scores = score_cases(
        cases, strict=strict, clip_labels=clip_labels, clip_predictions=clip_predictions, nms=nms
    )

    cases = [
        (
            clip_windows(predicted_windows) if clip_predictions else predicted_windows,
            clip_windows(labels) if clip_labels else labels,
        )
        for predicted_windows, labels in cases
    ]
    cases = [
        (predicted_windows if nms is None else apply_reference_nms(predicted_windows, nms), labels)
        for predicted_windows, labels in cases
    ]
    ious = [
        [
            max(compute_reference_iou(window, label) for label in labels)
            for window in predicted_windows
        ]
        for predicted_windows, labels in cases
    ]
    assert scores.ious.tolist() == [row_ious[0] if row_ious else 0 for row_ious in ious]
    for rank in (1, 5):
        for threshold in (0.1, 0.3, 0.5, 0.7):
            recall = statistics.fmean(
                any(map(create_iou_predicate(threshold), row_ious[:rank])) for row_ious in ious
            )
            assert scores[f"R{rank}@{threshold}"] == pytest.approx(100 * recall)
    average_precisions = [
        compute_reference_ap(predicted_windows, labels, create_iou_predicate(percent / 100))
        for predicted_windows, labels in cases
        for percent in range(50, 100, 5)
    ]
    assert scores["mAP"] == pytest.approx(100 * statistics.fmean(average_precisions))


def test_iou_equal_to_threshold_is_hit_unless_strict():
    half_overlap_cases = [([(0, 2, 1)], [(0, 4)])]

    assert (
        score_cases(half_overlap_cases)["R1@0.5"],
        score_cases(half_overlap_cases, strict=True)["R1@0.5"],
    ) == (100, 0)


def test_recall_uses_list_order_and_map_uses_score_order():
    # By score: a hit, its duplicate, a miss, a hit. Precision is 1 and then 2/4, over 3 labels.
    predicted_windows = [(8, 9, 0.5), (0, 2, 0.9), (0, 2, 0.8), (4, 6, 0.1)]

    scores = score_cases([(predicted_windows, [(0, 2), (4, 6), (9, 10)])])

    assert (scores["R1@0.5"], scores["R5@0.5"], scores["mIoU"]) == (0, 100, 0)
    assert scores["mAP"] == pytest.approx(100 * (1 + 2 / 4) / 3)


def test_reversed_windows_are_misses_and_are_counted():
    scores = score_cases([([(2, 6, 1)], [(6, 2)]), ([(6, 2, 1)], [(2, 6)]), ([], [(2, 12)])])

    assert set(scores.values.values()) == {0}
    assert [note.endswith(": 1.") for note in scores.notes] == [True] * 4 + [False]
    assert "R5 equals" in scores.notes[-1]
