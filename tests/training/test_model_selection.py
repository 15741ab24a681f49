"""Selection of the returned model, detection of untrained models, and concurrent runs."""

import copy
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import torch
from torch.utils.data import DataLoader

from selftrain import DataSpec, Grounder, InputError, Proposals, compare, wrap
from selftrain.utils.registry import list_extension_names
from selftrain.utils.rng import fork_seeded_rng
from tests.toys import (
    Toy,
    WidthLossPlugin,
    create_toy_data,
    create_trainer,
    fit_toy_model,
    has_equal_weights,
    label_with_predictions,
    requires_fork,
    run_in_processes,
)

TRAIN, TEST = create_toy_data()
SINGLE_VIDEO_DATASET = TRAIN.replace_rows(
    attrs.evolve(row, video=TRAIN.annotations.rows[0].video) for row in TRAIN.annotations.rows
)


def test_tied_validation_scores_select_latest_epoch():
    class FixedSpanToy(Toy):
        def proposals(self, batch):
            scores = super().proposals(batch).scores
            return Proposals(torch.tensor([0.0, 1.0]).expand(*scores.shape, 2), scores)

    model = fit_toy_model(TRAIN, TEST, backbone=FixedSpanToy, epochs=3, rounds=0)
    assert model.record["best_epoch"] == "epoch 3/3"
    assert has_equal_weights(model, fit_toy_model(backbone=FixedSpanToy, epochs=3, rounds=0))


@pytest.mark.parametrize("window", [(5.0, 5.0), (5000.0, 9000.0)])
def test_validation_rows_that_always_score_zero_are_rejected(tmp_path, window):
    rows = [attrs.evolve(row, windows=(window,)) for row in TEST.annotations.rows]
    with pytest.raises(InputError, match="zero length or lies outside"):
        fit_toy_model(TRAIN, TEST.replace_rows(rows))
    with pytest.raises(InputError, match="zero length or lies outside"):
        compare(TRAIN, create_toy_data(1)[1], tmp_path, validation=TEST.replace_rows(rows))
    mixed_rows = [TEST.annotations.rows[0], *rows[1:]]
    assert "best_epoch" in fit_toy_model(TRAIN, TEST.replace_rows(mixed_rows), rounds=0).record


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
@pytest.mark.parametrize(("epochs", "rounds"), [(1, 0), (0, 1)])
def test_trained_input_model_is_returned_if_training_lowers_score(backbone, epochs, rounds):
    input_model = fit_toy_model(backbone=backbone, rounds=0)
    validation = label_with_predictions(input_model, TEST)
    model = fit_toy_model(
        TRAIN, validation, backbone=input_model, epochs=epochs, rounds=rounds, seed=1
    )
    assert model.evaluate(validation)["mIoU"] == pytest.approx(100, abs=1e-2)
    if model.record["best_epoch"] == "the model as given":  # and not a later tie
        assert has_equal_weights(model, input_model)


def test_wrapped_module_is_candidate_before_its_first_epoch():
    module = Toy()
    with fork_seeded_rng("module"):
        module.build(DataSpec(32, 40))
    backbone = wrap(
        module,
        lambda module, batch: module.proposals(batch),
        lambda module, batch, proposals: module.loss(batch, proposals, None),
        frames=8,
        learning_rate=0.1,
    )
    input_model = fit_toy_model(backbone=copy.deepcopy(backbone), epochs=0, rounds=0)
    model = fit_toy_model(
        TRAIN, label_with_predictions(input_model, TEST), backbone=backbone, rounds=0
    )
    assert has_equal_weights(model, input_model)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 1, "recipe": "guided"},
        {"batch_size": 1, "epochs": 0},
        {"batch_size": 1, "plugins": [WidthLossPlugin()]},
        {"data": DataLoader(TRAIN, batch_sampler=[[0, 1], [2, 3]])},
    ],
)
def test_contrastive_backbone_rejects_batches_of_one_video(tmp_path, options):
    with pytest.raises(InputError, match=r"Match would learn nothing.*--batch-size"):
        fit_toy_model(backbone="match", out=tmp_path, **options)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(("epochs", "rounds"), [(1, 0), (1, 1), (0, 1)])
def test_contrastive_backbone_on_one_video_is_reported_as_untrained(tmp_path, epochs, rounds):
    options = {"backbone": "match", "recipe": "guided", "epochs": epochs, "rounds": rounds}
    with pytest.warns(UserWarning, match="learned nothing"):
        fit_toy_model(SINGLE_VIDEO_DATASET, out=tmp_path, **options)
    with pytest.warns(UserWarning, match="untrained"):
        Grounder.load(tmp_path).predict_dataset(TEST)


@pytest.mark.filterwarnings("error::UserWarning")
def test_trained_model_stays_trained_after_continuing_on_one_video():
    model = fit_toy_model(
        SINGLE_VIDEO_DATASET, backbone=fit_toy_model(backbone="match", rounds=0), rounds=0
    )
    assert not model.preparation.provenance.is_untrained


@pytest.mark.parametrize("backbone", ["match", "cpl"])
def test_input_model_keeps_its_score_when_vocabulary_grows(backbone):
    def prepend_new_word(data):
        rows = data.annotations.rows
        return data.replace_rows(
            attrs.evolve(row, sentence=f"zebra {row.sentence}") for row in rows
        )

    input_model = fit_toy_model(backbone=backbone, rounds=0)
    validation = label_with_predictions(input_model, prepend_new_word(TEST))
    model = fit_toy_model(
        prepend_new_word(TRAIN), validation, backbone=input_model, rounds=0, seed=1
    )
    assert model.evaluate(validation)["mIoU"] == pytest.approx(100, abs=1e-2)


@pytest.mark.parametrize("backbone", [Toy, "cpl"])
def test_other_backbones_train_with_batch_size_1(backbone):
    trainer = create_trainer(backbone, batch_size=1, rounds=0)
    trainer.fit(TRAIN)
    assert sum(trainer.history[0]["losses"].values()) > 0


@pytest.mark.parametrize("recipe", ["paper", "guided"])
def test_concurrent_fits_match_serial_fits(recipe):
    class SleepingToy(Toy):
        def proposals(self, batch):
            time.sleep(0.001)  # lets another thread run between seeding and dropout
            return super().proposals(batch)

    def train_model(seed):
        return fit_toy_model(backbone=SleepingToy, recipe=recipe, seed=seed)

    seeds, original_stdout = [0, 0, 1], sys.stdout
    expected_models, rng_state = list(map(train_model, seeds)), torch.get_rng_state()
    with ThreadPoolExecutor(len(seeds)) as executor:
        assert all(
            map(has_equal_weights, executor.map(train_model, seeds), expected_models, strict=True)
        )
    assert torch.get_rng_state().equal(rng_state)
    assert sys.stdout is original_stdout


@requires_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_process_forked_while_another_thread_is_seeded_can_seed():
    def enter_seeded_context():
        with fork_seeded_rng("child"):
            pass

    with ThreadPoolExecutor(1) as executor:
        rng_context = fork_seeded_rng("thread")
        executor.submit(rng_context.__enter__).result()
        try:
            assert run_in_processes(enter_seeded_context, timeout_seconds=10) == [0]
        finally:
            executor.submit(rng_context.__exit__, None, None, None).result()
