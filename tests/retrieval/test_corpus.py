import itertools
import warnings

import attrs
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from selftrain import (
    Grounder,
    GroundingDataset,
    InputError,
    NullModel,
    Proposals,
    VideoCorpus,
    evaluate_corpus,
)
from selftrain.backbones import Match
from selftrain.core.presence import FALSE_ALARM_RATE, NullDistribution, compute_presence
from selftrain.models.limitations import LowPresenceWarning
from selftrain.retrieval.index import FrameIndex
from tests.retrieval.scenes import FEATURE_DIM, create_frames, embed_text, replace_text_encoder

ARRAYS = {
    "kitchen": create_frames(("wall", 20), ("coffee", 8), ("door", 12), seed=1),
    "street": create_frames(("road", 30), ("car", 5), ("road", 25), ("car", 6), ("sky", 9), seed=2),
    "trips/launch": create_frames(("sky", 15), ("rocket", 1), ("crowd", 14), seed=3),
}


@pytest.fixture
def model(monkeypatch, tmp_path):
    replace_text_encoder(monkeypatch)
    return Grounder.untrained(Match(), [FEATURE_DIM], tmp_path)


@pytest.fixture
def corpus(model):
    return VideoCorpus(ARRAYS, model, seconds_per_feature=2)


def list_spans(results):
    return sorted((result.video, result.start, result.end) for result in results)


@pytest.mark.parametrize(
    ("sentence", "expected_spans"),
    [
        ("coffee", [("kitchen", 40, 56)]),
        ("car", [("street", 60, 70), ("street", 120, 132)]),
        ("sky", [("street", 132, 150), ("trips/launch", 0, 30)]),
        ("rocket", [("trips/launch", 30, 32)]),
        ("giraffe", []),
    ],
)
def test_search_returns_every_occurrence_and_nothing_else(corpus, sentence, expected_spans):
    assert list_spans(corpus.search_moments(sentence)) == expected_spans


def test_long_video_yields_each_occurrence_once(model):
    scenes = [
        scene
        for index in range(12)
        for scene in ((f"scene {index}", 97 + index), ("car", 1 + index % 6))
    ]
    scenes += [("wall", 50), ("car", 400), ("door", 50)]
    scene_boundaries = np.cumsum([0, *(row_count for _, row_count in scenes)])
    expected = [
        ("v", *scene_boundaries[index : index + 2])
        for index, scene in enumerate(scenes)
        if scene[0] == "car"
    ]
    corpus = VideoCorpus({"v": create_frames(*scenes)}, model, seconds_per_feature=1)
    assert list_spans(corpus.search_moments("car", top=20)) == expected


@pytest.mark.parametrize("top", [1, 3, 100])
def test_unfiltered_results_are_sorted_disjoint_and_in_bounds(corpus, top):
    results = corpus.search_moments("giraffe", top, min_presence=0)
    assert min(top, 3) <= len(results) <= top
    assert [result.presence for result in results] == sorted(
        (result.presence for result in results), reverse=True
    )
    assert all(
        0 <= result.start < result.end <= 2 * len(ARRAYS[result.video]) for result in results
    )
    for span, next_span in itertools.pairwise(list_spans(results)):
        assert span[0] != next_span[0] or span[2] <= next_span[1]


def test_presence_decreases_with_searched_video_count(corpus):
    (single_video_result,) = corpus.search_moments(
        "giraffe", 1, video_ids=["kitchen.mp4"], min_presence=0
    )
    results = corpus.search_moments("giraffe", 100, min_presence=0)
    corpus_result = next(result for result in results if result.video == "kitchen")
    assert corpus_result.score == single_video_result.score
    assert corpus_result.presence < single_video_result.presence


@pytest.mark.parametrize("video_count", [1, 60])
def test_false_alarm_rate_does_not_grow_with_corpus(model, video_count):
    arrays = {
        f"v{index}": create_frames((f"a{index}", 10), (f"b{index}", 10), seed=index)
        for index in range(video_count)
    }
    corpus = VideoCorpus(arrays, model, seconds_per_feature=1)
    false_alarms = [bool(corpus.search_moments(f"absent {index}", 1)) for index in range(60)]
    assert np.mean(false_alarms) < 0.3
    assert list_spans(corpus.search_moments("b0", 1)) == [("v0", 10, 20)]


