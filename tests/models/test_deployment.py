"""Included encoders, eager loading, devices, threads and the examples of docs/deployment.md."""

import hashlib
import http.client
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from selftrain import Grounder, GroundingDataset, InputError, SelfTrainer, extract, locate
from selftrain.backbones import Match
from selftrain.models import serialization
from selftrain.utils.registry import list_extension_names
from selftrain_backbones.match import text_encoder
from tests import tiny_encoders
from tests.manual import list_code_blocks, parse_commands
from tests.toys import Toy, create_toy_data, fit_toy_model
from tests.video.clips import write_gray_video

HUB_ID = "example/encoder"
FRAMES = np.random.default_rng(0).standard_normal((30, tiny_encoders.EMBEDDING_DIM), np.float32)
SENTENCE = "someone opens the door"


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty Hugging Face cache, in offline mode."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def add_encoder_to_hub_cache(hub_cache, create_encoder):
    """Store an encoder as `HUB_ID`, with the symbolic links of a real cache."""
    repository = hub_cache / "models--example--encoder"
    commit = hashlib.sha1(create_encoder.__name__.encode()).hexdigest()
    blobs = Path(create_encoder(repository / "blobs"))
    for path in filter(Path.is_file, blobs.rglob("*")):
        link = repository / "snapshots" / commit / path.relative_to(blobs)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)


def create_model(encoder):
    return Grounder.untrained(Match(), [tiny_encoders.EMBEDDING_DIM], encoder)


def predict_moments(model, sentence=SENTENCE):
    return model.predict(FRAMES, sentence, 30, top=3)


@pytest.fixture
def local_model(tmp_path):
    return create_model(tiny_encoders.create_sentence_encoder(tmp_path / "encoder"))


