"""The examples in the tutorials and the plugin reference run and print the documented output."""

import copy
import re
import sys
from pathlib import Path

import attrs
import pytest
import torch
from torch import nn

from selftrain import Batch, DataSpec, Inputs, Proposals, SelfTrainer, Update
from selftrain.core.hooks import Hooks
from selftrain.data.synthetic import write_demo_data
from tests.manual import get_code_blocks, list_code_blocks, parse_commands, read_page


@pytest.fixture
def run_page(cli, capsys, add_site_directory, pip_install, tmp_path, monkeypatch):
    """A function that runs a page's blocks in order, and returns its globals and CLI results."""
    monkeypatch.chdir(tmp_path)
    sys.path.insert(0, str(tmp_path))

    def run_blocks(page):
        namespace, results = {"__name__": "tutorial"}, []
        for file, language, text in list_code_blocks(page):
            if file:
                Path(Path(file).name).write_text(text, encoding="utf-8")
            elif language == "python":
                exec(text, namespace)
            elif language == "text":
                assert text in capsys.readouterr().out
            elif language == "sh":
                for program, *arguments in parse_commands(text):
                    if program == "pip":
                        add_site_directory(pip_install(arguments[-1]))
                        del sys.modules["spotlight"]
                    else:
                        results.append(cli(*arguments))
                        assert results[-1].status == 0, results[-1].stderr
        return namespace, results

    return run_blocks


def test_backbone_tutorial_runs(run_page):
    namespace, results = run_page("docs/tutorial.md")
    assert namespace["miou"] > namespace["wrong_video_miou"] + 20
    assert "spotlight" in results[2].stdout
    assert "mIoU" in results[-1].stdout


def test_method_tutorial_runs(run_page):
    namespace, results = run_page("docs/method-tutorial.md")
    assert namespace["trainer"].history[-1]["losses"]["self/consistency"] > 0
    assert "ConfidentTeacher" in results[-1].stdout
    assert len(Path("confident_teacher.py").read_text(encoding="utf-8").splitlines()) < 50


class PretrainedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(32, 2), nn.Sigmoid())

    def forward(self, frames, lengths):
        spans = self.head(frames.mean(dim=1) + lengths[:, None] / 10).sort(dim=1).values
        return spans[:, None], torch.zeros(len(frames), 1)


@pytest.fixture
def plugin_reference_code_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=6, test_videos=3))
    return get_code_blocks("docs/plugins.md", "python")


def test_wrapping_example_trains_the_module(plugin_reference_code_blocks, tiny_datasets):
    module = PretrainedModule()
    initial_weight = copy.deepcopy(module.head[1].weight)
    namespace = {"net": module, "train": tiny_datasets[0]}
    namespace["tokenize"] = lambda text: torch.tensor([len(sentence.split()) for sentence in text])
    exec(plugin_reference_code_blocks[1], namespace)
    assert not torch.equal(module.head[1].weight, initial_weight)
    assert torch.equal(module.head[1].weight, namespace["model"].backbone.module.head[1].weight)


def test_plugin_example_restores_its_state_on_resume(plugin_reference_code_blocks, tiny_datasets):
    namespace = {}
    exec(plugin_reference_code_blocks[0], namespace)
    first_loss, second_loss = (entry["losses"]["width"] for entry in namespace["trainer"].history)
    assert first_loss == 0 < second_loss

    for rounds in (0, 1):
        plugin = namespace["WidthPenalty"]()
        options = {"rounds": rounds, "out": "run", "resume": True, "plugins": [plugin]}
        SelfTrainer("match", recipe="control", epochs=2, **options).fit(tiny_datasets[0])
    assert plugin.step_count == 2 + 4  # one batch per epoch, and four epochs per round


def test_plugin_reference_lists_every_hook_and_field():
    text = read_page("docs/plugins.md")
    hooks = [f"| `{name}(" for name in vars(Hooks) if not name.startswith("_")]
    classes = (Batch, Proposals, Inputs, DataSpec, Update)
    field_names = {name for cls in classes for name in attrs.fields_dict(cls)}
    assert [hook for hook in hooks if hook not in text] == []
    assert field_names - set(re.findall(r"`(\w+)[`=]", text)) == set()
