"""Vocabulary selection, and vocabulary growth when training continues."""

import attrs
import numpy as np
import pytest
import torch

from selftrain import Grounder, GroundingDataset, InputError, Proposals, SelfTrainer
from selftrain.backbones import SQRT

FEATURE_DIM = 16
BASIS_VECTORS = np.eye(FEATURE_DIM)


def create_dataset(words, video_count=48, seed=0):
    """Return videos of three scenes, where the features of `words[i]` are basis vector i."""
    generator, rows, videos = np.random.default_rng(seed), [], {}
    for index in range(video_count):
        scene_indices = generator.permutation(len(words))[:3]
        video = f"{seed}-{index}"
        videos[video] = BASIS_VECTORS[scene_indices.repeat(4)] + 0.05 * generator.standard_normal(
            (12, FEATURE_DIM)
        )
        window = [4 * (index % 3), 4 * (index % 3) + 4]
        query = words[scene_indices[index % 3]]
        rows.append({"vid": video, "query": query, "duration": 12, "relevant_windows": [window]})
    return GroundingDataset(rows, videos)


def train_model(backbone, dataset, epochs=1, **options):
    return SelfTrainer(backbone, epochs=epochs, rounds=0, device="cpu", quiet=True, **options).fit(
        dataset
    )


OLD_WORDS = ["cat", "dog", "bird", "fish", "horse", "mouse"]
NEW_WORDS = ["chat", "chien", "oiseau", "poisson", "cheval", "souris"]


def write_word_vectors(path, word_lists):
    """Write word vectors in which the i-th word of every group has basis vector i."""
    lines = [
        " ".join([word, *map(str, BASIS_VECTORS[index])])
        for words in word_lists
        for index, word in enumerate(words)
    ]
    path.write_text("\n".join(lines))
    return path


def test_continued_match_learns_new_words_and_keeps_old_ones(tmp_path):
    train_model("match", create_dataset(OLD_WORDS), 20).save(tmp_path / "first")
    model = train_model(Grounder.load(tmp_path / "first"), create_dataset(NEW_WORDS, seed=1), 20)
    model.save(tmp_path / "second")
    for words in (OLD_WORDS, NEW_WORDS):
        assert (
            Grounder.load(tmp_path / "second").evaluate(create_dataset(words, seed=2))["mIoU"] > 70
        )


