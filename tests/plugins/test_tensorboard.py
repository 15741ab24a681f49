import pytest

from selftrain import Event
from selftrain_plugins.tensorboard import TensorBoard
from tests.toys import create_toy_data, create_trainer

event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def read_scalars(output_directory):
    accumulator = event_accumulator.EventAccumulator(str(output_directory / "tensorboard")).Reload()
    return {
        tag: [(event.step, event.value) for event in accumulator.Scalars(tag)]
        for tag in accumulator.Tags()["scalars"]
    }


def test_scalars_match_history_without_duplicates_after_resume(tmp_path):
    train, test = create_toy_data()
    for rounds in (1, 2):
        trainer = create_trainer(rounds=rounds, out=tmp_path, resume=True, plugins=["tensorboard"])
        trainer.fit(train, test)
    scalars = read_scalars(tmp_path)
    assert scalars["losses/toy"] == [
        (entry["epoch"], pytest.approx(entry["losses"]["toy"])) for entry in trainer.history
    ]
    assert [step for step, _ in scalars["agreement"]] == [2, 3, 4, 5]
    assert {"uncertainty", "width", "validation/mIoU", "losses/self/consistency"} <= set(scalars)


def test_shared_pretraining_is_logged(tmp_path):
    for name in "ab":
        pretraining_path = tmp_path / "first.safetensors"
        create_trainer(
            out=tmp_path / name, first_stage=pretraining_path, plugins=["tensorboard"]
        ).fit(create_toy_data()[0])
    assert read_scalars(tmp_path / "b") == read_scalars(tmp_path / "a")


def test_metrics_of_method_are_logged(tmp_path):
    plugin = TensorBoard(tmp_path / "tensorboard")
    plugin.on_event(Event("start", {"out": None}))
    plugin.on_event(Event("epoch", {"epoch": 1, "metrics": {"retained": 0.25}}))
    plugin.on_event(Event("end", {}))
    assert read_scalars(tmp_path) == {"metrics/retained": [(1, 0.25)]}
