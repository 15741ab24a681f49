"""Statistics of frame-sentence similarity curves. A `mask` is (B, T) and True at valid frames."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from selftrain_backbones.match.row_groups import MAX_CPU_CHUNK_ELEMENTS, RowGroups

_MIN_STD = 1e-6  # smaller variation is rounding error
REFERENCE_FRAME_COUNT = 80  # longer videos have a higher boundary cost
_REFERENCE_BOUNDARY_COST = 3  # log(REFERENCE_FRAME_COUNT / 4)
_SMOOTHING_WINDOW = 5  # frames
MIN_NOISE_STD = 0.1
_NORMAL_MEDIAN_DIFFERENCE = 0.954  # the median of |x - y| for independent standard normals


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean over axis 1 (keepdim) where `mask`, which broadcasts, is True."""
    return (values * mask).sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp(min=1)


def subtract_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Center the values over axis 1 where `mask`, which broadcasts, is True; 0 elsewhere."""
    weights = mask.to(values.dtype)
    return (values - compute_masked_mean(values, weights)).mul_(weights)


def standardize_curve(curve: Tensor, mask: Tensor) -> Tensor:
    """Scale a (B, T) curve to mean 0 and variance 1 where `mask` is True; 0 elsewhere."""
    weights = mask.to(curve.dtype)
    counts = weights.sum(dim=1, keepdim=True).clamp_(min=1)
    centered_curve = (curve - (curve * weights).sum(dim=1, keepdim=True) / counts).mul_(weights)
    variance = centered_curve.square().sum(dim=1, keepdim=True) / counts
    return centered_curve * (variance + _MIN_STD**2).rsqrt()


def smooth_centered_curves(curves: Tensor, mask: Tensor) -> Tensor:
    """Return the moving average of mean-centered (B, T, N) curves; 0 where `mask` is False."""
    smoothed_curves: Tensor = _MovingAverage.apply(subtract_mean(curves, mask[..., None]))
    return smoothed_curves * mask[..., None]


class _MovingAverage(torch.autograd.Function):
    """Averages (B, T, N) values over axis 1, with zero padding.

    The map is symmetric, so its gradient is the same map, which is 25 times faster than torch's.
    """

    @staticmethod
    def forward(_: object, values: Tensor) -> Tensor:
        # As channels-last images, which a CPU pools several times faster.
        images = values[:, :, None].permute(0, 3, 1, 2)
        window, padding = (_SMOOTHING_WINDOW, 1), (_SMOOTHING_WINDOW // 2, 0)
        return functional.avg_pool2d(images, window, stride=1, padding=padding)[..., 0].mT

    @staticmethod
    def backward(_: object, *gradients: Tensor) -> Tensor:
        result: Tensor = _MovingAverage.apply(gradients[0].contiguous())
        return result


def compute_residuals(frames: Tensor, mask: Tensor, *, in_place: bool = False) -> Tensor:
    """Return the (B, T, D) L2-normalized residual of each frame from its video's mean."""
    mean_weights = mask.to(frames.dtype) / mask.sum(dim=1, keepdim=True).clamp(min=1)
    centered_frames = (frames.sub_ if in_place else frames.sub)(mean_weights[:, None] @ frames)
    norms = torch.linalg.vector_norm(centered_frames, dim=2, keepdim=True)
    scale = mask[..., None] / norms.clamp(min=1e-3)
    return centered_frames * scale if centered_frames.requires_grad else centered_frames.mul_(scale)


