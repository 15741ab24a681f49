"""Estimates how many consecutive frames count as one observation, from the content alone.

Every estimate is proportional to the sampling rate, so the number of observations is not.
Tensors are padded after `frame_counts`, which is (B, 1).
"""

import torch
from torch import Tensor
from torch.nn import functional

from selftrain_backbones.match.similarity_curves import standardize_curve

MIN_BIN_COUNT = 24
MIN_BIN_WIDTH = 1.7  # narrower bins would only make the spacing uneven
_MAX_NUGGET = 0.3  # the variogram extrapolated to lag 0
_MIN_NOISY_BIN_WIDTH = 5.0
# Levels of the variogram, each with the fraction of its lag that one bin covers at least.
_LEVELS_AND_LAG_FRACTIONS = ((0.4, 1.0), (0.8, 0.4))
_MIN_DISTANCE_GROWTH_RATIO = 1.15  # from lag 1 to a bin's width; less indicates white noise
_MIN_INTERPOLATED_GROWTH_RATIO = 2.3  # variogram ratio of lag 2 to lag 1; a random walk has 2
_DUPLICATE_DISTANCE_RATIO = 0.25  # as a fraction of the mean distance between adjacent frames
_SPECIFIC_PEAK_RATIO = 1.5  # a sentence's peak divided by the RMS peak of null sentences
_MAX_WIDENING_FACTOR = 2
_MIN_BIN_WIDTH_FOR_WIDENING = 2.5  # frames per bin
_PEAK_MARGIN = 0.5  # in standard deviations, above the expected maximum of noise
_BINS_PER_SIGMA = 2
_MAX_BINS_PER_PEAK = 4
_MAX_UNROUNDED_FRAME_COUNT = 1024
_WIDTHS_PER_OCTAVE = 3


def estimate_bin_width(
    projected_frames: Tensor,
    adjacent_distances: Tensor,
    frame_counts: Tensor,
    visible_counts: Tensor,
) -> Tensor:
    """Return the (B, 1) bin width in frames at which adjacent bins stop being redundant.

    Args:
        projected_frames: (B, T, S) random projection of the frames.
        adjacent_distances: (B, T - 1) between adjacent projected frames, NaN at padding.
        visible_counts: (B, 1) the real frames that are not zero.
    """
    variogram = compute_variogram(projected_frames, frame_counts)
    bin_width = duplicate_run_length = _estimate_duplicate_run_length(adjacent_distances)
    for level, fraction in _LEVELS_AND_LAG_FRACTIONS:
        bin_width = bin_width.maximum(fraction * _find_lag_at_level(variogram, level))
    is_interpolated = variogram[:, 2:3] > _MIN_INTERPOLATED_GROWTH_RATIO * variogram[:, 1:2]
    bin_width = bin_width.maximum(2 * is_interpolated)
    # Repeated frames are restored exactly, unless the original would be pooled too.
    bin_width = duplicate_run_length.where(
        (duplicate_run_length >= MIN_BIN_WIDTH)
        & (bin_width < MIN_BIN_WIDTH * duplicate_run_length),
        bin_width,
    )

    # Where much of the variance is new in every frame, only a long correlation shows oversampling.
    nugget = 2 * variogram[:, 1:2] - variogram[:, 2:3]
    is_oversampled = bin_width >= torch.where(
        nugget > _MAX_NUGGET, _MIN_NOISY_BIN_WIDTH, MIN_BIN_WIDTH
    )
    bin_width = bin_width.minimum(visible_counts / MIN_BIN_COUNT)
    if is_oversampled.is_cpu and not is_oversampled.any():
        return torch.ones_like(bin_width)
    has_white_noise = _has_white_noise(
        projected_frames, adjacent_distances, bin_width.ceil().long(), frame_counts
    )
    return bin_width.where(is_oversampled & (bin_width >= MIN_BIN_WIDTH) & ~has_white_noise, 1)


