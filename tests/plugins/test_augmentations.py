import pytest
import torch

from selftrain import HookDispatcher, Inputs, PluginError, Preparation, Strength, Vocabulary
from selftrain.data.tokenization import tag_words, tokenize
from selftrain_plugins.augmentations import DropWords, MaskFrames, StretchAndShift
from selftrain_plugins.augmentations.predicates import find_predicate_frames
from tests.batches import create_random_batch
from tests.toys import Toy

TWO_CLAUSE_SENTENCE = "a man opens the door and a woman washes a cup in the kitchen"


def apply_views(batch, *plugins, seed=0, **strength):
    model = HookDispatcher(Toy(), [StretchAndShift(), MaskFrames(), DropWords(), *plugins])
    return model.augment(batch, Strength(**strength), torch.Generator().manual_seed(seed))


def create_sentence_batch(*texts, **inputs):
    words = sorted({word for text in texts for word in tokenize(text)})
    preparation = Preparation(Inputs(**inputs), (1,), Vocabulary(words))
    rows = range(len(texts))
    return preparation.collate_batch([torch.ones(2, 1)] * len(texts), texts, rows, rows)


def test_zero_strength_returns_input_batch():
    batch = create_random_batch()
    assert apply_views(batch) is batch


def test_stretch_and_shift_samples_full_range():
    batch = create_random_batch(batch_size=500)
    view = apply_views(batch, stretch=1.5, shift=0.25)
    starts = view.warp.inverse().apply(torch.zeros(500))
    assert torch.aminmax(view.warp.scale) == pytest.approx((1, 1.5), abs=0.01)
    assert torch.aminmax(starts) == pytest.approx((-0.25, 0.25), abs=0.01)
    assert torch.equal(view.frames, batch.warped(view.warp).frames)


def test_mask_frames_zeroes_fraction_of_unpadded_frames():
    batch = create_random_batch(batch_size=3, frame_count=20, frame_counts=[20, 10, 1])
    original_frames = batch.frames.clone()
    view = apply_views(batch, mask=0.3)
    is_zero_frame = ~view.frames.any(dim=2)
    assert (is_zero_frame & batch.frame_mask).sum(dim=1).tolist() == [6, 3, 0]
    assert torch.equal(view.frames[~is_zero_frame], original_frames[~is_zero_frame])
    assert torch.equal(batch.frames, original_frames)


@pytest.mark.parametrize(
    ("sentence", "expected_frames"),
    [
        (TWO_CLAUSE_SENTENCE, ["a man opens the door", "a woman washes a cup in the kitchen"]),
        (
            "she sits on a chair and eats a sandwich.",
            ["she sits on a chair", "she eats a sandwich"],
        ),
        ("a boy holds a cup and a plate", ["a boy holds a cup and a plate"]),
        ("he is smiling while the dog eats", ["he is smiling", "the dog eats"]),
        ("person drinks from a glass", ["person drinks from a glass"]),
        ("a red car", []),
        ("", []),
    ],
)
def test_predicate_frame_contains_subject_verb_and_complements(sentence, expected_frames):
    words = tokenize(sentence)
    actual = find_predicate_frames(words, tag_words(words))
    assert [" ".join(words[index] for index in frame) for frame in actual] == expected_frames


def test_drop_words_keeps_one_predicate_frame_or_entire_verbless_sentence():
    view = apply_views(
        create_sentence_batch(*[TWO_CLAUSE_SENTENCE] * 20, "a red car"), drop_words=1.0
    )
    assert set(view.text[:-1]) == {"a man opens the door", "a woman washes a cup in the kitchen"}
    assert view.text[-1] == "a red car"


def test_drop_words_keeps_ids_tags_and_text_aligned():
    batch = create_sentence_batch(*[TWO_CLAUSE_SENTENCE] * 300)
    view = apply_views(batch, drop_words=0.5)
    id_and_tag_by_word = {
        word: (int(word_id), int(tag))
        for word, word_id, tag in zip(
            batch.words[0], batch.word_ids[0], batch.word_tags[0], strict=True
        )
    }
    for words, text, word_ids, tags in zip(
        view.words, view.text, view.word_ids.tolist(), view.word_tags.tolist(), strict=True
    ):
        padding = [(0, 0)] * (len(word_ids) - len(words))
        assert (
            list(zip(word_ids, tags, strict=True))
            == [id_and_tag_by_word[word] for word in words] + padding
        )
        assert text == " ".join(words)
    # Of 14 words, a predicate frame of 5 or 8 is always kept.
    assert view.word_mask.sum() / 300 == pytest.approx(6.5 + 7.5 / 2, abs=0.3)


def test_drop_words_cache_distinguishes_sentences_with_equal_truncation():
    # Truncated to three words they are equal, but "drinks" is a verb only in the first.
    verb_sentence, noun_sentence = "big person drinks", "big person drinks are sold"

    class VerbOnlyPlugin:
        def predicate_frames(self, tags):
            return [[2]] if tags[2] != tags[1] else [[0]]

    view = apply_views(
        create_sentence_batch(verb_sentence, noun_sentence, max_words=3),
        VerbOnlyPlugin(),
        drop_words=1.0,
    )
    assert view.text == ("drinks", "big")


def test_predicate_frame_index_out_of_range_is_reported():
    class OutOfRangePlugin:
        def predicate_frames(self, words):
            return [[len(words)]]

    with pytest.raises(PluginError, match="predicate_frames"):
        apply_views(create_sentence_batch(TWO_CLAUSE_SENTENCE), OutOfRangePlugin(), drop_words=0.5)
