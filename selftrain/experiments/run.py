"""One run of a comparison: training and testing one configuration with one seed."""

import contextlib
import copy
import ctypes
import gc
import inspect
import re
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from selftrain import __version__
from selftrain.core.batch import Batch
from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import DEFAULT_PRESET, Schedule
from selftrain.core.spans import Warp
from selftrain.data.dataset import GroundingDataset
from selftrain.errors import InputError, SelftrainError
from selftrain.experiments.baselines import wrong_video
from selftrain.experiments.cache_keys import compute_cache_key, hash_code, hash_object
from selftrain.experiments.grid import RunSpec
from selftrain.experiments.results import (
    AUGMENTED_INPUT,
    TEST_INPUT,
    WRONG_VIDEO,
    Evaluation,
    RunResult,
)
from selftrain.io.predictions import Prediction, write_predictions
from selftrain.io.text_files import pluralize_count
from selftrain.methods.base import PRETRAINING_SETTINGS, SelfTrainingMethod
from selftrain.metrics.scoring import Convention, get_labeled_rows, score
from selftrain.models.factory import resolve_backbone_factory
from selftrain.models.grounder import Grounder
from selftrain.training.data_module import TrainingData
from selftrain.training.run_config import create_default_plugins, create_plugins, resolve_run_config
from selftrain.training.trainer import InternalTrainer
from selftrain.training.unused_options import UnusedOption, find_unused_options
from selftrain.utils.config import change_settings
from selftrain.utils.filesystem import write_atomically
from selftrain.utils.rng import fork_seeded_rng


def reset_peak_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.init()  # in a new process the allocator has no statistics to reset yet
        torch.cuda.reset_peak_memory_stats(device)
        return
    with contextlib.suppress(OSError):  # only Linux can reset the peak of a process
        Path("/proc/self/clear_refs").stat()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # release what earlier runs freed
        Path("/proc/self/clear_refs").write_text("5")


