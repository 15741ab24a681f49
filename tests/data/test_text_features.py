import json
import pickle

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader

from selftrain import (
    Grounder,
    GroundingDataset,
    InputError,
    Inputs,
    PluginError,
    Proposals,
    SelfTrainer,
    compare,
)
from selftrain.data.text_space import (
    MIN_ALIGNMENT_SCORE,
    MIN_PEAK_SCORE,
    compute_alignment_score,
    compute_peak_score,
    pool_segments,
)
from selftrain.io.dataset_validation import validate_dataset
from selftrain.testing import check_backbone
from selftrain_backbones.match import Match
from tests.manual import get_code_blocks, run_commands
from tests.tiny_encoders import create_sentence_transformer

PAGE = "docs/text-features.md"
FEATURE_DIM, CONCEPT_COUNT, FRAME_COUNT = 32, 8, 24
CONCEPT_VECTORS = (
    np.random.default_rng(0).standard_normal((CONCEPT_COUNT, FEATURE_DIM)).astype(np.float32)
)
ROTATION_MATRIX = np.linalg.qr(
    np.random.default_rng(1).standard_normal((FEATURE_DIM, FEATURE_DIM))
)[0]
UP_PROJECTION_MATRIX = np.random.default_rng(2).standard_normal((FEATURE_DIM, 48))


def create_split(first_qid, row_count):
    """Every sentence is one unique word, so only its text features reveal its concept."""
    generator = np.random.default_rng(first_qid)
    rows, videos = [], {}
    for qid in range(first_qid, first_qid + row_count):
        start, frames = (
            int(generator.integers(16)),
            generator.standard_normal((FRAME_COUNT, FEATURE_DIM)),
        )
        frames[start : start + 8] += 2 * CONCEPT_VECTORS[qid % CONCEPT_COUNT]
        videos[f"v{qid}"] = frames.astype(np.float32)
        rows.append(
            {"qid": qid, "vid": f"v{qid}", "query": f"{qid}", "duration": FRAME_COUNT}
            | {"relevant_windows": [[start, start + 8]]}
        )
    return rows, videos


TRAIN, TEST = create_split(1000, 96), create_split(2000, 16)
TEXT_FEATURES_BY_QID = {
    row["qid"]: CONCEPT_VECTORS[row["qid"] % CONCEPT_COUNT] for row in TRAIN[0] + TEST[0]
}
FRAMES = TEST[1]["v2000"]


def encode_sentences(sentences):
    return np.stack([TEXT_FEATURES_BY_QID[int(sentence)] for sentence in sentences])


def fit_model(dataset, backbone="match", validation=None, **options):
    options = {"recipe": "backbone", "epochs": 1, "quiet": True, "device": "cpu"} | options
    return SelfTrainer(backbone, **options).fit(dataset, validation)


def assert_equal_weights(first_model, second_model):
    torch.testing.assert_close(
        first_model.backbone.state_dict(), second_model.backbone.state_dict()
    )


@pytest.fixture(scope="module")
def model():
    return fit_model(GroundingDataset(*TRAIN, text_features=TEXT_FEATURES_BY_QID))


class TokenBackbone(nn.Module):
    def inputs(self):
        return Inputs(token_features=True)

    def build(self, spec):
        self.head = nn.Linear(spec.token_feature_dim, 1)

    def proposals(self, batch):
        scores = self.head(batch.token_features.sum(dim=1))
        return Proposals(torch.tensor([[0.0, 1.0]]).expand(len(batch), 1, 2), scores)

    def loss(self, batch, proposals, progress):
        return {"score": proposals.scores.square().mean()}


def write_store(directory, layout, tokens):
    if layout == "mapping":
        return {7: torch.from_numpy(tokens)}
    if layout in ("h5", "h5 group"):
        with h5py.File(directory / "text.h5", "w") as file:
            file["7" if layout == "h5" else "qid7/last_hidden_state"] = tokens
        return directory / "text.h5"
    if layout == "archive":
        np.savez(directory / "text.npz", qid7=tokens)
        return directory / "text.npz"
    if layout == "npy":
        np.save(directory / "7.npy", tokens)
    elif layout == "pt":
        torch.save({"last_hidden_state": torch.from_numpy(tokens)}, directory / "qid7.pt")
    return directory


