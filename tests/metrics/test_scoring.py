import json
from importlib.metadata import EntryPoint

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selftrain import (
    Convention,
    InputError,
    Moment,
    PluginError,
    Prediction,
    Row,
    read_annotations,
    read_predictions,
    score,
    write_predictions,
)
from selftrain.utils import registry

ROWS = [Row(0, "a", "one", 10, ((0, 4),)), Row(1, "b", "two", 10, ((6, 14),))]


def create_prediction_record(qid, windows=((0, 4, 1),), **extra_fields):
    return {"qid": qid, "pred_relevant_windows": list(windows), **extra_fields}


@pytest.fixture
def score_arguments(tmp_path):
    """The arguments that score one exact window, and one with IoU 1/2 unless it is clipped."""
    (tmp_path / "rows.txt").write_text("a 0 4##one\nb 6 14##two\n")
    (tmp_path / "lengths.csv").write_text("id,length\na,10\nb,10\n")
    prediction_records = [
        create_prediction_record(1, [[6, 10, 0.5]]),
        create_prediction_record(0, [[0, 4]]),
    ]
    (tmp_path / "predictions.jsonl").write_text("\n".join(map(json.dumps, prediction_records)))
    return ["score", tmp_path / "predictions.jsonl", "--annotations", tmp_path / "rows.txt"]


def test_result_includes_files_row_count_and_convention(cli, score_arguments):
    result = json.loads(cli(*score_arguments, "--json").stdout)
    text_output = cli(*score_arguments, "--strict", "--nms", 0.45).stdout

    assert (result["R1@0.5"], result["R1@0.7"], result["mIoU"], result["rows"]) == (100, 50, 75, 2)
    assert (result["predictions"], result["annotations"]) == (
        str(score_arguments[1]),
        str(score_arguments[3]),
    )
    assert "IoU >= threshold" in result["convention"]
    for text in ("rows.txt, 2 rows", "IoU > threshold", "NMS at 0.45", "75.00"):
        assert text in text_output


def test_clipping_requires_durations(cli, score_arguments, tmp_path):
    rejected_result = cli(*score_arguments, "--clip-labels")
    clipped_result = cli(
        *score_arguments, "--clip-labels", "--durations", tmp_path / "lengths.csv", "--json"
    )

    assert (rejected_result.status, "--durations" in rejected_result.stderr) == (2, True)
    assert json.loads(clipped_result.stdout)["mIoU"] == 100


@pytest.mark.parametrize(
    ("prediction_records", "message"),
    [
        ([], "2 missing"),
        ([create_prediction_record(0)], r"1 missing \(qid 1\)"),
        (
            [create_prediction_record(0), create_prediction_record(1), create_prediction_record(2)],
            r"1 extra \(qid 2\)",
        ),
        (
            [create_prediction_record(0), create_prediction_record(1), create_prediction_record(1)],
            r"1 repeated \(qid 1\)",
        ),
        ([create_prediction_record("0"), create_prediction_record("1")], "type matters"),
        ([create_prediction_record(0), create_prediction_record(True)], "True is not a qid"),
        (
            [create_prediction_record(0, vid="v_a.mp4"), create_prediction_record(1, vid="c")],
            "the video 'c' for the qid 1",
        ),
        (
            [create_prediction_record(0), create_prediction_record(1, [[0, float("nan"), 1]])],
            "is not a window",
        ),
        (
            [create_prediction_record(0), create_prediction_record(1, [[0, 10**400, 1]])],
            "is not a window",
        ),
        (
            [create_prediction_record(0), create_prediction_record(1, [["0", 1, 1]])],
            "is not a window",
        ),
        ([create_prediction_record(0), create_prediction_record(1, [0, 1, 1])], "is not a window"),
        (
            [create_prediction_record(0), create_prediction_record(1, pred_confidences=[1, 1])],
            "one finite number for each",
        ),
        ([create_prediction_record(0), {"qid": 1}], "is not a prediction"),
    ],
)
def test_predictions_must_match_the_rows_one_to_one(prediction_records, message):
    with pytest.raises(InputError, match=message):
        score(prediction_records, ROWS)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a", "one"), ("b", "two")], "has no labels, so it cannot be scored"),
        ([ROWS[0], ("b", "two")], r"no labels for 1 row \(qid 1\)"),
        ([ROWS[0], {"vid": "b", "query": "two", "start": 1, "end": "?!"}], "record 1: '.!' is not"),
        ([ROWS[0], ROWS[0]], "repeats the qid 0"),
    ],
)
def test_scoring_rejects_invalid_rows_instead_of_dropping_them(rows, message):
    with pytest.raises(InputError, match=message):
        score([create_prediction_record(0), create_prediction_record(1)], rows)


