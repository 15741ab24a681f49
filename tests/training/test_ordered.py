"""`ordered=True`: the run record, validation, and the row order passed to a method."""

import pytest
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from selftrain import Grounder
from selftrain.data.synthetic import write_demo_data
from tests.toys import EventRecorder, create_toy_data, fit_toy_model, requires_fork
from tests.training.test_run_outputs import (
    WORD_COUNT_DATASET,
    WordCountTeacher,
    create_expected_pseudo_label,
    read_pseudo_labels,
)

TRAIN, TEST = create_toy_data()


def assert_validation_uses_ordered_decoding():
    """Validation must equal `evaluate(ordered=True)`, and differ from independent decoding."""
    model = fit_toy_model(TRAIN, TEST, backbone="match", rounds=0, ordered=True)
    validation_scores = model.record["validation"]
    assert validation_scores == pytest.approx(model.evaluate(TEST, ordered=True).values, abs=1e-3)
    assert validation_scores != pytest.approx(model.evaluate(TEST).values, abs=1e-3)
    return validation_scores


def test_validation_decodes_in_order():
    assert_validation_uses_ordered_decoding()


@requires_fork
def test_ordered_validation_does_not_split_videos_across_ranks(run_two_ranks):
    rank_0_scores, rank_1_scores = run_two_ranks(
        lambda _: assert_validation_uses_ordered_decoding()
    )
    assert rank_0_scores == rank_1_scores


def test_row_indices_follow_dataset_order_despite_sampler(tmp_path):
    loader = DataLoader(WORD_COUNT_DATASET, 4, sampler=SubsetRandomSampler([9, 2, 5]))
    fit_toy_model(loader, recipe=WordCountTeacher, out=tmp_path, ordered=True)
    assert read_pseudo_labels(tmp_path) == list(map(create_expected_pseudo_label, [2, 5, 9]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_shuffled_subset_warns():
    fit_toy_model(Subset(WORD_COUNT_DATASET, [2, 5, 9]), rounds=0, ordered=True)
    with pytest.warns(UserWarning, match="not ascending"):
        fit_toy_model(DataLoader(Subset(WORD_COUNT_DATASET, [9, 2, 5]), 4), rounds=0, ordered=True)


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"rounds": 0}, "no self-training rounds"),
        ({"data": TRAIN.select_rows([0, 2, 4])}, "no training video has more than one sentence"),
        ({"rounds": 0, "validation": TEST}, None),
        ({"recipe": WordCountTeacher}, None),
    ],
)
def test_ordered_is_reported_if_it_has_no_effect(options, expected_reason):
    recorder = EventRecorder()
    fit_toy_model(ordered=True, plugins=[recorder], **options)
    messages = [event["text"] for event in recorder.get_events("message")]
    no_effect_messages = [text for text in messages if text.startswith("ordered has no effect")]
    assert [expected_reason in text for text in no_effect_messages] == (
        [True] if expected_reason else []
    )


def test_ordered_is_recorded_and_must_match_on_resume(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=4, test_videos=1))
    command = ["train", "--train", "train.jsonl", "--features", "features.h5", "--out", "run"]
    command += ["--epochs", 1, "--rounds", 0]
    assert cli(*command, "--ordered").status == 0
    assert cli("train", "--out", "run", "--resume").status == 0
    assert Grounder.load("run").record["ordered"] is True
    assert "ordered was True and is now False" in cli(*command, "--resume").stderr
