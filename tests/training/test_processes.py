"""Two processes that communicate through gloo on the loopback interface."""

import functools
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from selftrain import (
    Grounder,
    InputError,
    Phase,
    TrainingError,
    Update,
    read_predictions,
    write_predictions,
)
from selftrain.data.synthetic import write_demo_data
from selftrain.training.distributed import DistributedContext
from selftrain.utils.registry import list_extension_names
from tests.methods import CrossFitting, RecordingToy
from tests.toys import (
    BatchRecorder,
    EventRecorder,
    Toy,
    create_toy_data,
    create_trainer,
    fit_toy_model,
    hash_weights,
    requires_fork,
)

pytestmark = requires_fork

TRAIN, TEST = create_toy_data()
ODD_SIZE_TEST_SET = TEST.replace_rows(TEST.annotations.rows[:5])


def wait_at_barrier():
    DistributedContext.join(torch.device("cpu")).reduce_any(False)


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
def test_replicas_stay_identical_and_only_rank_0_writes(run_two_ranks, tmp_path, backbone):
    def rank_function(rank):
        trainer = create_trainer(
            backbone, recipe="guided", out=tmp_path / f"run {rank}", batch_size=5
        )
        model = trainer.fit(TRAIN, ODD_SIZE_TEST_SET)
        # Sharded validation must equal a single-process evaluation of all rows.
        assert model.evaluate(ODD_SIZE_TEST_SET).values == pytest.approx(
            model.record["validation"], abs=1e-3
        )
        return hash_weights(model), trainer.history[-1]["validation"]

    rank_0_result, rank_1_result = run_two_ranks(rank_function)
    assert rank_0_result == rank_1_result
    assert hash_weights(Grounder.load(tmp_path / "run 0")) == rank_0_result[0]
    assert not (tmp_path / "run 1").exists()


def test_gradients_are_averaged_when_one_rank_has_no_gradient(run_two_ranks):
    def rank_function(rank):
        shared_parameter, rank_1_only_parameter = (
            nn.Parameter(torch.zeros(2, 2).t()),
            nn.Parameter(torch.zeros(1)),
        )
        shared_parameter.grad = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * (rank + 1)
        rank_1_only_parameter.grad = torch.ones(1) if rank else None
        DistributedContext.join(torch.device("cpu")).average_gradients(
            [shared_parameter, rank_1_only_parameter]
        )
        return shared_parameter.grad.tolist(), rank_1_only_parameter.grad.tolist()

    assert run_two_ranks(rank_function) == [[[[1.5, 3.0], [4.5, 6.0]], [0.5]]] * 2


@pytest.mark.parametrize("has_sampler", [False, True])
def test_existing_process_group_shards_rows(run_two_ranks, tmp_path, has_sampler):
    class BatchNormToy(Toy):
        def build(self, spec):
            super().build(spec)
            self.head.insert(0, nn.BatchNorm1d(self.width))

    def rank_function(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=rank, world_size=2)
        loader = DataLoader(TRAIN, 3, sampler=DistributedSampler(TRAIN) if has_sampler else None)
        batch_recorder, output_directory = BatchRecorder(), None if rank else tmp_path / "run"
        model = fit_toy_model(
            loader,
            backbone=BatchNormToy,
            plugins=[batch_recorder],
            out=output_directory,
            settings={"batch_size": 3},
        )
        return hash_weights(model), [
            row for batch in batch_recorder.batches[:2] for row in batch.rows.tolist()
        ]

    (rank_0_digest, rank_0_rows), (rank_1_digest, rank_1_rows) = run_two_ranks(rank_function)
    assert rank_0_digest == rank_1_digest
    assert sorted(rank_0_rows + rank_1_rows) == list(range(12))


