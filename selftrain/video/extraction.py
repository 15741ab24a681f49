"""Extracting video and subtitle files to a feature store, or to the cache of `locate`."""

import contextlib
import datetime
import hashlib
import json
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import attrs
import torch

from selftrain.errors import InputError
from selftrain.io.features import open_modalities
from selftrain.io.features.hdf5 import SPEECH_GROUP
from selftrain.io.text_files import format_examples
from selftrain.training.distributed import DistributedContext
from selftrain.utils.devices import choose_device
from selftrain.utils.filesystem import PathLike
from selftrain.utils.registry import list_extension_names
from selftrain.video import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_EXTRACTOR,
    DEFAULT_FPS,
    DEFAULT_WHISPER_MODEL,
)
from selftrain.video.discovery import DiscoveredFiles, discover_files
from selftrain.video.encoding import EncodedVideo
from selftrain.video.extractor import Extractor, resolve_extractor
from selftrain.video.progress import encode_videos_with_progress
from selftrain.video.speech import SubtitleEncoder
from selftrain.video.store import ExtractionStore, lock_store, read_stored_extractor_record
from selftrain.video.transcription import TranscriptDirectory, TranscriptionResult
from selftrain.video.updating import UpdateResult, update_store
from selftrain.video.whisper import Transcriber

# A process may wait for another's entire shard.
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=30)


@attrs.frozen
class ExtractionResult:
    """The result of `extract`.

    Attributes:
        extracted: Ids whose image or speech features were added or replaced.
        unchanged: Ids that were already up to date in the store.
        failed: The error message of each file or directory that was skipped, by path.
        reused: The ids in `extracted` that needed no encoding: moved or duplicate files.
        transcribed: Ids whose audio was transcribed.
    """

    extracted: tuple[str, ...]
    unchanged: tuple[str, ...]
    failed: Mapping[Path, str]
    reused: tuple[str, ...] = ()
    transcribed: tuple[str, ...] = ()


def extract(
    videos: PathLike | Iterable[PathLike],
    out: PathLike,
    model: PathLike | None = None,
    *,
    fps: float | None = None,
    extractor: Extractor | str | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    device: str | None = None,
    quiet: bool = False,
    overwrite: bool = False,
    subtitles: bool = True,
    speech_model: PathLike | None = None,
    transcribe: PathLike | None = None,
    whisper_model: PathLike = DEFAULT_WHISPER_MODEL,
    language: str | None = None,
    distributed: bool = False,
) -> ExtractionResult:
    """Encode video files and their subtitles, and add their (T, D) features to an HDF5 store.

    An interrupted run keeps its finished videos, and the same call resumes it. File contents that
    the store already has, under any id, are not encoded again. An existing store supplies the
    defaults of `model`, `fps`, `extractor` and `speech_model`.

    Args:
        videos: A video, SRT or WebVTT file, a directory (searched recursively), or an iterable.
        out: Path of the store to create or update.
        model: The extractor's model, as a Hub id or directory. None selects its default. For a
            store of subtitles alone, it is the default of `speech_model`.
        fps: Frames sampled per second of video, from 0.001 to 240. None selects 1.
        extractor: The name of an installed extractor, or an `Extractor` instance. None selects
            "huggingface".
        batch_size: Frames per call of `Extractor.encode`.
        device: The PyTorch device of named models. None selects a GPU if one is available.
        quiet: Suppress the estimate and the progress output.
        overwrite: Replace the stored features of a video id whose file contents have changed.
            If False, such a file is reported in `failed`.
        subtitles: Encode subtitle files into the store's speech modality.
        speech_model: The sentence encoder of subtitles. None selects
            sentence-transformers/all-MiniLM-L6-v2.
        transcribe: A directory in which Whisper creates VIDEO_ID.srt for videos without subtitles.
        whisper_model: The Hub id or directory of the Whisper model.
        language: A code such as "en": the language to transcribe, and the preferred one among
            subtitle files. None detects each video's language, and prefers the subtitle language
            of the store, then English.
        distributed: Shard the files among the processes of `torchrun`, which must all call this.

    Returns:
        The ids by status, and `failed`, a mapping from path to error message. An invalid file is
        reported there and does not raise.

    Raises:
        InputError: An argument is invalid, the disk is too small, or the store is locked,
            unreadable or was written with other extractor settings.
        PluginError: The extractor violates the `Extractor` protocol.
    """
    if batch_size < 1:
        raise InputError(f"batch_size (--batch-size) must be at least 1, got {batch_size}.")
    if transcribe is not None and not subtitles:
        raise InputError("--transcribe creates subtitles, which --no-subtitles ignores. Omit one.")
    context = _init_distributed_context(device) if distributed else DistributedContext()
    store_path = Path(out).resolve()
    with contextlib.ExitStack() as stack:
        if context.is_main_process:
            stack.enter_context(lock_store(store_path, wait=False))
        image_record = read_stored_extractor_record(store_path)
        image_store = ExtractionStore(store_path, image_record) if image_record else None
        speech_record = read_stored_extractor_record(store_path, SPEECH_GROUP)
        speech_store = (
            ExtractionStore(store_path, speech_record, SPEECH_GROUP)
            if subtitles and speech_record
            else None
        )
        transcript_directory = None if transcribe is None else TranscriptDirectory(Path(transcribe))
        files = discover_files(
            videos,
            include_subtitles=subtitles,
            stored_ids=image_store.entries if image_store else (),
            stored_subtitles=speech_store.get_source_paths() if speech_store else None,
            language=language,
            transcript_directory=transcript_directory.path if transcript_directory else None,
        )
        # Validate the settings of both modalities before any encoding.
        if files.videos:
            frame_extractor, extractor_record = _resolve_extractor_with_store_defaults(
                extractor, model, fps, device, image_record
            )
            image_store = ExtractionStore(store_path, extractor_record)
        if subtitles and (files.subtitles or transcript_directory or speech_record):
            speech_model = speech_model or (None if image_store else model)
            speech_encoder = SubtitleEncoder(speech_model, device, speech_record)
            speech_store = ExtractionStore(store_path, speech_encoder.record, SPEECH_GROUP)
        context.reduce_any(False)  # a barrier: every process has read the store before it changes

        job = _ExtractionJob(files, context, overwrite, quiet or not context.is_main_process)
        if image_store and files.videos:
            job.update_images(image_store, frame_extractor, batch_size)
            if transcript_directory:
                transcriber = Transcriber(whisper_model, language, device)
                job.update_transcripts(image_store, transcript_directory, transcriber)
        if speech_store:
            job.update_speech(speech_store, speech_encoder)
            if context.is_main_process:
                job.check_subtitles(store_path)
    return job.get_result()


