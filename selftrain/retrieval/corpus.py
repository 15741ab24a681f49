"""`VideoCorpus`: searching many videos, in every modality, without knowing which one matches."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from selftrain.data.dataset import GroundingDataset
from selftrain.data.provenance import get_store_encoder, inspect_dataset_features
from selftrain.errors import InputError
from selftrain.io.durations import DurationResolver
from selftrain.io.features import Features, FeatureSource, open_modalities
from selftrain.io.predictions import PRESENCE_THRESHOLD
from selftrain.io.rows import Annotations, Row
from selftrain.io.text_features import TextFeature
from selftrain.io.text_files import format_examples, format_value, pluralize_count
from selftrain.io.video_ids import VideoIdMatcher
from selftrain.models.grounder import Grounder
from selftrain.models.zero_shot import create_zero_shot_model, load_model_or_encoder
from selftrain.retrieval.results import SearchResult
from selftrain.retrieval.searchers import (
    ExhaustiveSearcher,
    Hit,
    IndexSearcher,
    Query,
    Searcher,
    get_null_model,
)
from selftrain.utils.filesystem import PathLike
from selftrain.video.localization import depends_on_vocabulary


class VideoCorpus:
    """A set of videos to search by sentence. It loads their features into memory, in float16.

    Args:
        features: A store from `extract`, or any source that `open_features` takes.
        model: A `Grounder`, a saved model's directory, or a text encoder's Hub id or directory.
            A modality of a store from `extract` that it was not trained on, or every modality if
            it is None, is searched zero-shot with the store's own encoder.
        durations: Video durations in seconds, as in `GroundingDataset`. A store from `extract`
            needs none. A video without a duration is skipped with a warning.
        seconds_per_feature: Seconds per feature row, to derive missing durations.
        video_ids: The videos to load. By default, all of the store's.
        device: The device of a model that is not passed as a `Grounder`.

    Attributes:
        video_ids: The ids of the loaded videos.

    Raises:
        InputError: The features are invalid, have no durations, do not match `model`, or name no
            text encoder while `model` is None.
    """

    def __init__(
        self,
        features: FeatureSource,
        model: Grounder | PathLike | None = None,
        *,
        durations: Any = None,
        seconds_per_feature: float | None = None,
        video_ids: Iterable[str] | None = None,
        device: str | None = None,
    ) -> None:
        modalities = open_modalities(features)
        ids_by_modality = {
            modality: modality_features.list_videos()
            for modality, modality_features in modalities.items()
        }
        if video_ids is not None:
            video_ids = [video_ids] if isinstance(video_ids, str) else list(map(str, video_ids))
            for modality, modality_features in modalities.items():
                # A moved video's previous id is not listed.
                if modality_features.extractor is not None:
                    unlisted_ids = sorted(set(video_ids).difference(ids_by_modality[modality]))
                    ids_by_modality[modality] += [
                        video_id
                        for video_id in unlisted_ids
                        if video_id in modality_features.streams[0].store
                    ]
            stored_ids = dict.fromkeys(video for ids in ids_by_modality.values() for video in ids)
            selected_ids = _resolve_video_ids(video_ids, stored_ids)
            ids_by_modality = {
                modality: [video_id for video_id in ids if video_id in selected_ids]
                for modality, ids in ids_by_modality.items()
            }
        datasets = {
            modality: _create_video_dataset(
                modalities[modality], ids, durations, seconds_per_feature
            )
            for modality, ids in ids_by_modality.items()
            if ids
        }
        if not datasets:
            raise InputError("video_ids is empty. Pass at least one id, or None for all videos.")
        if model is not None and not isinstance(model, Grounder):
            model = load_model_or_encoder(model, next(iter(modalities.values())), device=device)
        self._searchers = _create_searchers(datasets, model, device)
        self._vocabulary_dependent_model = model if model and depends_on_vocabulary(model) else None
        self._video_indices_by_modality = {
            modality: {
                row.video: index for index, row in enumerate(searcher.dataset.annotations.rows)
            }
            for modality, searcher in self._searchers.items()
        }
        self._video_ids = dict.fromkeys(
            video for ids in self._video_indices_by_modality.values() for video in ids
        )
        self.video_ids = tuple(self._video_ids)

    def __len__(self) -> int:
        return len(self.video_ids)

    def search_moments(
        self,
        sentence: str,
        top: int = 10,
        *,
        video_ids: Iterable[str] | None = None,
        min_presence: float = PRESENCE_THRESHOLD,
        text_features: Any = None,
    ) -> list[SearchResult]:
        """Find the moments that a sentence describes.

        Args:
            sentence: The query.
            top: The maximum number of results, at least 1.
            video_ids: Search only these videos. Presence is corrected for their size alone.
            min_presence: The minimum presence of a result, in [0, 1]. 0 disables the filter.
            text_features: The sentence's (E,) features, for a model that was trained on them.

        Returns:
            Results, best first. Those of one video do not overlap. Empty means "not found".

        Raises:
            InputError: An argument is invalid, or a video id is not in the corpus.
        """
        if not isinstance(sentence, str) or not sentence.strip():
            raise InputError(
                f"sentence is {format_value(sentence)}. Pass a description of the moment to find."
            )
        if re.search("[\ud800-\udfff]", sentence):  # undecodable bytes of argv or stdin
            raise InputError(
                f"sentence {format_value(sentence)} is not valid Unicode. Encode it as UTF-8."
            )
        if top < 1:
            raise InputError(f"top (--top) must be at least 1, got {top}.")
        if not 0 <= min_presence <= 1:
            raise InputError(f"min_presence must be from 0 to 1, got {min_presence}.")
        if self._vocabulary_dependent_model and (
            coverage_warning := self._vocabulary_dependent_model.coverage([sentence])
        ):
            warnings.warn(coverage_warning, stacklevel=2)
        if text_features is not None and not isinstance(text_features, TextFeature):
            text_features = TextFeature.from_value(text_features, "text_features")
        search_masks = self._create_search_masks(video_ids)
        trial_count = sum(
            self._searchers[modality].count_trials(search_masks[modality])
            for modality in search_masks
        )
        results = [
            self._create_result(hit, modality)
            for modality, searcher in self._searchers.items()
            for hit in searcher.find_hits(
                Query(
                    sentence, text_features, search_masks[modality], trial_count, top, min_presence
                )
            )
        ]
        return _merge_modalities(results)[:top]

    def _create_search_masks(self, video_ids: Iterable[str] | None) -> dict[str, NDArray[np.bool_]]:
        """Return each modality's (V,) mask of the videos to search."""
        if video_ids is None:
            return {
                modality: np.ones(len(ids), bool)
                for modality, ids in self._video_indices_by_modality.items()
            }
        selected_ids = _resolve_video_ids(video_ids, self._video_ids)
        return {
            modality: np.array([video in selected_ids for video in ids])
            for modality, ids in self._video_indices_by_modality.items()
        }

    def _create_result(self, hit: Hit, modality: str) -> SearchResult:
        dataset = self._searchers[modality].dataset
        video, features = dataset.annotations.rows[hit.video_index].video, dataset.features
        duration = dataset.duration(hit.video_index)
        start, end = (
            min(round(float(fraction) * duration, 3), duration) for fraction in (hit.start, hit.end)
        )
        path, transcript = None, ""
        if features.extractor is not None:
            path = features.get_source_path(video)
            transcript = features.get_transcript(video, start, end)
        return SearchResult(
            video, start, end, hit.presence, hit.confidence, hit.score, modality, path, transcript
        )


