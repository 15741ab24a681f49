"""The directory of `--transcribe`: one SRT file for each video, created once."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

import attrs

from selftrain.errors import InputError
from selftrain.training.distributed import DistributedContext
from selftrain.utils.console import print_stderr
from selftrain.video.sources import FileFingerprint
from selftrain.video.subtitles import read_subtitles, write_subtitles
from selftrain.video.whisper import Transcriber

_INDEX_NAME = ".transcripts.jsonl"  # append-only lines of [video id, SHA-256 of the video]


@attrs.define
class TranscriptionResult:
    """The ids that were transcribed, and the error message of each id that has no transcript."""

    transcribed_ids: list[str] = attrs.Factory(list)
    errors: dict[str, str] = attrs.Factory(dict)


class TranscriptDirectory:
    """Transcripts by video id, with an index of the video contents that they were created from.

    Users may edit a transcript or supply their own, so a replaced file is kept as a backup.

    Raises:
        InputError: The directory cannot be created or written.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._index_path = path, path / _INDEX_NAME
        self._digests_by_id: dict[str, str] = {}
        try:
            path.mkdir(parents=True, exist_ok=True)
            lines = self._index_path.read_bytes().splitlines() if self._index_path.exists() else []
        except OSError as error:
            raise InputError(
                f"Cannot use {path} for transcripts: {error.strerror}. Pass a writable directory "
                "as --transcribe."
            ) from error
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # a line of an interrupted write
                video_id, digest = json.loads(line)
                self._digests_by_id[video_id] = digest

    def get_path(self, video_id: str) -> Path:
        return self.path / f"{video_id}.srt"

    def has_no_external_subtitles(self, video_id: str, subtitle_path: Path | None) -> bool:
        """Return whether a video has no subtitle file other than its transcript."""
        return subtitle_path is None or subtitle_path.resolve() == self.get_path(video_id).resolve()

    def update_transcripts(
        self,
        fingerprints: Mapping[str, FileFingerprint],
        transcriber: Transcriber,
        context: DistributedContext,
        *,
        overwrite: bool,
        quiet: bool,
    ) -> TranscriptionResult:
        """Create each missing transcript. It is empty for a video without speech.

        Every process of `context` must call this. A video with the contents of a transcribed one
        gets a copy.

        Args:
            fingerprints: The fingerprint of each video file, by video id.
            overwrite: Replace a transcript of other video contents, and keep it as `.srt.bak`.

        Raises:
            InputError: The Whisper model or the language is invalid.
        """
        result = TranscriptionResult()
        pending_ids = (
            self._find_pending_ids_and_record_errors(fingerprints, overwrite, result)
            if context.is_main_process
            else []
        )
        pending_ids = context.broadcast_object(pending_ids)
        shard_digests = set(
            context.shard_items(sorted({fingerprints[video_id].digest for video_id in pending_ids}))
        )
        pending_ids = [
            video_id for video_id in pending_ids if fingerprints[video_id].digest in shard_digests
        ]
        # Read before any write: with swapped names, a transcript is both copied and replaced.
        cues_by_digest = {}
        for video_id, digest in self._digests_by_id.items():
            if digest in shard_digests:
                with contextlib.suppress(InputError):
                    cues_by_digest[digest] = read_subtitles(self.get_path(video_id))
        if context.reduce_any(bool(shard_digests - cues_by_digest.keys())):
            transcriber.load_model()
        for number, video_id in enumerate(pending_ids, 1):
            fingerprint, path = fingerprints[video_id], self.get_path(video_id)
            try:
                if fingerprint.digest not in cues_by_digest:
                    if not quiet:
                        print_stderr(f"Transcribing {number} of {len(pending_ids)}: {video_id}")
                    cues_by_digest[fingerprint.digest] = transcriber.transcribe_video(
                        Path(fingerprint.path)
                    )
                    result.transcribed_ids.append(video_id)
                write_subtitles(
                    path, cues_by_digest[fingerprint.digest], path.with_suffix(".srt.bak")
                )
                self._append_to_index(video_id, fingerprint.digest)
            except InputError as error:
                result.errors[video_id] = str(error)
        merged_result = TranscriptionResult()
        for process_result in context.gather(result):
            merged_result.transcribed_ids += process_result.transcribed_ids
            merged_result.errors |= process_result.errors
        return merged_result

    def _find_pending_ids_and_record_errors(
        self,
        fingerprints: Mapping[str, FileFingerprint],
        overwrite: bool,
        result: TranscriptionResult,
    ) -> list[str]:
        pending_ids = []
        for video_id, fingerprint in fingerprints.items():
            path = self.get_path(video_id)
            is_stale = self._digests_by_id.get(video_id, fingerprint.digest) != fingerprint.digest
            if not path.exists() or (is_stale and overwrite):
                pending_ids.append(video_id)
            elif is_stale:
                result.errors[video_id] = (
                    f"{path} is the transcript of a different video than {fingerprint.path}. "
                    "Choose another --transcribe directory, or pass --overwrite to transcribe it "
                    "again."
                )
        return pending_ids

    def _append_to_index(self, video_id: str, digest: str) -> None:
        try:
            with self._index_path.open("a", encoding="utf-8") as file:
                file.write(f"{json.dumps([video_id, digest])}\n")
        except OSError as error:
            raise InputError(
                f"{self._index_path} could not be written: {error.strerror}. Free disk space."
            ) from error
