import os
import shutil
import subprocess
import sys
import threading
import tracemalloc

import h5py
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from selftrain import GroundingDataset, InputError, PluginError, extract, open_features
from selftrain.video import encoding
from selftrain.video.store import lock_store
from tests.video.clips import (
    MeanColorExtractor,
    create_solid_image,
    read_stored_video,
    write_gray_video,
    write_hdr_video,
    write_video,
)


@pytest.fixture
def video_directory(tmp_path):
    write_gray_video(tmp_path / "videos" / "a.mp4", [20, 60, 100])
    write_gray_video(tmp_path / "videos" / "day 2" / "b.MKV", [140, 180])
    return tmp_path / "videos"


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "features.h5"


def run_extract(videos, store_path, extractor=None, **options):
    return extract(
        videos, store_path, extractor=extractor or MeanColorExtractor(), quiet=True, **options
    )


def has_stored_gray_levels(store_path, video, expected_gray_levels):
    return read_stored_video(store_path, video) == (
        approx(expected_gray_levels, abs=3),
        approx(len(expected_gray_levels)),
    )


def test_store_records_extractor_fps_and_durations(video_directory, store_path):
    (video_directory / "captions.csv").write_text("video,sentence")
    (video_directory / "._a.mp4").write_bytes(b"AppleDouble metadata")
    (video_directory / "loop").symlink_to(video_directory)
    result = run_extract(video_directory, store_path, fps=2)
    assert (result.extracted, result.unchanged, result.failed) == (("a", "day 2/b"), (), {})
    features = open_features(store_path)
    assert features.read("day 2/b")[:, 0] == approx([140, 140, 180, 180], abs=3)
    assert features.get_recorded_duration("a") == 3
    assert features.extractor == {
        "format": 1,
        "extractor": "tests.video.clips:MeanColorExtractor",
        "model": "mean color",
        "fps": 2,
        "text_encoder": None,
    }


@pytest.mark.parametrize("batch_size", [1, 2, 16])
def test_duplicate_frames_are_encoded_once(tmp_path, store_path, batch_size):
    levels = [20, 20, 20, 60, 100, 100, 100, 100, 20]
    extractor = MeanColorExtractor()
    path = write_gray_video(tmp_path / "v.mp4", levels, encoder_options={"qp": "0"})
    run_extract(path, store_path, extractor, batch_size=batch_size)
    assert has_stored_gray_levels(store_path, "v", levels)
    assert len(extractor.encoded_images) == 1 + 4  # the warm-up image and 4 distinct runs


def test_decoding_overlaps_encoding(video_directory, store_path, monkeypatch):
    second_video_opened = threading.Event()
    original_read_timeline = encoding.read_timeline

    def signal_and_read_timeline(path):
        if path.stem == "b":
            second_video_opened.set()
        return original_read_timeline(path)

    class BlockingExtractor(MeanColorExtractor):
        def encode(self, images):
            assert len(images) == 1 or second_video_opened.wait(60)
            return super().encode(images)

    monkeypatch.setattr(encoding, "read_timeline", signal_and_read_timeline)
    assert run_extract(video_directory, store_path, BlockingExtractor()).extracted == (
        "a",
        "day 2/b",
    )


def test_rerun_extracts_only_new_and_changed_videos(video_directory, store_path):
    run_extract(video_directory, store_path)
    write_gray_video(video_directory / "a.mp4", [200, 10])
    write_gray_video(video_directory / "c.mp4", [77])
    (video_directory / "day 2" / "b.MKV").touch()
    result = run_extract(video_directory, store_path, overwrite=True)
    assert (result.extracted, result.unchanged) == (("a", "c"), ("day 2/b",))
    assert has_stored_gray_levels(store_path, "a", [200, 10])
    assert has_stored_gray_levels(store_path, "day 2/b", [140, 180])
    original_bytes = store_path.read_bytes()
    assert run_extract(video_directory, store_path).extracted == ()
    assert store_path.read_bytes() == original_bytes


