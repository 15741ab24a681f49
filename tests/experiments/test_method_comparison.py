"""Comparing method objects and variants with plugins, and the table's labels."""

import csv
import json
import re

import attrs
import pytest

from selftrain import Grounder, InputError, Recipe, SelfTrainingMethod, Variant
from selftrain.cli.compare import parse_variant
from selftrain.data.synthetic import write_demo_data
from selftrain.experiments.executor import estimate_remaining_seconds
from selftrain.experiments.grid import RunSpec, plan_runs
from selftrain.experiments.reports.tables import build_scores_table
from tests.toys import (
    SHORT_RUN_SETTINGS,
    Toy,
    WidthLossPlugin,
    create_toy_data,
    create_trainer,
    has_equal_weights,
    run_comparison,
)

TRAIN, TEST = create_toy_data()
METHOD_SOURCE = """
import attrs
from selftrain import SelfTrainingMethod

@attrs.frozen
class Method(SelfTrainingMethod):
    def get_result_model_name(self, schedule):
        return "student" if schedule.rounds < 8 else None
"""


@attrs.frozen
class CustomMethod(SelfTrainingMethod):
    fold_count: int = 2


def assert_equals_separate_run(result, **options):
    expected = attrs.evolve(create_trainer(**options), settings=SHORT_RUN_SETTINGS).fit(TRAIN)
    assert has_equal_weights(Grounder.load(result.runs[0].directory, Toy), expected)


@pytest.mark.parametrize("jobs", [1, 2])
def test_method_and_recipe_objects_train_like_separate_runs(tmp_path, jobs):
    recipes = {
        "custommethod(consistency_weight=3.0)": CustomMethod(consistency_weight=3.0),
        "recipe(teacher=mean, momentum=0.5)": Recipe(teacher="mean", momentum=0.5),
    }
    comparison = run_comparison(tmp_path, recipes=list(recipes.values()), jobs=jobs)
    for name, recipe in recipes.items():
        result = comparison.find("toy", name)
        assert result.gains["control"].over == "toy control"
        assert_equals_separate_run(result, recipe=recipe)


def test_variant_plugins_apply_to_neither_control_nor_other_rows(tmp_path):
    variants = [Variant("narrow", {"rounds": 2}, plugins=[WidthLossPlugin()])]
    comparison = run_comparison(tmp_path, recipes=["paper", "control"], variants=variants)
    result = comparison.find("toy", "paper", "narrow")
    assert result.gains["control"].over == "toy control [narrow]"
    assert_equals_separate_run(result, rounds=2, plugins=[WidthLossPlugin()])
    control_result = comparison.find("toy", "control", "narrow")
    assert_equals_separate_run(control_result, recipe="control", rounds=2)
    assert_equals_separate_run(comparison.find("toy", "paper"))


def test_variant_with_only_plugins_shares_control():
    specs = plan_runs(["a"], "paper", [parse_variant("x:plugin=tensorboard")], {})
    assert [(spec.label, spec.plugins) for spec in specs] == [
        ("control", ()),
        ("paper", ()),
        ("paper [x]", ("tensorboard",)),
    ]


def test_shared_setting_applies_only_to_recipes_that_have_it():
    specs = plan_runs(["a"], ["paper", CustomMethod], [], {"fold_count": 3, "momentum": 0.5})
    assert {spec.recipe: spec.settings for spec in specs} == {
        "control": {},
        "paper": {"recipe.momentum": 0.5},
        "custommethod": {"recipe.fold_count": 3},
    }