@pytest.mark.parametrize("trial_count", [1, 40, 10**6])
def test_presence_is_one_half_at_false_alarm_rate(trial_count):
    quantile = torch.tensor((1 - FALSE_ALARM_RATE) ** (trial_count**-0.9), dtype=torch.float64)
    assert compute_presence(torch.special.ndtri(quantile), trial_count) == approx(0.5)
    assert compute_presence(torch.tensor([-torch.inf, -50, 50]), trial_count).tolist() == [0, 0, 1]


def test_null_distribution_ignores_sentences_that_are_present():
    peaks = torch.randn(1000, 3, generator=torch.Generator().manual_seed(0))
    peaks[:100] = 50
    assert NullDistribution.from_peaks(peaks).standardize_peaks(peaks[:1]) > 40


@settings(max_examples=10)
@given(st.lists(st.integers(1, 128), min_size=1, max_size=5), st.integers(0, 99))
def test_index_equals_direct_computation(row_counts, seed):
    generator = torch.Generator().manual_seed(seed)

    def sample_unit_vectors(count):
        return torch.nn.functional.normalize(torch.randn(count, 16, generator=generator))

    null_model = NullModel(sample_unit_vectors(64), 0.1 * sample_unit_vectors(1)[0])
    videos, sentence_vector = list(map(sample_unit_vectors, row_counts)), sample_unit_vectors(1)

    def compute_peaks(sentences):
        return torch.cat(
            [
                null_model.compute_peaks(video[None], video.any(dim=1)[None], sentences)[0]
                for video in videos
            ]
        )

    null_distribution = NullDistribution.from_peaks(compute_peaks(null_model.sentence_embeddings))
    frame_index = FrameIndex(
        [chunk for video in videos for chunk in video.split(50)], row_counts, null_model
    )
    best_scores = {}
    for occurrence in frame_index.find_occurrences(sentence_vector[0], np.arange(len(videos))):
        best_scores.setdefault(occurrence.video_index, occurrence.score)
    expected_scores = null_distribution.standardize_peaks(compute_peaks(sentence_vector)).tolist()
    assert best_scores == approx(dict(enumerate(expected_scores)), abs=0.05)
    assert torch.allclose(
        frame_index.read_frames(len(videos) - 1, 0, row_counts[-1]), videos[-1], 0, 1e-3
    )


def test_zero_rows_never_match(model):
    frames = create_frames(("wall", 10), ("car", 3), ("wall", 10))
    frames[:10] = frames[13:] = 0
    corpus = VideoCorpus({"a": frames, "silent": 0 * frames}, model, seconds_per_feature=1)
    assert list_spans(corpus.search_moments("car", min_presence=0)) == [("a", 10, 13)]


def test_predict_warns_of_absent_sentence_and_still_returns_moments(model):
    with warnings.catch_warnings(action="error"):
        assert model.predict(ARRAYS["kitchen"], "coffee", 40)[0].presence > 0.99
    with pytest.warns(LowPresenceWarning, match="giraffe"):
        moments = model.predict(ARRAYS["kitchen"], "giraffe", 40)
    assert len(moments) == 5
    assert all(moment.presence < 0.5 for moment in moments)


@pytest.mark.parametrize(
    ("scenes", "expected_span"),
    [
        ([("a", 1), ("b", 1), ("car", 1), ("c", 1), ("d", 1)], (2, 3)),
        ([("a", 40), ("car", 1), ("b", 30), ("c", 30)], (40, 41)),
        ([("a", 40), ("b", 30), ("car", 2)], (70, 72)),
    ],
)
def test_predict_finds_short_moment(model, scenes, expected_span):
    frames = create_frames(*scenes)
    moment = model.predict(frames, "car", len(frames))[0]
    assert (moment.start, moment.end) == expected_span


def test_single_frame_peak_without_scene_cut_is_not_proposed(model):
    frames = create_frames(("wall", 30))
    frames = frames.mean(axis=0) + 0.3 * (frames - frames.mean(axis=0))
    frames[10] += 0.3 * embed_text("car")
    with torch.no_grad():
        proposals = model.backbone.proposals(model.batch(frames, ["car"]))
    assert not proposals.weights[0, -8:].any()


def test_predict_ranks_every_occurrence_first(model):
    frames = create_frames(*[("a", 20), ("car", 2), ("b", 20), ("car", 9), ("c", 20), ("car", 1)])
    moments = model.predict(frames, "car", len(frames), top=3)
    assert sorted((moment.start, moment.end) for moment in moments) == [
        (20, 22),
        (42, 51),
        (71, 72),
    ]