def post_query(port, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("POST", "/", body)
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


@pytest.mark.filterwarnings("ignore:The Hub cannot be reached")
def test_manual_examples_serve_a_bundled_model_with_an_empty_cache(
    hub_cache, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    add_encoder_to_hub_cache(hub_cache, tiny_encoders.create_sentence_encoder)
    model = create_model(HUB_ID)
    model.save("run")
    with h5py.File("features.h5", "x") as store:
        store["kitchen"] = FRAMES
    bundling_block, service_block, shell_block, streaming_block = list_code_blocks(
        "docs/deployment.md"
    )
    query = json.loads(parse_commands(shell_block.text)[1][-1])
    sentences = [query["sentence"], *(f"step {index}" for index in range(7))]
    expected = [
        (200, [moment.to_record() for moment in predict_moments(model, sentence)])
        for sentence in sentences
    ]
    namespace = {}
    exec(bundling_block.text, namespace)
    shutil.rmtree(hub_cache)
    exec(streaming_block.text, namespace)
    assert namespace["records"][0].items() >= expected[0][1][0].items()

    Path(service_block.file).write_text(service_block.text)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    environment["HF_HUB_CACHE"] = str(tmp_path / "empty/hub")
    command = [sys.executable, service_block.file, "0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().split()[-1])
            shutil.rmtree("bundle")  # so a request cannot load anything
            bodies = [json.dumps(query | {"sentence": sentence}) for sentence in sentences]
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(post_query, [port] * len(bodies), bodies)) == expected
            status, result = post_query(port, json.dumps(query | {"video": "garden"}))
            assert (status, "garden" in result["error"]) == (400, True)
        finally:
            server.kill()


def test_included_sentence_transformer_loads_after_moving_and_saving_again(tmp_path):
    directory = tiny_encoders.create_sentence_transformer(
        tmp_path / "encoder", pooling="cls", dense_dim=tiny_encoders.EMBEDDING_DIM
    )
    Path(directory, "optimizer.pt").write_text("not needed")
    model = create_model(directory)
    expected = predict_moments(model)
    model.save(tmp_path / "first", include_encoder=True)
    shutil.rmtree(directory)
    moved_directory = (tmp_path / "first").rename(tmp_path / "moved")
    assert not list(moved_directory.rglob("optimizer.pt"))
    loaded_model = Grounder.load(moved_directory)
    for path in (moved_directory, moved_directory, tmp_path / "copy"):
        loaded_model.save(path)
    assert predict_moments(Grounder.load(moved_directory)) == expected
    shutil.rmtree(moved_directory)
    assert predict_moments(Grounder.load(tmp_path / "copy")) == expected


def test_included_hub_encoder_locates_and_accepts_its_store_offline(hub_cache, tmp_path):
    add_encoder_to_hub_cache(hub_cache, tiny_encoders.create_siglip_model)
    videos = [write_gray_video(tmp_path / f"{name}.mp4", [10, 90, 250, ord(name)]) for name in "ab"]
    extract(videos, tmp_path / "features.h5", HUB_ID, quiet=True)
    rows = [{"vid": name, "query": f"scene {name}"} for name in "ab"]
    dataset = GroundingDataset(rows, tmp_path / "features.h5")
    model = SelfTrainer("match", epochs=1, rounds=0, quiet=True).fit(dataset)
    expected = locate(videos[0], "scene a", model, cache=tmp_path / "first", quiet=True)
    model.save(tmp_path / "model", include_encoder=True)
    shutil.rmtree(hub_cache)
    loaded_model = Grounder.load(tmp_path / "model")
    assert loaded_model.predict_dataset(dataset) == model.predict_dataset(dataset)
    assert (
        locate(videos[0], "scene a", loaded_model, cache=tmp_path / "second", quiet=True)
        == expected
    )


def test_modified_included_encoder_is_rejected_and_can_be_overridden(local_model, tmp_path):
    local_model.save(tmp_path / "model", include_encoder=True)
    tiny_encoders.perturb_weights(next(tmp_path.glob("model/encoder-*/encoder")))
    with pytest.raises(InputError, match=r"included text encoder .* modified"):
        Grounder.load(tmp_path / "model")
    loaded_model = Grounder.load(tmp_path / "model", text_encoder=tmp_path / "encoder")
    assert predict_moments(loaded_model) == predict_moments(local_model)


def test_previous_included_encoder_is_deleted_only_after_successful_save(
    local_model, tmp_path, monkeypatch
):
    local_model.save(tmp_path / "model", include_encoder=True)
    other_model = fit_toy_model(epochs=1, rounds=0)
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "write_atomically", None)
        with pytest.raises(TypeError):
            other_model.save(tmp_path / "model")
    assert predict_moments(Grounder.load(tmp_path / "model")) == predict_moments(local_model)
    other_model.save(tmp_path / "model", include_encoder=True)
    assert sorted(os.listdir(tmp_path / "model")) == ["model.json", "weights.safetensors"]  # noqa: PTH208


def test_load_raises_when_encoder_is_missing(local_model, tmp_path):
    local_model.save(tmp_path / "model")
    shutil.rmtree(tmp_path / "encoder")
    with pytest.raises(InputError, match="does not exist"):
        Grounder.load(tmp_path / "model")
    with pytest.raises(InputError, match="does not exist"):
        Grounder.load(tmp_path / "model", warm_up=False).save(
            tmp_path / "bundle", include_encoder=True
        )
    assert not (tmp_path / "bundle").exists()


def test_first_prediction_loads_no_encoder(local_model, tmp_path, monkeypatch):
    local_model.save(tmp_path / "model", include_encoder=True)
    expected, loaded_model = predict_moments(local_model), Grounder.load(tmp_path / "model")
    monkeypatch.setattr(text_encoder, "load_encoder_model", None)
    assert predict_moments(loaded_model) == expected


def test_load_succeeds_when_backbone_requires_extras(tmp_path):
    class ExtrasDependentToy(Toy):
        def proposals(self, batch):
            return batch.extras["proposals"]

    fit_toy_model(epochs=1, rounds=0).save(tmp_path)
    assert isinstance(Grounder.load(tmp_path, ExtrasDependentToy).backbone, ExtrasDependentToy)


def test_to_returns_the_model_and_rejects_an_unavailable_device(local_model):
    assert local_model.to("cpu") is local_model
    with pytest.raises(InputError, match="cuda:99"):
        local_model.to("cuda:99")
    assert local_model.device.type == "cpu"


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
def test_threads_predict_the_same_moments_as_one_thread(backbone):
    model, (_, dataset) = fit_toy_model(backbone=backbone, epochs=1, rounds=0), create_toy_data()

    def predict_row(index):
        item = dataset[index]
        return model.predict(item["frames"], item["sentence"], dataset.duration(index))

    indices, original_switch_interval = (
        [index % len(dataset) for index in range(16)],
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(predict_row, indices))
    finally:
        sys.setswitchinterval(original_switch_interval)
    assert actual == list(map(predict_row, indices))
