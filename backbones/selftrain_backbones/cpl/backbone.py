"""The CPL backbone."""

import attrs
import torch
from torch import Tensor, nn

from selftrain import Batch, DataSpec, Progress, Proposals, spans_from_centres
from selftrain_backbones.cpl.settings import PRESETS, CPLSettings
from selftrain_backbones.layers import (
    ReconstructionBackbone,
    ReconstructionInputs,
    ReconstructionNetwork,
    SimilarityRefiner,
    SpanLayer,
    compute_diversity_loss,
    compute_padding_bias,
    compute_ranking_loss,
    create_gaussian_masks,
    create_negative_masks,
    rerank_by_vote,
)

_CONFIDENCE_TEMPERATURE = 0.5
_MIN_MASK_WEIGHT = 1e-7  # float32 resolution; 5.7 standard deviations from a mask's center


@attrs.frozen(eq=False)
class CPLCache:
    """Intermediate values that `CPL.proposals` passes to `CPL.loss`."""

    inputs: ReconstructionInputs
    centers: Tensor  # (B, K)
    widths: Tensor  # (B, K)
    masks: Tensor  # (B, K, S)
    errors: Tensor  # (B, K), detached


class CPL(ReconstructionBackbone[CPLSettings]):
    """Predicts K Gaussian masks and ranks them by the sentence's reconstruction error.

    Args:
        preset: "charades", "activitynet", "small", or None to let the trainer select one.
        **settings: Overrides of `CPLSettings`.

    Raises:
        InputError: If the preset or a setting is unknown or invalid.
    """

    presets = PRESETS
    supports_cuda_graphs = True

    def build(self, spec: DataSpec) -> None:
        """Create the network, span head, summary token and refiner for the dimensions in `spec`."""
        settings, by_content = self.settings, self.settings.locate_by_content
        self.network = ReconstructionNetwork(settings, spec, _MIN_MASK_WEIGHT)
        self.span_layer = SpanLayer(settings.width, settings.proposals, by_content=by_content)
        if not by_content:
            self.summary_vector = nn.Parameter(torch.zeros(spec.feature_width))
        bin_count = settings.similarity_bins
        self.refiner = SimilarityRefiner(spec, bin_count) if bin_count else None

    def create_masks(self, centers: Tensor, widths: Tensor) -> Tensor:
        """Convert (B, K) centers and widths to (B, K, S) Gaussian masks."""
        settings = self.settings
        return create_gaussian_masks(centers, widths, settings.mask_length, sigma=settings.sigma)

    def proposals(self, batch: Batch) -> Proposals:
        """Return (B, K, 2) spans with (B, K) scores -E, then apply the refiner and the vote."""
        network = self.network
        frames, words = network.embed_frames(batch.frames), network.embed_words(batch)
        centers, widths = self.span_layer.predict_centers_and_widths(
            self.encode_video(batch, frames, words)
        )
        masks = self.create_masks(centers, widths)
        inputs = network.prepare_inputs(
            batch, network.subsample_frames(frames), words, self.select_masked_words(batch)
        )
        # `loss` recomputes only the lowest-error proposal with gradients.
        with torch.no_grad():
            errors = network.compute_errors(inputs, masks)
        # Confidence: sigmoid of the reconstruction error's margin below the mean over proposals.
        margins = errors.mean(dim=1, keepdim=True) - errors
        confidence = (margins / _CONFIDENCE_TEMPERATURE).sigmoid()
        cache = CPLCache(inputs, centers, widths, masks, errors)
        spans = spans_from_centres(centers, widths)
        proposals = Proposals(spans, -errors, confidence=confidence, cache=cache)
        if self.refiner is not None:
            proposals = self.refiner(batch, proposals)
        if self.settings.vote == "none":
            return proposals
        scores = rerank_by_vote(
            proposals.spans.detach(), proposals.scores, weighted=self.settings.vote == "weighted"
        )
        return attrs.evolve(proposals, scores=scores)

    def encode_video(self, batch: Batch, frames: Tensor, words: Tensor) -> Tensor:
        """Run the proposal pass with CPL's summary token, which is excluded from attention keys.

        Args:
            batch: Provides the word padding mask.
            frames: (B, T, d) embedded frames.
            words: (B, L + 1, d) embedded words.

        Returns:
            The summary token's (B, 1, d) state, or (B, T, d) states with `locate_by_content`.
        """
        if self.settings.locate_by_content:
            return self.network.encode_video(batch, frames, words)
        batch_size, frame_count, _ = frames.shape
        summary_token = self.network.embed_frames(self.summary_vector.expand(batch_size, 1, -1))
        summary_bias = compute_padding_bias(
            torch.arange(frame_count + 1, device=frames.device) < frame_count
        )
        return self.network.encode_video(
            batch, torch.cat([frames, summary_token], dim=1), words, summary_bias
        )

    def loss(self, batch: Batch, proposals: Proposals, progress: Progress) -> dict[str, Tensor]:
        """Return the scalar loss terms, where E* is the lowest error among the proposals.

        "reconstruction" is (E* + E(whole)) / 2. "ranking" is α₁ times the margin losses of E*
        against the whole video and both negatives. "diversity" is α₂ times the diversity loss.
        "similarity" is the refiner's loss. The other terms use the proposals before refinement.
        """
        settings = self.settings
        cache: CPLCache = proposals.cache
        best_indices = cache.errors.argmin(dim=1, keepdim=True)
        centers = cache.centers.gather(1, best_indices)
        widths = cache.widths.gather(1, best_indices)
        gap_fraction = min(progress.fraction, 1) ** settings.gamma / 2
        negative_masks = create_negative_masks(
            centers, widths, settings.mask_length, gap_fraction=gap_fraction, sigma=settings.sigma
        )
        best_mask = self.create_masks(centers, widths)
        masks = torch.cat([best_mask, torch.ones_like(best_mask), negative_masks], dim=1)
        errors = self.network.compute_errors(cache.inputs, masks)
        best_errors, full_video_errors, negative_errors = errors.split([1, 1, 2], dim=1)
        ranking_loss = compute_ranking_loss(
            best_errors, full_video_errors, margin=settings.whole_margin
        ).mean()
        ranking_loss += (
            compute_ranking_loss(best_errors, negative_errors, margin=settings.negative_margin)
            .sum(dim=1)
            .mean()
        )
        diversity_loss = compute_diversity_loss(cache.masks, overlap=settings.overlap).mean()
        terms = {
            "reconstruction": (best_errors + full_video_errors).mean() / 2,
            "ranking": settings.ranking_weight * ranking_loss,
            "diversity": settings.diversity_weight * diversity_loss,
        }
        if self.refiner is not None:
            terms["similarity"] = self.refiner.compute_loss(batch)
        return terms
