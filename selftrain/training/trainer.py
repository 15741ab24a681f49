"""The entry point of training: from a backbone and a DataLoader to a Grounder."""

import contextlib
import operator
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import attrs
import torch
from torch.utils.data import DataLoader, Subset

from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import DEFAULT_PRESET
from selftrain.data.samplers import get_batch_size
from selftrain.data.text_space import TextSpace
from selftrain.errors import InputError, TrainingError
from selftrain.methods.recipe import DEFAULT_RECIPE, RecipeLike
from selftrain.models.factory import describe_backbone
from selftrain.models.grounder import Grounder, get_trained_preparation
from selftrain.models.serialization import hash_tensors
from selftrain.training.checkpoint_io import Checkpoint, RunDirectory
from selftrain.training.checkpointer import Checkpointer, find_checkpoint
from selftrain.training.data_module import BuiltModel, TrainingData, build_model, load_training_data
from selftrain.training.distributed import DistributedContext
from selftrain.training.logging import TerminalReporter
from selftrain.training.loop import TrainingLoop
from selftrain.training.pseudo_labels import describe_pseudo_labels
from selftrain.training.result import create_result_model, warn_of_training_failure
from selftrain.training.run_config import RunConfig, resolve_run_config
from selftrain.training.run_record import DEFAULT_METRIC, RunRecord
from selftrain.training.unused_options import UnusedOption, find_unused_options, reads_spec_field
from selftrain.training.validation import EpochValidator, validate_selection_metric
from selftrain.utils.config import to_builtin
from selftrain.utils.devices import choose_device, disable_tf32, use_device
from selftrain.utils.filesystem import PathLike