def get_peak_megabytes(device: torch.device) -> float | None:
    """Return the peak since `reset_peak_memory`: of a GPU's tensors, or of a Linux process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    with contextlib.suppress(OSError):
        if match := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            return int(match[1]) * 1024 / 1e6
    return None


def predict_on_views(
    model: Grounder, dataset: GroundingDataset, schedule: Schedule, plugins: Sequence[object] = ()
) -> list[Prediction]:
    """Predict on one strong view of each row, in original time coordinates clipped to the video."""
    default_plugins = create_default_plugins(HookDispatcher(model.backbone))
    dispatcher = HookDispatcher(model.backbone, [*default_plugins, *plugins])
    strength, inverse_warps = SelfTrainingMethod().get_view_strength(schedule), {}

    class AugmentingGrounder(Grounder):
        def _iter_batches(
            self, dataset: GroundingDataset, batch_size: int, *, expand_frames: bool
        ) -> Iterator[Batch]:
            # An augmentation may write to the frames, so they are never expanded.
            for batch in super()._iter_batches(dataset, batch_size, expand_frames=False):
                rows = batch.rows.tolist()
                with fork_seeded_rng("test views", rows[0], device=self.device):
                    view = dispatcher.augment(batch, strength, torch.default_generator)
                warp = view.warp.inverse()
                for row, scale, shift in zip(rows, warp.scale.cpu(), warp.shift.cpu(), strict=True):
                    inverse_warps[row] = Warp(scale[None], shift[None])
                yield view

    predictions = AugmentingGrounder(model.backbone, model.preparation).predict_dataset(dataset)
    for row, prediction in enumerate(predictions):
        duration = dataset.duration(row)
        spans = torch.tensor([[(moment.start, moment.end) for moment in prediction.moments]])
        spans_in_seconds = (
            inverse_warps[row].apply(spans / duration)[0].clamp(0, 1).double() * duration
        )
        moments = [
            attrs.evolve(moment, start=start, end=end)
            for moment, (start, end) in zip(
                prediction.moments, spans_in_seconds.tolist(), strict=True
            )
        ]
        predictions[row] = attrs.evolve(prediction, moments=moments)
    return predictions


@attrs.frozen(eq=False)
class ExperimentConfig:
    """What all runs share. The two digests cover its inputs to training and to testing."""

    runs_directory: Path
    train: Any
    validation: GroundingDataset | None
    test: GroundingDataset
    preset: str | None
    plugins: tuple[Any, ...]
    word_vectors: Any
    text_encoder: Any
    device: torch.device
    convention: Convention
    augmented: bool
    training_digest: str
    testing_digest: str


@attrs.frozen(eq=False)
class ExperimentRun:
    """One `RunSpec` with one seed, and the paths at which it is trained and cached."""

    spec: RunSpec
    seed: int
    directory: Path
    pretraining_checkpoint: Path  # runs may share it
    config: ExperimentConfig
    trainer_options: Mapping[str, Any]  # the arguments of both SelfTrainer and resolve_run_config
    unused_options: Sequence[UnusedOption]

    @property
    def name(self) -> str:
        return f"{self.spec.name}, seed {self.seed}"

    @property
    def _result_path(self) -> Path:
        return self.directory / f"scores-{self.config.testing_digest}.json"

    def load_result(self) -> RunResult | None:
        """Return the saved result, or None if the run is incomplete."""
        result = RunResult.load(self._result_path)
        if result is None or self.config.augmented:
            return result if result and AUGMENTED_INPUT in result.trials else None
        result.trials.pop(AUGMENTED_INPUT, None)
        return result

    def execute(self, quiet: bool) -> str | None:
        """Train or resume, then test and save the result. Return the error message on failure."""
        traceback_path = self.directory / "error.txt"
        try:
            self._train_and_test(quiet)
        except Exception as error:  # a backbone can raise anything, and other runs must continue
            with write_atomically(traceback_path) as temporary_path:
                temporary_path.write_text(traceback.format_exc(), "utf-8", "backslashreplace")
            return format_error(error)
        traceback_path.unlink(missing_ok=True)
        return None

    def _train_and_test(self, quiet: bool) -> None:
        config = self.config
        plugins = _copy_plugins(config, self.spec)
        trainer = InternalTrainer(
            **self.trainer_options,
            plugins=plugins,
            seed=self.seed,
            out=self.directory,
            resume=True,
            word_vectors=config.word_vectors,
            device=config.device,
            first_stage=self.pretraining_checkpoint,
            quiet=quiet,
            exempt_options={option.name for option in self.unused_options},
        )
        reset_peak_memory(config.device)
        model = trainer.fit(config.train, config.validation)
        peak_megabytes = get_peak_megabytes(config.device)
        # A run that is only evaluated again keeps the measurement from when it was trained.
        for previous_result in filter(
            None, map(RunResult.load, self.directory.glob("scores-*.json"))
        ):
            peak_megabytes = previous_result.costs["memory_mb"]
        with fork_seeded_rng(self.seed, "test", device=config.device):
            self._evaluate(model, plugins, trainer.history, peak_megabytes).save(self._result_path)

    def _evaluate(
        self, model: Grounder, plugins: list[object], history: list[Any], memory_mb: float | None
    ) -> RunResult:
        config, test_dataset = self.config, self.config.test
        labeled_rows, scores = get_labeled_rows(test_dataset), {}
        if len({row.video for row in test_dataset.annotations.rows}) > 1:
            wrong_video_predictions = model.iter_predictions(wrong_video(test_dataset, self.seed))
            scores[WRONG_VIDEO] = score(wrong_video_predictions, labeled_rows, config.convention)
        start_time = time.perf_counter()  # the pass above has warmed every cache
        predictions = model.predict_dataset(test_dataset)
        rows_per_second = len(test_dataset) / (time.perf_counter() - start_time)
        scores[TEST_INPUT] = score(predictions, labeled_rows, config.convention)
        if config.augmented:
            schedule = change_settings(Schedule(), model.record["schedule"])
            view_predictions = predict_on_views(model, test_dataset, schedule, plugins)
            scores[AUGMENTED_INPUT] = score(view_predictions, labeled_rows, config.convention)
        predictions_path = self.directory / f"predictions-{config.testing_digest}.jsonl"
        write_predictions(predictions_path, predictions)
        top_moments = [prediction.moments[0] for prediction in predictions]
        thread_description = pluralize_count(torch.get_num_threads(), "thread")
        return RunResult(
            directory=self.directory,
            seed=self.seed,
            trials={
                name: Evaluation(input_scores.values, input_scores.ious)
                for name, input_scores in scores.items()
            },
            answers=[(moment.start, moment.end, moment.confidence) for moment in top_moments],
            costs={
                "training_seconds": model.record["seconds"],
                "rows_per_second": rows_per_second,
                "memory_mb": memory_mb,
                "parameters": sum(weight.numel() for weight in model.backbone.parameters()),
            },
            history=history,
            best_epoch=model.record.get("best_epoch"),
            preset=model.record["backbone"]["arguments"].get("preset"),
            device=f"cpu, {thread_description}"
            if config.device.type == "cpu"
            else str(config.device),
        )


def format_error(error: Exception) -> str:
    return str(error) if isinstance(error, SelftrainError) else f"{type(error).__name__}: {error}"


def _copy_plugins(config: ExperimentConfig, spec: RunSpec) -> list[object]:
    """Return copies, so that no run inherits a plugin's state from another."""
    return create_plugins(copy.deepcopy((*config.plugins, *spec.plugins)))