@pytest.mark.parametrize("layout", ["mapping", "h5", "h5 group", "archive", "npy", "pt"])
@pytest.mark.parametrize("tokens", [[2.0, 4.0], [[1.0, 3.0], [3.0, 5.0], [0.0, 0.0]]])
def test_every_layout_yields_mean_of_unpadded_tokens(tmp_path, layout, tokens):
    source = write_store(tmp_path, layout, np.array(tokens, np.float16))
    rows = [{"qid": 7, "vid": "a", "query": "x"}]
    dataset = GroundingDataset(rows, {"a": FRAMES}, text_features=source)
    assert pickle.loads(pickle.dumps(dataset))[0]["text_features"].tolist() == [2, 4]


def test_moment_detr_directory_reaches_custom_backbone(tmp_path):
    for qid, token_count in ((1, 2), (2, 3)):
        tokens = np.full((token_count, 5), qid)
        np.savez(tmp_path / f"qid{qid}.npz", last_hidden_state=tokens, pooler_output=[qid, 9])
    rows = [{"qid": qid, "vid": "a", "query": f"text {qid}"} for qid in (1, 2)]
    dataset = GroundingDataset(rows, {"a": FRAMES}, text_features=tmp_path)
    (batch,) = fit_model(dataset, TokenBackbone).iter_batches(dataset)
    assert batch.text_features.tolist() == [[1, 9], [2, 9]]
    assert batch.token_features[..., 0].tolist() == [[1, 1, 0], [2, 2, 2]]
    assert batch.token_mask.tolist() == [[True, True, False], [True, True, True]]


def test_shared_space_grounds_unknown_words_after_reload(model, tmp_path):
    model.save(tmp_path)
    loaded_model, test = (
        Grounder.load(tmp_path),
        GroundingDataset(*TEST, text_features=TEXT_FEATURES_BY_QID),
    )
    assert loaded_model.backbone.sentences.is_in_frame_space
    assert loaded_model.evaluate(test)["mIoU"] > 85
    moments = loaded_model.predict(
        FRAMES, "2000", FRAME_COUNT, text_features=TEXT_FEATURES_BY_QID[2000]
    )
    assert moments[0].start == model.predict_dataset(test)[0].moments[0].start


@pytest.mark.parametrize(
    "matrix", [ROTATION_MATRIX, UP_PROJECTION_MATRIX], ids=["rotated", "wider"]
)
def test_other_space_gets_learned_projection(matrix):
    vectors = {qid: vector @ matrix + 1 for qid, vector in TEXT_FEATURES_BY_QID.items()}
    trained_model = fit_model(GroundingDataset(*TRAIN, text_features=vectors), epochs=7)
    assert not trained_model.backbone.sentences.is_in_frame_space
    assert trained_model.evaluate(GroundingDataset(*TEST, text_features=vectors))["mIoU"] > 75


def test_shared_stream_and_pooling_are_detected():
    unaligned_stream = {video: np.roll(frames, 1, axis=1) for video, frames in TRAIN[1].items()}
    features = {
        qid: {"pooler_output": vector @ ROTATION_MATRIX, "last_hidden_state": vector[None]}
        for qid, vector in TEXT_FEATURES_BY_QID.items()
    }
    trained_model = fit_model(
        GroundingDataset(TRAIN[0], [unaligned_stream, TRAIN[1]], text_features=features)
    )
    record = trained_model.preparation.provenance.text_features
    assert (record.offset, record.pooling) == (FEATURE_DIM, "mean")


def test_alignment_score_has_zero_mean_and_unit_std_under_random_rotation():
    generator = np.random.default_rng(0)
    vectors = CONCEPT_VECTORS[generator.integers(CONCEPT_COUNT, size=200)]
    rotations, triangular_factors = np.linalg.qr(
        generator.standard_normal((300, FEATURE_DIM, FEATURE_DIM))
    )
    rotations *= np.sign(np.diagonal(triangular_factors, axis1=1, axis2=2))[:, None]
    scores = [compute_alignment_score(vectors @ rotation, vectors) for rotation in rotations]
    assert (np.mean(scores), np.std(scores)) == pytest.approx((0, 1), abs=0.2)
    assert compute_alignment_score(vectors, vectors) > 10


