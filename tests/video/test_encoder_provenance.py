"""A model accepts only the encoder, and the encoder version, that it was trained with."""

import hashlib
import json
import shutil
import socket
from pathlib import Path

import h5py
import numpy as np
import pytest
from torch.utils.data import DataLoader

from selftrain import (
    Grounder,
    GroundingDataset,
    InputError,
    SelfTrainer,
    extract,
    locate,
    open_features,
)
from selftrain.backbones import Match
from selftrain_plugins.extractors import HuggingFaceExtractor
from tests.tiny_encoders import (
    EMBEDDING_DIM,
    MAX_TOKEN_COUNT,
    create_sentence_transformer,
    perturb_weights,
)
from tests.video.clips import write_gray_video

ANNOTATIONS = [
    {"vid": video, "query": f"scene {video}", "duration": 4, "relevant_windows": [[0, 2]]}
    for video in "ab"
]
FEATURES = dict(
    zip("ab", np.random.default_rng(0).standard_normal((2, 4, EMBEDDING_DIM)), strict=True)
)
HUB_ID, OLD_COMMIT, NEW_COMMIT = "example/encoder", "a" * 40, "b" * 40


@pytest.fixture
def encoder_directory(siglip_directory, tmp_path):
    return shutil.copytree(siglip_directory, tmp_path / "encoder")


@pytest.fixture
def other_encoder_directory(siglip_directory, tmp_path):
    directory = shutil.copytree(siglip_directory, tmp_path / "other")
    perturb_weights(directory)
    return directory


@pytest.fixture
def video_paths(tmp_path):
    return [
        write_gray_video(tmp_path / f"{name}.mp4", [10, 90, 170, 250][::step])
        for name, step in [("a", 1), ("b", -1)]
    ]