@attrs.define(eq=False, kw_only=True)
class SelfTrainer:
    """Pretrains a backbone on its weakly supervised loss, and then self-trains it.

    Example:
        model = SelfTrainer("match", out="run").fit(train_loader, validation_dataset)

    Attributes:
        backbone: An instance (copied, never modified), a class, the name of an installed backbone,
            "module:Class", or a trained `Grounder` to continue from.
        recipe: The name of an installed recipe, a `Recipe`, or a `SelfTrainingMethod` as an
            instance, a class, "module:Class" or "file.py:Class".
        epochs: The number of pretraining epochs. None uses the preset's.
        rounds: The number of self-training rounds. None uses the preset's; 0 only pretrains.
        early_stopping_epochs: End the run after this many consecutive validated epochs that do not
            improve `selection_metric`, but not before self-training. None never stops early.
        selection_metric: The validation metric that selects the best epoch, such as "R1@0.5".
        ordered: Each video's sentences occur in the order of their rows, in the training and the
            validation data. Validation decodes them jointly, and the method may use the order.
        seed: The seed of initialization, shuffling, augmentation and dropout.
        out: The output directory for the model, checkpoints, log, run record and pseudo-labels.
            None saves nothing.
        resume: Resume the run in `out`, or start it if there is no checkpoint.
        plugins: Objects that implement `Hooks`, or names of installed plugins.
        preset: The preset of a backbone passed by name or class. None means the checkpoint's
            preset, or else "small".
        batch_size: Rows per batch and process. None uses the DataLoader's, or else the preset's.
        workers: The number of data-loading processes for a dataset without a DataLoader.
        settings: Overrides of the schedule, the recipe and a backbone passed by name, as for --set.
        word_vectors: The path of a GloVe or word2vec text file. With None, embeddings are learned.
        text_encoder: The name of a Hugging Face model that shares the features' embedding space,
            or a `SentenceTransformer` or a callable from B sentences to (B, D), of any space.
        text_space: Whether text features or an encoder object share the frames' embedding space:
            "shared", "separate" (a projection is learned), or "auto", which tests it.
        device: "cpu" or a CUDA device. None selects a GPU if available.
        first_stage: The path of a pretraining checkpoint that runs of different recipes share. It
            is loaded if it exists, and otherwise written at the end of pretraining.
        quiet: Suppress the progress bar and messages.
        files: The data's paths. They are stored in run.json, so that --config can repeat the run.
        history: The log entry of each finished epoch, also during `fit` and after it has raised.
    """

    backbone: Any = attrs.field(kw_only=False)
    recipe: RecipeLike = DEFAULT_RECIPE
    epochs: int | None = None
    rounds: int | None = None
    early_stopping_epochs: int | None = attrs.field(default=None, converter=to_builtin)
    selection_metric: str = DEFAULT_METRIC
    ordered: bool = attrs.field(default=False, converter=bool)
    seed: int = attrs.field(default=0, converter=operator.index)
    out: PathLike | None = None
    resume: bool = False
    plugins: Iterable[Any] = attrs.field(default=(), converter=tuple[Any, ...])
    preset: str | None = None
    batch_size: int | None = None
    workers: int = 0
    settings: Mapping[str, Any] = attrs.field(factory=dict)
    word_vectors: PathLike | None = None
    text_encoder: Any = None
    text_space: TextSpace = "auto"
    device: str | torch.device | None = None
    first_stage: PathLike | None = None
    quiet: bool = False
    files: Mapping[str, Any] = attrs.field(factory=dict)
    history: list[dict[str, Any]] = attrs.field(init=False, factory=list)

    def fit(self, loader: Any, validation: Any = None) -> Grounder:
        """Run pretraining and self-training. The global RNG states are preserved.

        Args:
            loader: A DataLoader or dataset of (video, sentence) rows. Timestamps are not used.
            validation: An optional labeled dataset or DataLoader, for selecting the best epoch.

        Returns:
            The model with the highest `selection_metric`, or the last one without `validation`,
                also after a plugin has raised `StopTraining`. With `out`, it is saved in
                `out`/model. If the method's label-free check fails, `fit` warns, and the message
                is `record["check"]["failure"]`.

        Raises:
            InputError: The data or an option is invalid or has no effect, or `out` contains a run
                that these options cannot resume.
            PluginError: The backbone, the method or a plugin violates its protocol.
            TrainingError: A loss or parameter is not finite, memory is exhausted, or another
                process has stopped.
            KeyboardInterrupt, SystemExit: On SIGINT or SIGTERM; with `out`, after checkpointing.
        """
        self.history = []
        self._validate_arguments()
        # A resumed run's settings depend on its checkpoint, which is read under the lock.
        config = None if self.resume else self._resolve_config(loader, None)
        device = choose_device(self.device)
        distributed = DistributedContext.join(device)
        directory = None if self.out is None else RunDirectory(Path(self.out))
        pretraining_path = None if self.first_stage is None else Path(self.first_stage)

        with contextlib.ExitStack() as stack:
            if directory is not None and distributed.is_main_process:
                stack.enter_context(directory.lock(self.resume))
            stack.enter_context(_wrap_memory_errors())
            stack.enter_context(use_device(device))
            stack.enter_context(disable_tf32())
            checkpoint = find_checkpoint(directory, pretraining_path, distributed)
            config = config or self._resolve_config(loader, checkpoint)
            # The backbone's own encoder also applies to auxiliary models.
            backbone_arguments = HookDispatcher(config.backbone).arguments()
            encoder = (
                self.text_encoder
                or backbone_arguments.get("text_encoder")
                or config.inherited_encoder
            )
            data = load_training_data(
                loader,
                validation,
                device,
                self.word_vectors,
                encoder,
                self.workers,
                backbone=config.backbone,
                checkpoint_record=checkpoint.record.values if checkpoint else None,
                is_ordered=self.ordered,
                text_space=self.text_space,
            )
            stack.enter_context(data.workers)
            warning_messages = self._validate_options(config, data, loader, checkpoint)
            if self.ordered and any(map(_is_reordered_subset, (loader, validation))):
                warnings.warn(
                    "ordered=True uses the order of a Subset whose indices are not ascending. If "
                    "they come from random_split, use Subset(dataset, sorted(indices)).",
                    stacklevel=2,
                )
            preset = DEFAULT_PRESET
            if checkpoint is not None:
                preset = checkpoint.get_preset(backbone_arguments, data.metadata.sentences)
            model = _build_student(config, data, self.seed, distributed, preset)
            reporters = [] if self.quiet else [TerminalReporter(self.selection_metric)]
            loop = TrainingLoop(
                model,
                config.method,
                [*config.default_plugins, *config.plugins, *reporters],
                _create_validation(config, model),
                config.is_ordered,
            )
            record = RunRecord.create(config, model, preset)
            for message in (
                _format_summary(config, model),
                *warning_messages,
                *data.warnings,
                *model.warnings,
            ):
                loop.emit("message", text=message)
            loop.validate_method()
            checkpointer = Checkpointer(loop, record, self.files, directory, pretraining_path)
            checkpointer.restore_checkpoint(checkpoint, config.default_method_settings)
            self.history = loop.history
            checkpointer.run_training(self.resume)
            result_model = create_result_model(loop, record, self.backbone)
            if directory is not None and distributed.is_main_process:
                result_model.save(directory.model_path)
                if loop.targets is not None:
                    text = describe_pseudo_labels(directory.pseudo_labels_path, data.metadata)
                    loop.emit("message", text=text)
            distributed.reduce_any(False)  # a barrier: no process returns before the model is saved
        warn_of_training_failure(loop, result_model)
        return result_model

    def _validate_arguments(self) -> None:
        if self.resume and self.out is None:
            raise InputError("resume=True needs the run's output directory: pass out= too.")
        epoch_count = self.early_stopping_epochs
        if epoch_count is not None and (type(epoch_count) is not int or epoch_count < 1):
            raise InputError(
                f"early_stopping_epochs must be an integer of at least 1, not {epoch_count!r}. "
                "Omit it to train all epochs."
            )
        if self.text_space not in (choices := get_args(TextSpace.__value__)):
            raise InputError(f"text_space must be one of {choices}, not {self.text_space!r}.")
        if self.selection_metric != DEFAULT_METRIC:
            validate_selection_metric(self.selection_metric)

    def _resolve_config(self, loader: Any, checkpoint: Checkpoint | None) -> RunConfig:
        """Merge the loader's batch size, `settings` and the keywords, in increasing precedence."""
        settings = list(self.settings.items())
        if (loader_batch_size := get_batch_size(loader)) and "batch_size" not in self.settings:
            settings.insert(0, ("schedule.batch_size", loader_batch_size))
        for name in ("epochs", "rounds", "batch_size"):
            if getattr(self, name) is not None:
                settings = [item for item in settings if item[0] != name]
                settings.append((f"schedule.{name}", getattr(self, name)))
        is_resumed = checkpoint is not None and not checkpoint.is_pretraining_checkpoint
        config = resolve_run_config(
            self.backbone,
            self.recipe,
            preset=self.preset,
            settings=dict(settings),
            plugins=self.plugins,
            seed=self.seed,
            text_encoder=self.text_encoder,
            record=checkpoint.record if checkpoint and is_resumed else self._get_repeated_record(),
        )
        return attrs.evolve(
            config,
            is_ordered=self.ordered,
            selection_metric=self.selection_metric,
            early_stopping_epochs=self.early_stopping_epochs,
        )

    def _validate_options(
        self, config: RunConfig, data: TrainingData, loader: Any, checkpoint: Checkpoint | None
    ) -> list[str]:
        """Raise if an option has no effect. Return messages for those that are only reported."""
        if checkpoint is not None:
            if (
                config.text_encoder
                and checkpoint.can_add_text_encoder
                and not reads_spec_field(config.backbone, "text_encoder", data)
            ):
                checkpoint.add_text_encoder(data)
            elif not checkpoint.is_pretraining_checkpoint:
                return []  # a resumed run must repeat its checkpoint's options, used or not
        unused_options = find_unused_options(config, data)
        if isinstance(loader, DataLoader) and self.workers not in (0, loader.num_workers):
            reason = f"the DataLoader's num_workers={loader.num_workers} is used"
            unused_options.append(UnusedOption("workers", reason))
        if data.custom_batch_sampler is not None and self.batch_size not in (
            None,
            get_batch_size(loader),
        ):
            unused_options.append(UnusedOption("batch_size", "the DataLoader forms the batches"))
        if data.training_text is None and self.text_space != "auto":
            reason = "the run has neither text features nor a text_encoder object"
            unused_options.append(UnusedOption("text_space", reason))
        # Runs that share pretraining must all receive the inputs that any of them uses.
        shared_inputs = () if self.first_stage is None else ("text_encoder", "word_vectors")
        messages = []
        for option in unused_options:
            if self._is_option_exempt(option.name):
                continue
            if option.is_error and option.name not in shared_inputs:
                raise InputError(option.message)
            messages.append(attrs.evolve(option, is_error=False).message)
        return messages

    def _is_option_exempt(self, option_name: str) -> bool:
        return False

    def _get_repeated_record(self) -> RunRecord | None:
        return None


