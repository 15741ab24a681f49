"""Synthetic batches, for tests and benchmarks that need no files."""

import torch

from selftrain import Batch, Warp


def create_batch(frames, word_ids, *, frame_counts=None, videos=None, word_tags=None):
    """Return a batch of (B, T, D) `frames`, zeroed past `frame_counts`, and (B, L) `word_ids`."""
    batch_size, max_frame_count, _ = frames.shape
    row_frame_counts = (
        torch.full((batch_size,), max_frame_count)
        if frame_counts is None
        else torch.as_tensor(frame_counts)
    )
    frame_mask = torch.arange(max_frame_count) < row_frame_counts[:, None]
    words = tuple(tuple(f"w{word_id}" for word_id in row if word_id) for row in word_ids.tolist())
    return Batch(
        rows=torch.arange(batch_size),
        videos=torch.arange(batch_size) if videos is None else torch.as_tensor(videos),
        frames=frames * frame_mask[..., None],
        frame_mask=frame_mask,
        word_ids=word_ids,
        word_tags=(word_ids > 0).long() if word_tags is None else word_tags,
        words=words,
        text=tuple(map(" ".join, words)),
        warp=Warp.identity(batch_size),
    )


def create_random_batch(
    batch_size=4,
    frame_count=16,
    feature_dim=8,
    word_count=6,
    vocabulary_size=20,
    seed=0,
    **batch_options,
):
    """Return a seeded batch of standard normal frames and uniformly sampled word ids."""
    generator = torch.Generator().manual_seed(seed)
    return create_batch(
        torch.randn(batch_size, frame_count, feature_dim, generator=generator),
        torch.randint(1, vocabulary_size, (batch_size, word_count), generator=generator),
        **batch_options,
    )
