"""The hook specifications, and the dispatcher that calls a backbone and its plugins."""

import inspect
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import attrs
import pluggy
import torch
from torch import Tensor, nn

from selftrain.core.backbone import DataSpec, Inputs, Phase, Progress, Proposals, Strength, Update
from selftrain.core.batch import Batch
from selftrain.core.hook_validation import register_plugin
from selftrain.core.presets import Schedule
from selftrain.errors import PluginError
from selftrain.utils.config import to_builtin
from selftrain.utils.filesystem import PathLike

PLUGGY_PROJECT_NAME = "selftrain"
hookimpl = pluggy.HookimplMarker(PLUGGY_PROJECT_NAME)
_hookspec = pluggy.HookspecMarker(PLUGGY_PROJECT_NAME)


@attrs.frozen
class Event:
    """An event of a training run, passed to `on_event`.

    Attributes:
        kind: "start", "step", "epoch", "message" or "end".
        values: JSON values. "start" has `costs` and `out`; "step" has `epoch`, `label`, `step`,
            `steps` and `losses`; "epoch" has the log entry; "message" has `text`; "end" has none.
    """

    kind: str
    values: Mapping[str, Any]


class Hooks:
    """The hook specifications, in the order in which a run first calls them.

    A backbone or plugin implements a hook as a method of the same name, with any subset of its
    arguments. Only a backbone can implement `schedule`, `inputs`, `build`, `arguments` and
    `phases`. Decorate a method with `hookimpl` to set pluggy's options, such as `tryfirst`.
    """

    @_hookspec(firstresult=True)
    def schedule(self, suggested: str) -> Schedule | None:
        """Select a preset and return its schedule. The default is `Schedule()`.

        Args:
            suggested: The preset name to use unless the user has selected one.
        """

    @_hookspec(firstresult=True)
    def inputs(self) -> Inputs | None:
        """Return the required preprocessing, as `Inputs` or a trained model's `Preparation`."""

    @_hookspec
    def build(self, spec: DataSpec) -> None:
        """Create the layers whose sizes depend on the data, before training and when loading.

        Args:
            spec: The feature dimension, vocabulary, word vectors and text encoder.
        """

    @_hookspec(firstresult=True)
    def arguments(self) -> Mapping[str, Any] | None:
        """Return the constructor's keyword arguments as JSON values, for loading a saved model."""

    @_hookspec(firstresult=True)
    def phases(self) -> Sequence[Phase] | None:
        """Return the training phases. The default is one, with Adam on all trainable parameters."""

    @_hookspec
    def begin_phase(self, phase: str, batches: Iterable[Batch]) -> None:
        """Initialize a phase, in eval mode and without gradients.

        It is not called again on resume, so store its results in buffers of a fixed shape.

        Args:
            phase: `Phase.name` of the phase that starts.
            batches: A re-iterable over all training rows, without augmentation.
        """

    @_hookspec(firstresult=True)
    def proposals(self, batch: Batch) -> Proposals | None:
        """Return K candidate moments for each row of `batch`. See `Backbone.proposals`."""

    @_hookspec
    def loss(
        self, batch: Batch, proposals: Proposals, progress: Progress
    ) -> Mapping[str, Tensor] | None:
        """Return scalar loss terms by name. See `Backbone.loss` for the arguments.

        The terms of the backbone and of every plugin are summed.
        """

    @_hookspec(firstresult=True)
    def advisor(self) -> nn.Module | None:
        """Return a new backbone for the recipe `guided` to train as a separate teacher model."""

    @_hookspec(firstresult=True)
    def augment(
        self, batch: Batch, strength: Strength, generator: torch.Generator, hooks: pluggy.HookRelay
    ) -> Batch | None:
        """Create an augmented view. A backbone's implementation replaces the built-in ones.

        Args:
            batch: The previous implementation's result, or the original batch for the first.
            strength: The augmentation strength of this view.
            generator: The CPU generator to sample from.
            hooks: The model's hook callers, as in `hooks.predicate_frames(words=..., tags=...)`.

        Returns:
            The view. Transform time with `Batch.warped`, so that `Batch.warp` records it.
        """

    @_hookspec(firstresult=True)
    def predicate_frames(
        self, words: tuple[str, ...], tags: tuple[int, ...]
    ) -> Sequence[Sequence[int]] | None:
        """Label the semantic roles of one sentence, for the word-dropping augmentation.

        Args:
            words: The sentence's tokens.
            tags: The `Tag` value of each token.

        Returns:
            For each predicate, the word indices of the predicate and its arguments.
        """

    @_hookspec(firstresult=True)
    def reconstruction_loss(self, batch: Batch, spans: Tensor, hidden: Tensor) -> Tensor | None:
        """Reconstruct masked words from each span's frames. Eq. 6-7 are omitted without this hook.

        Args:
            batch: B rows.
            spans: (B, K, 2) video fractions. A span can have zero width.
            hidden: (B, L) bool word mask, True at the words to reconstruct.

        Returns:
            (B, K) reconstruction errors, differentiable with respect to `spans`.
        """

    @_hookspec
    def on_event(self, event: Event) -> None:
        """Receive an `event`. A plugin with no other hook or state runs on rank 0 only."""

    @_hookspec
    def export(self) -> None:
        """Delete training-only modules. Called on a run's result, and after `build` on loading."""


