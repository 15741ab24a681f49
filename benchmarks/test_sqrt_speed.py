"""SQRT's second stage at the published size, against mining at every step."""

import pytest
import torch

from benchmarks.plain.cpl import PlainCPL
from benchmarks.plain.cpl_cases import (
    DEVICE,
    VOCABULARY_SIZE,
    build_backbone,
    create_benchmark_batch,
    create_trainer_step_fn,
    create_word_vectors,
    measure_time_and_memory,
)
from benchmarks.plain.sqrt import PlainGrounding
from selftrain import DataSpec, Grounder, Inputs, Preparation, Vocabulary
from selftrain_backbones.cpl import CPL
from selftrain_backbones.sqrt import SQRT


@pytest.fixture(scope="module")
def batch():
    return create_benchmark_batch(32)


@pytest.fixture
def backbone(batch):
    """SQRT with a branch marked as trained, so that stage two is its first phase."""
    branch = Grounder(build_backbone(CPL), Preparation(Inputs(), (1024,), Vocabulary(())))
    backbone = SQRT("charades", branch)
    backbone.build(DataSpec(1024, VOCABULARY_SIZE, create_word_vectors(), batch.text))
    return backbone.to(DEVICE)


@torch.no_grad()
def mine_pseudo_labels(backbone, batch):
    backbone.eval().begin_phase("grounding", [batch])


@pytest.mark.benchmark(group="SQRT second-stage step")
def test_plain_step_speed(benchmark, backbone, batch):
    branch = PlainCPL(create_word_vectors()).to(DEVICE)
    measure_time_and_memory(
        benchmark, PlainGrounding(backbone.grounding).to(DEVICE).create_step_fn(branch), batch
    )


@pytest.mark.benchmark(group="SQRT second-stage step")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_step_speed(benchmark, backbone, batch, precision):
    mine_pseudo_labels(backbone, batch)
    measure_time_and_memory(benchmark, create_trainer_step_fn(backbone, precision), batch)


@pytest.mark.benchmark(group="SQRT mining, paid once in 50 epochs")
def test_mining_speed(benchmark, backbone, batch):
    measure_time_and_memory(benchmark, lambda batch: mine_pseudo_labels(backbone, batch), batch)
