"""The SQRT backbone: a reconstruction branch that pseudo-labels data for a grounding branch."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs
import torch
from torch import Tensor, nn

from selftrain import (
    MIN_VISIBLE_FRACTION,
    Batch,
    DataSpec,
    Grounder,
    HookDispatcher,
    InputError,
    Phase,
    PluginError,
    PresetBackbone,
    Progress,
    Proposals,
    Schedule,
    Update,
    get_trained_preparation,
    load_extension,
    spans_from_centres,
)
from selftrain_backbones.layers import (
    PUBLISHED_MASK_LENGTH,
    ReconstructionBackbone,
    SimilarityRefiner,
    compute_diversity_loss,
    create_gaussian_masks,
)
from selftrain_backbones.sqrt import functional
from selftrain_backbones.sqrt.grounding import GroundingBranch, GroundingOutput
from selftrain_backbones.sqrt.mining import mine_pseudo_spans
from selftrain_backbones.sqrt.settings import PRESETS, SQRTSettings

# The prefix is prepended to the reconstruction branch's phase names.
_RECONSTRUCTION_PHASE_PREFIX, _GROUNDING_PHASE_NAME = "reconstruction.", "grounding"


class SQRT(PresetBackbone[SQRTSettings]):
    """Self-improving query reconstruction, trained in two stages.

    Args:
        preset: "charades", "activitynet", "small", or None to let the trainer select one.
        reconstruction: The reconstruction branch: a backbone with `reconstruction_loss`, as a
            registered name or an instance, or a trained `Grounder`, which skips stage one. An
            exported model of the "full" variant has None.
        reconstruction_settings: Constructor keywords of a branch that is specified by name.
        **settings: Overrides of `SQRTSettings`.

    Raises:
        InputError: If the preset or a setting is unknown or invalid.
        PluginError: If the branch has no `reconstruction_loss`.
    """

    presets = PRESETS
    branch: nn.Module | None
    pseudo_spans: Tensor | None  # (rows, 2), in original time coordinates
    first_stage: Tensor
    refiner: SimilarityRefiner | None

    def __init__(
        self,
        preset: str | None = None,
        reconstruction: str | nn.Module | Grounder | None = "cpl",
        reconstruction_settings: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(preset, **settings)
        self.branch = _create_branch(reconstruction, reconstruction_settings)
        self.register_buffer("pseudo_spans", None)
        # Checkpoints store the stage in this buffer. Training steps read a Python copy of it, to
        # avoid a GPU synchronization.
        self.register_buffer("first_stage", torch.tensor(False))
        self.register_load_state_dict_post_hook(_restore_stage)  # type: ignore[no-untyped-call]
        self._set_stage(is_reconstruction_stage=False)
        self._is_exported = False
        self._validate_variant()
        if preset is not None:
            self.schedule(preset)

    def _validate_variant(self) -> None:
        variant = self.settings.variant
        if variant != "full" and self.branch is None:
            raise InputError(
                f"variant={variant!r} requires a reconstruction branch, but reconstruction=None. "
                "To load a model whose branch is not an installed plugin, pass "
                f"backbone=SQRT(reconstruction=..., variant={variant!r})."
            )
        if variant == "rec-grounding" and not isinstance(self.branch, ReconstructionBackbone):
            raise InputError(
                "variant='rec-grounding' requires the video transformer of CPL or CNM, but "
                f"reconstruction is a {type(self.branch).__name__}. "
                "Set reconstruction='cpl' or variant='full'."
            )
        if variant == "rec-only" and self._branch_is_trained:
            raise InputError(
                "variant='rec-only' requires an untrained branch, but reconstruction is a trained "
                "model. Use that model directly, or set variant='full'."
            )

    @property
    def supports_cuda_graphs(self) -> bool:
        """Whether the branch does, if it takes part in the current stage's loss."""
        return not self._is_reconstruction_stage or self._branch_hooks.supports_cuda_graphs

    @property
    def _branch_is_trained(self) -> bool:
        return self.branch is not None and get_trained_preparation(self.branch) is not None

    @property
    def _branch_hooks(self) -> HookDispatcher:
        # Not cached, so that a deep copy dispatches to its own branch.
        return HookDispatcher(self.get_submodule("branch"))

    def _set_stage(self, *, is_reconstruction_stage: bool) -> None:
        self._is_reconstruction_stage = (
            is_reconstruction_stage or self.settings.variant == "rec-only"
        )
        self.first_stage.fill_(self._is_reconstruction_stage)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. After stage one, the frozen branch stays in evaluation mode."""
        super().train(mode)
        if self.branch is not None and not self._is_reconstruction_stage:
            self.branch.eval()
        return self

    def schedule(self, suggested: str) -> Schedule:
        """Select the preset of both branches and return SQRT's schedule."""
        schedule = super().schedule(suggested)
        preset = self.preset or suggested
        if self.branch is not None:
            self._branch_hooks.schedule(preset)
        return schedule

    def inputs(self) -> Any:
        """Return the reconstruction branch's `Inputs` or `Preparation`, which both branches use."""
        if self.branch is None:
            return None
        return get_trained_preparation(self.branch) or self._branch_hooks.inputs()

    def build(self, spec: DataSpec) -> None:
        """Create the layers of the branches that `variant` needs, and the pseudo-label buffer."""
        settings = self.settings
        if self.branch is None and spec.sentences and settings.intra_weight:
            raise InputError(
                f"intra_weight={settings.intra_weight} requires a reconstruction branch, but "
                "reconstruction=None. Set reconstruction='cpl' or intra_weight=0."
            )
        if self.branch is not None and not self._branch_is_trained:
            self._branch_hooks.hook.build(spec=spec)
            self.train(self.training)
        if settings.variant == "rec-only":
            return
        bin_count = settings.similarity_bins
        self.refiner = SimilarityRefiner(spec, bin_count) if bin_count else None
        if settings.variant == "rec-grounding":
            spec = attrs.evolve(spec, feature_width=self._branch_network.settings.width)
        self.grounding = GroundingBranch(settings, spec)
        if self.branch is not None and settings.intra_weight:
            self.pseudo_spans = torch.zeros(len(spec.sentences), 2)

    @property
    def _branch_network(self) -> Any:
        return self.get_submodule("branch.network")

    def arguments(self) -> dict[str, Any]:
        """Return the constructor keywords, including a registered branch's name and settings."""
        name = None if self.branch is None else _find_registered_name(self.branch)
        return super().arguments() | {
            "reconstruction": name,
            "reconstruction_settings": None if name is None else self._branch_hooks.arguments(),
        }

    def phases(self) -> list[Phase]:
        """Return the branch's phases, if it needs training, then the grounding phase."""
        settings, phases = self.settings, []
        needs_branch = self.pseudo_spans is not None or settings.variant == "rec-grounding"
        is_branch_trained_or_exported = self._branch_is_trained or self._is_exported
        if settings.variant == "rec-only" or (needs_branch and not is_branch_trained_or_exported):
            phases = [
                Phase(
                    branch_phase.updates,
                    _RECONSTRUCTION_PHASE_PREFIX + branch_phase.name,
                    branch_phase.length * settings.reconstruction_length,
                )
                for branch_phase in self._branch_hooks.phases()
            ]
        if settings.variant == "rec-only":
            return phases
        refiner_parameters = () if self.refiner is None else self.refiner.parameters()
        update = Update(
            [*self.grounding.parameters(), *refiner_parameters],
            learning_rate=settings.learning_rate,
        )
        return [*phases, Phase([update], _GROUNDING_PHASE_NAME)]

    def begin_phase(self, phase: str, batches: Iterable[Batch]) -> None:
        """Switch stages. Before the grounding phase, mine pseudo-labels for `batches`."""
        self._set_stage(is_reconstruction_stage=phase != _GROUNDING_PHASE_NAME)
        if self._is_reconstruction_stage:
            self._branch_hooks.hook.begin_phase(
                phase=phase.removeprefix(_RECONSTRUCTION_PHASE_PREFIX), batches=batches
            )
        elif self.pseudo_spans is not None:
            branch, settings = self._branch_hooks, self.settings
            for batch in batches:
                spans = mine_pseudo_spans(branch, batch, settings.hiding, settings.groups)
                self.pseudo_spans[batch.rows] = batch.warp.inverse().apply(spans)

    def proposals(self, batch: Batch) -> Proposals:
        """Return the branch's proposals in stage one, then K spans with (B, K) log scores."""
        if self._is_reconstruction_stage:
            return self._branch_hooks.proposals(batch)
        frames = batch.frames
        if self.settings.variant == "rec-grounding":
            with torch.no_grad():
                frames = self._branch_network.video_stack(self._branch_network.embed_frames(frames))
        output: GroundingOutput = self.grounding(batch, frames)
        spans = spans_from_centres(output.centers, output.widths)
        proposals = Proposals(spans, output.scores[..., functional.MATCHED_CHANNEL], cache=output)
        return proposals if self.refiner is None else self.refiner(batch, proposals)

    def loss(self, batch: Batch, proposals: Proposals, progress: Progress) -> dict[str, Tensor]:
        """Return the branch's loss in stage one, and the scalar terms of Eq. 18 in stage two.

        These are "diversity" (Eq. 9), "inter" (Eq. 16) and "intra" (Eq. 17), averaged over rows.
        They use the proposals before refinement. "similarity" is the refiner's loss.
        """
        if self._is_reconstruction_stage:
            branch_progress = attrs.evolve(
                progress, phase=progress.phase.removeprefix(_RECONSTRUCTION_PHASE_PREFIX)
            )
            return self._branch_hooks.loss(batch, proposals, branch_progress)
        settings = self.settings
        output: GroundingOutput = proposals.cache
        masks = create_gaussian_masks(
            output.centers, output.widths, PUBLISHED_MASK_LENGTH, sigma=settings.sigma
        )
        diversity_loss = compute_diversity_loss(masks, overlap=settings.overlap)
        terms = {"diversity": settings.diversity_weight * diversity_loss}
        if self.refiner is not None:
            terms["similarity"] = self.refiner.compute_loss(batch)
        if settings.inter_weight:
            negative_rows, has_negative = functional.sample_negative_sentences(batch)
            unmatched_output = self.grounding.predict_proposals(
                output.video, output.query.select_rows(negative_rows)
            )
            inter_loss = functional.compute_video_loss(output.scores, functional.MATCHED_CHANNEL)
            inter_loss = (
                inter_loss
                + functional.compute_video_loss(
                    unmatched_output.scores, functional.UNMATCHED_CHANNEL
                )
                * has_negative
            )
            terms["inter"] = settings.inter_weight * inter_loss
        if self.pseudo_spans is not None:
            target_spans, visible_fractions = batch.warp.crop(self.pseudo_spans[batch.rows])
            labels = functional.compute_pseudo_labels(
                spans_from_centres(output.centers, output.widths),
                target_spans,
                min_iou=settings.lowest_iou,
                max_iou=settings.highest_iou,
            )
            intra_loss = functional.compute_intra_sample_loss(
                output.scores[..., functional.MATCHED_CHANNEL], labels
            ) * (visible_fractions >= MIN_VISIBLE_FRACTION)
            terms["intra"] = settings.intra_weight * intra_loss
        return {name: term.mean() for name, term in terms.items()}

    def export(self) -> None:
        """Discard the pseudo-labels, and the reconstruction branch unless prediction uses it."""
        self.pseudo_spans, self._is_exported = None, True
        if self.settings.variant == "full":
            self.branch = None
        else:
            self._branch_hooks.hook.export()
        self._set_stage(is_reconstruction_stage=False)