def _resolve_video_ids(video_ids: Iterable[str], corpus_ids: dict[str, None]) -> set[str]:
    """Return the `corpus_ids` that `video_ids` name, with or without a file suffix."""
    requested_ids = {video_ids} if isinstance(video_ids, str) else set(map(str, video_ids))
    resolved_ids = requested_ids & corpus_ids.keys()
    if aliases := sorted(requested_ids - resolved_ids):
        matcher = VideoIdMatcher(corpus_ids, "The corpus")
        for alias in aliases:
            if (video := matcher.find_nearest(alias)) is None:
                raise InputError(
                    f"The corpus has no video {format_value(alias)} (video_ids, --video). Its ids "
                    f"include {format_examples(list(corpus_ids))}."
                )
            resolved_ids.add(video)
    return resolved_ids


def _create_video_dataset(
    features: Features, video_ids: list[str], durations: Any, seconds_per_feature: float | None
) -> GroundingDataset:
    """Return a dataset with one row for each of `video_ids` that has a duration."""
    rows = tuple(Row(index, video, "query") for index, video in enumerate(video_ids))
    dataset = GroundingDataset(
        Annotations(rows=rows, name=features.name, layout="records"),
        features,
        durations=durations,
        seconds_per_feature=seconds_per_feature,
    )
    resolver = DurationResolver(dataset.annotations, dataset.features, seconds_per_feature)
    rows_with_duration = [row for row in dataset.annotations.rows if resolver.resolve_row(row)]
    hint = "Pass durations (--durations) or seconds_per_feature (--seconds-per-feature)."
    if not rows_with_duration:
        raise InputError(f"No video of {features.name} has a duration. {hint}")
    if skipped_count := len(rows) - len(rows_with_duration):
        warnings.warn(
            f"Skipping {pluralize_count(skipped_count, 'video')} of {features.name} without a "
            f"duration. {hint}",
            stacklevel=3,
        )
    return dataset.replace_rows(rows_with_duration)


