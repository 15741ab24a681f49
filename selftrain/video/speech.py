"""The speech modality: sentence embeddings of subtitles, at a fixed rate over time."""

import functools
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from selftrain.errors import InputError
from selftrain.models.zero_shot import ZERO_SHOT_BACKBONE
from selftrain.utils.console import print_stderr
from selftrain.utils.devices import choose_device
from selftrain.utils.filesystem import PathLike
from selftrain.utils.pretrained import PretrainedModel, normalize_model_name
from selftrain.utils.registry import load_extension
from selftrain.video import DEFAULT_SPEECH_MODEL
from selftrain.video.encoding import EncodedVideo
from selftrain.video.extractor import create_extractor_record
from selftrain.video.passages import (
    ROWS_PER_SECOND,
    create_passages,
    forward_fill_silent_rows,
    pool_passages,
    subtract_local_mean,
)
from selftrain.video.sources import FileFingerprint, compute_fingerprint
from selftrain.video.subtitles import Cue, read_subtitles

_MAX_DURATION_SECONDS = 72 * 3600
_MIN_GROUP_CUE_COUNT = 1024  # the passages of a group are sorted by length and batched together


class SubtitleEncoder:
    """Encodes subtitle files with a sentence encoder, whose weights are loaded on first use.

    Args:
        model: A Hub id or a directory. None selects the model of `stored_record`, or the default.
        stored_record: The record of the store's speech modality, which pins the Hub revision.

    Attributes:
        record: The settings that determine the features.
    """

    def __init__(
        self, model: PathLike | None, device: str | None, stored_record: Mapping[str, Any] | None
    ) -> None:
        stored_record = stored_record or {}
        name = normalize_model_name(model or stored_record.get("model", DEFAULT_SPEECH_MODEL))
        if name == stored_record.get("model") and "revision" in stored_record:
            name = f"{name}@{stored_record['revision']}"
        self._pretrained_model = PretrainedModel.from_name(name)
        self._device = choose_device(device, allow_any_type=True)
        self.model = self.text_encoder = self._pretrained_model.repository
        self.version, self.revision = self._pretrained_model.digest, self._pretrained_model.revision
        self.record = create_extractor_record("speech", self, ROWS_PER_SECOND)

    def encode_files(
        self, paths: Mapping[str, Path], *, quiet: bool
    ) -> Generator[tuple[str, EncodedVideo | InputError | None]]:
        """Yield each video id with its features, its error, or None if the file has no text."""
        pending_files: dict[str, tuple[FileFingerprint, list[Cue]]] = {}
        cue_count = 0
        for file_count, (video_id, path) in enumerate(paths.items(), 1):
            try:
                fingerprint, cues = compute_fingerprint(path), read_subtitles(path)
                _check_duration(path, cues)
            except InputError as error:
                yield video_id, error
                continue
            if not cues:
                yield video_id, None
                continue
            pending_files[video_id] = fingerprint, cues
            if (cue_count := cue_count + len(cues)) >= _MIN_GROUP_CUE_COUNT:
                yield from self._encode_file_group(pending_files)
                pending_files, cue_count = {}, 0
                if not quiet:
                    print_stderr(f"{file_count} of {len(paths)} subtitle files")
        if pending_files:
            yield from self._encode_file_group(pending_files)

    def _encode_file_group(
        self, files: Mapping[str, tuple[FileFingerprint, list[Cue]]]
    ) -> Generator[tuple[str, EncodedVideo | InputError]]:
        if isinstance(network := self._network, InputError):
            yield from ((video_id, network) for video_id in files)
            return
        passages_by_id = {video_id: create_passages(cues) for video_id, (_, cues) in files.items()}
        texts = sorted(
            {"", *(cue.text for passages in passages_by_id.values() for cue in passages)}
        )
        vectors = network(texts, self._device).cpu().numpy()
        vectors_by_text = dict(zip(texts, vectors, strict=True))
        for video_id, (fingerprint, cues) in files.items():
            passages = passages_by_id[video_id]
            embeddings = np.stack([vectors_by_text[passage.text] for passage in passages])
            rows = pool_passages(passages, embeddings)
            rows = subtract_local_mean(forward_fill_silent_rows(rows, vectors_by_text[""]))
            duration = max(passage.end for passage in passages)
            yield video_id, EncodedVideo(rows, duration, fingerprint, cues)

    @functools.cached_property
    def _network(self) -> Any:
        """The text encoder of queries, or its `InputError`, which must not abort the extraction."""
        model = self._pretrained_model
        try:
            if _is_image_text_model(model):
                raise InputError(
                    f"{model.name} is an image-text model. Pass a sentence encoder as "
                    f"--speech-model, such as {DEFAULT_SPEECH_MODEL}."
                )
            encoder = load_extension("backbone", ZERO_SHOT_BACKBONE).create_text_encoder(model)
            encoder.load()
            return encoder
        except InputError as error:
            return error


def _is_image_text_model(model: PretrainedModel) -> bool:
    """Return False for a missing model too, which loading reports."""
    directory = model.find_matching_directory({"config.json": None})
    return directory is not None and b'"vision_config"' in (directory / "config.json").read_bytes()


def _check_duration(path: Path, cues: Sequence[Cue]) -> None:
    if (end := max((cue.end for cue in cues), default=0)) > _MAX_DURATION_SECONDS:
        raise InputError(
            f"{path} has a cue that ends at {end / 3600:.0f} hours, above the limit of "
            f"{_MAX_DURATION_SECONDS // 3600}. Fix its timestamp, or split the file."
        )
