"""End-to-end tests of `compare` with toy backbones."""

import functools
import json
import os
import statistics
from collections import Counter

import attrs
import filelock
import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from selftrain import (
    Convention,
    Grounder,
    GroundingDataset,
    InputError,
    Variant,
    compare,
    wrong_video,
)
from selftrain.data.synthetic import create_demo_data, write_demo_data
from selftrain.io.features.read_cache import cache_reads
from selftrain.io.features.store import MemoryStore
from selftrain.training.checkpoint_io import read_checkpoint
from selftrain.training.loop import TrainingLoop
from tests.manual import get_code_blocks, parse_commands
from tests.toys import (
    SHORT_RUN_SETTINGS,
    Toy,
    create_toy_data,
    fit_toy_model,
    has_equal_weights,
    run_comparison,
)

TRAIN, TEST = create_toy_data()
SHORT_PAPER_RECIPE_SETTINGS = SHORT_RUN_SETTINGS | {"passes": 2}  # as in `fit_toy_model`
TOY_CLASS_PATH = "tests.toys:Toy"


class FailingBackbone(Toy):
    should_fail = True

    def loss(self, batch, proposals, progress):
        if self.should_fail and progress.epoch > 1:
            raise ZeroDivisionError("loss failed")
        return super().loss(batch, proposals, progress)


class UnconstructibleBackbone(Toy):
    def __init__(self):
        raise KeyError("missing")


@pytest.fixture
def pop_trained_stages(monkeypatch):
    """A function that returns the stages of the epochs trained since its previous call."""
    stages, original_train_batch = [], TrainingLoop.train_batch

    def train_batch(self, batch, epoch):
        stages.extend([epoch.stage] * (self.step == 0))
        return original_train_batch(self, batch, epoch)

    monkeypatch.setattr(TrainingLoop, "train_batch", train_batch)
    return lambda: [stages.pop(0) for _ in list(stages)]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_demo_data(tmp_path_factory.mktemp("data"), train_videos=6, test_videos=3)


def get_data_options(directory):
    return ["--train", directory / "train.jsonl", "--features", directory / "features.h5"]


def test_scores_equal_those_of_separate_runs(tmp_path, pop_trained_stages):
    comparison = run_comparison(
        tmp_path, recipes=["backbone", "paper"], settings=SHORT_PAPER_RECIPE_SETTINGS, seeds=2
    )
    assert pop_trained_stages().count("backbone") == 2  # pretraining runs once per seed
    separate_models = {
        recipe: [fit_toy_model(recipe=recipe, seed=seed) for seed in (0, 1)]
        for recipe in ("control", "paper")
    }
    backbone_result, paper_result = (
        comparison.find("toy", "backbone"),
        comparison.find("toy", "paper"),
    )
    for run, model in zip(paper_result.runs, separate_models["paper"], strict=True):
        assert has_equal_weights(Grounder.load(run.directory, Toy), model)
        wrong_video_scores = model.evaluate(wrong_video(TEST, run.seed))
        assert run.trials["wrong video"].values == wrong_video_scores.values
    control_mious, paper_mious = (
        [model.evaluate(TEST)["mIoU"] for model in models] for models in separate_models.values()
    )
    row = comparison.as_json()["results"][-1]
    assert row["mIoU"] == round(statistics.mean(paper_mious), 2)
    assert row["spread"]["mIoU"] == round(statistics.stdev(paper_mious), 2)
    gain = paper_result.gains["control"]
    assert gain.points == pytest.approx(
        statistics.mean(paper_mious) - statistics.mean(control_mious)
    )
    assert gain.low <= gain.points <= gain.high
    assert row["parameters"] == sum(weight.numel() for weight in model.backbone.parameters())
    assert (
        paper_result.mean_costs["training_seconds"] > backbone_result.mean_costs["training_seconds"]
    )


def test_only_new_runs_are_trained(tmp_path, pop_trained_stages):
    original_json = run_comparison(tmp_path).as_json()
    pop_trained_stages()
    assert run_comparison(tmp_path).as_json() == original_json
    assert pop_trained_stages() == []
    run_comparison(tmp_path, seeds=2)
    assert pop_trained_stages() == ["backbone"]
    run_comparison(tmp_path, recipes=["backbone", "paper"])
    assert pop_trained_stages() == ["continued", "continued", "student", "teacher"]
    run_comparison(
        tmp_path, recipes=["paper"], variants=[Variant("v", {"views": "V", "shift": 0.1})]
    )
    assert pop_trained_stages() == ["student", "teacher"]
    run_comparison(tmp_path, variants=[Variant("wide", {"width": 12})])
    assert pop_trained_stages() == ["backbone"]