@attrs.define(eq=False, kw_only=True)
class InternalTrainer(SelfTrainer):
    """The trainer for options that a comparison or a run.json supplies to a run.

    Attributes:
        exempt_options: Names, such as "schedule.mask", that may have no effect on this run.
        repeated_record: The content of the run.json that this run repeats.
    """

    exempt_options: Container[str] = ()
    repeated_record: dict[str, Any] | None = None

    def _is_option_exempt(self, option_name: str) -> bool:
        return option_name in self.exempt_options

    def _get_repeated_record(self) -> RunRecord | None:
        return None if self.repeated_record is None else RunRecord(self.repeated_record)


def _build_student(
    config: RunConfig, data: TrainingData, seed: int, distributed: DistributedContext, preset: str
) -> BuiltModel:
    """`build_model`, without word vectors that would only limit this backbone's vocabulary."""
    backbone, schedule_changes = config.backbone, config.schedule_changes
    if (
        data.word_vectors is None
        or data.preprocessing_version == 1
        or get_trained_preparation(backbone) is not None
        or reads_spec_field(backbone, "word_vectors", data)
    ):
        return build_model(backbone, data, schedule_changes, seed, distributed, preset)
    data_without_vectors = attrs.evolve(data, word_vector_path=None)
    model = build_model(backbone, data_without_vectors, schedule_changes, seed, distributed, preset)
    # An auxiliary model may read them, so a resumed run needs the same ones.
    vectors = {
        word: torch.from_numpy(vector) for word, vector in data.word_vectors.vectors_by_word.items()
    }
    return attrs.evolve(model, data=data, word_vector_digest=hash_tensors(vectors)[:16])


