"""A linear layer that uses oneDNN for large float32 products on a CPU."""

import torch
from torch import Tensor, nn

# Below this many multiplications, a convolution's setup overhead exceeds its gain.
_MIN_CONVOLUTION_MULTIPLICATIONS = 2**23
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `torch.nn.functional.linear`, up to twice as fast in float32 on an AMD CPU.

    torch dispatches float32 matrix products to MKL, which does not use AVX-512 on AMD, and
    convolutions to oneDNN, which does. With AVX-512, large products therefore run as a 1 × 1
    convolution. Without it, MKL is faster.
    """
    if (
        not (inputs.is_cpu and _HAS_AVX512)
        or torch.is_autocast_enabled("cpu")
        or inputs.numel() * len(bias) < _MIN_CONVOLUTION_MULTIPLICATIONS
    ):
        return nn.functional.linear(inputs, weight, bias)
    image = inputs.reshape(1, 1, -1, inputs.shape[-1]).permute(0, 3, 1, 2)
    # Dilation has no effect on a 1 × 1 kernel, but prevents the single-thread fallback to MKL.
    outputs = nn.functional.conv2d(image, weight[..., None, None], bias, dilation=2)
    return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


class Linear(nn.Linear):
    """`nn.Linear` with a faster CPU path for large float32 inputs. It requires a bias.

    Args:
        in_features: Input dimension.
        out_features: Output dimension.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Map (..., in_features) to (..., out_features)."""
        return apply_linear(input, self.weight, self.bias)
