import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from selftrain import GroundingDataset, SelfTrainer, VideoCorpus, extract
from selftrain.video import speech
from selftrain.video.subtitles import Cue, write_subtitles
from selftrain_plugins.extractors import HuggingFaceExtractor
from tests.manual import get_code_blocks, run_commands
from tests.retrieval.scenes import embed_text, replace_text_encoder
from tests.video.clips import write_gray_video

SCENE_SENTENCES = ("a wall", "a red car", "a street", "a dog")  # by gray level // 60
SCENE_INDICES_BY_VIDEO = {
    "a": [0] * 9 + [1] * 4 + [2] * 9,
    "trips/b": [2] * 10 + [3] * 5 + [0] * 10,
}
CUES = [Cue(2, 6, "chop the onion"), Cue(10, 15, "a dog"), Cue(19, 23, "boil some water")]


def encode_images(_extractor, images):
    return np.stack([embed_text(SCENE_SENTENCES[int(image.mean()) // 60]) for image in images])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A directory with two videos and one subtitle file, and encoders with known embeddings."""
    replace_text_encoder(monkeypatch)
    (encoder_directory := tmp_path / "encoder").mkdir()
    (encoder_directory / "config.json").write_text("{}")
    monkeypatch.setattr("selftrain_plugins.extractors.DEFAULT_MODEL", str(encoder_directory))
    monkeypatch.setattr(HuggingFaceExtractor, "side", 32)
    monkeypatch.setattr(HuggingFaceExtractor, "encode", encode_images)
    monkeypatch.chdir(tmp_path)
    for video, scene_indices in SCENE_INDICES_BY_VIDEO.items():
        write_gray_video(
            Path("videos", f"{video}.mp4"),
            [30 + 60 * scene_index for scene_index in scene_indices],
            1,
        )
    rows = [("a", "a red car", [9, 13]), ("trips/b.mp4", "a dog", [10, 15])]
    Path("test.jsonl").write_text(
        "".join(
            json.dumps({"vid": video, "query": query, "relevant_windows": [window]}) + "\n"
            for video, query, window in rows
        )
    )


@pytest.fixture
def store_path():
    extract("videos", "features.h5", quiet=True)
    return "features.h5"


def list_spans_with_modality(results):
    return [(result.video, result.start, result.end, result.modality) for result in results]


def test_documented_examples_run(cli):
    search_script, evaluate_script = get_code_blocks("docs/search.md", "sh")
    stdout = run_commands(cli, search_script)[-1].stdout
    assert re.search(r"1 +a +0:09\.0 +0:13\.0 +1\.00 .* image\s+a giraffe\nNot found", stdout)
    assert 'src="videos/a.mp4#t=9.0,13.0"' in Path("results.html").read_text()
    assert [path.name for path in Path("clips").iterdir()] == ["a-red-car_01_a_9.0-13.0.mp4"]
    exec(get_code_blocks("docs/search.md", "python")[0], {})
    assert "a red car,1,a,9.0,13.0" in Path("results.csv").read_text()
    dataset = GroundingDataset("test.jsonl", "features.h5")
    SelfTrainer("match", epochs=1, rounds=0, out="run").fit(dataset)
    scores = json.loads(run_commands(cli, evaluate_script, "--json")[0].stdout)
    assert (scores["R1@0.7"], scores["R100@0.5"], scores["VR1"]) == (100, 100, 100)


def test_search_reports_which_modality_matched(monkeypatch):
    def encode_texts(texts, _device):
        return torch.from_numpy(np.stack(list(map(embed_text, texts))))

    monkeypatch.setattr(speech.SubtitleEncoder, "_network", staticmethod(encode_texts))
    monkeypatch.setattr(speech, "create_passages", list)  # each cue is embedded without context
    monkeypatch.setattr(speech, "forward_fill_silent_rows", lambda rows, _: rows)
    write_subtitles(Path("videos/trips/b.srt"), CUES)
    extract("videos", "features.h5", speech_model="./encoder", quiet=True)
    corpus = VideoCorpus("features.h5")
    assert list_spans_with_modality(corpus.search_moments("a red car")) == [("a", 9, 13, "image")]
    assert list_spans_with_modality(corpus.search_moments("a dog", 1)) == [
        ("trips/b", 10, 15, "image+speech")
    ]
    (result,) = corpus.search_moments("chop the onion")
    assert list_spans_with_modality([result]) == [("trips/b", 2, 6, "speech")]
    assert (result.transcript, result.path.name) == ("chop the onion", "b.mp4")


def test_backbone_without_embeddings_localizes_matches_of_store_encoder(store_path):
    model = SelfTrainer("cpl", epochs=1, rounds=0).fit(GroundingDataset("test.jsonl", store_path))
    corpus = VideoCorpus(store_path, model)
    with pytest.warns(UserWarning, match="unknown to the model"):
        assert corpus.search_moments("a giraffe") == []
    (result,) = corpus.search_moments("a red car")
    assert result.video == "a"
    assert max(result.start, 9) < min(result.end, 13)


def test_moved_video_is_searched_once_and_evaluated_under_its_previous_id(cli, store_path):
    Path("videos/trips").rename("videos/archive")
    extract("videos", store_path, quiet=True)
    assert VideoCorpus(store_path).video_ids == ("a", "archive/b")
    arguments = ("encoder", "--annotations", "test.jsonl", "--features", store_path)
    assert json.loads(cli("evaluate", *arguments, "--corpus", "--json").stdout)["R1@0.7"] == 100


def test_search_warns_if_a_video_file_was_replaced(cli, store_path):
    assert "has changed" not in cli("search", store_path, "a red car").stderr
    Path("videos/trips/b.mp4").copy("videos/a.mp4")
    assert "a.mp4 has changed" in cli("search", store_path, "a red car").stderr


def test_sentences_are_read_from_standard_input(cli, store_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffa dog\r\n\na giraffe\n"))
    records = map(json.loads, cli("search", store_path, "--json").stdout.splitlines())
    videos_by_query = {
        record["query"]: [result["video"] for result in record["results"]] for record in records
    }
    assert videos_by_query == {"a dog": ["trips/b"], "a giraffe": []}


def test_predict_and_evaluate_accept_encoder_as_model(cli, store_path):
    arguments = ("encoder", "--annotations", "test.jsonl", "--features", store_path)
    assert json.loads(cli("evaluate", *arguments, "--json").stdout)["mIoU"] == 100
    result = cli("predict", *arguments, "--out", "p.jsonl")
    assert (result.status, "unknown to the model" in result.stderr) == (0, False)
    prediction_record = json.loads(Path("p.jsonl").read_text().splitlines()[0])
    assert prediction_record["pred_relevant_windows"][0][:2] == [9, 13]
    assert prediction_record["pred_presence"] > 0.99


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a dog", "--out", "test.jsonl"], "--overwrite"),
        (["a dog", "--out", "features.h5", "--overwrite"], "must end in"),
        (["a dog", "--durations", "test.jsonl", "--out", "test.jsonl", "--overwrite"], "an input"),
        (["a dog", "--video", "c"], "no video 'c'"),
        (["a dog", "--model", "rnu"], "no saved model"),
        ([" "], "empty"),
        (["caf\udce9"], "not valid Unicode"),
        (["a dog", "--clips", "test.jsonl"], "is a file"),
        (["a dog", "--video", "trips"], "no video 'trips'"),
    ],
)
def test_invalid_argument_is_reported(cli, store_path, arguments, message):
    result = cli("search", store_path, *arguments)
    assert result.status == 2
    assert message in result.stderr
