"""Unit tests of run planning, variants, bootstrap intervals and evaluation on views."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from selftrain import Grounder, GroundingDataset, InputError, Inputs, Proposals, Schedule, Variant
from selftrain.cli.compare import parse_variant
from selftrain.experiments.cache_keys import hash_code
from selftrain.experiments.grid import plan_runs
from selftrain.experiments.run import predict_on_views
from selftrain.metrics.statistics import compute_bootstrap_intervals


def plan_run_specs_by_name(recipes, *variants, settings=None, backbones=("a",)):
    return {spec.name: spec for spec in plan_runs(backbones, recipes, variants, settings or {})}


def test_control_is_added_only_for_self_training_recipes():
    assert list(plan_run_specs_by_name(["backbone"])) == ["a backbone"]
    assert list(plan_run_specs_by_name(["paper", "backbone", "control"])) == [
        "a backbone",
        "a control",
        "a paper",
    ]


def test_recipe_setting_is_not_applied_to_control():
    specs_by_name = plan_run_specs_by_name(
        ["backbone", "paper"], settings={"views": "V", "rounds": 3}
    )
    assert specs_by_name["a control"].settings == {"schedule.rounds": 3}
    assert specs_by_name["a paper"].settings == {"schedule.rounds": 3, "recipe.views": "V"}


@pytest.mark.parametrize(
    ("settings", "expected_control", "expected_backbone"),
    [
        ({"views": "V", "stretch": 2}, "a control", "a backbone"),
        ({"rounds": 9}, "a control [x]", "a backbone"),
        ({"dropout": 0.3, "views": "V"}, "a control [x]", "a backbone [x]"),
    ],
)
def test_variant_baselines_have_matching_settings(settings, expected_control, expected_backbone):
    specs_by_name = plan_run_specs_by_name(["backbone", "paper"], Variant("x", settings))
    baselines = {
        role: spec.name
        for role, spec in specs_by_name["a paper [x]"]
        .find_baselines(specs_by_name.values())
        .items()
    }
    assert baselines == {
        "control": expected_control,
        "backbone": expected_backbone,
        "no variant": "a paper",
    }
    assert {name for name in specs_by_name if "[" in name} <= {
        "a paper [x]",
        expected_control,
        expected_backbone,
    }


def test_baseline_is_omitted_when_its_settings_differ():
    specs_by_name = plan_run_specs_by_name(["backbone"], Variant("x", {"width": 4}, recipe="paper"))
    assert list(specs_by_name["a paper [x]"].find_baselines(specs_by_name.values())) == ["control"]


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ([Variant("x", {"views": "V"}, recipe="backbone")], "changes none"),
        ([Variant("x", {"width": 1}, backbone="b")], "not being compared"),
        ([Variant("x", {"width": 1}), Variant("x", {"width": 2})], "same name"),
        ([Variant("x", {"width": 1}, recipe="papr")], "Did you mean 'paper'"),
    ],
)
def test_invalid_variants_are_rejected(variants, message):
    with pytest.raises(InputError, match=message):
        plan_run_specs_by_name(["backbone"], *variants)


def test_parse_variant_handles_spaces_and_json_values():
    text = 'no u: weighting=none, sizes=[1, 2] table={"a": 1, "b": 2},recipe=paper,backbone=cpl'
    settings = {"weighting": "none", "sizes": [1, 2], "table": {"a": 1, "b": 2}}
    assert parse_variant(text) == Variant("no u", settings, "cpl", "paper")


@given(st.text("ab:=, [1", max_size=12))
def test_parse_variant_returns_variant_or_raises_input_error(text):
    try:
        variant = parse_variant(text)
    except InputError:
        return
    assert variant.name
    assert variant.settings


def test_bootstrap_resamples_videos_instead_of_rows():
    row_scores = np.random.default_rng(0).normal(2, 10, (400, 1))
    ((low, high),) = compute_bootstrap_intervals(row_scores, list(map(str, range(400))))
    margin = 1.96 * row_scores.std() / 20
    assert (low, high) == pytest.approx(
        (row_scores.mean() - margin, row_scores.mean() + margin), abs=0.12
    )
    repeated_row_intervals = compute_bootstrap_intervals(
        row_scores.repeat(5, axis=0), [str(index // 5) for index in range(2000)]
    )
    assert repeated_row_intervals[0].tolist() == pytest.approx([low, high])


def test_bootstrap_weights_videos_by_row_count():
    # Two videos give three resamples, and the two extreme ones each have probability 1/4.
    intervals = compute_bootstrap_intervals(np.array([[1.0, 4], [3, 4], [8, 4]]), ["a", "a", "b"])
    assert intervals.tolist() == [[2, 8], [4, 4]]


def test_notebook_class_digest_depends_on_bytecode():
    def hash_notebook_class(factor):
        namespace = {"__name__": "__main__"}
        exec(f"class NotebookBackbone:\n def loss(self, x): return {factor} * x", namespace)
        return hash_code(namespace["NotebookBackbone"])

    assert hash_notebook_class(2) == hash_notebook_class(2) != hash_notebook_class(3)


class PositiveFrameBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.predicted_spans = []

    def inputs(self):
        return Inputs(frames=200, normalise="none")

    def proposals(self, batch):
        is_positive = (batch.frames[..., 0] > 0).float()
        spans = (
            torch.stack([is_positive.argmax(1), 200 - is_positive.flip(1).argmax(1)], dim=1) / 200
        )
        self.predicted_spans.append(spans)
        return Proposals(spans[:, None], torch.zeros(len(batch), 1))

    def loss(self, batch, proposals, progress):
        return {}


def test_predict_on_views_returns_original_time_coordinates():
    frames = np.zeros((200, 2))
    frames[70:80] = 1  # no view of this schedule crops these frames
    rows = [
        {"vid": f"v{index % 3}", "query": "a man opens it", "duration": 100} for index in range(12)
    ]
    data = GroundingDataset(rows, {f"v{index}": frames for index in range(3)})
    model = Grounder.untrained(PositiveFrameBackbone(), [2])
    predictions = predict_on_views(model, data, Schedule(mask=0))
    assert model.backbone.predicted_spans[0][:, 0].std() > 0.05
    for prediction in predictions:
        top_moment = prediction.moments[0]
        assert (top_moment.start, top_moment.end) == pytest.approx((35, 40), abs=0.5)
    assert predictions == predict_on_views(model, data, Schedule(mask=0))
