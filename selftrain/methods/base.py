"""The interface between the training loop and a self-training method."""

import annotationlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import attrs
import torch
from torch import Tensor

from selftrain.core.backbone import Progress, Proposals, Strength, Update
from selftrain.core.batch import Batch
from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import Schedule
from selftrain.core.spans import span_iou
from selftrain.errors import InputError, PluginError
from selftrain.methods.losses import (
    LossFn,
    LossTerms,
    compute_consistency_loss,
    create_backbone_loss_fn,
)
from selftrain.methods.pseudo_labeling import (
    compute_rank_weights,
    predict_with_mc_dropout,
    to_original_time,
)
from selftrain.utils.config import create_bounded_field

STUDENT = "student"
VIEW_LETTERS = "VMD"
PRETRAINING_SETTINGS = ("epochs", "batch_size", "bfloat16")  # the rest of Schedule is for rounds
_VIEW_LETTER_BY_SETTING = {"stretch": "V", "shift": "V", "mask": "M", "drop_words": "D"}
_DEFAULT_PASS_COUNT = 5


@attrs.frozen
class EpochInfo:
    """The position of an epoch within self-training.

    Attributes:
        index: Zero-based index over all self-training epochs.
        index_in_round: Zero-based index in the round, below `student_epochs + teacher_epochs`.
        progress: The `progress` argument for the backbone's `loss`.
    """

    index: int
    index_in_round: int
    progress: Progress


@attrs.frozen
class EpochPlan:
    """The loop's configuration for one self-training epoch.

    Attributes:
        trained_model: The model to optimize: "student" or one of the method's `teacher_names`.
        update_targets: Whether `compute_targets` is called before the first step.
        run_validation: Whether to validate afterward. Set False if the result model is unchanged.
        relative_cost: The duration relative to a pretraining epoch, for the time estimate.
    """

    trained_model: str = STUDENT
    update_targets: bool = False
    run_validation: bool = True
    relative_cost: float = 1.0


@attrs.frozen(eq=False)
class Targets:
    """Pseudo-labels for the N training rows, indexed by `Batch.rows`. All fields are checkpointed.

    Attributes:
        spans: (N, 2) start and end as video fractions, in original time coordinates.
        uncertainty: (N,) uncertainty on the method's scale. The log records its mean.
        weights: (N,) weight of each row in the consistency loss.
        extras: Additional tensors by name, for the method's loss.
    """

    spans: Tensor
    uncertainty: Tensor
    weights: Tensor
    extras: Mapping[str, Tensor] = attrs.field(factory=dict)

    def to(self, device: torch.device | str) -> Targets:
        """Return the targets on `device`, detached from any graph."""
        spans, uncertainty, weights, *extras = (
            tensor.detach().to(device)
            for tensor in (self.spans, self.uncertainty, self.weights, *self.extras.values())
        )
        return Targets(spans, uncertainty, weights, dict(zip(self.extras, extras, strict=True)))


@attrs.frozen
class TrainingCheck:
    """The result of a method's label-free check of a run. It is saved with the model.

    Attributes:
        metrics: Named values, such as "matching_accuracy".
        failure: The warning if there is clear evidence that the run failed, or else None.
    """

    metrics: Mapping[str, float]
    failure: str | None = None


