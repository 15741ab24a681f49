"""The record of a model's training features and encoder, and the check of features against it."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from selftrain.core.span_head import FinetuningState
from selftrain.data.dataset import GroundingDataset
from selftrain.data.metadata import DatasetMetadata
from selftrain.data.stream_order import (
    ProvidedFeatures,
    SampleStatistics,
    StreamRecord,
    check_same_extractor,
    compute_path_labels,
    find_column_permutation,
)
from selftrain.data.text_inputs import TextFeatureRecord
from selftrain.errors import InputError
from selftrain.io.features import Features, Frames
from selftrain.io.text_files import format_examples, pluralize_count
from selftrain.utils.pretrained import PretrainedModel

FINETUNING_SPLIT = "fine-tuning"
FINETUNED_WARNING = (
    "The model is fine-tuned on timestamps, so its scores are not weakly supervised."
)

_MAX_SAMPLED_VIDEOS = 64
_MAX_SAMPLED_FRAMES = 256  # per video
_HASH_BYTES = 6  # a multiple of 3, so that base64 needs no padding


@attrs.frozen
class Provenance:
    """A record of a model's training data and encoder. It is saved with the model.

    Attributes:
        streams: the feature streams, in the order of the model's input columns.
        encoder: the text encoder whose space the features share.
        video_hashes: concatenated hashes of the video ids, under "training", "validation" and
            "fine-tuning".
        is_untrained: whether the weights are still random.
        rows_per_second: the rate of the training features, if it is known and constant.
        text_features: the precomputed text features, or those of a custom encoder.
        finetuning: the parameters fitted to timestamps; None if the model is weakly supervised.
    """

    streams: tuple[StreamRecord, ...] = ()
    encoder: PretrainedModel | None = None
    video_hashes: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    is_untrained: bool = False
    rows_per_second: float | None = None
    text_features: TextFeatureRecord | None = None
    finetuning: FinetuningState | None = None

    @classmethod
    def from_metadata(cls, metadata: DatasetMetadata) -> Provenance:
        streams = inspect_scanned_features(metadata).streams
        if len(streams) > 1:
            statistics = np.stack([metadata.mean, metadata.std])
            stream_statistics = np.split(statistics, np.cumsum(metadata.feature_dims)[:-1], axis=1)
            streams = tuple(
                attrs.evolve(stream, mean=mean.tolist(), deviation=deviation.tolist())
                for stream, (mean, deviation) in zip(streams, stream_statistics, strict=True)
            )
        return cls(streams, rows_per_second=metadata.rows_per_second)

    @property
    def extractor(self) -> Mapping[str, Any] | None:
        """The extractor record, if it wrote the only stream."""
        return self.streams[0].extractor if len(self.streams) == 1 else None

    def match_feature_streams(self, provided: ProvidedFeatures) -> NDArray[np.int64] | None:
        """Reject features of another encoder. Return the column permutation, if one is needed."""
        column_permutation = find_column_permutation(self.streams, provided)
        if len(provided.streams) == 1:
            self.check_extractor(provided.streams[0].extractor, provided.name)
        return column_permutation

    def check_extractor(self, extractor: Mapping[str, Any] | None, features_name: str) -> None:
        """The part of `match_feature_streams` that needs only the extractor record."""
        if self.extractor is not None:
            check_same_extractor(self.extractor, extractor, features_name)
        elif self.encoder is not None:
            check_text_encoder(self.encoder, extractor, features_name)

    def add_extractor(self, extractor: Mapping[str, Any] | None) -> Provenance:
        """Return a copy that records `extractor`, if the only stream has no record yet."""
        if len(self.streams) > 1 or self.extractor is not None:
            return self
        return attrs.evolve(self, streams=(attrs.evolve(self.streams[0], extractor=extractor),))

    def add_videos(self, split: str, metadata: DatasetMetadata | None) -> Provenance:
        """Return a copy that also records the videos of `metadata` under `split`."""
        if metadata is None:
            return self
        features = metadata.source if isinstance(metadata.source, Features) else None
        return self.add_video_ids(split, metadata.video_ids, features)

    def add_video_ids(
        self, split: str, videos: Iterable[str], features: Features | None
    ) -> Provenance:
        """Return a copy that also records `videos`, and their keys in `features`, under `split`."""
        hashes = self._get_hashes(split)
        for video in videos:
            if features is not None:
                hashes |= _hash_video(video, features)
            elif not video.startswith("item "):  # an item without an id is named by its index
                hashes |= _hash_video(video)
        video_hashes = {**self.video_hashes, split: "".join(sorted(hashes))}
        return attrs.evolve(self, video_hashes=video_hashes)

    def describe_overlap(self, dataset: GroundingDataset) -> list[str]:
        """Return a warning if the model is fine-tuned, and one per split that shares videos."""
        warnings = [] if self.finetuning is None else [FINETUNED_WARNING]
        for split in self.video_hashes:
            if shared_videos := self.find_shared_videos(split, dataset):
                warnings.append(
                    f"These rows share {pluralize_count(len(shared_videos), 'video')} with the "
                    f"model's {split} rows ({format_examples(shared_videos)}), so their scores may "
                    "be inflated."
                )
        return warnings

    def find_shared_videos(self, split: str, dataset: GroundingDataset) -> list[str]:
        """Return the sorted ids of the videos of `dataset` that are recorded under `split`."""
        hashes, videos = self._get_hashes(split), {row.video for row in dataset.annotations.rows}
        return sorted(video for video in videos if hashes & _hash_video(video, dataset.features))

    def _get_hashes(self, split: str) -> set[str]:
        concatenated_hashes, hash_length = self.video_hashes.get(split, ""), _HASH_BYTES * 4 // 3
        return {
            concatenated_hashes[start : start + hash_length]
            for start in range(0, len(concatenated_hashes), hash_length)
        }


def _hash_video(video: str, features: Features | None = None) -> set[str]:
    """Hash a video's id and its key in the store, which differ if the id is an alias."""
    key = None if features is None else features.streams[0].find_key(video)
    digests = (
        hashlib.blake2b(name.encode(errors="replace"), digest_size=_HASH_BYTES).digest()
        for name in {video, key or video}
    )
    return {base64.b64encode(digest).decode() for digest in digests}


