import io
import json
import signal
import sys

import pytest

from selftrain import Grounder, GroundingDataset, Recipe
from selftrain.data.synthetic import write_demo_data
from selftrain.training.logging import TerminalReporter
from tests.toys import EventRecorder, fit_toy_model

DATA_OPTIONS = ("--train", "train.jsonl", "--features", "features.h5")
SHORT_SCHEDULE = ("--epochs", 1, "--rounds", 1, "--recipe", "paper", "--set", "student_epochs=1")
TEST_DATA_OPTIONS = ("--annotations", "test.jsonl", "--features", "features.h5")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=6, test_videos=3))
    return tmp_path


@pytest.fixture
def train_with_cli(cli, working_directory):
    """A function that runs `selftrain train` and returns the bytes of the saved weights."""

    def run_training(directory_name, *arguments):
        result = cli(
            "train", "--out", working_directory / directory_name, "--device", "cpu", *arguments
        )
        assert result.status == 0, result.stderr
        return (working_directory / directory_name / "model/weights.safetensors").read_bytes()

    return run_training


def test_train_predict_score_and_evaluate_match_python_api(cli, train_with_cli):
    train_with_cli(
        "run", *DATA_OPTIONS, *SHORT_SCHEDULE, "--backbone", "cpl", "--val", "test.jsonl"
    )
    assert cli("predict", "run", *TEST_DATA_OPTIONS, "--out", "predictions.jsonl").status == 0
    score_output = json.loads(
        cli("score", "predictions.jsonl", *TEST_DATA_OPTIONS[:2], "--json").stdout
    )
    evaluate_output = json.loads(cli("evaluate", "run/model", *TEST_DATA_OPTIONS, "--json").stdout)
    expected = Grounder.load("run").evaluate(GroundingDataset("test.jsonl", "features.h5"))
    assert evaluate_output["rows"] == 6
    assert evaluate_output["mIoU"] == pytest.approx(expected.values["mIoU"], abs=0.01)
    assert score_output["mIoU"] == pytest.approx(evaluate_output["mIoU"], abs=0.01)
    repeated_result = cli("predict", "run", *TEST_DATA_OPTIONS, "--out", "predictions.jsonl")
    assert (repeated_result.status, "--overwrite" in repeated_result.stderr) == (2, True)


def test_evaluate_clips_labels_to_durations_derived_from_features(
    cli, train_with_cli, working_directory
):
    train_with_cli("run", *DATA_OPTIONS, "--epochs", 1, "--rounds", 0)
    row = json.loads((working_directory / "test.jsonl").read_text().splitlines()[0])
    (working_directory / "test.jsonl").write_text(
        f"vid,query,start,end\n{row['vid']},{row['query']},0,9999"
    )
    result = cli("evaluate", "run", *TEST_DATA_OPTIONS, "--seconds-per-feature", 1, "--clip-labels")
    assert "Labels outside [0, duration], clipped: 1." in result.stdout


def test_evaluate_rejects_unknown_metric_before_loading_model(cli, working_directory):
    result = cli("evaluate", "no-model", *TEST_DATA_OPTIONS, "--metric", "unknown")
    assert (result.status, "'unknown'" in result.stderr) == (2, True)