def create_all_concepts_split(frame_count):
    """Every video contains each concept for 3 frames, so its mean frame identifies none."""
    generator = np.random.default_rng(0)
    rows, videos = [], {}
    for qid in range(1000, 1032):
        frames = 0.5 * generator.standard_normal((frame_count, FEATURE_DIM))
        starts = 3 * generator.permutation(frame_count // 3)[:CONCEPT_COUNT]
        for start, concept in zip(starts.tolist(), CONCEPT_VECTORS, strict=True):
            frames[start : start + 3] += concept
        videos[f"v{qid}"], start = frames.astype(np.float32), int(starts[qid % CONCEPT_COUNT])
        rows.append(
            {"qid": qid, "vid": f"v{qid}", "query": f"{qid}", "duration": frame_count}
            | {"relevant_windows": [[start, start + 3]]}
        )
    return rows, videos


def get_stream_offset(model):
    return model.preparation.provenance.text_features.offset


@pytest.mark.parametrize("frame_count", [30, 300])
def test_shared_space_is_detected_within_videos(frame_count):
    rows, videos = create_all_concepts_split(frame_count)
    sentence_vectors = np.stack([TEXT_FEATURES_BY_QID[row["qid"]] for row in rows])
    video_means = [frames.mean(axis=0) for frames in videos.values()]
    assert compute_alignment_score(sentence_vectors, video_means) < MIN_ALIGNMENT_SCORE
    dataset = GroundingDataset(rows, videos, text_features=TEXT_FEATURES_BY_QID)
    trained_model = fit_model(dataset)
    assert get_stream_offset(trained_model) == 0
    assert trained_model.evaluate(dataset)["mIoU"] > 60
    for matrix in (
        ROTATION_MATRIX,
        UP_PROJECTION_MATRIX[:, :FEATURE_DIM],
    ):  # a rotation, and another model
        vectors = {qid: vector @ matrix for qid, vector in TEXT_FEATURES_BY_QID.items()}
        dataset = GroundingDataset(rows, videos, text_features=vectors)
        assert get_stream_offset(fit_model(dataset, epochs=0)) is None


def test_peak_score_has_zero_mean_and_unit_std_under_random_rotation():
    segments = list(create_all_concepts_split(30)[1].values())
    sentence_vectors = CONCEPT_VECTORS[np.arange(len(segments)) % CONCEPT_COUNT]
    rotations, triangular_factors = np.linalg.qr(
        np.random.default_rng(0).standard_normal((200, FEATURE_DIM, FEATURE_DIM))
    )
    rotations *= np.sign(np.diagonal(triangular_factors, axis1=1, axis2=2))[:, None]
    scores = [compute_peak_score(sentence_vectors @ rotation, segments) for rotation in rotations]
    assert (np.mean(scores), np.std(scores)) == pytest.approx((0, 1), abs=0.2)
    assert max(scores) < MIN_PEAK_SCORE < compute_peak_score(sentence_vectors, segments)
    assert compute_peak_score(sentence_vectors, [frames[:1] for frames in segments]) == 0


def test_long_video_is_pooled_to_128_segments():
    frames = np.arange(256, dtype=np.float32)[:, None]
    assert pool_segments(frames)[:, 0].tolist() == [2 * index + 0.5 for index in range(128)]
    assert np.array_equal(pool_segments(frames[:5]), frames[:5])


def test_text_space_overrides_detection_and_is_verified_on_resume(tmp_path):
    dataset = GroundingDataset(*TRAIN, text_features=TEXT_FEATURES_BY_QID)
    assert get_stream_offset(fit_model(dataset, text_space="separate", out=tmp_path)) is None
    with pytest.raises(InputError, match="text_space was 'separate'"):
        fit_model(dataset, out=tmp_path, resume=True)
    vectors = {qid: vector @ ROTATION_MATRIX for qid, vector in TEXT_FEATURES_BY_QID.items()}
    dataset = GroundingDataset(*TRAIN, text_features=vectors)
    assert get_stream_offset(fit_model(dataset, text_space="shared")) == 0


@pytest.mark.parametrize(
    ("text_space", "vectors", "message"),
    [
        ("same", TEXT_FEATURES_BY_QID, "text_space must be one of.*not 'same'"),
        ("shared", None, "text_space has no effect"),
        (
            "shared",
            dict.fromkeys(TEXT_FEATURES_BY_QID, np.ones(5)),
            r"dimension 5, but the streams have \[32\]",
        ),
    ],
)
def test_invalid_text_space_is_rejected(text_space, vectors, message):
    with pytest.raises(InputError, match=message):
        fit_model(GroundingDataset(*TRAIN, text_features=vectors), text_space=text_space)


def test_all_input_forms_train_the_same_weights(model):
    rows, videos = TRAIN
    inline_rows = [row | {"query_feat": TEXT_FEATURES_BY_QID[row["qid"]].tolist()} for row in rows]
    items = [row | {"frames": videos[row["vid"]]} for row in inline_rows]
    parts = [
        GroundingDataset(part, videos, text_features=TEXT_FEATURES_BY_QID)
        for part in (rows[:9], rows[9:])
    ]
    loader = DataLoader(
        GroundingDataset(*TRAIN, text_features=TEXT_FEATURES_BY_QID),
        batch_size=32,
        shuffle=True,
        collate_fn=lambda samples: [(sample["frames"], sample["sentence"]) for sample in samples],
    )
    for dataset in (GroundingDataset(inline_rows, videos), items, ConcatDataset(parts), loader):
        assert_equal_weights(fit_model(dataset), model)
    assert_equal_weights(fit_model(GroundingDataset(*TRAIN), text_encoder=encode_sentences), model)


def test_prediction_without_required_features_raises(model):
    with pytest.raises(InputError, match=r"trained with text features.*--text-features"):
        model.predict(FRAMES, "2000", FRAME_COUNT)
    with pytest.raises(InputError, match="trained with text features"):
        model.evaluate(GroundingDataset(*TEST))
    with pytest.raises(InputError, match="validation or test rows have none"):
        fit_model(
            GroundingDataset(*TRAIN, text_features=TEXT_FEATURES_BY_QID),
            "match",
            GroundingDataset(*TEST),
        )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones(5), f"dimension 5, but the training text features have {FEATURE_DIM}"),
        (np.full(FEATURE_DIM, np.nan), "nan"),
        (np.ones((2, 3, FEATURE_DIM)), r"shape \(2, 3, 32\)"),
        ("text", "Text features must be"),
    ],
)
def test_invalid_array_is_rejected(model, value, message):
    with pytest.raises(InputError, match=message):
        model.predict(FRAMES, "2000", FRAME_COUNT, text_features=value)


