import gc
import multiprocessing
import os
from pathlib import Path

import attrs
import hypothesis
import pytest

# Small models gain nothing from threads, and parallel workers would oversubscribe the CPU.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Otherwise every DataLoader worker imports torch. This is the module that `compare` preloads.
multiprocessing.set_forkserver_preload(["selftrain.experiments.executor"])

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # each run of `compare` collects garbage, which would traverse every library


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real datasets, which are not in the repository."""
    directory = Path(os.environ.get("SELFTRAIN_DATA", "nonexistent-directory"))
    if not directory.is_dir():
        pytest.skip("set SELFTRAIN_DATA to the directory of the real datasets")
    return directory


@attrs.frozen
class CommandResult:
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(capsys):
    """A function that runs the command line in this process and returns a `CommandResult`."""
    from selftrain.cli.app import main

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command