def test_content_change_is_detected_when_size_and_mtime_are_equal(tmp_path, store_path):
    path = tmp_path / "v.avi"
    original_stat = write_gray_video(path, [20], codec="rawvideo").stat()
    run_extract(path, store_path)
    assert write_gray_video(path, [200], codec="rawvideo").stat().st_size == original_stat.st_size
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    run_extract(path, store_path, overwrite=True)
    assert has_stored_gray_levels(store_path, "v", [200])


def test_stored_video_is_preserved_when_another_file_has_its_id(
    video_directory, store_path, tmp_path
):
    run_extract(video_directory, store_path)
    conflicting_path = write_gray_video(tmp_path / "other" / "a.mp4", [200])
    assert (
        "stored video with id 'a'"
        in run_extract(conflicting_path.parent, store_path).failed[conflicting_path]
    )
    assert has_stored_gray_levels(store_path, "a", [20, 60, 100])


@pytest.mark.parametrize("mount_point", ["card", "other card"])
def test_changed_source_replaces_features_only_with_overwrite(tmp_path, store_path, mount_point):
    first_path = write_gray_video(tmp_path / "card" / "C0001.mp4", [20, 60])
    run_extract(first_path.parent, store_path)
    first_path.unlink()
    second_path = write_gray_video(tmp_path / mount_point / "C0001.mp4", [200])
    write_gray_video(tmp_path / mount_point / "C0002.mp4", [90])

    result = run_extract(second_path.parent, store_path)

    assert (result.extracted, list(result.failed)) == (("C0002",), [second_path])
    assert "--overwrite" in result.failed[second_path]
    assert has_stored_gray_levels(store_path, "C0001", [20, 60])
    assert run_extract(second_path.parent, store_path, overwrite=True).extracted == ("C0001",)
    assert has_stored_gray_levels(store_path, "C0001", [200])


