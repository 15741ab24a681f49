"""CNM's two updates against the published computation: `pytest benchmarks -k cnm`."""

import pytest

from benchmarks.plain import cpl_cases as cases
from benchmarks.plain.cnm import PlainCNM
from selftrain_backbones.cnm import CNM

pytestmark = pytest.mark.benchmark(group="CNM step")


@pytest.fixture(scope="module")
def batch():
    return cases.create_benchmark_batch(128)


def test_plain_step_speed(benchmark, batch):
    cases.measure_time_and_memory(
        benchmark, PlainCNM(cases.create_word_vectors()).to(cases.DEVICE).create_step_fn(), batch
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_step_speed(benchmark, batch, precision):
    cases.measure_time_and_memory(
        benchmark, cases.create_trainer_step_fn(cases.build_backbone(CNM), precision), batch
    )
