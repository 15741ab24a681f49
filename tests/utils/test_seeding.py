"""GPU seeding with torch's CUDA calls mocked, and seeding from several threads."""

import contextlib
import sys
import threading
from types import SimpleNamespace

import torch

from selftrain.utils.registry import Extension
from selftrain.utils.rng import derive_seed, fork_seeded_rng


def test_fork_seeded_rng_seeds_requested_gpu_and_not_current_gpu(
    monkeypatch, get_current_gpu_index
):
    seeds = {}
    monkeypatch.setattr(torch.random, "fork_rng", lambda **_: contextlib.nullcontext())
    monkeypatch.setattr(
        torch.cuda, "manual_seed", lambda seed: seeds.update({get_current_gpu_index(): seed})
    )
    with fork_seeded_rng("key", device=torch.device("cuda:1")):
        assert seeds == {1: derive_seed("key")}


def test_extension_that_seeds_on_import_does_not_deadlock_with_seeded_thread():
    is_importing, is_seeded, original_stdout = threading.Event(), threading.Event(), sys.stdout

    def load_extension(on_import):
        Extension("plugin", "test", "test", "1", SimpleNamespace(load=on_import)).load()

    def seed_on_import():
        is_importing.set()
        is_seeded.wait()
        with fork_seeded_rng("import"):
            pass

    def import_while_seeded():
        is_importing.wait()
        with fork_seeded_rng("load"):
            is_seeded.set()
            load_extension(lambda: None)

    threads = [
        threading.Thread(target=load_extension, args=[seed_on_import], daemon=True),
        threading.Thread(target=import_while_seeded, daemon=True),
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(timeout=10)
        assert not thread.is_alive()
    assert sys.stdout is original_stdout
