"""Persistent DataLoader workers that run functions on their copy of a data source."""

import multiprocessing
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import attrs
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from selftrain.errors import SelftrainError, TrainingError

type Task = tuple[Callable[..., Any], tuple[Any, ...]]


@attrs.define(eq=False)
class _TaskDataset(Dataset[Any]):
    """Maps a task to its result, in a worker."""

    source: Any
    user_dataset: Any
    user_init_fn: Callable[[int], object]
    _init_error: TrainingError | None = None

    def __getitem__(self, task: Task) -> Any:
        function, arguments = task
        try:
            return self._init_error or function(self.source, *arguments)
        except SelftrainError as error:  # DataLoader would prefix the message with a traceback
            return error

    def initialize_worker(self, worker_id: int) -> None:
        if os.name == "posix":
            os.setpgrp()  # a signal to the process group must not arrive before the checkpoint
        # DataLoader's own watchdog polls the parent PID, which is the fork server's.
        call_on_parent_exit(lambda: os._exit(1))
        # A worker_init_fn expects get_worker_info().dataset to be the dataset of its own loader.
        object.__setattr__(get_worker_info(), "dataset", self.user_dataset)
        try:
            self.user_init_fn(worker_id)
        except Exception:  # raised here, it would count as a failure to start the workers
            self._init_error = TrainingError(
                f"The DataLoader's worker_init_fn failed in worker {worker_id}:\n"
                f"{traceback.format_exc()}"
            )


def call_on_parent_exit(callback: Callable[[], object]) -> None:
    """Call `callback` from a daemon thread once the process that started this one has exited."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            callback()

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _return_unchanged(value: Any) -> Any:
    return value


class WorkerPool:
    """Runs `function(source, *arguments)` in worker processes, or in this one if there are none.

    The workers start on first use and live until the `with` block ends. While they exist, the main
    process does not index the user's dataset, so one that opens its files lazily stays picklable.

    Args:
        source: The first argument of every function. Each worker has a copy.
        loader: If it is a DataLoader, supplies `worker_init_fn` and `multiprocessing_context`.
        worker_count: Number of processes.
    """

    def __init__(self, source: Any, loader: Any = None, worker_count: int = 0) -> None:
        self.source, self.worker_count, self._user_loader = source, worker_count, loader
        self._loader: DataLoader[Any] | None = None
        self._pending_tasks: list[Task] = []  # the loader's sampler
        self._results: Iterator[Any] = iter(())
        self._submission_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_workers()

    def stop_workers(self) -> None:
        self._loader, self._results = None, iter(())  # the iterator's finalizer joins the workers

    def run_task[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(source, *arguments)`."""
        return next(self.map_tasks(function, [arguments]))

    def map_tasks[T](
        self, function: Callable[..., T], argument_tuples: Sequence[tuple[Any, ...]]
    ) -> Iterator[T]:
        """Yield `function(source, *arguments)` for each tuple, in order and with prefetching."""
        if self.worker_count and self._loader is None:
            self._start_workers()
        submission_id = None
        for index, arguments in enumerate(argument_tuples):
            if not self.worker_count:
                yield function(self.source, *arguments)
                continue
            if submission_id != self._submission_count:  # first task, or a nested call intervened
                submission_id = self._submit_tasks(
                    [(function, task_arguments) for task_arguments in argument_tuples[index:]]
                )
            if isinstance(result := next(self._results), SelftrainError):
                raise result
            yield result

    def _submit_tasks(self, tasks: Sequence[Task]) -> int:
        """Replace the pending tasks, and return the id of this submission."""
        assert self._loader is not None
        self._pending_tasks[:] = tasks
        self._results = iter(self._loader)
        self._submission_count += 1
        return self._submission_count

    def _start_workers(self) -> None:
        user_loader = self._user_loader
        init_fn = getattr(user_loader, "worker_init_fn", None) or _return_unchanged
        dataset = _TaskDataset(self.source, getattr(user_loader, "dataset", user_loader), init_fn)
        self._loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._pending_tasks,
            num_workers=self.worker_count,
            collate_fn=_return_unchanged,
            worker_init_fn=dataset.initialize_worker,
            multiprocessing_context=getattr(user_loader, "multiprocessing_context", None),
            generator=torch.Generator(),  # otherwise it consumes the global generator
            persistent_workers=True,
        )
        try:
            self._submit_tasks([(id, ())] * self.worker_count)  # a trivial task for each
            for _ in self._results:
                pass
        except Exception as error:  # pickling a user's objects can raise any type
            # A worker that is importing an unguarded script must fail, and not run the training.
            if getattr(multiprocessing.current_process(), "_inheriting", False):
                raise
            warnings.warn(
                f"num_workers={self.worker_count} is ignored and the data is loaded in the main "
                f"process, because the workers failed to start: {error}. Define the dataset and "
                "its functions at the top level of an importable module, and call fit under "
                '`if __name__ == "__main__":`.',
                stacklevel=2,
            )
            self.worker_count = 0
            self.stop_workers()
