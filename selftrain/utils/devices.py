"""Device and precision selection."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from selftrain.errors import InputError
from selftrain.utils.shared_context import SharedContext


def choose_device(name: str | torch.device | None, *, allow_any_type: bool = False) -> torch.device:
    """Return the device `name`, or this process's GPU if there is one, after running a kernel.

    Args:
        allow_any_type: Accept other types than cpu and cuda. Backbones need float64, fused
            optimizers and a seeded generator; a frame encoder needs none of them.
    """
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    hint = 'Use --device cpu (device="cpu").'
    try:
        device = torch.device(name)
        if device.type not in ("cpu", "cuda") and not allow_any_type:
            raise InputError(f"The device '{name}' is not supported: only cpu and cuda are. {hint}")
        if device.type == "cuda" and device.index is None:
            index = os.environ.get("LOCAL_RANK") or torch.cuda.current_device()
            device = torch.device("cuda", int(index))
        # Allocation alone succeeds on a GPU for which this build of torch has no kernels.
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"The device '{name}' cannot be used: {reason}. {hint}") from error
    return device


def use_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` the current GPU within a `with` block. No operation for other types."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 support. Emulation is slower than float32."""
    if device.type == "cuda":
        with use_device(device):  # is_bf16_supported queries the current GPU
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def create_autocast(device: torch.device, bfloat16: bool) -> torch.autocast:
    # Inside a caller's autocast, cached casts of the weights would outlive an optimizer step.
    return torch.autocast(device.type, torch.bfloat16, bfloat16, cache_enabled=False)


def _set_cudnn_precisions(conv_precision: str, rnn_precision: str) -> None:
    """`cudnn.flags` reads `allow_tf32`, which raises unless it agrees with both precisions."""
    cudnn: Any = torch.backends.cudnn
    cudnn.allow_tf32 = conv_precision == "tf32"
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv_precision, rnn_precision


@contextlib.contextmanager
def _use_ieee_precision() -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    _set_cudnn_precisions("ieee", "ieee")
    try:
        yield
    finally:
        _set_cudnn_precisions(*precisions)


_ieee_precision = SharedContext(_use_ieee_precision)


def disable_tf32() -> SharedContext:
    """Run cuDNN's float32 convolutions and RNNs in float32 instead of the default TF32."""
    return _ieee_precision
