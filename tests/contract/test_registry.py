"""Extension discovery, and the handling of missing or unimportable extensions."""

import json
import sys

import pytest

from selftrain import Grounder, PluginError, backbones, load_extension
from selftrain.models.factory import resolve_backbone_factory
from selftrain.utils import registry


@pytest.fixture
def install_package(tmp_path, add_site_directory):
    """A function that installs a one-module package by writing its dist-info directory."""

    def write_package(name, source, *entry_points):
        dist_info_directory = tmp_path / name / f"{name}-1.0.dist-info"
        dist_info_directory.mkdir(parents=True)
        (dist_info_directory / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
        )
        (dist_info_directory / "entry_points.txt").write_text(
            "\n".join(["[selftrain]", *entry_points])
        )
        (dist_info_directory.parent / f"{name}.py").write_text(source)
        add_site_directory(dist_info_directory.parent)

    return write_package


def list_plugins(cli):
    result = cli("plugins", "--json")
    assert result.status == 0
    return {(entry["kind"], entry["name"]): entry for entry in json.loads(result.stdout)["plugins"]}


def test_plugins_command_lists_and_imports_every_extension(cli, installed_example):
    extensions = list_plugins(cli)
    assert extensions["backbone", "windows"] == {
        "kind": "backbone",
        "name": "windows",
        "package": "selftrain-windows",
        "version": "0.1.0",
        "object": "selftrain_windows:Windows",
        "error": None,
    }
    assert {("backbone", "cpl"), ("view", "v"), ("plugin", "tensorboard")} <= set(extensions)
    assert not [entry["error"] for entry in extensions.values() if entry["error"]]
    assert backbones.Windows is load_extension("backbone", "Windows")


def test_loading_names_missing_package(installed_example, train_and_evaluate_commands):
    run_train, run_evaluate = train_and_evaluate_commands
    assert run_train("--backbone", "windows", "--set", "width=8").status == 0
    assert json.loads(run_evaluate().stdout)["rows"] == 6

    sys.path.remove(str(installed_example))
    registry.list_extensions.cache_clear()
    result = run_evaluate()
    assert result.status == 2
    assert "Install the package that provides it, selftrain-windows" in result.stderr


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_library", "No module named 'no_such_library'"),
        ("print('hello'); raise SystemExit('no license')", "no license"),
        ("def (", "SyntaxError"),
        ("", "has no attribute 'Net'"),
        ("raise OSError('\\x1b[2J [red]')", "[red]"),
    ],
)
def test_import_failure_does_not_affect_other_extensions(
    source, reason, cli, install_package, train_and_evaluate_commands
):
    install_package(
        "unimportable",
        source,
        "unimportable = unimportable:Net",
        "plugin.unimportable = unimportable:Net",
    )
    extensions = list_plugins(cli)
    errors = {key: entry["error"] for key, entry in extensions.items() if entry["error"]}
    assert set(errors) == {("backbone", "unimportable"), ("plugin", "unimportable")}
    assert all(reason in error for error in errors.values())
    table = cli("plugins").stdout
    assert "FAILED" in table
    assert reason in table
    assert "\x1b" not in table

    run_train, run_evaluate = train_and_evaluate_commands
    result = run_train("--backbone", "unimportable")
    assert (result.status, reason in result.stderr) == (2, True)
    assert backbones.CPL.__name__ == "CPL"
    assert run_train("--backbone", "match").status == run_evaluate().status == 0


def test_installing_a_plugin_does_not_import_it(install_package, train_and_evaluate_commands):
    install_package(
        "unused", "class Unused: ...", "plugin.unused = unused:Unused", "unused = unused:Unused"
    )
    assert train_and_evaluate_commands[0]().status == 0
    assert "unused" not in sys.modules


def test_duplicate_entry_point_name_is_rejected(cli, install_package):
    for name in ("first", "second"):
        install_package(name, "class Net: ...", f"net = {name}:Net")
    assert "Uninstall one" in list_plugins(cli)["backbone", "net"]["error"]
    with pytest.raises(PluginError, match="Uninstall one"):
        backbones.Net  # noqa: B018


