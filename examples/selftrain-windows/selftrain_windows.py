"""An example third-party backbone that scores every sliding window against the sentence."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from selftrain import Batch, DataSpec, Inputs, Proposals


class Windows(nn.Module):
    """Scores a window by the sentence similarity of its frames relative to the video's mean.

    Args:
        width: Dimension of the joint embedding space.
        frames: T, the frame count that each video is resampled to.
        dropout: Dropout probability of the frame and sentence embeddings.
    """

    spans: Tensor
    contrast: Tensor

    def __init__(self, width: int = 64, frames: int = 24, dropout: float = 0.1) -> None:
        super().__init__()
        self.width, self.frames, self.dropout = width, frames, nn.Dropout(dropout)

    def arguments(self) -> dict[str, float]:
        """Return the constructor arguments, which are saved with the model."""
        return {"width": self.width, "frames": self.frames, "dropout": self.dropout.p}

    def inputs(self) -> Inputs:
        """Request T frames per video, and sentences without punctuation."""
        return Inputs(frames=self.frames, punctuation=False)

    def build(self, spec: DataSpec) -> None:
        """Create the layers, and the K = T(T + 1)/2 windows."""
        self.video = nn.Linear(spec.feature_width, self.width)
        self.words = nn.Embedding(spec.vocabulary_size, self.width, padding_idx=0)
        nn.init.normal_(self.words.weight[1:], std=0.02)
        edges = torch.combinations(torch.arange(self.frames + 1))  # (K, 2), each start < end
        frame_indices = torch.arange(self.frames)
        is_in_window = (edges[:, :1] <= frame_indices) & (frame_indices < edges[:, 1:])  # (K, T)
        window_mask = is_in_window.float()
        contrast = functional.normalize(window_mask - window_mask.mean(dim=1, keepdim=True), dim=1)
        self.register_buffer("spans", edges / self.frames, persistent=False)
        self.register_buffer("contrast", contrast, persistent=False)

    def proposals(self, batch: Batch) -> Proposals:
        """Return the (B, K, 2) windows as fractions of the video, with (B, K) scores."""
        frames = functional.normalize(self.dropout(self.video(batch.frames)), dim=2)
        words = self.words(batch.word_ids) * batch.word_mask[..., None]
        sentences = functional.normalize(self.dropout(words.sum(dim=1)), dim=1, eps=1e-4)
        scores = torch.einsum("btc,bc->bt", frames, sentences) @ self.contrast.T
        return Proposals(
            spans=self.spans.expand(len(batch), -1, -1),
            scores=scores,
            weights=(10 * scores).softmax(dim=1),  # the gradient path of self-training losses
            nms=0.5,
            cache=(frames, sentences),
        )

    def loss(self, batch: Batch, proposals: Proposals) -> dict[str, Tensor]:
        """Return the scalar InfoNCE loss, with the batch's other videos as negatives."""
        frames, sentences = proposals.cache
        frame_logits = 10 * torch.einsum("vtc,sc->svt", frames, sentences)  # (B, B, T)
        pair_scores = frame_logits.logsumexp(dim=2)
        is_same_video = batch.videos[:, None] == batch.videos
        positive_scores = pair_scores.masked_fill(~is_same_video, -torch.inf).logsumexp(dim=1)
        return {"contrastive": (pair_scores.logsumexp(dim=1) - positive_scores).mean()}
