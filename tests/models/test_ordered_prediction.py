"""`ordered=True` and streams, through `Grounder` and the commands."""

import itertools
import json
import weakref

import attrs
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from selftrain import Grounder, GroundingDataset, InputError, Proposals, read_predictions
from selftrain.data.synthetic import write_demo_data
from selftrain.utils.registry import list_extension_names
from tests.manual import get_code_blocks, run_commands
from tests.toys import create_toy_data, fit_toy_model

SEGMENT_COUNT = 4


class MirroredSegmentBackbone(nn.Module):
    """Proposes quarter `int(sentence)` of the video, and prefers the mirrored quarter."""

    def proposals(self, batch):
        indices = torch.tensor([[SEGMENT_COUNT - 1 - int(text), int(text)] for text in batch.text])
        spans = torch.stack([indices, indices + 1], dim=2) / SEGMENT_COUNT
        scores = torch.tensor([0.1, 0.0]).expand(len(batch), -1)
        # Unused slots make K depend on the batch.
        return Proposals(
            nn.functional.pad(spans, (0, 0, 0, len(batch))),
            nn.functional.pad(scores, (0, len(batch)), value=-torch.inf),
        )

    def loss(self):
        return {}


class IterableItemDataset(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


MODEL = Grounder.untrained(MirroredSegmentBackbone(), [2])
FEATURES = {video: np.random.default_rng(ord(video)).random((8, 2), np.float32) for video in "ab"}
ITEMS = [
    {
        "video": video,
        "frames": FEATURES[video],
        "sentence": str(index),
        "duration": 40,
        "windows": [[10 * index, 10 * index + 10]],
    }
    for video in "ab"
    for index in range(SEGMENT_COUNT)
]
INTERLEAVED_ITEMS = sorted(ITEMS, key=lambda item: item["sentence"])


@pytest.mark.parametrize("items", [ITEMS, INTERLEAVED_ITEMS])
def test_order_is_used_only_on_request(items):
    assert MODEL.evaluate(items)["mIoU"] == 0
    scores = MODEL.evaluate(items, ordered=True)
    assert scores["mIoU"] == scores.baselines["equal segments"]["mIoU"] == 100


def test_evaluate_reports_labels_that_contradict_the_order():
    items = [ITEMS[1], ITEMS[0], *ITEMS[2:]]
    assert "1 of 6 pairs" in MODEL.evaluate(items, ordered=True).notes[-1]
    assert not any("order" in note for note in MODEL.evaluate(items).notes)


def test_ordered_predictions_agree_across_batch_sizes_and_methods():
    expected = MODEL.predict_dataset(ITEMS, top=2, ordered=True)
    assert MODEL.predict_dataset(ITEMS, batch_size=3, top=2, ordered=True) == expected
    assert (
        MODEL.predict_dataset(IterableItemDataset(ITEMS), batch_size=3, top=2, ordered=True)
        == expected
    )
    moments = MODEL.predict_many(FEATURES["a"], list("0123"), 40, top=2, ordered=True)
    assert moments == [list(prediction.moments) for prediction in expected[:SEGMENT_COUNT]]
    assert MODEL.predict_many(FEATURES["a"], [], 40, ordered=True) == []


@pytest.mark.parametrize("backbone", list_extension_names("backbone"))
def test_every_backbone_decodes_jointly_and_keeps_a_single_sentence(backbone):
    model, (_, dataset) = fit_toy_model(backbone=backbone, epochs=1, rounds=0), create_toy_data()
    frames, sentence = dataset[0]["frames"], dataset[0]["sentence"]
    (actual,) = model.predict_many(frames, [sentence], 30, ordered=True)
    np.testing.assert_allclose(
        list(map(attrs.astuple, actual)),
        list(map(attrs.astuple, model.predict(frames, sentence, 30))),
        atol=1e-6,
    )
    first_moments, *_, last_moments = model.predict_many(frames, [sentence] * 12, 30, ordered=True)
    assert (
        first_moments[0].start + first_moments[0].end < last_moments[0].start + last_moments[0].end
    )


def test_manual_examples_decode_jointly(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(write_demo_data(tmp_path, train_videos=4, test_videos=2))
    dataset = GroundingDataset("test.jsonl", "features.h5")
    model = fit_toy_model(dataset, backbone="match", epochs=1, rounds=0)
    model.save("run")
    predict_result, _ = run_commands(cli, get_code_blocks("docs/ordering.md", "sh")[0])
    namespace = {}
    exec(get_code_blocks("docs/ordering.md", "python")[0], namespace)
    assert "ranking score" in predict_result.stderr
    assert read_predictions("steps.jsonl") == namespace["predictions"]
    assert namespace["predictions"] != model.predict_dataset(dataset)
    options = ("run", "--annotations", "test.jsonl", "--features", "features.h5", "--ordered")
    result = json.loads(cli("evaluate", *options, "--json").stdout)
    assert result["ordered"]
    assert result["mIoU"] == round(model.evaluate(dataset, ordered=True)["mIoU"], 2)


@pytest.mark.parametrize(
    "create_stream",
    [
        IterableItemDataset,
        iter,
        lambda items: DataLoader(IterableItemDataset(items), batch_size=5),
        lambda items: DataLoader(
            IterableItemDataset(items), batch_size=5, collate_fn=lambda rows: rows[::-1]
        ),
    ],
)
def test_stream_gives_the_results_of_a_list(create_stream):
    actual = list(MODEL.iter_predictions(create_stream(INTERLEAVED_ITEMS), batch_size=3))
    assert actual == MODEL.predict_dataset(INTERLEAVED_ITEMS)
    assert MODEL.evaluate(create_stream(ITEMS), ordered=True)["mIoU"] == 100


def test_infinite_stream_is_read_lazily_and_items_are_garbage_collected():
    weak_references = []

    def generate_items():
        buffer = FEATURES["a"].copy()
        for _ in itertools.count():
            buffer += 1
            weak_references.append(weakref.ref(payload := np.zeros(1)))
            yield {"frames": buffer, "sentence": "0", "duration": 40, "payload": payload}

    predictions = MODEL.iter_predictions(generate_items(), batch_size=4)
    assert not weak_references
    results = list(itertools.islice(predictions, 40))
    assert [(item.qid, item.video) for item in results] == [
        (index, f"item {index}") for index in range(40)
    ]
    assert len(weak_references) == 40
    assert sum(reference() is not None for reference in weak_references) <= 8


def test_empty_stream_has_no_predictions():
    assert MODEL.predict_dataset(IterableItemDataset([])) == []


def test_stream_errors_include_item_index():
    with pytest.raises(InputError, match="'a' recurs at item 2"):
        MODEL.predict_dataset(IterableItemDataset(INTERLEAVED_ITEMS), ordered=True)
    with pytest.raises(InputError, match="Item 8 "):
        MODEL.predict_dataset(IterableItemDataset([*ITEMS, {"sentence": "0"}]), batch_size=3)
