"""Run the examples of docs/data.md verbatim."""

import numpy as np
import torch

from selftrain import Grounder, GroundingDataset, read_annotations, read_predictions
from selftrain.io.annotations import LAYOUTS, fields
from tests.manual import get_code_blocks, read_page, run_commands

PAGE = "docs/data.md"


def test_quickstart_trains_and_saves_model_in_ten_lines(cli, write_store, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    arrays = {"00412": rng.normal(size=(31, 8)), "00413": rng.normal(size=(65, 8))}
    write_store("flat", arrays, "features.h5")
    (tmp_path / "clips.csv").write_text(get_code_blocks(PAGE, "csv")[0])
    monkeypatch.chdir(tmp_path)
    namespace = {}

    exec(get_code_blocks(PAGE, "python")[0], namespace)

    assert len(get_code_blocks(PAGE, "python")[0].splitlines()) <= 10
    assert 0 <= namespace["top_moment"].start < namespace["top_moment"].end <= 31.2
    assert (
        Grounder.load("model").predict(arrays["00412"], "he pours", 31.2)[0]
        == namespace["top_moment"]
    )
    run_commands(cli, get_code_blocks(PAGE, "sh")[0])
    assert [prediction.video for prediction in read_predictions("predictions.jsonl")] == list(
        arrays
    )


def test_python_records_and_custom_reader_examples_run(tmp_path):
    namespace = {"GroundingDataset": GroundingDataset, "array": np.eye(4), "tensor": torch.eye(4)}
    for code in get_code_blocks(PAGE, "python")[1:]:
        exec(code, namespace)
    assert namespace["dataset"].duration(1) == 12.5

    (path := tmp_path / "arrows.txt").write_text("a -> a kite rises\n")
    (row,) = read_annotations(path, layout=namespace["read_arrows"]).rows
    assert (row.video, row.sentence) == ("a", "a kite rises")


def test_every_layout_and_column_name_is_listed():
    for layout in LAYOUTS:
        assert f"`{layout}`" in read_page(PAGE)
    for groups in fields.FIELD_NAMES.values():
        assert "; ".join(
            ", ".join(f"`{name}`" for name in group.split()) for group in groups
        ) in read_page(PAGE)