def _is_reordered_subset(data: Any) -> bool:
    if isinstance(data, Subset) and (indices := list(map(int, data.indices))) != sorted(indices):
        return True
    return isinstance(data, DataLoader | Subset) and _is_reordered_subset(data.dataset)


def _create_validation(config: RunConfig, model: BuiltModel) -> EpochValidator | None:
    data, text_record = model.data, model.batcher.preparation.provenance.text_features
    if data.validation is None or data.validation_metadata is None:
        return None
    if data.training_text is not None and text_record is not None and text_record.is_required:
        data.training_text.require_features(data.validation_metadata)
    return EpochValidator(
        data.validation,
        model.batcher,
        model.distributed,
        config.selection_metric,
        config.early_stopping_epochs,
        config.is_ordered,
    )


def _format_summary(config: RunConfig, model: BuiltModel) -> str:
    backbone_name = describe_backbone(model.backbone)["class"].rpartition(":")[2]
    preset = HookDispatcher(model.backbone).arguments().get("preset")
    round_count = model.schedule.rounds if config.method.has_rounds else 0
    class_name = type(config.method).__name__ if config.method_reference else "custom"
    recipe_name = config.recipe_name or class_name
    return (
        f"Training {backbone_name}{f' with the preset {preset}' if preset else ''} on "
        f"{len(model.data.metadata):,} sentences ({model.data.device}). Epochs: "
        f"{model.schedule.epochs}. Rounds: {round_count}. Recipe: {recipe_name}."
    )


@contextlib.contextmanager
def _wrap_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        has_memory_error_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (
            has_memory_error_type
            or "can't allocate memory" in str(error)
            or "out of memory" in str(error)
        ):
            raise
        raise TrainingError(
            "Out of memory. Lower --batch-size (the DataLoader's batch_size) or use --preset "
            "small. If the run has saved a checkpoint, choose another --out too: resuming rejects "
            "other settings."
        ) from error
