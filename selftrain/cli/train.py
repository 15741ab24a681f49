"""`selftrain train`, with options from the command line, a TOML file or a run.json."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import attrs
from typer import Context, Exit, Option

from selftrain.cli import options as shared_options
from selftrain.cli.predict import OrderedFlag
from selftrain.cli.score import print_scores
from selftrain.errors import InputError
from selftrain.utils.config import change_settings, contains_class_reference
from selftrain.utils.console import print_stderr
from selftrain.utils.filesystem import expand_home, get_process_rank
from selftrain.utils.registry import list_extension_names

if TYPE_CHECKING:
    from selftrain import Grounder

_RUN_RECORD_OPTIONS = ("ordered", "selection_metric", "early_stopping_epochs")
_FILE_OPTIONS = ("train", "val", "features", "durations", "word_vectors", "text_features")


@attrs.frozen
class TrainOptions(shared_options.TrainerOptions, shared_options.DataOptions):
    """Each field is both a command-line option and a key of the configuration file."""

    features: Annotated[list[Path] | None, Option(help=shared_options.FEATURES_HELP)] = None
    train: Annotated[Path | None, Option(help=shared_options.TRAIN_HELP)] = None
    val: shared_options.ValidationFile = None
    out: Annotated[Path | None, Option(help="Output directory: model and checkpoints.")] = None
    backbone: Annotated[str, Option(help="A name, module:Class or a saved model.")] = "match"
    recipe: Annotated[str, Option(help="An installed recipe, or file.py:Class.")] = "guided"
    early_stopping_epochs: Annotated[
        int | None, Option(help="Stop after this many epochs without improvement on --val.")
    ] = None
    selection_metric: Annotated[
        str, Option(help="The --val metric that selects the epoch, such as R1@0.5.")
    ] = "mIoU"
    text_space: Annotated[
        str,
        Option(help="auto, shared or separate: whether --text-features share the frames' space."),
    ] = "auto"
    ordered: OrderedFlag = False
    seed: Annotated[int, Option(help="The random seed.")] = 0
    workers: Annotated[int, Option(min=0, help="Data loading processes, for large features.")] = 0


def run(
    context: Context,
    options: TrainOptions,
    overrides: shared_options.Overrides = None,
    resume: Annotated[bool, Option("--resume", help="Resume the run in --out.")] = False,
    config: Annotated[
        Path | None, Option(help="Read options from a TOML file, or reproduce a run.json.")
    ] = None,
) -> None:
    """Train a grounding model on (video, sentence) pairs. Timestamps are never used."""
    if resume and options.out and not (config or options.train or options.features):
        config = options.out / "run.json"
        if not config.is_file():
            raise InputError(
                f"--out {options.out} contains no run to resume: run.json is missing. Check --out, "
                "or pass --train and --features to start a new run."
            )
    settings, exempt_options = shared_options.parse_overrides(overrides), set()
    run_record = None
    if config:
        parameter_sources = {
            name: context.get_parameter_source(name) for name in attrs.fields_dict(TrainOptions)
        }
        explicit_options = {
            name: getattr(options, name)
            for name, source in parameter_sources.items()
            if source and source.name != "DEFAULT"
        }
        config_options, file_settings, run_record = _read_config(config)
        # --set takes precedence over the file, whose keys may have a section prefix.
        overridden_keys = {
            prefix + key for prefix in ("", "schedule.", "recipe.") for key in settings
        }
        file_settings = {k: v for k, v in file_settings.items() if k not in overridden_keys}
        _validate_config(config, config_options, file_settings, explicit_options)
        if run_record is not None:  # run.json lists every option, including those without effect
            exempt_options = {*file_settings, "text_encoder", "word_vectors"}
            exempt_options -= explicit_options.keys()
        schedule_options = ("epochs", "rounds", "batch_size")
        config_options |= {
            name: None for name in schedule_options if f"schedule.{name}" in overridden_keys
        }
        options = TrainOptions(**config_options | explicit_options)
        settings = file_settings | settings
    _train_model(options, settings, resume, exempt_options, run_record)


def _validate_config(
    path: Path,
    config_options: dict[str, Any],
    settings: dict[str, Any],
    explicit_options: dict[str, Any],
) -> None:
    """Raise if the file would import code, or would override one of `explicit_options`."""
    is_run_record = path.suffix == ".json"
    class_references = {
        f"--{k}": config_options[k]
        for k in ("backbone", "recipe")
        if ":" in config_options.get(k, "")
    }
    if _is_saved_model(config_options.get("backbone", ""), path.parent):
        class_references.pop("--backbone", None)  # a path may contain a colon
    for name in ("backbone", "recipe", "preset"):
        # The command line may spell the file's class differently.
        overrides_class_reference = name in explicit_options and class_references.pop(
            f"--{name}", None
        )
        if (
            is_run_record
            and not overrides_class_reference
            and explicit_options.get(name) not in (None, config_options[name])
        ):
            raise InputError(
                f"--{name} {explicit_options[name]} has no effect: {path} specifies every setting "
                f"of the {name} {config_options[name]}. Override individual settings with --set, "
                "or omit --config."
            )
    for key, value in settings.items():  # a method's setting may name an auxiliary backbone
        if not key.startswith("backbone.") and contains_class_reference(value):
            class_references[f"--set {key}=..."] = value
    for option, value in class_references.items():
        raise InputError(
            f"{path} names the class {value}, but a configuration file may not import code. "
            f"If you trust that class, name it with {option}."
        )


def _train_model(
    options: TrainOptions,
    settings: dict[str, Any],
    resume: bool,
    exempt_options: set[str],
    run_record: dict[str, Any] | None,
) -> None:
    if not (options.train and options.features and options.out):
        missing_options = [
            f"--{key}" for key in ("train", "features", "out") if not getattr(options, key)
        ]
        raise InputError(
            f"Missing {', '.join(missing_options)}. Pass --train, --features and --out on the "
            "command line or in a --config file."
        )
    from selftrain.core.hooks import HookDispatcher
    from selftrain.models.grounder import Grounder
    from selftrain.training.trainer import InternalTrainer

    resolved_options = _resolve_paths(attrs.asdict(options), Path.cwd())
    recorded_inputs = {
        name: resolved_options[name] for name in (*_FILE_OPTIONS, "layout", "seconds_per_feature")
    }
    recorded_inputs |= {name: resolved_options[name] or [] for name in ("durations", "plugin")}
    backbone: Any = options.backbone
    if _is_saved_model(options.backbone, Path.cwd()):
        recorded_inputs["backbone"] = resolved_options["backbone"]
        backbone = Grounder.load(options.backbone, device="cpu", warm_up=False)
        # If the model has a text encoder, --text-encoder is that encoder's new location.
        if options.text_encoder and HookDispatcher(backbone.backbone).get_text_encoder_name():
            encoder_path = resolved_options["text_encoder"]
            backbone = Grounder.load(options.backbone, device="cpu", text_encoder=encoder_path)
    trainer = InternalTrainer(
        backbone,
        **options.get_trainer_kwargs() | {"text_encoder": resolved_options["text_encoder"]},
        recipe=options.recipe,
        early_stopping_epochs=options.early_stopping_epochs,
        selection_metric=options.selection_metric,
        text_space=options.text_space,  # type: ignore[arg-type]  # fit validates it
        ordered=options.ordered,
        seed=options.seed,
        out=options.out,
        resume=resume,
        settings=settings,
        workers=options.workers,
        files=json.loads(json.dumps(recorded_inputs, default=str)),
        exempt_options=exempt_options,
        repeated_record=run_record,
    )
    train_dataset = options.open_dataset(options.train)
    validation_dataset = None if options.val is None else options.open_dataset(options.val)
    model = trainer.fit(train_dataset, validation_dataset)
    if validation_dataset is not None and get_process_rank() == "0":
        print_scores(model.evaluate(validation_dataset, ordered=options.ordered), as_json=False)
    _report_result(model, options.out)


def _report_result(model: Grounder, output_directory: Path) -> None:
    """Print the result. Exit with status 1 if the label-free check failed; `fit` has warned."""
    has_failed = bool(model.record.get("check", {}).get("failure"))
    if get_process_rank() == "0":
        print_stderr(
            f"Training failed its label-free check. The model is saved in {output_directory}."
            if has_failed
            else f"The model is in {output_directory}. Pass that path to `predict` or `evaluate`."
        )
    if has_failed:
        raise Exit(1)


def _read_config(path: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any] | None]:
    """Return the options with resolved paths, the `set` table, and the content of a run.json."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        run_record = dict(json.loads(text)) if path.suffix == ".json" else None
        config_options = (
            tomllib.loads(text) if run_record is None else _convert_run_record(run_record)
        )
        config_options = {key.replace("-", "_"): value for key, value in config_options.items()}
        settings: dict[str, Any] = {}
        # TOML parses `backbone.dropout = 0.2` as a nested table.
        for key, value in config_options.pop("set", {}).items():
            is_nested = isinstance(value, dict) and key in ("backbone", "schedule", "recipe")
            settings |= {f"{key}.{k}": v for k, v in value.items()} if is_nested else {key: value}
        for key in ("features", "durations", "plugin"):
            if isinstance(config_options.get(key), str):
                config_options[key] = [config_options[key]]
        config_options = _resolve_paths(config_options, path.parent)
        if change_settings(TrainOptions(), config_options).workers < 0:
            raise InputError(f"workers must be at least 0, not {config_options['workers']}.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"--config {path} is not a TOML file of options or a run.json: {error}"
        ) from error
    return config_options, settings, run_record


