"""Smoke tests of benchmarks/results.py and papers.py, on synthetic features."""

import importlib
import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from selftrain.data.synthetic import write_demo_data

SENTENCES = ["a person opens the door.", "a person throws the box."]


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_results_benchmark_writes_part_and_reuses_runs(import_benchmark, tmp_path, capsys):
    directory = write_demo_data(tmp_path / "qvh-captions", train_videos=2, test_videos=2)
    (directory / "test.jsonl").rename(directory / "dev.jsonl")
    command = [
        str(tmp_path),
        str(tmp_path / "out"),
        "--seeds=1",
        "--set=epochs=1",
        "--set=rounds=0",
    ]
    main = import_benchmark("results").main
    assert main([*command, "--part", "match-qvh", "shared-words-qvh"]) == 0
    assert "| match | control |" in (tmp_path / "out/match-qvh.md").read_text(encoding="utf-8")
    assert "| sqrt | 2 | 0.0 |" in capsys.readouterr().out
    assert main([*command, "--part", "match-charades", "match-qvh"]) == 1  # its files are missing
    assert "3 runs, 3 already completed" in capsys.readouterr().err


@pytest.fixture
def papers_script_arguments(tmp_path):
    """Write synthetic files in the official formats, and return the arguments of papers.py."""
    rng, video_ids_by_split = np.random.default_rng(0), {"train": "AB", "test": "CD"}
    for name in ("charades-cpl", "activitynet"):
        (tmp_path / name).mkdir()
    for split, video_ids in video_ids_by_split.items():
        rows = [
            [video, 30.0, [5.0 * index, 20.0], SENTENCES[index]]
            for video in video_ids
            for index in (0, 1)
        ]
        (tmp_path / f"charades-cpl/{split}.json").write_text(json.dumps(rows))
        labels = {"duration": 80.0, "timestamps": [[0, 30], [30, 70]], "sentences": SENTENCES}
        path = tmp_path / f"activitynet/{split.replace('test', 'val_2')}.json"
        path.write_text(json.dumps({f"v_{video}": labels for video in video_ids}))
    with h5py.File(tmp_path / "i3d.hdf5", "w") as i3d, h5py.File(tmp_path / "c3d.hdf5", "w") as c3d:
        for video in "ABCD":
            i3d[video], c3d[f"v_{video}/c3d_features"] = (
                rng.random((9, 1024)),
                rng.random((40, 500)),
            )
    words = sorted({word for text in SENTENCES for word in re.findall(r"\w+", text)})
    lines = (" ".join([word, *map(str, rng.random(8))]) + "\n" for word in words)
    (tmp_path / "glove.txt").write_text("".join(lines))
    file_names = {"i3d": "i3d.hdf5", "c3d": "c3d.hdf5", "word-vectors": "glove.txt"}
    options = [f"--{key}={tmp_path / name}" for key, name in file_names.items()]
    return [str(tmp_path), str(tmp_path / "out"), *options]


def test_papers_benchmark_reports_measured_and_published_score_for_every_row(
    import_benchmark, papers_script_arguments, capsys
):
    assert import_benchmark("papers").main([*papers_script_arguments, "--smoke"]) == 0
    output = capsys.readouterr().out
    assert output.index("Estimate") < output.index("Table 1")
    published_scores = [
        row.scores for table in import_benchmark("published").TABLES for row in table.rows
    ]
    assert len(re.findall(r"\| \d+\.\d / ", output)) == sum(map(len, published_scores))
    assert re.search(
        r"CPL \+ Ours \| 1 \+ 1 rounds \| 8,000 \| val_2.json \(4\) .* / 41.02", output
    )
    assert "R1@0.1" in output
    assert "R5@0.7" in output


def test_papers_benchmark_rejects_test_file_with_unexpected_row_count(
    import_benchmark, papers_script_arguments, capsys
):
    assert import_benchmark("papers").main(papers_script_arguments) == 2
    assert "expected 3,158" in capsys.readouterr().err