@pytest.mark.parametrize("has_group", [False, True])
def test_save_and_write_predictions_succeed_when_called_on_every_rank(
    run_two_ranks, tmp_path, has_group
):
    def rank_function(rank):
        if has_group:
            del os.environ["RANK"]
            dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=rank, world_size=2)
        model = fit_toy_model(rounds=0)
        predictions, original_replace = model.predict_dataset(TEST), os.replace

        def replace_after_barrier(*paths):
            # Worst-case race: both ranks have written before either renames.
            wait_at_barrier()
            original_replace(*paths)

        os.replace = replace_after_barrier
        model.save(tmp_path / "out" / "model")
        write_predictions(tmp_path / "out" / "predictions.jsonl", predictions)
        assert read_predictions(tmp_path / "out" / "predictions.jsonl") == predictions
        return hash_weights(Grounder.load(tmp_path / "out" / "model", Toy)) == hash_weights(model)

    assert run_two_ranks(rank_function) == [True, True]
    written_names = {path.name for path in (tmp_path / "out").rglob("*")}
    assert written_names == {"predictions.jsonl", "model", "model.json", "weights.safetensors"}


def test_signal_to_one_rank_stops_both_and_resume_is_exact(run_two_ranks, tmp_path):
    class SignalingPlugin(EventRecorder):
        def loss(self):
            self.events.append(None)
            if self.on_step and len(self.events) == 3:
                signal.raise_signal(signal.SIGTERM)

        def on_event(self):
            pass

    def rank_function(rank):
        with pytest.raises(SystemExit):
            fit_toy_model(out=tmp_path / "run", plugins=[SignalingPlugin(on_step=rank == 1)])
        wait_at_barrier()
        resumed_plugin = SignalingPlugin()
        resumed_model = fit_toy_model(out=tmp_path / "run", plugins=[resumed_plugin], resume=True)
        return len(resumed_plugin.events), hash_weights(resumed_model) == hash_weights(
            fit_toy_model()
        )

    assert run_two_ranks(rank_function) == [[3, True]] * 2


@pytest.mark.parametrize("killed_rank", [0, 1])
def test_fit_raises_when_another_rank_is_killed(run_two_ranks, tmp_path, killed_rank):
    class KillingPlugin(BatchRecorder):
        def loss(self, batch):
            super().loss(batch)
            if len(self.batches) == 4 and dist.get_rank() == killed_rank:
                signal.raise_signal(signal.SIGKILL)

    def rank_function(rank):
        with pytest.raises(TrainingError) as error_info:
            fit_toy_model(out=tmp_path / "run", plugins=[KillingPlugin()])
        return str(error_info.value)

    (message,) = run_two_ranks(
        rank_function, [-signal.SIGKILL * (rank == killed_rank) for rank in range(2)]
    )
    assert "Another process of this run has stopped" in message


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"seed": 1}, "seed was 0 and is now 1"), ({"settings": {"width": 4}}, "different sizes")],
)
def test_ranks_with_different_options_are_rejected(run_two_ranks, options, expected_message):
    def rank_function(rank):
        with pytest.raises(InputError) as error_info:
            fit_toy_model(**options if rank else {})
        return str(error_info.value)

    assert [expected_message in message for message in run_two_ranks(rank_function)] == [True, True]


def test_parameter_without_gradient_in_any_process_is_skipped(run_two_ranks):
    class IntermittentGradientToy(Toy):
        def build(self, spec):
            super().build(spec)
            self.scalar, self.step_count = nn.Parameter(torch.ones(())), 0

        def loss(self, batch, proposals, progress):
            self.step_count += 1
            terms = super().loss(batch, proposals, progress)
            return terms | ({"scalar": self.scalar} if self.step_count == 1 else {})

    def train_rank(rank):
        return fit_toy_model(
            backbone=IntermittentGradientToy, rounds=0, epochs=3
        ).backbone.scalar.item()

    # Adam's first step has the size of the learning rate, and there is no second.
    assert run_two_ranks(train_rank) == pytest.approx([1 - 1e-3] * 2, abs=1e-6)