def test_variant_with_the_same_class_name_does_not_replace_the_original(install_package):
    install_package("variant", "class CPL: ...", "variant = variant:CPL")
    assert backbones.CPL is load_extension("backbone", "cpl")


def test_ambiguous_class_name_is_rejected(install_package):
    for name in ("first", "second"):
        install_package(name, "class Net: ...", f"{name} = {name}:Net")
    with pytest.raises(PluginError, match="first and second"):
        backbones.Net  # noqa: B018


MODULE_SOURCE = """
import torch
from torch import nn
from selftrain import Proposals

class Net(nn.Module):
    def __init__(self, end=1.0):
        super().__init__()
        self.end, self.start = end, nn.Parameter(torch.zeros(()))

    def proposals(self, batch):
        span = torch.stack([self.start.sigmoid() / 4, torch.tensor(self.end)])
        return Proposals(span.expand(len(batch), 1, 2), torch.zeros(len(batch), 1))

    def loss(self, proposals):
        return {"start": proposals.spans.mean()}

def create_net(end):
    return Net(end)

instance = Net(0.5)
"""


@pytest.fixture
def custom_modules(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    for file in ("custom.py", "code/external.py", "tabnanny.py"):
        (tmp_path / file).write_text(MODULE_SOURCE)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("custom:Net", ["--set", "end=0.5"]),
        ("custom:create_net", ["--set", "end=0.5"]),
        ("custom:instance", []),
        ("code/external.py:Net", ["--set", "end=0.5"]),
        ("tabnanny:Net", ["--set", "end=0.5"]),  # also a module of the standard library
    ],
)
@pytest.mark.usefixtures("custom_modules")
def test_unpackaged_backbone_loads_with_saved_settings(name, options, train_and_evaluate_commands):
    run_train, run_evaluate = train_and_evaluate_commands
    assert run_train("--backbone", name, *options).status == 0
    assert run_evaluate("--backbone", name).status == 0
    model = Grounder.load("run", backbone=name)
    assert model.predict([[0.0] * 32] * 4, "a person", duration=10)[0].end == 5


def test_second_file_with_same_module_name_is_rejected(tmp_path):
    for directory in ("old", "new"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "duplicate.py").write_text(MODULE_SOURCE)
    old_reference = f"{tmp_path}/old/duplicate.py:Net"
    assert resolve_backbone_factory(old_reference) is resolve_backbone_factory(old_reference)
    with pytest.raises(PluginError, match=r"old/duplicate\.py.* Rename the file"):
        resolve_backbone_factory(f"{tmp_path}/new/duplicate.py:Net")


@pytest.mark.usefixtures("custom_modules")
def test_loading_does_not_import_class_named_in_saved_model(train_and_evaluate_commands):
    run_train, run_evaluate = train_and_evaluate_commands
    assert run_train("--backbone", "custom:Net").status == 0
    del sys.modules["custom"]
    result = run_evaluate()
    assert (result.status, "custom:Net" in result.stderr) == (2, True)
    assert "custom" not in sys.modules


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["custom:Nett"], "has no attribute 'Nett'"),
        (["absent:Net"], "No module named 'absent'"),
        (["absent.py:Net"], "There is no file"),
        (["custom:"], "module:Class"),
        (["custom:create_net"], "missing a required argument: 'end'"),
        (
            ["custom:Net", "--set", "depth=2"],
            "'depth'.\nThe backbone has: end.\nThe schedule has: ep",
        ),
        (["custom:Net", "--set", "epoch=2"], "Did you mean 'epochs'"),
        (["sqrt", "--set", "view=V"], "Did you mean 'views'"),
        (["match", "--set", "backbone.epochs=2"], "no setting 'epochs'"),
        (["custom:Net", "--preset", "small"], "unexpected keyword argument 'preset'"),
        (["custom:instance", "--set", "end=1"], "The backbone has: (none)"),
        (["fractions:Fraction"], "not a torch.nn.Module"),
        (["wstam"], "Did you mean 'wstan'"),
    ],
)
@pytest.mark.usefixtures("custom_modules")
def test_backbone_construction_error_exits_with_message(
    options, message, train_and_evaluate_commands
):
    result = train_and_evaluate_commands[0]("--backbone", *options)
    assert result.status == 2
    assert message in result.stderr
