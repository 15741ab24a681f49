"""Tests of DataLoaders, custom datasets, collate functions and samplers."""

import attrs
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from selftrain import GroundingDataset, InputError, SelfTrainer, wrong_video
from selftrain.data.sampler_rows import restrict_to_sampler_rows
from selftrain.data.samplers import EpochBatchSampler
from selftrain.data.synthetic import write_demo_data
from tests.toys import (
    BatchRecorder,
    EventRecorder,
    Toy,
    create_toy_data,
    fit_toy_model,
    has_equal_weights,
)

TRAIN, TEST = create_toy_data()
FRAME_SENTENCE_PAIRS = [
    (TRAIN[row]["frames"].numpy(), TRAIN[row]["sentence"]) for row in range(len(TRAIN))
]


@pytest.fixture(scope="module")
def reference_model():
    return fit_toy_model(TRAIN)


@pytest.fixture(scope="module")
def file_dataset(tmp_path_factory):
    directory = write_demo_data(tmp_path_factory.mktemp("data"), train_videos=6, test_videos=3)
    return GroundingDataset(directory / "train.jsonl", directory / "features.h5")


def pad_frames(items, padding_value=0.0):
    return pad_sequence([torch.as_tensor(frames) for frames, _ in items], True, padding_value)


def collate_sorted_by_length(items):
    items.sort(key=lambda item: -len(item[0]))
    return pad_frames(items), [sentence for _, sentence in items]


def create_collate_fn(mask_key, transform_mask, padding_value=0.0):
    def collate(items):
        lengths = torch.tensor([len(frames) for frames, _ in items])
        mask = torch.arange(lengths.max()) < lengths[:, None]
        return {
            "frames": pad_frames(items, padding_value),
            "text": [sentence for _, sentence in items],
            mask_key: transform_mask(mask),
        }

    return collate


@pytest.mark.parametrize("worker_count", [0, 2])
def test_default_dataloader_yields_padded_batches(file_dataset, worker_count):
    file_dataset[0]  # opens the file before the workers start
    batches = list(DataLoader(file_dataset, batch_size=5, num_workers=worker_count))
    actual_pairs = [
        (frames[mask], sentence)
        for batch in batches
        for frames, mask, sentence in zip(
            batch["frames"], batch["frame_mask"], batch["sentence"], strict=True
        )
    ]
    assert [sentence for _, sentence in actual_pairs] == [
        sentence for _, sentence in FRAME_SENTENCE_PAIRS
    ]
    assert all(
        np.array_equal(actual[0], expected[0])
        for actual, expected in zip(actual_pairs, FRAME_SENTENCE_PAIRS, strict=True)
    )
    assert set(TEST[0]) == {"frames", "sentence", "video"}


@pytest.mark.parametrize(
    "create_data",
    [
        pytest.param(lambda: DataLoader(TRAIN, 4, shuffle=True), id="loader"),
        pytest.param(lambda: FRAME_SENTENCE_PAIRS, id="tuples"),
        pytest.param(
            lambda: [
                {"features": frames.astype(float), "query": sentence}
                for frames, sentence in FRAME_SENTENCE_PAIRS
            ],
            id="dicts",
        ),
        pytest.param(lambda: DataLoader(FRAME_SENTENCE_PAIRS, 4, num_workers=1), id="workers"),
        pytest.param(
            lambda: ConcatDataset([Subset(TRAIN, range(5)), Subset(TRAIN, range(5, 12))]),
            id="concat",
        ),
        pytest.param(
            lambda: [
                {
                    "frames": np.pad(frames, ((0, 60 - len(frames)), (0, 0))),
                    "sentence": sentence,
                    "mask": np.arange(60) < len(frames),
                }
                for frames, sentence in FRAME_SENTENCE_PAIRS
            ],
            id="padded items",
        ),
    ],
)
def test_equivalent_datasets_produce_equal_weights(reference_model, create_data):
    assert has_equal_weights(fit_toy_model(create_data()), reference_model)