@pytest.fixture
def publish_revision(tmp_path, monkeypatch):
    """Yield a function that adds a revision to a temporary Hub cache. Network use fails."""
    from huggingface_hub import constants

    repository, network_calls = tmp_path / "hub" / "models--example--encoder", []

    def block_network(*arguments, **_):
        network_calls.append(arguments)
        pytest.fail("A network request was made.")

    def write_snapshot(directory, commit):
        shutil.copytree(directory, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(socket, "getaddrinfo", block_network)
    yield write_snapshot
    assert not network_calls


def extract_dataset(video_paths, path, model, **options):
    extract(video_paths, path, model, quiet=True, **options)
    return GroundingDataset(
        [{key: value for key, value in row.items() if key != "duration"} for row in ANNOTATIONS],
        path,
    )


def train_model(dataset, backbone="match", **options):
    return SelfTrainer(backbone, epochs=1, rounds=0, device="cpu", quiet=True, **options).fit(
        dataset
    )


def test_mismatched_store_or_text_encoder_is_rejected(
    video_paths, encoder_directory, other_encoder_directory, tmp_path
):
    dataset = extract_dataset(video_paths, tmp_path / "features.h5", encoder_directory)
    other_dataset = extract_dataset(video_paths, tmp_path / "other.h5", other_encoder_directory)
    model = train_model(dataset)
    for operation in (
        lambda: train_model(other_dataset, model),
        lambda: train_model(other_dataset, train_model(dataset, "cpl").backbone),
        lambda: train_model(other_dataset, text_encoder=str(encoder_directory)),
        lambda: train_model(other_dataset, Match(text_encoder=str(encoder_directory))),
        lambda: train_model(GroundingDataset(ANNOTATIONS, FEATURES), model).evaluate(other_dataset),
        lambda: Grounder.untrained(Match(), [EMBEDDING_DIM], str(encoder_directory)).evaluate(
            other_dataset
        ),
    ):
        with pytest.raises(InputError, match=r"(?s)(?=.*/other)(?=.*/encoder)"):
            operation()
    with pytest.raises(InputError, match=r"text.encoder"):
        train_model(
            GroundingDataset(ANNOTATIONS, FEATURES),
            model,
            text_encoder=str(other_encoder_directory),
        )
    copied_encoder = shutil.copytree(encoder_directory, tmp_path / "copy")
    assert train_model(dataset, text_encoder=copied_encoder).predict_dataset(
        dataset
    ) == model.predict_dataset(dataset)


def test_encoder_provenance_is_preserved_by_custom_collate_fn(
    video_paths, encoder_directory, other_encoder_directory, tmp_path
):
    dataset = extract_dataset(video_paths, tmp_path / "features.h5", encoder_directory)
    other_dataset = extract_dataset(video_paths, tmp_path / "other.h5", other_encoder_directory)
    other_loader = DataLoader(other_dataset, 2, collate_fn=list)
    model = train_model(DataLoader(dataset, 2, collate_fn=list))
    for operation in (
        lambda: model.evaluate(other_dataset),
        lambda: model.evaluate(other_loader),
        lambda: train_model(other_loader, model),
        lambda: train_model(other_loader, text_encoder=str(encoder_directory)),
    ):
        with pytest.raises(InputError, match=r"(?s)(?=.*/other)(?=.*/encoder)"):
            operation()

    def negate_frames(items):
        return [(-item["frames"], item["sentence"]) for item in items]

    transformed_model = train_model(DataLoader(other_dataset, 2, collate_fn=negate_frames))
    assert transformed_model.preparation.provenance.extractor is None


def test_repeated_final_frames_are_not_treated_as_padding(video_paths, encoder_directory, tmp_path):
    model = train_model(extract_dataset(video_paths, tmp_path / "features.h5", encoder_directory))
    frames = np.random.default_rng(0).standard_normal((20, EMBEDDING_DIM))
    frames_with_static_ending = np.pad(frames, ((0, 20), (0, 0)), "edge")
    rows = [{"vid": "a", "query": "scene a", "duration": 20}]

    (expected,) = model.predict_dataset(
        GroundingDataset(rows, {"a": frames_with_static_ending}), top=5
    )

    assert model.predict(frames_with_static_ending, "scene a", 20) == list(expected.moments)


@pytest.mark.parametrize(
    "changed_file", ["model.safetensors", "1_Pooling/config.json", "tokenizer.json"]
)
def test_changed_text_encoder_is_rejected(tmp_path, changed_file):
    directory, dataset = (
        create_sentence_transformer(tmp_path / "encoder"),
        GroundingDataset(ANNOTATIONS, FEATURES),
    )
    model = train_model(dataset, text_encoder=directory)
    model.save(tmp_path / "model")
    Path(directory, "results.json").write_text("{}")
    assert (
        Grounder.load(tmp_path / "model").evaluate(dataset).values == model.evaluate(dataset).values
    )
    if changed_file == "model.safetensors":
        perturb_weights(directory)
    else:
        path = Path(directory, changed_file)
        path.write_text(path.read_text().replace("mean", "cls").replace('"a"', '"!"'))
    with pytest.raises(InputError, match="have changed"):
        Grounder.load(tmp_path / "model").evaluate(dataset)


def test_version_changes_with_processor_config(encoder_directory):
    versions = set()
    for size in (32, 64):
        (encoder_directory / "processor_config.json").write_text(json.dumps({"size": size}))
        versions.add(HuggingFaceExtractor(str(encoder_directory)).version)
    assert len(versions) == 2


@pytest.mark.parametrize("encoder_path", [Path("encoder"), "encoder", "./encoder"])
@pytest.mark.parametrize("is_setting", [False, True])
def test_relative_encoder_path_resolves_after_chdir(
    encoder_directory, tmp_path, monkeypatch, encoder_path, is_setting
):
    dataset = GroundingDataset(ANNOTATIONS, FEATURES)
    monkeypatch.chdir(tmp_path)
    model = (
        train_model(dataset, Match(text_encoder=encoder_path))
        if is_setting
        else train_model(dataset, text_encoder=encoder_path)
    )
    model.save("model")
    monkeypatch.chdir("model")
    loaded_model = Grounder.load(".", device="cpu")
    assert loaded_model.backbone.settings.text_encoder == str(encoder_directory)
    assert loaded_model.predict_dataset(dataset) == model.predict_dataset(dataset)


def test_encoder_path_is_stored_once_and_can_be_overridden(
    video_paths, encoder_directory, other_encoder_directory, tmp_path, cli
):
    dataset = extract_dataset(video_paths, tmp_path / "f.h5", encoder_directory)
    model = train_model(dataset)
    model.save(tmp_path / "model")
    expected = model.predict_dataset(dataset)
    assert (tmp_path / "model/model.json").read_text().count(str(tmp_path)) == 1
    moved_encoder = encoder_directory.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"does not exist.*--text-encoder"):
        Grounder.load(tmp_path / "model").predict_dataset(dataset)
    with pytest.raises(InputError, match="has other weights"):
        Grounder.load(tmp_path / "model", text_encoder=other_encoder_directory)
    assert (
        Grounder.load(tmp_path / "model", text_encoder=moved_encoder).predict_dataset(dataset)
        == expected
    )
    result = cli(
        "locate",
        video_paths[0],
        "scene a",
        "--model",
        tmp_path / "model",
        "--text-encoder",
        moved_encoder,
        "--json",
    )
    top_moment = expected[0].moments[0]
    assert json.loads(result.stdout)["pred_relevant_windows"][0][:2] == pytest.approx(
        [top_moment.start, top_moment.end], abs=1e-3
    )


def test_recorded_hub_revision_is_loaded_without_requests(
    video_paths, encoder_directory, other_encoder_directory, publish_revision, tmp_path
):
    publish_revision(encoder_directory, OLD_COMMIT)
    assert locate(video_paths[0], "scene a", HUB_ID, quiet=True) == locate(
        video_paths[0], "scene a", encoder_directory, quiet=True
    )
    dataset = extract_dataset(video_paths, tmp_path / "f.h5", HUB_ID)
    train_model(dataset).save(tmp_path / "model")
    expected = locate(video_paths[0], "scene a", tmp_path / "model", quiet=True)
    publish_revision(other_encoder_directory, NEW_COMMIT)
    assert (
        locate(video_paths[0], "scene a", tmp_path / "model", cache=tmp_path / "new", quiet=True)
        == expected
    )
    assert locate(video_paths[0], "scene a", train_model(dataset), quiet=True) == expected
    with pytest.raises(InputError, match=f"{NEW_COMMIT}.*{OLD_COMMIT}"):
        Grounder.load(tmp_path / "model").evaluate(
            extract_dataset(video_paths, tmp_path / "g.h5", HUB_ID)
        )


