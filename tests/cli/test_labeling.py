"""From a trained model, through the CSV of `select-rows`, to a fine-tuned model."""

import csv
import json
import random
from pathlib import Path

import attrs
import pytest

from selftrain import (
    Grounder,
    GroundingDataset,
    Moment,
    Prediction,
    SelfTrainer,
    finetune_model,
    read_annotations,
)
from selftrain.data.synthetic import write_demo_data
from selftrain.training.row_selection import format_labeling_csv, select_row_indices
from tests.manual import get_code_blocks, run_commands

DATA_OPTIONS = ("--features", "features.h5")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = write_demo_data(tmp_path_factory.mktemp("data"), train_videos=1, test_videos=8)
    # The training rows are the test rows without timestamps, so test.jsonl has their labels.
    dataset = GroundingDataset(directory / "test.jsonl", directory / "features.h5")
    unlabeled_records = [
        {"qid": row.qid, "vid": row.video, "query": row.sentence, "duration": row.duration}
        for row in dataset.annotations.rows
    ]
    (directory / "train.jsonl").write_text("\n".join(map(json.dumps, unlabeled_records)))
    train = GroundingDataset(unlabeled_records, directory / "features.h5")
    SelfTrainer("match", epochs=1, rounds=0, quiet=True).fit(train).save(directory / "run")
    return directory


