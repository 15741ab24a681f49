"""A 2D convolution in the frequency domain, for many channels and small maps on a CPU.

It is one complex (C, C) matrix product per frequency, which at WSTAN's published sizes needs a
seventh of the sparse convolution's multiplications, or fewer. The maps are small, so the Fourier
transforms are real matrix products too, which support bfloat16 and need no change of layout.

With the period N, a spectrum has shape (N // 2 + 1, N, 2, ...): the frequency along the first axis
(the others are conjugates), the frequency along the second, and the real and imaginary parts.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

# The kernel's spectrum has up to 7 GB, so it is computed in blocks that fit in the cache.
_MAX_BLOCK_ELEMENTS = 2**21


class FourierConvolution(nn.Module):
    """`conv2d` without a bias, between the (K, 2) cells of two square maps that are otherwise 0.

    The output map has κ - 1 more rows than the input (full padding), or κ - 1 fewer (no padding).
    """

    def __init__(self, input_cells: Tensor, output_cells: Tensor, kernel_size: int) -> None:
        super().__init__()
        input_size, output_size = int(input_cells.max()) + 1, int(output_cells.max()) + 1
        period = max(input_size, output_size)  # a window then wraps onto padding only
        self.input_basis = _FourierBasis(torch.arange(period - input_size, period), period)
        self.kernel_basis = _FourierBasis(-torch.arange(kernel_size), period)
        self.output_basis = _FourierBasis(torch.arange(output_size), period)
        self.input_cell_count = input_size**2
        self.input_indices, self.output_indices = (
            nn.Buffer(cells[:, 0] * size + cells[:, 1], persistent=False)
            for cells, size in ((input_cells, input_size), (output_cells, output_size))
        )
        # The transpose is the inverse transform once each frequency also counts for its conjugate.
        has_conjugate = 2 * torch.arange(period // 2 + 1) % period > 0
        self.output_basis.rows *= (1 + has_conjugate[:, None, None]) / period**2

    def forward(self, maps: Tensor, weight: Tensor) -> Tensor:
        """Convolve (input cells, M, C) `maps` with a (κ², C out, C in) `weight`."""
        dense_maps = maps.new_zeros(self.input_cell_count, *maps.shape[1:])
        spectra = self.input_basis.transform(dense_maps.index_copy_(0, self.input_indices, maps))
        products = _KernelProduct.apply(spectra, weight, self.kernel_basis)
        return self.output_basis.transform_transposed(products).index_select(0, self.output_indices)


class _FourierBasis(nn.Module):
    """The Fourier transform, of period N, of real square maps with these (P,) `positions`.

    Attributes:
        rows: (N // 2 + 1, 2, P) the transform along the first axis.
        columns: (N, 2, 2P) the transform along the second axis, from (part, position).
    """

    rows: Tensor
    columns: Tensor

    def __init__(self, positions: Tensor, period: int) -> None:
        super().__init__()
        angles = (torch.arange(period)[:, None] * positions).double() * (-2 * torch.pi / period)
        cosines, sines = angles.cos().float(), angles.sin().float()
        rows = torch.stack([cosines, sines], dim=1)[: period // 2 + 1]
        columns = torch.stack([cosines, -sines, sines, cosines], dim=1).view(period, 2, -1)
        self.register_buffer("rows", rows, persistent=False)
        self.register_buffer("columns", columns, persistent=False)

    def transform(self, maps: Tensor) -> Tensor:
        """Return the spectra of (P², M, C) `maps`."""
        row_count, _, size = self.rows.shape
        row_spectra = self.rows.flatten(0, 1) @ maps.reshape(size, -1)
        columns = self.columns.flatten(0, 1).expand(row_count, -1, -1)
        spectra = columns.bmm(row_spectra.view(row_count, 2 * size, -1))
        return spectra.view(row_count, -1, 2, *maps.shape[1:])

    def transform_transposed(self, spectra: Tensor) -> Tensor:
        """Apply the transpose of `transform`, and return (P², M, C) maps."""
        row_count, _, size = self.rows.shape
        columns = self.columns.flatten(0, 1).T.expand(row_count, -1, -1)
        row_spectra = columns.bmm(spectra.flatten(3).flatten(1, 2))
        maps = self.rows.flatten(0, 1).T @ row_spectra.view(2 * row_count, -1)
        return maps.view(size**2, *spectra.shape[3:])


class _KernelProduct(torch.autograd.Function):
    """X·K = X·Re K + iX·Im K at each frequency. Default autograd would save the spectrum K."""

    @staticmethod
    def forward(context: Any, spectra: Tensor, weight: Tensor, basis: _FourierBasis) -> Tensor:
        context.save_for_backward(spectra, weight)
        context.basis = basis
        output = torch.zeros_like(spectra)
        for row, channels, kernel in _iterate_kernel_spectra(weight, basis, spectra.dtype):
            block, output_row = spectra[row, ..., channels], output[row].flatten(1, 2)
            output_row.baddbmm_(block.flatten(1, 2), kernel[0])
            output_row.baddbmm_(_multiply_by_i(block), kernel[1])
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        spectra, weight = context.saved_tensors
        basis, gradient = context.basis, gradients[0].contiguous()
        columns = basis.columns.transpose(0, 1).flatten(0, 1).to(spectra.dtype)
        spectra_gradient, weight_gradients = torch.empty_like(spectra), {}
        for row, channels, kernel in _iterate_kernel_spectra(weight, basis, spectra.dtype):
            if channels.start == 0:
                row_gradients = gradient[row].flatten(1, 2), _multiply_by_i(gradient[row]).neg_()
            block_gradient = row_gradients[0].bmm(kernel[0].mT)
            block_gradient.baddbmm_(row_gradients[1], kernel[1].mT)
            spectra_gradient[row, ..., channels] = block_gradient.unflatten(1, (2, -1))
            block = spectra[row, ..., channels].flatten(1, 2)
            for kernel_part, row_gradient in zip(kernel, row_gradients, strict=True):
                torch.bmm(block.mT, row_gradient, out=kernel_part)  # now the kernel's gradient
            row_spectra = (columns.T @ kernel.view(len(columns), -1)).view(2, -1).to(weight.dtype)
            if row == 0:
                weight_gradients[channels] = weight.new_zeros(len(weight), *kernel.shape[2:])
            weight_gradient = weight_gradients[channels].view(basis.rows.shape[2], -1)
            weight_gradient.addmm_(basis.rows[row].T, row_spectra)
        return spectra_gradient, torch.cat([*weight_gradients.values()], dim=1).mT, None


def _iterate_kernel_spectra(
    weight: Tensor, basis: _FourierBasis, dtype: torch.dtype
) -> Iterator[tuple[int, slice, Tensor]]:
    """Yield (first-axis frequency, I input channels, (2, N, I, C) spectrum), in one buffer."""
    period, width = len(basis.columns), weight.shape[1]
    channel_count = max(_MAX_BLOCK_ELEMENTS // (2 * period * width), 1)
    kernels = [block.contiguous().to(dtype) for block in weight.mT.split(channel_count, dim=1)]
    columns = basis.columns.transpose(0, 1).flatten(0, 1).to(dtype)
    row_spectra, spectra = columns.new_empty(0), columns.new_empty(0)
    for row, row_basis in enumerate(basis.rows.to(dtype)):
        for index, kernel in enumerate(kernels):
            torch.mm(row_basis, kernel.view(row_basis.shape[1], -1), out=row_spectra.resize_(0))
            torch.mm(columns, row_spectra.view(columns.shape[1], -1), out=spectra.resize_(0))
            channels = slice(index * channel_count, (index + 1) * channel_count)
            yield row, channels, spectra.view(2, period, -1, width)


def _multiply_by_i(spectra: Tensor) -> Tensor:
    """Multiply (N, 2, M, C) `spectra` by the imaginary unit, and return (N, 2M, C)."""
    return torch.cat([-spectra[:, 1], spectra[:, 0]], dim=1)
