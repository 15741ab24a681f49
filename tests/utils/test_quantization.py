import pytest
import torch
from torch import nn

from selftrain.utils import quantization


@pytest.mark.skipif(not quantization.has_packed_float16(), reason="needs an x86 CPU with AVX2")
@pytest.mark.parametrize(
    ("layer_class", "max_error"),
    [(quantization.Int8Linear, 0.03), (quantization.Float16Linear, 1e-3)],
)
@torch.no_grad()
def test_quantized_network_approximates_float32_despite_outliers(layer_class, max_error):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 5, bias=False)), nn.Linear(5, 9)
    )
    rows = torch.randn(2, 50, 64)
    rows[..., 7] *= 10
    expected = network(rows)

    quantization.quantize_linear_layers(network, layer_class)

    assert [type(layer) for layer in (*network[0], network[1])] == [layer_class] * 2 + [nn.Linear]
    assert (network(rows) - expected).norm() / expected.norm() < max_error