def _has_white_noise(
    projected_frames: Tensor, adjacent_distances: Tensor, lag: Tensor, frame_counts: Tensor
) -> Tensor:
    """Return (B, 1) True where the median distance hardly grows from lag 1 to the (B, 1) `lag`.

    Scenes with white noise are correlated too, but the decoder models exactly that.
    """
    lagged_indices = torch.arange(projected_frames.shape[1], device=projected_frames.device) + lag
    lagged_distances = (
        select_frames(projected_frames, lagged_indices.clamp(max=projected_frames.shape[1] - 1))
        - projected_frames
    ).norm(dim=2)
    # A static segment is excluded if the remaining frames have enough motion to pool.
    duplicate_threshold = compute_duplicate_threshold(adjacent_distances)
    has_motion = (adjacent_distances > duplicate_threshold).sum(dim=1, keepdim=True) > MIN_BIN_COUNT
    is_ignored = (has_motion & (lagged_distances <= duplicate_threshold)) | (
        lagged_indices >= frame_counts
    )
    median_lagged_distance = _compute_median(lagged_distances.masked_fill(is_ignored, torch.nan))
    median_adjacent_distance = _compute_median(
        adjacent_distances.masked_fill(is_ignored[:, :-1], torch.nan)
    )
    return median_lagged_distance <= _MIN_DISTANCE_GROWTH_RATIO * median_adjacent_distance + 1e-4


def adapt_bin_width(
    bin_width: Tensor,
    curve: Tensor,
    null_peak_height: Tensor,
    visible_mask: Tensor,
    frame_counts: Tensor,
) -> Tensor:
    """Return the (B, 1) width for one sentence: larger for weak evidence, less for a short peak.

    Args:
        bin_width: (B, 1) from `estimate_bin_width`.
        curve: (B, T) similarity to the row's sentence minus its mean, 0 where not visible.
        null_peak_height: (B, 1) the typical maximum of that curve for an unrelated sentence.
        visible_mask: (B, T) True at real frames that are not masked.
    """
    peak_ratio = curve.amax(dim=1, keepdim=True) / null_peak_height.clamp(min=1e-9)
    specificity = (peak_ratio / _SPECIFIC_PEAK_RATIO).clamp(1 / _MAX_WIDENING_FACTOR, 1)
    max_bin_width = _compute_max_bin_width(
        standardize_curve(curve, visible_mask) * specificity, frame_counts
    )
    factor = compute_max_widening(bin_width).minimum(1 / specificity)
    adapted_width = (bin_width * factor).minimum(max_bin_width)
    # A long video has few possible widths, so that many sentences share each pooling of it.
    steps = (_WIDTHS_PER_OCTAVE * (adapted_width / bin_width).log2()).round()
    rounded_width = bin_width * (steps / _WIDTHS_PER_OCTAVE).exp2()
    return adapted_width.where(frame_counts <= _MAX_UNROUNDED_FRAME_COUNT, rounded_width)


def compute_max_widening(bin_width: Tensor) -> Tensor:
    """Return how much wider than `bin_width` a bin may be: 1 unless it is clearly oversampled."""
    return (bin_width / _MIN_BIN_WIDTH_FOR_WIDENING).clamp(1, _MAX_WIDENING_FACTOR)


def count_bins(bin_width: Tensor, frame_counts: Tensor) -> Tensor:
    """Return the (B, 1) number of bins of about the (B, 1) width."""
    bin_counts = (frame_counts / bin_width).round().long().clamp(min=MIN_BIN_COUNT)
    return bin_counts.where(bin_width >= MIN_BIN_WIDTH, frame_counts)


def _compute_max_bin_width(curve: Tensor, frame_counts: Tensor) -> Tensor:
    """Return the (B, 1) widest bin that does not dilute the peak of a standardized curve.

    The peak is the run around the maximum that is above half of it. The further its height
    exceeds the expected maximum of noise, √(2·ln(T / run length)), the more bins it gets.
    """
    height, peak_index = curve.max(dim=1, keepdim=True)
    is_above_half = curve > height / 2
    run_ids = (~is_above_half).cumsum(dim=1)
    is_in_peak = is_above_half & (run_ids == run_ids.gather(1, peak_index))
    run_length = is_in_peak.sum(dim=1, keepdim=True).clamp(min=1)
    excess_height = height - (2 * (frame_counts / run_length).log()).sqrt() - _PEAK_MARGIN
    return run_length / (_BINS_PER_SIGMA * excess_height).clamp(1e-9, _MAX_BINS_PER_PEAK)


