"""Opening a video container and reading frame timestamps without decoding."""

import array
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from selftrain.errors import InputError
from selftrain.utils.registry import optional_module
from selftrain.video.gaps import GapDetector
from selftrain.video.tone_mapping import HDR_TRANSFERS

# Allow only self-contained formats: a playlist would make FFmpeg open other files and URLs.
_CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,gif,yuv4mpegpipe",
    "protocol_whitelist": "none",
}
_MICROSECONDS_PER_SECOND = 1e6
_DURATION_TOLERANCE_SECONDS = 1.0  # allowed shortfall against the header's duration
_MAX_MPEG_GAP_SECONDS = 10.0  # players treat a larger timestamp jump as a discontinuity
_REPAIR_HINT = "Copy it again, or rewrite it with: ffmpeg -i VIDEO repaired.mp4"


@attrs.frozen(eq=False)
class Timeline:
    """The presentation timestamps of a video stream. Time 0 is the start of playback.

    Attributes:
        timestamps: (frame_count,) ascending timestamps, in units of `time_base`.
        time_base: Seconds per timestamp unit.
        start_time: The container's clock at time 0, in seconds.
        duration: Seconds from time 0 to the end of the last frame.
    """

    timestamps: NDArray[np.int64]
    time_base: float
    start_time: float
    duration: float

    def get_timestamps_at(self, times: NDArray[np.float64]) -> NDArray[np.int64]:
        """Return the timestamp of the frame displayed at each of `times`, given in seconds."""
        ticks = np.floor((times + self.start_time) / self.time_base + 1e-3).astype(np.int64)
        return self.timestamps[
            np.maximum(np.searchsorted(self.timestamps, ticks, side="right") - 1, 0)
        ]


def require_file(path: Path) -> None:
    """Raise `InputError` unless `path` is a regular file."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass the path of a local file.")


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[io.BufferedReader]:
    """Open `path` by descriptor, so that FFmpeg cannot interpret its name as a URL or pattern."""
    require_file(path)
    try:
        with (
            path.open("rb") as named_file,
            open(named_file.fileno(), "rb", closefd=False) as unnamed_file,
        ):
            yield unnamed_file
    except OSError as error:
        raise InputError(f"{path} could not be read: {error.strerror}. {_REPAIR_HINT}") from error


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield a PyAV container and its video stream. FFmpeg errors become `InputError`."""
    av = optional_module("av", "video")
    with open_file(path) as file:
        try:
            with av.open(file, "r", container_options=_CONTAINER_OPTIONS) as container:
                yield container, _select_video_stream(av, container, path)
        except av.FFmpegError as error:
            raise InputError(
                f"{path} could not be decoded: it is truncated, corrupted or not a video file "
                f"({error.strerror}). {_REPAIR_HINT}"
            ) from error


def _select_video_stream(av: Any, container: Any, path: Path) -> Any:
    disposition = av.stream.Disposition
    streams = [
        video_stream
        for video_stream in container.streams.video
        if not video_stream.disposition & disposition.attached_pic
    ]
    if not streams:
        raise InputError(
            f"{path} has no video stream, only audio or other data. Pass a video file."
        )
    stream = max(
        streams, key=lambda video_stream: bool(video_stream.disposition & disposition.default)
    )
    if stream.codec_context is None:
        raise InputError(f"{path} uses a video codec that PyAV cannot decode. {_REPAIR_HINT}")
    return stream


def estimate_duration(path: Path) -> float:
    """Return the header's duration in seconds, or scan the packets if the header has none."""
    with open_video(path) as (container, _):
        header_duration = container.duration
    return (
        float(header_duration / _MICROSECONDS_PER_SECOND)
        if header_duration
        else read_timeline(path).duration
    )


def is_hdr_video(path: Path) -> bool:
    with open_video(path) as (_, stream):
        return stream.codec_context.color_trc in HDR_TRANSFERS


def read_timeline(path: Path) -> Timeline:
    """Read every packet's timestamp, since the header's duration may be missing or wrong.

    Raises:
        InputError: The file is unreadable, empty, truncated, corrupted or has discontinuous
            timestamps.
    """
    with open_video(path) as (container, stream):
        packet_timestamps, packet_durations = array.array("q"), array.array("q")
        other_streams_end, gap_detector = 0.0, GapDetector(container.format.name, stream.index)
        for packet in container.demux():
            timestamp = packet.dts if packet.pts is None else packet.pts
            gap_detector.add_packet(packet, timestamp)
            if timestamp is None or packet.is_discard:
                continue
            if packet.stream.index == stream.index:
                packet_timestamps.append(timestamp)
                packet_durations.append(packet.duration or 0)
            else:
                packet_end = float((timestamp + (packet.duration or 0)) * packet.time_base)
                other_streams_end = max(other_streams_end, packet_end)
        if not packet_timestamps:
            raise InputError(f"{path} has no frames: it is empty or truncated. {_REPAIR_HINT}")
        time_base = float(stream.time_base)
        with open_file(path) as file:
            if lost_interval := gap_detector.find_lost_interval(file):
                start, end = (
                    seconds - min(packet_timestamps) * time_base for seconds in lost_interval
                )
                raise InputError(
                    f"{path} is corrupted: the frame data from {start:.1f} s to "
                    f"{end:.1f} s is unreadable or missing. Copy the file again."
                )
        timestamps = np.array(packet_timestamps, dtype=np.int64)
        if container.format.name in ("mpegts", "mpeg"):
            _check_timestamp_continuity(path, timestamps * time_base)
        last_frame_seconds = packet_durations[int(timestamps.argmax())] * time_base
        last_frame_seconds = last_frame_seconds or 1 / float(stream.guessed_rate or 25)
        timestamps.sort()
        first_frame_time = float(timestamps[0]) * time_base
        end = float(timestamps[-1]) * time_base + last_frame_seconds
        start_time = (
            first_frame_time
            if container.start_time is None
            else container.start_time / _MICROSECONDS_PER_SECOND
        )
        if container.format.name.startswith("mov") and stream.duration:
            actual_duration, header_duration = end - first_frame_time, stream.duration * time_base
        else:
            # Containers measure duration from 0 or from the start time; accept both.
            actual_duration = max(end, other_streams_end) - min(start_time, 0)
            header_duration = (container.duration or 0) / _MICROSECONDS_PER_SECOND
    if actual_duration < header_duration - max(_DURATION_TOLERANCE_SECONDS, 2 * last_frame_seconds):
        raise InputError(
            f"{path} is truncated: it ends at {actual_duration:.1f} s, but its header declares "
            f"{header_duration:.1f} s. {_REPAIR_HINT}"
        )
    start_time = min(start_time, first_frame_time)
    return Timeline(timestamps, time_base, start_time, round(end - start_time, 6))


def _check_timestamp_continuity(path: Path, times: NDArray[Any]) -> None:
    """Reject concatenated MPEG streams, whose timestamps restart or jump at each boundary."""
    time_deltas = np.diff(times)
    # Decode order differs from presentation order by up to 16 frames.
    max_reorder_seconds = 17 * np.abs(time_deltas[time_deltas != 0]).min(initial=1.0)
    jump_indices = np.flatnonzero(
        (time_deltas < -max_reorder_seconds)
        | (time_deltas > max_reorder_seconds + _MAX_MPEG_GAP_SECONDS)
    )
    if len(jump_indices):
        jump_seconds = times[jump_indices[0]] - times[0]
        raise InputError(
            f"{path} has a timestamp discontinuity at {jump_seconds:.1f} s, so its frame times are "
            "ambiguous. Remux it with: ffmpeg -i VIDEO -c copy joined.mp4"
        )