@pytest.mark.parametrize(
    "collate",
    [
        pytest.param(lambda items: items, id="list"),
        pytest.param(
            lambda items: (
                pad_frames(items, -1.0),
                [len(frames) for frames, _ in items],
                [sentence for _, sentence in items],
            ),
            id="frames, lengths, sentences",
        ),
        pytest.param(
            lambda items: (
                pad_frames(items, -1),
                [sentence for _, sentence in items],
                pad_frames(items)[..., 0] != 0,
            ),
            id="frames, sentences, mask",
        ),
        pytest.param(collate_sorted_by_length, id="sorted by length"),
        pytest.param(
            create_collate_fn("frame_mask", lambda mask: mask, padding_value=-1.0), id="mask"
        ),
        pytest.param(
            create_collate_fn("lengths", lambda mask: mask.sum(1), padding_value=-1.0), id="lengths"
        ),
        pytest.param(
            create_collate_fn("mask", lambda mask: ~mask, padding_value=-1.0),
            id="mask true at padding",
        ),
        pytest.param(
            create_collate_fn("lengths", lambda mask: mask[:, :5].sum(1)), id="words' lengths"
        ),
    ],
)
def test_padding_or_sorting_collate_fn_produces_equal_weights(reference_model, collate):
    assert has_equal_weights(
        fit_toy_model(DataLoader(FRAME_SENTENCE_PAIRS, 4, collate_fn=collate)), reference_model
    )


def test_training_uses_collate_fn_output():
    def collate(items):
        return [
            {"frames": frames, "sentence": "it moves", "size": len(items)} for frames, _ in items
        ]

    batch_recorder = BatchRecorder()
    fit_toy_model(
        DataLoader(FRAME_SENTENCE_PAIRS, 4, collate_fn=collate), plugins=[batch_recorder], rounds=0
    )
    assert {text for batch in batch_recorder.batches for text in batch.text} == {"it moves"}
    assert batch_recorder.batches[0].extras["size"].tolist() == [4] * 4


def test_subset_trains_only_on_selected_rows():
    rows = [7, 0, 3, 3]
    nested_subset = Subset(Subset(TRAIN, torch.arange(12).flip(0)), [11 - row for row in rows])
    assert has_equal_weights(
        fit_toy_model(nested_subset), fit_toy_model([FRAME_SENTENCE_PAIRS[row] for row in rows])
    )


def test_training_uses_subclass_frames_and_substituted_videos(reference_model):
    class ReversedDataset(GroundingDataset):
        def frames(self, video):
            return super().frames(video)[::-1].copy()

    reversed_model = fit_toy_model(
        [(frames[::-1], sentence) for frames, sentence in FRAME_SENTENCE_PAIRS]
    )
    assert has_equal_weights(
        fit_toy_model(ReversedDataset(TRAIN.annotations, TRAIN.features)), reversed_model
    )
    substituted_dataset = wrong_video(TRAIN)
    assert has_equal_weights(
        fit_toy_model(substituted_dataset),
        fit_toy_model([substituted_dataset[row] for row in range(12)]),
    )
    assert not has_equal_weights(fit_toy_model(substituted_dataset), reference_model)


@pytest.mark.parametrize(
    ("options", "expected_batch_sizes", "expected_rows"),
    [
        ({"batch_size": 2, "sampler": [5, 1, 1]}, [2, 1], {1, 5}),
        ({"batch_sampler": [[0, 1, 2], [9]]}, [3, 1], {0, 1, 2, 9}),
        ({"batch_size": 3, "sampler": WeightedRandomSampler([0] * 11 + [1], 6)}, [3, 3], {11}),
    ],
)
def test_custom_sampler_determines_batches(options, expected_batch_sizes, expected_rows):
    batch_recorder = BatchRecorder()
    fit_toy_model(DataLoader(TRAIN, **options), plugins=[batch_recorder])
    assert [len(batch) for batch in batch_recorder.batches] == expected_batch_sizes * 3
    first_epoch_batches = batch_recorder.batches[
        : len(expected_batch_sizes)
    ]  # later epochs train on augmented sentences
    assert {text for batch in first_epoch_batches for text in batch.text} == {
        FRAME_SENTENCE_PAIRS[row][1] for row in expected_rows
    }


