"""The cross-fitted teacher of `guided` and its label-free check, on synthetic data."""

import json
import random

import attrs
import pytest
import torch

from selftrain import Grounder, SelfTrainer, read_predictions, score
from selftrain.data.synthetic import create_demo_data
from selftrain_plugins.methods.guided_teachers import MatchingAccuracy

SMALL_DATASET, LABELED_DATASET = create_demo_data(train_videos=10, test_videos=100)
SHORT_RUN_OPTIONS = {
    "epochs": 1,
    "settings": {"student_epochs": 1, "teacher_epochs": 0},
    "quiet": True,
}


def shuffle_sentences(dataset, fraction):
    """Return the dataset with a fraction of its sentences permuted, and those rows' indices."""
    rows = list(dataset.annotations.rows)
    indices = random.Random(0).sample(range(len(rows)), round(fraction * len(rows)))
    sentences = [rows[index].sentence for index in indices]
    random.Random(1).shuffle(sentences)
    for index, sentence in zip(indices, sentences, strict=True):
        rows[index] = attrs.evolve(rows[index], sentence=sentence)
    return dataset.replace_rows(rows), indices


def test_standard_error_treats_a_video_as_one_cluster():
    accuracies = torch.tensor([1.0, 1.0, 0.0, 0.0, torch.nan])
    accuracy = MatchingAccuracy.from_rows(accuracies, torch.tensor([3, 3, 5, 5, 6]))
    # The clusters' residual sums are +1 and -1.
    assert attrs.astuple(accuracy) == pytest.approx((0.5, 2**0.5 / 4, 2))


@pytest.mark.parametrize(
    ("accuracy", "has_failed", "teacher_weight"),
    [
        (MatchingAccuracy(0.5, 0.01, 400), True, 0),
        (MatchingAccuracy(0.5, 0.03, 100), False, 0),
        (MatchingAccuracy(0.3, 0.01, 10), False, 0),
        (MatchingAccuracy(0.575, 0.01, 400), False, 0.5),
        (MatchingAccuracy(0.9, 0.01, 400), False, 1),
        (MatchingAccuracy(torch.nan, torch.nan, 0), False, 0),
    ],
)
def test_failure_and_teacher_weight_require_statistical_significance(
    accuracy, has_failed, teacher_weight
):
    assert (accuracy.has_failed, accuracy.teacher_weight) == (
        has_failed,
        pytest.approx(teacher_weight),
    )


def test_matched_pairs_pass_check_and_pseudo_labels_outperform_full_video_baseline(tmp_path):
    model = SelfTrainer("match", out=tmp_path, **SHORT_RUN_OPTIONS).fit(LABELED_DATASET)
    assert model.record["check"]["failure"] is None
    assert model.record["check"]["metrics"]["matching_accuracy"] > 0.7
    full_video_ious = [
        (row.windows[0][1] - row.windows[0][0]) / row.duration
        for row in LABELED_DATASET.annotations.rows
    ]
    pseudo_labels = read_predictions(tmp_path / "pseudo_labels.jsonl")
    assert score(pseudo_labels, LABELED_DATASET.annotations)["mIoU"] > 150 * sum(
        full_video_ious
    ) / len(LABELED_DATASET)
    control_model = SelfTrainer("match", recipe="control", **SHORT_RUN_OPTIONS).fit(LABELED_DATASET)
    assert (
        model.evaluate(LABELED_DATASET)["mIoU"] > (control_model.evaluate(LABELED_DATASET)["mIoU"])
    )


def test_shuffled_pairs_fail_and_the_saved_model_repeats_the_warning(tmp_path):
    dataset, _ = shuffle_sentences(create_demo_data(train_videos=300, test_videos=1)[0], 1)
    with pytest.warns(UserWarning, match="no relation between the sentences and their videos"):
        SelfTrainer("match", out=tmp_path, **SHORT_RUN_OPTIONS).fit(dataset)
    with pytest.warns(UserWarning, match="no relation"):
        Grounder.load(tmp_path).predict_dataset(SMALL_DATASET)


def test_mismatched_pairs_have_lower_weights(tmp_path):
    dataset, indices = shuffle_sentences(LABELED_DATASET, 0.3)
    SelfTrainer("match", out=tmp_path, **SHORT_RUN_OPTIONS).fit(dataset)
    lines = (tmp_path / "pseudo_labels.jsonl").read_text().splitlines()
    weights = torch.tensor([json.loads(line)["weight"] for line in lines])
    is_shuffled = torch.zeros(len(weights), dtype=torch.bool).index_fill(
        0, torch.tensor(indices), 1
    )
    assert (weights[~is_shuffled, None] > weights[is_shuffled]).float().mean() > 0.7


@pytest.mark.filterwarnings("error::UserWarning")
def test_few_videos_are_not_a_failure_even_when_shuffled():
    model = SelfTrainer("match", **SHORT_RUN_OPTIONS).fit(shuffle_sentences(SMALL_DATASET, 1)[0])
    assert model.record["check"]["failure"] is None


def test_continued_training_resets_weights_fitted_by_teacher():
    model = SelfTrainer("match", **SHORT_RUN_OPTIONS).fit(LABELED_DATASET)
    continued_model = SelfTrainer(model, recipe="backbone", epochs=1, quiet=True).fit(SMALL_DATASET)
    assert model.backbone.linear.words.any()
    assert not continued_model.backbone.linear.words.any()
    assert not continued_model.backbone.prior.fitted.any()
