import json
import shutil

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from selftrain import GroundingDataset, InputError, extract, open_features
from selftrain.io.features import open_modalities
from selftrain.video.discovery import discover_files
from selftrain.video.passages import (
    create_passages,
    forward_fill_silent_rows,
    pool_passages,
    subtract_local_mean,
)
from selftrain.video.speech import SubtitleEncoder
from selftrain.video.subtitles import Cue, write_subtitles
from tests.video.clips import MeanColorExtractor, write_gray_video

CUES = [Cue(4, 8, "chop the onion"), Cue(16, 20, "boil some water")]


@pytest.fixture
def input_directory(tmp_path):
    write_subtitles(tmp_path / "input" / "a.srt", CUES)
    return tmp_path / "input"


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "features.h5"


@pytest.fixture
def run_extract(input_directory, store_path, sentence_encoder_directory):
    def run_with_defaults(videos=input_directory, **options):
        options = {"speech_model": sentence_encoder_directory, "quiet": True} | options
        return extract(videos, store_path, extractor=MeanColorExtractor(), **options)

    return run_with_defaults


def test_passages_are_clauses_and_their_recent_context():
    first_half, second_half = " ".join("abcdefgh"), " ".join("ijklmnop")
    cues = [Cue(0, 8, f"{first_half} {second_half}"), Cue(9, 10, "q"), Cue(30, 30, "r")]
    assert create_passages(cues) == [
        *[(0, 4, first_half)] * 2,
        (4, 9, second_half),  # including the short pause
        (4, 8, f"{first_half} {second_half}"),
        (8, 9, f"{second_half} q"),
        (9, 10, "q"),
        (9, 10, f"{second_half} q"),
        *[(30, 30.1, "r")] * 2,
    ]


def test_rows_are_overlap_weighted_means_of_passages():
    passages = [Cue(1, 2.75, "x"), Cue(2.75, 3.5, "y")]
    rows = pool_passages(passages, np.eye(2, dtype=np.float32))
    assert rows == approx(np.array([[0, 0], [1, 0], [3 / 10**0.5, 1 / 10**0.5], [0, 1]]))


def test_silence_decays_from_the_last_speech_to_the_empty_text():
    x, y, z = np.eye(3, dtype=np.float32)
    rows = forward_fill_silent_rows(np.stack([0 * x, x, 0 * x, y, 0 * x]), z)
    assert rows[[0, 1, 3, 34]] == approx(np.stack([0 * x, x, y, 0 * x]))
    assert rows[2] == approx([0.9355, 0, 0.3533], abs=1e-4)  # exp(-1 / 15) of x
    assert rows[18] == approx([0.2601, 0.2601, 0.9299], abs=1e-4)  # 1 / e of x and y together
    assert rows[33].any()


def test_local_mean_is_subtracted_from_nonzero_rows():
    rows = subtract_local_mean(np.float32([[1, 0], [0, 1], [0, 1], [0, 0]]))  # mean (1/4, 1/2)
    expected_rows = np.array([[0.95, -0.1], [-0.05, 0.9], [-0.05, 0.9]])
    assert rows[:3] == approx(expected_rows / np.linalg.norm(expected_rows, axis=1)[:, None])
    assert not rows[3].any()


def test_rows_equal_sentence_embeddings(run_extract, store_path, sentence_encoder_directory):
    from sentence_transformers import SentenceTransformer

    assert run_extract().extracted == ("a",)
    features = open_features(store_path)
    rows = np.zeros((20, features.widths[0]), np.float32)
    reference = SentenceTransformer(sentence_encoder_directory)
    for start, end, text in CUES:
        rows[start:end] = reference.encode(text, normalize_embeddings=True)
    rows = forward_fill_silent_rows(rows, reference.encode("", normalize_embeddings=True))
    assert features.read("a") == approx(subtract_local_mean(rows)[:20], abs=1e-5)
    assert list(open_modalities(store_path)) == ["speech"]
    assert (features.get_recorded_duration("a"), features.get_source_path("a")) == (20, None)


@pytest.mark.parametrize(("duration", "row_count"), [(None, 20), (55.2, 55), (18, 18)])
def test_annotated_duration_pads_speech_without_shifting_it(
    run_extract, store_path, duration, row_count
):
    run_extract()
    dataset = GroundingDataset(
        [{"video": "a.mp4", "sentence": "x", "duration": duration}], store_path
    )
    frames = dataset.frames("a.mp4")
    assert (len(frames), dataset.duration(0)) == (row_count, duration or 20)
    assert np.flatnonzero(frames.any(axis=1)).tolist() == list(range(4, min(row_count, 50)))