def test_run_is_never_reused_for_other_data_or_settings(tmp_path, pop_trained_stages):
    rows = TRAIN.annotations.rows
    arrays = {row.video: 2 * TRAIN.frames(row.video) for row in rows}
    edited_train = TRAIN.replace_rows([attrs.evolve(rows[0], sentence="a dog barks"), *rows[1:]])
    for options in (
        {},
        {"train": edited_train},
        {"train": GroundingDataset(TRAIN.annotations, arrays)},
        {"settings": {"width": 4}},
        {"batch_size": 6},
        {"backbones": [Toy(width=5)]},
        {"backbones": [Toy(width=6)]},
        {"validation": create_demo_data(1, 1, 2)[1]},
    ):
        run_comparison(tmp_path, **options)
        assert pop_trained_stages() == ["backbone"], options


class PairSampler:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset) // 2

    def __iter__(self):
        return ([2 * pair, 2 * pair + 1] for pair in range(len(self)))


def test_another_process_reuses_runs_of_a_loader_with_a_sampler(
    data_directory, tmp_path, pop_trained_stages, monkeypatch
):
    for process_id, expected_stages in ((1, ["backbone"]), (2, [])):
        monkeypatch.setattr(os, "getpid", lambda process_id=process_id: process_id)
        data = GroundingDataset(data_directory / "train.jsonl", data_directory / "features.h5")
        run_comparison(tmp_path, DataLoader(data, batch_sampler=PairSampler(data)))
        assert pop_trained_stages() == expected_stages


def test_other_test_rows_are_scored_again_without_training(tmp_path, pop_trained_stages):
    run_comparison(tmp_path)
    pop_trained_stages()
    relabeled_test = TEST.replace_rows(
        attrs.evolve(row, windows=((1, 9),)) for row in TEST.annotations.rows
    )
    test_sets = (relabeled_test, wrong_video(TEST))
    results = [run_comparison(tmp_path, test=test, augmented=True).results[0] for test in test_sets]
    assert pop_trained_stages() == []
    for test, result in zip(test_sets, results, strict=True):
        assert (
            result.summaries["test"].compute_mean("mIoU")
            == fit_toy_model(recipe="backbone").evaluate(test)["mIoU"]
        )
        assert "augmented input" in result.summaries


def test_failed_run_does_not_affect_others_and_resumes(tmp_path, pop_trained_stages, monkeypatch):
    options = {
        "backbones": {
            "failing": FailingBackbone,
            "unconstructible": UnconstructibleBackbone,
            "toy": Toy,
        },
        "recipes": ["backbone", "control"],
        "allow_failures": True,
    }
    comparison = run_comparison(tmp_path, **options)
    names = [result.spec.name for result in comparison.results]
    assert names == ["failing backbone", "toy backbone", "toy control"]
    assert [failure.error for failure in comparison.failures] == [
        "ZeroDivisionError: loss failed",
        *["KeyError: 'missing'"] * 2,
    ]
    assert "ZeroDivisionError" in (tmp_path / "report.html").read_text(encoding="utf-8")
    pop_trained_stages()
    monkeypatch.setattr(FailingBackbone, "should_fail", False)
    assert len(run_comparison(tmp_path, **options).results) == 4
    assert pop_trained_stages() == ["continued", "continued"]


def test_reports_list_errors_when_every_run_fails(tmp_path):
    comparison = run_comparison(tmp_path, backbones=[UnconstructibleBackbone], allow_failures=True)
    assert not comparison.results
    assert json.loads((tmp_path / "results.json").read_text())["failures"][0]["seed"] == 0


def test_worker_processes_reproduce_weights_and_isolate_crashes(tmp_path, request):
    (tmp_path / "exiting.py").write_text(
        "import os\nfrom tests.toys import Toy\n\n"
        "class ExitingBackbone(Toy):\n    def build(self, spec):\n        os._exit(9)\n"
    )
    backbones = {"toy": Toy, "exiting": f"{tmp_path / 'exiting.py'}:ExitingBackbone"}
    options = {
        "backbones": backbones,
        "recipes": ["paper"],
        "settings": SHORT_PAPER_RECIPE_SETTINGS,
    }
    comparison = run_comparison(tmp_path / "out", jobs=2, allow_failures=True, **options)
    assert ["status 9" in failure.error for failure in comparison.failures] == [True, True]
    (run,) = comparison.find("toy", "paper").runs
    assert run.device == "cpu, 1 thread"
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # the weights depend on the thread count
    assert has_equal_weights(Grounder.load(run.directory, Toy), fit_toy_model())


