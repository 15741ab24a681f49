"""The approximate image tower against transformers."""

import numpy as np
import pytest
import torch
from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel

from selftrain import has_fast_int8
from selftrain_plugins import extractors
from selftrain_plugins.siglip import SiglipImageTower

LAYER_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
NEEDS_INT8 = pytest.mark.skipif(not has_fast_int8(), reason="this CPU does not use int8")


@pytest.fixture(scope="module")
def reference_model_outputs(tmp_path_factory):
    """A tiny model's directory, (5, 3, 32, 32) pixels, and their embeddings."""
    vision_config = LAYER_SIZES | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8}
    text_config = LAYER_SIZES | {"num_hidden_layers": 1, "vocab_size": 8}
    directory = tmp_path_factory.mktemp("siglip")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = SiglipModel(SiglipConfig(text_config=text_config, vision_config=vision_config))
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)  # biases are initially zero
        model.save_pretrained(directory)
        pixels = torch.rand(5, 3, 32, 32) * 2 - 1
        embeddings = model.get_image_features(pixels).pooler_output
    return directory, pixels, embeddings


@pytest.mark.parametrize(
    ("dtype", "quantize", "max_relative_error"),
    [
        (torch.float32, False, 0.001),
        (torch.bfloat16, False, 0.03),
        pytest.param(torch.float32, True, 0.05, marks=NEEDS_INT8),
        pytest.param(torch.bfloat16, True, 0.05, marks=NEEDS_INT8),
    ],
)
def test_tower_matches_transformers(reference_model_outputs, dtype, quantize, max_relative_error):
    directory, pixels, expected = reference_model_outputs
    tower = SiglipImageTower(directory, dtype, quantize, head_count=2)
    tolerance = max_relative_error * expected.norm(dim=1)
    assert ((tower.encode_pixels(pixels) - expected).norm(dim=1) < tolerance).all()
    assert (tower.encode_pixels(pixels[3:4]) - expected[3]).norm() < tolerance[3]
    assert torch.pdist(expected).min() > 3 * tolerance.max()


def test_preprocessing_matches_processor_of_default_model():
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in ((448, 796), (3, 90))]
    processor = SiglipImageProcessor(resample=2)
    expected = processor(images, input_data_format="channels_last", return_tensors="pt")
    # The processor's torchvision backend may round differently by one level.
    actual = extractors._preprocess_images(images)
    torch.testing.assert_close(actual, expected["pixel_values"], atol=1.01 / 127.5, rtol=0)
