from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from selftrain import InputError
from selftrain.video.container import read_timeline
from selftrain.video.decoding import compute_sample_times, decode_images_at, decode_thumbnail
from tests.video.clips import (
    create_solid_image,
    write_gray_video,
    write_hdr_video,
    write_silence,
    write_video,
)

GRAY_LEVELS = [20, 60, 100, 140, 180]


def decode_video(path, fps=1, short_side=48):
    timeline = read_timeline(path)
    times = compute_sample_times(path, timeline.duration, fps)
    return list(decode_images_at(path, timeline, times, short_side)), timeline.duration


def decode_gray_levels(path, fps=1):
    images, duration = decode_video(path, fps)
    return approx([image.mean() for image in images], abs=4), duration


def create_noise_images(frame_count):
    return list(np.random.default_rng(0).integers(0, 256, (frame_count, 48, 64, 3), np.uint8))


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "mpeg4"),
        ("mkv", "libx264"),
        ("webm", "libvpx-vp9"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("ts", "libx264"),
        ("mpg", "mpeg2video"),
        ("flv", "libx264"),
        ("wmv", "wmv2"),
    ],
)
def test_decoded_frames_match_written_frames_in_every_container(tmp_path, suffix, codec):
    actual_levels, duration = decode_gray_levels(
        write_gray_video(tmp_path / f"v.{suffix}", GRAY_LEVELS, 25, codec=codec)
    )
    assert actual_levels == GRAY_LEVELS
    assert duration == approx(5, abs=0.041)


def test_sample_times_are_segment_centers_when_duration_is_fractional(tmp_path):
    path = write_video(tmp_path / "v.mp4", [create_solid_image(7 * frame) for frame in range(34)])
    # The three equal segments of 3.4 s are centered at 0.57, 1.7 and 2.83 s.
    assert decode_gray_levels(path) == ([7 * 5, 7 * 17, 7 * 28], 3.4)


@settings(max_examples=20)
@given(
    durations_ms=st.lists(st.sampled_from([10, 40, 330, 1000, 2700]), min_size=1, max_size=12),
    start=st.sampled_from([0, 7000]),
    fps=st.sampled_from([0.3, 1, 3.7]),
    suffix=st.sampled_from(["mp4", "mkv"]),
)
def test_sampled_frames_follow_timestamps_when_frame_rate_is_variable(
    tmp_path_factory, durations_ms, start, fps, suffix
):
    boundaries_ms = np.cumsum([0, *durations_ms])
    path = write_video(
        tmp_path_factory.mktemp("vfr") / f"v.{suffix}",
        [create_solid_image(20 * index) for index in range(len(durations_ms))],
        times=[Fraction(int(start + boundary), 1000) for boundary in boundaries_ms],
        encoder_options={"bf": "0", "qp": "0"},
    )
    frame_count = max(1, round(boundaries_ms[-1] / 1000 * fps))
    center_times = [
        Fraction(int(boundaries_ms[-1]) * (2 * segment + 1), 2 * frame_count)
        for segment in range(frame_count)
    ]
    expected = [
        20 * (sum(int(boundary) <= time for boundary in boundaries_ms) - 1) for time in center_times
    ]
    assert decode_gray_levels(path, fps) == (expected, approx(boundaries_ms[-1] / 1000))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_timeline_starts_at_zero_when_start_time_is_nonzero(tmp_path, suffix):
    images = [create_solid_image(level) for level in GRAY_LEVELS for _ in range(10)]
    path = write_video(
        tmp_path / f"v.{suffix}", images, times=[100 + index / 10 for index in range(51)]
    )
    assert decode_gray_levels(path) == (GRAY_LEVELS, approx(5, abs=0.01))


def test_frames_keep_timestamps_when_audio_starts_first(tmp_path):
    times = [2 + index / 10 for index in range(21)]
    path = write_video(
        tmp_path / "v.mp4",
        [create_solid_image(50)] * 10 + [create_solid_image(200)] * 10,
        times=times,
        audio_seconds=4,
    )
    assert decode_gray_levels(path) == ([50, 50, 50, 200], approx(4, abs=0.01))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_video_is_not_reported_truncated_when_audio_is_longer(tmp_path, suffix):
    path = write_gray_video(tmp_path / f"v.{suffix}", GRAY_LEVELS, audio_seconds=9)
    assert decode_gray_levels(path) == (GRAY_LEVELS, approx(5, abs=0.15))


