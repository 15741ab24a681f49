"""Linear layers with low-precision weights, for inference on an x86 CPU."""

import functools

import torch
from torch import Tensor, nn

# The 32 × 32 matrix H, applied to each block of 32 channels.
_HADAMARD_SIGNS = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 5)
_MAX_QUANTIZED_WEIGHT = 63  # without VNNI, the sum of two products must fit in int16
_ZERO_POINT = 128


def has_fast_int8() -> bool:
    """Return whether `Int8Linear` is faster on this CPU than bfloat16 and float32 products."""
    capabilities = torch.cpu.get_capabilities()
    is_supported = capabilities.get("avx2") and hasattr(torch.ops.onednn, "qlinear_pointwise")
    return bool(is_supported) and not capabilities.get("amx_bf16")


def has_packed_float16() -> bool:
    """Return whether this CPU and build of torch can run `Float16Linear`."""
    return (
        bool(torch.cpu.get_capabilities().get("avx2"))
        and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
        and torch.backends.quantized.engine in ("x86", "fbgemm")
    )


class Float16Linear(nn.Module):
    """A float32 linear layer with float16 weights. It is fast for a few rows, as in decoding.

    Args:
        weight: (output_dim, input_dim) float32.
        bias: (output_dim,) float32.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self._packed_parameters = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, rows: Tensor) -> Tensor:
        """Map (..., input_dim) to (..., output_dim), without gradients."""
        output: Tensor = torch.ops.quantized.linear_dynamic_fp16(rows, self._packed_parameters)
        return output


class Int8Linear(nn.Module):
    """A linear layer with int8 products. It is fast for hundreds of rows.

    A Hadamard rotation spreads outliers over the channels. Rounding then uses one scale per output
    channel and, at each call, one per input row.

    Args:
        weight: (output_dim, input_dim) float32, with input_dim a multiple of 32.
        bias: (output_dim,), of the dtype of the inputs and outputs: float32 or bfloat16.
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        # Both factors are multiplied by H, and H Hᵀ = 32 I.
        weight, scales = _rotate_and_round(weight / len(_HADAMARD_SIGNS), _MAX_QUANTIZED_WEIGHT)
        packed_weight = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), None)
        zero_points = torch.zeros(len(bias), dtype=torch.int64)
        # After the weight: no bias, an output scale of 1 and zero point of 0.
        self._arguments = (packed_weight, scales[:, 0], zero_points, None, 1.0, 0, torch.float32)
        self._bias = bias

    def forward(self, rows: Tensor) -> Tensor:
        """Map (..., input_dim) to (..., output_dim), without gradients."""
        values, scales = _rotate_and_round(rows, _ZERO_POINT - 2)  # bfloat16 may round up by 1
        quantized_rows = values.add_(_ZERO_POINT).to(torch.uint8)
        products = torch.ops.onednn.qlinear_pointwise(
            quantized_rows, 1.0, _ZERO_POINT, *self._arguments, "none", [], ""
        ).to(rows.dtype)  # a bfloat16 output could select oneDNN's slow reference kernel
        return torch.addcmul(self._bias, products, scales, out=products)


@torch.no_grad()
def quantize_linear_layers(
    network: nn.Module, layer_class: type[Int8Linear | Float16Linear]
) -> None:
    """Replace the float32 `nn.Linear` layers of `network` in place, where their shape allows."""
    for name, layer in network.named_children():
        if isinstance(layer, nn.Linear) and layer.in_features % len(_HADAMARD_SIGNS) == 0:
            bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.data
            setattr(network, name, layer_class(layer.weight, bias))
        else:
            quantize_linear_layers(layer, layer_class)


def _rotate_and_round(rows: Tensor, max_value: int) -> tuple[Tensor, Tensor]:
    """Return the rotated (..., D) `rows` as integers up to `max_value`, and (..., 1) scales."""
    blocks = rows.reshape(-1, len(_HADAMARD_SIGNS))
    with torch.autocast("cpu", enabled=False):  # oneDNN requires float32 weight scales
        rotated_rows = (blocks @ _HADAMARD_SIGNS.to(rows.dtype)).view(rows.shape)
    magnitudes = rotated_rows.amax(dim=-1, keepdim=True).maximum(
        -rotated_rows.amin(dim=-1, keepdim=True)
    )
    scales = magnitudes.clamp(min=1e-12) / max_value
    return rotated_rows.div_(scales).round_(), scales