def test_variant_selects_recipe_by_table_name_or_by_object():
    for recipe in ("ours", CustomMethod()):
        variant = Variant("x", {"fold_count": 3}, recipe=recipe)
        specs = plan_runs(["a"], {"ours": CustomMethod(), "paper": "paper"}, [variant], {})
        assert [spec.label for spec in specs] == ["control", "ours", "paper", "ours [x]"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"recipes": {"control": CustomMethod()}}, "reserved"),
        ({"settings": {"fold_cuont": 3}}, "Did you mean 'fold_count'"),
        ({"settings": {"recipe.fold_cuont": 3}}, "Did you mean 'fold_count'"),
        (
            {"variants": [Variant("x", recipe="control", plugins=[WidthLossPlugin()])]},
            "changes none",
        ),
        ({"variants": [Variant("x", {"rounds": 2}, plugins=[object()])]}, "has no effect"),
    ],
)
def test_invalid_method_options_are_rejected_before_training(tmp_path, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_comparison(tmp_path / "out", **{"recipes": CustomMethod} | options)
    assert not (tmp_path / "out").exists()


def test_cache_key_covers_settings_and_code_of_method(tmp_path):
    def get_directories(source, **settings):
        exec(source, namespace := {"__name__": "__main__"})
        comparison = run_comparison(tmp_path, recipes={"ours": namespace["Method"](**settings)})
        return [result.runs[0].directory for result in comparison.results]

    control_directory, method_directory = get_directories(METHOD_SOURCE)
    assert get_directories(METHOD_SOURCE) == [control_directory, method_directory]
    for other_control_directory, other_method_directory in (
        get_directories(METHOD_SOURCE, views="V"),
        get_directories(METHOD_SOURCE.replace("< 8", "< 9")),
    ):
        assert (
            other_control_directory == control_directory,
            other_method_directory == method_directory,
        ) == (True, False)


def test_default_preset_shares_runs_with_explicit_preset(tmp_path):
    options = {"backbones": "match", "recipes": "backbone"}
    comparisons = [run_comparison(tmp_path, preset=name, **options) for name in (None, "small")]
    assert len({comparison.results[0].runs[0].directory for comparison in comparisons}) == 1


def test_table_names_overrides_and_includes_recall_at_5(tmp_path):
    comparison = run_comparison(
        tmp_path,
        recipes={"ours": Recipe(views="VM")},
        variants=[Variant("x", {"views": "V"}, plugins=[WidthLossPlugin()])],
        settings={"passes": 2},
    )
    table = build_scores_table(comparison)
    assert table.title.endswith("All models: student_epochs=1, batch_size=4, epochs=1, rounds=1")
    assert [row[1] for row in table.rows[:3]] == [
        "control",
        "ours (views=VM, passes=2)",
        'ours [x] (views=V, passes=2, plugin=["WidthLossPlugin"])',
    ]
    model = Grounder.load(comparison.results[1].runs[0].directory, Toy)
    assert table.rows[1][table.header.index("R5@0.5")] == f"{model.evaluate(TEST)['R5@0.5']:.1f}"
    expected = SHORT_RUN_SETTINGS | {"views": "VM", "passes": 2, "epochs": 1, "rounds": 1}
    assert json.loads((tmp_path / "results.json").read_text())["results"][1]["settings"] == expected
    rows = csv.DictReader((tmp_path / "results.csv").read_text("utf-8-sig").splitlines())
    assert "passes=2" in next(row for row in rows if row["recipe"] == "ours")["settings"]


def test_remaining_time_uses_duration_of_each_spec():
    fast_spec, slow_spec, unmeasured_spec = (
        RunSpec("a", name) for name in ("fast", "slow", "unmeasured")
    )
    seconds_by_spec = {fast_spec: 10, slow_spec: 50}
    assert (
        estimate_remaining_seconds([slow_spec, slow_spec, unmeasured_spec], seconds_by_spec, 1)
        == 50 + 50 + 30
    )
    assert estimate_remaining_seconds([slow_spec, fast_spec], seconds_by_spec, 8) == 30


def test_command_compares_method_from_file_and_prints_remaining_time(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=6, test_videos=3))
    (tmp_path / "compared_method.py").write_text(METHOD_SOURCE)
    arguments = "--train train.jsonl --test test.jsonl --features features.h5 --out out --seeds 1"
    arguments += " --backbones tests.toys:Toy --recipes compared_method.py:Method --rounds 1"
    result = cli("compare", *arguments.split(), "--epochs", 1, "--json")
    recipes = [row["recipe"] for row in json.loads(result.stdout)["results"]]
    assert recipes == ["control", "compared_method.py:Method"]
    assert re.findall(r"\[(\d)/2\].*about \d:\d\d:\d\d remaining", result.stderr) == ["1"]
