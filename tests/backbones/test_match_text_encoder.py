import copy
import pickle
import sys
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from selftrain import Grounder, GroundingDataset, InputError, PluginError, SelfTrainer
from selftrain_backbones.match import Match, text_encoder
from selftrain_backbones.match.text_encoder import TextEncoder
from tests.tiny_encoders import (
    EMBEDDING_DIM,
    MAX_TOKEN_COUNT,
    create_clip_model,
    create_sentence_encoder,
    create_sentence_transformer,
    create_siglip_model,
    create_t5_encoder,
)

transformers = pytest.importorskip("transformers")
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def bert_directory(tmp_path_factory):
    return create_sentence_encoder(tmp_path_factory.mktemp("bert"))


def load_tokenizer_and_model(directory):
    return (
        transformers.AutoTokenizer.from_pretrained(directory),
        transformers.AutoModel.from_pretrained(directory),
    )


def test_sentence_encoder_is_mean_pooled_and_batch_independent(bert_directory):
    sentences = ["a cat", "a much longer sentence"]
    tokenizer, model = load_tokenizer_and_model(bert_directory)
    tokens = tokenizer(sentences, padding=True, return_tensors="pt")
    token_sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(
        dim=1
    )
    batched_embeddings = TextEncoder(bert_directory, EMBEDDING_DIM)(sentences, CPU)
    torch.testing.assert_close(batched_embeddings, functional.normalize(token_sums, dim=1))
    assert torch.equal(
        batched_embeddings[:1], TextEncoder(bert_directory, EMBEDDING_DIM)(sentences[:1], CPU)
    )


@pytest.mark.parametrize(
    ("create_model", "preprocessed_text", "padding"),
    [(create_clip_model, "A Cat", False), (create_siglip_model, "a cat", "max_length")],
)
def test_text_tower_embedding_equals_text_embeds_of_full_model(
    tmp_path, create_model, preprocessed_text, padding
):
    directory = create_model(tmp_path)
    tokenizer, model = load_tokenizer_and_model(directory)
    tokens = tokenizer(
        [preprocessed_text], padding=padding, max_length=MAX_TOKEN_COUNT, return_tensors="pt"
    )
    expected = model(**tokens, pixel_values=torch.zeros(1, 3, 32, 32)).text_embeds
    torch.testing.assert_close(TextEncoder(directory, EMBEDDING_DIM)(["A Cat"], CPU), expected)


def test_long_sentence_is_truncated_and_cache_is_bounded(bert_directory, monkeypatch):
    monkeypatch.setattr(text_encoder, "_CACHE_CAPACITY", 2)
    encoder = TextEncoder(bert_directory, EMBEDDING_DIM)
    with pytest.warns(UserWarning, match=f"limit of {MAX_TOKEN_COUNT} tokens"):
        vectors = encoder(["x" * 100, "x" * 200, "y", ""], CPU)
    assert torch.equal(vectors[0], vectors[1])
    assert list(encoder._cache) == ["y", ""]


@pytest.mark.parametrize(
    "create_model",
    [create_clip_model, create_siglip_model, partial(create_sentence_transformer, dense_dim=16)],
    ids=["clip", "siglip", "dense"],
)
def test_batched_encoding_equals_single_encoding(tmp_path, create_model):
    directory, sentences = create_model(tmp_path), ["a cat", "a dog", "two birds", "a cow"]
    single_encoder = TextEncoder(directory, EMBEDDING_DIM)
    expected = torch.cat([single_encoder([sentence], CPU) for sentence in sentences])
    actual = TextEncoder(directory, EMBEDDING_DIM)(sentences, CPU)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_queued_sentences_share_one_forward_pass_per_length(bert_directory, monkeypatch):
    encoder, batches = TextEncoder(bert_directory, EMBEDDING_DIM), []
    encode = encoder.load().encode
    monkeypatch.setattr(
        encoder.load(),
        "encode",
        lambda texts, device: batches.append(texts) or encode(texts, device),
    )
    sentences = ["a cat", "two birds", "a dog", "a cat"]
    encoder.queue_sentences(sentences)
    for sentence in sentences:
        encoder([sentence], CPU)
    assert batches == [("a cat", "a dog"), ("two birds",)]