class TrainingContext(Protocol):
    """A method's interface to the training loop. It exposes no validation data or process ranks.

    N is the number of training rows. In `compute_targets`, (N, ...) tensors are on the CPU. During
    a step, `targets` is on the batch's device. A `name` is a key of `models`, and a `row_mask` is
    an (N,) bool tensor that selects rows, or None for all. An unknown `name` or a malformed
    `row_mask` raises PluginError.
    """

    @property
    def models(self) -> Mapping[str, HookDispatcher]:
        """The student, the teachers and the current auxiliary models, by name."""

    @property
    def epoch(self) -> EpochInfo:
        """The current self-training epoch, or the first one in `validate_setup`."""

    @property
    def plan(self) -> EpochPlan:
        """The result of `plan_epoch` for `epoch`."""

    @property
    def schedule(self) -> Schedule:
        """The run's schedule, with the user's overrides applied."""

    @property
    def targets(self) -> Targets | None:
        """The last result of `compute_targets`, or None before the first."""

    @property
    def video_indices(self) -> Tensor:
        """(N,) the index of each row's video, on the CPU."""

    @property
    def is_ordered(self) -> bool:
        """Whether each video's sentences occur in the order of their row indices (`ordered`)."""

    def create_weak_view(self, name: str, batch: Batch) -> Batch:
        """Return `batch` augmented by model `name`'s hooks at `Strength(mask=weak_mask)`."""

    def create_strong_views(self, name: str, batch: Batch, count: int | None = None) -> list[Batch]:
        """Sample strongly augmented views of a batch.

        Args:
            name: The model whose `augment` hooks are applied.
            batch: The batch to augment.
            count: The number of views, by default `schedule.strong_views`.

        Returns:
            `count` views. Each is `batch` itself if the method's `views` is empty.
        """

    def map_rows(
        self,
        name: str,
        row_function: Callable[[HookDispatcher, Batch], Tensor],
        shape: Sequence[int],
        *,
        row_mask: Tensor | None = None,
        seed_key: str | int | None = None,
    ) -> Tensor:
        """Run inference on the training rows, in eval mode and sharded over the processes.

        Args:
            name: The model to run. Batches have that model's preprocessing.
            row_function: A function from (model, batch) to a (B, *shape) tensor. It runs without
                gradients.
            shape: The shape of one row's result.
            row_mask: The rows to process.
            seed_key: Calls with equal keys use the same random numbers. With None, every call is
                seeded differently.

        Returns:
            (N, *shape) float32 CPU tensor, zero outside `row_mask`.

        Raises:
            PluginError: `row_function` returns another shape.
        """

    def predict_spans(self, name: str, *, row_mask: Tensor | None = None) -> Tensor:
        """Return model `name`'s (N, 2) best spans as video fractions, zero outside `row_mask`."""

    def evaluate_sample[T](
        self,
        name: str,
        function: Callable[[HookDispatcher, Iterator[Batch]], T],
        row_count: int,
        *,
        seed_key: str = "sample",
    ) -> T:
        """Evaluate a function on evenly spaced batches, in eval mode and without gradients.

        Args:
            name: The model to run.
            function: Called once with (model, batches). The batch size is at least 2.
            row_count: The approximate number of rows in the sample.
            seed_key: Calls with equal keys use the same random numbers.

        Returns:
            The result of `function` on rank 0, broadcast to all processes.
        """

    def train_auxiliary_model(
        self,
        name: str,
        backbone: Any,
        row_mask: Tensor | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
    ) -> bool:
        """Train a new model on its backbone loss. It is released when `compute_targets` returns.

        Args:
            name: Its key in `models`. Its seed is derived from this and the run's seed.
            backbone: Any backbone that `SelfTrainer` accepts, or a function that returns one.
            row_mask: The rows to train on.
            settings: Overrides of its schedule and its backbone's settings.

        Returns:
            False if it is still untrained: every loss was 0, and there is no text encoder.

        Raises:
            PluginError: The call is outside `compute_targets`, `name` is in use, or `row_mask`
                selects no row.
        """

    def update_ema(self, name: str, decay: float) -> None:
        """Set a teacher's parameters to decay * teacher + (1 - decay) * student.

        Args:
            name: One of the method's `teacher_names`. It also receives the student's buffers.
            decay: The EMA decay, in [0, 1].

        Raises:
            PluginError: `name` is not a teacher, or `decay` is out of range.
        """

    def log_metric(self, name: str, value: Tensor | float) -> None:
        """Record the scalar `value` for this step. Its epoch mean is logged as `name`.

        Raises:
            PluginError: `value` is a tensor of more than one element.
        """

    def log_message(self, text: str) -> None:
        """Emit `text` as a "message" event, which is printed unless the trainer is `quiet`."""


def validate_views(_instance: object, _field: object, views: str) -> None:
    """Raise InputError unless `views` is a string of letters from `VIEW_LETTERS`."""
    if not isinstance(views, str) or not set(views.upper()) <= set(VIEW_LETTERS):
        raise InputError(
            f"The setting views must be a string of the letters V, M and D, not {views!r}."
        )


