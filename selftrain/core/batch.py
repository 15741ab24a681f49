"""The input of a backbone: a batch of (video, sentence) rows, and word masking."""

import enum
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from selftrain.core.spans import Warp


class Tag(enum.IntEnum):
    """The part-of-speech tags in `Batch.word_tags`. Padding is `OTHER`."""

    OTHER = 0
    NOUN = 1
    VERB = 2
    ADJECTIVE = 3
    ADVERB = 4
    PREPOSITION = 5
    DETERMINER = 6
    PRONOUN = 7
    CONJUNCTION = 8
    PUNCTUATION = 9


def move_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy from the host to a GPU is asynchronous."""
    if torch.device(device).type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    # An asynchronous copy to the host could be read before it completes.
    return tensor.to(device)


def is_expanded(rows: Tensor) -> bool:
    """Return whether (B, ...) `rows` are several views of one row, as `Tensor.expand` creates."""
    return rows.stride(0) == 0 and len(rows) > 1


@attrs.frozen(eq=False)
class Batch:
    """B (video, sentence) rows. There is no timestamp field, so labels cannot leak into training.

    Attributes:
        rows: (B,) int64 indices into the training rows that the sampler can yield, or into the
            dataset when predicting.
        videos: (B,) int64 video indices, equal for rows of the same video.
        frames: (B, T, D) float32 features, preprocessed as `Inputs` specifies, zero at padding.
        frame_mask: (B, T) bool, False at the trailing padding. Time runs from 0 to 1 over a row's
            unpadded frames.
        word_ids: (B, L) int64 with 0 at padding, L ≥ 1. A row may consist of padding only.
        word_tags: (B, L) values of `Tag`.
        words: The tokens that `word_ids` encodes.
        text: The untruncated sentences.
        warp: The map from original time coordinates to those of `frames`.
        extras: The other fields of a custom dataset, each a tensor or a list of B items.
        text_features: (B, E) float32 precomputed sentence features, unnormalized, or None. They
            describe the complete sentence, also after `keeping_words`.
        token_features: (B, S, F) float32 precomputed token features, zero at padding. None unless
            `Inputs.token_features` requests them and the text features have them.
        token_mask: (B, S) bool, False at the trailing padding of `token_features`, or None.
    """

    rows: Tensor
    videos: Tensor
    frames: Tensor
    frame_mask: Tensor
    word_ids: Tensor
    word_tags: Tensor
    words: tuple[tuple[str, ...], ...]
    text: tuple[str, ...]
    warp: Warp
    extras: Mapping[str, Any] = attrs.field(factory=dict)
    text_features: Tensor | None = None
    token_features: Tensor | None = None
    token_mask: Tensor | None = None

    def __len__(self) -> int:
        return len(self.text)

    @property
    def word_mask(self) -> Tensor:
        """(B, L) bool, True at words and False at the trailing padding."""
        return self.word_ids > 0

    def to(self, device: torch.device) -> Batch:
        """Return a batch with all tensors on `device`, including those in `warp` and `extras`."""

        def move_value(value: Any) -> Any:
            return move_tensor(value, device) if isinstance(value, Tensor) else value

        fields = {
            name: move_value(value) for name, value in attrs.asdict(self, recurse=False).items()
        }
        fields["warp"] = Warp(move_value(self.warp.scale), move_value(self.warp.shift))
        fields["extras"] = {name: move_value(value) for name, value in self.extras.items()}
        return Batch(**fields)

    def warped(self, warp: Warp) -> Batch:
        """Resample the frames in time, by nearest neighbor with edge replication.

        Args:
            warp: The map from this batch's time coordinates to those of the result.

        Returns:
            A batch of the same shape, whose `warp` is `self.warp.then(warp)`.
        """
        batch_size, length, feature_dim = self.frames.shape
        frame_counts = self.frame_mask.sum(dim=1, keepdim=True)
        centers = (torch.arange(length, device=frame_counts.device) + 0.5) / frame_counts
        nearest_indices = (
            (warp.inverse().apply(centers) * frame_counts)
            .long()
            .clamp(min=0)
            .minimum(frame_counts - 1)
        )
        # Padded positions index themselves, so they remain zero.
        source_indices = nearest_indices.where(
            self.frame_mask, torch.arange(length, device=frame_counts.device)
        )
        source_indices += length * torch.arange(batch_size, device=frame_counts.device)[:, None]
        frames = self.frames.reshape(-1, feature_dim).index_select(0, source_indices.flatten())
        return attrs.evolve(self, frames=frames.view_as(self.frames), warp=self.warp.then(warp))

    def keeping_words(self, keep: Tensor) -> Batch:
        """Filter the words of `word_ids`, `word_tags`, `words` and `text` consistently.

        Args:
            keep: (B, L) bool, False at the words to drop. A CPU tensor avoids a synchronization.

        Returns:
            A batch whose remaining words are left-aligned and padded to the longest row.
        """
        keep_flags = keep.tolist()
        words = tuple(
            tuple(word for word, is_kept in zip(sentence, row_flags, strict=False) if is_kept)
            for sentence, row_flags in zip(self.words, keep_flags, strict=True)
        )
        text = tuple(
            original_text
            if len(remaining_words) == len(original_words)
            else " ".join(remaining_words)
            for original_text, remaining_words, original_words in zip(
                self.text, words, self.words, strict=True
            )
        )
        keep = move_tensor(keep, self.word_ids.device) & self.word_mask
        order = (~keep).byte().argsort(dim=1, stable=True)[:, : max(1, *map(len, words))]
        word_ids, word_tags = (
            (values * keep).gather(1, order) for values in (self.word_ids, self.word_tags)
        )
        return attrs.evolve(self, word_ids=word_ids, word_tags=word_tags, words=words, text=text)


def compute_word_priorities(batch: Batch) -> Tensor:
    """Compute the log-weights with which `sample_word_mask` samples the words of `batch`.

    Returns:
        (B, L) float tensor: 2 for nouns, verbs, adjectives and adverbs, otherwise 1.
    """
    is_content_word = (batch.word_tags >= Tag.NOUN) & (batch.word_tags <= Tag.ADVERB)
    return is_content_word + 1.0


def mask_top_k(batch: Batch, scores: Tensor, mask_ratio: float = 1 / 3) -> Tensor:
    """Select each row's k highest-scoring words, k = max(floor(mask_ratio * word_count), 1).

    Args:
        batch: The batch whose words are masked.
        scores: (B, L) masking priorities. Values at padding are ignored.
        mask_ratio: Fraction of each row's words to mask, in [0, 1].

    Returns:
        (B, L) bool tensor, True at masked words. It is all False in a row without words.
    """
    word_mask = batch.word_mask
    masked_counts = (word_mask.sum(dim=1, keepdim=True) * mask_ratio + 1e-4).long().clamp(min=1)
    order = scores.masked_fill(~word_mask, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return (order.argsort(dim=1) < masked_counts) & word_mask


def sample_word_mask(batch: Batch, mask_ratio: float = 1 / 3) -> Tensor:
    """Sample words to mask, by Gumbel top-k on `compute_word_priorities` with the global RNG.

    Args:
        batch: The batch whose words are masked.
        mask_ratio: Fraction of each row's words to mask, in [0, 1]. At least one word is masked.

    Returns:
        (B, L) bool tensor, True at masked words.
    """
    priorities = compute_word_priorities(batch)
    gumbel_noise = -torch.empty_like(priorities).exponential_().log()
    return mask_top_k(batch, priorities + gumbel_noise, mask_ratio)
