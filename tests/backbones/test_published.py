import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selftrain import Grounder, InputError, spans_from_centres
from selftrain_backbones.published import import_checkpoint
from selftrain_backbones.published.vocabulary import read_vocabulary
from tests.golden import GOLDEN_DIRECTORY, GoldenReference


def create_glove_pickle(vectors, protocol=4, convert_rows=list):
    """Return a glove.pkl in which "wN" has frequency rank N, stored in reverse order."""
    word_count = len(vectors) - 1
    words = [f"w{word_id}" for word_id in range(word_count, 0, -1)]
    return pickle.dumps(
        {
            "counter": Counter({word: index + 1 for index, word in enumerate(words)}),
            "w2id": {word: index for index, word in enumerate(words)},
            "id2vec": convert_rows(vectors[1:].flip(0).numpy()),
        },
        protocol,
    )


def write_file(path, content):
    path.write_bytes(content)
    return path


@pytest.fixture
def glove_path(tmp_path):
    return write_file(
        tmp_path / "glove.pkl",
        create_glove_pickle(GoldenReference.load("cpl").values["word_vectors"]),
    )


@pytest.mark.parametrize("name", ["cpl", "cnm"])
def test_imported_checkpoint_predicts_golden_spans(name, cli, tmp_path):
    golden_values = GoldenReference.load(name).values
    vocabulary_path = write_file(
        tmp_path / "glove.pkl", create_glove_pickle(golden_values["word_vectors"])
    )
    expected = 30 * spans_from_centres(golden_values["centres"], golden_values["widths"])

    result = cli(
        "import-checkpoint",
        GOLDEN_DIRECTORY / f"{name}.pt",
        "--vocabulary",
        vocabulary_path,
        "--out",
        tmp_path / "model",
    )
    model = Grounder.load(tmp_path / "model")

    assert result.status == 0
    for frames, word_ids, spans in zip(
        golden_values["frames"], golden_values["word_ids"], expected, strict=True
    ):
        sentence = "Unheard " + " ".join(f"W{word_id}" for word_id in word_ids.tolist() if word_id)
        moments = model.predict(frames.numpy(), sentence, duration=30, top=8)
        actual = torch.tensor(sorted((moment.start, moment.end) for moment in moments))
        torch.testing.assert_close(actual, torch.tensor(sorted(spans.tolist())), atol=3e-4, rtol=0)


def test_import_does_not_overwrite_existing_model(glove_path, cli, tmp_path):
    options = ["--vocabulary", glove_path, "--out", tmp_path / "model"]
    assert cli("import-checkpoint", GOLDEN_DIRECTORY / "cpl.pt", *options).status == 0

    second_result = cli("import-checkpoint", GOLDEN_DIRECTORY / "cnm.pt", *options)

    assert (second_result.status, "already holds" in second_result.stderr) == (2, True)
    assert type(Grounder.load(tmp_path / "model").backbone).__name__ == "CPL"


def test_imported_model_uses_published_pooling(glove_path):
    model = import_checkpoint(GOLDEN_DIRECTORY / "cpl.pt", glove_path)

    batch = model.batch(np.arange(80.0)[:, None].repeat(12, axis=1), ["nothing known"])

    # Pairs of rows are averaged, but the last row never is.
    assert batch.frames[0, :, 0].tolist() == [2 * j + 0.5 for j in range(39)] + [78]
    assert len(model.predict(np.ones((3, 12)), "nothing known", duration=1)) == 5


@pytest.mark.parametrize("convert_rows", [list, np.array, np.ndarray.tolist])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_read_vocabulary_supports_every_pickle_protocol_and_row_type(
    protocol, convert_rows, tmp_path
):
    vectors = torch.arange(12.0).view(4, 3)
    path = write_file(tmp_path / "glove.pkl", create_glove_pickle(vectors, protocol, convert_rows))

    words, table = read_vocabulary(path, max_word_count=2)

    assert words == ["w1", "w2"]
    assert table.tolist() == [[0, 0, 0], [3, 4, 5], [6, 7, 8]]