def test_validation_selects_epoch_and_shared_videos_are_reported(tmp_path):
    first_row, second_row, *remaining_rows = TEST.annotations.rows
    train = TRAIN.replace_rows([*TRAIN.annotations.rows, remaining_rows[-1]])
    validation, test = (
        TEST.replace_rows([first_row]),
        TEST.replace_rows([second_row, *remaining_rows]),
    )
    comparison = run_comparison(tmp_path, train, test, validation=validation, epochs=3)
    (run,) = comparison.results[0].runs
    best_record = max(reversed(run.history), key=lambda record: record["validation"]["mIoU"])
    assert run.best_epoch == best_record["label"]
    assert comparison.shared_videos == [remaining_rows[-1].video]
    warning_text = " ".join(comparison.notes)
    assert best_record["label"] in warning_text
    assert "1 video with the training rows" in warning_text
    assert "1 video with the validation rows" in warning_text


def test_label_clipping_uses_durations_derived_from_features(tmp_path):
    rows = [attrs.evolve(row, duration=None, windows=((0, 1e6),)) for row in TEST.annotations.rows]
    test = GroundingDataset(rows, TEST.features, seconds_per_feature=1)
    comparison = run_comparison(tmp_path, test=test, convention=Convention(clip_labels=True))
    assert (comparison.failures, comparison.baselines["whole video"].compute_mean("mIoU")) == (
        [],
        100,
    )


