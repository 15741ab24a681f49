"""SQRT's second stage as the paper describes it: torch's own transformer, and mining at every step.

It copies the weights of a `GroundingBranch`. The negative is the adjacent row's sentence.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.plain.cpl import create_gaussian_masks
from benchmarks.plain.cpl_network import (
    apply_optimizer_step,
    create_positional_encoding,
    sample_masked_words,
)
from selftrain import span_iou, spans_from_centres


def convert_decoder_layer(source_layer, settings):
    has_cross_attention = hasattr(source_layer, "cross_attention")
    layer_class = nn.TransformerDecoderLayer if has_cross_attention else nn.TransformerEncoderLayer
    layer = layer_class(
        settings.width, settings.heads, 2 * settings.width, settings.dropout, batch_first=True
    )
    layer.dropout = nn.Identity()  # the source has no feed-forward or attention dropout
    attentions = [(layer.self_attn, source_layer.self_attention)]
    module_pairs = [(layer.linear1, source_layer.expand), (layer.linear2, source_layer.contract)]
    module_pairs += [
        (layer.norm1, source_layer.self_norm),
        (layer.norm3 if has_cross_attention else layer.norm2, source_layer.final_norm),
    ]
    if has_cross_attention:
        attentions.append((layer.multihead_attn, source_layer.cross_attention))
        module_pairs.append((layer.norm2, source_layer.cross_norm))
    for attention, source in attentions:
        attention.dropout = 0.0
        attention.in_proj_weight.data.copy_(source.project.weight)
        attention.in_proj_bias.data.copy_(source.project.bias)
        module_pairs.append((attention.out_proj, source.output))
    for target, source in module_pairs:
        target.load_state_dict(source.state_dict())
    return layer


def convert_linear(source_layer):
    layer = nn.Linear(
        source_layer.in_features, source_layer.out_features, bias=source_layer.bias is not None
    )
    layer.load_state_dict(source_layer.state_dict())
    return layer


class PlainGrounding(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.settings = settings = branch.settings
        self.dropout, self.word_scale = nn.Dropout(settings.dropout), branch.word_scale
        for name in ("embedding", "query_token", "video_token", "span_layer", "interaction"):
            setattr(self, name, copy.deepcopy(getattr(branch, name)))
        self.word_layer, self.frame_layer = map(
            convert_linear, (branch.word_layer, branch.frame_layer)
        )
        self.encoder, self.decoder = (
            nn.ModuleList(convert_decoder_layer(layer, settings) for layer in stack.layers)
            for stack in (branch.encoder, branch.decoder)
        )
        self.classifier, self.ranker = (
            nn.Sequential(convert_linear(hidden_layer), nn.ReLU(), convert_linear(output_layer))
            for hidden_layer, _, output_layer in (branch.classifier, branch.ranker)
        )

    def forward(self, frames, word_ids):
        """Return (B, K) centers and widths, and the (B, K, 2) scores s."""
        batch_size, frame_count, _ = frames.shape
        words = self.word_layer(self.dropout(self.embedding(word_ids) * self.word_scale))
        words = torch.cat([self.query_token.expand(batch_size, 1, -1), words], dim=1)
        words, padding_mask = (
            words + create_positional_encoding(words),
            F.pad(word_ids == 0, (1, 0)),
        )
        for layer in self.encoder:
            words = layer(words, src_key_padding_mask=padding_mask)
        video = self.frame_layer(self.dropout(frames))
        video = torch.cat([video, self.video_token.expand(batch_size, 1, -1)], dim=1)
        for layer in self.decoder:
            video = layer(video, words, memory_key_padding_mask=padding_mask)
        centers_and_widths = self.span_layer(video[:, -1]).sigmoid().view(batch_size, -1, 2)
        centers, widths = centers_and_widths.unbind(dim=2)
        times = (torch.arange(frame_count, device=frames.device) + 0.5) / frame_count
        standard_deviations = widths[..., None] / self.settings.sigma
        masks = (-((times - centers[..., None]) ** 2) / (2 * standard_deviations**2)).exp()
        proposal_features = masks / masks.sum(dim=2, keepdim=True) @ video[:, :-1]
        proposal_layer, query_layer, product_layer = self.interaction.children()
        enhanced_features = torch.cat(
            [
                product_layer(proposal_layer(proposal_features) * query_layer(words[:, :1])),
                centers_and_widths,
            ],
            dim=2,
        )
        scores = self.classifier(enhanced_features).softmax(dim=2) * self.ranker(
            enhanced_features
        ).softmax(dim=1)
        return centers, widths, scores

    def compute_loss(self, batch, pseudo_spans):
        centers, widths, scores = self(batch.frames, batch.word_ids)
        *_, negative_scores = self(batch.frames, batch.word_ids.roll(1, 0))
        inter_loss = -scores[..., 0].sum(dim=1).log() - negative_scores[..., 1].sum(dim=1).log()
        ious = span_iou(spans_from_centres(centers, widths).detach(), pseudo_spans[:, None])
        labels = ((ious - 0.3) / 0.4).clamp(0, 1)
        intra_loss = F.binary_cross_entropy(scores[..., 0], labels, reduction="none").sum(dim=1)
        masks = create_gaussian_masks(centers, widths, 50, self.settings.sigma)
        normalized_masks = masks / masks.sum(dim=2, keepdim=True)
        target_overlap = self.settings.overlap * torch.eye(
            normalized_masks.shape[1], device=normalized_masks.device
        )
        return (
            inter_loss
            + intra_loss
            + (normalized_masks @ normalized_masks.mT - target_overlap).square().sum(dim=(1, 2))
        ).mean()

    def create_step_fn(self, cpl):
        """Return a function that mines pseudo-labels with `cpl` and runs one training step."""
        optimizer, cpl = torch.optim.Adam(self.parameters(), lr=1e-4), cpl.eval()
        return lambda batch: apply_optimizer_step(
            optimizer, self.compute_loss(batch, mine_pseudo_spans(cpl, batch, mask_count=3))
        )


@torch.no_grad()
def mine_pseudo_spans(cpl, batch, mask_count):
    """Return (B, 2) pseudo-labels from a frozen `PlainCPL`, with K reconstructions per mask."""
    frames = torch.cat([batch.frames, cpl.pred_vec.expand(len(batch), 1, -1)], dim=1)
    last_state, frames, words = cpl.encode_inputs(
        frames, F.pad(batch.frame_mask, (0, 1)), batch.word_ids
    )
    centers, widths = cpl.fc_gauss(last_state).sigmoid().view(len(batch), -1, 2).unbind(dim=2)
    masks = create_gaussian_masks(centers, widths, batch.frames.shape[1] // 4, 9)
    masked_sentences = [
        cpl.mask_words(words, sample_masked_words(batch)) for _ in range(mask_count)
    ]
    errors = torch.stack(
        [
            cpl.compute_errors(cpl.fc_comp, frames[:, :-1], sentence, batch.word_ids, masks)
            for sentence in masked_sentences
        ]
    )
    row_indices = torch.arange(len(batch), device=errors.device)
    best_indices = errors[errors.softmax(dim=2).var(dim=2).argmax(dim=0), row_indices].argmin(dim=1)
    return spans_from_centres(centers, widths)[row_indices, best_indices]
