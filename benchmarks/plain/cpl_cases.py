"""Shared benchmark helpers: published sizes, the trainer step, and time and memory measurement."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from selftrain import DataSpec, Progress, create_backbone_loss_fn, has_bfloat16
from selftrain.training.distributed import DistributedContext
from selftrain.training.train_state import TrainState
from selftrain.utils.devices import choose_device
from tests.batches import create_random_batch

DEVICE = choose_device(None)
VOCABULARY_SIZE = 1112
GPU_CALL_COUNT = 10  # consecutive calls per timing, since host and device work overlap


def create_word_vectors():
    return torch.randn(VOCABULARY_SIZE, 300, generator=torch.Generator().manual_seed(0))


def create_benchmark_batch(batch_size):
    """Return `batch_size` random rows, each with 200 × 1024 features and 10 words."""
    return create_random_batch(batch_size, 200, 1024, 10, VOCABULARY_SIZE).to(DEVICE)


def build_backbone(backbone_class):
    backbone = backbone_class("charades")
    backbone.build(DataSpec(1024, VOCABULARY_SIZE, create_word_vectors()))
    return backbone.to(DEVICE)


def require_precision(precision):
    """Return whether `precision` is "bfloat16". Skip the test if the device lacks it."""
    if precision == "bfloat16" and not has_bfloat16(DEVICE):
        pytest.skip(f"device {DEVICE} does not support bfloat16")
    return precision == "bfloat16"


def create_train_state(backbone, precision, plugins=()):
    """Wrap `backbone` in a `TrainState` with its first phase's optimizers."""
    train_state = TrainState(backbone, plugins, require_precision(precision))
    train_state.configure_optimizers(0)
    return train_state


def create_trainer_step_fn(backbone, precision):
    """Return a function that runs the trainer's forward, backward, clipping and Adam step."""
    train_state = create_train_state(backbone, precision)
    return lambda batch: train_state.apply_updates(
        create_backbone_loss_fn(train_state.model, batch, Progress()), DistributedContext()
    )


def measure_peak_megabytes(workload):
    """Return the peak memory, in MB, of the tensors that `workload()` allocates."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        workload()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        workload()
    events = [
        event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"
    ]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 1e6


def measure_time_and_memory(benchmark, function, batch):
    """Time `function(batch)`. A warmup call measures peak memory, including Adam's state."""

    def run_gpu_calls():
        for _ in range(GPU_CALL_COUNT):
            function(batch)
        torch.cuda.synchronize()

    benchmark.extra_info["peak_mb"] = measure_peak_megabytes(lambda: function(batch))
    if DEVICE.type == "cuda":
        benchmark.extra_info["calls"] = GPU_CALL_COUNT
        benchmark.pedantic(run_gpu_calls, rounds=3, warmup_rounds=1)
    else:
        benchmark.pedantic(function, (batch,), rounds=3)