def _restore_stage(model: SQRT, _: object) -> None:
    """Restore the stage from the `first_stage` buffer after `load_state_dict`."""
    model._set_stage(is_reconstruction_stage=bool(model.first_stage))


def _create_branch(
    reconstruction: str | nn.Module | Grounder | None, settings: Mapping[str, Any] | None
) -> nn.Module | None:
    if isinstance(reconstruction, str) and isinstance(settings, Mapping | None):
        reconstruction = load_extension("backbone", reconstruction)(**(settings or {}))
    elif settings is not None:
        raise InputError(
            f"reconstruction_settings={settings!r} is invalid with a reconstruction of type "
            f"{type(reconstruction).__name__}. Specify the branch by name, as in "
            "reconstruction='cpl', and pass a mapping such as {'width': 128}."
        )
    if reconstruction is None:
        return None
    dispatcher = HookDispatcher(
        copy.deepcopy(
            reconstruction.backbone if isinstance(reconstruction, Grounder) else reconstruction
        )
    )
    if not dispatcher.can_reconstruct:
        raise PluginError(
            f"reconstruction={type(dispatcher.backbone).__name__} has no reconstruction_loss hook, "
            "which SQRT requires. Use a backbone that implements it, such as CPL."
        )
    return dispatcher.backbone


def _find_registered_name(branch: nn.Module) -> str | None:
    """Return the lowercase class name of `branch` if it is registered under that name."""
    name = type(branch).__name__.lower()
    try:
        return name if load_extension("backbone", name) is type(branch) else None
    except PluginError:
        return None
