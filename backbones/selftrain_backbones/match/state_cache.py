"""Reuses a value that depends only on a module's weights."""

from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import numpy as np
from torch import Tensor, nn


class StateCache[T]:
    """Holds one value until a parameter or buffer changes. A copy or a pickle is empty."""

    def __init__(self) -> None:
        self._entry: tuple[list[object], T] | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def get_value(self, compute_value: Callable[[], T], *modules: nn.Module) -> T:
        """Return `compute_value()`, which must depend only on the tensors of `modules`."""
        tensors = [
            tensor for module in modules for tensor in chain(module.parameters(), module.buffers())
        ]
        if not tensors[0].is_cpu:  # a checksum would synchronize with the GPU
            return compute_value()
        key, entry = list(map(_compute_fingerprint, tensors)), self._entry
        if entry is None or entry[0] != key:
            self._entry = entry = key, compute_value()
        return entry[1]


def _compute_fingerprint(tensor: Tensor) -> Any:
    """Combine the version counter with a checksum, which detects a write through `Tensor.data`."""
    version = None if tensor.is_inference() else tensor._version
    values = tensor.detach().float().numpy()
    return tensor.data_ptr(), version, np.add.reduce(values.view(np.uint32), None, np.uint32)
