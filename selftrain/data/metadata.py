"""The unlabeled rows of a dataset and its feature statistics, from one scan."""

import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from selftrain.data.adapters import CustomDatasetAdapter
from selftrain.data.dataset import GroundingDataset
from selftrain.data.row_identity import RowIdentity, identify_item, identify_row
from selftrain.data.text_space import pool_segments
from selftrain.errors import InputError
from selftrain.io.dataset_validation import ValidationReport, iter_valid_videos
from selftrain.io.features import Features, Frames
from selftrain.io.features.unpadding import estimate_feature_rate
from selftrain.io.text_features import (
    TextFeature,
    find_text_feature,
    require_all_or_no_text_features,
)

type _ScannedRow = tuple[str, str, float | None]  # video id, sentence, duration

_CHUNK_ROW_COUNT = 4096
_MAX_VIDEO_MEANS = 2048
_MAX_SEGMENT_BYTES = 2**25
_REFERENCE_NORM_QUANTILE = 0.9  # of the norms of nonzero frames
# A frame with more than 8 to 16 times the reference norm is excluded from the statistics.
_MAX_NORM_OCTAVES = 3


@attrs.frozen
class _ChannelStatistics:
    """The count, the (D,) mean and the (D,) sum of squared deviations of some frames."""

    count: int
    mean: NDArray[np.float64]
    squared_deviations: NDArray[np.float64]

    def merge(self, other: _ChannelStatistics) -> _ChannelStatistics:
        """Chan's parallel update, which stays accurate under a large offset."""
        count, delta = self.count + other.count, other.mean - self.mean
        fraction = other.count / count
        squared_deviations = (
            self.squared_deviations + other.squared_deviations + delta**2 * self.count * fraction
        )
        return _ChannelStatistics(count, self.mean + delta * fraction, squared_deviations)


class FeatureStatistics:
    """Accumulates per-channel statistics and a digest over videos, counting each one once.

    Attributes:
        lengths: each video's number of frames, in the order of reading.
        cached_frames: the raw frames of as many videos as fit in `cache_capacity_bytes` bytes.
        video_means: the (D,) mean frame of each of the first videos.
        video_segments: the (S, D) segment means of each of the first videos.
    """

    def __init__(self, cache_capacity_bytes: int = 0) -> None:
        self.lengths: dict[str, int] = {}
        self.cached_frames: dict[str, Frames] = {}
        self.video_means: list[Frames] = []
        self.video_segments: list[Frames] = []
        self._free_segment_bytes = _MAX_SEGMENT_BYTES
        self.digest = hashlib.sha256()
        # Keyed by floor(log2(norm)), so that outliers can be excluded after a single pass.
        self._statistics_by_octave: dict[float, _ChannelStatistics] = {}
        self._free_cache_bytes, self._feature_dim = cache_capacity_bytes, 0

    @property
    def mean(self) -> NDArray[np.float64]:
        """The (D,) mean over the frames of all videos, except outliers."""
        return self._merge_inlier_statistics().mean

    @property
    def std(self) -> NDArray[np.float64]:
        """(D,) the standard deviation of the same frames."""
        channel_statistics = self._merge_inlier_statistics()
        return np.sqrt(channel_statistics.squared_deviations / channel_statistics.count)

    def add_video(self, video: str, frames: Frames) -> None:
        """Accumulate the (T, D) `frames` of `video`. A repeated video id is counted once."""
        self._feature_dim = self._feature_dim or frames.shape[1]
        if frames.shape[1] != self._feature_dim:
            raise InputError(
                f"The video {video!r} has feature dimension {frames.shape[1]}, but previous videos "
                f"have {self._feature_dim}. Extract every video with the same model, as (T, D)."
            )
        if video in self.lengths:
            return
        self.lengths[video] = len(frames)
        self.digest.update(np.ascontiguousarray(frames).data)
        if len(self.video_means) < _MAX_VIDEO_MEANS:
            self.video_means.append(frames.mean(axis=0, dtype=np.float64).astype(np.float32))
            if self._free_segment_bytes > 0:
                self.video_segments.append(pool_segments(frames))
                self._free_segment_bytes -= self.video_segments[-1].nbytes
        for start in range(0, len(frames), _CHUNK_ROW_COUNT):
            self._accumulate_statistics(frames[start : start + _CHUNK_ROW_COUNT].astype(np.float64))
        if frames.nbytes <= self._free_cache_bytes:
            self._free_cache_bytes -= frames.nbytes
            self.cached_frames[video] = frames

    def _accumulate_statistics(self, frames: NDArray[np.float64]) -> None:
        """Accumulate (T, D) `frames`, which may be overwritten."""
        with np.errstate(divide="ignore"):
            octaves = np.log2(np.einsum("td,td->t", frames, frames)) / 2
        octaves = np.floor(octaves + 0.25)  # so that unit vectors are not on a boundary
        distinct_octaves = set(octaves.tolist())
        for octave in distinct_octaves:
            bucket_frames = frames[octaves == octave] if len(distinct_octaves) > 1 else frames
            bucket_frames -= (mean := bucket_frames.mean(axis=0))
            channel_statistics = _ChannelStatistics(
                len(bucket_frames), mean, np.einsum("td,td->d", bucket_frames, bucket_frames)
            )
            previous_statistics = self._statistics_by_octave.get(octave)
            self._statistics_by_octave[octave] = (
                channel_statistics
                if previous_statistics is None
                else previous_statistics.merge(channel_statistics)
            )

    def _merge_inlier_statistics(self) -> _ChannelStatistics:
        octaves = sorted(self._statistics_by_octave)
        counts = np.cumsum(
            [
                self._statistics_by_octave[octave].count if octave > -np.inf else 0
                for octave in octaves
            ]
        )
        reference_octave = octaves[np.searchsorted(counts, _REFERENCE_NORM_QUANTILE * counts[-1])]
        inliers = (
            self._statistics_by_octave[octave]
            for octave in octaves
            if octave <= reference_octave + _MAX_NORM_OCTAVES
        )
        return functools.reduce(_ChannelStatistics.merge, inliers)


