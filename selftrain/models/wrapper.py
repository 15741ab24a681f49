"""Wrapping a pretrained module as a backbone."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs
from torch import Tensor, nn

from selftrain.core.backbone import Inputs, Phase, Proposals, Update
from selftrain.core.batch import Batch
from selftrain.core.presets import Schedule
from selftrain.errors import PluginError
from selftrain.utils.config import change_settings

ProposalFunction = Callable[[Any, Batch], Proposals]
LossFunction = Callable[[Any, Batch, Proposals], Mapping[str, Tensor]]

_MAX_WORDS = 4096  # the module's tokenizer truncates the sentence itself


def wrap(
    module: nn.Module,
    proposals: ProposalFunction,
    loss: LossFunction | None = None,
    *,
    frames: int | None,
    normalise: Literal["standardise", "l2", "none"] = "none",
    learning_rate: float = 1e-4,
) -> ModuleBackboneAdapter:
    """Adapt a pretrained module to the backbone protocol. Its schedule has no pretraining epochs.

    Args:
        module: The pretrained module.
        proposals: A function from `(module, batch)` to `Proposals`. Use its `module` argument,
            which is the teacher's or the student's copy. Tokenize `batch.text` with the module's
            tokenizer: `batch.word_ids` index a different vocabulary.
        loss: An optional function from `(module, batch, proposals)` to scalar loss terms by name.
        frames: The frame count to which videos are resampled. With None, each video keeps its
            length, and `batch.frame_mask` marks the padding.
        normalise: The feature normalization, as in `Inputs`. The default changes nothing.
        learning_rate: Adam's learning rate for the parameters that require a gradient.

    Returns:
        A backbone that shares the parameters and `state_dict` keys of `module`.

    Raises:
        PluginError: `module` is not a `torch.nn.Module`, or a function has another signature.
        InputError: `frames` or `normalise` is invalid.
    """
    if not isinstance(module, nn.Module):
        raise PluginError(f"wrap: module must be a torch.nn.Module, not a {type(module).__name__}.")
    _validate_signature(proposals, "proposals", ("module", "batch"))
    if loss is not None:
        _validate_signature(loss, "loss", ("module", "batch", "proposals"))
    inputs = Inputs(max_frames=2**20, max_words=_MAX_WORDS, normalise=normalise)
    inputs = change_settings(inputs, {"frames": frames})
    return ModuleBackboneAdapter(module, _WrapperConfig(proposals, loss, inputs, learning_rate))


def _validate_signature(
    function: Any, parameter_name: str, argument_names: tuple[str, ...]
) -> None:
    try:
        inspect.signature(function).bind(*argument_names)
    except TypeError as error:
        raise PluginError(
            f"wrap's {parameter_name} must be a function of ({', '.join(argument_names)}): "
            f"{error}. It receives the module because the teacher and the student each have a "
            "copy."
        ) from error


@attrs.frozen
class _WrapperConfig:
    proposals: ProposalFunction
    loss: LossFunction | None
    inputs: Inputs
    learning_rate: float


class ModuleBackboneAdapter(nn.Module):
    """The backbone that `wrap` returns. Its methods implement `Hooks` for the wrapped `module`."""

    def __init__(self, module: nn.Module, config: _WrapperConfig) -> None:
        super().__init__()
        self.module, self._config = module, config

    def schedule(self) -> Schedule:
        return Schedule(epochs=0)

    def inputs(self) -> Inputs:
        return self._config.inputs

    def phases(self) -> list[Phase]:
        trainable_parameters = [
            parameter for parameter in self.parameters() if parameter.requires_grad
        ]
        return [Phase([Update(trainable_parameters, learning_rate=self._config.learning_rate)])]

    def proposals(self, batch: Batch) -> Proposals:
        return self._config.proposals(self.module, batch)

    def loss(self, batch: Batch, proposals: Proposals) -> Mapping[str, Tensor]:
        loss_function = self._config.loss
        return {} if loss_function is None else loss_function(self.module, batch, proposals)

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.state_dict(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module.load_state_dict(*arguments, **keywords)
