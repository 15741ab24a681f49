"""Help output, and error messages for common usage errors."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from selftrain import __version__

ANNOTATIONS_CSV = "video,sentence\n7,a kite rises\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.txt").write_text(ANNOTATIONS_CSV)
    Path("videos").mkdir()
    Path("videos/7.mp4").write_bytes(b"frames")


def test_cli_prints_version_and_untruncated_command_summaries(cli):
    assert cli("--version").stdout == f"selftrain {__version__}\n"
    listing = " ".join(cli("-h").stdout.partition("Commands:")[2].split())
    assert "show predictions check" in listing
    assert "..." not in listing


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="requires triton")
def test_cli_exits_without_leak_report_after_importing_triton():
    """torch.optim and transformers import triton. Some commands also freeze objects at startup."""
    code = "import gc, triton; from selftrain.cli.app import main; gc.freeze(); main()"
    command = [sys.executable, "-c", code, "--version"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""


@pytest.mark.parametrize(
    ("output_path", "expected_message"),
    [
        ("videos/../rows.txt", "is an input"),
        ("videos", "is a directory"),
        ("predictions.CSV", "Use --out predictions.jsonl"),
    ],
)
def test_predict_rejects_invalid_output_path(cli, output_path, expected_message):
    data_options = ("--annotations", "rows.txt", "--features", "features.h5")
    result = cli("predict", "run", *data_options, "--out", output_path, "--overwrite")
    assert (result.status, expected_message in result.stderr) == (2, True)
    assert Path("rows.txt").read_text() == ANNOTATIONS_CSV


def test_resume_fails_when_directory_has_no_run(cli):
    result = cli("train", "--out", "rnu", "--resume")
    assert (result.status, "rnu contains no run to resume" in result.stderr) == (2, True)


def test_demo_writes_nothing_when_data_file_exists(cli):
    Path("videos/test.jsonl").write_text("existing")
    result = cli("demo", "--save-data", "videos")
    assert (result.status, "Choose another --save-data" in result.stderr) == (2, True)
    assert sorted(path.name for path in Path("videos").iterdir()) == ["7.mp4", "test.jsonl"]


@pytest.mark.parametrize("features", ["videos", "videos/7.mp4"])
def test_check_suggests_extract_when_features_are_videos(cli, features):
    result = cli("check", "--annotations", "rows.txt", "--features", features)
    assert (result.status, "selftrain extract" in result.stderr) == (2, True)


@pytest.mark.parametrize(("stored_id", "expects_hint"), [("007", True), ("008", False)])
def test_check_reports_leading_zeros_missing_from_video_id(cli, stored_id, expects_hint):
    np.savez("features.npz", **{stored_id: np.eye(3)})
    result = cli("check", "--annotations", "rows.txt", "--features", "features.npz")
    assert (result.status, "leading zeros" in result.stderr) == (2, expects_hint)