def test_batch_sampler_sets_batch_size_and_drop_last():
    batch_recorder, batch_sampler = (
        BatchRecorder(),
        BatchSampler(RandomSampler(TRAIN), 5, drop_last=True),
    )
    trainer = SelfTrainer(Toy, recipe="backbone", epochs=1, plugins=[batch_recorder], quiet=True)
    trainer.fit(DataLoader(TRAIN, batch_sampler=batch_sampler))
    assert [len(batch) for batch in batch_recorder.batches] == [5, 5]


def test_evaluation_uses_only_sampled_rows(reference_model):
    sampled_loader = DataLoader(TEST, 2, sampler=SubsetRandomSampler([4, 0, 3]), drop_last=True)
    subset = Subset(TEST, [0, 3, 4])
    assert reference_model.predict_dataset(sampled_loader) == reference_model.predict_dataset(
        subset
    )
    assert (
        fit_toy_model(TRAIN, sampled_loader).record["validation"]
        == fit_toy_model(TRAIN, subset).record["validation"]
    )
    sharded_loader = DataLoader(TEST, 2, sampler=DistributedSampler(TEST, num_replicas=2, rank=0))
    assert len(reference_model.predict_dataset(sharded_loader)) == len(TEST)


@pytest.mark.parametrize("data", [TRAIN, FRAME_SENTENCE_PAIRS])
def test_training_excludes_rows_outside_sampler(data):
    rows = [7, 0, 3, 4, 4]
    sampled_model = fit_toy_model(
        DataLoader(data, 4, sampler=SubsetRandomSampler(torch.tensor(rows)))
    )
    assert has_equal_weights(sampled_model, fit_toy_model(Subset(data, rows)))
    assert len(sampled_model.preparation.vocabulary) < len(
        fit_toy_model(data).preparation.vocabulary
    )
    with pytest.raises(InputError, match="out of range"):
        fit_toy_model(DataLoader(data, 4, sampler=SubsetRandomSampler([0, 99])))


class EpochScheduleSampler:
    """Yields three of the rows 2 to 7 per epoch, from a five-epoch schedule."""

    def set_epoch(self, epoch):
        self.rows = [[2, 3, 4], [3, 4, 5], [5, 6, 7], [2, 4, 6], [3, 5, 7]][epoch]

    def __iter__(self):
        return iter(self.rows)