def test_trained_model_separates_true_and_mismatched_pairs(demo_model_and_test_set, tmp_path):
    trained_model, dataset = demo_model_and_test_set
    trained_model.save(tmp_path)
    rows = dataset.annotations.rows
    mismatched_dataset = dataset.replace_rows(
        attrs.evolve(row, sentence=rows[index - 2].sentence) for index, row in enumerate(rows)
    )
    true_presence, mismatched_presence = (
        np.array(
            [
                prediction.moments[0].presence
                for prediction in Grounder.load(tmp_path).predict_dataset(pairs)
            ]
        )
        for pairs in (dataset, mismatched_dataset)
    )
    assert ((true_presence > 0.5).mean() + (mismatched_presence < 0.5).mean()) / 2 > 0.8


def test_corpus_metrics_match_expected_values(model):
    labels = [
        ("kitchen", "coffee", [40, 56]),
        ("kitchen", "door", [56, 70]),  # IoU 14/24
        ("trips/launch.mp4", "rocket", [0, 10]),  # correct video, IoU 0
        ("kitchen", "crowd", [0, 1]),  # incorrect video
    ]
    records = [
        {"vid": video, "query": text, "relevant_windows": [window]}
        for video, text, window in labels
    ]
    dataset = GroundingDataset(records, ARRAYS, seconds_per_feature=2)
    scores = evaluate_corpus(model, dataset, ranks=[1])
    assert scores.values == {"R1@0.5": 50, "R1@0.7": 25, "VR1": 75}
    assert "corpus of 2 videos" in scores.notes[0]


class PeakBackbone(torch.nn.Module):
    """Proposes the row that is most similar to the sentence. It has no embedding for an index."""

    def __init__(self, has_presence=False):
        super().__init__()
        self.has_presence = has_presence

    def proposals(self, batch):
        sentences = torch.from_numpy(np.stack([embed_text(text) for text in batch.text]))
        scores, rows = (batch.frames @ sentences[..., None]).max(dim=1)
        spans = torch.stack([rows, rows + 1], dim=2) / batch.frame_mask.sum(dim=1)[:, None, None]
        presence = 0.1 + 0.8 * (scores[:, 0] > 0.4) if self.has_presence else None
        return Proposals(spans, scores, presence=presence)

    def loss(self, batch, proposals, progress):
        return {}


@pytest.mark.filterwarnings("ignore:.*unknown to the model")
def test_model_without_presence_is_ranked_by_score_and_not_filtered():
    model = Grounder.untrained(PeakBackbone(), [FEATURE_DIM])
    with pytest.warns(UserWarning, match="PeakBackbone does not estimate presence"):
        results = VideoCorpus(ARRAYS, model, seconds_per_feature=1).search_moments("rocket")
    assert list_spans(results[:1]) == [("trips/launch", 15, 16)]
    assert [result.presence for result in results] == [0.5] * 3


@pytest.mark.filterwarnings("ignore:.*unknown to the model")
def test_presence_of_any_model_is_corrected_for_video_count():
    model = Grounder.untrained(PeakBackbone(has_presence=True), [FEATURE_DIM])
    (result,) = VideoCorpus(ARRAYS, model, seconds_per_feature=1).search_moments("rocket")
    assert result.presence == approx(0.75)  # odds of 9, divided by 3 videos


def test_videos_without_duration_are_skipped_with_warning(model):
    with pytest.warns(UserWarning, match="Skipping 2 videos"):
        assert VideoCorpus(ARRAYS, model, durations={"street": 75}).video_ids == ("street",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sentence": " "}, "sentence is"),
        ({"sentence": ["car"]}, "sentence is"),
        ({"top": 0}, "top"),
        ({"min_presence": float("nan")}, "min_presence"),
        ({"video_ids": ["garden"]}, "no video 'garden'"),
    ],
)
def test_invalid_search_argument_is_rejected(corpus, options, message):
    with pytest.raises(InputError, match=message):
        corpus.search_moments(**{"sentence": "car"} | options)


def test_unusable_corpus_is_rejected(model):
    with pytest.raises(InputError, match="--durations"):
        VideoCorpus(ARRAYS, model)
    with pytest.raises(InputError, match="--model"):
        VideoCorpus(ARRAYS, seconds_per_feature=1)
    with pytest.raises(InputError, match=str(FEATURE_DIM)):
        VideoCorpus({"v": np.ones((9, 7))}, model, seconds_per_feature=1)