def matmul_in_chunks(frames: Tensor, matrices: Tensor) -> Tensor:
    """Return `frames @ matrices` in the dtype of `matrices`, for (B, T, D) frames.

    A long video is converted in chunks, because allocating its float64 copy is slow.
    """
    chunk_count = min(-(-frames.numel() // MAX_CPU_CHUNK_ELEMENTS), frames.shape[1])
    if chunk_count == 1 or not frames.is_cpu or frames.dtype == matrices.dtype:
        return frames.to(matrices.dtype) @ matrices
    chunks = frames.tensor_split(chunk_count, dim=1)
    return torch.cat([chunk.to(matrices.dtype) @ matrices for chunk in chunks], dim=1)


def compute_relevance_feedback(
    curve: Tensor, residuals: Tensor, mask: Tensor, groups: RowGroups
) -> Tensor:
    """Return each frame's (B, T) standardized similarity to the frames that match best.

    This is pseudo-relevance feedback. `residuals` are (V, T, D), one row per distinct video.
    """
    attention = (2 * curve).masked_fill(~mask, -1e4).softmax(dim=1).to(residuals.dtype)
    similarity = groups.multiply_rows(groups.multiply_rows(attention, residuals), residuals.mT)
    return standardize_curve(similarity.double(), mask)


def compute_scene_changes(residuals: Tensor, mask: Tensor) -> Tensor:
    """Return the (B, T - 1) standardized cosine distance across each cut, two frames per side."""
    # With rₜ = 0 outside the video, cut t compares rₜ₋₁ + rₜ with rₜ₊₁ + rₜ₊₂. Expanding the
    # products avoids a (B, T, D) temporary tensor.
    squared_norms, lag_1, lag_2, lag_3 = (
        _compute_lagged_dot_products(residuals, lag) for lag in range(4)
    )
    length = residuals.shape[1]
    pair_norms = (
        (squared_norms[:, 1:] + squared_norms[:, :-1] + 2 * lag_1[:, :-1]).clamp(min=1e-6).sqrt()
    )
    products = (
        lag_1[:, 1:length] + lag_2[:, : length - 1] + lag_2[:, 1:length] + lag_3[:, : length - 1]
    )
    cosines = products / (pair_norms[:, :-2] * pair_norms[:, 2:])
    return standardize_curve(-cosines.double(), mask[:, 1:] & mask[:, :-1])


def _compute_lagged_dot_products(frames: Tensor, lag: int) -> Tensor:
    """Return (B, T + 2) dot products xₜ·xₜ₊ₗ for t from -1 to T, with x = 0 outside the video."""
    products = compute_dot_products(frames[:, lag:], frames[:, : max(frames.shape[1] - lag, 0)])
    return functional.pad(products, (1, frames.shape[1] + 1 - products.shape[1]))


def compute_dot_products(first: Tensor, second: Tensor) -> Tensor:
    """Return the (B, T) dot products of two (B, T, D) tensors."""
    if not first.is_cpu or first.requires_grad or second.requires_grad:
        return torch.linalg.vecdot(first, second)  # type: ignore[no-any-return]
    # torch would store the elementwise product first.
    return torch.from_numpy(np.vecdot(first.numpy(), second.numpy()))


@torch.no_grad()
def compute_null_peak_ratio(sentence_curves: Tensor, null_curves: Tensor, mask: Tensor) -> Tensor:
    """Return the (B, R) ratio of the mean squared null peak to each sentence's squared peak.

    `sentence_curves` are (B, T, R), and `null_curves` are (B, T, N).
    """
    all_curves = torch.cat([sentence_curves, null_curves], dim=2)
    sentence_count = sentence_curves.shape[2]
    squared_peaks = smooth_centered_curves(all_curves, mask).square().amax(dim=1)
    return squared_peaks[:, sentence_count:].mean(dim=1, keepdim=True) / (
        squared_peaks[:, :sentence_count] + _MIN_STD**2
    )


def compute_boundary_cost(mask: Tensor) -> Tensor:
    """Return the (B, 1) cost of a label change. It grows with T, as spurious runs do."""
    frame_counts = mask.sum(dim=1, keepdim=True).double()
    return (frame_counts / 4).log().clamp(min=_REFERENCE_BOUNDARY_COST).minimum(frame_counts / 6)


def compute_length_factor(mask: Tensor) -> Tensor:
    """Return the (B, 1) squared relative boundary cost: 1 up to 80 frames, 5 at 3,600."""
    return (compute_boundary_cost(mask) / _REFERENCE_BOUNDARY_COST).clamp(min=1).square()


def estimate_noise_std(curve: Tensor, mask: Tensor) -> Tensor:
    """Return the (B, 1) noise σ of a standardized curve from its median absolute difference."""
    differences = functional.pad(curve.detach().diff(dim=1).abs_(), (0, 1))
    is_pair = functional.pad(mask[:, 1:] & mask[:, :-1], (0, 1))
    differences.masked_fill_(~is_pair, torch.inf)
    if differences.is_cpu:
        differences.numpy().sort(axis=1)  # ten times faster than torch
    else:
        differences = differences.sort(dim=1).values
    pair_counts = is_pair.sum(dim=1, keepdim=True)
    middle_indices = torch.cat([(pair_counts - 1).clamp_(min=0), pair_counts], dim=1) // 2
    median = differences.take_along_dim(middle_indices, dim=1).mean(dim=1, keepdim=True)
    return (median.nan_to_num_(posinf=0) / _NORMAL_MEDIAN_DIFFERENCE).clamp_(min=MIN_NOISE_STD)


def compute_foreground_evidence(
    curve: Tensor, mask: Tensor, threshold: float, noise_margin: float
) -> Tensor:
    """Return the (B, T) log odds that each frame of a standardized curve z is foreground.

    They are (z - θ) / 4σ, with θ = threshold·peak - noise_margin·σ. The margin compensates for a
    peak that noise has inflated. A peak above 10σ scales the log odds up by at most 16.
    """
    detached_curve, noise_std = curve.detach(), estimate_noise_std(curve, mask)
    smoothed_curve = functional.avg_pool1d(detached_curve, 3, stride=1, padding=1) * mask
    peak = smoothed_curve.maximum(detached_curve - 3 * noise_std).amax(dim=1, keepdim=True)
    sharpness = (peak / (10 * noise_std)).clamp(1, 4).square() / (4 * noise_std) * mask
    return sharpness * (curve - threshold * peak + noise_margin * noise_std)
