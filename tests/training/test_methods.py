"""The API of self-training methods, as a third party uses it."""

import ast
import json
import re
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import attrs
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import selftrain.training
from selftrain import (
    EpochPlan,
    GroundingDataset,
    InputError,
    PluginError,
    Recipe,
    SelfTrainingMethod,
    Targets,
    TrainingContext,
    TrainingError,
)
from selftrain.data.preprocessing import Preparation
from selftrain.data.synthetic import write_demo_data
from selftrain.training import checkpointer
from selftrain.training.checkpoint_io import read_checkpoint, write_checkpoint
from selftrain.training.logging import LazyLosses
from selftrain.utils.registry import list_extension_names
from tests.manual import list_code_blocks, run_commands
from tests.methods import CrossFitting, RecordingToy
from tests.toys import (
    RECIPES,
    EventRecorder,
    Toy,
    create_toy_data,
    create_trainer,
    fit_toy_model,
    has_equal_weights,
)

TRAIN, TEST = create_toy_data()
TARGET_SPANS = torch.tensor([0.2, 0.6]).expand(12, 2)


def create_targets(row_count=12, **fields):
    spans = torch.tensor([0.2, 0.6]).expand(row_count, 2)
    return attrs.evolve(Targets(spans, torch.zeros(row_count), torch.ones(row_count)), **fields)


def run_in_compute_targets(function, data=TRAIN, validation=None, **options):
    """Return what `function(context)` returns within a run's first `compute_targets`."""
    results = []

    class ProbeMethod(SelfTrainingMethod):
        def compute_targets(self, context):
            results.append(function(context))
            return create_targets(len(context.video_indices))

    fit_toy_model(data, validation, recipe=ProbeMethod, **options)
    return results[0]


@pytest.fixture(autouse=True)
def _reset_recording():
    RecordingToy.reset()


def test_manual_example_runs_from_a_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=6, test_videos=1))
    monkeypatch.syspath_prepend(tmp_path)
    source_block, command_block = list_code_blocks("docs/methods.md")[:2]
    Path(source_block.file).write_text(source_block.text)
    run_commands(cli, command_block.text)
    record = json.loads(Path("run/run.json").read_text())
    assert record["recipe"]["fold_count"] == 3
    assert record["method"] == {"name": None, "class": "cross_fitting:CrossFitting"}


def test_default_method_equals_the_recipe_with_the_same_definition():
    settings = {"student_epochs": 1, "teacher_epochs": 0, "passes": 5}
    expected = fit_toy_model(recipe="pseudo-label-u", rounds=2, settings=settings)
    del settings["passes"]
    assert has_equal_weights(
        fit_toy_model(recipe=SelfTrainingMethod, rounds=2, settings=settings), expected
    )


def test_class_instance_and_import_path_select_the_same_method():
    expected = fit_toy_model(recipe=CrossFitting(fold_count=3))
    for recipe in (CrossFitting, "tests.methods:CrossFitting"):
        assert has_equal_weights(fit_toy_model(recipe=recipe, settings={"fold_count": 3}), expected)
    assert not has_equal_weights(fit_toy_model(recipe=CrossFitting), expected)


def test_unknown_setting_lists_the_fields_of_the_method():
    with pytest.raises(InputError, match=r"(?s)Did you mean 'fold_count'.*recipe has: views"):
        fit_toy_model(recipe=CrossFitting, settings={"fold_cuont": 3})