def get_store_encoder(
    extractor: Mapping[str, Any] | None, *, offline: bool = False
) -> PretrainedModel | None:
    """Return the text encoder that an extractor record names."""
    if not extractor or not extractor.get("text_encoder"):
        return None
    return PretrainedModel.from_extractor_record(extractor) or PretrainedModel.from_name(
        extractor["text_encoder"], offline=offline
    )


def check_text_encoder(
    encoder: PretrainedModel, extractor: Mapping[str, Any] | None, features_name: str
) -> None:
    """Reject a text encoder other than the one that an extractor record names."""
    expected = get_store_encoder(extractor, offline=True)
    if expected is not None and not encoder.is_same_model(expected):
        raise InputError(
            f"{features_name} was extracted for the text encoder {expected.describe()}, not for "
            f"{encoder.describe()}. Use the store's encoder, or extract the features with this one."
        )


def inspect_scanned_features(metadata: DatasetMetadata) -> ProvidedFeatures:
    statistics = metadata.mean, metadata.std, len(metadata.video_ids)
    if isinstance(metadata.source, Features):
        return _inspect_feature_streams(metadata.source, lambda: statistics)
    stream = StreamRecord(sum(metadata.feature_dims), extractor=metadata.extractor)
    return ProvidedFeatures("The dataset", (stream,), lambda: statistics)


def inspect_dataset_features(dataset: GroundingDataset) -> ProvidedFeatures:
    def compute_statistics() -> SampleStatistics:
        videos = sorted({row.video for row in dataset.annotations.rows})
        return _compute_channel_statistics(
            map(dataset.frames, _subsample_evenly(videos, _MAX_SAMPLED_VIDEOS))
        )

    return _inspect_feature_streams(dataset.features, compute_statistics)


def inspect_video_features(frames: Frames) -> ProvidedFeatures:
    streams = (StreamRecord(frames.shape[1]),)
    return ProvidedFeatures("The video", streams, lambda: _compute_channel_statistics([frames]))


def _inspect_feature_streams(
    features: Features, compute_statistics: Callable[[], SampleStatistics]
) -> ProvidedFeatures:
    path_labels = compute_path_labels(
        [str(Path(stream.store.name).absolute()) for stream in features.streams]
    )
    streams = (
        StreamRecord(stream.feature_dim, name, stream_labels, stream.store.extractor_record)
        for stream, name, stream_labels in zip(
            features.streams, features.stream_names, path_labels, strict=True
        )
    )
    return ProvidedFeatures(features.name, tuple(streams), compute_statistics)


def _compute_channel_statistics(videos: Iterable[Frames]) -> SampleStatistics:
    samples = [_subsample_evenly(frames, _MAX_SAMPLED_FRAMES).copy() for frames in videos]
    frames = np.concatenate(samples)
    return frames.mean(axis=0, dtype=np.float64), frames.std(axis=0, dtype=np.float64), len(samples)


def _subsample_evenly(items: Sequence[str] | Frames, max_count: int) -> Any:
    return items[:: -(-len(items) // max_count)]
