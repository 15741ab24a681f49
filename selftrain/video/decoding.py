"""Decoding the frames displayed at given times into RGB images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from selftrain.errors import InputError
from selftrain.utils.registry import optional_module
from selftrain.video.container import Timeline, open_video
from selftrain.video.tone_mapping import HDR_TRANSFERS, tone_map_frame

RGBImage = NDArray[np.uint8]  # (height, width, 3) RGB

MAX_FRAME_COUNT = 2**20
_MAX_ASPECT_RATIO = 8  # each side is capped at this multiple of `short_side`
_INDEXED_FORMATS = ("mov", "matroska")  # one packet per frame, with exact timestamps
_SEEK_MARGIN_SECONDS = 1.0  # frames presented before a keyframe may be stored after it
_MAX_UNDECODED_SECONDS = 1.0  # tolerated undecodable tail


def compute_frame_count(duration: float, fps: float) -> int:
    return max(1, round(duration * fps))


def compute_sample_times(path: Path, duration: float, fps: float) -> NDArray[np.float64]:
    """Return (T,) centers, in seconds, of T = `compute_frame_count` equal segments."""
    frame_count = compute_frame_count(duration, fps)
    if frame_count > MAX_FRAME_COUNT:
        raise InputError(
            f"{path} lasts {duration:.0f} s, which is {frame_count:,} frames at fps={fps:g}; the "
            f"limit is {MAX_FRAME_COUNT:,}. Lower --fps, or split the video."
        )
    return (np.arange(frame_count, dtype=np.float64) + 0.5) * (duration / frame_count)


def decode_images_at(
    path: Path,
    timeline: Timeline,
    times: NDArray[np.float64],
    short_side: int,
    *,
    seek: bool = False,
) -> Iterator[RGBImage]:
    """Yield one image per time, with the display rotation and pixel aspect ratio applied.

    Consecutive images with equal pixels are the same object, so `is` detects duplicates.

    Args:
        times: (T,) ascending times in seconds.
        short_side: Images are downscaled until their shorter side has at most this many pixels.
        seek: Seek to `times[0]` if the container has an index, instead of decoding from the start.

    Raises:
        InputError: The frames cannot be decoded.
    """
    reformatter = optional_module("av.video.reformatter", "video").VideoReformatter()
    with open_video(path) as (container, stream):
        if (
            seek
            and container.format.name.startswith(_INDEXED_FORMATS)
            and times[0] > _SEEK_MARGIN_SECONDS
        ):
            container.seek(
                int(timeline.get_timestamps_at(times - _SEEK_MARGIN_SECONDS)[0]), stream=stream
            )
        pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        previous_frame, image, display_matrix = None, np.empty(0, np.uint8), np.eye(2)
        for frame in _iter_frames(path, container, stream, timeline, times):
            if previous_frame is None:
                display_matrix = _get_display_matrix(frame)
            if frame is not previous_frame:
                width, height = _compute_scaled_size(
                    frame.width * pixel_aspect_ratio, frame.height, short_side
                )
                pixels = _convert_to_sdr(reformatter, frame, width, height)
                new_image = _apply_orientation(pixels, display_matrix)
                previous_frame = frame
                if not np.array_equal(new_image, image):
                    image = new_image
            yield image


def _convert_to_sdr(reformatter: Any, frame: Any, width: int, height: int) -> RGBImage:
    is_hdr = frame.color_trc in HDR_TRANSFERS
    pixel_format = "rgb48le" if is_hdr else "rgb24"
    scaled_frame = reformatter.reformat(frame, width, height, pixel_format, interpolation="BICUBIC")
    pixels = scaled_frame.to_ndarray()
    return tone_map_frame(pixels, frame.color_trc, frame.color_primaries) if is_hdr else pixels


def decode_thumbnail(path: Path, timeline: Timeline, time: float, short_side: int) -> RGBImage:
    (image,) = decode_images_at(path, timeline, np.array([time]), short_side, seek=True)
    return image


def _iter_frames(
    path: Path, container: Any, stream: Any, timeline: Timeline, times: NDArray[np.float64]
) -> Iterator[Any]:
    """Yield, for each of `times`, the last frame that starts at or before it."""
    target_timestamps = timeline.get_timestamps_at(times).tolist()
    target_index, previous_frame, last_timestamp = 0, None, 0
    for frame in _decode_stream(container, stream, set(target_timestamps)):
        timestamp = frame.dts if frame.pts is None else frame.pts
        if timestamp is None:
            continue
        while timestamp > target_timestamps[target_index]:
            yield frame if previous_frame is None else previous_frame
            target_index += 1
            if target_index == len(target_timestamps):
                return
        previous_frame, last_timestamp = frame, timestamp
    if (
        previous_frame is None
        or (target_timestamps[-1] - last_timestamp) * timeline.time_base > _MAX_UNDECODED_SECONDS
    ):
        raise InputError(
            f"{path} is corrupted: frames after {times[target_index]:.1f} s cannot be decoded. "
            "Copy the file again."
        )
    yield from [previous_frame] * (len(target_timestamps) - target_index)


def _decode_stream(container: Any, stream: Any, target_timestamps: set[int]) -> Iterator[Any]:
    decoder = stream.codec_context
    decoder.thread_type = "AUTO"
    # Skip non-reference frames that are not sampled: often half of an H.264 stream.
    can_skip_frames = decoder.name == "h264" and container.format.name.startswith(_INDEXED_FORMATS)
    has_keyframe = False
    for packet in container.demux(stream):
        # Packets before the first keyframe cannot be decoded.
        has_keyframe = has_keyframe or packet.is_keyframe
        if can_skip_frames and packet.pts is not None:
            decoder.skip_frame = "DEFAULT" if packet.pts in target_timestamps else "NONREF"
        if has_keyframe:
            yield from packet.decode()


def _compute_scaled_size(width: float, height: float, short_side: int) -> tuple[int, int]:
    scale, max_side = min(1.0, short_side / min(width, height)), _MAX_ASPECT_RATIO * short_side
    return min(max(1, round(width * scale)), max_side), min(max(1, round(height * scale)), max_side)


def _get_display_matrix(frame: Any) -> NDArray[Any]:
    """Return FFmpeg's [[a, b], [c, d]], which maps pixel (x, y) to (ax + cy, bx + dy)."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    return (
        np.eye(2)
        if side_data is None
        else np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    )


def _apply_orientation(image: RGBImage, display_matrix: NDArray[Any]) -> RGBImage:
    """Rotate and flip `image` by `display_matrix`, rounded to a multiple of 90 degrees."""
    (a, b), (c, d) = display_matrix.tolist()
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1].copy()