def create_runs(
    spec: RunSpec, seed_count: int, backbone: Any, config: ExperimentConfig, data: TrainingData
) -> list[ExperimentRun]:
    """Return a run for each seed. Its paths contain the cache key of all that determines it."""
    factory = resolve_backbone_factory(backbone)
    preset = config.preset if _accepts_preset(factory) else None
    trainer_options = {"backbone": backbone, "recipe": spec.method, "settings": spec.settings}
    trainer_options |= {"preset": preset, "text_encoder": config.text_encoder}
    try:
        run_config = resolve_run_config(**trainer_options, plugins=_copy_plugins(config, spec))
        auxiliary_backbones = run_config.create_auxiliary_backbones()
        schedule = attrs.asdict(run_config.resolve_schedule())
        unused_options = find_unused_options(run_config, data)
    except InputError as error:
        raise InputError(f"{spec.name}: {error}") from error
    dispatcher = HookDispatcher(run_config.backbone)
    dispatcher.schedule(DEFAULT_PRESET)  # selects the preset, which determines the arguments
    arguments = dispatcher.arguments()
    if config.preset not in (None, DEFAULT_PRESET, preset, arguments.get("preset")):
        reason = f"{spec.backbone} is an instance or has no presets"
        unused_options.append(UnusedOption("preset", reason))
    pretraining_key = [
        __version__,
        config.training_digest,
        hash_code(run_config.backbone, *filter(inspect.isfunction, [factory]), *run_config.plugins),
        hash_object(
            [{**run_config.changes["backbone"], **arguments}, config.plugins, spec.plugins]
        ),
        None if isinstance(backbone, str | type) else hash_object(run_config.backbone),
        {name: schedule[name] for name in PRETRAINING_SETTINGS},
    ]
    method_digest = hash_code(run_config.method, *run_config.default_plugins, *auxiliary_backbones)
    run_key = compute_cache_key(
        [pretraining_key, schedule, hash_object(run_config.method), method_digest]
    )
    slug = re.sub("[^a-z0-9]+", "-", spec.name.lower()).strip("-")[:60]
    runs = []
    for seed in range(seed_count):
        directory = config.runs_directory / f"{slug}-seed{seed}-{run_key}"
        checkpoint_name = f"{compute_cache_key([pretraining_key, seed])}.safetensors"
        checkpoint_path = config.runs_directory.with_name("first-stages") / checkpoint_name
        runs.append(
            ExperimentRun(
                spec, seed, directory, checkpoint_path, config, trainer_options, unused_options
            )
        )
    return runs


def _accepts_preset(factory: Any) -> bool:
    if isinstance(factory, torch.nn.Module) or not callable(factory):
        return False
    return "preset" in inspect.signature(factory).parameters or hasattr(factory, "presets")
