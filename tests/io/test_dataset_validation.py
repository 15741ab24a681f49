import json
import subprocess
import sys

import numpy as np
import pytest

from selftrain.io.dataset_validation import validate_dataset

CSV_WITH_WARNINGS = """qid,video,sentence,start,end,duration
0,a,a person sits,9,3,10
1,a,a person sits,9,3,10
2,a,a person stands up,-1,11,10
3,b,…,soon,4,
3,b,a door,,,
5,c,a door,1,2,5
6,c,a window,1,2,6
"""


def test_check_counts_warnings_and_exits_with_status_0(cli, write_file):
    result = cli("check", "--annotations", write_file(CSV_WITH_WARNINGS), "--json")

    report = json.loads(result.stdout)
    assert result.status == 0
    assert (report["rows"], report["videos"], report["labelled_rows"]) == (7, 3, 5)
    assert report["words"] == {"min": 1, "median": 2, "max": 4}
    assert report["counts"] == {
        "repeated_rows": 1,
        "repeated_qids": 1,
        "conflicting_durations": 1,
        "no_words": 1,
        "reversed": 2,
        "overrun": 1,
        "negative_start": 1,
        "unreadable_times": 1,
        "unlabelled": 2,
        "missing_duration": 1,
    }
    assert len(report["notes"]) == len(report["counts"])


def test_check_reports_all_feature_errors(cli, write_file, write_store):
    valid_frames = np.ones((4, 3))
    arrays = {
        "a": valid_frames,
        "b": valid_frames[:2],
        "wide": valid_frames.T,
        "nan": valid_frames * np.nan,
        "zero": 0 * valid_frames,
    }
    features = write_store("flat", arrays | {"v_c": valid_frames, "c.avi": valid_frames})
    videos = [*arrays, "b.mp4", "c", *(f"missing{index}" for index in range(5))]
    annotations_path = write_file(
        "video,sentence\n" + "".join(f"{video},a door\n" for video in videos)
    )

    result = cli("check", "--annotations", annotations_path, "--features", features, "--json")

    report = json.loads(result.stdout)
    assert result.status == 2
    assert (report["widths"], report["lengths"]) == ([3], {"min": 2, "median": 2, "max": 4})
    assert report["counts"]["zero_features"] == 1
    for text in (
        "lacks 5 videos: 'missing0', 'missing1', 'missing2' and 2 more",
        "'c' is ambiguous",
        "the only match for each of 'b', 'b.mp4'",
        "'wide' has feature dimension 4",
        "'nan' contains nan",
    ):
        assert text in result.stderr


def test_truncated_streams_are_counted():
    streams = [{"a": np.ones((9, 2)), "b": np.ones((9, 2))}, dict.fromkeys("ab", np.ones((9, 1)))]
    streams[1]["b"] = np.ones((8, 1))

    report = validate_dataset([("a", "x"), ("b", "y")], streams, seconds_per_feature=2)

    assert (report.errors, report.counts["cut_streams"]) == ([], 1)
    assert report.counts["missing_duration"] == 0


def test_check_escapes_terminal_control_sequences(cli, write_file):
    result = cli("check", "--annotations", write_file("video,text,\x1b[2J\n[red]\x1b[2J,b,c\n"))

    assert "[red]" in result.stdout
    assert "\x1b" not in result.stdout


def test_train_reports_same_errors_as_check(cli, write_file, write_store, tmp_path):
    features = write_store("flat", {"a": np.ones((4, 3))})
    annotations_path = write_file("video,sentence\na,one\nb,two\n")

    check_result = cli("check", "--annotations", annotations_path, "--features", features)
    train_result = cli(
        "train", "--train", annotations_path, "--features", features, "--out", tmp_path / "run"
    )

    assert (check_result.status, train_result.status) == (2, 2)
    assert check_result.stderr in train_result.stderr


def test_check_and_score_do_not_import_torch(write_file, write_store):
    annotations_path = write_file("a 1 2##one\n")
    predictions = write_file('{"qid": 0, "pred_relevant_windows": [[1, 2, 1]]}', "predictions")
    commands = [
        [
            "check",
            "--annotations",
            str(annotations_path),
            "--features",
            str(write_store("npy", {"a": np.eye(2)})),
        ],
        ["score", str(predictions), "--annotations", str(annotations_path)],
    ]
    program = (
        "import sys; from selftrain.cli.app import app\n"
        f"for command in {commands}: app(command, standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )

    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("name", "layout", "row_count", "overrun_count", "reversed_count"),
    [
        ("charades/charades_sta_train.txt", "charades", 12_408, 1_805, 4),
        ("charades/charades_sta_test.txt", "charades", 3_720, 562, 0),
        ("charades-cpl/train.json", "cpl", 10_602, 0, 0),
        ("charades-cpl/test.json", "cpl", 3_158, 0, 0),
        ("charades-cd/charades_test_ood.json", "charades-cd", 3_375, None, 0),
        ("activitynet/train.json", "activitynet", 37_421, 261, 4),
        ("activitynet/val_2.json", "activitynet", 17_031, 111, 0),
        ("tacos/test.json", "tacos", 4_001, 5, 0),
        ("qvhighlights/highlight_val_release.jsonl", "jsonl", 1_550, 0, 0),
        ("qvhighlights/highlight_test_release.jsonl", "jsonl", 1_542, 0, 0),
    ],
)
def test_published_files_have_expected_row_and_warning_counts(
    real_data_directory, name, layout, row_count, overrun_count, reversed_count
):
    directory = real_data_directory / "annotations"
    durations = sorted(directory.glob("charades/*.csv")) if layout == "charades" else None

    report = validate_dataset(directory / name, durations=durations)

    assert (report.summary["layout"], report.summary["rows"]) == (layout, row_count)
    assert overrun_count in (None, report.counts["overrun"])
    assert report.counts["reversed"] == reversed_count
    assert report.counts["missing_duration"] == report.counts["unreadable_times"] == 0