def test_truncated_transport_stream_conflicts_with_annotated_duration(tmp_path, store_path):
    path = write_gray_video(tmp_path / "v.ts", range(20, 220, 20), encoder_options={"g": "1"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    run_extract(path, store_path)

    with pytest.raises(InputError, match=r"conflicting durations: [45].* and 10 s"):
        GroundingDataset([{"video": "v", "sentence": "x", "duration": 10}], store_path).duration(0)


def test_hdr_video_is_extracted_again_when_stored_without_tone_mapping(video_directory, store_path):
    write_hdr_video(video_directory / "hdr.mkv", np.full((48, 64, 3), 0.38), "pq")
    run_extract(video_directory, store_path)
    with h5py.File(store_path, "r+") as file:
        for video in ("a", "hdr"):
            del file[video].attrs["sdr"]

    assert run_extract(video_directory, store_path).extracted == ("hdr",)
    assert run_extract(video_directory, store_path).extracted == ()


def test_special_characters_in_file_names_are_literal(tmp_path, store_path, monkeypatch):
    names = [
        "-rf",
        "100%d",
        "concat:a|b",
        "pipe:0",
        "file:x",
        "it's [1] é 猫",
        "a.b.c",
        "new\nline",
    ]
    names += ["x", "x/y", "z/w"]
    for index, name in enumerate(names):
        write_gray_video(tmp_path / "in" / f"{name}.mp4", [20 * index])
    monkeypatch.chdir(tmp_path / "in")
    assert run_extract(".", store_path).failed == {}
    write_gray_video(tmp_path / "in" / "z.mp4", [20 * len(names)])
    assert run_extract(".", store_path).extracted == ("z",)
    features = open_features(store_path)
    actual_levels = [features.read(name).mean() for name in [*names, "z"]]
    assert actual_levels == approx(list(range(0, 240, 20)), abs=3)


def test_duplicate_and_non_utf8_video_ids_are_reported(video_directory, store_path):
    duplicate_id_path = write_gray_video(video_directory / "a.mov", [5])
    latin1_path = write_gray_video(video_directory / os.fsdecode(b"caf\xe9.mp4"), [5])
    result = run_extract(video_directory, store_path)
    assert result.extracted == ("day 2/b",)
    assert "share the video id 'a'" in result.failed[duplicate_id_path]
    assert "not UTF-8" in result.failed[latin1_path]


def test_extraction_succeeds_when_metadata_is_not_utf8(tmp_path, store_path):
    path = write_gray_video(tmp_path / "v.mp4", [90])
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    run_extract(path, store_path)
    assert has_stored_gray_levels(store_path, "v", [90])


def test_cli_stores_valid_videos_and_lists_failures(
    video_directory, store_path, cli, siglip_directory
):
    (video_directory / "0 empty.mp4").touch()
    (video_directory / "1 truncated.mp4").write_bytes(
        (video_directory / "a.mp4").read_bytes()[:900]
    )
    (video_directory / "2 \x1b[2J.mp4").symlink_to("missing")
    result = cli("extract", video_directory, "--out", store_path, "--model", siglip_directory)
    assert result.status == 2
    assert "2 extracted, 0 unchanged, 3 failed" in result.stdout
    assert "Encoding 5 frames: about 320 bytes of disk" in result.stderr  # 5 × 16 floats
    lines = result.stderr.splitlines()[-3:]
    for line, name in zip(lines, ["0 empty.mp4", "1 truncated.mp4", r"2 \x1b[2J.mp4"], strict=True):
        assert name in line
    assert open_features(store_path).read("a").shape == (3, 16)


def test_corrupted_video_does_not_affect_other_videos(video_directory, store_path):
    noise = np.random.default_rng(0).integers(0, 256, (80, 48, 64, 3), np.uint8)
    path = write_video(video_directory / "b.mp4", noise)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) * 3 // 4] = b"\xff" * (len(data) * 3 // 4 - len(data) // 2)
    path.write_bytes(data)
    assert list(run_extract(video_directory, store_path, batch_size=1).failed) == [path]
    assert has_stored_gray_levels(store_path, "day 2/b", [140, 180])
    assert "b" not in open_features(store_path)


def test_incompatible_store_is_rejected_and_unmodified(video_directory, store_path, tmp_path):
    run_extract(video_directory, store_path)
    with h5py.File(tmp_path / "i3d.h5", "w") as file:
        file["a"] = np.ones((3, 3))
    other_extractor = MeanColorExtractor()
    other_extractor.model = "other"
    for path, options, message in [
        (store_path, {"fps": 2}, r"fps=1.0 \(requested: 2.0\)"),
        (store_path, {"extractor": other_extractor}, r"model='mean color' \(requested: 'other'\)"),
        (tmp_path / "i3d.h5", {}, "not written by"),
        (video_directory / "a.mp4", {}, "not written by"),
    ]:
        original_bytes = path.read_bytes()
        with pytest.raises(InputError, match=message):
            run_extract(video_directory, path, **options)
        assert path.read_bytes() == original_bytes


CRASH_SCRIPT = """
import os, sys
from selftrain.video import store
from tests.video.clips import MeanColorExtractor
from selftrain import extract

write_video, calls = store._write_video, []
def write_then_crash(file, *arguments):
    name = write_video(file, *arguments)
    calls.append(name)
    if len(calls) == int(sys.argv[3]):
        os._exit(9)
    return name
store._write_video = write_then_crash
extract(sys.argv[1], sys.argv[2], extractor=MeanColorExtractor(), overwrite=True)
"""


@pytest.mark.parametrize(
    ("crash_write_count", "expected_extracted"), [(2, ("c",)), (3, ())], ids=["saving", "merging"]
)
def test_finished_videos_are_recovered_after_crash_during_write(
    video_directory, store_path, crash_write_count, expected_extracted, pytestconfig
):
    run_extract(video_directory, store_path)
    original_bytes = store_path.read_bytes()
    write_gray_video(video_directory / "a.mp4", [200])
    write_gray_video(video_directory / "c.mp4", [77])
    command = [
        sys.executable,
        "-c",
        CRASH_SCRIPT,
        video_directory,
        store_path,
        str(crash_write_count),
    ]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, check=False).returncode == 9
    assert store_path.read_bytes() == original_bytes
    with pytest.raises(InputError, match="fps=1"):
        run_extract(video_directory, store_path, fps=2)
    assert run_extract(video_directory, store_path).extracted == expected_extracted
    assert has_stored_gray_levels(store_path, "a", [200])
    assert has_stored_gray_levels(store_path, "c", [77])
    assert has_stored_gray_levels(store_path, "day 2/b", [140, 180])
    assert not [path for path in store_path.parent.iterdir() if ".part" in path.name]