def test_read_vocabulary_supports_numpy_1_pickles(tmp_path):
    numpy_1_pickle = create_glove_pickle(torch.ones(3, 2), protocol=3).replace(
        b"numpy._core", b"numpy.core"
    )

    assert read_vocabulary(write_file(tmp_path / "glove.pkl", numpy_1_pickle), max_word_count=5)[
        0
    ] == ["w1", "w2"]


class FileCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_import_does_not_execute_pickled_code(glove_path, tmp_path):
    payload = FileCreatingPayload(tmp_path / "ran")
    torch.save({"config": payload}, tmp_path / "bad.pt")

    with pytest.raises(InputError, match=r"bad\.pkl.*could run code"):
        import_checkpoint(
            GOLDEN_DIRECTORY / "cpl.pt", write_file(tmp_path / "bad.pkl", pickle.dumps(payload))
        )
    with pytest.raises(InputError, match=r"bad\.pt.*other than tensors"):
        import_checkpoint(tmp_path / "bad.pt", glove_path)

    assert not payload.path.exists()


@given(st.integers(0, 150))
def test_read_vocabulary_rejects_truncated_file(tmp_path_factory, length):
    path = write_file(
        tmp_path_factory.getbasetemp() / "truncated.pkl",
        create_glove_pickle(torch.ones(4, 3))[:length],
    )

    with pytest.raises(InputError, match=r"truncated\.pkl is not a published vocabulary"):
        read_vocabulary(path, max_word_count=3)


def test_import_rejects_vocabulary_of_another_dataset(tmp_path):
    path = write_file(tmp_path / "other.pkl", create_glove_pickle(torch.ones(12, 10)))

    with pytest.raises(
        InputError, match=r"other\.pkl has 11 words of dimension 10.*29 of dimension 10"
    ):
        import_checkpoint(GOLDEN_DIRECTORY / "cpl.pt", path)


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (lambda checkpoint: checkpoint.pop("config"), "KeyError: 'config'"),
        (
            lambda checkpoint: checkpoint["config"]["model"].update(name="SCN"),
            "config.model.name is 'SCN'",
        ),
        (
            lambda checkpoint: checkpoint["config"]["model"]["config"].update(hidden_size=8192),
            "mismatch",
        ),
        (lambda checkpoint: checkpoint["model_parameters"].pop("fc_gauss.bias"), "span_layer.bias"),
        (
            lambda checkpoint: checkpoint["model_parameters"]["pred_vec"].fill_(torch.nan),
            "not finite",
        ),
    ],
)
def test_import_error_names_corrupted_checkpoint(
    corrupt_checkpoint, message, glove_path, cli, tmp_path
):
    checkpoint = GoldenReference.load("cpl").checkpoint
    corrupt_checkpoint(checkpoint)
    torch.save(checkpoint, tmp_path / "bad.pt")

    result = cli(
        "import-checkpoint",
        tmp_path / "bad.pt",
        "--vocabulary",
        glove_path,
        "--out",
        tmp_path / "model",
    )

    assert result.status == 2
    assert "bad.pt" in result.stderr
    assert message in result.stderr
    assert not (tmp_path / "model").exists()


def test_published_vocabulary_covers_charades_sentences(real_data_directory):
    directory = real_data_directory / "annotations" / "charades-cpl"
    sentences = [row[3] for row in json.loads((directory / "train.json").read_text())]

    words, vectors = read_vocabulary(directory / "glove.pkl", max_word_count=1111)

    assert vectors.shape == (1112, 300)
    word_counts = Counter(word for text in sentences for word in text.rstrip(".").lower().split())
    assert word_counts.most_common(1)[0][0] in words[:2]
    assert sum(word_counts[word] for word in words) > 0.99 * word_counts.total()
