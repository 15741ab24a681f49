"""The implementation of `TrainingContext`, a method's only interface to the loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from selftrain.core.backbone import Strength
from selftrain.core.batch import Batch
from selftrain.core.hooks import HookDispatcher
from selftrain.core.presets import Schedule
from selftrain.errors import PluginError, TrainingError
from selftrain.methods.base import STUDENT, EpochInfo, EpochPlan, Targets
from selftrain.training.data_module import BuiltModel, build_auxiliary_model
from selftrain.training.epochs import Epoch
from selftrain.training.run_config import create_auxiliary_backbone, split_settings
from selftrain.training.train_state import TrainState
from selftrain.training.validation import has_only_zero_losses
from selftrain.utils.config import format_choices
from selftrain.utils.rng import derive_seed, fork_seeded_rng

if TYPE_CHECKING:
    from selftrain.training.loop import TrainingLoop


class _ModelsByName(dict[str, HookDispatcher]):
    def __missing__(self, name: str) -> NoReturn:
        raise PluginError(
            f"There is no model {name!r}. {format_choices(name, self)} Teachers are declared in "
            "teacher_names, and an auxiliary model is released when compute_targets returns."
        )


class LoopContext:
    """The context of one call to a method. `TrainingContext` documents the members.

    No member advances the method's random generators by an amount that depends on the rank or on
    whether the run was resumed.
    """

    def __init__(self, loop: TrainingLoop, epoch: Epoch) -> None:
        assert loop.method is not None
        assert epoch.info is not None
        self._loop, self._method = loop, loop.method
        self.epoch: EpochInfo = epoch.info
        self.plan: EpochPlan = epoch.plan
        self.schedule: Schedule = loop.model.schedule
        self.targets = loop.targets
        self.is_ordered = loop.is_ordered
        self._is_computing_targets = False
        self._first_seed_key: int | None = None

    @property
    def models(self) -> Mapping[str, HookDispatcher]:
        auxiliary_states = {name: loop.student for name, loop in self._loop.auxiliary_loops.items()}
        states = self._loop.train_states | auxiliary_states
        return _ModelsByName({name: state.model for name, state in states.items()})

    @property
    def video_indices(self) -> Tensor:
        return torch.tensor(self._loop.model.data.metadata.videos)

    def create_weak_view(self, name: str, batch: Batch) -> Batch:
        strength = Strength(mask=self.schedule.weak_mask)
        return self.models[name].augment(batch, strength, torch.default_generator)

    def create_strong_views(self, name: str, batch: Batch, count: int | None = None) -> list[Batch]:
        model, count = self.models[name], count or self.schedule.strong_views
        if not self._method.views:
            return [batch] * count
        strength = self._method.get_view_strength(self.schedule)
        return [model.augment(batch, strength, torch.default_generator) for _ in range(count)]

    @torch.no_grad()
    def map_rows(
        self,
        name: str,
        row_function: Callable[[HookDispatcher, Batch], Tensor],
        shape: Sequence[int],
        *,
        row_mask: Tensor | None = None,
        seed_key: str | int | None = None,
    ) -> Tensor:
        (state, model), device = self._find_model(name), self._loop.device
        if seed_key is None:
            seed_key, self._first_seed_key = self._first_seed_key, None
        if seed_key is None:
            seed_key = int(torch.randint(2**62, ()))
        sampler = attrs.evolve(model.sampler, row_mask=self._convert_row_mask(row_mask))
        row_lists = model.distributed.shard_items(sampler.get_sequential_batches())
        requests = [(rows, (model.seed, "targets", seed_key, rows[0])) for rows in row_lists]
        row_outputs = torch.zeros(len(model.data.metadata), *shape, device=device)
        with fork_seeded_rng("loading"):
            batches = model.batcher.iterate_batches(requests)
            for (_, batch_seed_key), batch in zip(requests, batches, strict=True):
                state.backbone.eval()
                with fork_seeded_rng(batch_seed_key, device=device), state.create_autocast():
                    batch_outputs = row_function(state.model, batch)
                _validate_shape("The result of row_function", batch_outputs, (len(batch), *shape))
                row_outputs[batch.rows] = batch_outputs.to(row_outputs)
        return model.distributed.reduce_sum(row_outputs).cpu()

    def predict_spans(self, name: str, *, row_mask: Tensor | None = None) -> Tensor:
        return self.map_rows(
            name, lambda model, batch: model.proposals(batch).best(), (2,), row_mask=row_mask
        )

    @torch.no_grad()
    def evaluate_sample[T](
        self,
        name: str,
        function: Callable[[HookDispatcher, Iterator[Batch]], T],
        row_count: int,
        *,
        seed_key: str = "sample",
    ) -> T:
        state, model = self._find_model(name)
        batch_size = max(model.sampler.batch_size, 2)
        sampler = attrs.evolve(model.sampler, batch_size=batch_size, row_mask=None)
        stride = max(len(model.data.metadata) // row_count, 1)
        requests = [(rows, seed_key) for rows in sampler.get_sequential_batches()[::stride]]
        state.backbone.eval()
        with fork_seeded_rng(model.seed, seed_key, device=self._loop.device):
            result = function(state.model, model.batcher.iterate_batches(requests))
        return model.distributed.broadcast_object(result)

    def train_auxiliary_model(
        self,
        name: str,
        backbone: Any,
        row_mask: Tensor | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
    ) -> bool:
        if not self._is_computing_targets:
            raise PluginError("train_auxiliary_model can be called only from compute_targets.")
        if name in self.models:
            raise PluginError(
                f"train_auxiliary_model: name={name!r} is already in use. Choose a name that is "
                f"not in {list(self.models)}."
            )
        if (mask := self._convert_row_mask(row_mask)) is not None and not mask.any():
            raise PluginError(
                f"train_auxiliary_model: row_mask selects no row for {name!r}. Set at least one "
                "entry to True."
            )
        parent_model, settings_by_owner = self._loop.model, split_settings(settings or {}, None)
        seed = derive_seed(parent_model.seed, name)
        with fork_seeded_rng(seed, device=self._loop.device):
            module = create_auxiliary_backbone(backbone, settings_by_owner["backbone"])
            model = build_auxiliary_model(
                module, parent_model, settings_by_owner["schedule"], seed, mask
            )
            history = self._loop.train_auxiliary_model(name, model).history
        return parent_model.data.has_frame_space_text or not has_only_zero_losses(history)

    def update_ema(self, name: str, decay: float) -> None:
        teacher_names = [teacher for teacher in self._loop.train_states if teacher != STUDENT]
        if name not in teacher_names:
            raise PluginError(
                f"update_ema: name={name!r} is not a teacher. {format_choices(name, teacher_names)}"
            )
        if not 0 <= decay <= 1:
            raise PluginError(f"update_ema: decay must be from 0 to 1, not {decay}.")
        self._loop.train_states[name].update_ema(self._loop.student, decay)

    def log_metric(self, name: str, value: Tensor | float) -> None:
        if isinstance(value, Tensor):
            _validate_shape(f"log_metric: {name}", value.squeeze(), ())
        self._loop.metrics.set_metric(name, value)

    def log_message(self, text: str) -> None:
        with fork_seeded_rng("message"):
            self._loop.emit("message", text=text)

    def _find_model(self, name: str) -> tuple[TrainState, BuiltModel]:
        model, loop = self.models[name], self._loop.auxiliary_loops.get(name, self._loop)
        state = next(state for state in loop.train_states.values() if state.model is model)
        return state, loop.model

    def _convert_row_mask(self, row_mask: Tensor | None) -> NDArray[np.bool_] | None:
        if row_mask is None:
            return None
        row_mask = torch.as_tensor(row_mask)
        _validate_shape("row_mask", row_mask, (len(self._loop.model.data.metadata),))
        if row_mask.dtype != torch.bool:
            raise PluginError(f"row_mask must have the dtype torch.bool, not {row_mask.dtype}.")
        return row_mask.cpu().numpy().copy()


def compute_targets(loop: TrainingLoop, epoch: Epoch) -> Targets:
    """Call the method's `compute_targets`, and return rank 0's validated result on the CPU."""
    context = LoopContext(loop, epoch)
    context.targets = loop.targets and loop.targets.to("cpu")
    # The first `map_rows` is seeded by the epoch's index in the run, as in release 0.1.0.
    context._is_computing_targets, context._first_seed_key = True, len(loop.history)
    targets = context._method.compute_targets(context)
    function_name = f"{type(loop.method).__name__}.compute_targets"
    if not isinstance(targets, Targets):
        raise PluginError(
            f"{function_name} returned {type(targets).__name__}. Return selftrain.Targets."
        )
    row_count = len(loop.model.data.metadata)
    for name, shape in (("spans", (2,)), ("uncertainty", ()), ("weights", ())):
        _validate_shape(f"{function_name}: {name}", getattr(targets, name), (row_count, *shape))
        if not getattr(targets, name).isfinite().all():
            raise TrainingError(
                f"{function_name} returned {name} with a value that is not finite. Check for a "
                "division by zero or a diverged model."
            )
    # Such spans have no loss. A few are tolerated, since they may be a backbone's raw proposals.
    start, end = targets.spans.unbind(dim=1)
    if 2 * (invalid_count := int(((start > end) | (end > 1.5)).sum())) > row_count:
        raise PluginError(
            f"{function_name}: {invalid_count:,} of {row_count:,} spans are not (start, end) as "
            "fractions of the video. Expected 0 <= start <= end <= 1."
        )
    for name, value in targets.extras.items():
        if not isinstance(value, Tensor):
            raise PluginError(
                f"{function_name}: extras[{name!r}] must be a tensor, not {type(value).__name__}."
            )
    targets = attrs.evolve(
        targets, spans=targets.spans.float(), uncertainty=targets.uncertainty.float()
    )
    return loop.distributed.broadcast_object(targets.to("cpu"))


@torch.no_grad()
def validate_auxiliary_backbones(loop: TrainingLoop) -> None:
    """Raise if an auxiliary backbone that the method declares cannot use the text encoder."""
    if loop.method is None or loop.model.data.text_encoder is None:
        return
    for backbone_source in loop.method.list_auxiliary_backbones(loop.student.model) or ():
        backbone = create_auxiliary_backbone(backbone_source, {})
        # The student's class is validated by the run itself.
        if type(backbone) is not type(loop.student.backbone):
            batch = build_auxiliary_model(backbone, loop.model, {}, 0).batcher[[0], "probe"]
            model = HookDispatcher(backbone.eval())
            model.hook.begin_phase(phase=model.phases()[0].name, batches=[batch])
            model.proposals(batch)


def _validate_shape(description: str, value: Any, expected: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor) or value.shape != expected:
        actual = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise PluginError(f"{description} must be a tensor of shape {expected}, not {actual}.")
