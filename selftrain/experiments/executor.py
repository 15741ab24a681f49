"""Executing runs sequentially in this process, or concurrently in worker processes."""

import multiprocessing
import os
import pickle
import signal
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from selftrain.data.workers import call_on_parent_exit
from selftrain.errors import InputError
from selftrain.experiments.grid import RunSpec
from selftrain.experiments.run import ExperimentRun
from selftrain.utils.console import print_stderr

type CompletedRun = tuple[ExperimentRun, str | None, float]  # with its error message and seconds

_POLL_SECONDS = 1.0  # interval of the check for a pretraining checkpoint that a run waits for


def estimate_remaining_seconds(
    pending_specs: Sequence[RunSpec], seconds_by_spec: Mapping[RunSpec, float], jobs: int
) -> float:
    """Assume that a run takes as long as its spec's latest run, or else the mean over specs."""
    mean_seconds = statistics.fmean(seconds_by_spec.values())
    total_seconds = sum(seconds_by_spec.get(spec, mean_seconds) for spec in pending_specs)
    return total_seconds / min(jobs, len(pending_specs))


def _get_process_context(device: torch.device) -> Any:
    # A fork cannot use CUDA if a preloaded module has queried the driver.
    if device.type == "cuda" or "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return context


def execute_runs(runs: Sequence[ExperimentRun], jobs: int, quiet: bool) -> Iterator[CompletedRun]:
    """Yield each run when it ends. With jobs > 1, a process crash fails only its own run."""
    if jobs == 1 or not runs:
        for sequential_run in runs:
            if not quiet:
                print_stderr(f"{sequential_run.name}:")
            start_time = time.monotonic()
            yield sequential_run, sequential_run.execute(quiet), time.monotonic() - start_time
        return
    context, pending_runs = _get_process_context(runs[0].config.device), list(runs)
    workers: dict[Any, tuple[ExperimentRun, Any, float]] = {}
    try:
        while pending_runs or workers:
            checkpoints_in_use = {run.pretraining_checkpoint for run, _, _ in workers.values()}
            ready_runs = (
                run
                for run in pending_runs
                if run.pretraining_checkpoint not in checkpoints_in_use
                or run.pretraining_checkpoint.exists()
            )
            if len(workers) < jobs and (run := next(ready_runs, None)):
                pending_runs.remove(run)
                reader, writer = context.Pipe(duplex=False)
                arguments = pickle_for_worker(run, run.name), writer
                process = context.Process(target=_run_worker, args=arguments)
                process.start()
                writer.close()
                workers[reader] = run, process, time.monotonic()
                continue
            for reader in wait(list(workers), _POLL_SECONDS):
                run, process, start_time = workers.pop(reader)
                yield run, _join_worker(reader, process), time.monotonic() - start_time
    except KeyboardInterrupt:
        if not quiet:
            print_stderr("Interrupted. Rerun the command to resume.")
        raise
    finally:
        for _, process, _ in workers.values():
            process.terminate()  # a run saves a checkpoint on SIGTERM
        for _, process, _ in workers.values():
            process.join()


def pickle_for_worker(value: object, name: str) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"{name} cannot be pickled for a worker process ({error}). Define its classes at "
            "module level, or use jobs=1."
        ) from error


def _join_worker(reader: Any, process: Any) -> str | None:
    """Wait for a worker to exit, and return its error message."""
    try:
        with reader:
            error: str | None = reader.recv()
    except EOFError:
        process.join()
        return (
            f"The worker process exited with status {process.exitcode}. If it ran out of memory, "
            "lower --jobs or --batch-size."
        )
    process.join()
    return error


def _run_worker(pickled_run: bytes, connection: Connection) -> None:
    torch.set_num_threads(1)
    # An orphaned worker would continue training and hold the lock of its run directory.
    call_on_parent_exit(lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        connection.send(pickle.loads(pickled_run).execute(quiet=True))
    except KeyboardInterrupt:
        raise SystemExit(130) from None