def get_last_label_end(predictions, rows):
    return max(row.windows[0][1] for row in rows)


def test_installed_metric_runs_only_when_named(cli, score_arguments, monkeypatch):
    entry_point = EntryPoint(
        "metric.last", f"{__name__}:get_last_label_end", registry.ENTRY_POINT_GROUP
    )
    extension = registry.Extension("metric", "last", "third-party", "1", entry_point)
    monkeypatch.setattr(registry, "list_extensions", lambda: (extension,))

    assert "last" not in json.loads(cli(*score_arguments, "--json").stdout)
    assert json.loads(cli(*score_arguments, "--json", "--metric", "last").stdout)["last"] == 14
    assert cli(*score_arguments, "--metric", "missing").status == 2


def test_custom_metric_receives_matched_rows_with_convention_applied():
    def get_confidences(predictions, rows):
        return {prediction.video: prediction.moments[0].confidence for prediction in predictions}

    prediction_records = [
        create_prediction_record(1, pred_confidences=[0.7]),
        create_prediction_record(0, [[2, 3, 0], [1, 3, 1]], pred_confidences=[0, 0.1]),
    ]

    scores = score(
        prediction_records,
        ROWS,
        Convention(clip_labels=True, nms=0.4),
        [get_last_label_end, get_confidences],
    )

    assert (scores["get_last_label_end"], scores["a"], scores["b"]) == (10, 0.1, 0.7)


@pytest.mark.parametrize("metric_output", [{"mIoU": 100}, {"rows": 1}, float("nan"), None])
def test_custom_metric_with_reserved_key_or_invalid_value_is_rejected(metric_output):
    with pytest.raises(PluginError):
        score(
            [create_prediction_record(0), create_prediction_record(1)],
            ROWS,
            metrics=[lambda predictions, rows: metric_output],
        )


float_strategy = st.floats(-1e6, 1e6)
moments_strategy = st.lists(
    st.builds(Moment, float_strategy, float_strategy, float_strategy, st.floats(0, 1)), max_size=3
)


@given(
    st.lists(
        st.builds(Prediction, st.integers() | st.text(), st.text(), st.text(), moments_strategy)
    )
)
def test_predictions_round_trip_as_triples(tmp_path_factory, predictions):
    path = tmp_path_factory.getbasetemp() / "predictions.jsonl"

    write_predictions(path, predictions)

    assert read_predictions(path) == predictions
    for text in path.read_text().splitlines():
        assert {len(window) for window in json.loads(text)["pred_relevant_windows"]} <= {3}


def test_json_array_is_rejected(tmp_path):
    (tmp_path / "array.json").write_text(
        json.dumps([create_prediction_record(0), create_prediction_record(1)], indent=1)
    )

    with pytest.raises(InputError, match="line 1: got a JSON array"):
        score(tmp_path / "array.json", ROWS)