def _resolve_paths(option_values: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return the options with every path made absolute, relative to `directory`."""

    def resolve_value(key: str, value: Any) -> Any:
        if value and key in ("out", *_FILE_OPTIONS):
            if isinstance(value, list):
                return [resolve_value(key, item) for item in value]
            if not isinstance(value, str | Path):
                raise InputError(f"{key} must be a path, not {value!r}.")
            return (directory / expand_home(value)).absolute()
        if isinstance(value, str) and (
            (key == "backbone" and _is_saved_model(value, directory))
            or (key == "text_encoder" and value and (directory / value).is_dir())
        ):
            return str((directory / expand_home(value)).absolute())
        return value

    return {key: resolve_value(key, value) for key, value in option_values.items()}


def _is_saved_model(backbone: str, directory: Path) -> bool:
    """An installed name, such as "cpl", takes precedence over a directory; "./cpl" is a path."""
    if backbone.lower() in list_extension_names("backbone") or ":" in Path(backbone).name:
        return False
    return Path(backbone).name != backbone or (directory / backbone).is_dir()


def _convert_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of a run.json to the keys of a configuration file."""
    recorded_inputs, data_record = record["files"], record["data"]
    python_inputs = {
        "plugins": len(record["plugins"]) > len(recorded_inputs.get("plugin", ())),
        "a recipe object": record["context"]["recipe"] is None,
        "a trained model": record["trained_model"] and "backbone" not in recorded_inputs,
        "word vectors": data_record["word_vectors"] and "word_vectors" not in recorded_inputs,
        "a validation set": data_record["validation"] and "val" not in recorded_inputs,
        "a sampler or drop_last": data_record["own_sampler"] or data_record["drop_last"],
    }
    if python_input_names := [name for name, is_used in python_inputs.items() if is_used]:
        raise InputError(
            f"the run received {' and '.join(python_input_names)} from Python, which the command "
            "line cannot reproduce. Rerun its script."
        )
    backbone_arguments = dict(record["backbone"]["arguments"])
    preset = backbone_arguments.pop("preset", None)
    if "backbone" in recorded_inputs:  # a saved model contains its settings
        backbone_arguments = {}
    return {
        "backbone": record["backbone"]["name"] or record["backbone"]["class"],
        **recorded_inputs,
        "preset": preset,
        "recipe": record["context"]["recipe"],
        "seed": record["seed"],
        **{name: record[name] for name in _RUN_RECORD_OPTIONS if name in record},
        "text_encoder": record["text_encoder"],
        "text_space": data_record.get("text_space", "auto"),
        "set": {
            "backbone": backbone_arguments,
            "schedule": record["schedule"],
            "recipe": record["recipe"],
        },
    }
