"""Seeds derived from the position in a run, independent of earlier RNG consumption."""

import contextlib
import hashlib
import os
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

# The generators are process-wide, so only one thread at a time may seed them.
_generator_lock = threading.RLock()


def _reset_lock() -> None:
    """Recreate the lock in a forked child, where the thread that held it does not exist."""
    global _generator_lock
    _generator_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


def derive_seed(*key: object) -> int:
    """Return a 56-bit seed from the hash of `repr(key)`."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


@contextlib.contextmanager
def fork_seeded_rng(*key: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch, NumPy and `random` within a `with` block, and restore their states on exit.

    The block holds the lock under which every `fit` uses these process-wide generators. Random code
    within it therefore neither affects a run in another thread nor is affected by it.

    Args:
        *key: Values with a stable `repr`, from which the seed is derived.
        device: A GPU whose generator is also seeded.
    """
    seed = derive_seed(*key)
    on_gpu = device is not None and device.type == "cuda"
    devices = [device] if on_gpu else []
    with _generator_lock, torch.random.fork_rng(devices=devices, device_type="cuda"):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):  # it seeds the current GPU, which may be another
                torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