def test_finished_videos_are_merged_on_keyboard_interrupt(video_directory, store_path):
    class InterruptingExtractor(MeanColorExtractor):
        def encode(self, images):
            if images[0].mean() > 135:  # the second video
                raise KeyboardInterrupt
            return super().encode(images)

    with pytest.raises(KeyboardInterrupt):
        run_extract(video_directory, store_path, InterruptingExtractor())
    assert has_stored_gray_levels(store_path, "a", [20, 60, 100])
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("decoder")]


def test_locked_store_is_rejected(video_directory, store_path):
    with lock_store(store_path, wait=False), pytest.raises(InputError, match="Another extraction"):
        run_extract(video_directory, store_path)


def test_insufficient_disk_space_is_rejected(video_directory, store_path, monkeypatch):
    usage = shutil.disk_usage(video_directory)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="requires 120 bytes"):  # 2 × 5 frames × 3 floats
        run_extract(video_directory, store_path)


@pytest.mark.parametrize("invalid_output", [np.ones(3), np.ones((1, 3)), np.full((1, 3), np.nan)])
def test_invalid_extractor_output_raises_plugin_error(video_directory, store_path, invalid_output):
    extractor = MeanColorExtractor()
    extractor.encode = lambda _: invalid_output
    with pytest.raises(PluginError, match="extractor 'mean color' returned"):
        run_extract(video_directory, store_path, extractor)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fps", "0"], "--fps must be"),
        (["--fps", "nan"], "--fps must be"),
        (["--batch-size", "0"], "batch_size"),
        (["--extractor", "hugingface"], "Did you mean 'huggingface'"),
        (["missing"], "missing does not exist"),
    ],
)
def test_invalid_arguments_exit_with_status_2(video_directory, store_path, cli, arguments, message):
    result = cli("extract", video_directory, "--out", store_path, *arguments)
    assert (result.status, store_path.exists()) == (2, False)
    assert message in result.stderr


def test_one_hour_video_has_bounded_memory_and_no_timestamp_drift(tmp_path, store_path):
    class FirstPixelExtractor(MeanColorExtractor):
        def encode(self, images):
            return [image[0, 0] for image in images]

    levels = [20 + second * 37 % 200 for second in range(3600)]
    path = write_video(
        tmp_path / "v.mp4",
        map(create_solid_image, levels),
        1,
        encoder_options={"preset": "ultrafast"},
    )
    tracemalloc.start()
    run_extract(path, store_path, FirstPixelExtractor())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert has_stored_gray_levels(store_path, "v", levels)
    assert peak_bytes < 3600 * 32 * 43 * 3 / 8  # 1/8 of the decoded images


def test_unreadable_directory_does_not_affect_other_videos(
    video_directory, store_path, monkeypatch
):
    monkeypatch.setattr(os, "access", lambda path, _: path != video_directory / "day 2")
    result = run_extract(video_directory, store_path)
    assert (result.extracted, list(result.failed)) == (("a",), [video_directory / "day 2"])