def test_loading_preserves_rng_state(bert_directory):
    initial_state = torch.get_rng_state()
    TextEncoder(bert_directory, EMBEDDING_DIM)(["a cat"], CPU)
    assert torch.equal(torch.get_rng_state(), initial_state)


def test_dimension_mismatch_reports_both_dimensions(bert_directory):
    with pytest.raises(InputError, match=f"dimension {EMBEDDING_DIM}; expected.*dimension 7"):
        TextEncoder(bert_directory, 7)(["a cat"], CPU)


def test_missing_dependency_reports_extra_name(bert_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(PluginError, match=r"\.\[text\]"):
        TextEncoder(bert_directory, EMBEDDING_DIM)(["a cat"], CPU)


def test_pickled_weights_are_rejected(tmp_path):
    directory = create_sentence_encoder(tmp_path)
    torch.save(load_tokenizer_and_model(directory)[1].state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors weights"):
        TextEncoder(directory, EMBEDDING_DIM)(["a cat"], CPU)


def test_encoder_is_lazy_shared_and_absent_from_state_dict(bert_directory):
    match = Grounder.untrained(
        Match(text_encoder="no/such/directory"), [EMBEDDING_DIM], bert_directory
    ).backbone
    encoder = match.sentences.encoder
    assert encoder.name == "no/such/directory"
    assert copy.deepcopy(match).sentences.encoder is encoder
    assert pickle.loads(pickle.dumps(match)).sentences.encoder.name == encoder.name
    match_without_encoder = Grounder.untrained(Match(), [EMBEDDING_DIM]).backbone
    assert match.state_dict().keys() == match_without_encoder.state_dict().keys()


def test_untrained_model_uses_encoder_similarity_after_reload(bert_directory, tmp_path):
    vector = TextEncoder(bert_directory, EMBEDDING_DIM)(["a cat"], CPU)[0].numpy()
    frames = 0.03 * np.random.default_rng(0).standard_normal((3600, EMBEDDING_DIM)) + np.roll(
        vector, 1
    )
    frames[3541:3546] += 2 * vector
    Grounder.untrained(Match(), [EMBEDDING_DIM], bert_directory).save(tmp_path / "model")
    model = Grounder.load(tmp_path / "model", device="cpu")

    moments = model.predict(frames, "a cat", duration=3600)
    assert len(moments) == 5
    assert (moments[0].start, moments[0].end) == pytest.approx((3541, 3546), abs=0.01)
    curve = model.backbone.similarity(model.batch(frames, ["a cat"]))[0].detach()
    np.testing.assert_allclose(curve, frames @ vector / np.linalg.norm(frames, axis=1), atol=1e-5)


def test_training_preserves_encoder_similarity_when_dataset_is_small(bert_directory):
    videos = np.random.default_rng(0).standard_normal((6, 20, EMBEDDING_DIM))
    rows = [{"vid": str(video), "query": f"scene {video}", "duration": 20} for video in range(6)]
    dataset = GroundingDataset(rows, {str(video): frames for video, frames in enumerate(videos)})
    trainer = SelfTrainer(
        Match(), recipe="backbone", epochs=10, text_encoder=bert_directory, quiet=True
    )
    untrained_curve, trained_curve = (
        model.backbone.similarity(model.batch(videos[0], ["scene 0"]))
        for model in (
            Grounder.untrained(Match(), [EMBEDDING_DIM], bert_directory),
            trainer.fit(dataset),
        )
    )
    torch.testing.assert_close(trained_curve, untrained_curve, atol=1e-3, rtol=0)


def embed_sentence(model, sentence):
    """Return the sentence embedding, as its similarity to the standard basis vectors."""
    batch = model.batch(np.eye(sum(model.preparation.widths)), [sentence])
    return model.backbone.similarity(batch)[0].detach()


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "cls"},
        {"dense_dim": 12},
        {"prompt": "query "},
        {"create_base": create_t5_encoder, "dense_dim": 16},
    ],
    ids=["cls", "dense", "prompt", "t5"],
)
def test_embeddings_match_sentence_transformers(tmp_path, options):
    from sentence_transformers import SentenceTransformer

    directory = create_sentence_transformer(tmp_path / "encoder", **options)
    expected = SentenceTransformer(directory, device="cpu").encode("a cat", convert_to_tensor=True)
    Grounder.untrained(Match(), [len(expected)], directory).save(tmp_path / "model")
    actual = embed_sentence(Grounder.load(tmp_path / "model", device="cpu"), "a cat")
    assert functional.cosine_similarity(actual, expected, dim=0) > 0.999