def test_frames_excluded_by_edit_list_are_skipped(tmp_path):
    images = [create_solid_image(level) for level in GRAY_LEVELS for _ in range(10)]
    path = write_video(tmp_path / "v.mp4", images, times=[index / 10 - 2 for index in range(51)])
    assert decode_gray_levels(path) == (GRAY_LEVELS[2:], approx(3))


def test_non_reference_frame_skipping_preserves_pixels(tmp_path):
    texture = np.random.default_rng(0).integers(0, 256, (12, 60, 3), np.uint8)
    panorama = texture.repeat(4, axis=0).repeat(4, axis=1)
    path = write_video(
        tmp_path / "v.mp4", [panorama[:, offset : offset + 64] for offset in range(140)], 7
    )
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    assert any(frame.pict_type == av.video.frame.PictureType.B for frame in frames)
    expected_images = [
        frame.to_ndarray(format="rgb24", interpolation="BICUBIC") for frame in frames
    ]
    np.testing.assert_array_equal(decode_video(path)[0], expected_images[3::7])
    np.testing.assert_array_equal(
        decode_thumbnail(path, read_timeline(path), 17.5, 48), expected_images[122]
    )


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", [0, 1, 2, 3])
def test_rotation_metadata_is_applied(tmp_path, quarter_turns, is_mirrored):
    image = create_solid_image(0)
    image[:16, :16] = 255
    path = write_video(
        tmp_path / "v.mp4",
        [image] * 10,
        configure_stream=lambda stream: stream.set_display_rotation(
            90 * quarter_turns, hflip=is_mirrored
        ),
    )
    expected = np.rot90(image, quarter_turns)[:, :: -1 if is_mirrored else 1]  # counterclockwise
    np.testing.assert_array_equal(decode_video(path)[0][0] > 128, expected > 128)


def test_non_square_pixels_are_rescaled(tmp_path):
    def set_pixel_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    path = write_video(
        tmp_path / "v.mp4", [create_solid_image(90)] * 10, configure_stream=set_pixel_aspect_ratio
    )
    assert decode_video(path, short_side=24)[0][0].shape == (24, 48, 3)


def test_single_frame_video_has_duration_of_one_frame(tmp_path):
    assert decode_gray_levels(write_video(tmp_path / "v.mp4", [create_solid_image(90)], 25)) == (
        [90],
        0.04,
    )


@pytest.mark.parametrize("has_cover_art", [False, True])
def test_audio_only_file_is_rejected(tmp_path, has_cover_art):
    path = tmp_path / "song.mp4"
    with av.open(path, "w") as container:
        audio_stream = container.add_stream("aac", rate=8000, layout="mono")
        if has_cover_art:
            cover_stream = container.add_stream("png", width=64, height=48, pix_fmt="rgb24")
            cover_stream.disposition = av.stream.Disposition.attached_pic
            container.mux(
                [
                    *cover_stream.encode(av.VideoFrame.from_ndarray(create_solid_image(9))),
                    *cover_stream.encode(),
                ]
            )
        write_silence(container, audio_stream, 2)
    with pytest.raises(InputError, match=r"song\.mp4 has no video"):
        read_timeline(path)


@pytest.mark.parametrize("size_fraction", [0, 0.01, 0.5])
@pytest.mark.parametrize("name", ["index-last.mp4", "index-first.mp4", "v.mkv", "v.flv"])
def test_truncated_file_is_rejected(tmp_path, name, size_fraction):
    path = write_video(tmp_path / name, create_noise_images(60))
    if name == "index-first.mp4":
        with (
            av.open(path) as source_container,
            av.open(
                tmp_path / "remuxed.mp4", "w", options={"movflags": "faststart"}
            ) as remuxed_container,
        ):
            output_stream = remuxed_container.add_stream_from_template(
                source_container.streams.video[0]
            )
            for packet in filter(lambda packet: packet.size, source_container.demux()):
                packet.stream = output_stream
                remuxed_container.mux(packet)
        (tmp_path / "remuxed.mp4").replace(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * size_fraction)])
    with pytest.raises(InputError, match=f"{name} .*truncated"):
        decode_video(path)


