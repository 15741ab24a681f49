"""Synthetic videos whose pixel values encode time, and an extractor that recovers them."""

from fractions import Fraction

import av
import h5py
import numpy as np

TIME_BASE = Fraction(1, 1000)


def create_solid_image(level, height=48, width=64):
    return np.full((height, width, 3), level, np.uint8)


def write_video(
    path,
    images,
    rate=10,
    *,
    times=None,
    codec="libx264",
    audio_seconds=0,
    container_options=None,
    encoder_options=None,
    configure_stream=None,
):
    """Encode `images` at a constant `rate`, or at `times` in seconds (the last is the end time).

    `configure_stream` is called with the video stream before the first frame is encoded.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        path.open("wb") as file,
        _open_output_container(file, path, container_options) as container,
    ):
        stream = container.add_stream(codec, rate=rate, options=encoder_options or {})
        audio_stream = (
            container.add_stream("aac", rate=8000, layout="mono") if audio_seconds else None
        )
        encoder, packet_durations = stream.codec_context, {}
        encoder.pix_fmt = "yuv420p"
        if times is not None:
            encoder.time_base = TIME_BASE
            timestamps = [round(time / TIME_BASE) for time in times]
            packet_durations = dict(zip(timestamps, np.diff(timestamps).tolist(), strict=False))

        def mux_packets(packets):
            for packet in packets:
                if packet_durations:
                    packet.duration = packet_durations[packet.pts]
                container.mux(packet)

        for index, image in enumerate(images):
            if index == 0:
                encoder.height, encoder.width = image.shape[:2]
                if configure_stream:
                    configure_stream(stream)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image))
            frame.pts = index if times is None else timestamps[index]
            frame.time_base = 1 / Fraction(rate) if times is None else TIME_BASE
            mux_packets(stream.encode(frame))
        mux_packets(stream.encode())
        if audio_stream:
            write_silence(container, audio_stream, audio_seconds)
    return path


def write_hdr_video(path, signal, transfer):
    """Encode (height, width, 3) non-linear BT.2020 RGB in [0, 1] as one second of 10-bit video."""
    transfer_code, bt2020 = {"pq": 16, "hlg": 18}[transfer], 9
    frame = av.VideoFrame.from_ndarray(np.rint(65535 * signal).astype(np.uint16), "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace="bt2020", dst_color_range="MPEG")
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=1, options={"qp": "0"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, "yuv420p10le"
        for target in (encoder, frame):
            target.color_trc = transfer_code
            target.color_primaries = target.colorspace = bt2020
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def _open_output_container(file, path, options):
    formats_by_suffix = {".mkv": "matroska", ".ts": "mpegts", ".mpg": "mpeg", ".wmv": "asf"}
    suffix = path.suffix.lower()
    unnamed_file = open(file.fileno(), "wb", buffering=0, closefd=False)  # noqa: SIM115
    return av.open(
        unnamed_file, "w", formats_by_suffix.get(suffix, suffix[1:]), container_options=options
    )


def write_silence(container, stream, seconds):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def write_gray_video(path, levels, rate=10, **options):
    """Write a video that shows each gray level of `levels` for one second."""
    return write_video(
        path, [create_solid_image(level) for level in levels for _ in range(rate)], rate, **options
    )


class MeanColorExtractor:
    """An extractor whose features are an image's mean red, green and blue."""

    model, text_encoder, side = "mean color", None, 32

    def __init__(self):
        self.encoded_images = []

    def encode(self, images):
        self.encoded_images += images
        return np.stack([image.mean(axis=(0, 1)) for image in images])


def read_stored_video(path, video):
    """Return a video's gray levels and duration from a `MeanColorExtractor` store."""
    with h5py.File(path) as file:
        return file[video][:].mean(axis=1).tolist(), file[video].attrs["duration"]
