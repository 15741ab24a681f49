import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from selftrain import InputError, extract, open_features
from selftrain_backbones.match.text_encoder import TextEncoder
from selftrain_plugins.extractors import HuggingFaceExtractor
from tests import tiny_encoders
from tests.video.clips import write_gray_video

IMAGES = list(np.random.default_rng(0).integers(0, 256, (3, 40, 56, 3), np.uint8))


@pytest.fixture
def model_directory(siglip_directory, tmp_path):
    return Path(shutil.copytree(siglip_directory, tmp_path / "model"))


@pytest.mark.parametrize(
    "create_model", [tiny_encoders.create_clip_model, tiny_encoders.create_siglip_model]
)
def test_features_match_model_image_embeddings(tmp_path, create_model):
    from transformers import AutoImageProcessor, AutoModel

    directory = create_model(tmp_path)
    inputs = AutoImageProcessor.from_pretrained(directory)(IMAGES, return_tensors="pt")
    expected = AutoModel.from_pretrained(directory)(torch.tensor([[2, 3]]), **inputs).image_embeds
    extractor = HuggingFaceExtractor(directory)
    assert extractor.side == 2 * tiny_encoders.IMAGE_SIZE
    torch.testing.assert_close(extractor.encode(IMAGES), expected, atol=0.02, rtol=0)
    assert (expected[0] - expected[1]).abs().max() > 0.04


def test_loading_is_silent_and_restores_progress_bars(siglip_directory, capfd):
    import transformers

    capfd.readouterr()
    HuggingFaceExtractor(siglip_directory).encode(IMAGES)
    assert capfd.readouterr() == ("", "")
    assert transformers.logging.is_progress_bar_enabled()


def test_local_model_is_recorded_by_absolute_path_and_rejected_when_weights_change(
    model_directory, monkeypatch
):
    monkeypatch.chdir(model_directory.parent)
    video = write_gray_video(Path("v.mp4"), [9])
    extract(video, "f.h5", "model", quiet=True)
    record = open_features("f.h5").extractor
    assert (record["extractor"], record["text_encoder"]) == ("huggingface", str(model_directory))
    assert extract(
        video, "f.h5", extractor=HuggingFaceExtractor(str(model_directory))
    ).unchanged == ("v",)
    weights = load_file(model_directory / "model.safetensors")
    save_file(
        {name: value + 1 for name, value in weights.items()}, model_directory / "model.safetensors"
    )
    with pytest.raises(InputError, match="was extracted with version"):
        extract(video, "f.h5", "model")


def test_pickled_weights_are_rejected(model_directory):
    torch.save(
        load_file(model_directory / "model.safetensors"), model_directory / "pytorch_model.bin"
    )
    (model_directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        HuggingFaceExtractor(str(model_directory)).encode(IMAGES)


def test_remote_code_is_not_executed(model_directory):
    (model_directory / "remote.py").write_text(f"open({str(model_directory / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}
    (model_directory / "config.json").write_text(
        json.dumps({"model_type": "remote", "auto_map": classes})
    )
    with pytest.raises(InputError, match="no custom code"):
        HuggingFaceExtractor(str(model_directory)).encode(IMAGES)
    assert not (model_directory / "ran").exists()


def test_missing_weights_are_rejected(model_directory):
    weights = load_file(model_directory / "model.safetensors")
    del weights["vision_model.post_layernorm.weight"]
    save_file(weights, model_directory / "model.safetensors")
    with pytest.raises(InputError, match="lacks weights"):
        HuggingFaceExtractor(str(model_directory)).encode(IMAGES)


def test_text_only_model_is_rejected(model_directory):
    directory = tiny_encoders.create_sentence_encoder(model_directory)
    with pytest.raises(InputError, match="does not embed both"):
        HuggingFaceExtractor(directory).encode(IMAGES)


def test_siglip_embeds_sentences_with_only_a_sentencepiece_tokenizer(tmp_path):
    import sentencepiece
    from transformers import AutoModel, SiglipTokenizer

    directory = Path(tiny_encoders.create_siglip_model(tmp_path))
    for path in directory.glob("tokenizer*.json"):
        path.unlink()
    with (directory / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a dog runs", "a cat sits"]),
            model_writer=file,
            model_type="char",
            vocab_size=16,
            minloglevel=2,
        )
    tokenizer = SiglipTokenizer(
        str(directory / "spiece.model"),
        model_max_length=tiny_encoders.MAX_TOKEN_COUNT,
        model_input_names=["input_ids"],
    )
    tokenizer.save_pretrained(directory)
    inputs = tokenizer(["a dog sits"], padding="max_length", return_tensors="pt")
    expected = AutoModel.from_pretrained(directory).get_text_features(**inputs).pooler_output

    actual = TextEncoder(str(directory), tiny_encoders.EMBEDDING_DIM)(
        ["a dog sits"], torch.device("cpu")
    )

    assert not (directory / "tokenizer.json").exists()
    assert torch.cosine_similarity(actual, expected).item() > 0.999