def test_truncated_transport_stream_keeps_timestamps(tmp_path):
    path = write_gray_video(tmp_path / "v.ts", GRAY_LEVELS, encoder_options={"g": "1"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 188 * 6 // 10 * 188])
    assert decode_gray_levels(path) == (GRAY_LEVELS[:3], approx(3, abs=0.21))


def test_concatenated_transport_streams_are_rejected(tmp_path):
    path = write_gray_video(tmp_path / "v.ts", GRAY_LEVELS)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match=r"discontinuity at 4\.\d s"):
        decode_video(path)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_rejected(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    write_gray_video(tmp_path / "other.ts", GRAY_LEVELS)
    (tmp_path / "list.mp4").write_text(playlist)
    with pytest.raises(InputError, match="not a video file"):
        decode_video(tmp_path / "list.mp4")


def test_frame_count_above_limit_is_rejected(tmp_path):
    path = write_video(
        tmp_path / "v.mkv", [create_solid_image(0), create_solid_image(9)], times=[0, 2e6, 2e6 + 1]
    )
    with pytest.raises(InputError, match="limit is 1,048,576"):
        decode_video(path)


STREAMING_FORMATS = [
    ("mkv", "libx264"),
    ("webm", "libvpx-vp9"),
    ("ts", "libx264"),
    ("flv", "libx264"),
    ("mpg", "mpeg2video"),
]


@pytest.mark.parametrize("fill_byte", [b"\0", b"\xff"])
@pytest.mark.parametrize(("suffix", "codec"), STREAMING_FORMATS)
def test_overwritten_bytes_are_reported_as_corrupted(tmp_path, suffix, codec, fill_byte):
    options = {"codec": codec, "encoder_options": {"g": "5", "b": "100k"}}
    path = write_video(tmp_path / f"v.{suffix}", create_noise_images(100), 25, **options)
    data = bytearray(path.read_bytes())
    start, end = len(data) * 3 // 10, len(data) * 7 // 10
    data[start:end] = fill_byte * (end - start)
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"corrupted: .* from [01]\.\d s to [23]\.\d s"):
        decode_video(path)


@pytest.mark.parametrize(
    ("suffix", "container_options"),
    [("mkv", {}), ("flv", {}), ("ts", {}), ("ts", {"muxrate": "400000"})],
)
def test_pause_in_variable_rate_video_is_not_reported_as_corrupted(
    tmp_path, suffix, container_options
):
    times = [index / 10 + 4 * (index >= 10) for index in range(21)]
    frames = [create_solid_image(50)] * 10 + [create_solid_image(200)] * 10
    options = {"container_options": container_options, "encoder_options": {"bf": "0"}}
    path = write_video(tmp_path / f"v.{suffix}", frames, times=times, **options)
    assert decode_gray_levels(path)[0] == [50] * 5 + [200]


# Signal levels of ITU-R BT.2408, table 1: an 18% gray card (26 nits) and reference white (203).
@pytest.mark.parametrize(
    ("transfer", "gray_signal", "white_signal"), [("pq", 0.38, 0.58), ("hlg", 0.38, 0.75)]
)
def test_hdr_reference_levels_map_to_sdr_levels(tmp_path, transfer, gray_signal, white_signal):
    signal = np.broadcast_to(np.repeat([0, gray_signal, white_signal, 1], 16)[:, None], (48, 64, 3))
    (frame,), _ = decode_video(write_hdr_video(tmp_path / "v.mp4", signal, transfer))
    expected = [0, 255 * (26 / 203) ** (1 / 2.4), 255 * 0.875 ** (1 / 2.4), 255]
    assert frame[24, 8::16].mean(axis=1) == approx(expected, abs=3)


def test_hdr_colors_are_converted_to_bt709(tmp_path):
    expected = np.array([200, 60, 40])
    bt709_to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    luminance_power = (bt709_to_bt2020 @ (expected / 255) ** 2.4 * 203 / 10_000) ** (2610 / 16384)
    signal = (
        (3424 / 4096 + 2413 / 128 * luminance_power) / (1 + 2392 / 128 * luminance_power)
    ) ** (2523 / 32)
    (frame,), _ = decode_video(
        write_hdr_video(tmp_path / "v.mkv", np.tile(signal, (48, 64, 1)), "pq")
    )
    assert frame[24, 32] == approx(expected, abs=4)