@pytest.fixture(autouse=True)
def working_directory(data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(data_directory.copy(tmp_path / "data"))


@pytest.fixture
def csv_records(cli):
    """The rows of the CSV that the manual's first command writes."""
    run_commands(cli, get_code_blocks("docs/finetuning.md", "sh")[0])
    with Path("rows.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def set_true_windows(csv_records):
    windows = {str(row.qid): row.windows[0] for row in read_annotations("test.jsonl").rows}
    return [
        record | dict(zip(("start", "end"), windows[record["qid"]], strict=True))
        for record in csv_records
    ]


def write_labeling_csv(csv_records, encoding="utf-8", delimiter=","):
    with Path("rows.csv").open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(csv_records[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(csv_records)


def run_finetune(cli, out="finetuned"):
    return cli(
        "finetune", "run", "--annotations", "rows.csv", *DATA_OPTIONS, "--out", out, "--json"
    )


def test_documented_workflow_finetunes_trained_model(cli, csv_records):
    write_labeling_csv(set_true_windows(csv_records))
    finetune_result, evaluate_result = run_commands(
        cli, get_code_blocks("docs/finetuning.md", "sh")[1]
    )
    assert "95% confidence intervals" in finetune_result.stdout
    assert "not weakly supervised" in evaluate_result.stdout + evaluate_result.stderr
    expected, namespace = Grounder.load("finetuned").record["finetuning"], {}
    exec(get_code_blocks("docs/finetuning.md", "python")[0], namespace)
    assert namespace["model"].record["finetuning"] == expected
    arguments = ("finetuned", "--annotations", "test.jsonl", *DATA_OPTIONS)
    assert json.loads(cli("evaluate", *arguments, "--json", "--ordered").stdout)["finetuned"]
    assert "ranking score" not in cli("predict", *arguments, "--out", "p.jsonl").stderr
    assert "already contains a model" in run_finetune(cli).stderr


def test_spreadsheet_export_gives_same_gain_as_original_csv(cli, csv_records):
    csv_records = set_true_windows(csv_records)
    write_labeling_csv(csv_records)
    expected = json.loads(run_finetune(cli, "clean").stdout)
    for record in csv_records:
        record["start"] = f"0:{int(record['start'] // 60):02}:{record['start'] % 60:09.6f}"
        for name in ("start", "end", "video_duration"):
            record[name] = str(record[name]).replace(".", ",")
    write_labeling_csv([{"comment": "ok"} | record for record in csv_records], "utf-8-sig", ";")
    assert json.loads(run_finetune(cli).stdout)["gain"]["mIoU"] == pytest.approx(
        expected["gain"]["mIoU"], abs=1e-3
    )


def test_blank_and_unreviewed_rows_are_skipped(cli, csv_records):
    csv_records[1:11] = set_true_windows(csv_records[1:11])
    csv_records[3] |= {"start": "", "end": ""}
    write_labeling_csv(csv_records)
    result = run_finetune(cli)
    assert json.loads(result.stdout)["rows"] == 10
    for text in ("1 row without timestamps", "last 5 labeled rows", "count as confirmed: 1"):
        assert text in result.stderr


def test_unedited_file_warns(cli, csv_records):
    result = run_finetune(cli)
    assert "Every row of rows.csv equals the model's prediction" in result.stderr
    assert json.loads(result.stdout)["improved"] is False


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("00:05:00", "00:12:00", "enter seconds"),
        (9, 3, "expected start < end"),
        ("12. Mai", 20, "line 4"),
        (3, "", "lacks a start or an end"),
    ],
)
def test_invalid_time_is_an_error_and_writes_nothing(cli, csv_records, start, end, message):
    csv_records[2] |= {"start": start, "end": end}
    write_labeling_csv(csv_records)
    result = run_finetune(cli)
    assert (result.status, message in result.stderr, Path("finetuned").exists()) == (2, True, False)


def test_existing_csv_is_not_overwritten(cli):
    Path("rows.csv").write_text("labels")
    arguments = ("run", "--annotations", "train.jsonl", *DATA_OPTIONS, "--out", "rows.csv")
    assert cli("select-rows", *arguments).status == 2
    assert Path("rows.csv").read_text() == "labels"


def test_csv_round_trips_text_and_escapes_formulas():
    generator = random.Random(0)
    texts = ["-CP9gKR9GR4", "007", "1E234", "MAR1", "TRUE", "'80s", "=1+1", "a;=b", "1" * 16]
    texts += ["".join(generator.choices('=+-@,;"1Eé', k=5)) for _ in range(200)]
    predictions = [Prediction(f"{text}x", text, text, [Moment(1, 2, 0)]) for text in texts]
    content = format_labeling_csv(predictions, [9] * len(texts))
    Path("rows.csv").write_text(content, encoding="utf-8", newline="")
    rows = read_annotations("rows.csv").rows
    assert [attrs.astuple(row)[:3] for row in rows] == [
        (f"{expected_text}x", expected_text, expected_text) for expected_text in texts
    ]
    table = list(csv.reader(content.splitlines()))
    assert not any(cell.startswith(tuple("=+-@")) for cells in table for cell in cells)
    assert [cells[1] for cells in table[1:6]] == [f"'{text}" for text in texts[:5]]


def test_selection_covers_the_confidence_strata_with_distinct_new_videos():
    predictions = [
        Prediction(index, str(index % 20), "text", [Moment(0, 1, 0, index / 200)])
        for index in range(200)
    ]
    indices = select_row_indices(predictions, 10, seed=0, labeled_videos=map(str, range(10)))
    assert sorted(index // 20 for index in indices) == list(range(10))
    assert sorted(index % 20 for index in indices) == list(range(10, 20))
    assert sorted(select_row_indices(predictions, 500, seed=0)) == list(range(200))


@pytest.mark.parametrize("selecting_model", ["run", "first"])
@pytest.mark.parametrize("finetuning_model", ["run", "first"])
def test_unreviewed_rows_are_skipped_in_a_second_round(cli, selecting_model, finetuning_model):
    dataset = GroundingDataset("test.jsonl", "features.h5")
    final_window_records = [
        {"video": row.video, "sentence": row.sentence, "duration": row.duration}
        | {"start": row.duration - 3, "end": row.duration}
        for row in dataset.annotations.rows
    ]
    labeled_dataset = GroundingDataset(final_window_records, "features.h5")
    model = finetune_model(Grounder.load("run"), labeled_dataset, quiet=True)
    assert model.record["finetuning"]["improved"]
    model.save("first")
    options = ("--annotations", "train.jsonl", *DATA_OPTIONS, "--out", "rows.csv")
    cli("select-rows", selecting_model, *options)
    csv_records = list(csv.DictReader(Path("rows.csv").read_text("utf-8-sig").splitlines()))
    write_labeling_csv(
        [record | {"start": 1.5, "end": 2.5} for record in csv_records[:10]] + csv_records[10:]
    )
    options = ("--annotations", "rows.csv", *DATA_OPTIONS, "--out", "second", "--json")
    assert json.loads(cli("finetune", finetuning_model, *options).stdout)["rows"] == 10