def test_broadcast_preserves_values_of_any_layout_and_dtype(run_two_ranks):
    def create_tensors(rank):
        matrix = torch.arange(12.0).view(3, 4) + 100 * rank
        noncontiguous_tensors = [
            matrix.clone().t(),
            matrix.clone()[:, ::2],
            torch.ones(1).expand(3),
        ]
        return [
            *noncontiguous_tensors,
            matrix.short(),
            matrix.sum(),
            matrix[:0],
            matrix.to_sparse(),
        ]

    def broadcast_tensors(rank):
        tensors = create_tensors(rank)
        DistributedContext.join(torch.device("cpu")).broadcast_tensors(tensors)
        return [tensor.to_dense().tolist() for tensor in tensors]

    assert (
        run_two_ranks(broadcast_tensors)
        == [[tensor.to_dense().tolist() for tensor in create_tensors(0)]] * 2
    )


def test_broadcast_accepts_expanded_tensor_of_nan(run_two_ranks):
    def broadcast_tensors(rank):
        tensor = torch.tensor([torch.nan]).expand(3)
        DistributedContext.join(torch.device("cpu")).broadcast_tensors([tensor])
        return tensor.isnan().tolist()

    assert run_two_ranks(broadcast_tensors) == [[True] * 3] * 2


def test_sparse_gradients_are_averaged_and_stay_sparse(run_two_ranks):
    def average_gradients(rank):
        shared_embedding, rank_1_only_embedding = (
            nn.Embedding(4, 1, sparse=True) for _ in range(2)
        )
        shared_embedding(torch.tensor([0, 0, 1 + rank])).sum().backward()
        if rank == 1:
            rank_1_only_embedding(torch.tensor([3])).sum().backward()
        DistributedContext.join(torch.device("cpu")).average_gradients(
            [shared_embedding.weight, rank_1_only_embedding.weight]
        )
        gradients = (shared_embedding.weight.grad, rank_1_only_embedding.weight.grad)
        return [[grad.indices()[0].tolist(), grad.values()[:, 0].tolist()] for grad in gradients]

    assert run_two_ranks(average_gradients) == [[[[0, 1, 2], [2.0, 0.5, 0.5]], [[3], [0.5]]]] * 2


def test_clipped_sparse_gradients_train_like_dense_gradients(run_two_ranks):
    class SparseEmbeddingToy(Toy):
        def __init__(self, sparse):
            super().__init__()
            self.sparse = sparse

        def build(self, spec):
            super().build(spec)
            self.words.sparse = self.sparse

        def phases(self):
            return [Phase([Update(self.parameters(), clip=0.1, optimiser=torch.optim.SGD)])]

    def train_rank(rank):
        models = [
            fit_toy_model(backbone=SparseEmbeddingToy(sparse), rounds=0) for sparse in (True, False)
        ]
        return [model.backbone.words.weight.flatten().tolist() for model in models]

    for sparse_weights, dense_weights in run_two_ranks(train_rank):
        assert sparse_weights == pytest.approx(dense_weights, abs=1e-6)


def test_local_error_in_collective_is_not_reported_as_stopped_process(run_two_ranks):
    def reduce_unsupported_dtype(rank):
        with pytest.raises(RuntimeError) as error_info:
            DistributedContext.join(torch.device("cpu")).reduce_sum(
                torch.zeros(1, dtype=torch.uint16)
            )
        wait_at_barrier()
        return str(error_info.value)

    assert run_two_ranks(reduce_unsupported_dtype) == ["Invalid scalar type"] * 2


class WidthPenalty:
    """The stateful plugin of docs/plugins.md, with a state that also differs between ranks."""

    def __init__(self, interrupt_step=None):
        self.step_count, self.row_sum, self.interrupt_step = 0, 0, interrupt_step

    def loss(self, batch, proposals):
        self.row_sum += int(batch.rows.sum())
        return {"width": 0.01 * (self.step_count + self.row_sum) * proposals.spans.diff().mean()}

    def on_event(self, event):
        self.step_count += event.kind == "step"
        if event.kind == "step" and self.step_count == self.interrupt_step:
            signal.raise_signal(signal.SIGTERM)

    def state_dict(self):
        return {"step_count": self.step_count, "row_sum": self.row_sum}

    def load_state_dict(self, state):
        vars(self).update(state)


