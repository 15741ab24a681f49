import shutil
import subprocess
import sys

import pytest
from pytest import approx  # noqa: PT013

from selftrain import InputError, extract, open_features
from selftrain.io.features import open_modalities
from selftrain.video import sources
from selftrain.video.subtitles import Cue, write_subtitles
from tests.video.clips import MeanColorExtractor, write_gray_video


@pytest.fixture
def video_directory(tmp_path):
    write_gray_video(tmp_path / "videos" / "a.mp4", [20, 60])
    write_gray_video(tmp_path / "videos" / "day" / "b.mp4", [140])
    return tmp_path / "videos"


@pytest.fixture
def run_extract(tmp_path):
    def run_and_count_images(videos, **options):
        """Return the result, the number of encoded images and the store's features."""
        extractor, store_path = MeanColorExtractor(), tmp_path / "features.h5"
        result = extract(videos, store_path, extractor=extractor, quiet=True, **options)
        return result, max(0, len(extractor.encoded_images) - 1), open_features(store_path)

    return run_and_count_images


def test_moved_directory_updates_paths_and_is_hashed_once(
    video_directory, run_extract, monkeypatch
):
    run_extract(video_directory)
    moved_directory = video_directory.rename(video_directory.with_name("moved"))

    result, image_count, features = run_extract(moved_directory)

    assert (result.unchanged, image_count) == (("a", "day/b"), 0)
    assert features.get_source_path("day/b") == moved_directory / "day" / "b.mp4"
    monkeypatch.delattr(sources.hashlib, "file_digest")
    assert run_extract(moved_directory)[0].unchanged == ("a", "day/b")


def test_renamed_file_is_listed_once_and_readable_under_both_ids(video_directory, run_extract):
    run_extract(video_directory)
    new_path = (video_directory / "a.mp4").rename(video_directory / "day" / "c.mp4")

    result, image_count, features = run_extract(video_directory)

    assert (result.extracted, result.reused, image_count) == (("day/c",), ("day/c",), 0)
    assert sorted(features.list_videos()) == ["day/b", "day/c"]
    for video_id in ("a", "day/c"):
        assert features.read(video_id)[:, 0] == approx([20, 60], abs=3)
        assert features.get_source_path(video_id) == new_path
    new_path.rename(video_directory / "a.mp4")
    assert sorted(run_extract(video_directory)[2].list_videos()) == ["a", "day/b"]


def test_extracting_the_parent_directory_lists_each_file_once(video_directory, run_extract):
    run_extract(video_directory / "day")
    _, image_count, features = run_extract(video_directory)
    assert (image_count, sorted(features.list_videos())) == (2, ["a", "day/b"])


def test_copies_are_encoded_once_and_all_listed(video_directory, run_extract):
    shutil.copy(video_directory / "a.mp4", video_directory / "copy.mp4")
    result, image_count, _ = run_extract(video_directory)
    assert (result.reused, image_count) == (("copy",), 3)

    other_path = shutil.copy(video_directory / "a.mp4", video_directory.with_name("other.mp4"))
    _, image_count, features = run_extract(other_path)
    assert (image_count, sorted(features.list_videos())) == (0, ["a", "copy", "day/b", "other"])


def test_swapped_names_require_overwrite_and_no_encoding(video_directory, run_extract):
    run_extract(video_directory)
    paths = video_directory / "a.mp4", video_directory / "day" / "b.mp4"
    for path, data in zip(paths, [path.read_bytes() for path in reversed(paths)], strict=True):
        path.write_bytes(data)

    assert tuple(run_extract(video_directory)[0].failed) == paths
    _, image_count, features = run_extract(video_directory, overwrite=True)
    assert image_count == 0
    assert features.read("a")[:, 0] == approx([140], abs=3)
    assert features.read("day/b")[:, 0] == approx([20, 60], abs=3)


SHARDING_SCRIPT = """
import os, sys
from selftrain import extract
from tests.video.clips import MeanColorExtractor

extractor = MeanColorExtractor()
result = extract(*sys.argv[1:], extractor=extractor, device="cpu", distributed=True)
assert result.extracted == ("a", "c", "copy", "d", "day/b"), result
assert [path.name for path in result.failed] == ["empty.mp4"], result
os.write(1, f"{len(extractor.encoded_images) - 1} ".encode())
"""


def test_torchrun_shards_videos_among_processes(video_directory, run_extract, pytestconfig):
    write_gray_video(video_directory / "c.mp4", [90])
    write_gray_video(video_directory / "d.mp4", [200])
    shutil.copy(video_directory / "a.mp4", video_directory / "copy.mp4")
    (video_directory / "empty.mp4").touch()
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(sys.executable, "-c", SHARDING_SCRIPT),
        *(video_directory, video_directory.with_name("features.h5")),
    ]

    process = subprocess.run(
        command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False, timeout=300
    )

    assert process.returncode == 0, process.stderr
    assert sorted(map(int, process.stdout.split())) == [2, 3]
    _, image_count, features = run_extract(video_directory)
    assert image_count == 0
    levels = [features.read(key)[-1, 0] for key in ("a", "c", "copy", "d", "day/b")]
    assert levels == approx([60, 90, 60, 200, 140], abs=3)


def test_rerun_without_options_uses_the_settings_of_the_store(
    video_directory, tmp_path, cli, siglip_directory, sentence_encoder_directory
):
    def write_both_languages(name):
        write_subtitles(video_directory / f"{name}.de.srt", [Cue(0, 1, "Hund")])
        write_subtitles(video_directory / f"{name}.en.srt", [Cue(0, 1, "dog")])

    write_both_languages("a")
    command = "extract", video_directory, "--out", tmp_path / "features.h5"
    models = "--model", siglip_directory, "--speech-model", sentence_encoder_directory
    assert cli(*command, *models, "--fps", 3, "--language", "de").status == 0
    write_gray_video(video_directory / "c.mp4", [90, 30])
    write_both_languages("c")

    assert "1 extracted, 2 unchanged, 0 failed" in cli(*command).stdout

    modalities = open_modalities(tmp_path / "features.h5")
    assert len(modalities["image"].read("c")) == 2 * 3
    assert modalities["speech"].get_transcript("c", 0, 1) == "Hund"
    assert "Omit those options" in cli(*command, "--fps", 1).stderr


def test_rerun_without_extractor_instance_raises_error_with_its_name(
    video_directory, run_extract, tmp_path
):
    run_extract(video_directory)
    with pytest.raises(InputError, match=r"MeanColorExtractor', which is not installed"):
        extract(video_directory, tmp_path / "features.h5")