def _resolve_extractor_with_store_defaults(
    extractor: Extractor | str | None,
    model: PathLike | None,
    fps: float | None,
    device: str | None,
    stored_record: Mapping[str, Any] | None,
) -> tuple[Extractor, dict[str, Any]]:
    """Call `resolve_extractor`, with each None replaced by the store's setting or the default."""
    defaults = stored_record or {"extractor": DEFAULT_EXTRACTOR, "model": None, "fps": DEFAULT_FPS}
    if extractor is None:
        extractor = defaults["extractor"]
        if extractor not in list_extension_names("extractor"):
            raise InputError(
                f"The store was extracted with extractor={extractor!r}, which is not installed. "
                "Install it, pass an instance as extract(extractor=...), or choose another --out."
            )
    if model is None and isinstance(extractor, str) and extractor.lower() == defaults["extractor"]:
        model = defaults["model"]
    fps = defaults["fps"] if fps is None else fps
    return resolve_extractor(extractor, model, fps, device, stored_record)


@attrs.define
class _ExtractionJob:
    """The stages of `extract`, in order. A stage skips the videos that failed in an earlier one."""

    files: DiscoveredFiles
    context: DistributedContext
    overwrite: bool
    quiet: bool
    image_result: UpdateResult = attrs.Factory(UpdateResult)
    transcription_result: TranscriptionResult = attrs.Factory(TranscriptionResult)
    speech_result: UpdateResult = attrs.Factory(UpdateResult)

    def update_images(self, store: ExtractionStore, extractor: Extractor, batch_size: int) -> None:
        encode_files = partial(
            encode_videos_with_progress, store, extractor, batch_size, self.quiet
        )
        self.image_result = update_store(
            store, self.files.videos, encode_files, self.context, overwrite=self.overwrite
        )

    def update_transcripts(
        self, image_store: ExtractionStore, directory: TranscriptDirectory, transcriber: Transcriber
    ) -> None:
        fingerprints = {
            video_id: image_store.entries[video_id].source_fingerprint
            for video_id in self.files.videos
            if video_id not in self.image_result.errors
            and directory.has_no_external_subtitles(video_id, self.files.subtitles.get(video_id))
        }
        self.transcription_result = directory.update_transcripts(
            fingerprints, transcriber, self.context, overwrite=self.overwrite, quiet=self.quiet
        )
        self.files.subtitles |= {
            video_id: directory.get_path(video_id) for video_id in fingerprints
        }

    def update_speech(self, store: ExtractionStore, encoder: SubtitleEncoder) -> None:
        failed_ids = self.image_result.errors.keys() | self.transcription_result.errors.keys()
        paths = {
            video_id: path
            for video_id, path in self.files.subtitles.items()
            if video_id not in failed_ids
        }
        store.reload_entries()  # replacing a video deletes its speech
        # A moved video keeps its speech, even if its subtitle file is not among the inputs.
        for video_id, origin_id in self.image_result.origin_ids.items():
            has_speech = video_id in paths or video_id in store.entries
            if self.context.is_main_process and origin_id in store.entries and not has_speech:
                store.add_video(video_id, store.read_video(origin_id))
        encode_files = partial(encoder.encode_files, quiet=self.quiet)
        self.speech_result = update_store(
            store, paths, encode_files, self.context, overwrite=self.overwrite
        )

    def check_subtitles(self, store_path: Path) -> None:
        """Warn about subtitle files without text, and about text after the end of its video."""
        paths = self.files.subtitles
        if not store_path.exists():
            for video_id in self.speech_result.empty_ids:
                self.speech_result.errors[video_id] = (
                    f"{paths[video_id]} has no text. Pass a file with cues."
                )
            return
        speech_features = (
            open_modalities(store_path).get("speech") if self.speech_result.encoded_ids else None
        )
        ids_with_cues_after_end = [
            video_id
            for video_id in self.speech_result.encoded_ids
            if speech_features
            and speech_features.get_transcript(
                video_id, 1.1 * (speech_features.get_recorded_duration(video_id) or 0) + 5, inf
            )
        ]
        # The transcript of a video without speech is empty by design.
        empty_ids = [
            video_id
            for video_id in self.speech_result.empty_ids
            if video_id not in self.files.videos
        ]
        for video_ids, message in (
            (empty_ids, "Subtitle files without text are skipped"),
            (
                ids_with_cues_after_end,
                "Cues after the end of the video are ignored; check the timestamps of",
            ),
        ):
            if video_ids:
                file_names = format_examples([paths[video_id].name for video_id in video_ids])
                warnings.warn(f"{message}: {file_names}.", stacklevel=3)

    def get_result(self) -> ExtractionResult:
        files, image_result, speech_result = self.files, self.image_result, self.speech_result
        video_errors = image_result.errors | self.transcription_result.errors
        encoded_ids = {*image_result.encoded_ids, *speech_result.encoded_ids}
        reused_ids = {*image_result.origin_ids, *speech_result.origin_ids} - encoded_ids

        def sort_ids(video_ids: Collection[str]) -> tuple[str, ...]:
            return tuple(
                video_id for video_id in files.videos | files.subtitles if video_id in video_ids
            )

        return ExtractionResult(
            extracted=sort_ids(encoded_ids | reused_ids),
            unchanged=sort_ids(
                {*image_result.unchanged_ids, *speech_result.unchanged_ids}
                - encoded_ids
                - reused_ids
            ),
            failed=files.errors
            | {
                files.videos[video_id]: video_errors[video_id]
                for video_id in sort_ids(video_errors)
            }
            | {
                files.subtitles[video_id]: speech_result.errors[video_id]
                for video_id in sort_ids(speech_result.errors)
            },
            reused=sort_ids(reused_ids),
            transcribed=sort_ids(set(self.transcription_result.transcribed_ids)),
        )


