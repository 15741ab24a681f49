"""Label isolation, failure handling, determinism and events of a single-process run."""

import copy
import json
import random

import attrs
import numpy as np
import pytest
import torch

from selftrain import GroundingDataset, InputError, Phase, TrainingError, Update
from selftrain.utils.registry import list_extension_names
from tests.toys import (
    RECIPES,
    EventRecorder,
    Toy,
    create_toy_data,
    create_trainer,
    fit_toy_model,
    has_equal_weights,
    label_with_predictions,
)

TRAIN, TEST = create_toy_data()


@pytest.mark.parametrize("recipe", ["paper", "guided"])
def test_weights_are_independent_of_training_timestamps(tmp_path, recipe):
    def train_on_file(name, is_labeled):
        lines = [
            {"vid": row.video, "query": row.sentence, "duration": row.duration}
            | ({"relevant_windows": row.windows} if is_labeled else {})
            for row in TEST.annotations.rows
        ]
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
        return fit_toy_model(
            GroundingDataset(tmp_path / name, TEST.features), backbone="cpl", recipe=recipe
        )

    assert has_equal_weights(
        train_on_file("with.jsonl", True), train_on_file("without.jsonl", False)
    )


@pytest.mark.parametrize(
    "invalid_frames", [None, np.ones((5, 31)), np.full((5, 32), np.nan), np.full((5, 32), np.inf)]
)
@pytest.mark.parametrize("is_validation", [False, True])
def test_invalid_video_is_rejected_before_training(invalid_frames, is_validation):
    rows = TEST.annotations.rows
    arrays = {row.video: TEST.frames(row.video) for row in rows} | {rows[-1].video: invalid_frames}
    arrays = {video: array for video, array in arrays.items() if array is not None}
    recorder = EventRecorder()
    with pytest.raises(InputError, match=rows[-1].video):  # noqa: PT012
        invalid_data = GroundingDataset(rows, arrays)
        fit_toy_model(
            *((TRAIN, invalid_data) if is_validation else (invalid_data, None)), plugins=[recorder]
        )
    assert not recorder.get_events("step")


def test_nan_loss_stops_run_and_keeps_checkpoint(tmp_path):
    class NanLossPlugin(EventRecorder):
        def loss(self):
            return {
                "invalid": torch.tensor(
                    torch.nan if self.on_step and len(self.get_events("step")) == 4 else 0.0
                )
            }

    plugin = NanLossPlugin(on_step=int)
    with pytest.raises(TrainingError, match=r"'invalid' became nan in round 1.*step 2"):
        fit_toy_model(plugins=[plugin], out=tmp_path)
    assert len(plugin.get_events("step")) == 4
    assert has_equal_weights(
        fit_toy_model(plugins=[NanLossPlugin()], out=tmp_path, resume=True), fit_toy_model()
    )


def test_weights_after_nan_gradient_are_not_saved(tmp_path):
    class NanGradientToy(Toy):
        def loss(self, batch, proposals, progress):
            return {"root": (0 * proposals.scores).sum().sqrt()}

    with pytest.raises(TrainingError, match="became NaN or infinite"):
        fit_toy_model(backbone=NanGradientToy, out=tmp_path, settings={"batch_size": 12})
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("recipe", sorted(set(RECIPES) - {"backbone"}))
def test_update_count_is_equal_for_all_recipes_with_rounds(recipe):
    class UpdateCountingToy(Toy):
        def phases(self):
            return [
                Phase(
                    [Update(self.parameters(), schedule=lambda _: update_calls.append(1) or 1e-3)]
                )
            ]

    update_calls = []
    fit_toy_model(
        backbone=UpdateCountingToy,
        recipe=recipe,
        epochs=2,
        rounds=2,
        settings={"teacher_epochs": 1},
    )
    assert len(update_calls) == 3 * (2 + 2 * 2)


def test_zero_rounds_equals_backbone_recipe():
    assert has_equal_weights(fit_toy_model(rounds=0), fit_toy_model(recipe="backbone", rounds=3))


def test_student_and_teacher_train_alternately_and_teacher_is_returned():
    class RecordingToy(Toy):
        def loss(self, batch, proposals, progress):
            networks.setdefault(id(self), self)
            return super().loss(batch, proposals, progress)

    def record_weight_sums(_):
        weight_sums.append([network.frames.weight.sum().item() for network in networks.values()])

    networks, weight_sums = {}, []
    model = fit_toy_model(
        backbone=RecordingToy, rounds=2, plugins=[EventRecorder(record_weight_sums)]
    )
    (
        _,
        student_epoch_sums,
        teacher_epoch_sums,
        second_student_epoch_sums,
        second_teacher_epoch_sums,
    ) = weight_sums[2::3]
    assert (
        student_epoch_sums[0]
        == teacher_epoch_sums[0]
        != second_student_epoch_sums[0]
        == second_teacher_epoch_sums[0]
    )
    assert teacher_epoch_sums[1] == second_student_epoch_sums[1] != second_teacher_epoch_sums[1]
    assert model.backbone is list(networks.values())[1]


