"""The metrics of video corpus moment retrieval."""

from collections.abc import Callable, Sequence

import numpy as np

from selftrain.data.dataset import GroundingDataset
from selftrain.metrics import functional, matching
from selftrain.metrics.scoring import Convention, Scores, get_labeled_rows
from selftrain.models.grounder import Grounder
from selftrain.retrieval.corpus import VideoCorpus
from selftrain.retrieval.results import SearchResult

_IOU_THRESHOLDS = (0.5, 0.7)
_MAX_VIDEO_RANK = 10  # the results contain fewer videos than moments


def evaluate_corpus(
    model: Grounder,
    dataset: GroundingDataset,
    convention: Convention | None = None,
    ranks: Sequence[int] = (1, 5, 10, 100),
    progress_callback: Callable[[int], object] | None = None,
) -> Scores:
    """Search all the videos of a labeled dataset for each row's sentence, with `min_presence=0`.

    Args:
        model: The model to search with.
        dataset: Rows with timestamps and durations.
        convention: Only `strict` and `clip_labels` apply: results are disjoint and in bounds.
        ranks: The values of n.
        progress_callback: Called with 1 after each row.

    Returns:
        Percentages. "R{n}@{m}" counts the rows with a result among the top n that is in their
        labeled video and has IoU >= m. "VR{n}" counts those whose video is among the top n.

    Raises:
        InputError: The rows have no labels, or `VideoCorpus` rejects the features.
    """
    convention = convention or Convention()
    annotations = get_labeled_rows(dataset)
    rows, max_rank = annotations.rows, max(ranks)
    get_video_key = dataset.features.streams[0].get_key
    durations = {get_video_key(row.video): row.duration for row in rows}
    corpus = VideoCorpus(dataset.features, model, durations=durations, video_ids=durations)
    windows, video_ranks = np.zeros((len(rows), max_rank, 2)), np.full(len(rows), np.inf)
    text_features = model.preparation.get_text_features(dataset)
    for index, row in enumerate(rows):
        results = corpus.search_moments(
            row.sentence,
            max_rank,
            min_presence=0,
            text_features=text_features and text_features[index],
        )
        video_ranks[index] = _find_video_rank(results, video := get_video_key(row.video))
        for rank, result in enumerate(results):
            if result.video == video:
                windows[index, rank] = result.start, result.end
        if progress_callback is not None:
            progress_callback(1)
    label_windows = matching.get_label_windows(rows)
    if convention.clip_labels:
        label_windows = label_windows.clip_to_durations(dataset.durations())
    ious = functional.compute_best_ious(windows, label_windows)
    is_hit_by_metric = {
        f"R{n}@{m}": functional.reaches_threshold(ious[:, :n], m, convention.strict).any(axis=1)
        for m in _IOU_THRESHOLDS
        for n in ranks
    }
    is_hit_by_metric |= {
        f"VR{rank}": video_ranks <= rank for rank in ranks if rank <= _MAX_VIDEO_RANK
    }
    warning_messages = (
        f"Each sentence was searched in a corpus of {len(corpus):,} videos.",
        *model.preparation.provenance.describe_overlap(dataset),
    )
    metric_values = {
        name: 100 * float(np.mean(is_hit)) for name, is_hit in is_hit_by_metric.items()
    }
    has_result = windows[:, 0, 1] > 0
    best_windows = np.column_stack([windows[:, 0], np.where(has_result, 0, -np.inf)])
    return Scores(
        metric_values,
        ious[:, 0],
        annotations.name,
        convention,
        warning_messages,
        labeled_rows=rows,
        best_windows=best_windows,
    )


def _find_video_rank(results: Sequence[SearchResult], video: str) -> float:
    videos = list(dict.fromkeys(result.video for result in results))
    return videos.index(video) + 1 if video in videos else np.inf