# Without slots, so that a subclass can also inherit a slotted settings class such as Recipe.
@attrs.frozen(slots=False)
class SelfTrainingMethod:
    """The base class of self-training methods: immutable settings and the loop's callbacks.

    Decorate a subclass with `@attrs.frozen`. Its fields are JSON settings: available to --set,
    stored in run.json, and compared on resume. The loop owns all mutable state. Equation numbers
    are those of Huang, Yang and Sato (CVPR 2023).

    Attributes:
        views: The strong augmentations: V (stretch and shift), M (mask frames), D (drop words).
        consistency_weight: The weight of the consistency loss, Eq. 4.
        teacher_names: The names of the student's copies that the loop creates before round 1.

    Raises:
        InputError: A setting is invalid.
        PluginError: A subclass overrides a setting's default without a type annotation.
    """

    views: str = attrs.field(default=VIEW_LETTERS, validator=validate_views)
    consistency_weight: float = create_bounded_field(10.0, 0)
    teacher_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        """Reject a default without an annotation, which attrs would discard."""
        super().__init_subclass__()
        if "__attrs_attrs__" in vars(cls):  # the copy that attrs creates to add slots
            return
        annotations = annotationlib.get_annotations(cls, format=annotationlib.Format.STRING)
        for name in (attrs.fields_dict(cls).keys() & vars(cls)) - annotations.keys():
            if not isinstance(vars(cls)[name], type(attrs.field())):
                raise PluginError(
                    f"{cls.__name__}.{name} has no annotation, so it would not change the default. "
                    f"Write `{name}: TYPE = VALUE`, and decorate the class with @attrs.frozen."
                )

    @property
    def has_rounds(self) -> bool:
        """Whether any epoch follows pretraining."""
        return True

    def plan_epoch(self, epoch: EpochInfo, schedule: Schedule) -> EpochPlan:
        """Configure one epoch. It must be a pure function: all epochs are planned before training.

        Args:
            epoch: The epoch's position within self-training.
            schedule: The run's schedule.

        Returns:
            By default, a plan that trains the student and updates the targets once per round.
        """
        is_round_start = epoch.index_in_round == 0
        return EpochPlan(update_targets=is_round_start, relative_cost=1 + schedule.strong_views)

    def compute_targets(self, context: TrainingContext) -> Targets:
        """Compute pseudo-labels before an epoch whose plan has `update_targets`.

        An interrupted call is repeated on resume.

        Args:
            context: The loop's models and training rows.

        Returns:
            Targets for all N rows. By default, the student's Monte Carlo dropout mean and variance
                (Eq. 2-3), weighted by `compute_rank_weights`.
        """

        def predict_rows(model: HookDispatcher, batch: Batch) -> Tensor:
            view = context.create_weak_view(STUDENT, batch)
            return predict_with_mc_dropout(model, view, _DEFAULT_PASS_COUNT)

        predictions = context.map_rows(STUDENT, predict_rows, (3,))
        return Targets(
            predictions[:, :2], predictions[:, 2], compute_rank_weights(predictions[:, 2])
        )

    def create_loss_fn(self, context: TrainingContext, batch: Batch) -> LossFn:
        """Create the loss function of one self-training batch.

        Args:
            context: The loop's models and targets.
            batch: B training rows, without augmentation.

        Returns:
            A function from an `Update` to scalar loss terms, called once per update. By default,
                the backbone loss on the first strong view, plus Eq. 4 if there are targets.
        """
        model_name, has_targets = context.plan.trained_model, context.targets is not None
        views = context.create_strong_views(model_name, batch, None if has_targets else 1)
        extra_terms = functools.partial(self.compute_consistency_terms, context, views)
        return create_backbone_loss_fn(
            context.models[model_name], views[0], context.epoch.progress, extra_terms
        )

    def compute_consistency_terms(
        self, context: TrainingContext, views: Sequence[Batch], update: Update, proposals: Proposals
    ) -> LossTerms:
        """Compute the weighted Eq. 4, and log the IoU with the pseudo-labels as "agreement".

        Args:
            context: The loop's models and targets.
            views: The k strong views of one batch.
            update: The current optimizer step.
            proposals: The trained model's proposals on `views[0]`.

        Returns:
            {"self/consistency": scalar}, or {} if there are no targets or `update.engine_terms`
                excludes "consistency".
        """
        if context.targets is None:
            return {}
        first_view, *other_views = views
        target_spans = context.targets.spans[first_view.rows]
        predicted_spans = to_original_time(proposals.best(), first_view.warp)
        context.log_metric("agreement", span_iou(target_spans, predicted_spans).mean())
        if "consistency" not in update.engine_terms:
            return {}
        model = context.models[context.plan.trained_model]
        view_outputs = [(proposals, first_view.warp)]
        view_outputs += [(model.proposals(view), view.warp) for view in other_views]
        loss = compute_consistency_loss(
            view_outputs, target_spans, context.targets.weights[first_view.rows]
        )
        return {"self/consistency": self.consistency_weight * loss}

    def on_step_end(self, context: TrainingContext) -> None:
        """Run after each batch's optimizer steps, in every process; for example `update_ema`."""

    def check_training(self, targets: Targets) -> TrainingCheck | None:
        """Check the run from its last `targets`. Must be pure. By default there is no check."""
        return None

    def get_result_model_name(self, schedule: Schedule) -> str:
        """Return the name of the model that is validated and returned."""
        return STUDENT

    def validate_setup(self, context: TrainingContext) -> None:
        """Raise before pretraining if the method cannot run. `context` has only the student."""

    def get_view_strength(self, schedule: Schedule) -> Strength:
        """Return the strength of a strong view, with the augmentations in `views` enabled."""
        enabled_settings = (
            key for key, letter in _VIEW_LETTER_BY_SETTING.items() if letter in self.views.upper()
        )
        return Strength(**{key: getattr(schedule, key) for key in enabled_settings})

    def list_auxiliary_backbones(self, student: HookDispatcher) -> Sequence[Any] | None:
        """Return the backbones for `train_auxiliary_model`, or None if they are not declared.

        The trainer checks `text_encoder` and `word_vectors` against them before pretraining.
        """
        return None

    def find_unused_settings(self, can_reconstruct: bool) -> dict[str, str]:
        """Map each "schedule.NAME" and "recipe.NAME" that has no effect to the reason.

        The key "ordered" declares that the method ignores `TrainingContext.is_ordered`.

        Args:
            can_reconstruct: Whether the backbone or a plugin has `reconstruction_loss`.
        """
        return {
            f"schedule.{key}": f"it requires the augmentation {letter}, and views={self.views!r}"
            for key, letter in _VIEW_LETTER_BY_SETTING.items()
            if letter not in self.views.upper()
        }

    def list_unused_hooks(self) -> Sequence[str]:
        """Return the hooks that a run never calls, to report a plugin that has no others."""
        return ()
