"""`compare` retrains exactly when code that a run depends on has changed."""

import dataclasses
import functools
import importlib
import os
import subprocess
import sys

import attrs
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from selftrain import compare
from selftrain.experiments.cache_keys import hash_code, hash_object
from selftrain.utils import registry
from tests.toys import Toy, create_toy_data

TRAIN, TEST = create_toy_data()
SOURCES = {
    "cached_net.py": """
from tests.toys import Toy
import cached_helper
from cached_package.base import Base

class Net(Base, Toy):
    def loss(self, batch, proposals, progress):
        from cached_package.lazy import weight
        return {"toy": cached_helper.scale(proposals.spans.mean()) * weight.VALUE}

class AdvisorPlugin:
    def advisor(self):
        import importlib
        return importlib.import_module("cached_advisor").Advisor()
""",
    "cached_helper.py": "from cached_constants import FACTOR\ndef scale(x): return FACTOR * x\n",
    "cached_constants.py": "FACTOR = 2\n",
    "cached_advisor.py": "from tests.toys import Toy\nclass Advisor(Toy): pass\n",
    "cached_unrelated.py": "",
    "cached_package/__init__.py": "",
    "cached_package/base.py": "from . import sibling\nclass Base: pass\n",
    "cached_package/sibling.py": "",
    "cached_package/unrelated.py": "",
    "cached_package/lazy/weight.py": "VALUE = 1\n",
}


