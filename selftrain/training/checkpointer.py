"""Running the loop with checkpoints, resuming and signal handling."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from selftrain.errors import InputError, StopTraining
from selftrain.methods.base import Targets
from selftrain.models.grounder import get_trained_preparation
from selftrain.models.serialization import hash_tensors
from selftrain.training.checkpoint_io import (
    Checkpoint,
    RunDirectory,
    load_pretraining_checkpoint,
    save_pretraining_checkpoint,
    wrap_restore_errors,
)
from selftrain.training.distributed import SAME_INPUTS_HINT, DistributedContext
from selftrain.training.loop import TrainingLoop
from selftrain.training.pseudo_labels import write_pseudo_labels
from selftrain.training.result import serialize_current_model
from selftrain.training.run_record import RunRecord
from selftrain.training.stopping import get_stop_reason

SECONDS_BETWEEN_SAVES = 180.0


class SignalHandler:
    """Defers SIGINT and SIGTERM until the loop has saved a checkpoint."""

    def __init__(self) -> None:
        self.received_signal: int | None = None

    @contextlib.contextmanager
    def defer_signals(self, can_exit_now: Callable[[], bool]) -> Iterator[None]:
        """Record SIGINT and SIGTERM. Exit at once on a second SIGINT, or if `can_exit_now()`."""
        if threading.current_thread() is not threading.main_thread():
            yield  # only the main thread may handle signals
            return

        def handle_signal(signal_number: int, _: object) -> None:
            if self.received_signal == signal_number == signal.SIGINT:
                raise KeyboardInterrupt
            self.received_signal = signal_number
            if can_exit_now():
                self.raise_exit()

        signal_numbers = (signal.SIGINT, signal.SIGTERM)
        previous_handlers = {
            signal_number: signal.signal(signal_number, handle_signal)
            for signal_number in signal_numbers
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler or signal.SIG_DFL)

    def raise_exit(self) -> None:
        if self.received_signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)


def find_checkpoint(
    directory: RunDirectory | None, pretraining_path: Path | None, distributed: DistributedContext
) -> Checkpoint | None:
    """Return the run's latest checkpoint, or else the `first_stage` file's, on every rank."""
    checkpoint = None
    # Only rank 0 reads, so the others need no shared disk and cannot race its writes.
    if distributed.is_main_process:
        checkpoint = (directory and directory.load_checkpoint()) or load_pretraining_checkpoint(
            pretraining_path
        )
    return distributed.broadcast_object(checkpoint)


class Checkpointer:
    """Restores and saves a loop. Every process must make the same calls."""

    def __init__(
        self,
        loop: TrainingLoop,
        record: RunRecord,
        data_paths: Mapping[str, Any],
        directory: RunDirectory | None,
        pretraining_path: Path | None,
    ) -> None:
        self._loop, self._distributed = loop, loop.distributed
        self._directory, self._pretraining_path = directory, pretraining_path
        self._pretraining_epoch_count = sum(not epoch.round for epoch in loop.epochs)
        backbone = loop.student.backbone
        trained_modules = [
            module for module in backbone.modules() if get_trained_preparation(module) is not None
        ]
        if not (
            trained_modules
            or self._pretraining_epoch_count
            or loop.student.model.implements("build")
        ):
            trained_modules = [backbone]  # a user's module that starts at self-training
        self._model_record = record  # a saved model does not disclose the data's paths
        self._written_targets: Targets | None = None
        record = record.with_inputs(data_paths, map(_hash_parameters, trained_modules))
        self._record = record.with_initial_weights(_hash_parameters(backbone))
        main_record, *other_records = self._distributed.gather(self._record)
        for rank, rank_record in enumerate(other_records, start=1):
            if differences := main_record.describe_differences(rank_record):
                raise InputError(
                    f"Process {rank} differs from process 0: {differences}. {SAME_INPUTS_HINT}"
                )
        self._has_directory = self._distributed.broadcast_object(directory is not None)
        self._signal_handler = SignalHandler()
        self._last_save_time, self._saved_position = time.monotonic(), self._get_position()

    def restore_checkpoint(
        self, checkpoint: Checkpoint | None, method_defaults: Mapping[str, Any]
    ) -> None:
        """Load `checkpoint` into the loop, if there is one, and write the run's reports."""
        if checkpoint is None:
            # A run that fails before it has a checkpoint can be restarted with other settings.
            self._save_run_files(with_checkpoint=not self._loop.epochs)
            return
        for text in checkpoint.warnings:
            self._loop.emit("message", text=text)
        with wrap_restore_errors(checkpoint.path):
            self._load_checkpoint(checkpoint, method_defaults)
        if checkpoint.is_pretraining_checkpoint and not self._is_end_of_pretraining():
            raise InputError(
                f"first_stage={checkpoint.path} was not saved at the end of pretraining. "
                "Pass another file."
            )
        self._save_run_files(with_checkpoint=checkpoint.is_pretraining_checkpoint)

    def run_training(self, is_resumable: bool) -> None:
        """Train until the end or a stop. `is_resumable` is whether the same command resumes."""
        loop, directory = self._loop, self._directory
        epoch_costs = [epoch.plan.relative_cost for epoch in loop.epochs]
        loop.emit("start", costs=epoch_costs, out=directory and str(directory.path))
        try:
            with contextlib.ExitStack() as stack:
                if self._has_directory:  # without a directory, there is no checkpoint to save
                    stack.enter_context(self._signal_handler.defer_signals(self._can_exit_now))
                loop.run(self._save_if_due)
        except StopTraining as error:
            loop.stop(get_stop_reason(error))
            # A hook may have raised it in the middle of a step.
            self._save_run_files(with_checkpoint=False)
        except KeyboardInterrupt, SystemExit:
            if self._has_directory:
                resume_hint = "" if is_resumable else " with --resume (resume=True)"
                loop.emit(
                    "message", text=f"Stopped. Run the same command again{resume_hint} to continue."
                )
            raise
        finally:
            loop.emit("end")

    def _get_position(self) -> list[tuple[int, int]]:
        """Return the epoch and step of the loop, and of each of its auxiliary loops."""
        loops = (self._loop, *self._loop.auxiliary_loops.values())
        return [(len(loop.history), loop.step) for loop in loops]

    def _can_exit_now(self) -> bool:
        """Return whether a single-process run is saved at an epoch's start, so no step is lost."""
        is_saved = self._loop.step == 0 and self._get_position() == self._saved_position
        return is_saved and self._distributed.world_size == 1

    def _is_end_of_pretraining(self) -> bool:
        return self._get_position() == [(self._pretraining_epoch_count, 0)]

    def _save_if_due(self) -> None:
        """Save, and act on a signal or a plugin's stop request. All ranks must call it."""
        loop, distributed, pretraining_path = self._loop, self._distributed, None
        if self._is_end_of_pretraining():
            pretraining_path = self._pretraining_path if distributed.is_main_process else None
        is_signaled, is_stop_requested, is_overdue, should_save_pretraining = (
            distributed.reduce_flags(
                [
                    self._signal_handler.received_signal is not None,
                    loop.stop_request.reason is not None,
                    time.monotonic() - self._last_save_time > SECONDS_BETWEEN_SAVES,
                    pretraining_path is not None and not pretraining_path.exists(),
                ]
            )
        )
        *_, active_loop = (loop, *loop.auxiliary_loops.values())
        # An auxiliary model's epochs can be short, so only its last is always saved.
        is_epoch_end = active_loop.step == 0 and (
            active_loop is loop or len(active_loop.history) == len(active_loop.epochs)
        )
        # A user's sampler may not repeat its order, so such a run resumes at an epoch's start.
        can_resume = active_loop.step == 0 or active_loop.model.sampler.custom_batch_sampler is None
        if is_epoch_end or ((is_signaled or is_stop_requested or is_overdue) and can_resume):
            self._save_run_files()
        if should_save_pretraining:
            state = loop.get_state()
            if pretraining_path is not None:
                save_pretraining_checkpoint(pretraining_path, self._record, state)
        if is_signaled or (
            self._signal_handler.received_signal is not None and self._can_exit_now()
        ):
            distributed.reduce_any(False)  # a launcher kills rank 0 once another has exited
            self._signal_handler.raise_exit()
        if is_stop_requested:
            raise StopTraining(next(filter(None, distributed.gather(loop.stop_request.reason))))

    def _save_run_files(self, with_checkpoint: bool = True) -> None:
        state = self._loop.get_state() if with_checkpoint and self._has_directory else None
        if self._directory is not None and self._distributed.is_main_process:
            if state is not None:
                model_files = serialize_current_model(self._loop, self._model_record)
                self._directory.save_checkpoint(self._record, state, model_files)
            self._directory.write_reports(self._record, self._loop.history)
            self._write_new_targets(self._directory.pseudo_labels_path)
        self._last_save_time, self._saved_position = time.monotonic(), self._get_position()

    def _write_new_targets(self, path: Path) -> None:
        targets, metadata = self._loop.targets, self._loop.model.data.metadata
        if targets is None or targets is self._written_targets:
            return
        write_pseudo_labels(path, targets, metadata)
        self._written_targets = targets

    def _load_checkpoint(self, checkpoint: Checkpoint, method_defaults: Mapping[str, Any]) -> None:
        loop, path = self._loop, checkpoint.path
        saved_record = checkpoint.record.with_defaults(loop.student.backbone, method_defaults)
        is_pretraining_checkpoint = checkpoint.is_pretraining_checkpoint
        if differences := saved_record.describe_differences(
            self._record, pretraining_only=is_pretraining_checkpoint
        ):
            raise InputError(
                f"{path} was trained with other data or settings: {differences}. Restore the "
                "original values, or choose another --out."
            )
        loop.load_state(checkpoint.pop_loop_state())
        if len(loop.history) + (loop.step > 0) > len(loop.epochs):
            raise InputError(
                f"Cannot resume from {path}: rounds={loop.model.schedule.rounds} ends before the "
                f"checkpoint's position. Set --rounds to at least {saved_record.round_count}."
            )
        # A module that initializes its weights in __init__ has different ones in every process. It
        # cannot be distinguished from a loaded one, and rejecting it would prevent resuming.
        if (
            digest := saved_record.initial_weights_digest
        ) and digest != self._record.initial_weights_digest:
            text = (
                f"The backbone's initial weights differ from those recorded in {path}. The "
                "checkpoint's weights are used."
            )
            loop.emit("message", text=text)
            self._record = self._record.with_initial_weights(digest)
        if len(loop.history) == len(loop.epochs):
            loop.emit("message", text=f"{path} has no remaining epochs.")
        elif loop.history:
            loop.emit("message", text=f"Resuming after {loop.history[-1]['label']}.")


def _hash_parameters(module: nn.Module) -> str:
    return hash_tensors(dict(module.named_parameters()))[:16]
