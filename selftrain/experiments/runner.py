"""`compare`: plans, executes and summarizes all runs of a comparison."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import attrs

from selftrain.data.adapters import convert_to_grounding_dataset
from selftrain.data.batching import CACHE_BYTES
from selftrain.data.dataset import GroundingDataset
from selftrain.data.samplers import get_batch_size
from selftrain.errors import InputError, SelftrainError
from selftrain.experiments import cache_keys, executor, grid, reports
from selftrain.experiments.results import TEST_INPUT, Comparison, Failure, MetricSummary, Result
from selftrain.experiments.run import ExperimentConfig, ExperimentRun, create_runs, format_error
from selftrain.io.features.read_cache import cache_reads
from selftrain.io.text_files import format_examples, pluralize_count
from selftrain.metrics.baselines import compute_baselines_by_seed
from selftrain.metrics.scoring import FIXED_SPAN, Convention, get_labeled_rows
from selftrain.training.data_module import TrainingData, load_training_data, scan_labeled_dataset
from selftrain.training.unused_options import BUDGET_SETTINGS
from selftrain.training.validation import validate_windows
from selftrain.utils.console import print_stderr
from selftrain.utils.devices import choose_device
from selftrain.utils.filesystem import PathLike, acquire_lock

MAX_SEEDS = 1000


@cache_reads(CACHE_BYTES)
def compare(
    train: Any,
    test: Any,
    out: PathLike,
    *,
    backbones: Any = ("match",),
    recipes: Any = ("backbone", "guided"),
    variants: Sequence[grid.Variant] = (),
    seeds: int = 3,
    validation: Any = None,
    preset: str | None = None,
    epochs: int | None = None,
    rounds: int | None = None,
    batch_size: int | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: Iterable[Any] = (),
    word_vectors: PathLike | None = None,
    text_encoder: Any = None,
    augmented: bool = False,
    convention: Convention | None = None,
    device: str | None = None,
    jobs: int = 1,
    quiet: bool = False,
) -> Comparison:
    """Train backbones × recipes × seeds, evaluate them on `test`, and write reports to `out`.

    Runs that `out` already contains for the same data, settings and code are not trained again.

    Args:
        train: The training Dataset or DataLoader. Its timestamps are not used.
        test: A labeled Dataset or DataLoader, used only for scoring.
        out: The output directory for runs and reports.
        backbones: Names, classes or instances, or a dict of them by their names in the table.
        recipes: Names, "file.py:Class", `Recipe`s or methods, or such a dict of them. `control`
            is added if any of them self-trains.
        variants: Additional rows with other settings or plugins.
        seeds: The number of seeds, starting at 0. At most 1,000.
        validation: Labeled rows, disjoint from `test`, that select each run's best epoch.
        preset, epochs, rounds, batch_size, settings, plugins, word_vectors, text_encoder, device:
            As for `SelfTrainer`. Each applies to every run that uses it.
        augmented: Also evaluate each model on strongly augmented views.
        convention: The scoring convention. Default: `Convention()`.
        jobs: The number of concurrent runs. Above 1, each has a process with one thread.
        quiet: Suppress progress output.

    Returns:
        The results, baselines and gains. A run that fails is listed in its `failures`.

    Raises:
        InputError: Before any training, if a name, setting or dataset is invalid, an option
            affects no run, or `out` is locked or has report files that no comparison wrote.
        PluginError: A backbone, recipe or plugin cannot be loaded.
    """
    if not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"seeds must be between 1 and {MAX_SEEDS}, not {seeds}.")
    if jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}.")
    if loader_batch_size := get_batch_size(train):
        settings = {"batch_size": loader_batch_size, **(settings or {})}
    schedule_keywords = {"epochs": epochs, "rounds": rounds, "batch_size": batch_size}
    settings = {
        **(settings or {}),
        **{key: value for key, value in schedule_keywords.items() if value is not None},
    }
    backbones = grid.mark_finetuned_names(grid.assign_table_names(backbones, "backbone"))
    specs = grid.plan_runs(list(backbones), recipes, variants, settings)

    # A dataset that opens its files lazily is picklable only until it is read, so jobs get a copy.
    unread_train_data = (
        pickle.loads(executor.pickle_for_worker(train, "train")) if jobs > 1 else train
    )
    test, convention = convert_to_grounding_dataset(test), convention or Convention()
    data = load_training_data(
        train, validation, choose_device(device), word_vectors, text_encoder, 0, cache_frames=False
    )
    data.workers.stop_workers()  # every run starts its own
    if data.validation is not None:
        validate_windows(data.validation)
    test_metadata = scan_labeled_dataset(test, data.metadata, data.training_text)
    if data.training_text is not None:
        data.training_text.require_features(test_metadata)
    test_digest = cache_keys.hash_labeled_dataset(test, test_metadata)
    comparison = _create_comparison(test, data, seeds, convention)
    warning_messages = [*_list_finetuning_warnings(backbones, test), *comparison.notes]
    comparison = attrs.evolve(comparison, notes=warning_messages)
    config = ExperimentConfig(
        runs_directory=Path(out) / "cells",
        train=unread_train_data,
        validation=data.validation,
        test=test,
        preset=preset,
        plugins=tuple(plugins),
        word_vectors=word_vectors,
        # The runs share the cache of an encoder object.
        text_encoder=(data.training_text and data.training_text.encoder) or text_encoder,
        device=data.device,
        convention=convention,
        augmented=augmented,
        training_digest=_hash_training_data(data),
        testing_digest=cache_keys.compute_cache_key([test_digest, attrs.asdict(convention)]),
    )
    runs, failures = [], []
    # Methods first, so that the error for a misspelled setting suggests their fields.
    for spec in sorted(
        specs, key=lambda spec: spec.recipe in (grid.BACKBONE_RECIPE, grid.CONTROL_RECIPE)
    ):
        try:
            runs += create_runs(spec, seeds, backbones[spec.backbone], config, data)
        except SelftrainError:  # an invalid name or setting is reported before any training
            raise
        except Exception as error:  # a backbone's constructor can raise anything
            failures += [Failure(spec, seed, format_error(error)) for seed in range(seeds)]
    runs.sort(key=lambda run: (run.seed, specs.index(run.spec)))  # every row gets a result early
    if not failures:  # a backbone that cannot be constructed might have used the options
        _reject_unused_options(runs, settings)
        for variant in variants:
            variant_runs = [run for run in runs if run.spec.variant == variant.name]
            variant_runs = [run for run in variant_runs if run.spec.plugins] or variant_runs
            _reject_unused_options(variant_runs, variant.settings, variant.name)
    for path in (Path(out) / name for name in reports.REPORT_RENDERERS):
        if path.exists() and not config.runs_directory.is_dir():
            raise InputError(
                f"Cannot write reports to --out {out}: {path.name} exists, and no comparison "
                "wrote it. Choose another directory."
            )
    with acquire_lock(config.runs_directory / ".lock", Path(out), "comparison"):
        results = _execute_incomplete_runs(runs, failures, jobs, quiet)
        failures.sort(key=lambda failure: (specs.index(failure.spec), failure.seed))
        warning_messages = [*comparison.notes, *_list_result_warnings(results, seeds)]
        comparison = attrs.evolve(
            comparison, results=results, failures=failures, notes=warning_messages
        )
        comparison.add_gains()
        reports.write_reports(comparison, out)
    return comparison


def _create_comparison(
    test: GroundingDataset, data: TrainingData, seed_count: int, convention: Convention
) -> Comparison:
    """Return a comparison with baselines and no results. Raise if validation contains test rows."""
    rows, videos_by_split = test.annotations.rows, {"training": list(data.metadata.video_ids)}
    if data.validation is not None:
        validation_pairs = {(row.video, row.sentence) for row in data.validation.annotations.rows}
        if overlap_count := sum((row.video, row.sentence) in validation_pairs for row in rows):
            raise InputError(
                f"The validation set {data.validation.annotations.name} contains "
                f"{pluralize_count(overlap_count, 'row')} of {test.annotations.name}, so test rows "
                "would select the epoch. Use disjoint validation rows, or omit --val."
            )
        videos_by_split["validation"] = [video for video, _ in validation_pairs]
    test_videos = {row.video for row in rows}
    shared_videos = {
        split: sorted(test_videos.intersection(split_videos))
        for split, split_videos in videos_by_split.items()
    }
    scores = compute_baselines_by_seed(get_labeled_rows(test), range(seed_count), convention)
    baselines = {name: MetricSummary(dict(enumerate(by_seed))) for name, by_seed in scores.items()}
    warning_messages = [
        f"The test rows share {pluralize_count(len(videos), 'video')} with the {split} rows "
        f"({format_examples(videos)}), so their scores may be inflated."
        for split, videos in shared_videos.items()
        if videos
    ] + list(scores[FIXED_SPAN][0].notes)
    selected_epoch = "best validation epoch" if data.validation else "last epoch"
    description = (
        f"Trained on {pluralize_count(len(data.metadata), 'sentence')}, "
        f"{pluralize_count(seed_count, 'seed')}, {selected_epoch}. "
        f"Tested on {scores[FIXED_SPAN][0].describe()}."
    )
    durations = test.durations()
    return Comparison(
        [], baselines, [], description, warning_messages, shared_videos["training"], rows, durations
    )


def _list_finetuning_warnings(backbones: Mapping[str, Any], test: GroundingDataset) -> list[str]:
    return [
        f"{name}: {warning}"
        for name, backbone in backbones.items()
        if (provenance := grid.find_finetuned_provenance(backbone))
        for warning in provenance.describe_overlap(test)
    ]


def _hash_training_data(data: TrainingData) -> str:
    validation, metadata = data.validation, data.validation_metadata
    sampler_attributes = {
        key: value
        for key, value in getattr(data.custom_batch_sampler, "__dict__", {}).items()
        if key != "data_source"
    }
    inputs = [
        data.fingerprint,
        validation and metadata and cache_keys.hash_labeled_dataset(validation, metadata),
        data.word_vector_path and cache_keys.hash_file(data.word_vector_path),
        cache_keys.hash_object(
            [type(data.custom_batch_sampler), sampler_attributes, data.drop_last, data.text_encoder]
        ),
    ]
    return cache_keys.compute_cache_key(inputs)


def _reject_unused_options(
    runs: Sequence[ExperimentRun], settings: Mapping[str, Any], variant: str | None = None
) -> None:
    """Raise if one of `settings`, or another option, has no effect on any of `runs`."""
    recipe_fields = grid.list_recipe_fields(*(run.spec.method for run in runs))
    setting_names = grid.qualify_settings(settings, recipe_fields).keys() - BUDGET_SETTINGS
    reasons_by_run = [
        dict.fromkeys(setting_names - run.spec.settings.keys(), "its recipe does not use it")
        | {option.name: option.reason for option in run.unused_options if option.is_error}
        for run in runs
    ]
    scope = "this comparison" if variant is None else f"the variant {variant!r}"
    for name, reason in reasons_by_run[-1].items():
        # Besides settings there are keywords, which all runs share, and plugins.
        is_in_scope = name in setting_names or not (
            "." in name or (variant and name.isidentifier())
        )
        if is_in_scope and all(name in reasons for reasons in reasons_by_run):
            raise InputError(
                f"{name} has no effect on any run of {scope} "
                f"({runs[-1].spec.name}: {reason}). Omit it."
            )


def _execute_incomplete_runs(
    runs: Sequence[ExperimentRun], failures: list[Failure], jobs: int, quiet: bool
) -> list[Result]:
    """Execute the runs that have no saved result, append to `failures`, and return the rows."""
    log_message = (lambda _: None) if quiet else print_stderr
    results = {run: run.load_result() for run in runs}
    incomplete_runs = [run for run in runs if results[run] is None]
    pending_specs, seconds_by_spec = [run.spec for run in incomplete_runs], {}
    log_message(
        f"{pluralize_count(len(runs), 'run')}, {len(runs) - len(pending_specs)} already completed."
    )
    for completed_count, (run, error, seconds) in enumerate(
        executor.execute_runs(incomplete_runs, jobs, quiet), 1
    ):
        pending_specs.remove(run.spec)
        result = results[run] = run.load_result()
        if result is None:
            failures.append(Failure(run.spec, run.seed, error or "The run saved no result file."))
            message = failures[-1].message
        else:
            seconds_by_spec[run.spec] = seconds
            message = (
                f"{run.name}: mIoU {result.trials[TEST_INPUT].values['mIoU']:.2f}, {seconds:.0f} s"
            )
        if pending_specs and seconds_by_spec:
            remaining_seconds = executor.estimate_remaining_seconds(
                pending_specs, seconds_by_spec, jobs
            )
            message += f"; about {timedelta(seconds=round(remaining_seconds))} remaining"
        log_message(f"[{completed_count}/{len(incomplete_runs)}] {message}")
    specs = dict.fromkeys(run.spec for run in runs)
    results_by_spec = {
        spec: [run_result for run, run_result in results.items() if run_result and run.spec == spec]
        for spec in specs
    }
    return [
        Result(spec, spec_results) for spec, spec_results in results_by_spec.items() if spec_results
    ]


def _list_result_warnings(results: Sequence[Result], seed_count: int) -> Iterator[str]:
    for result in results:
        name, runs = result.spec.name, result.runs
        if len(runs) < seed_count:
            yield f"{name} is a mean over {len(runs)} of {seed_count} seeds."
        if any(run.history and run.history[-1].get("collapsed") for run in runs):
            yield f"{name} collapsed: it predicts the same span for every input."
        if result.spec.recipe != grid.BACKBONE_RECIPE and not any(
            entry["round"] for entry in runs[0].history
        ):
            yield f"{name} ran no self-training rounds, so it equals the pretrained backbone."
        if best_epochs := [f"{run.best_epoch} (seed {run.seed})" for run in runs if run.best_epoch]:
            yield f"{name} uses its best validation epoch: {'; '.join(best_epochs)}."
    presets = {
        f"{result.spec.backbone} {result.runs[0].preset or 'none'}": None for result in results
    }
    devices = sorted({run.device for result in results for run in result.runs})
    if results:
        yield f"Presets: {', '.join(presets)}. Timed on {' and on '.join(devices)}."
