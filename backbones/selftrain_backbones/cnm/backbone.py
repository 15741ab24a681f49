"""The CNM backbone."""

import attrs
import torch
from torch import Tensor, nn

from selftrain import Batch, DataSpec, Phase, Progress, Proposals, span_widths, spans_from_centres
from selftrain_backbones.cnm.settings import PRESETS, CNMSettings
from selftrain_backbones.layers import (
    ReconstructionBackbone,
    ReconstructionInputs,
    ReconstructionNetwork,
    SimilarityRefiner,
    SpanLayer,
    compute_bin_centers,
    compute_frame_times,
    compute_ranking_loss,
)

_RANKING_UPDATE_NAME = "ranking"
_RELATIVE_PROBE_WIDTH = 1.25  # relative to the probe spacing, so that adjacent probes overlap
_PROBE_LOGIT_SCALE = 2.0  # a near-uniform prior would bias the center toward 0.5


@attrs.frozen(eq=False)
class CNMCache:
    """Intermediate values that `CNM.proposals` passes to `CNM.loss`."""

    inputs: ReconstructionInputs
    centers: Tensor  # (B, 1)
    widths: Tensor  # (B, 1)
    masks: Tensor  # (B, 1, S)


class CNM(ReconstructionBackbone[CNMSettings]):
    """Predicts one Gaussian mask, contrasted with its complement and with the whole video.

    Args:
        preset: "charades", "activitynet", "small", or None to let the trainer select one.
        **settings: Overrides of `CNMSettings`.

    Raises:
        InputError: If the preset or a setting is unknown or invalid.
    """

    presets = PRESETS
    supports_cuda_graphs = True

    def build(self, spec: DataSpec) -> None:
        """Create the network, the span head and the refiner for the dimensions in `spec`."""
        self.network = ReconstructionNetwork(self.settings, spec)
        self.span_layer = SpanLayer(
            self.settings.width, 1, by_content=self.settings.locate_by_content
        )
        bin_count = self.settings.similarity_bins
        self.refiner = SimilarityRefiner(spec, bin_count) if bin_count else None

    def phases(self) -> list[Phase]:
        """Return one phase with two updates: one of the network and one of the span layer."""
        # Both updates get the consistency loss, since the span layer alone cannot fit the
        # pseudo-labels. Eq. 6 trains only the span layer, like CNM's ranking loss, so that the
        # network cannot minimize it by raising the negatives' errors.
        refiner_parameters = () if self.refiner is None else self.refiner.parameters()
        reconstruction_update = self.create_update(
            [*self.network.parameters(), *refiner_parameters],
            name="reconstruction",
            engine_terms=("consistency", "reconstruction"),
        )
        ranking_update = self.create_update(
            self.span_layer.parameters(),
            name=_RANKING_UPDATE_NAME,
            engine_terms=("consistency", "rank"),
        )
        return [Phase([reconstruction_update, ranking_update])]

    def create_masks(self, centers: Tensor, widths: Tensor) -> Tensor:
        """Convert (B, K) centers and widths to (B, K, S) masks exp(-α (t - c)² / max(w, 0.1)²)."""
        offsets = compute_frame_times(self.settings.mask_length, centers) - centers[..., None]
        exponents = (offsets / widths.clamp(min=0.1)[..., None]).square()
        return (-self.settings.sharpness * exponents).exp()

    def proposals(self, batch: Batch) -> Proposals:
        """Return a (B, 1, 2) span and its (B, 1) score.

        The score is the log-likelihood ratio of the sentence under the mask and its complement. It
        is 0 in training mode and with `judge=False`.
        """
        network = self.network
        frames, words = network.embed_frames(batch.frames), network.embed_words(batch)
        inputs = network.prepare_inputs(
            batch, network.subsample_frames(frames), words, self.select_masked_words(batch)
        )
        attention_prior = self._compute_probe_prior(batch, inputs) if self.settings.probes else None
        centers, widths = self.span_layer.predict_centers_and_widths(
            network.encode_video(batch, frames, words), attention_prior
        )
        widths = widths * self.settings.max_width
        cache = CNMCache(inputs, centers, widths, self.create_masks(centers, widths))
        spans, scores, mask = (
            spans_from_centres(centers, widths),
            torch.zeros_like(centers),
            cache.masks,
        )
        if self.refiner is not None:
            spans = self.refiner(batch, Proposals(spans, scores)).spans
            mask = self.create_masks(spans.mean(dim=2), span_widths(spans))
        if self.training or not self.settings.judge:
            return Proposals(spans, scores, cache=cache)
        mask_errors, complement_errors = self._compute_mask_and_complement_errors(inputs, mask)
        log_odds = _compute_log_likelihoods(batch, mask_errors - complement_errors)
        return Proposals(spans, log_odds, confidence=log_odds.sigmoid(), cache=cache)

    @torch.no_grad()
    def _compute_probe_prior(self, batch: Batch, inputs: ReconstructionInputs) -> Tensor:
        """Return (B, T, 1) logits, interpolated from the log-likelihoods of evenly spaced masks."""
        probe_count = self.settings.probes
        centers = compute_bin_centers(probe_count, batch.frames).expand(len(batch), -1)
        masks = self.create_masks(
            centers, torch.full_like(centers, _RELATIVE_PROBE_WIDTH / probe_count)
        )
        logits = _PROBE_LOGIT_SCALE * _compute_log_likelihoods(
            batch, self.network.compute_errors(inputs, masks)
        )
        frame_logits: Tensor = nn.functional.interpolate(
            logits[:, None], size=batch.frames.shape[1], mode="linear"
        )
        return frame_logits.mT

    def _compute_mask_and_complement_errors(
        self, inputs: ReconstructionInputs, mask: Tensor
    ) -> tuple[Tensor, ...]:
        """Return E(m) and E(1 - m), each (B, 1)."""
        masks = torch.cat([mask, 1 - mask], dim=1)
        return self.network.compute_errors(inputs, masks).chunk(2, dim=1)

    def loss(self, batch: Batch, proposals: Proposals, progress: Progress) -> dict[str, Tensor]:
        """Return the scalar loss terms of the update `progress.update`.

        "reconstruction" is E(m) + E(whole). "ranking" is the sum of the margin losses of E(m)
        against E(whole) and E(1 - m). m is the mask before refinement. "similarity" is the
        refiner's loss.
        """
        settings, compute_errors = self.settings, self.network.compute_errors
        cache: CNMCache = proposals.cache
        inputs, mask, full_video_mask = cache.inputs, cache.masks, torch.ones_like(cache.masks)
        if progress.update != _RANKING_UPDATE_NAME:
            errors = compute_errors(inputs, torch.cat([mask, full_video_mask], dim=1))
            terms = {"reconstruction": errors.sum(dim=1).mean()}
            if self.refiner is not None:
                terms["similarity"] = self.refiner.compute_loss(batch)
            return terms
        with torch.no_grad():  # the whole video's error does not depend on the span
            full_video_errors = compute_errors(inputs, full_video_mask)
        mask_errors, complement_errors = self._compute_mask_and_complement_errors(inputs, mask)
        full_video_loss = compute_ranking_loss(
            mask_errors, full_video_errors, margin=settings.whole_margin
        )
        complement_loss = compute_ranking_loss(
            mask_errors, complement_errors, margin=settings.negative_margin
        )
        return {"ranking": (full_video_loss + complement_loss).mean()}


def _compute_log_likelihoods(batch: Batch, errors: Tensor) -> Tensor:
    """Convert (B, M) per-token errors to sentence log-likelihoods, including the end token."""
    return -errors * (batch.word_mask.sum(dim=1, keepdim=True) + 1)
