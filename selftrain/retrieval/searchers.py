"""Searching one modality: through an index if the model embeds sentences, or else exhaustively."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from selftrain.core.batch import Batch
from selftrain.core.presence import NullModel, compute_presence
from selftrain.data.batching import stream_batches
from selftrain.data.dataset import GroundingDataset
from selftrain.data.provenance import inspect_dataset_features
from selftrain.io.features.arrays import Frames
from selftrain.io.predictions import PRESENCE_THRESHOLD, Moment
from selftrain.io.text_features import TextFeature
from selftrain.models.grounder import Grounder
from selftrain.models.moments import MomentArray
from selftrain.retrieval.index import CHUNK_ROW_COUNT, FrameIndex, Occurrence
from selftrain.retrieval.quotes import replace_moments_with_quote

_MAX_UNCROPPED_ROW_COUNT = 96  # of a longer video, only a window is decoded
_MIN_CONTEXT_ROW_COUNT = 24  # on each side of an occurrence
_BATCH_SIZE = 128
_MOMENTS_PER_WINDOW = 5
_EXTRA_CANDIDATE_RATIO = 0.2  # decoded beyond `top`, since confidence reorders them
_CONFIDENCE_WEIGHT = 0.25
_TYPICAL_CONFIDENCE = 0.6
# A moment must reach one of these thresholds to replace the boundaries of an occurrence.
_MIN_REFINEMENT_IOU = 0.3
_MIN_REFINEMENT_CONFIDENCE = 0.05


@attrs.frozen
class Hit:
    """A search result before its conversion to seconds: `start` and `end` are video fractions."""

    video_index: int
    start: float
    end: float
    score: float
    presence: float
    confidence: float


@attrs.frozen(eq=False)
class Query:
    """A sentence, and the options of its search.

    Attributes:
        search_mask: (V,) True for the modality's videos to search.
        trial_count: The sum of `count_trials` over all modalities.
    """

    sentence: str
    text_features: TextFeature | None
    search_mask: NDArray[np.bool_]
    trial_count: int
    top: int
    min_presence: float


class Searcher(Protocol):
    """Searches the videos of `dataset`, which has one row for each."""

    dataset: GroundingDataset

    def count_trials(self, search_mask: NDArray[np.bool_]) -> int:
        """Return the number of opportunities for a chance match in the videos of a (V,) mask."""

    def find_hits(self, query: Query) -> list[Hit]:
        """Return up to `query.top` disjoint moments, best first."""


def get_null_model(model: Grounder) -> NullModel | None:
    """Return the null model, on the CPU, if the backbone has the methods that indexing needs."""
    backbone: Any = model.backbone
    if not (hasattr(backbone, "embed_sentences") and hasattr(backbone, "create_null_model")):
        return None
    null_model = backbone.create_null_model()
    return null_model and NullModel(null_model.sentence_embeddings.cpu(), null_model.center.cpu())


class IndexSearcher:
    """Finds occurrences with the embeddings of `scorer`, and their boundaries with `localizer`."""

    def __init__(
        self,
        dataset: GroundingDataset,
        scorer: Grounder,
        null_model: NullModel,
        localizer: Grounder,
    ) -> None:
        self.dataset, self._scorer, self._localizer = dataset, scorer, localizer
        self._video_ids = [row.video for row in dataset.annotations.rows]
        provided_features = inspect_dataset_features(dataset)
        self._preparation = localizer.preparation.align_streams(provided_features)
        preparation = scorer.preparation.align_streams(provided_features)
        inputs = attrs.evolve(preparation.inputs, frames=None, max_frames=CHUNK_ROW_COUNT)
        preprocess_frames = attrs.evolve(preparation, inputs=inputs).preprocess_frames
        chunks = map(
            preprocess_frames, _iterate_chunks(map(dataset.features.read, self._video_ids))
        )
        row_counts = list(map(dataset.features.count_rows, self._video_ids))
        self._index = FrameIndex(chunks, row_counts, null_model)

    def count_trials(self, search_mask: NDArray[np.bool_]) -> int:
        return len(self._index.select_segments(search_mask))

    @torch.no_grad()
    def find_hits(self, query: Query) -> list[Hit]:
        backbone: Any = self._scorer.backbone
        (batch,) = _create_batches(self._scorer, [self._index.read_frames(0, 0, 1)], query)
        embedding = backbone.embed_sentences(batch)[0].float().cpu()
        segment_indices = self._index.select_segments(query.search_mask)

        def compute_corpus_presence(score: float) -> float:
            return float(compute_presence(torch.tensor(score), query.trial_count))

        def can_reach_min_presence(occurrence: Occurrence) -> bool:
            return (
                compute_corpus_presence(_adjust_score_by_confidence(occurrence.score, 1))
                >= query.min_presence
            )

        occurrences = itertools.takewhile(
            can_reach_min_presence, self._index.find_occurrences(embedding, segment_indices)
        )
        candidate_count = query.top + math.ceil(_EXTRA_CANDIDATE_RATIO * query.top)
        hits: list[Hit] = []
        selected_spans_by_video: dict[int, list[tuple[float, float]]] = defaultdict(list)
        moments_by_window: dict[tuple[int, int, int], NDArray[np.float64]] = {}
        while occurrence_batch := self._collect_occurrence_batch(
            occurrences, candidate_count - len(hits)
        ):
            windows = list(map(self._get_context_window, occurrence_batch))
            new_windows = [key for key in dict.fromkeys(windows) if key not in moments_by_window]
            moments_by_window |= zip(
                new_windows, self._predict_window_moments(new_windows, query), strict=True
            )
            for occurrence, window in zip(occurrence_batch, windows, strict=True):
                selected_spans = selected_spans_by_video[video_index := occurrence.video_index]
                moments = moments_by_window[window]
                if (self.dataset.features.extractor or {}).get("extractor") == "speech":
                    moments = replace_moments_with_quote(occurrence, moments)
                for start, end, confidence in _select_disjoint_moments(
                    occurrence, moments, selected_spans
                ):
                    row_count = self._index.row_counts[video_index]
                    start, end = start / row_count, end / row_count
                    score = _adjust_score_by_confidence(occurrence.score, confidence)
                    presence = compute_corpus_presence(score)
                    hits.append(Hit(video_index, start, end, score, presence, confidence))
        return _select_hits(hits, query)

    def _collect_occurrence_batch(
        self, occurrences: Iterator[Occurrence], window_count: int
    ) -> list[Occurrence]:
        """Consume the occurrences of `window_count` windows: a batch, and usually as many hits."""
        occurrence_batch, windows = [], set()
        for occurrence in itertools.islice(occurrences, 2 * max(window_count, 0)):
            occurrence_batch.append(occurrence)
            windows.add(self._get_context_window(occurrence))
            if len(windows) == window_count:
                break
        return occurrence_batch

    def _get_context_window(self, occurrence: Occurrence) -> tuple[int, int, int]:
        """Return the video index and the rows that the localizer receives."""
        row_count = self._index.row_counts[occurrence.video_index]
        if row_count <= _MAX_UNCROPPED_ROW_COUNT:
            return occurrence.video_index, 0, row_count
        context_row_count = max(_MIN_CONTEXT_ROW_COUNT, occurrence.end - occurrence.start)
        start = max(occurrence.start - context_row_count, 0)
        end = min(occurrence.end + context_row_count, row_count)
        return occurrence.video_index, start, end

    def _predict_window_moments(
        self, windows: Sequence[tuple[int, int, int]], query: Query
    ) -> Iterator[NDArray[np.float64]]:
        """Yield each window's (N, 3) start row, end row and confidence, best first."""
        window_frames = itertools.starmap(self._read_frames, windows)
        moments_by_window = _predict_videos(
            self._localizer, window_frames, query, _MOMENTS_PER_WINDOW
        )
        for (_, start, end), moments in zip(windows, moments_by_window, strict=True):
            row_spans = (start + moments[:, :2].astype(np.float64) * (end - start)).round(3)
            yield np.column_stack([row_spans, moments[:, 3]])

    def _read_frames(self, video_index: int, start: int, end: int) -> Tensor:
        inputs = self._preparation.inputs
        if self._localizer is self._scorer and end - start <= (inputs.frames or inputs.max_frames):
            return self._index.read_frames(video_index, start, end)
        frames = self.dataset.features.read(self._video_ids[video_index])
        return self._preparation.preprocess_frames(frames[start:end])