def test_failed_write_preserves_existing_file(tmp_path):
    path = tmp_path / "predictions.jsonl"
    path.write_text("old")

    with pytest.raises(InputError, match="qid 0"):
        write_predictions(path, [Prediction(0, "a", "one", [Moment(0, float("nan"), 1, 1)])])

    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("options", "expected_metrics"),
    [([], {"R1@0.5": 53.94, "R1@0.7": 34.84, "mAP": 32.20}), (["--strict"], {"R1@0.5": 51.48})],
)
def test_moment_detr_scores_match_published_qvhighlights_metrics(
    cli, real_data_directory, options, expected_metrics
):
    predictions_path = real_data_directory / "predictions/qvhighlights-val-moment-detr.jsonl"
    annotations_path = real_data_directory / "annotations/qvhighlights/highlight_val_release.jsonl"

    result = json.loads(
        cli("score", predictions_path, "--annotations", annotations_path, "--json", *options).stdout
    )

    assert {name: result[name] for name in expected_metrics} == expected_metrics


@pytest.mark.parametrize(
    ("options", "expected_metrics"),
    [([], [41.88, 26.24, 10.81, 26.92]), (["--clip-labels"], [41.37, 25.67, 9.95, 26.59])],
)
def test_moment_detr_scores_match_expected_charades_metrics(
    cli, real_data_directory, options, expected_metrics
):
    directory = real_data_directory / "annotations/charades"
    file_arguments = [real_data_directory / "predictions/charades-test-moment-detr.jsonl"]
    file_arguments += ["--annotations", directory / "charades_sta_test.txt"]
    file_arguments += ["--durations", directory / "Charades_v1_test.csv"]

    result = json.loads(cli("score", *file_arguments, "--json", *options).stdout)

    assert [result[name] for name in ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")] == expected_metrics


TWO_ROWS = [
    {"video": "a", "sentence": "A man opens the door.", "start": 0, "end": 4},
    {"video": "a", "sentence": "A man closes the door.", "start": 6, "end": 9},
]


def create_perfect_predictions(rows, rewrite_query=str, window_count=1):
    return [
        {
            "qid": index,
            "query": rewrite_query(row["sentence"]),
            "pred_relevant_windows": [[row["start"], row["end"], 1]] * window_count,
        }
        for index, row in enumerate(rows)
    ]


def test_rows_reordered_or_replaced_after_prediction_are_rejected():
    with pytest.raises(InputError, match=r"'A man opens the door\.' for the qid 0.*reordered"):
        score(create_perfect_predictions(TWO_ROWS), TWO_ROWS[::-1])
    with pytest.raises(InputError, match="'two dogs bark' for the qid 0"):
        score(create_perfect_predictions(TWO_ROWS, lambda _: "two dogs bark"), TWO_ROWS)


@pytest.mark.parametrize(
    "rewrite_query",
    [lambda query: query.lower().replace(".", " ."), lambda query: query.replace("man", "mann")],
)
def test_tokenized_or_respelled_queries_are_accepted(rewrite_query):
    assert score(create_perfect_predictions(TWO_ROWS, rewrite_query), TWO_ROWS)["mIoU"] == 100


def test_recall_at_5_from_fewer_windows_has_a_warning():
    (warning,) = score(create_perfect_predictions(TWO_ROWS), TWO_ROWS).notes

    assert "more than 1 predicted window, so R5 equals R1" in warning
    assert score(create_perfect_predictions(TWO_ROWS, window_count=5), TWO_ROWS).notes == ()


def test_subset_without_the_invalid_rows_is_scored():
    annotations = read_annotations([ROWS[0], Row(1, "b", "two", 10, (("soon", 14),))])
    valid_subset = attrs.evolve(annotations, rows=annotations.rows[:1])

    assert score([create_prediction_record(0)], valid_subset)["mIoU"] == 100
    with pytest.raises(InputError, match="'soon' is not a time"):
        score([create_prediction_record(0), create_prediction_record(1)], annotations)


def test_custom_metric_receives_presence():
    def get_presences(predictions, rows):
        return {prediction.video: prediction.moments[-1].presence for prediction in predictions}

    prediction_records = [
        create_prediction_record(1, [[2, 3, 1], [1, 3, 0]], pred_presence=0.2),
        create_prediction_record(0, pred_presence=0.9),
    ]

    scores = score(prediction_records, ROWS, metrics=[get_presences])

    assert (scores["a"], scores["b"]) == (0.9, 0.2)
