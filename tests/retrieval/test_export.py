import csv
import io
import json
import os
import shutil

import av
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from selftrain import InputError, SearchResult, write_search_clips, write_search_results
from selftrain.utils.spreadsheets import unescape_cell
from tests.video.clips import create_solid_image, write_gray_video, write_video

GRAY_LEVELS = list(range(20, 240, 20))  # one per second
HTML_INJECTION_TEXT = (
    """<img src=x onerror="document.title='executed'"><script>alert(1)<script> & #?%20"""
)


def create_result(path, start=4.0, end=6.0, **fields):
    video = path.stem if path else "v"
    return SearchResult(video, start, end, 0.9, 0.7, 4.0, "image", path, **fields)


def read_clip(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        images = [frame.to_ndarray(format="rgb24") for frame in frames]
        return images, container.duration / av.time_base


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.ts", "mpeg2video")])
def test_clip_has_exactly_the_frames_of_the_moment(tmp_path, name, codec):
    video = write_gray_video(tmp_path / name, GRAY_LEVELS, 25, codec=codec)
    (path,) = write_search_clips(tmp_path / "clips", {"../a/b?": [create_result(video, 3.6, 6)]})
    assert path == tmp_path / "clips" / "a-b_01_a_3.6-6.0.mp4"
    images, duration = read_clip(path)
    expected_levels = [80] * 10 + [100] * 25 + [120] * 25
    assert [image.mean() for image in images] == approx(expected_levels, abs=5)
    assert duration == approx(2.4, abs=0.01)


def test_clip_has_audio_of_the_moment(tmp_path):
    with av.open(video := tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("mpeg4", rate=1, width=33, height=17)
        audio_stream = container.add_stream("flac", rate=8000, layout="mono")
        for _ in range(10):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_solid_image(9, 17, 33))))
        times = np.arange(80_000) / 8000
        tone = (2e4 * np.sin(2000 * times) * ((times > 5) & (times < 6))).astype(np.int16)
        frame = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux([*audio_stream.encode(frame), *audio_stream.encode(), *stream.encode()])
    (path,) = write_search_clips(tmp_path, {"tone": [create_result(video, 4.5, 7)]})
    with av.open(path) as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    loud_times = np.flatnonzero(np.abs(samples) > 0.2) / 48_000
    assert (loud_times[0], loud_times[-1], len(samples) / 48_000) == approx(
        (0.5, 1.5, 2.5), abs=0.03
    )


def test_clip_of_mpeg_program_stream_has_audio_after_a_seek(tmp_path):
    with av.open(video := tmp_path / "a.mpg", "w") as container:
        stream = container.add_stream("mpeg2video", rate=25, width=64, height=48)
        audio_stream = container.add_stream("mp2", rate=48_000, layout="mono")
        for _ in range(150):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_solid_image(9))))
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 6 * 48_000), np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = 48_000, 0
        container.mux([*stream.encode(), *audio_stream.encode(frame), *audio_stream.encode()])
    (path,) = write_search_clips(tmp_path, {"a": [create_result(video, 4, 5)]})
    with av.open(path) as container:
        sample_count = sum(frame.samples for frame in container.decode(audio=0))
    assert sample_count / 48_000 == approx(1, abs=0.03)


def test_clip_applies_display_rotation(tmp_path):
    video = write_video(
        tmp_path / "a.mp4",
        [create_solid_image(90)] * 10,
        configure_stream=lambda stream: stream.set_display_rotation(90),
    )
    (path,) = write_search_clips(tmp_path, {"a": [create_result(video, 0, 1)]})
    assert read_clip(path)[0][0].shape == (64, 48, 3)


def test_missing_source_skips_only_its_clip(tmp_path):
    paths = [tmp_path / "moved.mp4", None, write_gray_video(tmp_path / "a.mp4", GRAY_LEVELS)]
    with pytest.warns(UserWarning, match="No clip of") as caught_warnings:
        clip_paths = write_search_clips(tmp_path / "clips", {"a": list(map(create_result, paths))})
    assert len(caught_warnings) == 2
    assert clip_paths == list((tmp_path / "clips").iterdir()) != []