def unload_modules():
    for name in [name for name in sys.modules if name.startswith("cached_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    for name, source in SOURCES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    unload_modules()


def get_run_directories(source_directory, **options):
    comparison = compare(
        TRAIN,
        TEST,
        source_directory / "out",
        backbones="cached_net:Net",
        seeds=1,
        epochs=1,
        rounds=1,
        device="cpu",
        quiet=True,
        **{"recipes": "backbone"} | options,
    )
    assert comparison.failures == []
    return {result.spec.recipe: result.runs[0].directory for result in comparison.results}


@pytest.mark.parametrize("name", sorted(SOURCES))
def test_compare_retrains_exactly_if_imported_module_is_edited(source_directory, name):
    original_directories = get_run_directories(source_directory)
    assert get_run_directories(source_directory) == original_directories
    (source_directory / name).write_text(SOURCES[name] + "\nEDITED = True\n")
    unload_modules()
    is_imported = "unrelated" not in name and "advisor" not in name
    assert (get_run_directories(source_directory) != original_directories) == is_imported


def test_result_of_stale_loaded_module_is_not_reused_after_reload(source_directory):
    get_run_directories(source_directory)
    (source_directory / "cached_constants.py").write_text("FACTOR = 3\n")
    stale_directories = get_run_directories(source_directory)
    unload_modules()
    assert get_run_directories(source_directory) != stale_directories


def test_editing_advisor_retrains_only_runs_that_use_it(source_directory):
    def run_with_advisor():
        plugin = importlib.import_module("cached_net").AdvisorPlugin()
        return get_run_directories(source_directory, recipes="guided", plugins=[plugin])

    original_directories = run_with_advisor()
    (source_directory / "cached_advisor.py").write_text(SOURCES["cached_advisor.py"] + "X = 1\n")
    edited_directories = run_with_advisor()
    assert (
        edited_directories["control"] == original_directories["control"],
        edited_directories["guided"] == original_directories["guided"],
    ) == (
        True,
        False,
    )


def test_backbone_digest_depends_on_source_when_package_is_editable(source_directory, monkeypatch):
    metadata_directory = source_directory / "cached-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: cached\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text("[selftrain]\nnet = cached_net:Net\n")
    monkeypatch.setattr(registry, "list_extensions", registry.list_extensions.__wrapped__)
    original_digest = hash_code(registry.load_extension("backbone", "net"))
    (source_directory / "cached_package/sibling.py").write_text("EDITED = True\n")
    assert hash_code(registry.load_extension("backbone", "net")) != original_digest


SCRIPT = """
import cached_helper
CONFIG = {"weight": 1}
seed = 0
def compute_offset(): return 4
class Net:
    width = 8
    def loss(self, x): return cached_helper.scale(x) * CONFIG["weight"] + compute_offset()
    def get_seed(self): return self.seed
"""


def hash_script_class(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return hash_code(namespace["Net"])


def test_script_class_digest_depends_on_referenced_globals_and_modules(source_directory):
    original_digest = hash_script_class(SCRIPT)
    assert hash_script_class(SCRIPT.replace("seed = 0", "seed = 1")) == original_digest
    for old, new in [('": 1', '": 2'), ("return 4", "return 5"), ("width = 8", "width = 9")]:
        assert hash_script_class(SCRIPT.replace(old, new)) != original_digest
    (source_directory / "cached_constants.py").write_text("FACTOR = 3\n")
    assert hash_script_class(SCRIPT) != original_digest


def test_hash_of_attrs_class_is_equal_in_every_process():
    script = """
import attrs
from selftrain.experiments.cache_keys import hash_code, hash_object
@attrs.frozen
class Method:
    weight: float = 1.0
print(hash_code(Method()), hash_object(Method()))
"""
    command = [sys.executable, "-c", script]
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output(command, env=env) for env in environments}) == 1


def test_closure_digest_depends_on_captured_values():
    def create_loss(weight):
        return lambda value: weight * value

    assert hash_object(create_loss(2)) == hash_object(create_loss(2))
    assert hash_object(create_loss(2)) != hash_object(create_loss(3))


def test_compare_rescores_when_extras_of_test_rows_change(tmp_path):
    def get_score_files(value):
        rows = [attrs.evolve(row, extras={"value": value}) for row in TEST.annotations.rows]
        options = {"backbones": [Toy], "recipes": "backbone", "seeds": 1, "epochs": 1}
        compare(TRAIN, TEST.replace_rows(rows), tmp_path, device="cpu", quiet=True, **options)
        return list(tmp_path.glob("cells/*/scores-*.json"))

    assert [len(get_score_files(value)) for value in (1, 1, 2)] == [1, 1, 2]


@pytest.mark.parametrize("expression", ["x[:{0}]", "x[:, :{0}]", "b'{0}'", "{0}j", "scale(x)"])
def test_script_digest_depends_on_constants_of_any_type(expression):
    source = (
        "import functools\nscale = functools.partial(max, {0})\n"
        f"class Net:\n    def loss(self, x): return {expression}"
    )
    digests = [hash_script_class(source.format(value)) for value in (2, 2, 3)]
    assert digests[0] == digests[1] != digests[2]


def test_script_digest_depends_on_instance_of_bound_method():
    source = (
        "class Scaler:\n    def scale(self, x): return self.weight * x\n"
        "scaler = Scaler()\nscaler.weight = {0}\nscale = scaler.scale\n"
        "class Net:\n    def loss(self, x): return scale(x)"
    )
    digests = [hash_script_class(source.format(value)) for value in (2, 2, 3)]
    assert digests[0] == digests[1] != digests[2]


@dataclasses.dataclass(slots=True)
class SlottedPlugin:
    weight: int

    def scale(self, value):
        return self.weight * value


@pytest.mark.parametrize(
    "create_value",
    [
        SlottedPlugin,
        range,
        lambda value: functools.partial(round, ndigits=value),
        lambda value: SlottedPlugin(value).scale,
        {2: torch.float16, 3: torch.float32}.get,
    ],
)
def test_object_digest_depends_on_state_outside_instance_dict(create_value):
    digests = [hash_object(create_value(value)) for value in (2, 2, 3)]
    assert digests[0] == digests[1] != digests[2]


def test_compare_retrains_if_batch_size_of_batch_sampler_changes(tmp_path):
    def get_run_directory(batch_size):
        loader = DataLoader(
            TRAIN, batch_sampler=BatchSampler(RandomSampler(TRAIN), batch_size, drop_last=False)
        )
        options = {"recipes": "backbone", "seeds": 1, "epochs": 1, "device": "cpu", "quiet": True}
        return (
            compare(loader, TEST, tmp_path, backbones=Toy, **options).results[0].runs[0].directory
        )

    assert get_run_directory(4) != get_run_directory(8)
