"""The candidate moments of an N×N map, and their features."""

import torch
from torch import Tensor, nn

from selftrain import Warp, span_iou


def _get_candidate_stride(length: int) -> int:
    """Return g, of which a candidate's start index and length in clips are both multiples."""
    return 1 if length <= 16 else 2 if length <= 32 else 4


def _list_candidate_lengths(clip_count: int) -> list[int]:
    return [
        length for length in range(1, clip_count + 1) if length % _get_candidate_stride(length) == 0
    ]


def list_candidate_cells(clip_count: int) -> Tensor:
    """Return each candidate's first and last clip index, (K, 2), sorted by length then start."""
    return torch.tensor(
        [
            (first_clip, first_clip + length - 1)
            for length in _list_candidate_lengths(clip_count)
            for first_clip in range(0, clip_count - length + 1, _get_candidate_stride(length))
        ]
    )


class CandidateMap(nn.Module):
    """The fixed candidate spans and the convolution chain that computes their features."""

    cells: Tensor
    spans: Tensor
    _nearest_indices: Tensor

    def __init__(self, clip_count: int, width: int) -> None:
        super().__init__()
        self.clip_count = clip_count
        self.chain = nn.ModuleList(
            _create_convolution(length, width) for length in _list_candidate_lengths(clip_count)
        )
        cells = list_candidate_cells(clip_count)
        spans = (cells + torch.tensor([0, 1])) / clip_count
        boundaries = (
            torch.cartesian_prod(torch.arange(clip_count), torch.arange(1, clip_count + 1))
            / clip_count
        )
        nearest_indices = torch.cat(
            [span_iou(row[:, None], spans).argmax(1) for row in boundaries.split(clip_count)]
        )
        self.register_buffer("cells", cells, persistent=False)
        self.register_buffer("spans", spans, persistent=False)
        self.register_buffer(
            "_nearest_indices", nearest_indices.view(clip_count, clip_count), persistent=False
        )

    def forward(self, clips: Tensor) -> Tensor:
        """Map (B, N, C) clip features to (K, B, C) candidate features."""
        activations, features = clips.transpose(1, 2), []
        for convolution in self.chain:
            activations = convolution(activations)
            features.append(activations.permute(2, 0, 1))
        return torch.cat(features)

    def get_warped_indices(self, warp: Warp) -> Tensor:
        """Return (B, K) indices of the nearest candidates after applying each row's `warp`."""
        boundaries = (warp.apply(self.spans[None]) * self.clip_count).round().long()
        first_clip = boundaries[..., 0].clamp(0, self.clip_count - 1)
        last_clip = (boundaries[..., 1] - 1).clamp(max=self.clip_count - 1).maximum(first_clip)
        return self._nearest_indices[first_clip, last_clip]


def _create_convolution(length: int, width: int) -> nn.Conv1d:
    """Create the convolution from the previous candidate length to `length`."""
    kernel, stride = {1: (1, 1), 18: (3, 2), 36: (3, 2)}.get(length, (2, 1))
    convolution = nn.Conv1d(width, width, kernel, stride)
    # Initialize near average pooling. By default, biases would dominate long candidates.
    with torch.no_grad():
        convolution.weight.mul_(0.1).add_(torch.eye(width)[..., None] / kernel)
    return convolution
