"""Loading a text encoder in one thread while a seeded training step runs in another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from selftrain import PretrainedModel, fork_seeded_rng
from selftrain_backbones.match import text_encoder


def test_loading_neither_changes_nor_blocks_seeded_step(monkeypatch):
    load_started_event = threading.Event()
    monkeypatch.setattr(
        text_encoder, "load_encoder_model", lambda _: (torch.rand(3), load_started_event.set())
    )
    encoder = text_encoder.TextEncoder(PretrainedModel("encoder"), 4)
    with fork_seeded_rng("step"):
        expected = torch.rand(3)
    with ThreadPoolExecutor(1) as executor:
        with fork_seeded_rng("step"):
            load_future = executor.submit(encoder.load)
            assert not load_started_event.wait(0.2)
            model = encoder.load()
            assert torch.rand(3).equal(expected)
        assert load_future.result(timeout=10) is model
