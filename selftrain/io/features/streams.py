"""Concatenating several stores, indexed by the video ids of the annotations."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from selftrain.errors import InputError
from selftrain.io.features.arrays import Frames
from selftrain.io.features.read_cache import read_frames
from selftrain.io.features.speech import SpeechStore, find_speech_store
from selftrain.io.features.store import FeatureStore
from selftrain.io.features.unpadding import Padding, detect_padding
from selftrain.io.rows import Annotations
from selftrain.io.text_files import format_examples, format_value
from selftrain.io.video_ids import VideoIdMatcher

# Extractors with the same feature rate may differ by one or two final clips.
MAX_ROW_DIFFERENCE = 2
_MAX_DIM_PROBES = 100


class Stream:
    """A store with its feature dimension, its padding and a cache of id lookups."""

    def __init__(self, store: FeatureStore) -> None:
        self.store = store
        self._keys_by_video: dict[str, str | None] = {}
        self._first_key, self.feature_dim = self._probe_feature_dim()
        self.padding: Padding | None = None
        self._durations: Mapping[str, float | None] = {}

    def _probe_feature_dim(self) -> tuple[str, int]:
        # An invalid array is skipped here, and reported when a row needs it.
        errors = []
        for key in islice(self.store, _MAX_DIM_PROBES):
            try:
                return key, self.store.read(key).shape[1]
            except InputError as error:
                errors.append(str(error))
        raise InputError(
            errors[0]
            if errors
            else (
                f"{self.store.name} is empty: it contains no features. Pass an HDF5 file with one "
                "array per video, or a directory of .npy, .npz, .pt or .h5 files. To extract "
                "features from video files, run `selftrain extract`."
            )
        )

    def find_key(self, video: str) -> str | None:
        """Return the key under which `video` is stored, or None."""
        if video not in self._keys_by_video:
            self._keys_by_video[video] = (
                video if video in self.store else self._id_matcher.find_nearest(video)
            )
        return self._keys_by_video[video]

    @cached_property
    def _id_matcher(self) -> VideoIdMatcher:
        return VideoIdMatcher(self.store, self.store.name)

    def get_key(self, video: str) -> str:
        if (key := self.find_key(video)) is None:
            hint = self.get_missing_video_hint()
            raise InputError(f"{self.store.name} lacks the video {format_value(video)}. {hint}")
        return key

    def get_missing_video_hint(self) -> str:
        """Return the hint for an error about missing videos."""
        examples = f"Stored ids include {format_examples(list(islice(self.store, 3)))}."
        missing_videos = {video for video, key in self._keys_by_video.items() if key is None}
        for key in self.store:
            if key.isdecimal() and (unpadded_id := key.lstrip("0") or "0") in missing_videos:
                return (
                    f"{examples} The store contains {format_value(key)}, which a spreadsheet "
                    f"converts to {format_value(unpadded_id)}. Format the video column as text, "
                    "and restore the leading zeros."
                )
        return f"{examples} Extract the missing videos, or fix or remove their rows."

    def read(self, video: str) -> Frames:
        key = self.get_key(video)
        frames = read_frames(self.store, key)
        if frames.shape[1] != self.feature_dim:
            raise InputError(
                f"{self.store.format_location(key)} has feature dimension {frames.shape[1]}, but "
                f"{format_value(self._first_key)} has {self.feature_dim}. Extract every video "
                "with the same model, as (T, D) with time first."
            )
        if self.padding is None:
            return frames
        return self.padding.remove_from(frames, self._durations.get(video))

    def count_rows(self, video: str) -> int:
        row_count = None if self.padding else self.store.read_row_count(self.get_key(video))
        return row_count or len(self.read(video))

    def get_recorded_duration(self, video: str) -> float | None:
        """Return the video's length in seconds, if `extract` recorded it."""
        key = self.find_key(video)
        return None if key is None else self.store.read_duration(key)

    def remove_padding(self, durations: Mapping[str, float | None]) -> Stream:
        """Return a stream that removes the store's padding, or this one if there is none.

        Speech is instead padded with silence to `durations`, which subtitles do not state.
        """
        if isinstance(self.store, SpeechStore):
            durations_by_key = {}
            for video, seconds in durations.items():
                with contextlib.suppress(InputError):  # reported when a row needs the video
                    if seconds and (key := self.find_key(video)) is not None:
                        durations_by_key[key] = seconds
            return Stream(self.store.copy_with_durations(durations_by_key))
        if self.store.extractor_record is not None:  # `extract` never pads
            return self
        padding = self.padding or detect_padding(
            self._try_read_padded_frames, durations, self.store
        )
        if padding is None:
            return self
        stream = copy.copy(self)
        stream.padding, stream._durations = padding, {**self._durations, **durations}
        return stream

    def _try_read_padded_frames(self, video: str) -> Frames | None:
        try:
            key = self.find_key(video)
            return None if key is None else self.store.read(key)
        except InputError:  # reported if and when a row needs the video
            return None