def _iterate_chunks(videos: Iterable[Frames]) -> Iterator[Frames]:
    """Yield the rows of (T, D) `videos` in order, in chunks of up to `CHUNK_ROW_COUNT` rows."""
    parts: list[Frames] = []
    row_count = 0
    for frames in videos:
        for start in range(0, len(frames), CHUNK_ROW_COUNT):
            part = frames[start : start + CHUNK_ROW_COUNT]
            if row_count + len(part) > CHUNK_ROW_COUNT:
                yield np.concatenate(parts)
                parts, row_count = [], 0
            parts.append(part)
            row_count += len(part)
    yield np.concatenate(parts)


def _adjust_score_by_confidence(score: float, confidence: float) -> float:
    """Shift a z-score by -0.6 to 0.15: a chance match is less often localized with confidence."""
    return score + _CONFIDENCE_WEIGHT * math.log((confidence + 0.05) / _TYPICAL_CONFIDENCE)


def _select_hits(hits: Iterable[Hit], query: Query) -> list[Hit]:
    ranked_hits = sorted(hits, key=lambda hit: (hit.presence, hit.score), reverse=True)
    return [hit for hit in ranked_hits[: query.top] if hit.presence >= query.min_presence]


def _create_batches(model: Grounder, videos: Iterable[Tensor], query: Query) -> Iterator[Batch]:
    """Pair each of the preprocessed (T, D) `videos` with the query, in order."""
    samples = ((index, index, frames, query.sentence) for index, frames in enumerate(videos))
    for batch in stream_batches(model.preparation, samples, _BATCH_SIZE, model.device):
        features = None if query.text_features is None else [query.text_features] * len(batch)
        yield model.preparation.add_text_features(batch, features).to(model.device)