def test_check_escapes_characters_when_stdout_cannot_encode_them(
    cli, working_directory, monkeypatch
):
    (working_directory / "rows.csv").write_text("video,sentence,备注\na,b,c\n", encoding="utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert cli("check", "--annotations", "rows.csv").status == 0
    assert rb"\u5907\u6ce8" in pipe.buffer.getvalue()


def test_demo_prints_timelines_and_baselines(cli):
    result = cli("demo", "--epochs", 1, "--rounds", 0)
    assert result.status == 0
    assert all(
        text in result.stdout for text in ("prediction |", "label      |", "wrong video", "mIoU")
    )


@pytest.mark.parametrize(
    "options",
    [
        ("--backbone", "sqrt", "--set", "groups=2", "--val", "test.jsonl"),
        ("--backbone", "match", "--set", "backbone.dropout=0.4", "--set", "views=VM", "--seed", 3),
    ],
)
def test_train_reproduces_run_record_from_another_directory(
    train_with_cli, working_directory, monkeypatch, options
):
    original_weights = train_with_cli("original", *DATA_OPTIONS, *SHORT_SCHEDULE, *options)
    monkeypatch.chdir(working_directory / "original")
    assert train_with_cli("repeated", "--config", "run.json") == original_weights
    # Validation may keep an epoch that both runs share, so the logs are compared.
    train_with_cli("other", "--config", "run.json", "--set", "epochs=2")
    logs = [
        (working_directory / run / "log.jsonl").read_text().splitlines()
        for run in ("original", "other")
    ]
    assert len(logs[1]) > len(logs[0])


def test_train_reproduces_run_initialized_from_saved_model(train_with_cli):
    train_with_cli("start", *DATA_OPTIONS, "--epochs", 1, "--rounds", 0)
    original_weights = train_with_cli(
        "original", *DATA_OPTIONS, *SHORT_SCHEDULE, "--backbone", "start"
    )
    assert train_with_cli("repeated", "--config", "original/run.json") == original_weights


def test_train_resumes_after_sigint_with_only_out_option(cli, train_with_cli, monkeypatch):
    def interrupt_after_step(report, event):
        original_on_event(report, event)
        if event.kind == "step":
            signal.raise_signal(signal.SIGINT)

    original_on_event = TerminalReporter.on_event
    with monkeypatch.context() as patch:
        patch.setattr(TerminalReporter, "on_event", interrupt_after_step)
        result = cli("train", *DATA_OPTIONS, *SHORT_SCHEDULE, "--out", "run", "--device", "cpu")
    assert (result.status, "--resume" in result.stderr) == (130, True)
    assert train_with_cli("run", "--resume", "--rounds", 2) == train_with_cli(
        "uninterrupted", *DATA_OPTIONS, *SHORT_SCHEDULE, "--rounds", 2
    )


def test_toml_config_equals_options_and_options_take_precedence(
    cli, train_with_cli, working_directory
):
    (working_directory / "configs").mkdir()
    (working_directory / "configs/run.toml").write_text(
        """
        out = "../from file"
        train = "../train.jsonl"
        features = "../features.h5"
        device = "cpu"
        recipe = "paper"
        epochs = 1
        rounds = 1
        batch-size = 5
        [set]
        student_epochs = 1
        backbone.dropout = 0.4
        """,
        encoding="utf-8-sig",
        newline="\r\n",
    )
    explicit_options = (*DATA_OPTIONS, *SHORT_SCHEDULE, "--batch-size", 5, "--set", "dropout=0.4")
    assert cli("train", "--config", "configs/run.toml").status == 0
    assert (
        working_directory / "from file/model/weights.safetensors"
    ).read_bytes() == train_with_cli("explicit", *explicit_options)
    overrides = ("--set", "epochs=2", "--set", "dropout=0.1", "--rounds", 0)
    expected_weights = train_with_cli("a", *explicit_options, "--epochs", 2, *overrides)
    assert train_with_cli("b", "--config", "configs/run.toml", *overrides) == expected_weights


def test_train_accepts_file_name_with_leading_tilde(train_with_cli, working_directory):
    (working_directory / "train.jsonl").rename("~train.jsonl")
    assert train_with_cli(
        "run", "--train", "~train.jsonl", *DATA_OPTIONS[2:], "--epochs", 1, "--rounds", 0
    )


def test_config_file_cannot_import_backbone(cli, train_with_cli, working_directory):
    original_weights = train_with_cli(
        "original", *DATA_OPTIONS, *SHORT_SCHEDULE, "--backbone", "tests.toys:Toy"
    )
    (working_directory / "untrusted.py").write_text("open('imported', 'w')")
    (working_directory / "untrusted.toml").write_text(
        "backbone = 'untrusted:X'\ntrain = 'train.jsonl'\nfeatures = 'features.h5'"
    )
    for config in ("untrusted.toml", "original/run.json"):
        result = cli("train", "--config", config, "--out", "repeated")
        assert (result.status, "If you trust" in result.stderr) == (2, True)
    assert not (working_directory / "imported").exists()
    assert (
        train_with_cli("repeated", "--config", "original/run.json", "--backbone", "tests.toys:Toy")
        == original_weights
    )


@pytest.mark.parametrize(
    "text",
    [
        "recipe = 'untrusted.py:X'",
        "recipe = 'untrusted:X/y'",
        "set.auxiliary_backbone = 'untrusted:X'",
        "set.recipe.backbones = ['match', 'untrusted:1']",
    ],
)
def test_config_file_cannot_import_method_or_auxiliary_backbone(cli, working_directory, text):
    (working_directory / "untrusted.py").write_text("open('imported', 'w')")
    (working_directory / "untrusted.toml").write_text(text)
    result = cli("train", *DATA_OPTIONS, "--config", "untrusted.toml", "--out", "run")
    assert (result.status, "If you trust" in result.stderr) == (2, True)
    assert not (working_directory / "imported").exists()


def test_method_from_file_is_replayed_only_if_named_on_command_line(
    cli, train_with_cli, working_directory
):
    (working_directory / "cli_method.py").write_text(
        "import attrs\nfrom selftrain import SelfTrainingMethod\n"
        "@attrs.frozen\nclass Method(SelfTrainingMethod):\n    factor: int = 1\n"
    )
    recipe_options = ("--recipe", "cli_method.py:Method")
    original_weights = train_with_cli(
        "original", *DATA_OPTIONS, *SHORT_SCHEDULE, *recipe_options, "--set", "factor=2"
    )
    for arguments in (
        ("--config", "original/run.json", "--out", "x"),
        ("--out", "original", "--resume"),
    ):
        result = cli("train", *arguments)
        assert (result.status, "name it with --recipe" in result.stderr) == (2, True)
    assert (
        train_with_cli("repeated", "--config", "original/run.json", *recipe_options)
        == original_weights
    )
    assert (
        json.loads((working_directory / "repeated/run.json").read_text())["recipe"]["factor"] == 2
    )


def test_record_of_recipe_object_is_not_replayed(cli):
    fit_toy_model(backbone="match", rounds=0, recipe=Recipe(teacher="mean"), out="script")
    result = cli("train", "--config", "script/run.json", *DATA_OPTIONS, "--out", "repeated")
    assert (result.status, "a recipe object from Python" in result.stderr) == (2, True)


def test_explicit_default_value_overrides_config_file(train_with_cli, working_directory):
    (working_directory / "seed.toml").write_text("seed = 5")
    arguments = (*DATA_OPTIONS, "--epochs", 1, "--rounds", 0)
    default_weights = train_with_cli("default", *arguments)
    assert (
        train_with_cli("zero", *arguments, "--config", "seed.toml", "--seed", 0) == default_weights
    )
    assert train_with_cli("five", *arguments, "--config", "seed.toml") != default_weights


def test_plugins_command_lists_methods(cli):
    records = json.loads(cli("plugins", "--json").stdout)["plugins"]
    import_errors = {
        record["name"]: record["error"] for record in records if record["kind"] == "recipe"
    }
    assert import_errors.items() >= dict.fromkeys(["control", "guided", "paper"]).items()


def test_run_record_is_rejected_when_it_has_python_plugins(cli):
    fit_toy_model(backbone="match", rounds=0, plugins=[EventRecorder()], out="script")
    result = cli("train", "--config", "script/run.json", *DATA_OPTIONS, "--out", "repeated")
    assert (result.status, "plugins from Python" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--set", "widht=3"), "Did you mean 'width'"),
        (("--set", "width"), "KEY=VALUE"),
        (("--set", "mask=lots"), "mask must be a number"),
        (("--set", "views=X"), "V, M and D"),
        (("--epochs", -1), "epochs must be at least 0"),
        (("--batch-size", 0), "batch_size must be at least 1"),
        (("--recipe", "papper"), "Did you mean 'paper'"),
        (("--backbone", "clp"), "Choose from"),
        (("--backbone", "./nowhere"), "contains no saved model"),
        (("--preset", "big"), "no preset 'big'"),
        (("--device", "abacus"), "abacus"),
        (("--plugin", "nothing"), "No plugin 'nothing'"),
        (("--val", "train.jsonl"), "train.jsonl"),
        (("--backbone", "cpl", "--word-vectors", "absent.txt"), "absent.txt"),
        (("--config", "absent.toml"), "absent.toml"),
        (("--config", "features.h5"), "features.h5 is not a TOML file"),
    ],
)
def test_train_exits_2_without_output_when_option_is_invalid(
    cli, working_directory, arguments, expected_message
):
    result = cli("train", *DATA_OPTIONS, "--out", "run", *arguments)
    assert result.status == 2
    assert expected_message in result.stderr
    assert not list(working_directory.glob("run/[!.]*"))


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.toml", "epoch = 3", "Did you mean 'epochs'"),
        ("a.toml", "epochs = 'many'", "must be an integer"),
        ("a.toml", "train = 3", "train must be a path"),
        ("a.toml", "workers = -1", "workers must be at least 0"),
        ("a.toml", "epochs = true", "epochs must be"),
        ("a.toml", "epochs = ", "not a TOML file"),
        ("a.toml", "epochs = 3", "Missing --train, --features."),
        ("a.json", "[]", "not a TOML file of options or a run.json"),
    ],
)
def test_train_reports_error_when_config_file_is_invalid(
    cli, working_directory, name, text, expected_message
):
    (working_directory / name).write_text(text)
    result = cli("train", "--config", name, "--out", "run")
    assert (result.status, expected_message in result.stderr) == (2, True)