@pytest.mark.parametrize("source_names", [["a.srt", "a.mp4"], ["a.mp4"], ["."]], ids=str)
def test_store_contains_both_modalities(input_directory, run_extract, store_path, source_names):
    video_path = write_gray_video(input_directory / "a.mp4", [50] * 30, rate=1)
    for name in source_names:
        assert run_extract(input_directory / name).extracted == ("a",)

    modalities = open_modalities(store_path)
    assert list(modalities) == ["image", "speech"]
    assert open_features(store_path).read("a").shape == (30, 3)
    for features in modalities.values():
        assert features.list_videos() == ["a"]
        assert (len(features.read("a")), features.get_recorded_duration("a")) == (30, 30)
        assert features.get_source_path("a") == video_path
        assert features.get_transcript("a", 8, 17) == "boil some water"


def test_subtitles_can_be_added_to_an_image_store(input_directory, run_extract, store_path):
    write_gray_video(input_directory / "a.mp4", [50] * 20, rate=1)
    run_extract(subtitles=False)
    assert list(open_modalities(store_path)) == ["image"]
    path = (input_directory / "a.srt").rename(input_directory / "a.Dutch.srt")
    assert run_extract(path).extracted == ("a",)


@pytest.mark.filterwarnings("ignore:A sentence exceeds")
def test_transcript_may_exceed_the_hdf5_attribute_limit(input_directory, run_extract, store_path):
    write_subtitles(
        input_directory / "a.srt", [Cue(2 * index, 2 * index + 1, "é" * 99) for index in range(200)]
    )
    run_extract()
    assert open_features(store_path).get_transcript("a", 398, 399) == "é" * 99


def test_edited_subtitles_require_overwrite(input_directory, run_extract, store_path):
    run_extract()
    write_subtitles(input_directory / "a.srt", CUES[:1])
    assert "--overwrite" in run_extract().failed[input_directory / "a.srt"]
    assert open_features(store_path).get_recorded_duration("a") == 20
    assert run_extract(overwrite=True).extracted == ("a",)
    assert open_features(store_path).get_recorded_duration("a") == 8


@pytest.mark.parametrize("keep_subtitles", [True, False])
def test_speech_features_are_reused_when_video_is_renamed(
    input_directory, run_extract, store_path, monkeypatch, keep_subtitles
):
    write_gray_video(input_directory / "a.mp4", [50] * 20, rate=1)
    run_extract()
    (input_directory / "a.mp4").rename(input_directory / "b.mp4")
    (input_directory / "a.srt").rename(input_directory / ("b.srt" if keep_subtitles else "b.txt"))
    monkeypatch.delattr(SubtitleEncoder, "_network")

    assert run_extract(speech_model=None).reused == ("b",)
    speech_features = open_modalities(store_path)["speech"]
    assert (speech_features.list_videos(), speech_features.get_transcript("b", 0, 9)) == (
        ["b"],
        "chop the onion",
    )


def test_speech_is_never_combined_with_another_video(input_directory, run_extract, store_path):
    video_path = write_gray_video(input_directory / "a.mp4", [50] * 20, rate=1)
    run_extract()
    write_gray_video(video_path, [200])
    write_subtitles(input_directory / "a.srt", [Cue(0, 1, "other")])
    assert list(run_extract().failed) == [video_path]
    (input_directory / "a.srt").unlink()
    run_extract(overwrite=True)
    assert list(open_modalities(store_path)) == ["image"]


def test_invalid_subtitles_do_not_affect_other_files(input_directory, run_extract, store_path):
    (input_directory / "b.srt").write_text("Not found")
    (input_directory / "c.vtt").write_text("WEBVTT\n")
    write_subtitles(input_directory / "d.srt", [Cue(0, 999 * 3600, "typo")])
    with pytest.warns(UserWarning, match=r"without text.*c\.vtt"):
        result = run_extract()
    assert (result.extracted, [path.name for path in result.failed]) == (("a",), ["b.srt", "d.srt"])


def test_subtitles_with_a_timecode_offset_warn(input_directory, run_extract):
    write_gray_video(input_directory / "a.mp4", [50] * 20, rate=1)
    write_subtitles(input_directory / "a.srt", [Cue(3604, 3608, "chop the onion")])
    with pytest.warns(UserWarning, match=r"after the end of the video.*a\.srt"):
        run_extract()


