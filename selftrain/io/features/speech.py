"""The speech modality of a store from `extract`: sentence embeddings of subtitles over time."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from selftrain.io.features.arrays import Frames
from selftrain.io.features.hdf5 import Hdf5Store, read_attribute
from selftrain.io.features.store import FeatureStore, wrap_decoding_errors


class SpeechStore(Hdf5Store):
    """Rows are stored at a fixed rate up to the last cue, and padded with silence when read.

    Subtitles do not state their video's duration. It comes from the image modality if that has
    the video, otherwise from `copy_with_durations`, otherwise from the end of the last cue.
    """

    def __init__(self, image_store: Hdf5Store) -> None:
        # Share the open file: `extract` may have replaced the one at its path.
        self._image_store = image_store
        super().__init__(image_store._path)
        self.name = image_store.name
        self._stated_durations: Mapping[str, float] = {}

    def _get_root(self) -> Any:
        return self._image_store.get_speech_group()

    def copy_with_durations(self, durations: Mapping[str, float]) -> SpeechStore:
        """Return a copy that also uses `durations`, in seconds by key."""
        store = copy.copy(self)
        store._stated_durations = {**self._stated_durations, **durations}
        return store

    def list_videos(self) -> list[str]:
        current_videos = set(self._image_store.list_videos())
        return [
            key
            for key in super().list_videos()
            if key in current_videos or key not in self._image_store
        ]

    def read_duration(self, key: str) -> float | None:
        if key in self._image_store:
            return self._image_store.read_duration(key)
        return self._stated_durations.get(key) or super().read_duration(key)

    def read_row_count(self, key: str) -> int:
        with wrap_decoding_errors(self.format_location(key)):
            return max(
                1, round((self.read_duration(key) or 0) * (self.extractor_record or {})["fps"])
            )

    def read(self, key: str) -> Frames:
        row_count = self.read_row_count(key)
        frames = super().read(key)[:row_count]
        with wrap_decoding_errors(self.format_location(key)):
            return np.pad(frames, ((0, row_count - len(frames)), (0, 0)))

    def read_source_path(self, key: str) -> Path | None:
        return self._image_store.read_source_path(key) if key in self._image_store else None

    def read_transcript(self, key: str, start: float, end: float) -> str:
        if key not in self:
            return ""
        with wrap_decoding_errors(self.format_location(key)):
            cues = json.loads(read_attribute(self._get_node(key), "cues"))
            return " ".join(
                text for cue_start, cue_end, text in cues if cue_start < end and cue_end > start
            )


def find_speech_store(store: FeatureStore) -> SpeechStore | None:
    """Return the speech modality of the file of `store`, or None if it has none."""
    if isinstance(store, SpeechStore):
        return store
    if isinstance(store, Hdf5Store) and store.get_speech_group() is not None:
        return SpeechStore(store)
    return None
