"""A text encoder with known embeddings, and videos made of the scenes that it describes."""

import zlib

import numpy as np
import torch

from selftrain_backbones.match.text_encoder import TextEncoder

FEATURE_DIM = 256


def embed_text(text):
    """Return a unit vector that is nearly orthogonal to that of any other text."""
    vector = np.random.default_rng(zlib.crc32(text.encode())).standard_normal(FEATURE_DIM)
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def replace_text_encoder(monkeypatch):
    def encode(_encoder, sentences, _device):
        return torch.from_numpy(np.stack([embed_text(text) for text in sentences]))

    monkeypatch.setattr(TextEncoder, "__call__", encode)
    monkeypatch.setattr(TextEncoder, "load", lambda _encoder: None)


def create_frames(*scenes, seed=0):
    """Return noisy features of (sentence, row count) scenes, weakly aligned with each sentence."""
    rng = np.random.default_rng(seed)

    def sample_noise(*shape):
        return rng.standard_normal((*shape, FEATURE_DIM)) / FEATURE_DIM**0.5

    return np.concatenate(
        [
            0.6 * embed_text(sentence) + sample_noise() + 0.3 * sample_noise(row_count)
            for sentence, row_count in scenes
        ]
    ).astype(np.float32)