def test_missing_or_ambiguous_qid_error_includes_qid():
    vectors = {qid: vector for qid, vector in TEXT_FEATURES_BY_QID.items() if qid != 1005}
    with pytest.raises(InputError, match="lacks text features for 1 qid: 1005"):
        GroundingDataset(*TRAIN, text_features=vectors)
    with pytest.raises(InputError, match="qid 1000 denotes both"):
        GroundingDataset([row | {"qid": 1000} for row in TRAIN[0]], TRAIN[1], text_features=vectors)


def test_conformance_checks_pass_with_text_features():
    dataset = GroundingDataset(TRAIN[0][:16], TRAIN[1], text_features=TEXT_FEATURES_BY_QID)
    assert "feature rate" in check_backbone("match", dataset, skip=["self-training"]).passed


def test_manual_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "clip_text_features").mkdir()
    with h5py.File("features.h5", "w") as file:
        for name, (rows, videos) in (("train", TRAIN), ("test", TEST)):
            rows = [row | {"qid": row["qid"] - 1000} for row in rows[:16]]
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            for row in rows:
                file[row["vid"]], vector = (
                    videos[row["vid"]],
                    TEXT_FEATURES_BY_QID[int(row["query"])],
                )
                np.savez(directory / f"qid{row['qid']}.npz", pooler_output=vector)
    namespace = {"encode_sentences": encode_sentences}
    for code in get_code_blocks(PAGE, "python"):
        exec(code, namespace)
    assert namespace["moments"][0].start == pytest.approx(
        TRAIN[0][7]["relevant_windows"][0][0], abs=1
    )
    run_commands(cli, get_code_blocks(PAGE, "sh")[0])
    assert json.loads((tmp_path / "run/run.json").read_text())["files"]["text_features"] == str(
        directory
    )

    run_commands(
        cli,
        "selftrain train --config run/run.json --text-space separate --rounds 0 --out separate\n"
        "selftrain train --config separate/run.json --out repeated",
    )
    assert [get_stream_offset(Grounder.load(name)) for name in ("run", "repeated")] == [0, None]

    assert (
        validate_dataset("train.jsonl", text_features=directory).summary["text_feature_dim"]
        == FEATURE_DIM
    )
    (directory / "qid7.npz").write_bytes(b"truncated")
    assert "qid7.npz" in validate_dataset("train.jsonl", text_features=directory).errors[0]


def test_files_without_qids_cannot_share_a_store():
    vectors = dict(enumerate(TEXT_FEATURES_BY_QID.values()))
    train, validation = (
        GroundingDataset([row | {"qid": None} for row in rows], videos, text_features=vectors)
        for rows, videos in (TRAIN, TEST)
    )
    with pytest.raises(InputError, match="same qids for different sentences"):
        fit_model(train, validation=validation)


def test_unusable_features_are_reported():
    model_without_text_features = fit_model(GroundingDataset(*TRAIN))
    with pytest.warns(UserWarning, match="text_features is ignored"):
        model_without_text_features.predict_dataset(
            GroundingDataset(*TEST, text_features=TEXT_FEATURES_BY_QID)
        )
    with pytest.raises(InputError, match="also has a text_encoder"):
        fit_model(
            GroundingDataset(*TRAIN, text_features=TEXT_FEATURES_BY_QID),
            text_encoder=encode_sentences,
        )


