"""Decoding a video's audio track, and finding the speech in it."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from selftrain.errors import InputError
from selftrain.utils.registry import optional_module
from selftrain.video.container import open_video, read_timeline

SAMPLE_RATE = 16_000
_BLOCK_SECONDS = 300  # of audio in memory
_MAX_CHUNK_SECONDS = 29.0  # Whisper's input is 30 s
_MAX_INTERVAL_SECONDS = 28.0
_PADDING_MILLISECONDS = 300
# Speech probabilities (high, low). Low applies within `_MAX_EXTENSION_SECONDS` of a high interval.
_SPEECH_THRESHOLDS = (0.5, 0.3)
_MAX_EXTENSION_SECONDS = 2.0

Waveform = NDArray[np.float32]


@attrs.frozen(eq=False)
class SpeechChunk:
    """Periods of voice activity, joined without the silence between them.

    Attributes:
        samples: (N,) mono samples at `SAMPLE_RATE`: those of each interval, concatenated.
        intervals: The (start, end) of each period, in seconds of the video.
    """

    samples: Waveform
    intervals: tuple[tuple[float, float], ...]

    def convert_to_video_time(self, chunk_seconds: float) -> float:
        """Map a time in `samples` to the video, up to the end of the last interval."""
        for start, end in self.intervals:
            if chunk_seconds <= end - start:
                break
            chunk_seconds -= end - start
        else:
            return end
        return start + chunk_seconds

    def count_voiced_seconds(self, start: float, end: float) -> float:
        return sum(last - first for first, last in self.intersect_intervals(start, end))

    def intersect_intervals(self, start: float, end: float) -> list[tuple[float, float]]:
        """Return the parts of `intervals` between `start` and `end`."""
        clipped_intervals = ((max(first, start), min(last, end)) for first, last in self.intervals)
        return [(first, last) for first, last in clipped_intervals if first < last]

    def crop_to_interval(self, start: float, end: float) -> SpeechChunk:
        """Return the speech between `start` and `end`, of which there must be some."""
        first_index, last_index = (
            round(self.count_voiced_seconds(0, time) * SAMPLE_RATE) for time in (start, end)
        )
        intervals = tuple(self.intersect_intervals(start, end))
        return SpeechChunk(self.samples[first_index:last_index], intervals)


def decode_audio(path: Path) -> Iterator[Waveform]:
    """Yield consecutive blocks of the default audio track, if any, as mono at `SAMPLE_RATE`.

    Sample 0 is at time 0 of the video. A late start and gaps are filled with silence.

    Raises:
        InputError: The file cannot be decoded.
    """
    av = optional_module("av", "video")
    start_time = read_timeline(path).start_time
    with open_video(path) as (container, _):
        if (stream := container.streams.best("audio")) is None:
            return
        if stream.codec_context is None:
            raise InputError(f"{path} uses an audio codec that PyAV cannot decode. Re-encode it.")
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_abuffer(template=stream),
            graph.add("asetpts", f"PTS-({start_time})/TB"),
            graph.add("aresample", f"{SAMPLE_RATE}:async=1:first_pts=0"),
            graph.add("aformat", "sample_fmts=flt:channel_layouts=mono"),
            graph.add("asetnsamples", f"n={_BLOCK_SECONDS * SAMPLE_RATE}:p=0"),
            graph.add("abuffersink"),
        ).configure()
        for frame in itertools.chain(container.decode(stream), [None]):  # None flushes the graph
            graph.push(frame)
            try:
                while True:
                    yield graph.pull().to_ndarray()[0]
            except av.BlockingIOError, av.EOFError:
                continue


def find_speech_chunks(blocks: Iterable[Waveform]) -> Iterator[SpeechChunk]:
    """Pack the speech in consecutive audio blocks into chunks that fill Whisper's input."""
    samples, intervals = np.empty(0, np.float32), list[tuple[float, float]]()
    for start, speech_samples in _iter_speech_intervals(blocks):
        if len(samples) + len(speech_samples) > _MAX_CHUNK_SECONDS * SAMPLE_RATE and intervals:
            yield SpeechChunk(samples, tuple(intervals))
            samples, intervals = samples[:0], []
        samples = np.concatenate([samples, speech_samples])
        intervals.append((start / SAMPLE_RATE, (start + len(speech_samples)) / SAMPLE_RATE))
    if intervals:
        yield SpeechChunk(samples, tuple(intervals))


def _iter_speech_intervals(blocks: Iterable[Waveform]) -> Iterator[tuple[int, Waveform]]:
    """Yield the index of the first sample, and the samples, of each period of voice activity."""
    samples, offset = np.empty(0, np.float32), 0
    for block in itertools.chain(blocks, [None]):
        samples = samples if block is None else np.concatenate([samples, block])
        # Speech near the end may continue in the next block, and is detected again with it.
        consumed_count = len(samples) if block is None else max(0, len(samples) - SAMPLE_RATE)
        for start, end in _detect_voice_activity(samples):
            if end > consumed_count:
                consumed_count = min(consumed_count, start)
                break
            yield offset + start, samples[start:end]
        samples, offset = samples[consumed_count:], offset + consumed_count


def _detect_voice_activity(samples: Waveform) -> list[tuple[int, int]]:
    """Return the (start, end) sample indices of speech."""
    if not len(samples):
        return []
    silero_vad, model = _load_voice_activity_detector()
    probabilities = model.audio_forward(samples, sampling_rate=SAMPLE_RATE)
    high_threshold_intervals, low_threshold_intervals = (
        [
            (interval["start"], interval["end"])
            for interval in silero_vad.get_speech_timestamps_from_probs(
                probabilities,
                threshold=threshold,
                max_speech_duration_s=_MAX_INTERVAL_SECONDS,
                speech_pad_ms=_PADDING_MILLISECONDS,
                audio_length_samples=len(samples),
            )
        ]
        for threshold in _SPEECH_THRESHOLDS
    )
    margin = _MAX_EXTENSION_SECONDS * SAMPLE_RATE
    return [
        (start, end)
        for start, end in low_threshold_intervals
        if any(
            start - margin < last and first < end + margin
            for first, last in high_threshold_intervals
        )
    ]


@functools.cache
def _load_voice_activity_detector() -> tuple[Any, Any]:
    """Return the `silero_vad` module and its model."""
    optional_module("onnxruntime", "video")
    thread_count = torch.get_num_threads()
    silero_vad = optional_module("silero_vad", "video")
    torch.set_num_threads(thread_count)  # importing silero_vad sets it to 1
    return silero_vad, silero_vad.load_silero_vad(sequence=True)
