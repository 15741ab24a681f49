"""The per-batch work of one `paper` round on CPL, at the published size."""

import pytest

from benchmarks.plain.cpl import PlainCPL
from benchmarks.plain.cpl_cases import (
    DEVICE,
    build_backbone,
    create_benchmark_batch,
    create_train_state,
    create_word_vectors,
    measure_time_and_memory,
)
from benchmarks.plain.self_training import create_plain_round_fn
from selftrain import Targets, predict_with_mc_dropout
from selftrain.training.distributed import DistributedContext
from selftrain_backbones.cpl import CPL
from selftrain_plugins.augmentations import MaskFrames, StretchAndShift
from selftrain_plugins.methods import AlternatingTeacher
from tests.contexts import create_context


def measure_round(benchmark, round_fn):
    batch = create_benchmark_batch(32)
    if DEVICE.type == "cuda":
        measure_time_and_memory(benchmark, round_fn, batch)
    else:  # the baseline takes a minute, so time it once, after a small warmup batch
        round_fn(create_benchmark_batch(2))
        benchmark.pedantic(round_fn, (batch,))


@pytest.mark.benchmark(group="CPL round")
def test_plain_round_speed(benchmark):
    measure_round(benchmark, create_plain_round_fn(PlainCPL(create_word_vectors()).to(DEVICE)))


@pytest.mark.benchmark(group="CPL round")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_round_speed(benchmark, precision):
    # Neither implementation drops words, so both see sentences of the same length.
    student = create_train_state(build_backbone(CPL), precision, [StretchAndShift(), MaskFrames()])
    train_states = {"student": student, "teacher": student.clone()}
    method, schedule = AlternatingTeacher(), student.model.schedule("charades")

    def run_round(batch):
        with student.create_autocast():
            view = create_context(method, schedule, train_states).create_weak_view("teacher", batch)
            teacher_predictions = predict_with_mc_dropout(
                train_states["teacher"].model, view, method.passes
            )
        weights, teacher_weights = (
            method.compute_weights(teacher_predictions[:, 2], scale) for scale in (1, 2)
        )
        targets = Targets(
            teacher_predictions[:, :2],
            teacher_predictions[:, 2],
            weights,
            {"teacher_weights": teacher_weights},
        )
        for name in ("student", "student", "student", "teacher"):
            context = create_context(method, schedule, train_states, targets, name)
            with student.create_autocast():
                loss_fn = method.create_loss_fn(context, batch)
            train_states[name].apply_updates(loss_fn, DistributedContext())

    measure_round(benchmark, run_round)