def select_frames(values: Tensor, indices: Tensor) -> Tensor:
    """Return (B, T, S) `values[b, indices[b, t]]`, several times faster than `gather`."""
    offsets = values.shape[1] * torch.arange(len(values), device=values.device)[:, None]
    return values.flatten(0, 1).index_select(0, (indices + offsets).flatten()).view(values.shape)


def compute_variogram(projected_frames: Tensor, frame_counts: Tensor) -> Tensor:
    """Return the (B, T) γ(h) = mean_t |x[t + h] − x[t]|² / (2·Var x), by FFT.

    It is 0 at lag 0, about 1 where frames are independent, and infinite past the video's length.
    """
    length = projected_frames.shape[1]
    lags = torch.arange(length, device=projected_frames.device)
    weights = (lags < frame_counts).to(projected_frames.dtype)[:, None]
    # In place in one zero-padded buffer: allocations cost as much as the FFT.
    fft_buffer = projected_frames.new_zeros(
        len(projected_frames), projected_frames.shape[2], 2 ** (2 * length - 1).bit_length()
    )
    centered_frames = fft_buffer[..., :length].copy_(projected_frames.mT).mul_(weights)
    centered_frames.sub_(centered_frames.sum(dim=2, keepdim=True) / frame_counts[..., None]).mul_(
        weights
    )
    power_spectrum = torch.view_as_real(torch.fft.rfft(fft_buffer)).square_().sum(dim=1).sum(dim=2)
    autocorrelation = torch.fft.irfft(power_spectrum)[:, :length]
    cumulative_energy = functional.pad(centered_frames.square_().sum(dim=1).cumsum(dim=1), (1, 0))
    total_energy, pair_counts = cumulative_energy[:, -1:], (frame_counts - lags).clamp(min=0)
    squared_distance_sums = (
        cumulative_energy.gather(1, pair_counts)
        + total_energy
        - cumulative_energy[:, :-1]
        - 2 * autocorrelation
    )
    variogram: Tensor = (
        squared_distance_sums * frame_counts / (2 * pair_counts * total_energy.clamp(min=1e-12))
    )
    return variogram.where(pair_counts > 0, torch.inf)


def _find_lag_at_level(variogram: Tensor, level: float) -> Tensor:
    """Return the (B, 1) interpolated lag at which the variogram first reaches `level`."""
    running_max = functional.pad(variogram, (0, 1), value=torch.inf).cummax(dim=1).values
    lag = (running_max < level).sum(dim=1, keepdim=True).clamp(min=1) - 1
    lower_value, upper_value = running_max.gather(1, lag), running_max.gather(1, lag + 1)
    return lag + (level - lower_value) / (upper_value - lower_value)


def compute_duplicate_threshold(adjacent_distances: Tensor) -> Tensor:
    """Return the (B, 1) distance up to which frames are duplicates, for (B, T) distances or NaN."""
    return _DUPLICATE_DISTANCE_RATIO * adjacent_distances.nanmean(dim=1, keepdim=True)


def _estimate_duplicate_run_length(adjacent_distances: Tensor) -> Tensor:
    """Return the (B, 1) typical length of a run of duplicate frames, ignoring static segments."""
    is_change = adjacent_distances > compute_duplicate_threshold(adjacent_distances)
    run_ends = (
        torch.arange(1, adjacent_distances.shape[1] + 1, device=adjacent_distances.device)
        * is_change
    )
    run_lengths = run_ends - functional.pad(run_ends.cummax(dim=1).values, (1, -1))
    run_lengths = run_lengths.to(adjacent_distances.dtype).where(is_change, torch.nan)
    inlier_lengths = run_lengths.where(run_lengths <= 2 * _compute_median(run_lengths), torch.nan)
    return inlier_lengths.nanmean(dim=1, keepdim=True).nan_to_num(1)


def _compute_median(values: Tensor) -> Tensor:
    return values.nanmedian(dim=1, keepdim=True).values