def test_wrong_video_gain_is_omitted_when_test_set_has_one_video(tmp_path):
    comparison = run_comparison(tmp_path, test=TEST.replace_rows(TEST.annotations.rows[:1]))
    assert list(comparison.results[0].gains) == ["fixed span"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": TEST}, "test rows would select"),
        ({"test": TRAIN}, "label"),
        ({"seeds": 0}, "seeds"),
        ({"backbones": [Toy, "match"], "settings": {"temperature": 1}}, "toy backbone: "),
        ({"recipes": ["paper"], "settings": {"views": "X"}}, "letters"),
        ({"backbones": [Toy(4), Toy(5)]}, "both named"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_training(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_comparison(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_output_directory_is_neither_overwritten_nor_shared(tmp_path):
    (tmp_path / "results.csv").write_text("existing")
    with pytest.raises(InputError, match="no comparison wrote it"):
        run_comparison(tmp_path)
    assert (tmp_path / "results.csv").read_text() == "existing"
    with pytest.raises(InputError, match="cannot be written"):
        run_comparison(tmp_path / "results.csv")
    (tmp_path / "cells").mkdir()
    with filelock.FileLock(tmp_path / "cells/.lock"), pytest.raises(InputError, match="Another"):
        run_comparison(tmp_path)


def test_compare_command_prints_json_and_matches_python_api(cli, data_directory, tmp_path):
    set_options = [f"--set={key}={value}" for key, value in SHORT_PAPER_RECIPE_SETTINGS.items()]
    command = [
        "compare",
        *get_data_options(data_directory),
        "--test",
        data_directory / "test.jsonl",
        "--out",
        tmp_path,
        *set_options,
    ]
    command += [
        "--backbones",
        TOY_CLASS_PATH,
        "--recipes",
        "backbone, paper",
        "--seeds",
        1,
        "--epochs",
        1,
    ]
    command += ["--rounds", 1, "--preset", "small", "--device", "cpu"]
    result = cli(*command, "--json")
    output = json.loads(result.stdout)
    assert result.status == 0
    assert output == json.loads((tmp_path / "results.json").read_text())
    assert [row["recipe"] for row in output["results"]] == ["backbone", "control", "paper"]
    baselines = {row["name"]: row.get("chosen_with_the_labels") for row in output["baselines"]}
    assert baselines == {
        "whole video": False,
        "fixed span": True,
        "random span": False,
        "wrong video": None,
    }
    directory = tmp_path / output["results"][-1]["runs"][0]["folder"]
    assert has_equal_weights(Grounder.load(directory, Toy), fit_toy_model())
    failed_result = cli(*command, "--variant", "bad:width=-1,recipe=backbone")
    assert failed_result.status == 1
    assert all(name in failed_result.stdout for name in (*baselines, "[bad], seed 0, failed"))


@pytest.mark.parametrize("backbone", ["cpl", "sqrt", "match"])
def test_final_weights_do_not_depend_on_validation_or_cli(backbone, cli, data_directory, tmp_path):
    def read_final_weights(directory):
        state = read_checkpoint(directory / "checkpoint.safetensors")["run"]
        return {key: state[key] for key in ("student", "teacher")}

    def flatten_tensors(value):
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            return [tensor for item in items for tensor in flatten_tensors(item)]
        return [value] * isinstance(value, torch.Tensor)

    fit_toy_model(backbone=backbone, out=tmp_path / "unvalidated", settings={"batch_size": 12})
    fit_toy_model(
        validation=TEST, backbone=backbone, out=tmp_path / "validated", settings={"batch_size": 12}
    )
    command = [
        "train",
        *get_data_options(data_directory),
        "--val",
        data_directory / "test.jsonl",
        "--out",
        tmp_path / "cli",
    ]
    command += ["--backbone", backbone, "--recipe", "paper", "--epochs", 1, "--rounds", 1]
    command += ["--set=student_epochs=1", "--set=passes=2", "--batch-size", 12, "--device", "cpu"]
    assert cli(*command).status == 0
    expected_tensors, *validated_runs = (
        flatten_tensors(read_final_weights(tmp_path / name))
        for name in ("unvalidated", "validated", "cli")
    )
    assert expected_tensors
    for actual_tensors in validated_runs:
        torch.testing.assert_close(actual_tensors, expected_tensors, rtol=0, atol=0)


def test_unscorable_test_set_is_rejected_before_training(tmp_path, pop_trained_stages):
    def write_extracted_dataset(data, model):
        with h5py.File(tmp_path / f"{model}.h5", "w") as store:
            store.attrs["selftrain"] = np.bytes_(json.dumps({"format": 1, "model": model}))
            store.update({row.video: data.frames(row.video) for row in data.annotations.rows})
        return GroundingDataset(data.annotations, tmp_path / f"{model}.h5")

    with pytest.raises(InputError, match="Extract both with one model"):
        compare(
            write_extracted_dataset(TRAIN, "one"),
            write_extracted_dataset(TEST, "two"),
            tmp_path / "out",
            backbones=[Toy],
        )
    test_without_durations = TEST.replace_rows(
        [attrs.evolve(row, duration=None) for row in TEST.annotations.rows]
    )
    with pytest.raises(InputError, match="has no duration"):
        compare(TRAIN, test_without_durations, tmp_path / "out", backbones=[Toy])
    assert pop_trained_stages() == []


def test_documentation_examples_run(cli, tmp_path, monkeypatch):
    page = "docs/comparing.md"
    monkeypatch.chdir(tmp_path)
    write_demo_data("demo", train_videos=2, test_videos=2)
    # The documented schedules and backbones would take minutes.
    short_options = ["--epochs", 1, "--rounds", 0, "--seeds", 1, "--jobs", 1]
    demo_command, *compare_commands = parse_commands("".join(get_code_blocks(page, "sh")))
    assert (demo_command[1], len(compare_commands)) == ("demo", 2)
    for _, *arguments in compare_commands:
        assert cli(*arguments, *short_options).status == 0
    (code,) = get_code_blocks(page, "python")
    exec(code.replace("seeds=3", "seeds=1, epochs=1, rounds=0"), namespace := {})
    assert namespace["gain"].over == "match control"


@pytest.fixture
def read_counts(monkeypatch):
    counts, read_array = Counter(), MemoryStore.read

    def count_read(store, key):
        counts[store, key] += 1
        return read_array(store, key)

    monkeypatch.setattr(MemoryStore, "read", count_read)
    return counts


def test_comparison_reads_each_video_once(tmp_path, read_counts):
    run_comparison(
        tmp_path, DataLoader(TRAIN, 4), recipes=["backbone", "guided"], seeds=2, augmented=True
    )
    assert set(read_counts.values()) == {1}


def test_read_cache_is_bounded_returns_copies_and_ends_with_its_block(read_counts):
    videos = list(dict.fromkeys(row.video for row in TRAIN.annotations.rows))[:2]
    expected = TRAIN.frames(videos[0])
    read_counts.clear()
    with cache_reads(expected.nbytes):
        for video in videos * 2:
            TRAIN.frames(video).fill(0)
        np.testing.assert_array_equal(TRAIN.frames(videos[0]), expected)
    assert list(read_counts.values()) == [1, 2]
    TRAIN.frames(videos[0])
    assert list(read_counts.values()) == [2, 2]