@pytest.mark.parametrize("setting", [{"teacher": "ema"}, {"weighting": "rank"}, {"views": "VX"}])
def test_invalid_choice_is_rejected_on_construction(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Recipe(**setting)


def test_auxiliary_models_train_on_complementary_rows():
    fit_toy_model(recipe=CrossFitting)
    first_model_rows, second_model_rows = (
        sorted(rows) for rows in RecordingToy.rows_by_model.values()
    )
    assert sorted(first_model_rows + second_model_rows) == sorted([*range(12)] * 2)  # two epochs
    assert {row // 2 for row in first_model_rows}.isdisjoint(row // 2 for row in second_model_rows)
    assert [
        sorted(set(first_model_rows)),
        sorted(set(second_model_rows)),
    ] == RecordingToy.phase_rows


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
def test_every_backbone_trains_on_a_row_subset(backbone):
    def predict_held_out_spans(context):
        row_mask = context.video_indices % 2 == 0
        context.train_auxiliary_model("model", backbone, row_mask, settings={"epochs": 1})
        return context.predict_spans("model"), context.predict_spans("model", row_mask=~row_mask)

    spans, masked_spans = run_in_compute_targets(predict_held_out_spans)
    is_held_out = torch.arange(12) // 2 % 2 == 1
    torch.testing.assert_close(masked_spans, spans * is_held_out[:, None], atol=1e-4, rtol=0)


def test_row_subset_filters_a_custom_sampler():
    def train_on_subset(context):
        context.train_auxiliary_model("model", RecordingToy, torch.arange(12) < 5)

    loader = DataLoader(TRAIN, 4, sampler=WeightedRandomSampler([1] * 12, 48))
    run_in_compute_targets(train_on_subset, loader)
    (rows,) = RecordingToy.rows_by_model.values()
    assert set(rows) == set(range(5))


def test_resume_after_every_auxiliary_step_is_exact_and_repeats_no_step(tmp_path):
    expected = fit_toy_model(recipe=CrossFitting, rounds=2)
    step_count = RecordingToy.step_count
    assert step_count == 2 * 2 * 2 * 2  # rounds, folds, epochs, batches
    RecordingToy.reset(interrupt=lambda _: signal.raise_signal(signal.SIGINT))
    for _ in range(step_count):
        with pytest.raises(KeyboardInterrupt):
            fit_toy_model(recipe=CrossFitting, rounds=2, out=tmp_path, resume=True)
    assert has_equal_weights(
        fit_toy_model(recipe=CrossFitting, rounds=2, out=tmp_path, resume=True), expected
    )
    assert RecordingToy.step_count == step_count
    assert not read_checkpoint(tmp_path / "checkpoint.safetensors")["run"]["auxiliary"]


@pytest.mark.parametrize(("save_interval_seconds", "expected_step_count"), [(180, 4), (0, 2)])
def test_crash_loses_only_unsaved_auxiliary_steps(
    tmp_path, monkeypatch, save_interval_seconds, expected_step_count
):
    expected = fit_toy_model(recipe=CrossFitting)
    monkeypatch.setattr(checkpointer, "SECONDS_BETWEEN_SAVES", save_interval_seconds)
    RecordingToy.reset(interrupt=lambda step: 1 / (step - 7))
    with pytest.raises(ZeroDivisionError):
        fit_toy_model(recipe=CrossFitting, out=tmp_path)
    RecordingToy.reset()
    assert has_equal_weights(
        fit_toy_model(recipe=CrossFitting, out=tmp_path, resume=True), expected
    )
    assert RecordingToy.step_count == expected_step_count


def test_resume_compares_method_and_fills_in_new_settings(tmp_path):
    class OtherMethod(CrossFitting):
        pass

    expected = fit_toy_model(recipe=CrossFitting, out=tmp_path)
    path = tmp_path / "checkpoint.safetensors"
    checkpoint = read_checkpoint(path)
    del checkpoint["record"]["recipe"]["fold_count"]
    write_checkpoint(path, checkpoint)
    assert has_equal_weights(
        fit_toy_model(recipe=CrossFitting, out=tmp_path, resume=True), expected
    )
    for recipe, expected_message in (
        (OtherMethod, "method.class"),
        (CrossFitting(fold_count=3), "was 2"),
    ):
        with pytest.raises(InputError, match=expected_message):
            fit_toy_model(recipe=recipe, out=tmp_path, resume=True)


def test_registered_backbone_resumes_after_its_class_moved(tmp_path):
    fit_toy_model(backbone="match", rounds=0, out=tmp_path)
    path = tmp_path / "checkpoint.safetensors"
    checkpoint = read_checkpoint(path)
    checkpoint["record"]["backbone"]["class"] = "old_module:Match"
    write_checkpoint(path, checkpoint)
    assert has_equal_weights(
        fit_toy_model(backbone="match", out=tmp_path, resume=True), fit_toy_model(backbone="match")
    )


def test_update_ema_applies_separate_decay_to_each_teacher():
    initial_weights, final_weights = {}, {}

    class EmaTeachersMethod(SelfTrainingMethod):
        teacher_names = ("fixed", "half", "copy")

        def on_step_end(self, context):
            for weights in (initial_weights, final_weights):
                weights |= {
                    name: model.backbone.frames.bias.clone()
                    for name, model in context.models.items()
                }
                if weights is initial_weights:
                    for name, decay in zip(self.teacher_names, (1, 0.5, 0), strict=True):
                        context.update_ema(name, decay)

        def get_result_model_name(self, schedule):
            return "fixed"

    assert has_equal_weights(fit_toy_model(recipe=EmaTeachersMethod), fit_toy_model(rounds=0))
    expected = (initial_weights["half"] + initial_weights["student"]) / 2
    torch.testing.assert_close(final_weights["half"], expected)
    torch.testing.assert_close(final_weights["copy"], final_weights["student"])


def test_teacher_that_predicts_during_a_step_resumes_exactly(tmp_path):
    class OnlineTeacherMethod(SelfTrainingMethod):
        teacher_names = ("ema",)

        def create_loss_fn(self, context, batch):
            student, teacher = context.models["student"], context.models["ema"]
            assert (student.backbone.training, teacher.backbone.training) == (True, False)
            spans = teacher.proposals(batch).best().detach()
            return lambda _: {"self/l1": (student.proposals(batch).best() - spans).abs().mean()}

    options = {"recipe": OnlineTeacherMethod, "out": tmp_path, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        fit_toy_model(
            plugins=[EventRecorder(lambda step: step == 4 and signal.raise_signal(signal.SIGINT))],
            **options,
        )
    assert has_equal_weights(
        fit_toy_model(plugins=[EventRecorder()], **options),
        fit_toy_model(recipe=OnlineTeacherMethod),
    )


def test_map_rows_repeats_random_numbers_only_for_equal_seed_keys():
    def sample_random_tensors(context):
        return [
            context.map_rows("student", lambda _, batch: torch.rand(len(batch)), (), seed_key=key)
            for key in (None, None, None, "key", "key")
        ]

    assert (
        len({tuple(tensor.tolist()) for tensor in run_in_compute_targets(sample_random_tensors)})
        == 4
    )


def test_auxiliary_model_has_views_and_shares_the_frame_cache(monkeypatch):
    calls, original_preprocess_frames = [], Preparation.preprocess_frames
    monkeypatch.setattr(
        Preparation,
        "preprocess_frames",
        lambda *args: calls.append(1) or original_preprocess_frames(*args),
    )

    def count_masked_frames(context):
        def count_zero_frames(model, batch):
            return (context.create_weak_view("model", batch).frames == 0).all(dim=2).sum(dim=1)

        context.train_auxiliary_model("model", Toy)
        return context.map_rows("model", count_zero_frames, ())

    counts = run_in_compute_targets(count_masked_frames, settings={"weak_mask": 0.5})
    assert counts.tolist() == [4] * 12
    assert len(calls) == 6  # once per video


def test_context_exposes_no_timestamps():
    sentinel_time = 1.2345678
    rows = [
        attrs.evolve(row, windows=((sentinel_time, 2 * sentinel_time),))
        for row in TEST.annotations.rows
    ]
    labeled_data = GroundingDataset(rows, TEST.features)
    visited_objects = {}

    def assert_no_timestamp(value):
        assert not isinstance(value, GroundingDataset | type(rows[0]))
        if isinstance(value, torch.Tensor):
            assert not value.is_floating_point() or not (value == sentinel_time).any()
        elif isinstance(value, str | bytes | int | float | None):
            assert value != sentinel_time
        elif id(value) not in visited_objects and not isinstance(value, type):
            visited_objects[id(value)] = value
            children = [getattr(value, name, None) for name in dir(value) if name[0] != "_"]
            if isinstance(value, Mapping | list | tuple | set):
                children += value.values() if isinstance(value, Mapping) else value
            for child in children:
                assert_no_timestamp(child)

    def inspect_context(context):
        context.train_auxiliary_model("model", Toy, settings={"epochs": 1})
        assert_no_timestamp(context)
        assert_no_timestamp(context.evaluate_sample("model", lambda _, batches: list(batches), 6))
        return {name for name in dir(context) if name[0] != "_"}

    public_names = run_in_compute_targets(inspect_context, labeled_data, labeled_data)
    assert public_names == {name for name in vars(TrainingContext) if name[0] != "_"}
    assert any(isinstance(value, Toy) for value in visited_objects.values())


def test_metrics_are_logged_separately_and_step_events_include_losses():
    class MetricLoggingMethod(SelfTrainingMethod):
        def on_step_end(self, context):
            context.log_metric("index", context.epoch.index)
            context.log_metric("undefined", torch.tensor(torch.nan))

    recorder = EventRecorder()
    trainer = create_trainer(recipe=MetricLoggingMethod, plugins=[recorder])
    trainer.fit(TRAIN)
    assert [entry.get("metrics") for entry in trainer.history] == [None, {"index": 0}, {"index": 1}]
    step_losses = [event["losses"] for event in recorder.get_events("step")[-3:]]
    mean_losses = {name: sum(losses[name] for losses in step_losses) / 3 for name in step_losses[0]}
    assert mean_losses == pytest.approx(trainer.history[-1]["losses"])
    assert set(mean_losses) == {"toy", "self/consistency"}


def test_lazy_losses_read_a_tensor_only_on_access():
    assert list(LazyLosses({"loss": torch.ones((), device="meta")})) == ["loss"]
    losses = LazyLosses({"loss": torch.tensor(0.5)})
    assert json.dumps({"losses": losses}) == '{"losses": {"loss": 0.5}}'
    loss_values = [losses["loss"], losses.get("loss"), *losses.values(), *dict(losses).values()]
    assert [type(value) for value in loss_values] == [float] * 4


@pytest.mark.parametrize(
    ("class_attributes", "message"),
    [
        ({"compute_targets": lambda *_: None}, "Return selftrain.Targets"),
        ({"compute_targets": lambda *_: create_targets(3)}, r"shape \(12, 2\), not \(3, 2\)"),
        ({"compute_targets": lambda *_: create_targets(extras={"a": 1})}, "must be a tensor"),
        ({"compute_targets": lambda *_: create_targets(weights=torch.ones(12) / 0)}, "not finite"),
        ({"plan_epoch": lambda *_: EpochPlan("teacher")}, "names the model 'teacher'"),
        ({"plan_epoch": lambda *_: None}, "Return an EpochPlan"),
        ({"get_result_model_name": lambda *_: "ema"}, "names the model 'ema'"),
        ({"create_loss_fn": lambda *_: {}}, "Return a function"),
        ({"on_step_end": lambda _, context: context.update_ema("ema", 0.9)}, "is not a teacher"),
        (
            {"on_step_end": lambda _, context: context.train_auxiliary_model("a", Toy)},
            "only from compute_",
        ),
        ({"validate_setup": lambda _, context: context.predict_spans("a")}, "no model 'a'"),
        ({"on_step_end": lambda _, context: context.models["studnet"]}, "mean 'student'"),
        (
            {"on_step_end": lambda _, context: context.log_metric("a", torch.ones(3))},
            r"a must .* shape \(\)",
        ),
        (
            {
                "teacher_names": ("a",),
                "on_step_end": lambda _, context: context.update_ema("a", 99),
            },
            "decay must be from 0 to 1",
        ),
        ({"compute_targets": lambda *_: create_targets(spans=TARGET_SPANS * 30)}, "fractions"),
        ({"compute_targets": lambda *_: create_targets(spans=TARGET_SPANS.flip(1))}, "fractions"),
        ({"create_loss_fn": lambda *_: lambda _: torch.ones(())}, "dict of named scalar"),
        ({"create_loss_fn": lambda *_: lambda _: {"a": torch.ones(4)}}, "dict of named scalar"),
        ({"compute_target": lambda *_: None}, "Did you mean 'compute_targets'"),
        ({"teachers_names": ("ema",)}, "Did you mean 'teacher_names'"),
        ({"teacher_names": "teacher"}, "teacher_names must be"),
        ({"views": ""}, "@attrs.frozen"),
        ({"__annotations__": {"decay": float, "limit": ClassVar[int]}}, r"\['decay'\]"),
    ],
)
def test_invalid_method_is_reported(class_attributes, message):
    with pytest.raises((PluginError, TrainingError), match=message):
        fit_toy_model(recipe=type("Invalid", (SelfTrainingMethod,), class_attributes))


def test_misspelled_override_is_distinguished_from_a_helper():
    class MethodWithHelper(CrossFitting):
        def compute_targets(self, context):
            return self.compute_fold_targets()

        def compute_fold_targets(self):
            return create_targets()

    class HelperOverridingMethod(MethodWithHelper):
        def compute_fold_targets(self):
            return create_targets(weights=torch.zeros(12))

    class MisspelledMethod(CrossFitting):
        def compute_target(self, context):
            return create_targets()

    fit_toy_model(recipe=HelperOverridingMethod)
    with pytest.raises(PluginError, match=r"MisspelledMethod\.compute_target overrides nothing"):
        fit_toy_model(recipe=MisspelledMethod)


def test_default_without_annotation_is_rejected_in_an_attrs_class():
    def create_method(views):
        return attrs.frozen(type("Method", (CrossFitting,), {"views": views}))()

    assert create_method(attrs.field(default="V")).views == "V"
    with pytest.raises(PluginError, match="views has no annotation"):
        create_method("V")


@pytest.mark.parametrize(
    ("name", "row_mask", "message"),
    [
        ("student", None, "already in use"),
        ("model", torch.zeros(12, dtype=torch.bool), "selects no row"),
        ("model", torch.arange(12), "torch.bool"),
        ("model", torch.ones(3, dtype=torch.bool), r"shape \(12,\)"),
    ],
)
def test_invalid_auxiliary_model_is_reported(name, row_mask, message):
    with pytest.raises(PluginError, match=message):
        run_in_compute_targets(lambda context: context.train_auxiliary_model(name, Toy, row_mask))


def test_training_package_does_not_reference_specific_methods():
    # These are also the names of the pretraining stage and of a hook.
    method_names = {*RECIPES, *list_extension_names("teacher")} - {"backbone", "augment"}
    method_name_pattern = re.compile(
        r"advisor|guided|alternating|mean.teacher|recipe\.teacher|_plugins\."
    )
    for path in Path(selftrain.training.__file__).parent.glob("*.py"):
        source = path.read_text(encoding="utf-8")
        nodes = ast.walk(ast.parse(source))
        constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
        assert not method_names & constants, path.name
        assert not method_name_pattern.findall(source.lower()), path.name
