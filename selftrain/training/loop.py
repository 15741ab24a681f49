"""The training loop. It owns all mutable state: models, optimizers, targets and seeds."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from selftrain.core.batch import Batch
from selftrain.core.hooks import Event, HookDispatcher
from selftrain.errors import PluginError, StopTraining
from selftrain.methods.base import STUDENT, SelfTrainingMethod, Targets
from selftrain.methods.losses import LossTerms, create_backbone_loss_fn
from selftrain.models.grounder import get_trained_preparation
from selftrain.training.checkpoint_io import LoopState, RankState, wrap_restore_errors
from selftrain.training.context import LoopContext, compute_targets, validate_auxiliary_backbones
from selftrain.training.data_module import BuiltModel
from selftrain.training.epochs import Epoch, plan_epochs
from selftrain.training.logging import LazyLosses, MetricAccumulator
from selftrain.training.negatives import validate_negatives
from selftrain.training.run_config import create_default_plugins
from selftrain.training.stopping import StopRequest, is_self_training_pending
from selftrain.training.train_state import TrainState, list_plugin_hooks
from selftrain.training.validation import (
    INPUT_MODEL_LABEL,
    EpochValidator,
    compute_span_statistics,
    compute_valid_proposals,
    get_training_warning,
)
from selftrain.utils.devices import has_bfloat16
from selftrain.utils.rng import fork_seeded_rng

_GPU_FLUSH_INTERVAL = 50  # steps; reading a loss synchronizes the host with the device
_PROBED_ROW_COUNT = 8


class TrainingLoop:
    """Trains `model` through a plan of epochs. `get_state` is enough to resume after any step.

    Attributes:
        method: None for an auxiliary model, which is only pretrained.
        train_states: The student and the teachers, by name.
        auxiliary_loops: The auxiliary models that the running `compute_targets` has requested.
        history: One log entry for each finished epoch.
        step: The number of finished steps in the current epoch.
        epoch_seconds: The training time of those steps.
        is_ordered: Whether each video's sentences occur in the order of their rows.
        stop_reason: Why the run ended before its last epoch, or None.
    """

    def __init__(
        self,
        model: BuiltModel,
        method: SelfTrainingMethod | None = None,
        plugins: Sequence[object] = (),
        validation: EpochValidator | None = None,
        is_ordered: bool = False,
    ) -> None:
        self.model, self.method, self.validation = model, method, validation
        self.is_ordered = is_ordered
        self.device, self.distributed = model.data.device, model.distributed
        # A plugin that can affect the weights must receive the same events on every rank.
        self.plugins = [
            plugin
            for plugin in plugins
            if self.distributed.is_main_process
            or list_plugin_hooks(model.backbone, plugin) != {"on_event"}
        ]
        use_bfloat16 = model.schedule.bfloat16 and has_bfloat16(self.device)
        self.train_states = {STUDENT: TrainState(model.backbone, self.plugins, use_bfloat16)}
        self.stop_request = StopRequest()
        self.stop_request.intercept_events(self.student.model)
        self.stop_reason: str | None = None
        self.auxiliary_loops: dict[str, TrainingLoop] = {}
        self.targets: Targets | None = None
        self.epochs = plan_epochs(self.student.model.phases(), model.schedule, method)
        self.history: list[dict[str, Any]] = []
        self.step = 0
        self.metrics = MetricAccumulator()
        self.epoch_seconds = 0.0
        self._saved_auxiliary_states: dict[str, LoopState] = {}
        self._on_step_end: Callable[[], None] = lambda: None

    @property
    def student(self) -> TrainState:
        return self.train_states[STUDENT]

    @property
    def result_state(self) -> TrainState:
        """The method's result model, or the student while there are no teachers."""
        name = self.method.get_result_model_name(self.model.schedule) if self.method else STUDENT
        return self.train_states.get(name, self.student)

    def emit(self, kind: str, **values: Any) -> None:
        self.student.model.hook.on_event(event=Event(kind, values))

    def validate_method(self) -> None:
        """Raise before pretraining if the method cannot run."""
        epoch = next((epoch for epoch in self.epochs if epoch.round), None)
        if self.method is not None and epoch is not None:
            with fork_seeded_rng(self.model.seed, "inspection", device=self.device):
                validate_auxiliary_backbones(self)
                self.method.validate_setup(LoopContext(self, epoch))

    def run(self, on_step_end: Callable[[], None]) -> None:
        """Train the remaining epochs.

        Args:
            on_step_end: Called wherever the state can be saved: after every step, including
                those of auxiliary models. `step` is 0 in the call that ends an epoch.

        Raises:
            StopTraining: A hook or `on_step_end` raised it, or early stopping applies.
        """
        self._on_step_end = on_step_end
        try:
            while len(self.history) < len(self.epochs):
                self._check_early_stopping()
                self._train_epoch(self.epochs[len(self.history)])
                on_step_end()
        finally:
            self._on_step_end = lambda: None  # a reference cycle would delay freeing the models

    def _check_early_stopping(self) -> None:
        """Raise StopTraining on a plateau, unless that would skip self-training and its check."""
        validation = self.validation
        if validation is None or not (reason := validation.describe_plateau(self.history)):
            return
        if not is_self_training_pending(self.epochs, self.history):
            raise StopTraining(reason)
        if not validation.describe_plateau(self.history[:-1]):  # once per plateau
            text = (
                f"Early stopping is deferred until self-training has started, although {reason}. "
                "With --rounds 0 (rounds=0), the run would stop here."
            )
            self.emit("message", text=text)

    def stop(self, reason: str) -> None:
        """End the run at the current step, unless it is complete. Every process must call it."""
        if len(self.history) == len(self.epochs):
            return
        self.stop_reason, epoch = reason, self.epochs[len(self.history)]
        self.metrics.flush_metrics("the last steps")
        self.result_state.validate_weights("the last step")
        self.distributed.broadcast_tensors(self.result_state.backbone.buffers())
        position_label = (
            f"after {self.history[-1]['label']}"
            if self.history and not self.step
            else f"in {epoch.label}"
        )
        skips_rounds = self.epochs[-1].round and not any(entry["round"] for entry in self.history)
        stage_suffix = (
            ", before self-training" if skips_rounds and not (epoch.round and self.step) else ""
        )
        self.emit("message", text=f"Stopped {position_label}{stage_suffix}: {reason}.")

    def _train_epoch(self, epoch: Epoch) -> None:
        model, epoch_index, rank = self.model, len(self.history), self.distributed.rank
        start_time = time.perf_counter()
        if is_new_phase := self.student.phase_index != epoch.phase_index:
            self._begin_phase(epoch)
        for name in self.method.teacher_names if self.method and epoch.round else ():
            if name not in self.train_states:
                self.train_states[name] = self.student.clone()
        if self.method and self.step == 0 and epoch.plan.update_targets:
            for state in self.train_states.values():
                state.backbone.eval()
            with fork_seeded_rng(model.seed, "compute_targets", epoch_index, device=self.device):
                self.targets = compute_targets(self, epoch).to(self.device)
            self.auxiliary_loops, self._saved_auxiliary_states = {}, {}
        start_time -= self.epoch_seconds
        row_lists = model.sampler.get_epoch_batches(
            model.seed, epoch_index, rank, self.distributed.world_size
        )
        if is_new_phase and self.method:
            validate_negatives(model, epoch, row_lists)
        step_count = len(row_lists)
        requests = [
            (rows, (model.seed, epoch_index, step, rank)) for step, rows in enumerate(row_lists)
        ]
        for batch in model.batcher.iterate_batches(requests[self.step :]):
            with fork_seeded_rng(*requests[self.step][1], device=self.device):
                terms = self.train_batch(batch, epoch)
            self.metrics.add_step(terms)
            self.step += 1
            is_cpu = self.device.type == "cpu"
            if is_cpu or self.step % _GPU_FLUSH_INTERVAL == 0:
                self.metrics.flush_metrics(f"{epoch.label}, step {self.step}")
            self.epoch_seconds = time.perf_counter() - start_time
            losses = dict(LazyLosses(terms)) if is_cpu else LazyLosses(terms)
            position = {"epoch": epoch_index + 1, "label": epoch.label, "step": self.step}
            self.emit("step", **position, steps=step_count, losses=losses)
            if self.step < step_count:
                self._on_step_end()
        with fork_seeded_rng(model.seed, "inspection", device=self.device):
            self._finish_epoch(epoch)

    def train_batch(self, batch: Batch, epoch: Epoch) -> LossTerms:
        """Apply the updates of one batch, and return the detached loss terms."""
        state = self.train_states[epoch.plan.trained_model]
        if self.method is None or not epoch.round:
            loss_fn = create_backbone_loss_fn(state.model, batch, epoch.progress)
            return state.apply_updates(loss_fn, self.distributed)
        context = LoopContext(self, epoch)
        for other_state in self.train_states.values():  # modes are not checkpointed
            other_state.backbone.train(other_state is state)
        with state.create_autocast():
            loss_fn = self.method.create_loss_fn(context, batch)
        if not callable(loss_fn):
            raise PluginError(
                f"{type(self.method).__name__}.create_loss_fn returned {type(loss_fn).__name__}. "
                "Return a function from an Update to a dict of scalar tensors."
            )
        terms = state.apply_updates(loss_fn, self.distributed)
        self.method.on_step_end(context)
        return terms

    def train_auxiliary_model(self, name: str, model: BuiltModel) -> TrainingLoop:
        """Train `model` from its checkpointed state, if it has one, and return its loop."""
        plugins = create_default_plugins(HookDispatcher(model.backbone))
        loop = self.auxiliary_loops[name] = TrainingLoop(model, plugins=plugins)
        if name in self._saved_auxiliary_states:
            with wrap_restore_errors(f"the saved auxiliary model {name!r}"):
                loop.load_state(self._saved_auxiliary_states.pop(name))
            self.epoch_seconds += loop.epoch_seconds + sum(
                entry["seconds"] for entry in loop.history
            )
        loop.run(self._on_step_end)
        loop.student.release_optimizers()
        loop.student.backbone.eval()
        return loop

    def _begin_phase(self, epoch: Epoch) -> None:
        model, student = self.model, self.student
        student.backbone.eval()
        row_lists = model.sampler.get_sequential_batches()
        with (
            fork_seeded_rng(model.seed, "phase", epoch.phase_index, device=self.device),
            torch.no_grad(),
        ):
            requests = [(rows, "phase") for rows in row_lists]
            batches = _LazyBatches(lambda: model.batcher.iterate_batches(requests))
            student.model.hook.begin_phase(phase=epoch.progress.phase, batches=batches)
        self.distributed.broadcast_tensors(student.backbone.buffers())
        student.configure_optimizers(epoch.phase_index)
        # Layers that `build` did not create, or that skip pretraining, may be trained already.
        # A Grounder's backbone is compared by `create_result_model`, in its original state.
        may_be_trained = epoch.round > 0 or not student.model.implements("build")
        is_validation_candidate = (
            may_be_trained and get_trained_preparation(student.backbone) is None
        )
        with fork_seeded_rng(model.seed, "inspection", device=self.device):
            batch = model.batcher[row_lists[0][:_PROBED_ROW_COUNT], "probe"]
            compute_valid_proposals(student.model, batch)
            is_only_phase = self.epochs[0].phase_index == self.epochs[-1].phase_index
            if self.validation and is_validation_candidate and is_only_phase:
                self.validation.evaluate_candidate(student.backbone, INPUT_MODEL_LABEL)

    def _finish_epoch(self, epoch: Epoch) -> None:
        self.metrics.flush_metrics(epoch.label)
        trained_state = self.train_states[epoch.plan.trained_model]
        for state in self.train_states.values():
            self.distributed.broadcast_tensors(state.backbone.buffers())
        trained_state.validate_weights(epoch.label)
        losses, metrics = self.metrics.compute_means()
        entry: dict[str, Any] = {
            "epoch": len(self.history) + 1,
            "label": epoch.label,
            "stage": epoch.stage,
            "phase": epoch.progress.phase,
            "round": epoch.round,
            "seconds": self.epoch_seconds,
            "agreement": metrics.pop("agreement", None),
            "uncertainty": None if self.targets is None else float(self.targets.uncertainty.mean()),
            "losses": losses,
        }
        if metrics:
            entry["metrics"] = metrics
        # Earlier phases only prepare for the last, whose network is the one that predicts.
        if epoch.phase_index == self.epochs[-1].phase_index:
            with trained_state.create_autocast():
                entry |= compute_span_statistics(
                    trained_state.model, self.model.batcher, self.model.sampler
                )
            if self.validation and epoch.plan.run_validation:
                backbone = self.result_state.backbone
                entry["validation"] = self.validation.evaluate_candidate(backbone, epoch.label)
        entry = self.distributed.broadcast_object(entry)  # losses and times differ between ranks
        self.history.append(entry)
        self.step, self.metrics, self.epoch_seconds = 0, MetricAccumulator(), 0.0
        self.emit("epoch", **entry)
        if text := get_training_warning(self.history):
            self.emit("message", text=text)

    def get_state(self) -> LoopState:
        """Return the state to save. Every process must call it."""
        self.metrics.flush_metrics("the last steps")
        self.student.validate_weights("the last step")
        plugin_states = [plugin.state_dict() for plugin in self._get_stateful_plugins()]
        rank_state = None
        if not self.distributed.is_main_process:  # buffers are equal between epochs
            buffers = [buffer.cpu() for buffer in self._get_buffers()] if self.step else []
            rank_state = RankState(plugin_states, buffers)
        return LoopState(
            models={name: state.get_state() for name, state in self.train_states.items()},
            targets=self.targets,
            history=self.history,
            step=self.step,
            metric_sums=self.metrics.sums,
            metric_counts=self.metrics.counts,
            epoch_seconds=self.epoch_seconds,
            best_epoch=self.validation.best_epoch if self.validation else None,
            plugin_states=plugin_states,
            other_ranks=[state for state in self.distributed.gather(rank_state) if state],
            auxiliary_states={
                name: loop.get_state() for name, loop in self.auxiliary_loops.items()
            },
        )

    def load_state(self, state: LoopState) -> None:
        for name, model_state in state.models.items():
            if name != STUDENT:
                self.train_states[name] = self.student.clone()
            self.train_states[name].load_state(model_state)
        self.targets = state.targets and state.targets.to(self.device)
        self.history, self.step, self.epoch_seconds = state.history, state.step, state.epoch_seconds
        self.metrics = MetricAccumulator(state.metric_sums, state.metric_counts)
        self._saved_auxiliary_states = state.auxiliary_states
        if self.validation is not None:
            self.validation.best_epoch = state.best_epoch
        plugin_states = state.plugin_states
        # A checkpoint of release 0.1.0 has only the state of rank 0.
        if not self.distributed.is_main_process and state.other_ranks:
            rank_state = state.other_ranks[self.distributed.rank - 1]
            plugin_states = rank_state.plugin_states
            for buffer, saved_buffer in zip(self._get_buffers(), rank_state.buffers, strict=False):
                buffer.detach().copy_(saved_buffer)
        for plugin, plugin_state in zip(self._get_stateful_plugins(), plugin_states, strict=True):
            plugin.load_state_dict(plugin_state)

    def _get_buffers(self) -> list[Tensor]:
        return [
            tensor
            for state in self.train_states.values()
            for tensor in state.backbone.state_dict(keep_vars=True).values()
            if isinstance(tensor, Tensor) and not isinstance(tensor, torch.nn.Parameter)
        ]

    def _get_stateful_plugins(self) -> list[Any]:
        return [plugin for plugin in self.plugins if hasattr(plugin, "state_dict")]


@attrs.frozen
class _LazyBatches:
    """An iterable of batches that can be iterated repeatedly, and loads nothing until then."""

    create_iterator: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.create_iterator()