def test_result_depends_only_on_seed_and_global_rng_is_restored():
    def sample_random_numbers():
        return torch.rand(()).item(), np.random.rand(), random.random()

    def seed_global_rngs(seed_value):
        torch.manual_seed(seed_value), np.random.seed(seed_value), random.seed(seed_value)

    backbone = Toy()
    seed_global_rngs(1)
    first_model, next_random_numbers = fit_toy_model(backbone=backbone), sample_random_numbers()
    seed_global_rngs(1)
    assert next_random_numbers == sample_random_numbers()
    assert not list(backbone.parameters())
    assert has_equal_weights(
        first_model, fit_toy_model(plugins=[EventRecorder(lambda _: sample_random_numbers())])
    )
    assert not has_equal_weights(first_model, fit_toy_model(seed=1))


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
def test_validation_selects_best_epoch_without_affecting_losses(backbone):
    validated_trainer, unvalidated_trainer = create_trainer(backbone), create_trainer(backbone)
    model = validated_trainer.fit(TRAIN, TEST)
    unvalidated_trainer.fit(TRAIN)
    assert [entry["losses"] for entry in validated_trainer.history] == [
        entry["losses"] for entry in unvalidated_trainer.history
    ]
    best_miou = max(
        entry["validation"]["mIoU"] for entry in validated_trainer.history if "validation" in entry
    )
    assert model.evaluate(TEST).values["mIoU"] == pytest.approx(best_miou)


def test_trained_input_model_is_kept_if_no_round_scores_higher():
    first_model = fit_toy_model(rounds=0)
    self_labeled_dataset = label_with_predictions(first_model, TEST)
    assert has_equal_weights(
        fit_toy_model(TRAIN, self_labeled_dataset, backbone=first_model, epochs=0), first_model
    )


def test_store_from_other_encoder_with_same_dimension_is_rejected():
    def attach_extractor_record(data, **record):
        data = GroundingDataset(
            data.annotations, {row.video: data.frames(row.video) for row in data.annotations.rows}
        )
        data.features.streams[0].store.extractor_record = record
        return data

    train_data, other_data = (
        attach_extractor_record(TRAIN, model="original", version="1"),
        attach_extractor_record(TEST, model="other"),
    )
    model = fit_toy_model(train_data, rounds=0)
    assert model.predict_dataset(attach_extractor_record(TEST, model="moved", version="1"))
    for consume_data in (model.predict_dataset, lambda data: fit_toy_model(train_data, data)):
        with pytest.raises(InputError, match="extracted with other"):
            consume_data(other_data)


def test_unlabeled_validation_rows_are_rejected_before_training():
    recorder = EventRecorder()
    with pytest.raises(InputError):
        fit_toy_model(TRAIN, TRAIN, plugins=[recorder])
    assert not recorder.get_events("step")


def test_continued_training_extends_the_vocabulary_and_leaves_the_input_model_unchanged():
    first_model = fit_toy_model(rounds=0)
    original_model = copy.deepcopy(first_model)
    other_data = TRAIN.replace_rows(
        attrs.evolve(row, sentence="zebras run") for row in TRAIN.annotations.rows
    )
    assert has_equal_weights(fit_toy_model(backbone=first_model, epochs=0, rounds=0), first_model)
    continued_model = fit_toy_model(other_data, backbone=first_model, epochs=0)
    assert continued_model.preparation.vocabulary.words == (
        *first_model.preparation.vocabulary.words,
        "zebras",
        "run",
    )
    assert has_equal_weights(first_model, original_model)
    assert not has_equal_weights(first_model, fit_toy_model(backbone=first_model, epochs=0))


def test_events_are_json_serializable_and_log_equals_epoch_events(tmp_path):
    recorder = EventRecorder()
    fit_toy_model(plugins=[recorder], out=tmp_path)
    kinds = [event.kind for event in recorder.events if event.kind != "message"]
    assert kinds == ["start", *(["step"] * 3 + ["epoch"]) * 3, "end"]
    assert json.dumps([event.values for event in recorder.events], allow_nan=False)
    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert log == recorder.get_events("epoch")
    assert [line["stage"] for line in log] == ["backbone", "student", "teacher"]


@pytest.mark.parametrize(
    "exhaust_memory",
    [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, np.uint8)],
)
def test_out_of_memory_error_names_batch_size_and_allows_restart(tmp_path, exhaust_memory):
    with pytest.raises(TrainingError, match="--batch-size"):
        fit_toy_model(plugins=[EventRecorder(lambda _: exhaust_memory())], out=tmp_path)
    assert has_equal_weights(fit_toy_model(out=tmp_path, batch_size=2), fit_toy_model(batch_size=2))