def _init_distributed_context(device: str | None) -> DistributedContext:
    context = DistributedContext.join(choose_device(device, allow_any_type=True))
    if context.world_size > 1 and (group := torch.distributed.group.WORLD):
        group.set_timeout(_COLLECTIVE_TIMEOUT)
    return context


def load_cached_features(
    video_path: Path,
    extractor: Extractor,
    extractor_record: Mapping[str, Any],
    cache: PathLike | None,
    quiet: bool,
) -> EncodedVideo:
    """Return a video's features from its store in `cache`, extracting them on a cache miss."""
    if cache is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "selftrain")
    cache_directory = Path(cache)
    settings = dict(extractor_record)
    if getattr(extractor, "exact", False):
        settings["exact"] = True
    cache_key = json.dumps([os.path.realpath(video_path), settings], sort_keys=True)
    store_path = cache_directory / f"{hashlib.sha256(cache_key.encode()).hexdigest()[:32]}.h5"
    try:
        # Features reveal a video's content, so the cache is readable only by its owner.
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create the cache directory {cache_directory}: {error.strerror}. "
            "Pass a writable directory as --cache."
        ) from error
    with lock_store(store_path, wait=True):
        try:
            store = ExtractionStore(store_path, extractor_record)
        except InputError:  # a corrupted entry is recomputed
            store_path.unlink(missing_ok=True)
            store = ExtractionStore(store_path, extractor_record)
        encode_files = partial(
            encode_videos_with_progress, store, extractor, DEFAULT_BATCH_SIZE, quiet
        )
        result = update_store(
            store, {"video": video_path}, encode_files, DistributedContext(), overwrite=True
        )
        if result.errors:
            raise InputError(result.errors["video"])
        return store.read_video("video")