@pytest.mark.parametrize("backbone", ["match", "cpl", "cnm", "wstan", "sqrt"])
@pytest.mark.parametrize("with_vectors", [False, True])
def test_vocabulary_grows_and_keeps_trained_weights(tmp_path, backbone, with_vectors):
    vectors_path = write_word_vectors(tmp_path / "v.txt", [OLD_WORDS]) if with_vectors else None
    initial_model = train_model(backbone, create_dataset(OLD_WORDS, 12), word_vectors=vectors_path)
    old_words = initial_model.preparation.vocabulary.words
    train_model(initial_model, create_dataset(NEW_WORDS[:3], 12), epochs=0).save(tmp_path / "model")
    extended_model = Grounder.load(tmp_path / "model", device="cpu")
    words = extended_model.preparation.vocabulary.words
    assert (words[: len(old_words)], set(words[len(old_words) :])) == (
        old_words,
        set(NEW_WORDS[:3]),
    )
    assert initial_model.preparation.vocabulary.words == old_words

    def compute_backbone_output(model):
        batch = model.batch(BASIS_VECTORS[np.arange(12) // 4], [f"{old_words[0]} zebra"])
        if backbone == "match":
            return model.backbone.similarity(batch)
        proposals = model.backbone.proposals(batch)
        return proposals.scores if backbone == "wstan" else proposals.spans

    # CNM's spans depend on reconstruction errors, whose softmax now includes the new words.
    tolerance = 0.05 if backbone == "cnm" else 1e-5
    torch.testing.assert_close(
        compute_backbone_output(extended_model),
        compute_backbone_output(initial_model),
        atol=tolerance,
        rtol=0,
    )


class FixedEmbeddingBackbone(torch.nn.Module):
    """A backbone without `build`."""

    def __init__(self, row_count):
        super().__init__()
        self.embedding = torch.nn.Embedding(row_count, 2)

    def proposals(self, batch):
        spans = self.embedding(batch.word_ids[:, :1]).sigmoid().sort().values
        return Proposals(spans, torch.zeros(len(batch), 1))

    def loss(self, proposals):
        return {"mean": proposals.spans.mean()}


@pytest.mark.parametrize(("row_count", "expected_word_count"), [(8, 6), (7, 3)])
def test_vocabulary_grows_only_if_ids_fit_fixed_size_embedding(row_count, expected_word_count):
    initial_model = train_model(
        FixedEmbeddingBackbone(row_count), create_dataset(OLD_WORDS[:3], 12)
    )
    model = train_model(initial_model, create_dataset(NEW_WORDS[:3], 12))
    assert len(model.preparation.vocabulary.words) == expected_word_count


def test_vocabulary_of_a_trained_sqrt_branch_grows(tmp_path):
    reconstruction_model = train_model("cpl", create_dataset(OLD_WORDS, 12))
    model = train_model(
        SQRT("small", reconstruction=reconstruction_model), create_dataset(NEW_WORDS[:3], 12)
    )
    assert model.coverage(NEW_WORDS[:3]) is None


def test_new_word_vectors_are_read_from_original_file(tmp_path):
    vectors_path = write_word_vectors(tmp_path / "v.txt", [OLD_WORDS, NEW_WORDS])
    initial_model = train_model("cpl", create_dataset(OLD_WORDS, 12), word_vectors=vectors_path)
    preparation = train_model(
        initial_model, create_dataset(NEW_WORDS[:3], 12), word_vectors=vectors_path
    ).preparation
    assert (
        preparation.word_vectors[preparation.vocabulary.ids["chien"]].tolist()
        == BASIS_VECTORS[1].tolist()
    )
    other_vectors_path = write_word_vectors(tmp_path / "other.txt", [["zebra", *OLD_WORDS]])
    with pytest.raises(InputError, match="Pass the same file"):
        train_model(initial_model, create_dataset(OLD_WORDS, 12), word_vectors=other_vectors_path)


def test_match_generalizes_to_new_words_with_equal_vectors(tmp_path):
    vectors_path = write_word_vectors(tmp_path / "v.txt", [OLD_WORDS, NEW_WORDS])
    initial_model = train_model("match", create_dataset(OLD_WORDS), 20, word_vectors=vectors_path)
    # No epoch runs, so only the vectors can relate the new words to the scenes.
    model = train_model(
        initial_model, create_dataset(NEW_WORDS), epochs=0, word_vectors=vectors_path
    )
    assert model.evaluate(create_dataset(NEW_WORDS, seed=1))["mIoU"] > 85


def test_match_keeps_words_that_have_no_vector(tmp_path):
    vectors_path = write_word_vectors(tmp_path / "v.txt", [OLD_WORDS[:2]])
    assert (
        train_model("match", create_dataset(OLD_WORDS), word_vectors=vectors_path).coverage(
            OLD_WORDS
        )
        is None
    )


@pytest.mark.parametrize("backbone", ["match", "cpl", "wstan"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("cat", "dog")),
        ({"min_word_count": 1}, ("cat", "dog", "zebra")),
        ({"min_word_count": 4}, ("cat",)),
        ({"vocabulary": 1}, ("cat",)),
    ],
)
def test_vocabulary_respects_size_and_min_word_count(backbone, settings, expected):
    dataset = create_dataset(OLD_WORDS, 12)
    sentences = ["cat"] * 8 + ["dog"] * 3 + ["zebra"]
    rows = [
        attrs.evolve(row, sentence=sentence)
        for row, sentence in zip(dataset.annotations.rows, sentences, strict=True)
    ]
    model = train_model(backbone, dataset.replace_rows(rows), epochs=0, settings=settings)
    assert model.preparation.vocabulary.words == expected


@pytest.mark.parametrize(
    "words", [["ข้าว", "ขาว", "ข่าว"], ["कल", "काल", "कुल"], ["عَلِمَ", "عِلْم", "عَلَم"], ["か", "か゚", "が"]]
)
def test_combining_marks_distinguish_words(words):
    model = train_model("match", create_dataset(words, 12), epochs=0)
    batch = model.batch(BASIS_VECTORS, words)
    assert ["".join(tokens) for tokens in batch.words] == words
    assert len({tuple(sorted(ids)) for ids in batch.word_ids.tolist()}) == 3
