"""Encoding the frames of video files, with a time and disk estimate and a progress bar."""

import contextlib
import shutil
from collections.abc import Generator, Mapping
from pathlib import Path

from rich.filesize import decimal

from selftrain.errors import InputError
from selftrain.utils.console import create_progress_bar, print_stderr
from selftrain.video.container import estimate_duration
from selftrain.video.decoding import compute_frame_count
from selftrain.video.encoding import EncodedVideo, ThroughputEstimate, encode_videos
from selftrain.video.extractor import Extractor
from selftrain.video.store import ExtractionStore


def encode_videos_with_progress(
    store: ExtractionStore,
    extractor: Extractor,
    batch_size: int,
    quiet: bool,
    paths: Mapping[str, Path],
) -> Generator[tuple[str, EncodedVideo | InputError]]:
    """Yield each video id of `paths` with its features or its error.

    Raises:
        InputError: The features do not fit on the disk of `store`.
    """
    fps, frame_counts = store.extractor_record["fps"], {}
    for video_id, path in paths.items():
        try:
            frame_counts[video_id] = compute_frame_count(estimate_duration(path), fps)
        except InputError as error:
            yield video_id, error
    if not frame_counts:
        return
    with contextlib.closing(_ProgressReporter(store.path, frame_counts, quiet)) as reporter:
        valid_paths = [paths[video_id] for video_id in frame_counts]
        results = encode_videos(valid_paths, extractor, fps, batch_size, reporter.record_batch)
        with contextlib.closing(results):
            for video_id, result in zip(frame_counts, results, strict=True):
                yield video_id, result
                reporter.finish_video(video_id)


class _ProgressReporter:
    """Prints a time and disk estimate after the first batch, then shows progress."""

    def __init__(self, store_path: Path, frame_counts: Mapping[str, int], quiet: bool) -> None:
        self._store_path, self._frame_counts, self._quiet = store_path, frame_counts, quiet
        self._total_frame_count = sum(frame_counts.values())
        self._finished_frame_count = self._finished_video_count = 0
        self._progress_bar = create_progress_bar()
        self._task_id = self._progress_bar.add_task(
            self._format_video_count(), total=self._total_frame_count
        )
        self._has_estimate = False

    def record_batch(self, throughput: ThroughputEstimate) -> None:
        if not self._has_estimate:
            self._has_estimate = True
            self._report_estimate(throughput)
        self._progress_bar.advance(self._task_id, throughput.frame_count)

    def finish_video(self, video_id: str) -> None:
        self._finished_frame_count += self._frame_counts[video_id]
        self._finished_video_count += 1
        self._progress_bar.update(
            self._task_id,
            completed=self._finished_frame_count,
            description=self._format_video_count(),
        )
        if self._progress_bar.disable and not self._quiet and len(self._frame_counts) > 1:
            print_stderr(f"{self._format_video_count()}: {video_id}")

    def close(self) -> None:
        if self._progress_bar.live.is_started:
            self._progress_bar.stop()

    def _format_video_count(self) -> str:
        return f"{self._finished_video_count} of {len(self._frame_counts)} videos"

    def _report_estimate(self, throughput: ThroughputEstimate) -> None:
        feature_bytes = self._total_frame_count * throughput.feature_dim * 4
        # Merging temporarily duplicates both the new features and the existing store.
        required_bytes = 2 * feature_bytes + (
            self._store_path.stat().st_size if self._store_path.exists() else 0
        )
        free_bytes = shutil.disk_usage(self._store_path.parent).free
        if required_bytes > free_bytes:
            raise InputError(
                f"Writing {self._store_path} requires {decimal(required_bytes)}, but its disk has "
                f"{decimal(free_bytes)} free. Free disk space, or lower --fps."
            )
        if not self._quiet:
            duration = _format_duration(self._total_frame_count * throughput.seconds_per_frame)
            print_stderr(
                f"Encoding {self._total_frame_count:,} frames: about {decimal(feature_bytes)} of "
                f"disk and {duration} (less time if frames are duplicates)."
            )
            self._progress_bar.start()


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