def test_t5_without_modules_is_mean_pooled(tmp_path):
    directory = create_t5_encoder(tmp_path)
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(["a cat"], return_tensors="pt")
    states = transformers.T5EncoderModel.from_pretrained(directory)(**tokens).last_hidden_state
    expected = functional.normalize(states.mean(dim=1))
    torch.testing.assert_close(TextEncoder(directory, EMBEDDING_DIM)(["a cat"], CPU), expected)


@pytest.mark.parametrize(
    "create_model", [create_sentence_encoder, create_sentence_transformer, create_clip_model]
)
def test_misnamed_weights_are_rejected(tmp_path, create_model):
    directory, path = create_model(tmp_path), tmp_path / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    name = next(name for name in weights if "layer" in name and "vision" not in name)
    weights[f"misnamed.{name}"] = weights.pop(name)
    save_file(weights, path, metadata={"format": "pt"})
    with pytest.raises(InputError, match="lacks weights"):
        TextEncoder(directory, EMBEDDING_DIM)(["a cat"], CPU)


def test_missing_pooler_is_accepted(bert_directory, tmp_path):
    directory, path = create_sentence_encoder(tmp_path), tmp_path / "model.safetensors"
    weights = {
        name: value.clone() for name, value in load_file(path).items() if "pooler" not in name
    }
    save_file(weights, path, metadata={"format": "pt"})
    assert torch.equal(
        *(TextEncoder(name, EMBEDDING_DIM)(["a cat"], CPU) for name in (directory, bert_directory))
    )


def test_pickled_dense_layer_is_rejected(tmp_path):
    directory = create_sentence_transformer(tmp_path, dense_dim=EMBEDDING_DIM)
    path = tmp_path / "2_Dense" / "model.safetensors"
    torch.save(load_file(path), path.with_name("pytorch_model.bin"))
    path.unlink()
    with pytest.raises(InputError, match="is a pickle"):
        TextEncoder(directory, EMBEDDING_DIM)(["a cat"], CPU)


def test_prompt_counts_toward_the_token_limit(tmp_path):
    encoder = TextEncoder(create_sentence_transformer(tmp_path, prompt="p" * 10), EMBEDDING_DIM)
    with warnings.catch_warnings(action="error", category=UserWarning):
        encoder(["x" * (MAX_TOKEN_COUNT - 12)], CPU)
    with pytest.warns(UserWarning, match=f"limit of {MAX_TOKEN_COUNT} tokens"):
        encoder(["x" * (MAX_TOKEN_COUNT - 11)], CPU)


@pytest.mark.parametrize(
    "create_model", [create_sentence_encoder, create_sentence_transformer, create_clip_model]
)
def test_missing_tokenizer_files_are_rejected(tmp_path, create_model):
    directory = create_model(tmp_path)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="no tokenizer files"):
        TextEncoder(directory, EMBEDDING_DIM)(["a cat"], CPU)
