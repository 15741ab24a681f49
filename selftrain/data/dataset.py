"""The dataset of (video, sentence) rows, whose features are read lazily."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import default_collate_fn_map

from selftrain.errors import InputError
from selftrain.io.annotations import read_annotations
from selftrain.io.durations import DurationResolver
from selftrain.io.features import open_features
from selftrain.io.rows import Row
from selftrain.io.text_features import (
    SENTENCE_FEATURES_KEY,
    TOKEN_FEATURES_KEY,
    TextFeature,
    TextFeatureStore,
    get_inline_features,
)


class Sample(dict[str, Any]):
    """One pair: `frames` (T, D), `sentence`, `video` and any text features. No timestamps."""


def _collate_samples(samples: Sequence[Sample], **_: Any) -> dict[str, Any]:
    frames = [sample["frames"] for sample in samples]
    lengths = torch.tensor([len(video) for video in frames])
    return {key: [sample[key] for sample in samples] for key in samples[0]} | {
        "frames": pad_sequence(frames, batch_first=True),
        "frame_mask": torch.arange(int(lengths.max())) < lengths[:, None],
    }


# torch's documented extension point, so that a plain DataLoader pads videos of different lengths.
default_collate_fn_map[Sample] = _collate_samples


class GroundingDataset(Dataset[Sample]):
    """A map-style dataset of (video, sentence) rows, with lazily read features.

    An item is a dict with `frames`, an unnormalized (T, D) float32 tensor, `sentence` and `video`.
    The default collate function pads `frames` to (B, T, D) and adds a (B, T) `frame_mask`. With
    text features, an item also has (E,) `text_features` and (S, F) `token_features`.

    Args:
        annotations: A file in any layout of docs/data.md, a DataFrame, or records.
        features: A file, a directory, a mapping from video id to array, or a list of these.
        layout: The annotation layout or a custom reader. None detects it.
        durations: Video durations in seconds: one or more CSV paths, or a mapping by video id.
        seconds_per_feature: Seconds per feature row. Supplies missing durations and validates the
            others.
        text_features: Precomputed (D,) or (L, D) arrays by qid: a path in any layout of `features`,
            or a mapping. Without it, a `query_feat` field of the annotations is used.

    Raises:
        InputError: An argument is invalid, a file cannot be opened, or `text_features` lacks a
            qid. Arrays are validated when they are read.
    """

    def __init__(
        self,
        annotations: Any,
        features: Any,
        *,
        layout: Any = None,
        durations: Any = None,
        seconds_per_feature: float | None = None,
        text_features: Any = None,
    ) -> None:
        if seconds_per_feature is not None and not 0 < seconds_per_feature < math.inf:
            raise InputError(
                f"seconds_per_feature must be a finite number above 0, got {seconds_per_feature}."
            )
        self.annotations = read_annotations(annotations, layout=layout, durations=durations)
        self.features = open_features(features).remove_padding(self.annotations)
        self.text_features = None if text_features is None else TextFeatureStore(text_features)
        self.get_text_features()
        self.seconds_per_feature = seconds_per_feature
        self.substitutes: Mapping[str, str] = {}
        self._row_counts: dict[str, int] = {}  # by video; shared with copies, like the features
        self._resolver: DurationResolver | None = None

    def __len__(self) -> int:
        return len(self.annotations.rows)

    def __getitem__(self, index: int) -> Sample:
        row = self.annotations.rows[index]
        frames = torch.from_numpy(self.frames(row.video))
        return Sample(
            frames=frames, sentence=row.sentence, video=row.video, **self.read_text_fields(index)
        )

    def get_text_features(self, rows: Sequence[Row] | None = None) -> list[TextFeature] | None:
        """Return the lazily read text features of `rows`, by default all, or else None.

        Raises:
            InputError: Some rows lack them.
        """
        rows = self.annotations.rows if rows is None else rows
        if self.text_features is None:
            return get_inline_features(rows, self.annotations.name)
        return self.text_features.get_features(rows)

    def read_text_fields(self, index: int) -> dict[str, torch.Tensor]:
        """Return an item's `text_features` and `token_features`, or {} if the row has none."""
        if (features := self.get_text_features([self.annotations.rows[index]])) is None:
            return {}
        return {
            SENTENCE_FEATURES_KEY: torch.tensor(features[0].read_sentence_vector()),
            TOKEN_FEATURES_KEY: torch.from_numpy(features[0].read_token_features()),
        }

    def frames(self, video: str) -> NDArray[np.float32]:
        """Return the raw (T, D) float32 features of the video id `video`, without padding."""
        return self.features.read(self.get_source_video(video))

    def get_source_video(self, video: str) -> str:
        """Return the id of the video whose frames are read for `video`. See `substitute_videos`."""
        return self.substitutes.get(video, video)

    def duration(self, index: int) -> float:
        """Return the duration in seconds of the video of row `index`.

        Raises:
            InputError: No source has a duration, or two sources conflict.
        """
        if self._resolver is None or self._resolver.annotations is not self.annotations:
            self._resolver = DurationResolver(
                self.annotations, self.features, self.seconds_per_feature, self._row_counts
            )
        row = self.annotations.rows[index]
        seconds = self._resolver.resolve_row(row)
        if not seconds:
            raise InputError(
                f"{self.annotations.name}: the video {row.video!r} has no duration, which is "
                "required to convert predictions to seconds. Add a duration field, or pass "
                "--durations or --seconds-per-feature."
            )
        return seconds

    def durations(self) -> NDArray[np.float64]:
        """Return the (N,) `duration` of every row, in seconds."""
        return np.array([self.duration(index) for index in range(len(self))], np.float64)

    def replace_rows(self, rows: Iterable[Row]) -> GroundingDataset:
        """Return a copy with other rows and the same features."""
        dataset = copy.copy(self)
        dataset.annotations = attrs.evolve(self.annotations, rows=tuple(rows))
        return dataset

    def select_rows(self, indices: Iterable[int]) -> GroundingDataset:
        """Return a copy with only the rows at `indices`, in that order."""
        return self.replace_rows(self.annotations.rows[int(index)] for index in indices)

    def restore_padding(self) -> GroundingDataset:
        """Return a copy whose frames include the store's padding."""
        dataset = copy.copy(self)
        dataset.features = self.features.restore_padding()
        dataset._row_counts, dataset._resolver = {}, None
        return dataset

    def substitute_videos(self, substitutes: Mapping[str, str]) -> GroundingDataset:
        """Return a copy that reads each video's frames from its substitute. Durations are kept."""
        dataset = copy.copy(self)
        dataset.substitutes = substitutes
        return dataset
