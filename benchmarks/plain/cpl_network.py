"""The network of CPL and CNM, computed as published, with the published parameter names."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class PlainAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, states, memory, key_mask, gaussian_mask, is_causal):
        """`key_mask` is False at padding. `gaussian_mask` weights the memory, or is None."""
        queries, keys, values = (
            functional.linear(source, weight, bias).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for source, weight, bias in zip(
                (states, memory, memory),
                self.in_proj_weight.chunk(3),
                self.in_proj_bias.chunk(3),
                strict=True,
            )
        )
        logits = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        if is_causal:
            logits = logits + logits.new_full(logits.shape[-2:], -math.inf).triu(1)
        attention = logits.masked_fill(~key_mask[:, None, None], -math.inf).softmax(dim=-1)
        if gaussian_mask is not None:
            attention = attention * (gaussian_mask[:, None, None] + 1e-10)
            attention = attention / attention.sum(dim=-1, keepdim=True)
        return self.out_proj((attention @ values).transpose(1, 2).flatten(2))


class PlainDecoderLayer(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.self_attn, self.encoder_attn = (
            PlainAttention(width, heads),
            PlainAttention(width, heads),
        )
        self.fc1, self.fc2 = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.final_layer_norm = nn.LayerNorm(width)

    def forward(self, states, key_mask, gaussian_mask, memory):
        attention_output = self.self_attn(states, states, key_mask, gaussian_mask, is_causal=True)
        states = self.self_attn_layer_norm(states + self.dropout(attention_output))
        if memory is not None:
            attention_output = self.encoder_attn(states, *memory, is_causal=False)
            states = self.encoder_attn_layer_norm(states + self.dropout(attention_output))
        return self.final_layer_norm(states + self.dropout(self.fc2(self.fc1(states).relu())))


class PlainDecoderStack(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.decoder_layers = nn.ModuleList(
            PlainDecoderLayer(width, heads, dropout) for _ in range(3)
        )

    def forward(self, states, key_mask, gaussian_mask=None, memory=None):
        for layer in self.decoder_layers:
            states = layer(states, key_mask, gaussian_mask, memory)
        return states


class PlainNetwork(nn.Module):
    """Subclasses add the span and vocabulary layers, whose published names differ."""

    def __init__(self, word_vectors, feature_width, width, dropout):
        super().__init__()
        self.register_buffer("word_vectors", word_vectors, persistent=False)
        self.dropout = nn.Dropout(dropout)
        self.frame_fc = nn.Linear(feature_width, width)
        self.word_fc = nn.Linear(word_vectors.shape[1], width)
        self.start_vec = nn.Parameter(torch.zeros(word_vectors.shape[1]))
        self.mask_vec = nn.Parameter(torch.zeros(word_vectors.shape[1]))
        stacks = {name: PlainDecoderStack(width, 4, dropout) for name in ("decoder1", "decoder2")}
        self.trans = nn.ModuleDict(stacks)

    def encode_inputs(self, frames, frame_mask, word_ids):
        """Run the proposal pass; return the last state and the frame and word embeddings."""
        frames = self.frame_fc(self.dropout(frames))
        start_token = self.start_vec.expand(len(word_ids), 1, -1)
        words = self.word_fc(
            self.dropout(torch.cat([start_token, self.word_vectors[word_ids]], dim=1))
        )
        word_mask = functional.pad(word_ids > 0, (1, 0), value=True)
        sentence = self.trans.decoder2(words + create_positional_encoding(words), word_mask)
        states = self.trans.decoder1(frames, frame_mask, memory=(sentence, word_mask, None))
        return states[:, -1], frames, words

    def mask_words(self, words, masked_words):
        masked_words = functional.pad(masked_words, (1, 0))[..., None]
        return torch.where(
            masked_words, self.word_fc(self.mask_vec), words
        ) + create_positional_encoding(words)

    def compute_errors(self, vocabulary_layer, frames, words, word_ids, masks):
        """Return (B, M) errors under (B, M, S) `masks`, or (B, 1) if `masks` is None."""
        batch_size, mask_count = len(frames), 1 if masks is None else masks.shape[1]
        frame_indices = torch.linspace(0, frames.shape[1] - 1, frames.shape[1] // 4).long()
        frames, words, word_ids = (
            tensor.repeat_interleave(mask_count, dim=0)
            for tensor in (frames[:, frame_indices], words, word_ids)
        )
        gaussian_masks = None if masks is None else masks.flatten(0, 1)
        frame_mask = frames.new_ones(frames.shape[:2], dtype=torch.bool)
        word_mask = functional.pad(word_ids > 0, (1, 0), value=True)
        video = self.trans.decoder1(frames, frame_mask, gaussian_masks)
        states = self.trans.decoder2(words, word_mask, memory=(video, frame_mask, gaussian_masks))
        losses = functional.cross_entropy(
            vocabulary_layer(states).flatten(0, 1),
            functional.pad(word_ids, (0, 1)).flatten(),
            label_smoothing=0.1,
            reduction="none",
        ).view_as(word_mask)
        return ((losses * word_mask).sum(dim=1) / word_mask.sum(dim=1)).view(batch_size, mask_count)


def create_positional_encoding(words):
    length, half_width = words.shape[1], words.shape[2] // 2
    frequencies = (torch.arange(half_width) * -(math.log(10000) / (half_width - 1))).exp()
    angles = torch.arange(length)[:, None] * frequencies
    encoding = torch.cat([angles.sin(), angles.cos()], dim=1)
    encoding[0] = 0
    return encoding.to(words)


def sample_masked_words(batch):
    """Sample a (B, L) mask of a third of each sentence's words, looping over rows."""
    masked_words = np.zeros(batch.word_ids.shape, dtype=bool)
    for row, (words, tags) in enumerate(zip(batch.words, batch.word_tags.tolist(), strict=True)):
        weights = np.exp([2 if 1 <= tag <= 4 else 1 for tag in tags[: len(words)]])
        masked_count = max(len(words) // 3, 1)
        masked_words[
            row, np.random.choice(len(words), masked_count, False, weights / weights.sum())
        ] = True
    return torch.from_numpy(masked_words).to(batch.word_ids.device)


def apply_optimizer_step(optimizer, loss):
    """Compute every gradient, clip the norm at 10, and step `optimizer`, as published."""
    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, 10)
    optimizer.step()
