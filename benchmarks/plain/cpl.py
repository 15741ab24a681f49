"""CPL as published, with the Charades-STA settings: 25 reconstructions, each with gradients."""

import torch
from torch import nn

from benchmarks.plain.cpl_network import PlainNetwork, apply_optimizer_step, sample_masked_words


def create_gaussian_masks(centers, widths, mask_length, sigma):
    times = torch.linspace(0, 1, mask_length, device=centers.device)
    standard_deviations = widths.clamp(min=0.01)[..., None] / sigma
    # Normalize in log space, since the exponential would underflow on a coarse grid.
    exponents = -((times - centers[..., None]) ** 2) / (2 * standard_deviations**2)
    return (exponents - exponents.amax(dim=-1, keepdim=True)).exp()


class PlainCPL(PlainNetwork):
    def __init__(self, word_vectors, feature_width=1024, width=256, dropout=0.1):
        super().__init__(word_vectors, feature_width, width, dropout)
        self.pred_vec = nn.Parameter(torch.zeros(feature_width))
        self.fc_gauss = nn.Linear(width, 16)
        self.fc_comp = nn.Linear(width, len(word_vectors))

    def forward(
        self, batch, masked_words, progress=1.0, mask_names=("proposals", "left", "right", "whole")
    ):
        """Run the published forward pass, which is the same for training and prediction."""
        frames = torch.cat([batch.frames, self.pred_vec.expand(len(batch), 1, -1)], dim=1)
        frame_mask = nn.functional.pad(batch.frame_mask, (0, 1))
        last_state, frames, words = self.encode_inputs(frames, frame_mask, batch.word_ids)
        centers, widths = self.fc_gauss(last_state).sigmoid().view(len(batch), 8, 2).unbind(dim=-1)
        frames, words, mask_length = (
            frames[:, :-1],
            self.mask_words(words, masked_words),
            batch.frames.shape[1] // 4,
        )
        gap_fraction = min(progress, 1) ** 0.5 / 2
        left_gaps = gap_fraction * (centers - widths / 2).clamp(min=0)
        right_gaps = gap_fraction * (1 - centers - widths / 2).clamp(min=0)
        masks = {
            "proposals": create_gaussian_masks(centers, widths, mask_length, 9),
            "left": create_gaussian_masks(left_gaps, left_gaps, mask_length, 4.5),
            "right": create_gaussian_masks(1 - right_gaps, right_gaps, mask_length, 4.5),
            "whole": None,
        }
        errors = {
            f"error_{name}": self.compute_errors(self.fc_comp, frames, words, batch.word_ids, mask)
            for name, mask in masks.items()
            if name in mask_names
        }
        return {"centres": centers, "widths": widths, "masks": masks["proposals"], **errors}

    def compute_losses(self, outputs):
        best_errors, best_indices = outputs["error_proposals"].min(dim=1, keepdim=True)
        ranking_losses = (best_errors - outputs["error_whole"] + 0.1).relu()
        for negative_name in ("error_left", "error_right"):
            ranking_losses = (
                ranking_losses
                + (best_errors - outputs[negative_name].gather(1, best_indices) + 0.15).relu()
            )
        normalized_masks = outputs["masks"] / outputs["masks"].sum(dim=-1, keepdim=True)
        residuals = normalized_masks @ normalized_masks.mT - 0.146 * torch.eye(
            8, device=normalized_masks.device
        )
        loss_terms = {
            "loss_reconstruction": (best_errors + outputs["error_whole"]).mean() / 2,
            "loss_ranking": ranking_losses.mean(),
            "loss_diversity": residuals.square().sum(dim=(1, 2)).mean(),
        }
        total_loss = (
            loss_terms["loss_reconstruction"]
            + loss_terms["loss_ranking"]
            + 5 * loss_terms["loss_diversity"]
        )
        return {**loss_terms, "loss": total_loss}

    def create_step_fn(self):
        """Return a function that runs one training step on a batch."""
        optimizer = torch.optim.Adam(self.parameters(), lr=4e-4)
        return lambda batch: apply_optimizer_step(
            optimizer, self.compute_losses(self(batch, sample_masked_words(batch)))["loss"]
        )

    @torch.no_grad()
    def predict(self, batch, **options):
        """Return (B, 8, 2) spans in order of increasing reconstruction error."""
        outputs = self(batch, sample_masked_words(batch), **options)
        sorted_indices = outputs["error_proposals"].argsort(dim=1)
        centers, widths = (
            outputs["centres"].gather(1, sorted_indices),
            outputs["widths"].gather(1, sorted_indices),
        )
        return torch.stack([centers - widths / 2, centers + widths / 2], dim=-1).clamp(0, 1)
