"""CNM as published, with the Charades-STA settings: two full forward and backward passes."""

import torch
from torch import nn

from benchmarks.plain.cpl_network import PlainNetwork, apply_optimizer_step, sample_masked_words


class PlainCNM(PlainNetwork):
    def __init__(self, word_vectors, feature_width=1024, width=256, dropout=0.1):
        super().__init__(word_vectors, feature_width, width, dropout)
        self.fc_mask_gen = nn.Linear(width, 2)
        self.fc_rec = nn.Linear(width, len(word_vectors))

    def forward(self, batch, masked_words):
        last_state, frames, words = self.encode_inputs(
            batch.frames, batch.frame_mask, batch.word_ids
        )
        centers, widths = self.fc_mask_gen(last_state).sigmoid().chunk(2, dim=1)
        widths, words = 0.45 * widths, self.mask_words(words, masked_words)
        times = torch.linspace(0, 1, frames.shape[1] // 4, device=frames.device)
        gaussian_mask = (-5.5 * (times - centers) ** 2 / widths.clamp(min=0.1) ** 2).exp()[:, None]
        proposal_errors, full_video_errors, complement_errors = (
            self.compute_errors(self.fc_rec, frames, words, batch.word_ids, masks)
            for masks in (gaussian_mask, None, 1 - gaussian_mask)
        )
        ranking_losses = (proposal_errors - full_video_errors + 0.1).relu() + (
            proposal_errors - complement_errors + 0.15
        ).relu()
        return {
            "centres": centers,
            "widths": widths,
            "masks": gaussian_mask,
            "error_proposals": proposal_errors,
            "error_whole": full_video_errors,
            "error_complement": complement_errors,
            "loss_reconstruction": (proposal_errors + full_video_errors).mean(),
            "loss_ranking": ranking_losses.mean(),
        }

    def get_parameters_by_loss(self):
        """Map each loss name to the parameters that it trains."""
        network_parameters = [
            parameter for name, parameter in self.named_parameters() if "fc_mask_gen" not in name
        ]
        return {
            "loss_reconstruction": network_parameters,
            "loss_ranking": list(self.fc_mask_gen.parameters()),
        }

    def create_step_fn(self):
        """Return a function that applies both updates to a batch."""
        optimizers = {
            loss_name: torch.optim.Adam(parameters, lr=4e-4)
            for loss_name, parameters in self.get_parameters_by_loss().items()
        }

        def run_step(batch):
            for loss_name, optimizer in optimizers.items():
                apply_optimizer_step(optimizer, self(batch, sample_masked_words(batch))[loss_name])

        return run_step
