"""The manual's examples run, its links resolve, and it covers the public API."""

import ast
import json
import re
from pathlib import Path

import attrs
import h5py
import numpy as np
import pytest

import selftrain
from selftrain import Grounder, GroundingDataset, Recipe, SelfTrainer
from selftrain.cli.app import COMMANDS
from selftrain.data.synthetic import write_demo_data
from tests.manual import ROOT, get_code_blocks, read_page, run_commands
from tests.toys import RECIPES, has_equal_weights

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_readme_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=8, test_videos=4))
    namespace = {}
    exec(get_code_blocks("README.md", "python")[0], namespace)
    assert 0 <= namespace["best"].start < namespace["best"].end <= 42
    assert "mIoU" in run_commands(cli, get_code_blocks("README.md", "sh")[-1])[-1].stdout


def test_training_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=2, test_videos=1))
    page, namespace = "docs/training.md", {}
    (python_source,), (toml_source,) = (
        get_code_blocks(page, "python"),
        get_code_blocks(page, "toml"),
    )
    exec(python_source, namespace)
    assert has_equal_weights(Grounder.load("run"), namespace["model"])

    rounds = []
    for script in get_code_blocks(page, "sh"):
        run_commands(cli, script)
        rounds.append(json.loads(Path("cli-run/log.jsonl").read_text().splitlines()[-1])["round"])
    assert rounds == [1, 2]

    Path("wide.toml").write_text(toml_source)
    assert cli("train", "--config", "wide.toml", "--epochs", 1, "--rounds", 0).status == 0
    assert Grounder.load("runs/wide").backbone.settings.width == 128


def test_concepts_example_prints_documented_output(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=8, test_videos=1))
    exec(get_code_blocks("docs/concepts.md", "python")[0], {})
    assert capsys.readouterr().out == get_code_blocks("docs/concepts.md", "text")[0]


@pytest.mark.parametrize("page", ["self-training", "reference"])
def test_shell_example_runs(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=2, test_videos=1))
    assert run_commands(cli, get_code_blocks(f"docs/{page}.md", "sh")[0])


def test_scoring_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, namespace = "docs/scoring.md", {}
    Path("predictions.jsonl").write_text(get_code_blocks(page, "json")[0])
    row = {"qid": 7, "vid": "abc", "query": "A kite rises.", "duration": 20}
    Path("test.jsonl").write_text(json.dumps(row | {"relevant_windows": [[6, 12]]}))
    for code in get_code_blocks(page, "python"):
        exec(code, namespace)
    assert namespace["scores"]["mIoU"] == 75  # intersection 6 s, union 8 s
    assert namespace["scores"]["start_error"] == 2

    with h5py.File("features.h5", "x") as store:
        store["abc"] = np.eye(20)
    data = GroundingDataset("test.jsonl", "features.h5")
    SelfTrainer("match", epochs=1, rounds=0, out="run").fit(data)
    score_result, evaluate_result = run_commands(cli, get_code_blocks(page, "sh")[0])
    assert re.search(r"mIoU +75\.00", score_result.stdout)
    assert json.loads(evaluate_result.stdout)


def test_every_code_block_names_its_language():
    """Examples are selected by language, so a block without one would never run."""
    assert [
        page.name for page in PAGES if get_code_blocks(page, "") or get_code_blocks(page, "py")
    ] == []


def test_links_resolve():
    broken_links = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```", "", read_page(page), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", read_page(target), re.M) if target.is_file() else []
            anchors = [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            if not target.exists() or (anchor and anchor not in anchors):
                broken_links.append((page.name, file, anchor))
    assert broken_links == []


def test_every_command_argument_and_recipe_is_documented():
    reference_page, recipes_page = (
        read_page("docs/reference.md"),
        read_page("docs/self-training.md"),
    )
    arguments = [field.name for field in attrs.fields(SelfTrainer) if field.init]
    assert [name for name in COMMANDS if f"`{name.replace('_', '-')}" not in reference_page] == []
    assert [name for name in arguments if f"`{name}`" not in reference_page] == []
    assert [
        name for name in (*RECIPES, *attrs.fields_dict(Recipe)) if f"`{name}`" not in recipes_page
    ] == []


def test_every_exported_name_is_documented():
    stub = ast.parse(Path(selftrain.__file__).with_suffix(".pyi").read_text(encoding="utf-8"))
    exported_names = {node.asname for node in ast.walk(stub) if isinstance(node, ast.alias)}
    prose = re.sub(r"```.*?```", "", "\n".join(map(read_page, PAGES)), flags=re.DOTALL)
    documented_names = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", prose))))
    assert "SelfTrainer" in exported_names
    assert exported_names - documented_names == set()