class StatefulSampler:
    """Samples three of the rows 2 to 7 with a private generator."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.choice(np.arange(2, 8), 3, replace=False))


SAMPLERS_OF_ROWS_2_TO_7 = {
    "range": lambda: {"sampler": range(2, 8)},
    "tensor": lambda: {"sampler": torch.arange(2, 8)},
    "weighted": lambda: {"sampler": WeightedRandomSampler([0, 0, 1e-9, *[1] * 5, 0, 0, 0, 0], 4)},
    "by epoch": lambda: {"sampler": EpochScheduleSampler()},
    "stateful": lambda: {"sampler": StatefulSampler()},
    "batch list": lambda: {"batch_sampler": [[2, 3, 4], [5, 6, -5]]},
}


@pytest.mark.parametrize("data", [TRAIN, FRAME_SENTENCE_PAIRS], ids=["built-in", "custom"])
@pytest.mark.parametrize("name", SAMPLERS_OF_ROWS_2_TO_7)
def test_vocabulary_and_statistics_come_from_the_sampler_rows(data, name):
    class StandardizingBackbone(Toy):
        def inputs(self):
            return attrs.evolve(super().inputs(), normalise="standardise")

    loader = DataLoader(data, **SAMPLERS_OF_ROWS_2_TO_7[name]())
    actual = fit_toy_model(loader, backbone=StandardizingBackbone, rounds=0).preparation
    expected = fit_toy_model(
        Subset(data, range(2, 8)), backbone=StandardizingBackbone, rounds=0
    ).preparation
    assert actual.vocabulary.ids == expected.vocabulary.ids
    assert torch.equal(actual.mean, expected.mean)


@pytest.mark.parametrize("sampler_class", [EpochScheduleSampler, StatefulSampler])
def test_sampler_restriction_preserves_batches(sampler_class):
    batch_recorder, reference_sampler, expected = BatchRecorder(), sampler_class(), []
    fit_toy_model(
        DataLoader(TRAIN, 4, sampler=sampler_class()), plugins=[batch_recorder], epochs=3, rounds=0
    )
    for epoch in range(3):
        getattr(reference_sampler, "set_epoch", int)(epoch)
        expected.append(tuple(FRAME_SENTENCE_PAIRS[row][1] for row in reference_sampler))
    assert [batch.text for batch in batch_recorder.batches] == expected


def test_resume_keeps_all_rows_when_checkpoint_used_all_rows():
    loader = DataLoader(TRAIN, 4, sampler=range(8))

    assert len(restrict_to_sampler_rows(loader, {"data": {"rows": 12}})[0].dataset) == 12
    assert len(restrict_to_sampler_rows(loader, {"data": {"rows": 8}})[0].dataset) == 8


@pytest.mark.parametrize(("rows", "expected_warning_count"), [(range(8), 0), (range(4, 12), 1)])
def test_renumbered_batch_rows_are_reported(rows, expected_warning_count):
    _, warnings = restrict_to_sampler_rows(DataLoader(TRAIN, 4, sampler=rows))
    assert (
        sum("yields 8 of 12 rows. Batch.rows" in warning for warning in warnings)
        == expected_warning_count
    )


def test_sampler_requires_declared_rows_when_plugin_adds_rows():
    def fit_and_get_last_sentences(**attributes):
        loader, batch_recorder = DataLoader(TRAIN, 4, sampler=[0, 1]), BatchRecorder()
        vars(loader).update(attributes)
        event_recorder = EventRecorder(lambda _: loader.sampler.__setitem__(1, 9))
        fit_toy_model(loader, plugins=[event_recorder, batch_recorder], epochs=2, rounds=0)
        return batch_recorder.batches[-1].text

    assert fit_and_get_last_sentences(sampler_rows=[0, 1, 9]) == (
        FRAME_SENTENCE_PAIRS[0][1],
        FRAME_SENTENCE_PAIRS[9][1],
    )
    with pytest.raises(InputError, match=r"yielded row 9.*loader\.sampler_rows"):
        fit_and_get_last_sentences()


def test_backbone_receives_extras_in_validation_and_evaluation():
    class ExtrasBackbone(Toy):
        def proposals(self, batch):
            assert batch.extras["caption"] == list(batch.text)
            proposals = super().proposals(batch)
            spans = batch.extras["hint"][:, None].float() + 0 * proposals.spans
            return attrs.evolve(proposals, spans=spans)

    items = [
        {
            **TEST[index],
            "duration": row.duration,
            "windows": row.windows,
            "caption": row.sentence,
            "hint": np.array(row.windows[0]) / row.duration,
        }
        for index, row in enumerate(TEST.annotations.rows)
    ]
    model = fit_toy_model(
        items, DataLoader(items, sampler=[5, 2, 3]), backbone=ExtrasBackbone, rounds=0
    )
    assert model.record["validation"]["mIoU"] == pytest.approx(100, abs=0.01)
    assert model.evaluate(items[::-1])["mIoU"] == pytest.approx(100, abs=0.01)


def test_batch_extras_exclude_timestamps():
    items = [
        {
            "frames": frames,
            "sentence": sentence,
            "start": 1.0,
            "windows": [[1, 2]],
            "row": index,
            "tags": np.array(["x"]),
        }
        for index, (frames, sentence) in enumerate(FRAME_SENTENCE_PAIRS)
    ]
    batch_recorder = BatchRecorder()
    fit_toy_model(items, plugins=[batch_recorder])
    assert all(set(batch.extras) == {"row", "tags"} for batch in batch_recorder.batches)
    assert all(torch.equal(batch.extras["row"], batch.rows) for batch in batch_recorder.batches)


def test_custom_dataset_matches_grounding_dataset_predictions_and_scores(reference_model):
    rows = [attrs.evolve(row, qid=f"q{row.qid}") for row in TEST.annotations.rows]
    grounding_dataset = TEST.replace_rows(rows)
    custom_items = [
        {
            **grounding_dataset[index],
            "qid": row.qid,
            "duration": row.duration,
            "windows": row.windows,
        }
        for index, row in enumerate(rows)
    ]
    collated_loader = DataLoader(Subset(grounding_dataset, range(6)), 2, collate_fn=list)
    for data in (custom_items, collated_loader):
        assert reference_model.predict_dataset(data) == reference_model.predict_dataset(
            grounding_dataset
        )
        assert (
            reference_model.evaluate(data).values
            == reference_model.evaluate(grounding_dataset).values
        )


def test_prediction_uses_item_frames_when_video_id_is_shared(reference_model):
    crops = [FRAME_SENTENCE_PAIRS[0][0][:9], FRAME_SENTENCE_PAIRS[0][0][9:]]
    items = [{"frames": crop, "sentence": "a door", "video": "v", "duration": 9} for crop in crops]
    for crop, prediction in zip(crops, reference_model.predict_dataset(items), strict=True):
        assert prediction.moments[0].start == pytest.approx(
            reference_model.predict(crop, "a door", 9)[0].start, abs=1e-4
        )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        ("train.jsonl", "GroundingDataset"),
        (iter(FRAME_SENTENCE_PAIRS), "map-style Dataset"),
        ([("a door", FRAME_SENTENCE_PAIRS[0][0])], "Item 0"),
        (
            [FRAME_SENTENCE_PAIRS[0], (FRAME_SENTENCE_PAIRS[1][0][:, :5], "a door")],
            "'item 1' has feature dimension 5",
        ),
        ([FRAME_SENTENCE_PAIRS[0], (np.full((3, 32), np.nan), "a door")], "item 1"),
        (
            DataLoader(FRAME_SENTENCE_PAIRS, 4, collate_fn=lambda items: items[:1]),
            "keep all 4 items",
        ),
        (
            DataLoader(FRAME_SENTENCE_PAIRS, 3, collate_fn=lambda items: (pad_frames(items),) * 3),
            r"3-tuple \(Tensor, Tensor, Tensor\).* one list of sentences",
        ),
        (
            DataLoader(FRAME_SENTENCE_PAIRS, sampler=[0, 12]),
            "out of range for a dataset of 12 rows",
        ),
        (
            [{"frames": FRAME_SENTENCE_PAIRS[0][0], "text": "a", "frame_mask": [1, 0]}],
            "frame_mask of item 0",
        ),
        (DataLoader(FRAME_SENTENCE_PAIRS, None), "batch_size=None"),
    ],
)
def test_invalid_dataset_is_rejected(data, message):
    with pytest.raises(InputError, match=message):
        fit_toy_model(data)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 8), st.integers(1, 3))
def test_epoch_covers_every_row_without_splitting_groups(videos, batch_size, world_size):
    groups = np.unique(videos, return_inverse=True)[1]
    sampler = EpochBatchSampler(groups, batch_size)
    global_batches = sampler.get_epoch_batches(0, 0)
    assert sorted(row for rows in global_batches for row in rows) == list(range(len(videos)))
    group_counts = [len(set(groups[rows])) for rows in global_batches]
    assert sum(group_counts) == len(set(videos))
    assert set(group_counts[:-1]) <= {batch_size}
    shards = [sampler.get_epoch_batches(0, 0, rank, world_size) for rank in range(world_size)]
    assert len({len(shard) for shard in shards}) == 1
    assert [rows for step in zip(*shards, strict=True) for rows in step][
        : len(global_batches)
    ] == global_batches


def test_batch_order_depends_only_on_seed_and_epoch():
    sampler = EpochBatchSampler(np.arange(23), 5, drop_last=True)
    assert (
        sampler.get_epoch_batches(1, 2)
        == sampler.get_epoch_batches(1, 2)
        != sampler.get_epoch_batches(1, 3)
        != sampler.get_epoch_batches(2, 3)
    )
    assert [len(rows) for rows in sampler.get_epoch_batches(0, 0)] == [5] * 4
