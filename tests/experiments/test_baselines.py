import numpy as np
import pytest

from selftrain import GroundingDataset, InputError, blind_baselines, score, wrong_video
from selftrain.metrics.baselines import find_best_fixed_span
from selftrain.metrics.scoring import get_labeled_rows


def create_dataset(*rows):
    """Create one video for each (duration, window), with features equal to its index."""
    records = [
        {
            "vid": f"v{index}",
            "query": "it moves",
            "duration": duration,
            "relevant_windows": [window],
        }
        for index, (duration, window) in enumerate(rows)
    ]
    return GroundingDataset(
        records, {f"v{index}": np.full((3, 2), index) for index in range(len(rows))}
    )


def test_whole_video_and_fixed_span_match_expected_scores():
    dataset = create_dataset((10, [0, 3]), (100, [0, 30]), (20, [18, 20]))
    scores = blind_baselines(dataset)
    assert list(scores) == ["whole video", "fixed span", "random span"]
    assert scores["whole video"]["mIoU"] == pytest.approx(100 * (0.3 + 0.3 + 0.1) / 3)
    assert find_best_fixed_span(get_labeled_rows(dataset)).tolist() == pytest.approx([0, 0.3])
    assert scores["fixed span"]["mIoU"] == pytest.approx(200 / 3)


def test_random_span_scores_equal_those_of_equivalent_predictions():
    dataset = create_dataset((10, [0, 3]), (100, [20, 70]), (20, [8, 20]))
    random_spans = np.sort(np.random.default_rng(4).random((3, 10, 2))) * [[[10]], [[100]], [[20]]]
    predictions = [
        {"qid": index, "pred_relevant_windows": spans}
        for index, spans in enumerate(random_spans.tolist())
    ]
    assert (
        blind_baselines(dataset, 4)["random span"].values
        == score(predictions, dataset.annotations).values
    )


def test_random_span_has_expected_miou_and_depends_on_seed():
    dataset = create_dataset(*[(10, [0, 10])] * 600)
    miou, same_seed_miou, other_seed_miou = (
        blind_baselines(dataset, seed)["random span"]["mIoU"] for seed in (0, 0, 1)
    )
    assert miou == pytest.approx(100 / 3, abs=3)  # E|a - b| of two uniform samples
    assert miou == same_seed_miou != other_seed_miou


@pytest.mark.parametrize("video_count", [2, 3, 9])
def test_wrong_video_permutes_features_and_preserves_labels(video_count):
    dataset = create_dataset(*[(10 + index, [0, 3]) for index in range(video_count)])
    permuted_dataset = wrong_video(dataset)
    source_indices = [int(permuted_dataset[index]["frames"][0, 0]) for index in range(video_count)]
    assert sorted(source_indices) == list(range(video_count))
    assert all(source_index != index for index, source_index in enumerate(source_indices))
    assert permuted_dataset.annotations == dataset.annotations
    assert [permuted_dataset.duration(index) for index in range(video_count)] == list(
        range(10, 10 + video_count)
    )


def test_wrong_video_raises_when_dataset_has_one_video():
    with pytest.raises(InputError, match="one video"):
        wrong_video(create_dataset((10, [0, 3])))


def test_fixed_span_matches_or_exceeds_first_30_percent_on_cpl_test_set(real_data_directory):
    from selftrain import read_annotations

    annotations = read_annotations(real_data_directory / "annotations/charades-cpl/test.json")
    dataset = GroundingDataset(
        annotations, {row.video: np.zeros((1, 1)) for row in annotations.rows}
    )
    spans = np.array([np.array(row.windows[0]) / row.duration for row in annotations.rows])
    ious = (spans[:, 1].clip(max=0.3) - spans[:, 0]).clip(min=0) / spans[:, 1].clip(min=0.3)
    assert 100 * (ious >= 0.5).mean() == pytest.approx(36.1, abs=0.1)
    assert blind_baselines(dataset)["fixed span"]["mIoU"] >= 100 * ious.mean()
