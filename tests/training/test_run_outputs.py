"""pseudo_labels.jsonl, and the result of a method's label-free check."""

import errno
import json
import os

import attrs
import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, WeightedRandomSampler

from selftrain import (
    Grounder,
    GroundingDataset,
    InputError,
    SelfTrainingMethod,
    Targets,
    TrainingCheck,
    compare,
    read_predictions,
    score,
)
from selftrain.data.synthetic import write_demo_data
from selftrain.training import pseudo_labels
from tests.toys import EventRecorder, Toy, create_toy_data, fit_toy_model, requires_fork
from tests.training.test_resuming import interrupt_run, resume_run

TRAIN, TEST = create_toy_data()
ROWS = [
    attrs.evolve(row, qid=f"q{index}", sentence="word " * index + "end", duration=40.0)
    for index, row in enumerate(TRAIN.annotations.rows)
]
WORD_COUNT_DATASET = TRAIN.replace_rows(ROWS)


@attrs.frozen
class WordCountTeacher(SelfTrainingMethod):
    """A row of n words gets the span (n / 40, 1.2), the weight n and the uncertainty 1 / n."""

    failure: str | None = None

    def compute_targets(self, context):
        word_counts = context.map_rows("student", lambda _, batch: batch.word_mask.sum(dim=1), ())
        spans = torch.stack([word_counts / 40, torch.full_like(word_counts, 1.2)], dim=1)
        return Targets(spans, 1 / word_counts, word_counts)

    def check_training(self, targets):
        return TrainingCheck({"max_weight": targets.weights.max()}, self.failure)


def read_pseudo_labels(directory):
    return list(map(json.loads, (directory / "pseudo_labels.jsonl").read_text().splitlines()))


def create_expected_pseudo_label(index):
    row, word_count = ROWS[index], index + 1
    return {
        "qid": row.qid,
        "query": row.sentence,
        "vid": row.video,
        "pred_relevant_windows": [[word_count, 40, word_count]],
        "duration": 40,
        "span_fractions": [word_count / 40, 1],
        "weight": word_count,
        "uncertainty": pytest.approx(1 / word_count, rel=1e-5),
    }


def test_pseudo_labels_are_scored_as_predictions(tmp_path):
    fit_toy_model(WORD_COUNT_DATASET, recipe=WordCountTeacher, out=tmp_path)
    path = tmp_path / "pseudo_labels.jsonl"
    assert read_pseudo_labels(tmp_path) == list(map(create_expected_pseudo_label, range(12)))
    assert [prediction.moments[0].start for prediction in read_predictions(path)] == [*range(1, 13)]
    labeled_rows = [attrs.evolve(row, windows=((index + 1, 40),)) for index, row in enumerate(ROWS)]
    assert score(path, TRAIN.replace_rows(labeled_rows).annotations)["mIoU"] == 100


ITEMS = [
    WORD_COUNT_DATASET[index] | {"qid": row.qid, "duration": 40} for index, row in enumerate(ROWS)
]


@pytest.mark.parametrize(
    ("data", "expected_indices"),
    [
        (Subset(WORD_COUNT_DATASET, [9, 2, 2, 5]), [9, 2, 5]),
        (DataLoader(WORD_COUNT_DATASET, 4, sampler=SubsetRandomSampler([9, 2, 5])), [9, 2, 5]),
        (
            DataLoader(WORD_COUNT_DATASET, 4, sampler=WeightedRandomSampler([0, 1, 0] * 4, 8)),
            [1, 4, 7, 10],
        ),
        (DataLoader(Subset(WORD_COUNT_DATASET, [9, 2, 5]), 4, collate_fn=list), [9, 2, 5]),
        (Subset(ITEMS, [9, 2, 5]), [9, 2, 5]),
    ],
)
def test_pseudo_labels_identify_rows_of_subset(tmp_path, data, expected_indices):
    fit_toy_model(data, recipe=WordCountTeacher, out=tmp_path)
    assert read_pseudo_labels(tmp_path) == list(map(create_expected_pseudo_label, expected_indices))


def test_item_without_qid_has_original_index(tmp_path):
    pairs = [(item["frames"], item["sentence"]) for item in ITEMS]
    fit_toy_model(
        Subset(Subset(pairs, range(2, 12)), [7, 0]), recipe=WordCountTeacher, out=tmp_path
    )
    assert [(line["qid"], line["weight"]) for line in read_pseudo_labels(tmp_path)] == [
        (9, 10),
        (2, 3),
    ]