def _predict_videos(
    model: Grounder, videos: Iterable[Tensor], query: Query, top: int
) -> Iterator[MomentArray]:
    for batch in _create_batches(model, videos, query):
        yield from model.predict_batch(batch, top)


def _select_disjoint_moments(
    occurrence: Occurrence, moments: NDArray[np.float64], selected_spans: list[tuple[float, float]]
) -> Iterator[tuple[float, float, float]]:
    """Yield an occurrence's start row, end row and confidence, and append to `selected_spans`.

    It is the first of the model's (N, 3) `moments` that overlaps the occurrence. A model may have
    none for a weaker occurrence, which then keeps its own boundaries. If the model prefers another
    match in the video that is about as similar, that one is yielded first.
    """

    def is_disjoint_from_selected(start: float, end: float) -> bool:
        return all(end <= span[0] or start >= span[1] for span in selected_spans)

    if not is_disjoint_from_selected(occurrence.start, occurrence.end):
        return
    max_confidence = 0.0
    for rank, (start, end, confidence) in enumerate(moments.tolist()):
        moment_similarities = occurrence.similarities[int(start) : math.ceil(end)]
        if not len(visible_rows := int(start) + np.flatnonzero(np.isfinite(moment_similarities))):
            continue
        start, end = max(start, int(visible_rows[0])), min(end, int(visible_rows[-1]) + 1)
        overlap = min(end, occurrence.end) - max(start, occurrence.start)
        iou = overlap / (max(end, occurrence.end) - min(start, occurrence.start))
        max_confidence = max(max_confidence, iou * confidence)
        is_supported = iou >= _MIN_REFINEMENT_IOU or confidence >= _MIN_REFINEMENT_CONFIDENCE
        is_preferred = (
            not (rank or selected_spans)
            and moment_similarities.max() >= occurrence.similarity_threshold
        )
        if (
            start < end
            and is_disjoint_from_selected(start, end)
            and (is_preferred or (iou > 0 and is_supported))
        ):
            selected_spans.append((start, end))
            yield start, end, confidence
            if iou > 0:
                return
    selected_spans.append((occurrence.start, occurrence.end))
    yield occurrence.start, occurrence.end, max_confidence


class ExhaustiveSearcher:
    """Runs `model` on every video, and ranks the videos' best moments by presence, then score."""

    def __init__(self, dataset: GroundingDataset, model: Grounder) -> None:
        self._preparation = model.preparation.align_streams(inspect_dataset_features(dataset))
        self.dataset, self._model = dataset, model

    def count_trials(self, search_mask: NDArray[np.bool_]) -> int:
        return int(search_mask.sum())

    def find_hits(self, query: Query) -> list[Hit]:
        video_indices = np.flatnonzero(query.search_mask).tolist()
        rows, features = self.dataset.annotations.rows, self.dataset.features
        videos = (
            self._preparation.preprocess_frames(features.read(rows[i].video)) for i in video_indices
        )
        moments = [
            Moment(*video_moments[0].tolist())
            for video_moments in _predict_videos(self._model, videos, query, 1)
        ]
        has_presence = any(moment.presence != PRESENCE_THRESHOLD for moment in moments)
        if moments and not has_presence:
            warnings.warn(
                f"{type(self._model.backbone).__name__} does not estimate presence, so every "
                "result has presence=0.5 and may be a chance match. Search with Match to filter.",
                stacklevel=3,
            )
        hits = []
        for index, moment in zip(video_indices, moments, strict=True):
            presence = moment.presence
            if has_presence:  # the prior odds of a match in this video are 1 / trial_count
                presence /= presence + (1 - presence) * query.trial_count
            hits.append(
                Hit(index, moment.start, moment.end, moment.score, presence, moment.confidence)
            )
        return _select_hits(hits, query)
