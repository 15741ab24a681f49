"""Tests of tokenization, vocabulary selection, normalization and resampling."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nltk import word_tokenize

from selftrain import GroundingDataset, InputError, Inputs, Preparation, Vocabulary
from selftrain.data.metadata import scan_dataset
from selftrain.data.preprocessing import WordVectors
from selftrain.data.tokenization import tokenize

CONTRACTION_WORDS = (
    "cannot gimme gonna gotta lemme wanna whaddya whatcha tis twas d ye mor n can not a i"
)
plain_words = st.sampled_from(CONTRACTION_WORDS.split()) | st.text(
    "abcdefghijklmnopqrstuvwxyz ", max_size=8
)


def fit_preparation(arrays, sentences=None, vectors_path=None, **inputs):
    sentences = sentences or ["a door"] * len(arrays)
    videos = {str(index): array for index, array in enumerate(arrays)}
    rows = [(str(index % len(arrays)), sentence) for index, sentence in enumerate(sentences)]
    metadata = scan_dataset(GroundingDataset(rows, videos))
    return Preparation.fit(
        Inputs(**inputs), metadata, vectors_path and WordVectors(vectors_path, sentences)
    )


def encode_sentence(preparation, sentence):
    return preparation.collate_batch([torch.zeros(1, 1)], [sentence], [0], [0])


@settings(max_examples=300)
@given(st.lists(plain_words, max_size=6), st.sampled_from(["", ".", " .", "..", ", no!"]))
def test_tokenize_matches_nltk(words, suffix):
    sentence = " ".join(words).capitalize() + suffix
    assert list(tokenize(sentence)) == word_tokenize(sentence.lower().strip(), preserve_line=True)


def test_tokenize_normalizes_unicode_and_splits_unspaced_scripts():
    assert tokenize("He doesn’t sit. Cafe\u0301!") == ("he", "does", "n't", "sit", ".", "café", "!")
    assert tokenize("人が走る") == ("人", "が", "走", "る")


@given(st.text(max_size=40))
def test_batch_accepts_arbitrary_text(sentence):
    batch = encode_sentence(fit_preparation([np.ones((1, 1))]), sentence)
    assert batch.word_mask.sum() == len(batch.words[0]) <= 20


def test_rare_words_map_to_unknown_id_or_are_dropped():
    sentences = ["a door opens", "a door opens", "a cat opens a door"]
    unknown_id_preparation = fit_preparation([np.ones((1, 1))], sentences, max_words=3)
    word_dropping_preparation = fit_preparation([np.ones((1, 1))], sentences, unknown_words="drop")
    assert encode_sentence(unknown_id_preparation, "door zebra a door").word_ids.tolist() == [
        [unknown_id_preparation.vocabulary.ids["door"], 4, 1]
    ]
    assert encode_sentence(word_dropping_preparation, "cat a door").words == (("a", "door"),)
    assert unknown_id_preparation.describe_word_coverage(["zebra yak yak"]).endswith(
        "Unknown words: 'yak', 'zebra'."
    )
    assert (
        "unknown to the model: 1 of 4. Truncated by max_words=3: 1."
        in unknown_id_preparation.describe_word_coverage(["door zebra a door"])
    )


def test_word_vectors_are_indexed_by_word_id(tmp_path):
    (tmp_path / "glove.txt").write_text("door 1 2\nzebra 3 4\na 5 6\n")
    preparation = fit_preparation([np.ones((1, 1))], ["a door opens"], tmp_path / "glove.txt")
    ids = encode_sentence(preparation, "door a opens").word_ids[0]
    assert preparation.word_vectors[ids].tolist() == [[1, 2], [5, 6], [0, 0]]
    with pytest.raises(InputError, match="no word of the training sentences"):
        fit_preparation([np.ones((1, 1))], ["une porte"], tmp_path / "glove.txt")


def resample_with_loop(frames, bin_count, pooling):
    frame_count, rows = len(frames), []
    for bin_index in range(bin_count):
        if pooling == "published":
            start, end = (
                min(round(index * frame_count / bin_count), frame_count - 1)
                for index in (bin_index, bin_index + 1)
            )
            rows.append(frames[start : max(end, start + 1)].mean(dim=0))
        elif frame_count > bin_count:
            frame_indices = [
                frame_index
                for frame_index in range(frame_count)
                if 2 * bin_index * frame_count
                < (2 * frame_index + 1) * bin_count
                <= 2 * (bin_index + 1) * frame_count
            ]
            rows.append(frames[frame_indices].mean(dim=0))
        else:
            rows.append(frames[int((bin_index + 0.5) * frame_count / bin_count)])
    return torch.stack(rows)


@settings(max_examples=150)
@given(st.integers(1, 70), st.integers(1, 40), st.sampled_from(["mean", "published"]))
def test_resampling_matches_reference_implementation(frame_count, bin_count, pooling):
    frames = torch.randn(frame_count, 3, generator=torch.Generator().manual_seed(0))
    expected = resample_with_loop(frames, bin_count, pooling)
    preparation = Preparation(
        Inputs(bin_count, pooling=pooling, normalise="none"), (3,), Vocabulary(())
    )
    preprocessed_videos = [
        preparation.preprocess_frames(video.numpy()) for video in (frames[:1], frames)
    ]
    batch = preparation.collate_batch(preprocessed_videos, ["", ""], [0, 1], [0, 1])
    torch.testing.assert_close(batch.frames[1], expected)
    assert batch.frame_mask.all()


@pytest.mark.parametrize("normalization", ["standardise", "l2"])
@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1e6, 5e37])
@pytest.mark.parametrize("frame_count", [4, 16])
def test_normalization_is_scale_invariant(normalization, scale, frame_count):
    arrays = np.random.default_rng(0).standard_normal((3, 9, 5)).astype(np.float32)
    arrays[..., 0], arrays[..., 1] = 0, 0.7
    expected, actual = (
        fit_preparation(
            list(videos), normalise=normalization, frames=frame_count
        ).preprocess_frames(videos[0])
        for videos in (arrays, arrays * np.float32(scale))
    )
    torch.testing.assert_close(actual, expected)


def test_standardization_yields_unit_variance_and_zeroes_constant_channels():
    rng = np.random.default_rng(0)
    arrays = [
        np.float32(1000 + rng.standard_normal((length, 3)) * [0, 1, 50]) for length in (5, 4500, 11)
    ]
    preparation = fit_preparation(arrays, frames=None, max_frames=5000)
    frames = torch.cat([preparation.preprocess_frames(array) for array in arrays])
    assert frames.mean(dim=0).tolist() == pytest.approx([0, 0, 0], abs=1e-5)
    assert frames.std(dim=0, correction=0).tolist() == pytest.approx([0, 1, 1])
    assert not preparation.preprocess_frames(arrays[0] + 5)[:, 0].any()


def test_long_video_is_mean_pooled_without_truncation():
    video = np.arange(8, dtype=np.float32)[:, None]
    preparation = fit_preparation([video], frames=None, max_frames=4, normalise="none")
    assert preparation.preprocess_frames(video).flatten().tolist() == [0.5, 2.5, 4.5, 6.5]
    assert preparation.preprocess_frames(video[:3]).flatten().tolist() == [0, 1, 2]


def test_word_vectors_match_words_in_another_unicode_form(tmp_path):
    (tmp_path / "glove.txt").write_text("cafe\u0301 1 2\n", "utf-8")
    preparation = fit_preparation([np.ones((1, 1))], ["café"], tmp_path / "glove.txt")
    assert preparation.word_vectors[preparation.vocabulary.ids["café"]].tolist() == [1, 2]


def test_empty_vocabulary_that_drops_unknown_words_skips_tokenization(monkeypatch):
    monkeypatch.delattr("selftrain.data.tokenization.tokenize")
    preparation = Preparation(Inputs(unknown_words="drop"), (1,), Vocabulary(()))

    assert encode_sentence(preparation, "A door, opening").words == ((),)
