"""WSTAN's masked 2D convolutions, computed sparsely.

The first half of the layers expands the mask and the second half contracts it. An expanding layer
scatters each input cell to κ² outputs. A contracting layer gathers κ² inputs for each cell that
can still affect a candidate. No product has a zero input or an unused output. On a CPU, large
kernels are applied to many maps in the frequency domain instead.

Maps have shape (cells, M, C), so that one cell of all M maps is contiguous.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from selftrain_backbones.wstan.fourier import FourierConvolution

_MAX_BLOCK_ELEMENTS = 2**22
# With fewer maps or a smaller kernel, the Fourier transforms cost more than they save.
_MIN_FOURIER_MAP_COUNT, _MIN_FOURIER_KERNEL_SIZE = 6, 5


class ConvolutionStack(nn.Module):
    """Applies ReLU(conv(x)) / c `layers` times, with input and output at the (K, 2) `cells`.

    c is the number of unmasked cells in the convolution's window.
    """

    def __init__(self, cells: Tensor, width: int, layers: int, kernel_size: int) -> None:
        super().__init__()
        offsets = torch.cartesian_prod(torch.arange(kernel_size), torch.arange(kernel_size))
        levels = []
        for _ in range(layers // 2):
            expanded_cells, windows = (
                (cells + offsets[:, None]).flatten(0, 1).unique(dim=0, return_inverse=True)
            )
            levels.append((cells, expanded_cells, windows.view(kernel_size**2, -1)))
            cells = expanded_cells
        self.layers = nn.Sequential(
            # Scattering from the input uses the kernel rotated by 180 degrees.
            *(
                _MaskedConvolution(cells, expanded_cells, windows.flip(0), width, is_expanding=True)
                for cells, expanded_cells, windows in levels
            ),
            *(
                _MaskedConvolution(expanded_cells, cells, windows, width, is_expanding=False)
                for cells, expanded_cells, windows in reversed(levels)
            ),
        )

    def forward(self, maps: Tensor) -> Tensor:
        """Map (K, M, C) `maps` to (K, M, C)."""
        output: Tensor = self.layers(maps)
        return output


class _MaskedConvolution(nn.Module):
    """One layer. Kernel tap t connects the smaller map's cell i to the larger's `windows[t, i]`."""

    windows: Tensor
    inverse_counts: Tensor

    def __init__(
        self,
        input_cells: Tensor,
        output_cells: Tensor,
        windows: Tensor,
        width: int,
        *,
        is_expanding: bool,
    ) -> None:
        super().__init__()
        tap_count = len(windows)
        window_counts = windows.flatten().bincount()
        self.is_expanding, self.expanded_cell_count = is_expanding, len(window_counts)
        # Initialize near average pooling. With the default initialization, the division by c
        # makes the sentence signal vanish within a few layers.
        bound = (tap_count * width) ** -0.5
        noise = torch.empty(tap_count, width, width).uniform_(-bound, bound)
        self.weight = nn.Parameter(noise + torch.eye(width))  # (κ², out, in)
        self.bias = nn.Parameter(torch.zeros(width))
        inverse_counts = 1 / (window_counts if is_expanding else torch.tensor([tap_count]))
        self.register_buffer("windows", windows, persistent=False)
        self.register_buffer("inverse_counts", inverse_counts.view(-1, 1, 1), persistent=False)
        kernel_size = math.isqrt(tap_count)
        self.fourier_convolution = (
            FourierConvolution(input_cells, output_cells, kernel_size)
            if kernel_size >= _MIN_FOURIER_KERNEL_SIZE
            else None
        )

    def forward(self, maps: Tensor) -> Tensor:
        device = maps.device.type
        if torch.is_autocast_enabled(device):
            maps = maps.to(torch.get_autocast_dtype(device))
        if self.fourier_convolution and maps.is_cpu and maps.shape[1] >= _MIN_FOURIER_MAP_COUNT:
            output = self.fourier_convolution(maps, self.weight)
        else:
            weight = self.weight.to(maps.dtype)
            output = _SparseConvolutionFunction.apply(maps.contiguous(), weight, self)
        activations: Tensor = (output + self.bias.to(maps.dtype)).relu_()
        return activations * self.inverse_counts.to(maps.dtype)


class _SparseConvolutionFunction(torch.autograd.Function):
    """The convolution without its bias. Default autograd would save κ² copies of the map."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, layer: _MaskedConvolution) -> Tensor:
        context.save_for_backward(maps, weight)
        context.layer = layer
        cell_count = layer.expanded_cell_count if layer.is_expanding else layer.windows.shape[1]
        output = maps.new_zeros(cell_count, *maps.shape[1:])
        for block, _, window, tap in _iterate_blocks_and_taps(layer, maps, weight):
            if layer.is_expanding:
                output.index_add_(0, window, _apply_tap(maps[block], tap))
            else:
                output[block].add_(_apply_tap(maps.index_select(0, window), tap))
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        maps, weight = context.saved_tensors
        layer, gradient = context.layer, gradients[0].contiguous()
        map_gradient, weight_gradient = torch.zeros_like(maps), torch.zeros_like(layer.weight)
        for block, tap_index, window, tap in _iterate_blocks_and_taps(layer, maps, weight):
            if layer.is_expanding:
                block_gradient, tap_gradient = _compute_tap_gradients(
                    gradient.index_select(0, window), maps[block], tap
                )
                map_gradient[block].add_(block_gradient)
            else:
                block_gradient, tap_gradient = _compute_tap_gradients(
                    gradient[block], maps.index_select(0, window), tap
                )
                map_gradient.index_add_(0, window, block_gradient)
            weight_gradient[tap_index].add_(tap_gradient)
        return map_gradient, weight_gradient, None


def _iterate_blocks_and_taps(
    layer: _MaskedConvolution, maps: Tensor, weight: Tensor
) -> Iterator[tuple[slice, int, Tensor, Tensor]]:
    """Yield (cell slice, tap index, window, tap weight) for each block of the smaller map.

    On a CPU, blocks fit in the cache and avoid the page faults of allocating full-map products.
    """
    cell_count = layer.windows.shape[1]
    block_size = max(_MAX_BLOCK_ELEMENTS // maps[0].numel(), 1) if maps.is_cpu else cell_count
    for start in range(0, cell_count, block_size):
        block = slice(start, start + block_size)
        for tap_index, tap in enumerate(weight[..., None, None]):
            yield block, tap_index, layer.windows[tap_index, block], tap


def _apply_tap(maps: Tensor, tap: Tensor) -> Tensor:
    """Multiply `maps` by `tap` as a dilated 1×1 convolution; see `layers.linear.apply_linear`."""
    return _view_as_cells(F.conv2d(_view_as_image(maps), tap, dilation=2))


def _compute_tap_gradients(gradient: Tensor, maps: Tensor, tap: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `_apply_tap` with respect to `maps` and the (C, C) weight."""
    map_gradient, tap_gradient, _ = torch.ops.aten.convolution_backward(
        _view_as_image(gradient),
        _view_as_image(maps),
        tap,
        bias_sizes=None,
        stride=(1, 1),
        padding=(0, 0),
        dilation=(2, 2),
        transposed=False,
        output_padding=(0, 0),
        groups=1,
        output_mask=(True, True, False),
    )
    return _view_as_cells(map_gradient), tap_gradient[..., 0, 0]


def _view_as_image(maps: Tensor) -> Tensor:
    return maps[None].permute(0, 3, 1, 2)


def _view_as_cells(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1)[0]