class Features:
    """The features of all videos, read lazily. Picklable and fork-safe. See `open_features`.

    Attributes:
        streams: The feature streams, in column order.
        name: The streams' paths, for messages.
        stream_names: The streams' file names.
        widths: The feature dimension of each stream.
    """

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.streams = tuple(streams)
        names = [stream.store.name for stream in streams]
        self.name = " + ".join(names)
        self.stream_names = tuple(PurePath(name).name or name for name in names)
        self.widths = tuple(stream.feature_dim for stream in streams)

    def __repr__(self) -> str:
        return f"Features({self.name!r}, widths={self.widths})"

    @property
    def extractor(self) -> dict[str, Any] | None:
        """The record of `extract`, if it wrote the only stream."""
        return self.streams[0].store.extractor_record if len(self.streams) == 1 else None

    def __contains__(self, video: str) -> bool:
        return all(stream.find_key(video) is not None for stream in self.streams)

    def read(self, video: str) -> Frames:
        """Return the finite, unnormalized (T, sum(widths)) float32 frames of `video`.

        Raises:
            InputError: The id is missing or ambiguous, an array is invalid, or the streams' lengths
                differ by more than `MAX_ROW_DIFFERENCE`.
        """
        return self.concatenate_streams(video, [stream.read(video) for stream in self.streams])

    def concatenate_streams(self, video: str, stream_arrays: Sequence[Frames]) -> Frames:
        """Concatenate one video's streams along D, truncated to the shortest stream."""
        if len(stream_arrays) == 1:
            return stream_arrays[0]
        lengths = [len(array) for array in stream_arrays]
        if max(lengths) - min(lengths) > MAX_ROW_DIFFERENCE:
            raise InputError(
                f"{self.name}, video {format_value(video)}: the streams have "
                f"{' and '.join(map(str, lengths))} rows, so they are not aligned in time. "
                "Extract or resample them at one rate."
            )
        return np.concatenate([array[: min(lengths)] for array in stream_arrays], axis=1)

    def get_recorded_duration(self, video: str) -> float | None:
        """Return the video's duration in seconds if `extract` recorded it, otherwise None."""
        recorded_durations = (stream.get_recorded_duration(video) for stream in self.streams)
        return next(filter(None, recorded_durations), None)

    def list_videos(self) -> list[str]:
        """Return the ids of the videos that every stream has. A moved video has its latest id."""
        first_stream, *other_streams = self.streams
        return [
            video
            for video in first_stream.store.list_videos()
            if all(stream.find_key(video) is not None for stream in other_streams)
        ]

    def get_source_path(self, video: str) -> Path | None:
        """Return the path of the video file if `extract` recorded it, otherwise None."""
        paths = (stream.store.read_source_path(stream.get_key(video)) for stream in self.streams)
        return next(filter(None, paths), None)

    def get_transcript(self, video: str, start: float, end: float) -> str:
        """Return the stored subtitles that overlap `start` to `end` seconds, or ""."""
        key = self.streams[0].find_key(video) or video
        return self._speech_store.read_transcript(key, start, end) if self._speech_store else ""

    @cached_property
    def _speech_store(self) -> SpeechStore | None:
        """Cached, since a new store lists all its arrays to establish that a video is absent."""
        return find_speech_store(self.streams[0].store)

    def count_rows(self, video: str) -> int:
        """Return `len(self.read(video))`, from the arrays' headers where possible."""
        return min(stream.count_rows(video) for stream in self.streams)

    def restore_padding(self) -> Features:
        """Return features whose `read` returns all stored rows."""
        return Features(
            [Stream(stream.store) if stream.padding else stream for stream in self.streams]
        )

    def remove_padding(self, annotations: Annotations) -> Features:
        """Return features whose `read` omits the padding detected from the rows' durations."""
        durations = {row.video: row.duration for row in annotations.rows}
        durations |= annotations.listed_durations
        streams = tuple(stream.remove_padding(durations) for stream in self.streams)
        return self if streams == self.streams else Features(streams)
