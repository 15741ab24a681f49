"""WSTAN's step at the Charades-STA size, against the published computation.

The batch has two videos, since a baseline step on the published 32 takes minutes on a CPU. Each
has one sentence, so the baseline computes no padding sentences.
"""

import pytest

from benchmarks.plain.cpl_cases import (
    DEVICE,
    VOCABULARY_SIZE,
    create_trainer_step_fn,
    create_word_vectors,
    measure_time_and_memory,
)
from benchmarks.plain.wstan import PlainWSTAN
from selftrain import DataSpec
from selftrain_backbones.wstan import WSTAN
from tests.batches import create_random_batch

pytestmark = pytest.mark.benchmark(group="WSTAN step")


@pytest.fixture(scope="module")
def batch():
    return create_random_batch(2, 256, 4096, 10, VOCABULARY_SIZE).to(DEVICE)


@pytest.fixture
def backbone():
    backbone = WSTAN("charades", complementary_after=0)
    backbone.build(DataSpec(4096, VOCABULARY_SIZE, create_word_vectors()))
    return backbone.to(DEVICE)


def test_plain_step_speed(benchmark, backbone, batch):
    measure_time_and_memory(benchmark, PlainWSTAN(backbone).to(DEVICE).create_step_fn(), batch)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_step_speed(benchmark, backbone, batch, precision):
    measure_time_and_memory(benchmark, create_trainer_step_fn(backbone, precision), batch)
