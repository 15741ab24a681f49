"""Opening a store of one (T, D) array per video, in any of the common layouts."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py

from selftrain.errors import InputError
from selftrain.io.features.arrays import Frames, convert_to_frames
from selftrain.io.features.directories import ArchiveStore, DirectoryStore
from selftrain.io.features.hdf5 import Hdf5Store
from selftrain.io.features.speech import SpeechStore, find_speech_store
from selftrain.io.features.store import FeatureStore, MemoryStore
from selftrain.io.features.streams import Features, Stream
from selftrain.io.text_files import format_value
from selftrain.utils.filesystem import PathLike

__all__ = [
    "FeatureSource",
    "Features",
    "Frames",
    "convert_to_frames",
    "open_features",
    "open_modalities",
]

_StreamSource = PathLike | Mapping[Any, Any] | Features
FeatureSource = _StreamSource | Sequence[_StreamSource]


def open_features(source: FeatureSource) -> Features:
    """Open video features for lazy reading.

    Args:
        source: An HDF5 or .npz file, a directory with one file per video, a mapping from video id
            to (T, D) array, or a list of these. Listed streams are concatenated along D. Of a
            store from `extract`, this opens the image modality, or speech if it has no images.

    Returns:
        A `Features` object. `read(video)` returns a (T, D) float32 array.

    Raises:
        InputError: A source is missing, empty, corrupted or of an unsupported type.
    """
    if isinstance(source, Features):
        return source
    streams: list[Stream] = []
    for item in source if isinstance(source, list | tuple) else [source]:
        streams += item.streams if isinstance(item, Features) else [Stream(open_store(item))]
    if not streams:
        raise InputError("The features list is empty. Pass at least one file or directory.")
    return Features(streams)


def open_modalities(source: FeatureSource) -> dict[str, Features]:
    """Open every modality of `source`, with the arguments and exceptions of `open_features`.

    Returns:
        For a store from `extract`, the features of "image", "speech" or both, which may have
        different videos. For any other source, the single key "features".
    """
    features = open_features(source)
    store = features.streams[0].store
    if features.extractor is None:
        return {"features": features}
    if isinstance(store, SpeechStore):
        return {"speech": features}
    speech_store = find_speech_store(store)
    if speech_store is None or next(iter(speech_store), None) is None:
        return {"image": features}
    return {"image": features, "speech": Features([Stream(speech_store)])}


def open_store(source: object) -> FeatureStore:
    """Open one file, directory or mapping, without reading an array."""
    if isinstance(source, h5py.File):
        source = source.filename
    if isinstance(source, Mapping):
        return MemoryStore(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"features={format_value(source)} has the unsupported type {type(source).__name__}. "
            "Pass a path, or a dict from video id to array."
        )
    path = Path(source)
    if path.is_dir():
        return DirectoryStore(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file or a directory of features. Check the path.")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty. Copy or extract the features again.")
    if path.suffix.lower() == ".npz":
        return ArchiveStore(path)
    if not h5py.is_hdf5(path):
        raise InputError(
            f"{path} is not an HDF5 file, or is corrupted. Pass an HDF5 or .npz file with one "
            "array per video, or a directory with one file per video. To extract features from "
            "video files, run `selftrain extract`."
        )
    store = Hdf5Store(path)
    return store if store.extractor_record is not None else find_speech_store(store) or store
