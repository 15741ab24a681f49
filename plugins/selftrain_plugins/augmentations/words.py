"""Sentence augmentations."""

from collections.abc import Sequence
from typing import Any

import torch

from selftrain import Batch, PluginError, Strength
from selftrain_plugins.augmentations.predicates import find_predicate_frames


class DropWords:
    """View D: drop words at random, but keep one complete predicate with its arguments.

    A sentence with no predicate is unchanged.
    """

    def __init__(self) -> None:
        self._predicate_frame_cache: dict[tuple[str, tuple[str, ...]], Sequence[Sequence[int]]] = {}

    def predicate_frames(self, words: tuple[str, ...], tags: tuple[int, ...]) -> list[list[int]]:
        """Return each predicate's word indices. A user plugin with this hook takes precedence."""
        return find_predicate_frames(words, tags)

    def augment(
        self, batch: Batch, strength: Strength, generator: torch.Generator, hooks: Any
    ) -> Batch:
        """Drop words outside one randomly selected predicate frame per row.

        Args:
            batch: The rows to augment, which are not modified.
            strength: `drop_words` is the probability of dropping each such word.
            generator: A CPU random number generator.
            hooks: The model's hooks, which provide `predicate_frames`.

        Returns:
            The augmented batch, or `batch` itself if the augmentation is disabled.

        Raises:
            PluginError: `predicate_frames` returned an index that is out of range.
        """
        if strength.drop_words == 0:
            return batch
        keep_mask = torch.rand(batch.word_ids.shape, generator=generator) >= strength.drop_words
        frame_quantiles = torch.rand(len(batch), generator=generator).tolist()
        keep_array = keep_mask.numpy()
        for row, predicate_frames in enumerate(self._get_predicate_frames(batch, hooks)):
            keep_array[
                row, list(predicate_frames[int(frame_quantiles[row] * len(predicate_frames))])
            ] = True
        return batch.keeping_words(keep_mask)

    def _get_predicate_frames(self, batch: Batch, hooks: Any) -> list[Sequence[Sequence[int]]]:
        # The same words can be tagged differently in two sentences, if they were truncated.
        cache_keys = list(zip(batch.text, batch.words, strict=True))
        if uncached_row_by_key := {
            key: row for row, key in enumerate(cache_keys) if key not in self._predicate_frame_cache
        }:
            tags = batch.word_tags.tolist()  # synchronizes with a GPU, but only on a cache miss
            for (text, words), row in uncached_row_by_key.items():
                frames = hooks.predicate_frames(words=words, tags=tuple(tags[row][: len(words)]))
                if any(index not in range(len(words)) for frame in frames or () for index in frame):
                    raise PluginError(
                        f"predicate_frames returned {frames} for the {len(words)} words {words}. "
                        f"Return lists of word indices in [0, {len(words)})."
                    )
                self._predicate_frame_cache[text, words] = frames or [range(len(words))]
        return [self._predicate_frame_cache[key] for key in cache_keys]
