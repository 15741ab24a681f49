"""`finetune_model`, on a backbone whose errors are known."""

import copy
import pickle

import attrs
import numpy as np
import pytest
import torch
from torch import nn

from selftrain import (
    Grounder,
    GroundingDataset,
    InputError,
    Inputs,
    Proposals,
    compare,
    finetune_model,
)
from selftrain.core.span_head import _average_curve_over_spans
from selftrain.data.provenance import FINETUNED_WARNING
from selftrain.data.synthetic import create_demo_data
from selftrain.training.finetuning import _assign_folds
from selftrain.training.head_fitting import fit_calibration
from tests.toys import EventRecorder, Toy, create_toy_data, fit_toy_model, has_equal_weights


class MarkedFramesBackbone(nn.Module):
    """Proposes the frames whose first channel is 1, with confidence 1."""

    def inputs(self):
        return Inputs(frames=None, normalise="none")

    def proposals(self, batch):
        is_marked, lengths = batch.frames[..., 0], batch.frame_mask.sum(dim=1)
        starts = is_marked.argmax(dim=1)
        spans = torch.stack([starts, starts + is_marked.sum(dim=1)], dim=1) / lengths[:, None]
        ones = torch.ones(len(batch), 1)
        return Proposals(spans[:, None], ones, confidence=ones, presence=0.9 * ones[:, 0])

    def loss(self, batch, proposals, progress):
        return {}


MODEL = Grounder.untrained(MarkedFramesBackbone(), [2])


def create_dataset(delay, seed=0, video_count=20):
    """Each moment lasts 8 seconds, and starts `delay` seconds after its marked frames."""
    rng, records, features = np.random.default_rng(seed), [], {}
    for index in range(video_count):
        video, start, length = f"{seed}-{index}", int(rng.integers(25)), int(rng.integers(38, 44))
        features[video] = np.stack([np.zeros(length), 9 * rng.normal(size=length)], axis=1)
        features[video][start : start + 8, 0] = 1
        record = {"video": video, "sentence": "a door opens", "duration": length}
        records.append(record | {"start": start + delay, "end": start + delay + 8})
    return GroundingDataset(records, features)


def get_mean_confidence(model, dataset):
    return 100 * np.mean(
        [prediction.moments[0].confidence for prediction in model.predict_dataset(dataset)]
    )


@pytest.fixture(scope="module")
def finetuned_model():
    return finetune_model(MODEL, create_dataset(delay=4))


@pytest.fixture(scope="module")
def finetuned_toy_and_dataset():
    labeled_dataset = create_demo_data(1, train_videos=1, test_videos=10)[1]
    labeled_dataset = labeled_dataset.replace_rows(
        attrs.evolve(row, windows=((0, 4),)) for row in labeled_dataset.annotations.rows
    )
    return finetune_model(fit_toy_model(rounds=0), labeled_dataset), labeled_dataset


def test_head_learns_a_delay_and_calibrates_confidence(finetuned_model):
    test, report = create_dataset(delay=4, seed=1), finetuned_model.record["finetuning"]
    miou = finetuned_model.evaluate(test)["mIoU"]
    assert miou > 60
    assert get_mean_confidence(finetuned_model, test) == pytest.approx(miou, abs=7)
    assert report["before"]["mIoU"] == pytest.approx(100 * 4 / 12, abs=1e-3)
    assert (
        0 < report["gain"]["interval"][0] < report["gain"]["mIoU"] < report["gain"]["interval"][1]
    )
    assert (report["improved"], report["rows"], report["videos"]) == (True, 20, 20)
    assert MODEL.evaluate(test)["mIoU"] == pytest.approx(100 * 4 / 12, abs=1e-3)
    assert FINETUNED_WARNING not in MODEL.evaluate(test).notes


def test_old_model_is_kept_when_it_is_better(capsys):
    dataset = create_dataset(delay=0, video_count=6)
    model = finetune_model(MODEL, dataset)
    assert "Keeping the old weights" in capsys.readouterr().err
    assert model.preparation.provenance.finetuning.head is None
    assert model.evaluate(dataset)["mIoU"] == pytest.approx(100)
    assert FINETUNED_WARNING in model.evaluate(dataset).notes


def test_second_finetuning_records_the_videos_of_both(finetuned_model):
    second_dataset = create_dataset(delay=4, seed=2, video_count=5)
    with torch.inference_mode():
        model = finetune_model(finetuned_model, second_dataset)
    assert model.record["finetuning"]["before"]["mIoU"] == pytest.approx(
        finetuned_model.evaluate(second_dataset)["mIoU"], abs=1e-3
    )
    for dataset in (create_dataset(delay=4), second_dataset):
        note = f"share {len(dataset)} videos with the model's fine-tuning rows"
        assert note in " ".join(model.evaluate(dataset).notes)


def test_saved_and_pickled_models_predict_identically(finetuned_model, tmp_path):
    test = create_dataset(delay=4, seed=1, video_count=4)
    expected = finetuned_model.predict_dataset(test)
    finetuned_model.save(tmp_path)
    for model in (
        Grounder.load(tmp_path, MarkedFramesBackbone),
        pickle.loads(pickle.dumps(finetuned_model)),
    ):
        assert model.predict_dataset(test) == expected
        assert FINETUNED_WARNING in model.evaluate(test).notes
    assert expected[0].moments[0].presence == pytest.approx(0.9)


def test_predictions_do_not_depend_on_the_batch(finetuned_model):
    test = create_dataset(delay=4, seed=1, video_count=6)
    single_row_moments, batched_moments = (
        [
            attrs.astuple(prediction.moments[0])
            for prediction in finetuned_model.predict_dataset(test, batch_size)
        ]
        for batch_size in (1, 6)
    )
    np.testing.assert_allclose(single_row_moments, batched_moments, atol=1e-4)