def _find_model_modality(datasets: dict[str, GroundingDataset], model: Grounder) -> str:
    """Return the first modality that `model` can read, or raise the first `InputError`."""
    errors = []
    for modality, dataset in datasets.items():
        try:
            model.preparation.align_streams(inspect_dataset_features(dataset))
            return modality
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _create_searchers(
    datasets: dict[str, GroundingDataset], model: Grounder | None, device: str | None
) -> dict[str, Searcher]:
    """Return a searcher for each modality that `model` or the store's text encoder can read."""
    model_modality = model and _find_model_modality(datasets, model)
    searchers: dict[str, Searcher] = {}
    for modality, dataset in datasets.items():
        localizer = scorer = model if modality == model_modality else None
        null_model = scorer and get_null_model(scorer)
        if null_model is None and (encoder := get_store_encoder(dataset.features.extractor)):
            scorer = create_zero_shot_model(encoder, sum(dataset.features.widths), device)
            null_model = get_null_model(scorer)
        if scorer and null_model:
            searchers[modality] = IndexSearcher(dataset, scorer, null_model, localizer or scorer)
        elif localizer:
            searchers[modality] = ExhaustiveSearcher(dataset, localizer)
    message = (
        f"{next(iter(datasets.values())).features.name} names no text encoder for its "
        f"{' or '.join(modality for modality in datasets if modality not in searchers)} "
        "modality. Pass model (--model): a trained model, or the encoder that shares the "
        "features' space."
    )
    if not searchers:
        raise InputError(message)
    if len(searchers) < len(datasets):
        warnings.warn(message, stacklevel=3)
    return searchers


def _merge_modalities(results: list[SearchResult]) -> list[SearchResult]:
    """Sort results, and keep the better of two that overlap, labeled with both modalities."""
    merged_results: list[SearchResult] = []
    indices_by_video: dict[str, list[int]] = {}
    for result in sorted(results, key=lambda item: (item.presence, item.score), reverse=True):
        indices = indices_by_video.setdefault(result.video, [])
        for index in indices:
            higher_ranked_result = merged_results[index]
            if min(higher_ranked_result.end, result.end) > max(
                higher_ranked_result.start, result.start
            ):
                if result.presence >= PRESENCE_THRESHOLD:
                    modality_names = sorted(
                        {*higher_ranked_result.modality.split("+"), result.modality}
                    )
                    merged_results[index] = attrs.evolve(
                        higher_ranked_result, modality="+".join(modality_names)
                    )
                break
        else:
            indices.append(len(merged_results))
            merged_results.append(result)
    return merged_results