class BufferedToy(Toy):
    """Its loss depends on a buffer that differs between ranks within an epoch."""

    def build(self, spec):
        super().build(spec)
        self.register_buffer("row_sum", torch.zeros(()))

    def loss(self, batch, proposals, progress):
        self.row_sum += batch.rows.sum()
        return {"toy": 0.01 * self.row_sum.item() * proposals.scores.square().mean()}


@pytest.mark.parametrize("interrupt_step", [2, 3])
def test_plugin_state_and_buffers_resume_exactly_on_every_rank(
    run_two_ranks, tmp_path, interrupt_step
):
    def train_rank(rank):
        options = {"backbone": BufferedToy, "out": tmp_path / "run", "resume": True}
        with pytest.raises(SystemExit):
            fit_toy_model(plugins=[WidthPenalty(interrupt_step)], **options)
        wait_at_barrier()
        plugin = WidthPenalty()
        resumed_model = fit_toy_model(plugins=[plugin], **options)
        uninterrupted_model = fit_toy_model(backbone=BufferedToy, plugins=[WidthPenalty()])
        return plugin.step_count, hash_weights(resumed_model) == hash_weights(uninterrupted_model)

    assert run_two_ranks(train_rank) == [[6, True]] * 2


def test_pretraining_checkpoint_has_state_of_every_rank(run_two_ranks, tmp_path):
    def train_rank(rank):
        fit_toy_model(recipe="control", plugins=[WidthPenalty()], first_stage=tmp_path / "first")
        model = fit_toy_model(plugins=[WidthPenalty()], first_stage=tmp_path / "first")
        return hash_weights(model) == hash_weights(fit_toy_model(plugins=[WidthPenalty()]))

    assert run_two_ranks(train_rank) == [True, True]


@pytest.mark.parametrize("has_sampler", [False, True])
def test_auxiliary_training_resumes_exactly_after_signal_to_one_rank(
    run_two_ranks, tmp_path, has_sampler
):
    def train_rank(rank):
        sampler = DistributedSampler(TRAIN, 2, rank) if has_sampler else None
        train_model = functools.partial(
            fit_toy_model, DataLoader(TRAIN, 4, sampler=sampler), recipe=CrossFitting
        )
        RecordingToy.reset()
        expected_digest = hash_weights(train_model())
        rows = next(iter(RecordingToy.rows_by_model.values()))[:3]
        RecordingToy.reset(lambda step: rank == 1 and signal.raise_signal(signal.SIGTERM))
        for _ in range(3):
            with pytest.raises(SystemExit):
                train_model(out=tmp_path / "run", resume=True)
            wait_at_barrier()
        RecordingToy.reset()
        assert hash_weights(train_model(out=tmp_path / "run", resume=True)) == expected_digest
        assert RecordingToy.step_count == 1  # of 2 folds, with 2 epochs of 1 step
        return expected_digest, rows

    (rank_0_digest, rank_0_rows), (rank_1_digest, rank_1_rows) = run_two_ranks(train_rank)
    assert rank_0_digest == rank_1_digest
    assert len({*rank_0_rows, *rank_1_rows}) == 6


def test_logger_receives_events_on_rank_0_only(run_two_ranks):
    def count_steps(rank):
        recorder = EventRecorder()
        fit_toy_model(rounds=0, plugins=[recorder])
        return len(recorder.get_events("step"))

    assert run_two_ranks(count_steps) == [2, 0]


def test_train_command_completes_under_torchrun(loopback_port, tmp_path):
    write_demo_data(tmp_path, train_videos=6, test_videos=3)
    command = (
        "-m torch.distributed.run --nproc-per-node 2 "
        f"--master-addr 127.0.0.1 --master-port {loopback_port} "
        "-m selftrain train --train train.jsonl --features features.h5 --val test.jsonl --out run "
        "--epochs 1 --rounds 1 --batch-size 4"
    )
    process = subprocess.run(
        [sys.executable, *command.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    assert (
        process.stderr.count("The model is in run.") == process.stderr.count("Training Match") == 1
    )
    assert Grounder.load(tmp_path / "run").record["processes"] == 2
