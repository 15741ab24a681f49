"""The plain torch text encoders against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from selftrain import PretrainedModel
from selftrain_backbones.match import direct_encoders
from selftrain_backbones.match.direct_encoders import (
    BertEncoder,
    SiglipEncoder,
    load_direct_encoder,
)
from selftrain_backbones.match.encoder_models import load_encoder_model
from tests import tiny_encoders

CPU = torch.device("cpu")
SENTENCE_BATCHES = [["Red car", "blue ox"], [""], ["a long sentence " * 9]]
MINILM, SIGLIP = "sentence-transformers/all-MiniLM-L6-v2", "google/siglip2-base-patch16-224"


def get_cached_source(name):
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} is not cached")
    return PretrainedModel.from_name(name)


@torch.no_grad()
def test_bert_encoder_matches_transformers(tmp_path):
    directory = tiny_encoders.create_sentence_encoder(tmp_path)
    reference = load_encoder_model(PretrainedModel.from_name(directory))
    encoder = BertEncoder(tmp_path, head_count=2, max_token_count=tiny_encoders.MAX_TOKEN_COUNT)
    assert not isinstance(reference, BertEncoder)
    for sentences in SENTENCE_BATCHES:
        assert encoder.count_tokens(sentences) == reference.count_tokens(sentences)
        torch.testing.assert_close(encoder.encode(sentences, CPU), reference.encode(sentences, CPU))
    mixed_sentences = [sentence for sentences in SENTENCE_BATCHES for sentence in sentences]
    expected = torch.cat([reference.encode(sentences, CPU) for sentences in SENTENCE_BATCHES])
    torch.testing.assert_close(encoder.encode(mixed_sentences, CPU), expected)


@torch.no_grad()
def test_siglip_encoder_matches_transformers(tmp_path, monkeypatch):
    directory = tiny_encoders.create_siglip_model(tmp_path)
    reference = load_encoder_model(PretrainedModel.from_name(directory))
    encoder, tokenizer = (
        SiglipEncoder(tmp_path, 2),
        Tokenizer.from_file(f"{directory}/tokenizer.json"),
    )
    monkeypatch.setattr(direct_encoders, "_END_ID", tokenizer.token_to_id("[SEP]"))
    encoder.tokenize_sentence = lambda text: tokenizer.encode(text.lower()).ids[:-1]
    for sentences in SENTENCE_BATCHES:
        assert encoder.count_tokens(sentences) == reference.count_tokens(sentences)
        torch.testing.assert_close(encoder.encode(sentences, CPU), reference.encode(sentences, CPU))


def test_default_siglip_tokens_match_tokenizer_json():
    source = get_cached_source(SIGLIP)
    encoder = load_direct_encoder(source)
    tokenizer = Tokenizer.from_file(str(source.fetch_directory() / "tokenizer.json"))
    tokenizer.no_padding()

    @given(st.lists(st.text(max_size=4) | st.sampled_from([" ", "\n", "<pad>", "<b>", "▁", "Car"])))
    def check_tokens(parts):
        text = "".join(parts)
        assert encoder.tokenize_sentence(text) == tokenizer.encode(text.lower()).ids[:-1]

    check_tokens()


def test_copy_of_default_model_uses_direct_encoder_unless_config_differs(tmp_path):
    directory = Path(
        shutil.copytree(get_cached_source(MINILM).fetch_directory(), tmp_path / "copy")
    )
    assert isinstance(load_direct_encoder(PretrainedModel.from_name(directory)), BertEncoder)
    (directory / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 8}))
    assert load_direct_encoder(PretrainedModel.from_name(directory)) is None