@attrs.frozen(eq=False)
class DatasetMetadata:
    """The information about a dataset that training may use. It exposes no timestamps.

    Attributes:
        videos: each row's video, as an index into `video_ids`.
        lengths: each video's number of frames.
        mean, std: (D,) per-channel mean and standard deviation over all frames.
        source: the feature store, or a custom dataset.
        cached_frames: raw frames by video id, which the first `Batcher` consumes.
        rows_per_second: the feature rate, if durations are known and it is constant.
        extractor: the extractor metadata, if `extract` wrote the features.
        warnings: the warnings of dataset validation.
        identities: each row's original qid and video id, and its video's duration.
        text_features: each row's precomputed text features, or None.
        video_means: the (D,) mean frame of each of the first videos.
        video_segments: the (S, D) segment means of each of the first videos.
    """

    sentences: tuple[str, ...]
    videos: NDArray[np.int64]
    video_ids: tuple[str, ...]
    lengths: NDArray[np.int64]
    feature_dims: tuple[int, ...]
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    fingerprint: dict[str, Any]
    source: Features | CustomDatasetAdapter
    cached_frames: dict[str, Frames]
    rows_per_second: float | None = None
    extractor: dict[str, Any] | None = None
    warnings: tuple[str, ...] = ()
    identities: tuple[RowIdentity, ...] = ()
    text_features: list[TextFeature] | None = None
    video_means: Sequence[Frames] = ()
    video_segments: Sequence[Frames] = ()

    def __len__(self) -> int:
        return len(self.sentences)


def scan_dataset(
    source: GroundingDataset | CustomDatasetAdapter, cache_capacity_bytes: int = 0
) -> DatasetMetadata:
    """Read and validate every video once, so that invalid data raises before training starts.

    Args:
        cache_capacity_bytes: Size limit of the raw frames kept in `DatasetMetadata.cached_frames`.
    """
    statistics, report = FeatureStatistics(cache_capacity_bytes), ValidationReport()
    if isinstance(source, GroundingDataset):
        rows, identities = _scan_features(source, statistics, report)
        text_features = source.get_text_features()
        feature_dims, extractor = source.features.widths, source.features.extractor
    else:
        rows, identities, item_features = [], [], []
        for index, (video, item) in enumerate(source.iter_items()):
            statistics.add_video(video, item.frames)
            rows.append((video, item.sentence, source.get_duration(index, item)))
            identities.append(identify_item(source, index, video, item))
            feature = find_text_feature(item.extras, f"item {index}")
            item_features.append(feature and feature.discard_token_features())
        qids = [identity.qid for identity in identities]
        text_features = require_all_or_no_text_features(item_features, qids, "The dataset")
        feature_dims, extractor = (len(statistics.mean),), source.find_extractor()
    lengths = statistics.lengths
    video_indices = {video: index for index, video in enumerate(lengths)}
    sentences = [sentence for _, sentence, _ in rows]
    videos = [video_indices[video] for video, _, _ in rows]
    durations = {video: duration for video, _, duration in reversed(rows)}  # of the first row
    lengths_and_durations = [
        (lengths[video], seconds) for video, seconds in durations.items() if seconds
    ]
    fingerprint = {
        "rows": len(sentences),
        "sentences": hashlib.sha256(json.dumps([sentences, videos]).encode()).hexdigest()[:16],
        "features": statistics.digest.hexdigest()[:16],
    }
    if isinstance(source, CustomDatasetAdapter) and not source.is_deterministic():
        fingerprint |= {"sentences": None, "features": None}  # hashes would prevent resuming
    return DatasetMetadata(
        sentences=tuple(sentences),
        videos=np.array(videos),
        video_ids=tuple(lengths),
        lengths=np.array(list(lengths.values())),
        feature_dims=feature_dims,
        mean=statistics.mean,
        std=statistics.std,
        fingerprint=fingerprint,
        source=source.features if isinstance(source, GroundingDataset) else source,
        cached_frames=statistics.cached_frames,
        rows_per_second=estimate_feature_rate(lengths_and_durations),
        extractor=extractor,
        warnings=tuple(report.warnings),
        identities=tuple(identities),
        text_features=text_features,
        video_means=statistics.video_means,
        video_segments=statistics.video_segments,
    )


def _scan_features(
    dataset: GroundingDataset, statistics: FeatureStatistics, report: ValidationReport
) -> tuple[list[_ScannedRow], list[RowIdentity]]:
    for video, frames in iter_valid_videos(
        report, dataset.annotations, dataset.features, dataset.seconds_per_feature
    ):
        if not dataset.substitutes:
            statistics.add_video(video, frames)
    report.raise_errors()
    rows, identities = [], []
    for index, row in enumerate(dataset.annotations.rows):
        if (video := dataset.get_source_video(row.video)) not in statistics.lengths:
            statistics.add_video(video, dataset.features.read(video))
        identities.append(identity := identify_row(dataset, index))
        rows.append((video, row.sentence, identity.duration))
    return rows, identities
