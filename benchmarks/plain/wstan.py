"""WSTAN as published, with dense maps and standard layers: the baseline for speed and tests.

It copies the weights of a `WSTAN`. Every video must have the same number of sentences, on
consecutive rows, so there is no padding. Negatives come from the adjacent video.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.plain.cpl_network import apply_optimizer_step


class PlainStack(nn.Module):
    """Dense convolutions over the full square map, with all padding in the first layer."""

    def __init__(self, stack):
        super().__init__()
        self.layers = nn.ModuleList()
        for layer in stack.layers:
            tap_count, channel_count, _ = layer.weight.shape
            kernel_size = round(tap_count**0.5)
            padding = 0 if self.layers else len(stack.layers) * (kernel_size - 1) // 2
            conv = nn.Conv2d(channel_count, channel_count, kernel_size, padding=padding)
            conv.weight.data = convert_to_conv_weight(layer.weight.detach())
            conv.bias.data = layer.bias.detach().clone()
            self.layers.append(conv)

    def forward(self, maps, mask):
        """Apply the layers to (M, C, N, N) `maps` with a (1, 1, N, N) `mask`."""
        for conv in self.layers:
            valid_tap_counts = F.conv2d(
                mask, mask.new_ones(1, 1, *conv.kernel_size), padding=conv.padding
            )
            valid_tap_counts = valid_tap_counts.round()
            mask = (valid_tap_counts > 0).to(maps.dtype)
            maps = conv(maps).relu() * (mask / valid_tap_counts.clamp(min=1))
        return maps


def convert_to_conv_weight(weight):
    """Convert a (κ², out, in) weight to (out, in, κ, κ)."""
    return (
        weight.permute(1, 2, 0)
        .unflatten(2, (round(len(weight) ** 0.5), -1))
        .clone(memory_format=torch.contiguous_format)
    )


class PlainWSTAN(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.settings = backbone.settings
        self.frame_layer = nn.Linear(backbone.frame_layer.in_features, self.settings.width)
        self.frame_layer.load_state_dict(backbone.frame_layer.state_dict())
        for name in ("moment_layer", "words", "lstm", "sentence_layer"):
            setattr(self, name, copy.deepcopy(getattr(backbone, name)))
        self.chain = copy.deepcopy(backbone.candidates.chain)
        self.stack = PlainStack(backbone.stack)
        self.alignment_head = copy.deepcopy(backbone.alignment_head)
        self.complementary_head = copy.deepcopy(backbone.alignment_head)
        if backbone.head_difference is not None:
            self.complementary_head.weight.data += backbone.head_difference.data[:-1]
            self.complementary_head.bias.data += backbone.head_difference.data[-1]

    def compute_video_maps(self, frames):
        """Return (V, C, N, N) maps and each candidate's first and last clip index."""
        clip_count = self.settings.clips
        activations = self.frame_layer(frames).relu().transpose(1, 2)
        activations = F.avg_pool1d(activations, self.settings.frames_per_clip)
        maps = activations.new_zeros(*activations.shape[:2], clip_count, clip_count)
        first_clips, last_clips, candidate_length, stride = [], [], 0, 1
        for conv in self.chain:
            activations = conv(activations)
            stride *= conv.stride[0]
            candidate_length += stride
            starts = stride * torch.arange(activations.shape[2], device=frames.device)
            maps[:, :, starts, starts + candidate_length - 1] = activations
            first_clips.append(starts)
            last_clips.append(starts + candidate_length - 1)
        return maps, torch.cat(first_clips), torch.cat(last_clips)

    def compute_logits(self, maps, sentences, first_clips, last_clips):
        """Return (V, S, K) logits a and z for (V, C, N, N) `maps` and (V, S, C) `sentences`."""
        mask = maps.new_zeros(1, 1, *maps.shape[2:])
        mask[..., first_clips, last_clips] = 1
        projected_maps = F.conv2d(
            maps, self.moment_layer.weight[..., None, None], self.moment_layer.bias
        )
        fused_maps = F.normalize(projected_maps[:, None] * sentences[..., None, None], dim=2) * mask
        candidate_features = self.stack(fused_maps.flatten(0, 1), mask)[
            :, :, first_clips, last_clips
        ].transpose(1, 2)
        return [
            head(candidate_features)[..., 0].unflatten(0, sentences.shape[:2])
            for head in (self.alignment_head, self.complementary_head)
        ]

    def compute_loss(self, batch, paragraph_length):
        """Return the total loss on complete paragraphs, summed over videos."""
        maps, first_clips, last_clips = self.compute_video_maps(batch.frames[::paragraph_length])
        outputs = self.lstm(self.words(batch.word_ids))[0]
        last_word_states = outputs[torch.arange(len(batch)), batch.word_mask.sum(dim=1) - 1]
        sentences = self.sentence_layer(last_word_states).unflatten(0, (len(maps), -1))

        def compute_match_probability(logits):
            return logits.mean(dim=1).sigmoid().mean(dim=1)

        def compute_refinement_loss(logits, source_logits):
            best_logits, best_indices = source_logits.detach().max(dim=2, keepdim=True)
            intersection = (
                torch.minimum(last_clips, last_clips[best_indices])
                + 1
                - torch.maximum(first_clips, first_clips[best_indices])
            )
            union = (
                torch.maximum(last_clips, last_clips[best_indices])
                + 1
                - torch.minimum(first_clips, first_clips[best_indices])
            )
            labels = ((intersection.to(logits.dtype) / union - 0.5) / 0.5).clamp(0, 1)
            cross_entropies = F.binary_cross_entropy(logits.sigmoid(), labels, reduction="none")
            return (best_logits.sigmoid() * cross_entropies).mean(dim=2).sum()

        alignment_logits, complementary_logits = self.compute_logits(
            maps, sentences, first_clips, last_clips
        )
        negative_video_logits, _ = self.compute_logits(
            maps.roll(1, 0), sentences, first_clips, last_clips
        )
        # The published code runs this pass on Charades-STA too, and then discards it.
        negative_paragraph_logits, _ = self.compute_logits(
            maps, sentences.roll(1, 0), first_clips, last_clips
        )
        self_discriminating_weight = self.settings.self_discriminating
        loss = -(
            compute_match_probability(alignment_logits).log()
            + (1 - compute_match_probability(negative_video_logits)).log()
        ).sum() + self_discriminating_weight * compute_refinement_loss(
            alignment_logits, alignment_logits
        )
        if self.settings.negative_paragraph:
            loss = loss - (1 - compute_match_probability(negative_paragraph_logits)).log().sum()
        if self.settings.complementary:
            loss = (
                loss
                + compute_refinement_loss(complementary_logits, alignment_logits)
                + self_discriminating_weight
                * compute_refinement_loss(complementary_logits, complementary_logits)
            )
        return loss

    def create_step_fn(self):
        """Return a function that runs one training step on a batch with one sentence per video."""
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-4)
        return lambda batch: apply_optimizer_step(optimizer, self.compute_loss(batch, 1))
