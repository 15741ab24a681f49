import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from selftrain import GroundingDataset, InputError
from selftrain.data.adapters import convert_to_grounding_dataset, unwrap_dataset
from selftrain.data.custom_items import read_item

FRAMES = np.random.default_rng(0).standard_normal((3, 10, 4)).astype(np.float32)


def create_labeled_dataset(videos, **options):
    rows = [{"vid": video, "query": video, "start": 1, "end": 4} for video in videos]
    return GroundingDataset(rows, videos, **options)


@pytest.mark.parametrize(
    "wrap_dataset",
    [lambda data: data, lambda data: DataLoader(data, collate_fn=list)],
    ids=["", "collate"],
)
def test_concatenation_keeps_labels_and_separates_colliding_ids(wrap_dataset):
    first_dataset = create_labeled_dataset({"a": FRAMES[0], "b": FRAMES[1]}, seconds_per_feature=2)
    second_dataset = create_labeled_dataset({"a": FRAMES[2], "b": FRAMES[1]}, seconds_per_feature=2)
    merged_dataset = convert_to_grounding_dataset(
        wrap_dataset(ConcatDataset([first_dataset, Subset(second_dataset, [1, 0])]))
    )
    rows = merged_dataset.annotations.rows
    assert [row.video for row in rows] == ["a", "b", "b", "a (dataset 1)"]
    assert [row.qid for row in rows] == [0, 1, 2, 3]
    assert {row.windows for row in rows} == {((1, 4),)}
    assert merged_dataset.durations().tolist() == [20] * 4
    np.testing.assert_array_equal([item["frames"] for item in merged_dataset], FRAMES[[0, 1, 1, 2]])


def test_concatenation_keeps_streams_and_text_features_of_each_dataset():
    datasets = [
        GroundingDataset([(video, "x")], [{video: FRAMES[0]}] * 2, text_features={0: [value, 1]})
        for video, value in (("a", 2), ("b", 3))
    ]
    merged_dataset = unwrap_dataset(ConcatDataset(datasets))
    assert merged_dataset.features.widths == (4, 4)
    assert [item["text_features"][0] for item in merged_dataset] == [2, 3]


def test_concatenation_accepts_custom_dataset():
    items = [{"frames": FRAMES[1], "text": "x", "duration": 9, "windows": [[2, 3]]}]
    first_dataset = create_labeled_dataset({"a": FRAMES[0]}, durations={"a": 10})
    merged_dataset = convert_to_grounding_dataset(ConcatDataset([first_dataset, items]))
    assert [row.windows for row in merged_dataset.annotations.rows] == [((1, 4),), ((2, 3),)]


def test_concatenation_rejects_other_feature_dimension():
    datasets = [
        create_labeled_dataset({"a": FRAMES[0]}),
        create_labeled_dataset({"b": FRAMES[0, :, :3]}),
    ]
    with pytest.raises(InputError, match=r"Part 1 .* \(3,\), but part 0 has \(4,\)"):
        unwrap_dataset(ConcatDataset(datasets))


@pytest.mark.parametrize(
    "fields",
    [
        {"clip_name": "a", "caption": "x", "start_time": 1, "end_time": 4, "video_duration": 20},
        {"Video ID": "a", "Sentence": "x", "start_ms": 1000, "end_ms": 4000, "duration_ms": 20000},
        {"file": "a", "description": "x", "timestamps": [1, 4], "video_length": 20},
        {"id": "a", "text": "x", "begin": "0:01", "stop": "0:04", "duration": 20},
    ],
)
def test_item_accepts_table_column_names(fields):
    fields = fields | {"query_id": "q"}
    expected = GroundingDataset([fields], {"a": FRAMES[0]}).annotations.rows
    assert expected[0].windows == ((1, 4),)
    actual = convert_to_grounding_dataset([fields | {"features": FRAMES[0]}]).annotations.rows
    assert actual == expected


def test_timestamp_aliases_are_not_extras():
    item = {"frames": FRAMES[0], "text": "x", "t_start": torch.tensor(1), "stop": 4, "length": 10}
    parsed_item = read_item(item, 0)
    assert (parsed_item.windows, parsed_item.extras) == (((1, 4),), {"length": 10})