_HOOK_ARGUMENTS = {
    name: tuple(inspect.signature(function).parameters)[1:]
    for name, function in vars(Hooks).items()
    if not name.startswith("_")
}
_BACKBONE_ONLY_HOOKS = frozenset(("schedule", "inputs", "build", "arguments", "phases"))


class _HookManager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: Any, name: str) -> Any:
        """Accept methods decorated with `hookimpl`, and undecorated ones with a hook's name."""
        # pluggy's lookup is slow, and most attributes of a backbone are inherited from `Module`.
        if getattr(type(plugin), name, None) is getattr(nn.Module, name, False):
            return None
        options = super().parse_hookimpl_opts(plugin, name)
        is_hook_method = name in _HOOK_ARGUMENTS and inspect.isroutine(getattr(plugin, name, None))
        return {} if options is None and is_hook_method else options


def _is_wrapper(impl: pluggy.HookImpl) -> bool:
    return impl.wrapper or impl.hookwrapper


def validate_loss_terms(terms: object, source: str) -> None:
    """Raise PluginError, naming `source`, unless `terms` is a mapping of scalar tensors."""
    if not isinstance(terms, Mapping) or not all(
        isinstance(term, Tensor) and term.ndim == 0 for term in terms.values()
    ):
        raise PluginError(
            f"{source} must return a dict of named scalar tensors, not {reprlib.repr(terms)}. "
            'Reduce each term, as in {"contrastive": values.mean()}.'
        )


