import numpy as np
import pytest
import torch

from selftrain import Grounder, GroundingDataset, InputError, SelfTrainer
from selftrain.backbones import CPL

FRAME_COUNTS = (1, 2, 52, 201, 100_000)
ROWS = [
    {"vid": f"v{length}", "query": "a person opens a door", "duration": 30}
    for length in FRAME_COUNTS
]


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    return {
        f"v{length}": rng.normal(size=(length, 6)).astype(np.float16) for length in FRAME_COUNTS
    }


def fit_model(features):
    trainer = SelfTrainer(CPL(preset="small"), epochs=1, rounds=0, device="cpu", quiet=True)
    return trainer.fit(GroundingDataset(ROWS, features))


@pytest.fixture(scope="module")
def model(arrays):
    return fit_model(arrays)


def test_every_layout_gives_identical_predictions(model, arrays, write_store, store_layout):
    expected = model.predict_dataset(GroundingDataset(ROWS, arrays))

    actual = model.predict_dataset(GroundingDataset(ROWS, write_store(store_layout, arrays)))

    assert actual == expected
    assert len({prediction.moments for prediction in actual}) == len(FRAME_COUNTS)


@pytest.mark.parametrize("length", FRAME_COUNTS)
def test_backbone_input_depends_on_last_frame(model, arrays, length):
    video = arrays[f"v{length}"]
    perturbed_video = video.copy()
    perturbed_video[-1] += 100

    original_input, perturbed_input = (
        model.batch(frames, ["a door"]).frames[0, -1] for frames in (video, perturbed_video)
    )

    assert not torch.allclose(original_input, perturbed_input)


@pytest.mark.parametrize("split_column", [2, 3])
def test_loaded_model_restores_stream_order(arrays, write_store, tmp_path, split_column):
    first_stream = write_store(
        "flat", {video: array[:, :split_column] for video, array in arrays.items()}, "first.h5"
    )
    second_stream = write_store(
        "npy", {video: array[:, split_column:] for video, array in arrays.items()}, "second"
    )
    fit_model([first_stream, second_stream]).save(tmp_path / "model")
    loaded_model = Grounder.load(tmp_path / "model", device="cpu")

    expected = loaded_model.predict_dataset(GroundingDataset(ROWS, [first_stream, second_stream]))
    assert (
        loaded_model.predict_dataset(GroundingDataset(ROWS, [second_stream, first_stream]))
        == expected
    )
    with pytest.raises(InputError, match="feature dimension"):
        loaded_model.predict_dataset(GroundingDataset(ROWS, [first_stream]))