def test_videos_are_added_with_the_stores_revision(
    video_paths, encoder_directory, other_encoder_directory, publish_revision, tmp_path
):
    publish_revision(encoder_directory, OLD_COMMIT)
    extract(video_paths[0], tmp_path / "f.h5", HUB_ID, quiet=True)
    publish_revision(other_encoder_directory, NEW_COMMIT)
    actual = extract_dataset(video_paths, tmp_path / "f.h5", HUB_ID).frames("b")
    np.testing.assert_array_equal(
        actual, extract_dataset(video_paths, tmp_path / "g.h5", encoder_directory).frames("b")
    )


def test_resumed_run_keeps_its_hub_revision(publish_revision, tmp_path):
    directory, dataset = (
        create_sentence_transformer(tmp_path / "encoder"),
        GroundingDataset(ANNOTATIONS, FEATURES),
    )
    publish_revision(directory, OLD_COMMIT)
    expected = train_model(dataset, text_encoder=HUB_ID, out=tmp_path / "run").predict_dataset(
        dataset
    )
    perturb_weights(directory)
    publish_revision(directory, NEW_COMMIT)
    resumed_model = train_model(dataset, text_encoder=HUB_ID, out=tmp_path / "run", resume=True)
    assert resumed_model.predict_dataset(dataset) == expected


@pytest.mark.parametrize("is_local", [True, False])
def test_store_of_release_0_1_0_accepts_more_videos(
    video_paths, encoder_directory, other_encoder_directory, publish_revision, tmp_path, is_local
):
    publish_revision(encoder_directory, OLD_COMMIT)
    encoder_name, path = str(encoder_directory) if is_local else HUB_ID, tmp_path / "f.h5"
    extract(video_paths[0], path, encoder_name, quiet=True)
    record = {
        "format": 1,
        "extractor": "huggingface",
        "model": encoder_name,
        "fps": 1.0,
        "text_encoder": encoder_name,
    }
    if is_local:
        files = (
            encoder_directory / "model.safetensors",
            encoder_directory / "preprocessor_config.json",
        )
        digests = b"".join(hashlib.sha256(file.read_bytes()).digest() for file in files)
        record["version"] = hashlib.sha256(digests).hexdigest()[:16]
    with h5py.File(path, "r+") as file:
        file.attrs["selftrain"] = np.bytes_(json.dumps(record))
    assert extract(video_paths, path, encoder_name, quiet=True).extracted == ("b",)
    assert open_features(path).extractor == record
    model = train_model(extract_dataset(video_paths, path, encoder_name))
    expected = locate(video_paths[0], "scene a", model, quiet=True)
    model.save(tmp_path / "model")
    publish_revision(other_encoder_directory, NEW_COMMIT)
    assert locate(video_paths[0], "scene a", tmp_path / "model", quiet=True) == expected


def test_locate_accepts_fps_different_from_training(video_paths, encoder_directory, tmp_path):
    model = train_model(extract_dataset(video_paths, tmp_path / "1.h5", encoder_directory))
    expected = model.predict_dataset(
        extract_dataset(video_paths, tmp_path / "2.h5", encoder_directory, fps=2), top=1
    )
    (actual,) = locate(video_paths[0], "scene a", model, fps=2, top=1, quiet=True)
    assert (actual.start, actual.end) == (expected[0].moments[0].start, expected[0].moments[0].end)


def test_locate_accepts_an_untrained_model(video_paths, encoder_directory):
    model = Grounder.untrained(Match(), [EMBEDDING_DIM], str(encoder_directory))
    assert locate(video_paths[0], "a cat", model, quiet=True) == locate(
        video_paths[0], "a cat", encoder_directory, quiet=True
    )


def test_locate_warns_of_a_truncated_sentence(video_paths, encoder_directory, cli):
    assert (
        f"limit of {MAX_TOKEN_COUNT} tokens"
        in cli("locate", video_paths[0], "x" * 99, "--model", encoder_directory).stderr
    )
    assert (
        "tokens" not in cli("locate", video_paths[0], "x" * 9, "--model", encoder_directory).stderr
    )


def test_locate_suggests_predict_command_when_passed_a_feature_store(
    video_paths, encoder_directory, tmp_path
):
    extract(video_paths, store := tmp_path / "features.h5", encoder_directory, quiet=True)
    for arguments in [(store, "a cat", encoder_directory), (video_paths[0], "a cat", store)]:
        with pytest.raises(InputError, match=r"is a feature file.*selftrain predict"):
            locate(*arguments)
