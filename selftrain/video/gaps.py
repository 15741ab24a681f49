"""Distinguishing frames lost to corruption from a pause in a variable-frame-rate video.

Demuxers skip unreadable bytes without raising, so both appear as a gap in the timestamps. Only
corruption also leaves bytes that belong to no packet, or a packet flagged as corrupt.
"""

import array
from typing import Any, BinaryIO

import numpy as np

_MIN_GAP_SECONDS = 0.5
_PACKET_HEADER_BYTES = 32
_MAX_PACKET_EXPANSION_RATIO = 1.02  # packet size with page headers / without them
_TRANSPORT_STREAM_FORMAT = "mpegts"
_TRANSPORT_PACKET_SIZES = (188, 192, 204)
_TRANSPORT_SYNC_BYTE = b"\x47"
_MAX_INSPECTED_BYTES = 2**26
# Framing that may separate two packets of an intact file. The demuxers of indexed containers
# (MP4, AVI, MXF) skip nothing, so there corruption is a decoding error or a wrong length.
_MAX_FRAMING_BYTES = {"matroska,webm": 256, "flv": 256, "mpeg": 2048, "asf": 3200, "ogg": 2**16}


class GapDetector:
    """Detects lost frames. Call `add_packet` for every packet of a file, in storage order."""

    def __init__(self, format_name: str, video_stream_index: int) -> None:
        self._format_name, self._video_stream_index = format_name, video_stream_index
        self._latest_seconds: float | None = None
        self._max_step_seconds = 0.0
        self._total_packet_bytes = self._corrupt_packet_count = 0
        # For each video packet with a known position: that position, the bytes and corrupt
        # packets before it, its time, and the largest time step since the previous such packet.
        self._packet_records = array.array("d")

    def add_packet(self, packet: Any, timestamp: int | None) -> None:
        if packet.stream.index == self._video_stream_index and timestamp is not None:
            seconds = float(timestamp * packet.time_base)
            previous_seconds = seconds if self._latest_seconds is None else self._latest_seconds
            self._max_step_seconds = max(self._max_step_seconds, seconds - previous_seconds)
            self._latest_seconds = max(previous_seconds, seconds)
            if packet.pos is not None:
                self._packet_records.extend(
                    (packet.pos, self._total_packet_bytes, self._corrupt_packet_count)
                )
                self._packet_records.extend((seconds, self._max_step_seconds))
                self._max_step_seconds = 0.0
        self._total_packet_bytes += packet.size + _PACKET_HEADER_BYTES
        self._corrupt_packet_count += packet.is_corrupt

    def find_lost_interval(self, file: BinaryIO) -> tuple[float, float] | None:
        """Return the start and end of the first corrupted interval, in container seconds."""
        byte_offsets, cumulative_bytes, corrupt_counts, times, time_steps = np.reshape(
            self._packet_records, (-1, 5)
        ).T
        if len(time_steps) < 2:
            return None
        time_steps = time_steps[1:]
        is_gap = time_steps > max(_MIN_GAP_SECONDS, 1.5 * np.median(time_steps))
        skipped_bytes = np.diff(byte_offsets) - _MAX_PACKET_EXPANSION_RATIO * np.diff(
            cumulative_bytes
        )
        framing_bytes = _MAX_FRAMING_BYTES.get(self._format_name, np.inf)
        max_skipped_bytes = framing_bytes + skipped_bytes[~is_gap].max(initial=0)
        for index in np.flatnonzero(is_gap).tolist():
            if self._format_name == _TRANSPORT_STREAM_FORMAT:
                # Null packets are skipped too, so the bytes themselves must be inspected. The
                # parser may attach the corrupt flag to a neighboring packet.
                nearby_corrupt_counts = corrupt_counts[max(index - 2, 0) : index + 4]
                start, end = map(int, byte_offsets[index : index + 2])
                has_corrupt_packet = nearby_corrupt_counts[-1] > nearby_corrupt_counts[0]
                is_lost = has_corrupt_packet or not _has_transport_sync_bytes(file, start, end)
            else:
                is_lost = skipped_bytes[index] > max_skipped_bytes
            if is_lost:
                return times[index + 1] - time_steps[index], times[index + 1]
        return None


def _has_transport_sync_bytes(file: BinaryIO, start: int, end: int) -> bool:
    """Return whether the bytes from `start` to `end` are consecutive transport stream packets."""
    file.seek(start)
    data = file.read(min(max(end - start, 0), _MAX_INSPECTED_BYTES))
    return any(
        not data[offset::size].strip(_TRANSPORT_SYNC_BYTE)
        for size in _TRANSPORT_PACKET_SIZES
        for offset in range(size - 187)
    )
