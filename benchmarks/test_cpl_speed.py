"""CPL at the published size against the published computation: `pytest benchmarks -k cpl`."""

import shutil
import time

import pytest
import torch

from benchmarks.plain.cpl import PlainCPL
from benchmarks.plain.cpl_cases import (
    DEVICE,
    build_backbone,
    create_benchmark_batch,
    create_trainer_step_fn,
    create_word_vectors,
    measure_time_and_memory,
)
from selftrain import gather_spans, rank_spans
from selftrain_backbones.cpl import CPL
from selftrain_backbones.layers import DecoderLayer


@pytest.fixture(scope="module")
def batch():
    return create_benchmark_batch(32)


@pytest.mark.benchmark(group="CPL step")
def test_plain_step_speed(benchmark, batch):
    measure_time_and_memory(
        benchmark, PlainCPL(create_word_vectors()).to(DEVICE).create_step_fn(), batch
    )


@pytest.mark.benchmark(group="CPL step")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_step_speed(benchmark, batch, precision):
    measure_time_and_memory(
        benchmark, create_trainer_step_fn(build_backbone(CPL), precision), batch
    )


@pytest.mark.benchmark(group="CPL step")
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a compiler")
def test_step_speed_with_compiled_layers(benchmark, batch, monkeypatch, tmp_path):
    """Measure the speedup of torch.compile, which the trainer does not use."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    backbone = build_backbone(CPL)
    for layer in backbone.modules():
        if isinstance(layer, DecoderLayer):
            layer.compile()
    step_fn = create_trainer_step_fn(backbone, "bfloat16")
    # All stacks and passes recompile one class; the default limit would leave some eager.
    with torch._dynamo.config.patch(cache_size_limit=64):
        start_time = time.perf_counter()
        step_fn(batch)
        benchmark.extra_info["first_call_seconds"] = time.perf_counter() - start_time
        measure_time_and_memory(benchmark, step_fn, batch)
    del benchmark.extra_info["peak_mb"]  # excludes Adam's state, allocated by the first call


@pytest.mark.benchmark(group="CPL prediction")
def test_plain_prediction_speed(benchmark, batch):
    measure_time_and_memory(
        benchmark, PlainCPL(create_word_vectors()).to(DEVICE).eval().predict, batch
    )


@pytest.mark.benchmark(group="CPL prediction")
def test_plain_prediction_speed_without_negatives(benchmark, batch):
    model = PlainCPL(create_word_vectors()).to(DEVICE).eval()
    measure_time_and_memory(
        benchmark, lambda batch: model.predict(batch, mask_names=["proposals"]), batch
    )


@pytest.mark.benchmark(group="CPL prediction")
def test_prediction_speed(benchmark, batch):
    backbone = build_backbone(CPL).eval()

    @torch.no_grad()
    def predict(batch):
        proposals = backbone.proposals(batch)
        return gather_spans(
            proposals.spans, rank_spans(proposals.spans, proposals.scores, top=8, nms=None)
        )

    measure_time_and_memory(benchmark, predict, batch)
