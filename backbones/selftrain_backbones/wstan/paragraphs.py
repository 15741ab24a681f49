"""Paragraph grouping and negative sampling with static tensor shapes."""

import torch
from torch import Tensor


class ParagraphIndex:
    """Groups the rows of a batch by their (B,) video indices.

    Attributes:
        same_video: (B, B) True where two rows share a video.
        first_rows: (B,) index of the first row of each row's video.
        video_count: Number of distinct videos, as a scalar tensor.
        row_weights: (B,) weights that average a per-video value, repeated on its rows, over videos.
    """

    def __init__(self, videos: Tensor) -> None:
        self.same_video = videos[:, None] == videos
        self.first_rows = self.same_video.byte().argmax(dim=1)
        self._paragraph_sizes = self.same_video.sum(dim=1)
        self.video_count = (1 / self._paragraph_sizes).sum()
        self.row_weights = 1 / (self._paragraph_sizes * self.video_count)

    def _sample_permutation(self) -> Tensor:
        """Return a random permutation of range(B)."""
        return torch.rand(len(self.first_rows), device=self.first_rows.device).argsort()

    def sample_sentence_mask(self, *, drop_one: bool) -> Tensor:
        """Return a (B,) keep mask. `drop_one` drops one random row per multi-sentence paragraph."""
        if not drop_one:
            return torch.ones_like(self.first_rows, dtype=torch.bool)
        permutation = self._sample_permutation()
        return (self.same_video & (permutation > permutation[:, None])).any(dim=1) | (
            self._paragraph_sizes == 1
        )

    def sample_negative_videos(self) -> Tensor:
        """Return (B,) the first row of the next video in a random cycle over the batch's videos.

        Each video is selected by exactly one paragraph, so the sample serves as negative videos or
        as negative paragraphs. In a single-video batch, the video selects itself.
        """
        permutation = self._sample_permutation()[self.first_rows]
        return ((permutation - permutation[:, None] - 1) % len(permutation)).argmin(dim=1)
