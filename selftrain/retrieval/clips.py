"""Cutting a moment out of a video file, as an MP4 that any player or browser opens."""

import contextlib
import heapq
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from selftrain.utils.registry import optional_module
from selftrain.video.container import Timeline, open_video, read_timeline
from selftrain.video.decoding import decode_images_at

_TIME_BASE = Fraction(1, 90_000)
_SAMPLE_RATE = 48_000
_SEEK_MARGIN_SECONDS = 2.0
_UNLIMITED_SHORT_SIDE = 2**15  # pixels


def write_clip(
    file: BinaryIO,
    source_path: Path,
    start: float,
    end: float,
    short_side: int = _UNLIMITED_SHORT_SIDE,
) -> None:
    """Encode `start` to `end` seconds of `source_path` as H.264 and AAC.

    Copying the streams would be faster, but could only start at a keyframe.

    Args:
        file: The seekable output.
        short_side: Frames are downscaled until their shorter side has at most this many pixels.

    Raises:
        InputError: `source_path` is missing or cannot be decoded.
    """
    av = optional_module("av", "video")
    timeline = read_timeline(source_path)
    with open_video(source_path) as (container, _), av.open(file, "w", "mp4") as output:
        video_stream = output.add_stream("libx264", options={"preset": "veryfast", "bf": "0"})
        packet_iterators = [
            _encode_video(av, video_stream, source_path, timeline, start, end, short_side)
        ]
        if container.streams.audio and container.streams.audio[0].codec_context:
            audio_stream = output.add_stream("aac", rate=_SAMPLE_RATE, layout="stereo")
            offset = timeline.start_time
            packet_iterators.append(
                _encode_audio(av, audio_stream, container, offset + start, offset + end)
            )
        for packet in heapq.merge(
            *packet_iterators, key=lambda packet: packet.dts * packet.time_base
        ):
            output.mux(packet)


def _encode_video(
    av: Any,
    stream: Any,
    source_path: Path,
    timeline: Timeline,
    start: float,
    end: float,
    short_side: int,
) -> Iterator[Any]:
    """Yield the packets of the frames from `start` to `end`, at the source's own timestamps."""
    frame_times = np.unique(timeline.timestamps) * timeline.time_base - timeline.start_time
    is_in_clip = (frame_times > start + 1e-3) & (frame_times < end - 1e-3)
    times = np.append(start, frame_times[is_in_clip])
    ticks = np.rint((np.append(times, end) - start) / float(_TIME_BASE)).astype(int).tolist()
    durations_by_tick = dict(zip(ticks, np.diff(ticks).tolist(), strict=False))
    encoder = stream.codec_context
    encoder.pix_fmt, encoder.time_base = "yuv420p", _TIME_BASE

    def encode_frames() -> Iterator[Any]:
        images = decode_images_at(source_path, timeline, times, short_side, seek=True)
        for tick, image in zip(ticks, images, strict=False):
            if not tick:  # yuv420p requires even sizes
                encoder.height, encoder.width = (size + size % 2 for size in image.shape[:2])
            frame = av.VideoFrame.from_ndarray(image)
            frame.pts, frame.time_base = tick, _TIME_BASE
            yield from stream.encode(frame)
        yield from stream.encode()

    for packet in encode_frames():
        packet.duration = durations_by_tick[packet.pts]
        yield packet


def _encode_audio(av: Any, stream: Any, container: Any, start: float, end: float) -> Iterator[Any]:
    """Yield the packets of the first audio stream, from `start` to `end` on its own clock."""
    if start > _SEEK_MARGIN_SECONDS:
        container.seek(int((start - _SEEK_MARGIN_SECONDS) * av.time_base))
    resampler = av.AudioResampler("fltp", "stereo", _SAMPLE_RATE)
    sample_count, sample_offset = round((end - start) * _SAMPLE_RATE), None
    for decoded_frame in _decode_audio_frames(av, container):
        if sample_offset is None:
            sample_offset = round(((decoded_frame.time or 0) - start) * _SAMPLE_RATE)
        for resampled_frame in resampler.resample(decoded_frame):
            samples = resampled_frame.to_ndarray()
            samples = samples[:, max(-sample_offset, 0) : max(sample_count - sample_offset, 0)]
            if samples.size:
                frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", "stereo")
                frame.sample_rate, frame.pts = _SAMPLE_RATE, max(sample_offset, 0)
                yield from stream.encode(frame)
            sample_offset += resampled_frame.samples
        if sample_offset >= sample_count:
            break
    yield from stream.encode()


def _decode_audio_frames(av: Any, container: Any) -> Iterator[Any]:
    """Skip invalid packets: a seek in an MPEG program stream may land inside an audio frame."""
    for packet in container.demux(audio=0):
        with contextlib.suppress(av.InvalidDataError):
            yield from packet.decode()