def test_json_round_trips_results_and_csv_escapes_formulas(tmp_path):
    results = {"=1+1, café": [create_result(None, transcript="@SUM(A1)")], "absent": []}
    for suffix in ("json", "jsonl", "CSV"):
        write_search_results(tmp_path / f"r.{suffix}", results)
    records = json.loads((tmp_path / "r.json").read_text())
    assert records == list(map(json.loads, (tmp_path / "r.jsonl").read_text().splitlines()))
    assert {
        record["query"]: [SearchResult(**fields) for fields in record["results"]]
        for record in records
    } == results
    (row,) = csv.DictReader(io.StringIO((tmp_path / "r.CSV").read_text("utf-8-sig")))
    assert (row["query"], row["transcript"], row["start"]) == ("'=1+1, café", "'@SUM(A1)", "4.0")
    with pytest.raises(InputError, match=r"must end in one of: \.html"):
        write_search_results(tmp_path / "r.txt", results)


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((text, f"'{text}") for text in ("007", "1E5", "10:30", "3 march", "true", "-5")),
        *((text, text) for text in ("7", "market", "video7")),
        ("1,-2", "'1,'-2"),
    ],
)
def test_csv_escapes_ids_and_text_that_spreadsheets_would_convert(tmp_path, text, cell):
    result = SearchResult(text, 4.0, 6.0, 0.9, 0.7, -1.5, "speech", transcript=text)
    write_search_results(tmp_path / "r.csv", {text: [result]})
    (row,) = csv.DictReader(io.StringIO((tmp_path / "r.csv").read_text("utf-8-sig")))
    assert [row[key] for key in ("query", "video", "transcript", "score")] == [*[cell] * 3, "-1.5"]
    assert unescape_cell(cell) == text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_browser_plays_each_result_from_its_start_and_shows_markup_as_text(tmp_path):
    from playwright.sync_api import sync_playwright

    playable_path = write_gray_video(
        tmp_path / "before" / "videos" / f"{HTML_INJECTION_TEXT}.mp4", GRAY_LEVELS
    )
    browser_incompatible_path = write_gray_video(
        tmp_path / "before" / "b.avi", GRAY_LEVELS, codec="mpeg4"
    )
    results = [
        create_result(playable_path, 4, 4.6, transcript=HTML_INJECTION_TEXT),
        create_result(browser_incompatible_path, 7, 7.6),
        create_result(tmp_path / "missing.mp4"),
    ]
    write_search_results(
        tmp_path / "before" / "page" / "r.html", {HTML_INJECTION_TEXT: results, "absent": []}
    )
    (tmp_path / "before").rename(tmp_path / "after")
    arguments = ["--disable-gpu", "--disable-quic"]
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox rejects root
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=arguments, chromium_sandbox=not is_root
        )
        page, messages = browser.new_page(), []
        page.set_default_timeout(120_000)
        page.on("console", lambda message: messages.append(message.text))
        page.goto((tmp_path / "after" / "page" / "r.html").as_uri())
        assert page.locator("h2").all_text_contents() == [HTML_INJECTION_TEXT, "absent"]
        assert page.locator("bdi").first.text_content() == HTML_INJECTION_TEXT
        assert page.locator("blockquote").text_content() == HTML_INJECTION_TEXT
        assert "missing.mp4 is not a file" in page.locator(".error").text_content()
        assert (page.title(), page.locator("img").count()) == ("selftrain search", 0)
        for index, start in enumerate([4, 0]):
            video = page.locator("video").nth(index)
            video.evaluate("v => v.readyState > 1 || new Promise(r => v.onloadeddata = r)")
            assert video.evaluate("v => v.currentTime") == approx(start, abs=0.05)
            for play_script in ("v.play()", "v.parentNode.querySelector('button').click()"):
                video.evaluate(
                    f"v => new Promise(r => {{ v.muted = true; v.onpause = r; {play_script} }})"
                )
                playback_start, playback_end, _ = video.evaluate(
                    "v => [v.played.start(0), v.currentTime, v.duration]"
                )
                assert playback_start == approx(start, abs=0.05)
                assert start + 0.55 <= playback_end < 11
        assert not messages
        browser.close()
