import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from selftrain.data.synthetic import create_demo_data, write_demo_data
from selftrain.utils import registry

EXAMPLE_PROJECT = Path(__file__).parents[2] / "examples" / "selftrain-windows"


@pytest.fixture(autouse=True)
def _isolated_imports(monkeypatch, tmp_path_factory):
    """Restore sys.path and unload modules imported from temporary directories."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    initial_modules = set(sys.modules)
    yield
    temporary_root = str(tmp_path_factory.getbasetemp())
    for name in set(sys.modules) - initial_modules:
        if str(vars(sys.modules[name]).get("__file__")).startswith(temporary_root):
            del sys.modules[name]
    registry.list_extensions.cache_clear()


@pytest.fixture
def add_site_directory():
    """A function that adds a directory of installed packages to sys.path."""

    def add_to_path(site_directory):
        sys.path.insert(0, str(site_directory))
        importlib.invalidate_caches()
        registry.list_extensions.cache_clear()

    return add_to_path


@pytest.fixture(scope="session")
def pip_install(tmp_path_factory):
    """A function that installs a project offline into a new directory and returns its path."""

    def install_project(project_directory):
        site_directory = tmp_path_factory.mktemp("site")
        options = [
            "--quiet",
            "--no-deps",
            "--no-index",
            "--no-build-isolation",
            "--target",
            site_directory,
        ]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, project_directory], check=True
        )
        return site_directory

    return install_project


@pytest.fixture(scope="session")
def example_site_directory(pip_install):
    return pip_install(EXAMPLE_PROJECT)


@pytest.fixture
def installed_example(add_site_directory, example_site_directory):
    add_site_directory(example_site_directory)
    return example_site_directory


@pytest.fixture(scope="session")
def tiny_datasets():
    return create_demo_data(train_videos=6, test_videos=3)


@pytest.fixture(scope="session")
def tiny_data_directory(tmp_path_factory):
    return write_demo_data(tmp_path_factory.mktemp("data"), train_videos=6, test_videos=3)


@pytest.fixture
def train_and_evaluate_commands(cli, tiny_data_directory, tmp_path):
    """Functions that run `train` and `evaluate` on `tiny_data_directory`, with extra options."""
    feature_options = ["--features", tiny_data_directory / "features.h5"]
    run_directory = tmp_path / "run"

    def run_train(*options):
        data_options = ["--train", tiny_data_directory / "train.jsonl", *feature_options]
        return cli(
            "train", *data_options, "--out", run_directory, "--epochs", 1, "--rounds", 0, *options
        )

    def run_evaluate(*options):
        data_options = ["--annotations", tiny_data_directory / "test.jsonl", *feature_options]
        return cli("evaluate", run_directory, *data_options, "--json", *options)

    return run_train, run_evaluate
