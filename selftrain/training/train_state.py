"""One model with the optimizers of its current phase."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from selftrain.core.backbone import Update
from selftrain.core.hooks import HookDispatcher, validate_loss_terms
from selftrain.errors import TrainingError
from selftrain.methods.losses import BackboneLossFn, LossFn, LossTerms
from selftrain.training.checkpoint_io import ModelState
from selftrain.training.cuda_graphs import GraphCache, has_torch_hooks
from selftrain.training.distributed import DistributedContext
from selftrain.utils.devices import create_autocast


def list_plugin_hooks(backbone: nn.Module, plugin: object) -> set[str]:
    """Return the hooks that `plugin` implements, and "state_dict" if it has a state."""
    hook_callers = vars(HookDispatcher(backbone, [plugin]).hook).items()
    hook_names = {
        name
        for name, hook in hook_callers
        for implementation in hook.get_hookimpls()
        if implementation.plugin is plugin
    }
    return hook_names | ({"state_dict"} if hasattr(plugin, "state_dict") else set())


def _list_trainable_parameters(update: Update) -> list[nn.Parameter]:
    return [parameter for parameter in update.parameters if parameter.requires_grad]


def _clip_gradients(parameters: Sequence[nn.Parameter], max_norm: float) -> None:
    """`clip_grad_norm_`, extended to sparse gradients."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    gradient_values = [grad.coalesce().values() if grad.is_sparse else grad for grad in gradients]
    nn.utils.clip_grads_with_norm_(parameters, max_norm, nn.utils.get_total_norm(gradient_values))


class TrainState:
    """One model, its hook dispatcher, and the optimizers of its current phase."""

    def __init__(
        self, backbone: nn.Module, plugins: Sequence[object], bfloat16: bool = False
    ) -> None:
        self.model = HookDispatcher(backbone, plugins)
        self.backbone, self._plugins, self._bfloat16 = backbone, plugins, bfloat16
        self.phase_index, self._step_count = -1, 0
        self._updates: list[tuple[Update, torch.optim.Optimizer]] = []
        self._graphs = GraphCache()

    def configure_optimizers(self, phase_index: int) -> None:
        """Start the phase with this index, with new optimizers."""
        self.phase_index, self._step_count = phase_index, 0
        self._updates = [
            (update, update.optimiser(update.parameters, update.learning_rate))
            for update in self.model.phases()[phase_index].updates
        ]

    def release_optimizers(self) -> None:
        self.phase_index, self._updates, self._graphs = -1, [], GraphCache()

    def create_autocast(self) -> torch.autocast:
        return create_autocast(next(self.backbone.parameters()).device, self._bfloat16)

    def apply_updates(self, loss_fn: LossFn, distributed: DistributedContext) -> LossTerms:
        """Make one optimizer step for each update of the phase, and return the detached terms."""
        self.backbone.train()
        detached_terms: LossTerms = {}
        for update, optimizer in self._updates:
            if isinstance(loss_fn, BackboneLossFn) and self._can_capture(loss_fn):
                terms = self._graphs.compute_gradients(self._compute_gradients, loss_fn, update)
            else:
                terms = self._compute_gradients(loss_fn, update)
            parameters = _list_trainable_parameters(update)
            distributed.average_gradients(parameters)
            if update.clip is not None:
                _clip_gradients(parameters, update.clip)
            for group in optimizer.param_groups:
                group["lr"] = update.get_learning_rate(self._step_count)
            optimizer.step()
            optimizer.zero_grad()
            detached_terms |= terms
        self._step_count += 1
        return detached_terms

    def _compute_gradients(self, loss_fn: LossFn, update: Update) -> LossTerms:
        with self.create_autocast():
            terms = loss_fn(update)
        validate_loss_terms(terms, "The function from create_loss_fn")
        total_loss = sum(term for term in terms.values() if term.requires_grad)
        if isinstance(total_loss, Tensor):
            total_loss.backward(inputs=_list_trainable_parameters(update))
        return {name: term.detach() for name, term in terms.items()}

    def _can_capture(self, loss_fn: BackboneLossFn) -> bool:
        return (
            loss_fn.view.frames.is_cuda
            and loss_fn.compute_extra_terms is None
            and loss_fn.model is self.model
            and self.model.supports_cuda_graphs
            and not has_torch_hooks(self.backbone)
        )

    @torch.no_grad()
    def update_ema(self, source: TrainState, decay: float) -> None:
        """Interpolate the parameters toward those of `source`, and copy its buffers."""
        backbone, source_backbone = self.backbone, source.backbone
        for parameter, source_parameter in zip(
            backbone.parameters(), source_backbone.parameters(), strict=True
        ):
            parameter.lerp_(source_parameter, 1 - decay)
        for buffer, source_buffer in zip(
            backbone.buffers(), source_backbone.buffers(), strict=True
        ):
            buffer.copy_(source_buffer)

    def validate_weights(self, position_label: str) -> None:
        """Raise if a weight is not finite, which a finite loss does not rule out."""
        for name, weight in self.backbone.named_parameters():
            if not weight.isfinite().all():
                raise TrainingError(
                    f"The parameter {name} became NaN or infinite in {position_label}, so training "
                    "stopped. Lower the learning rate, or check for a square root or logarithm "
                    "with an infinite gradient."
                )

    def clone(self) -> TrainState:
        clone = TrainState(copy.deepcopy(self.backbone), self._plugins, self._bfloat16)
        clone.load_state(copy.deepcopy(self.get_state()))
        return clone

    def get_state(self) -> ModelState:
        optimizer_states = [optimizer.state_dict() for _, optimizer in self._updates]
        weights = self.backbone.state_dict()
        return ModelState(weights, self.phase_index, self._step_count, optimizer_states)

    def load_state(self, state: ModelState) -> None:
        self.backbone.load_state_dict(state.weights)
        if state.phase_index >= 0:
            self.configure_optimizers(state.phase_index)
        self._step_count = state.step_count
        for (_, optimizer), optimizer_state in zip(
            self._updates, state.optimizer_states, strict=True
        ):
            optimizer.load_state_dict(optimizer_state)