def test_rows_without_duration_get_windows_on_resume(tmp_path):
    records = [{"qid": row.qid, "vid": row.video, "query": row.sentence} for row in ROWS]
    arrays = {row.video: WORD_COUNT_DATASET.frames(row.video) for row in ROWS}
    options, recorder = {"recipe": WordCountTeacher, "out": tmp_path}, EventRecorder()
    fit_toy_model(GroundingDataset(records, arrays), plugins=[recorder], **options)
    assert "12 of 12 rows have no duration" in recorder.get_events("message")[-1]["text"]
    missing_values = {"pred_relevant_windows": [], "duration": None}
    assert read_pseudo_labels(tmp_path)[3] == create_expected_pseudo_label(3) | missing_values
    assert read_predictions(tmp_path / "pseudo_labels.jsonl")[3].moments == ()
    data = GroundingDataset(records, arrays, durations=dict.fromkeys(arrays, 40))
    fit_toy_model(data, plugins=[EventRecorder()], resume=True, **options)
    assert read_pseudo_labels(tmp_path)[3] == create_expected_pseudo_label(3)


def test_pseudo_labels_are_preserved_after_interruption_and_failed_write(tmp_path, monkeypatch):
    def fail_after_first_record(*arguments):
        yield next(original_iterate_records(*arguments))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected_lines, original_iterate_records = (
        map(create_expected_pseudo_label, range(12)),
        pseudo_labels._iterate_records,
    )
    interrupt_run(tmp_path, 4, WORD_COUNT_DATASET, recipe=WordCountTeacher)
    assert (lines := read_pseudo_labels(tmp_path)) == list(expected_lines)
    with monkeypatch.context() as patch:
        patch.setattr(pseudo_labels, "_iterate_records", fail_after_first_record)
        with pytest.raises(InputError, match=r"pseudo_labels\.jsonl.*No space left"):
            resume_run(tmp_path, WORD_COUNT_DATASET, recipe=WordCountTeacher)
    assert read_pseudo_labels(tmp_path) == lines
    (tmp_path / "pseudo_labels.jsonl").unlink()
    resume_run(tmp_path, WORD_COUNT_DATASET, recipe=WordCountTeacher)
    assert read_pseudo_labels(tmp_path) == lines


@requires_fork
def test_pseudo_labels_cover_rows_of_all_ranks(run_two_ranks, tmp_path):
    run_two_ranks(
        lambda _: (
            fit_toy_model(WORD_COUNT_DATASET, recipe=WordCountTeacher, out=tmp_path / "run").record
        )
    )
    assert read_pseudo_labels(tmp_path / "run") == list(
        map(create_expected_pseudo_label, range(12))
    )


def test_run_without_targets_writes_no_pseudo_labels_and_overwrites_none(tmp_path):
    assert "check" not in fit_toy_model(recipe="control", out=tmp_path / "run").record
    assert not (tmp_path / "run/pseudo_labels.jsonl").exists()
    (tmp_path / "pseudo_labels.jsonl").write_text("user content")
    with pytest.raises(InputError, match=r"pseudo_labels\.jsonl exists"):
        fit_toy_model(out=tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_failed_check_warns_after_saving_and_is_replaced_by_continued_training(tmp_path):
    with pytest.raises(UserWarning, match="No signal"):
        fit_toy_model(
            WORD_COUNT_DATASET, recipe=WordCountTeacher(failure="No signal."), out=tmp_path
        )
    model = Grounder.load(tmp_path, Toy)
    assert model.record["check"] == {"metrics": {"max_weight": 12}, "failure": "No signal."}
    continued_model = fit_toy_model(WORD_COUNT_DATASET, backbone=model, recipe=WordCountTeacher)
    assert continued_model.record["check"]["failure"] is None
    assert "check" not in fit_toy_model(WORD_COUNT_DATASET, backbone=model, rounds=0).record


def test_failed_check_exits_with_status_1(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=4, test_videos=1))
    command = ["train", "--train", "train.jsonl", "--features", "features.h5", "--epochs", 1]
    command += ["--recipe", f"{__name__}:WordCountTeacher", "--set", "student_epochs=1"]
    assert cli(*command, "--out", "passed").status == 0
    for resume_option in ((), ("--resume",)):
        result = cli(*command, "--out", "failed", "--set", "failure=No signal.", *resume_option)
        assert result.status == 1
        assert result.stderr.count("No signal.") == 1
        assert "failed its label-free check" in result.stderr
    assert Grounder.load("failed").record["check"]["failure"] == "No signal."


def test_comparison_scores_run_with_failed_check(tmp_path):
    with pytest.warns(UserWarning, match="No signal"):
        compare(
            WORD_COUNT_DATASET,
            TEST,
            tmp_path,
            backbones=[Toy],
            recipes=[WordCountTeacher(failure="No signal.")],
            seeds=1,
            epochs=1,
            rounds=1,
            quiet=True,
        )
    assert len(list(tmp_path.rglob("*wordcount*/scores-*.json"))) == 1
    assert not list(tmp_path.rglob("error.txt"))