def test_span_head_is_skipped_for_video_much_longer_than_training_videos(finetuned_model):
    frames = np.zeros((1000, 2))
    frames[500:508, 0], frames[:, 1] = 1, np.arange(1000)
    top_moment = finetuned_model.predict(frames, "a door opens", 1000)[0]
    assert (top_moment.start, top_moment.end) == pytest.approx((500, 508))


@pytest.mark.parametrize("frame_count", [1, 2, 30])
def test_static_video_has_valid_moments(finetuned_model, frame_count):
    moments = finetuned_model.predict(np.ones((frame_count, 2)), "unknown", 5)
    assert all(
        0 <= moment.start < moment.end <= 5 and 0 < moment.confidence < 1 for moment in moments
    )


def test_ordered_decoding_separates_identical_sentences(finetuned_model):
    frames = create_dataset(delay=4).frames("0-0")
    first_moments, _, last_moments = finetuned_model.predict_many(
        frames, ["a door"] * 3, 40, ordered=True
    )
    assert first_moments[0].start < last_moments[0].start


def test_word_weights_learn_a_position_from_the_sentence():
    def create_positional_dataset(seed):
        dataset = create_dataset(delay=0, seed=seed, video_count=30)
        return dataset.replace_rows(
            attrs.evolve(row, sentence="he enters", windows=((0, 10),))
            if index % 2
            else attrs.evolve(
                row, sentence="he leaves", windows=((row.duration - 10, row.duration),)
            )
            for index, row in enumerate(dataset.annotations.rows)
        )

    assert (
        finetune_model(MODEL, create_positional_dataset(0)).evaluate(create_positional_dataset(1))[
            "mIoU"
        ]
        > 70
    )


def test_rows_of_one_video_are_assigned_to_one_fold():
    videos = [str(index % 23) for index in range(100)]
    folds = _assign_folds(videos, seed=0).tolist()
    assert (len(set(zip(videos, folds, strict=True))), len(set(folds))) == (23, 10)


def test_calibration_recovers_a_logistic_map():
    expected_ious = torch.linspace(0.05, 0.95, 5000)
    ious = (0.5 * expected_ious.logit() - 1).sigmoid()
    assert fit_calibration(expected_ious, ious) == pytest.approx((0.5, -1), abs=0.01)
    assert fit_calibration(expected_ious, 1 - expected_ious)[0] > 0


def test_curve_average_matches_expected_values():
    curve, lengths = torch.tensor([[1.0, 3.0, 5.0, 7.0, 0.0]]), torch.tensor([[4]])
    starts, widths = torch.tensor([[0, 0.125, 0.75, -0.25]]), torch.tensor([[1, 0.25, 0.5, 0.5]])
    assert _average_curve_over_spans(curve, lengths, starts, widths).tolist() == [[4, 2, 3.5, 0.5]]


def test_invalid_window_in_records_is_skipped_with_a_warning():
    dataset = create_dataset(delay=4, video_count=6)
    first_row, *other_rows = dataset.annotations.rows
    dataset = dataset.replace_rows([attrs.evolve(first_row, windows=((9, 3),)), *other_rows])
    with pytest.warns(UserWarning, match="Skipped 1 row with invalid windows"):
        assert finetune_model(MODEL, dataset).record["finetuning"]["rows"] == 5


def test_invalid_arguments_are_rejected():
    with pytest.raises(InputError, match="timestamps for 4 videos"):
        finetune_model(MODEL, create_dataset(delay=4, video_count=4))
    with pytest.raises(InputError, match="timestamps for 0 videos"):
        finetune_model(MODEL, create_toy_data()[0])
    with pytest.raises(InputError, match="must be a Grounder, not a str"):
        finetune_model("run", create_dataset(delay=4))


def test_continued_training_keeps_finetuning_record_and_ignores_timestamps(
    finetuned_toy_and_dataset,
):
    model, labeled_dataset = finetuned_toy_and_dataset
    assert model.preparation.provenance.finetuning.head is not None
    recorder = EventRecorder()
    continued_model = fit_toy_model(labeled_dataset, backbone=model, plugins=[recorder])
    assert any("to recalibrate" in event["text"] for event in recorder.get_events("message"))
    warning_text = " ".join(continued_model.evaluate(labeled_dataset).notes)
    assert FINETUNED_WARNING in warning_text
    assert "share 10 videos with the model's fine-tuning rows" in warning_text

    provenance = attrs.evolve(model.preparation.provenance, finetuning=None)
    preparation = attrs.evolve(model.preparation, provenance=provenance)
    original_model = Grounder(copy.deepcopy(model.backbone), preparation, model.record)
    unlabeled_dataset = labeled_dataset.replace_rows(
        attrs.evolve(row, windows=None) for row in labeled_dataset.annotations.rows
    )
    assert has_equal_weights(
        continued_model, fit_toy_model(unlabeled_dataset, backbone=original_model)
    )


def test_comparison_marks_a_finetuned_model(finetuned_toy_and_dataset, tmp_path):
    backbones = {"tuned": finetuned_toy_and_dataset[0], "toy": Toy}
    options = {"recipes": "backbone", "seeds": 1, "epochs": 1, "quiet": True}
    comparison = compare(*create_toy_data(), out=tmp_path, backbones=backbones, **options)
    assert [note for note in comparison.notes if FINETUNED_WARNING in note] == [
        f"tuned (fine-tuned): {FINETUNED_WARNING}"
    ]
    assert not comparison.failures
