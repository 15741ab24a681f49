"""Validating feature arrays: their shape, values, size and orientation."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from selftrain.errors import InputError
from selftrain.io.text_files import format_examples

Frames = NDArray[np.float32]
# Selects one of an entry's arrays, from their names and the entry's name for error messages.
type KeySelector = Callable[[Collection[str], str], str]

MAX_ROWS = 10_000_000
MAX_FEATURE_DIM = 65_536
MAX_VALUES = 2**30
# Real features compress less than tenfold, so a far higher ratio indicates a decompression bomb.
MAX_COMPRESSION_RATIO = 100
COMPRESSION_CHECK_MIN_BYTES = 2**29

_FEATURE_KEYS = ("features", "feature", "feats", "feat", "embeddings")

_ORIENTATION_SAMPLE_SIZE = 32
_MAX_AXIS_LENGTH = 512
_MIN_AXIS_LENGTH = 8
_MIN_TIME_CORRELATION, _MAX_CHANNEL_CORRELATION = 0.2, 0.1


def parse_frame_shape(shape: Sequence[int], name: str) -> tuple[int, int]:
    """Return the (T, D) of a declared shape, so that it is validated before any data is read."""
    shape = tuple(shape)
    if len(shape) >= 2 and all(size == 1 for size in shape[1:-1]):
        row_count, feature_dim = shape[0], shape[-1]
    elif len(shape) > 2 and all(size == 1 for size in shape[2:]):
        row_count, feature_dim = shape[:2]
    elif len(shape) == 3 and shape[0] == 1:
        row_count, feature_dim = shape[1:]
    else:
        raise InputError(
            f"{name} has shape {shape}, but expected (T, D). Save it as one D-dimensional row per "
            "time step, even if T is 1."
        )
    if row_count < 1 or feature_dim < 1:
        raise InputError(
            f"{name} is empty: it has shape {shape}, but expected T >= 1 and D >= 1. Extract its "
            "features again."
        )
    if row_count > MAX_ROWS or feature_dim > MAX_FEATURE_DIM or math.prod(shape) > MAX_VALUES:
        raise InputError(
            f"{name} has shape {shape}, above the limit of {MAX_ROWS:,} rows, {MAX_FEATURE_DIM:,} "
            f"columns or {MAX_VALUES:,} values. Extract fewer rows, or split the video."
        )
    return row_count, feature_dim


def require_real_dtype(dtype: np.dtype[Any], name: str) -> None:
    if dtype.kind not in "biuf":
        raise InputError(
            f"{name} has dtype {dtype}, whose values are not real numbers. Save it as a float or "
            "integer array."
        )


def check_compression_ratio(uncompressed_bytes: int, stored_bytes: int, name: str) -> None:
    """Reject an array whose compression ratio exceeds the limit."""
    if uncompressed_bytes > max(COMPRESSION_CHECK_MIN_BYTES, MAX_COMPRESSION_RATIO * stored_bytes):
        raise InputError(
            f"{name} declares {uncompressed_bytes:,} bytes but stores {stored_bytes:,}, a "
            f"compression ratio above the limit of {MAX_COMPRESSION_RATIO} to 1. If the array is "
            "valid, save it without compression."
        )


def validate_header(
    shape: Sequence[int],
    dtype: np.dtype[Any],
    stored_bytes: int,
    name: str,
    chunk_shape: Sequence[int] = (0,),
) -> None:
    """Validate an array's header before memory is allocated for the array or one chunk."""
    require_real_dtype(dtype, name)
    parse_frame_shape((1, *shape) if len(shape) == 1 else shape, name)  # text features may be 1-D
    element_count = max(math.prod(shape), math.prod(chunk_shape))
    check_compression_ratio(element_count * max(dtype.itemsize, 4), stored_bytes, name)


def select_feature_key(keys: Collection[str], name: str) -> str:
    """Return the key of the array that holds a video's features."""
    conventional_keys = [
        key for key in keys if str(key).rpartition("_")[2].lower() in _FEATURE_KEYS
    ]
    candidates = ["features"] if "features" in keys else conventional_keys or list(keys)
    if len(candidates) != 1:
        raise InputError(
            f"{name} contains {format_examples(keys, 5) or 'no array'}, but expected one feature "
            "array. Keep exactly one, or name the correct one 'features'."
        )
    return candidates[0]


def convert_to_frames(array: Any, name: str) -> Frames:
    """Convert an array or tensor to finite (T, D) float32 frames, copying only if necessary.

    `name` identifies the array in the InputError for an invalid shape, dtype or value.
    """
    if hasattr(array, "shape"):
        parse_frame_shape(array.shape, name)  # before a lazy or expanded array is materialized
    try:
        if hasattr(array, "detach"):
            tensor = array.detach().cpu()
            # NumPy lacks bfloat16 and the 8-bit floats.
            array = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
        values = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} is not an array ({error}). Expected a numeric (T, D) array or tensor."
        ) from error
    require_real_dtype(values.dtype, name)
    values = values.reshape(parse_frame_shape(values.shape, name))
    with np.errstate(over="ignore", invalid="ignore"):
        frames: Frames = np.require(values, np.float32, ["C", "W", "A", "E"])
    # The minimum and maximum reveal any NaN or infinity without allocating a mask.
    if values.dtype.kind == "f" and not math.isfinite(float(frames.min()) + float(frames.max())):
        row, column = divmod(int(np.isfinite(frames).argmin()), frames.shape[1])
        value = values[row, column]
        hint = (
            "The value overflows float32: scale the features down"
            if np.isfinite(value)
            else "Every value must be finite: extract this video again, or remove its rows"
        )
        raise InputError(f"{name} contains {value!s} at row {row}, column {column}. {hint}.")
    return frames


class OrientationProbe:
    """Detects (D, T) arrays, by comparing the lag-1 autocorrelation along their two axes.

    Adjacent time steps are correlated and adjacent channels of an embedding are not.
    """

    def __init__(self) -> None:
        self._shapes: set[tuple[int, ...]] = set()
        self._correlations: list[tuple[float, float]] = []

    def add_video(self, frames: Frames) -> None:
        self._shapes.add(frames.shape)
        if len(self._shapes) > 1 or len(self._correlations) == _ORIENTATION_SAMPLE_SIZE:
            return
        values = frames[:_MAX_AXIS_LENGTH, :_MAX_AXIS_LENGTH].astype(np.float64)
        values -= values.mean(axis=0)
        values -= values.mean(axis=1, keepdims=True)
        if min(values.shape) >= _MIN_AXIS_LENGTH and (sum_of_squares := np.square(values).sum()):
            row_correlation = (values[1:] * values[:-1]).sum() / sum_of_squares
            column_correlation = (values[:, 1:] * values[:, :-1]).sum() / sum_of_squares
            self._correlations.append((row_correlation, column_correlation))

    def get_warning(self, store_name: str) -> str | None:
        if len(self._shapes) != 1 or not self._correlations:
            return None
        row_correlation, column_correlation = np.mean(self._correlations, axis=0)
        if column_correlation < _MIN_TIME_CORRELATION or row_correlation > _MAX_CHANNEL_CORRELATION:
            return None
        return (
            f"The arrays of {store_name} appear to be transposed, (D, T) instead of (T, D): all "
            f"have the shape {next(iter(self._shapes))}, and adjacent columns are correlated "
            f"({column_correlation:.2f}) while adjacent rows are not ({row_correlation:.2f}). Save "
            "them with time first, as array.T."
        )
