"""Dropout with a faster CPU path."""

import torch
from torch import Tensor, nn

_BYTE_VALUE_COUNT = 256


class Dropout(nn.Dropout):
    """`nn.Dropout` that samples one random byte per element on a CPU.

    Args:
        p: Dropout probability. On a CPU it is rounded to a multiple of 1/256, unless that would
            give 0 or 1.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Return `input`, of any shape, with dropout applied in training mode."""
        threshold = round(self.p * _BYTE_VALUE_COUNT)
        if not (self.training and input.is_cpu and 0 < threshold < _BYTE_VALUE_COUNT):
            return super().forward(input)
        element_count = input.numel()
        random_bits = torch.empty(-(-element_count // 8), dtype=torch.int64).random_(-(2**63), None)
        keep_mask = random_bits.view(torch.uint8)[:element_count].view(input.shape).ge_(threshold)
        return input * keep_mask.to(input.dtype).mul_(
            _BYTE_VALUE_COUNT / (_BYTE_VALUE_COUNT - threshold)
        )
