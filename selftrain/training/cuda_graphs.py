"""CUDA graphs of the backbone loss. Without them, a GPU mostly waits for kernel launches."""

import functools
from collections.abc import Callable, Hashable

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from selftrain.core.backbone import Progress, Update
from selftrain.core.batch import Batch
from selftrain.core.spans import Warp
from selftrain.io.text_files import disable_gc
from selftrain.methods.losses import BackboneLossFn, LossFn, LossTerms

_MAX_GRAPH_COUNT = 16
_WORD_COUNT_MULTIPLE = 16  # sentences are padded to it, so that few shapes occur

type GradientFn = Callable[[LossFn, Update], LossTerms]  # sets `grad`; returns detached terms


@attrs.frozen(eq=False)
class _CapturedStep:
    """A graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    terms: LossTerms
    gradients: list[Tensor | None]


class GraphCache:
    """The captured forward and backward passes of one model, by update and batch shape.

    A shape's first step runs eagerly, which initializes the libraries. Graphs last for one epoch,
    since the loss may depend on its `Progress`.
    """

    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._seen_keys: set[Hashable] = set()
        self._steps: dict[Hashable, _CapturedStep] = {}

    def compute_gradients(
        self, gradient_fn: GradientFn, loss_fn: BackboneLossFn, update: Update
    ) -> LossTerms:
        """Have the effect of `gradient_fn(loss_fn, update)`, on a view with padded sentences."""
        if loss_fn.progress != self._progress:
            self._progress, self._steps = loss_fn.progress, {}
        inputs = _list_inputs(loss_fn.view)
        key = (
            update,
            tuple(tensor.shape for tensor in inputs),
            tuple(parameter.requires_grad for parameter in update.parameters),
        )

        def run_step(tensors: list[Tensor]) -> LossTerms:
            return gradient_fn(attrs.evolve(loss_fn, view=_create_batch(tensors)), update)

        with torch.cuda.device(inputs[0].device):
            if key not in self._steps:
                if key not in self._seen_keys or len(self._steps) == _MAX_GRAPH_COUNT:
                    self._seen_keys.add(key)
                    return _run_on_capture_stream(run_step, inputs)
                self._steps[key] = self._capture_step(run_step, inputs, update)
            step = self._steps[key]
            for static_input, tensor in zip(step.inputs, inputs, strict=True):
                static_input.copy_(tensor)
            step.graph.replay()
        for parameter, gradient in zip(update.parameters, step.gradients, strict=True):
            parameter.grad = gradient
        return {name: term.clone() for name, term in step.terms.items()}

    def _capture_step(
        self, run_step: Callable[[list[Tensor]], LossTerms], inputs: list[Tensor], update: Update
    ) -> _CapturedStep:
        graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        # Graphs can share memory, since each one's outputs are consumed before the next replay.
        pool = next((step.graph.pool() for step in self._steps.values()), None)
        stream = _get_capture_stream(torch.cuda.current_device())
        # Collecting another graph would abort the capture. Other threads may still use the GPU.
        with disable_gc(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            terms = run_step(static_inputs)
        gradients = [parameter.grad for parameter in update.parameters]
        return _CapturedStep(graph, static_inputs, terms, gradients)


def has_torch_hooks(backbone: nn.Module) -> bool:
    """Return whether a module or a parameter has a hook, such as a logger's. A replay skips it."""
    return any(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or any(
            weight is not None and (weight._backward_hooks or weight._post_accumulate_grad_hooks)
            for weight in module._parameters.values()
        )
        for module in backbone.modules()
    )


def _run_on_capture_stream(
    run_step: Callable[[list[Tensor]], LossTerms], inputs: list[Tensor]
) -> LossTerms:
    """Run eagerly. Libraries allocate a workspace for each stream, which must precede a capture."""
    stream = _get_capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        terms = run_step(inputs)
    torch.cuda.current_stream().wait_stream(stream)
    return terms


@functools.cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def _list_inputs(batch: Batch) -> list[Tensor]:
    """Return the tensors of `batch` that a captured loss may read."""
    padding = 0, -batch.word_ids.shape[1] % _WORD_COUNT_MULTIPLE
    return [
        *(batch.rows, batch.videos, batch.frames, batch.frame_mask),
        *(functional.pad(batch.word_ids, padding), functional.pad(batch.word_tags, padding)),
        *(batch.warp.scale, batch.warp.shift),
    ]


def _create_batch(inputs: list[Tensor]) -> Batch:
    """Invert `_list_inputs`. The batch has no text, text features or extras."""
    rows, videos, frames, frame_mask, word_ids, word_tags, scale, shift = inputs
    words, text = ((),) * len(rows), ("",) * len(rows)
    return Batch(
        rows, videos, frames, frame_mask, word_ids, word_tags, words, text, Warp(scale, shift)
    )