class HookDispatcher:
    """Calls the hooks of one model instance and its plugins. Teacher and student each have one.

    The methods validate a hook's result or supply its default. `Hooks` documents their arguments.

    Args:
        backbone: A module that implements `proposals` and `loss`.
        plugins: Objects that implement further hooks.

    Attributes:
        backbone: The module.
        hook: pluggy's hook callers, for hooks without a method here: `hook.build(spec=spec)`.

    Raises:
        PluginError: `backbone` is not a module or lacks a required hook, or a hook is misspelled or
            has invalid arguments.
    """

    def __init__(self, backbone: nn.Module, plugins: Iterable[object] = ()) -> None:
        if not isinstance(backbone, nn.Module):
            raise PluginError(
                f"backbone must be an instance of torch.nn.Module, such as CPL(), not {backbone!r}."
            )
        self.backbone = backbone
        self._manager = _HookManager(PLUGGY_PROJECT_NAME)
        self._manager.add_hookspecs(Hooks)
        self.hook = self._manager.hook
        for plugin in (backbone, *plugins):
            excluded_hooks = frozenset() if plugin is backbone else _BACKBONE_ONLY_HOOKS
            register_plugin(self._manager, plugin, _HOOK_ARGUMENTS, excluded_hooks)
        for signature in ("proposals(batch)", "loss(batch, proposals, progress)"):
            if not self.implements(signature.partition("(")[0]):
                raise PluginError(f"{type(backbone).__name__} needs a method {signature}.")

    def get_implementations(self, hook: str) -> list[pluggy.HookImpl]:
        """Return the implementations of `hook`, without wrappers."""
        return [impl for impl in getattr(self.hook, hook).get_hookimpls() if not _is_wrapper(impl)]

    def implements(self, hook: str) -> bool:
        """Return whether the backbone itself implements `hook`. A wrapper does not count."""
        return any(impl.plugin is self.backbone for impl in self.get_implementations(hook))

    @property
    def can_reconstruct(self) -> bool:
        """Whether the backbone or a plugin implements `reconstruction_loss`."""
        return bool(self.get_implementations("reconstruction_loss"))

    @property
    def supports_cuda_graphs(self) -> bool:
        """Whether every implementer of `proposals` and `loss` declares it. It is not inherited."""
        return all(
            "supports_cuda_graphs" in vars(type(impl.plugin)) and impl.plugin.supports_cuda_graphs  # type: ignore[attr-defined]
            for hook in (self.hook.proposals, self.hook.loss)
            for impl in hook.get_hookimpls()
        )

    def schedule(self, suggested: str) -> Schedule:
        """Return the backbone's schedule for the `suggested` preset, or else `Schedule()`."""
        return self.hook.schedule(suggested=suggested) or Schedule()

    def inputs(self) -> Any:
        """Return the backbone's `Inputs`, or the `Preparation` of a trained model."""
        # A backbone without `build` may be pretrained, so it receives unprocessed frames.
        raw_inputs = Inputs(frames=None, normalise="none")
        return self.hook.inputs() or (Inputs() if self.implements("build") else raw_inputs)

    def arguments(self) -> dict[str, Any]:
        """Return the backbone's constructor arguments, with NumPy values as built-in types."""
        return {name: to_builtin(value) for name, value in (self.hook.arguments() or {}).items()}

    def get_text_encoder_name(self) -> PathLike | None:
        """Return the backbone's `text_encoder` constructor argument, or None if it has none."""
        name = self.arguments().get("text_encoder")
        return name if name and isinstance(name, str | os.PathLike) else None

    def prefetch_sentences(self, sentences: Sequence[str]) -> None:
        """Pass the upcoming batches' `sentences` to each submodule that has this method."""
        for module in self.backbone.modules():
            if (prefetch := getattr(module, "prefetch_sentences", None)) is not None:
                prefetch(sentences)

    def phases(self) -> Sequence[Phase]:
        """Return the backbone's phases, or else one with Adam on all trainable parameters."""
        trainable_parameters = [
            weight for weight in self.backbone.parameters() if weight.requires_grad
        ]
        return self.hook.phases() or [Phase([Update(trainable_parameters)])]

    def proposals(self, batch: Batch) -> Proposals:
        """Return the proposals for `batch`. Raise PluginError if the hook returns another type."""
        proposals = self.hook.proposals(batch=batch)
        if not isinstance(proposals, Proposals):
            raise PluginError(
                f"{type(self.backbone).__name__}.proposals returned {type(proposals).__name__}. "
                "Return selftrain.Proposals(spans, scores)."
            )
        return proposals

    def loss(self, batch: Batch, proposals: Proposals, progress: Progress) -> dict[str, Tensor]:
        """Return the loss terms of the backbone and the plugins, summing those of equal name.

        Raises:
            PluginError: An implementation's result is not a mapping of scalar tensors.
        """
        terms: dict[str, Tensor] = {}
        for result in self.hook.loss(batch=batch, proposals=proposals, progress=progress):
            validate_loss_terms(result, "loss")
            terms |= {name: terms.get(name, 0) + term for name, term in result.items()}
        return terms

    def reconstruction_loss(self, batch: Batch, spans: Tensor, hidden: Tensor) -> Tensor:
        """Return the (B, K) errors of (B, K, 2) `spans` under the (B, L) word mask `hidden`.

        Call it only if `can_reconstruct`.
        """
        errors: Tensor = self.hook.reconstruction_loss(batch=batch, spans=spans, hidden=hidden)
        return errors

    def augment(self, batch: Batch, strength: Strength, generator: torch.Generator) -> Batch:
        """Chain the `augment` implementations in registration order, inside any wrappers.

        Returns:
            The last implementation's view, or `batch` if there is none.

        Raises:
            PluginError: An implementation does not return a `Batch`.
        """
        arguments = {"strength": strength, "generator": generator, "hooks": self.hook}

        def run_chain(batch: Batch) -> Batch:
            implementations = self.get_implementations("augment")
            for impl in sorted(implementations, key=lambda impl: impl.trylast - impl.tryfirst):
                available_arguments = {"batch": batch, **arguments}
                keywords = {
                    name: available_arguments[name]
                    for name in impl.kwargnames
                    if name in available_arguments
                }
                view = impl.function(
                    *(available_arguments[name] for name in impl.argnames), **keywords
                )
                if not isinstance(view, Batch):
                    raise PluginError(
                        f"{type(impl.plugin).__name__}.augment must return a Batch, not "
                        f"{type(view).__name__}. Return the input batch to leave it unchanged."
                    )
                batch = view
            return batch

        if not (wrappers := list(filter(_is_wrapper, self.hook.augment.get_hookimpls()))):
            return run_chain(batch)
        # pluggy cannot chain results, so it runs only the wrappers, with the chain as one hook.
        manager = _HookManager(PLUGGY_PROJECT_NAME)
        manager.add_hookspecs(Hooks)
        for function in (run_chain, *(impl.function for impl in wrappers)):
            manager.register(SimpleNamespace(augment=function))
        view: Batch = manager.hook.augment(batch=batch, **arguments)
        return view