def test_unusable_speech_model_keeps_the_image_features(
    input_directory, run_extract, siglip_directory
):
    write_gray_video(input_directory / "a.mp4", [50])
    result = run_extract(speech_model=siglip_directory)
    assert result.extracted == ("a",)
    assert "image-text model" in result.failed[input_directory / "a.srt"]


def test_another_speech_model_is_rejected(run_extract, sentence_encoder_directory, tmp_path):
    run_extract()
    with pytest.raises(InputError, match="was extracted with model="):
        run_extract(speech_model=shutil.copytree(sentence_encoder_directory, tmp_path / "other"))


def test_commands_accept_subtitle_only_store(
    input_directory, store_path, sentence_encoder_directory, cli, tmp_path
):
    write_subtitles(input_directory / "b.en.vtt", [Cue(0, 4, "fry it"), Cue(4, 8, "serve")])
    rows = [
        {"qid": 0, "vid": "a", "query": "boil some water", "relevant_windows": [[16, 20]]},
        {"qid": 1, "vid": "b", "query": "serve", "relevant_windows": [[4, 8]]},
    ]
    rows_path, run_directory = tmp_path / "rows.jsonl", tmp_path / "run"
    rows_path.write_text("\n".join(json.dumps(row | {"duration": 40}) for row in rows))
    data_options = "--annotations", rows_path, "--features", store_path
    for arguments in [
        ("extract", input_directory, "--out", store_path, "--model", sentence_encoder_directory),
        ("check", *data_options),
        (
            *("train", "--train", rows_path, "--features", store_path, "--backbone", "match"),
            *("--recipe", "backbone", "--out", run_directory),
        ),
        ("evaluate", run_directory, *data_options),
        ("predict", sentence_encoder_directory, *data_options, "--out", tmp_path / "out.jsonl"),
    ]:
        result = cli(*arguments)
        assert result.status == 0, result.stderr
    prediction = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert np.mean(prediction["pred_relevant_windows"][0][:2]) == approx(22, abs=3)


@pytest.mark.filterwarnings("ignore:A video has several subtitle files")
@pytest.mark.parametrize(
    ("names", "language", "expected"),
    [
        ("a.mp4 a.mp4.SRT", None, {"a": "a.mp4.SRT"}),
        ("a.mp4 a.de.srt a.en-US.vtt a.en.forced.srt", None, {"a": "a.en-US.vtt"}),
        ("a.mp4 a.srt a.vtt a.en.srt", None, {"a": "a.srt"}),
        ("a.mp4 a.srt a.de-AT.srt", "de", {"a": "a.de-AT.srt"}),
        ("a.mp4 a.b.mp4 a.b.srt a.2.srt", None, {"a.b": "a.b.srt", "a.2": "a.2.srt"}),
        ("my.cat.srt talk.eng.srt", None, {"my.cat": "my.cat.srt", "talk": "talk.eng.srt"}),
        ("x/a.mp4 x/Subs/a.srt", None, {"x/a": "x/Subs/a.srt"}),
        ("a.mp4 x/b.mp4 x/a.srt", None, {"x/a": "x/a.srt"}),
        ("a.mp4 ._a.srt a.txt", None, {}),
    ],
)
def test_subtitles_are_assigned_by_file_name(tmp_path, names, language, expected):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    files = discover_files(tmp_path, language=language)
    assert files.subtitles == {video_id: tmp_path / name for video_id, name in expected.items()}
    assert not files.errors


def test_equal_subtitle_names_in_two_sources_conflict(input_directory, tmp_path):
    other_directory = shutil.copytree(input_directory, tmp_path / "other")
    files = discover_files([input_directory, other_directory])
    assert (files.subtitles, len(files.errors)) == ({}, 2)


def test_complete_subtitles_replace_stored_forced_subtitles(tmp_path):
    for name in ("a.mp4", "a.en.forced.srt", "a.en.srt", "b.mp4", "b.en.forced.srt", "b.en.srt"):
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match="several subtitle files"):
        files = discover_files(tmp_path, stored_subtitles={"a": tmp_path / "a.en.forced.srt"})
    assert files.subtitles == {"a": tmp_path / "a.en.srt", "b": tmp_path / "b.en.srt"}