def test_student_that_ignores_features_predicts_without_them():
    train = GroundingDataset(TRAIN[0][:16], TRAIN[1], text_features=TEXT_FEATURES_BY_QID)
    trained_model = fit_model(train, "cnm", validation=GroundingDataset(*TEST))
    assert trained_model.predict(FRAMES, "1000", FRAME_COUNT)
    assert (
        trained_model.record["validation"]["mIoU"]
        == trained_model.evaluate(GroundingDataset(*TEST))["mIoU"]
    )


def test_resume_rejects_changed_features(tmp_path):
    fit_model(GroundingDataset(*TRAIN, text_features=TEXT_FEATURES_BY_QID), out=tmp_path)
    changed_dataset = GroundingDataset(
        *TRAIN, text_features=TEXT_FEATURES_BY_QID | {1003: np.ones(FEATURE_DIM)}
    )
    with pytest.raises(InputError, match=r"data\.text_features was"):
        fit_model(changed_dataset, out=tmp_path, resume=True)


def test_text_encoder_callable_must_be_passed_again_on_load(model, tmp_path):
    trained_model = fit_model(
        GroundingDataset(*TRAIN), text_encoder=encode_sentences, out=tmp_path / "a"
    )
    with pytest.raises(InputError, match="text_encoder=encode_sentences, a Python object"):
        Grounder.load(tmp_path / "a")
    with pytest.raises(InputError, match="differently than in training"):
        Grounder.load(tmp_path / "a", text_encoder=lambda texts: -encode_sentences(texts))
    with pytest.raises(InputError, match="include_encoder=True cannot save"):
        trained_model.save(tmp_path / "b", include_encoder=True)
    model.save(tmp_path / "b")  # trained with precomputed features
    for name in "ab":
        loaded_model = Grounder.load(tmp_path / name, text_encoder=encode_sentences)
        assert loaded_model.predict(FRAMES, "2000", 24) == trained_model.predict(FRAMES, "2000", 24)


def test_invalid_text_encoder_callable_raises():
    with pytest.raises(InputError, match=r"returned shape \(32,\) for 96 sentences"):
        fit_model(GroundingDataset(*TRAIN), text_encoder=lambda _: CONCEPT_VECTORS[0])
    with pytest.raises(PluginError, match="It must map a list"):
        fit_model(GroundingDataset(*TRAIN), text_encoder=lambda text: text.lower())


def test_untrained_model_accepts_callable():
    zero_shot_model = Grounder.untrained(
        Match(), [FEATURE_DIM], lambda texts: CONCEPT_VECTORS[[0] * len(texts)]
    )
    moment = zero_shot_model.predict(FRAMES, "anything", FRAME_COUNT)[0]
    assert [moment.start, moment.end] == pytest.approx(TEST[0][0]["relevant_windows"][0], abs=1)


def test_sentence_transformer_is_saved_with_model(model, tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    encoder = sentence_transformers.SentenceTransformer(
        create_sentence_transformer(tmp_path / "encoder")
    )
    trained_model = fit_model(GroundingDataset(*TRAIN), text_encoder=encoder)
    next(encoder.parameters()).data.zero_()
    trained_model.save(tmp_path / "model")
    actual = Grounder.load(tmp_path / "model").predict(FRAMES, "a cat", FRAME_COUNT)
    assert actual == trained_model.predict(FRAMES, "a cat", FRAME_COUNT)

    (modules_path,) = (tmp_path / "model").glob("*/modules.json")
    modules_path.write_text(json.dumps([{"type": "other_package.Module", "path": ""}]))
    with pytest.raises(InputError, match="third-party module"):
        Grounder.load(tmp_path / "model")
    model.save(tmp_path / "model")
    assert not modules_path.parent.exists()


def test_comparison_is_evaluated_again_when_test_features_change(tmp_path):
    def compute_test_miou(test_vectors):
        train = GroundingDataset(*TRAIN, text_features=TEXT_FEATURES_BY_QID)
        test = GroundingDataset(*TEST, text_features=test_vectors)
        options = {"recipes": ["backbone"], "seeds": 1, "epochs": 1, "quiet": True}
        (result,) = compare(train, test, tmp_path, **options).results
        return result.runs[0].trials["test"].values["mIoU"]

    assert compute_test_miou(TEXT_FEATURES_BY_QID) > 85
    assert compute_test_miou({qid: -vector for qid, vector in TEXT_FEATURES_BY_QID.items()}) < 40
