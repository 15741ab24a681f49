"""Keyword mining: pseudo-labels from a trained reconstruction branch."""

import math

import torch
from torch import Tensor

from selftrain import Batch, HookDispatcher, Tag, gather_spans, mask_top_k, sample_word_mask
from selftrain_backbones.sqrt.settings import MaskingStrategy


def sample_distinct_word_masks(batch: Batch, mask_count: int) -> Tensor:
    """Sample (mask_count, B, L) word masks. A row repeats one only after using all others."""
    word_masks = sample_word_mask(batch)[None]
    word_and_masked_counts = zip(
        batch.word_mask.sum(dim=1).tolist(), word_masks[0].sum(dim=1).tolist(), strict=True
    )
    max_distinct_counts = torch.tensor(
        [min(math.comb(*count_pair), mask_count) for count_pair in word_and_masked_counts],
        device=word_masks.device,
    )
    while len(word_masks) < mask_count:
        word_mask_sample = sample_word_mask(batch)
        while (
            is_duplicate := (word_masks == word_mask_sample).all(dim=2).any(dim=0)
            & (max_distinct_counts > len(word_masks))
        ).any():
            word_mask_sample = sample_word_mask(batch).where(
                is_duplicate[:, None], word_mask_sample
            )
        word_masks = torch.cat([word_masks, word_mask_sample[None]])
    return word_masks


def sample_noun_mask(batch: Batch) -> Tensor:
    """Sample a (B, L) mask of up to a third of the words: nouns, or any if there is no noun."""
    is_noun = batch.word_tags == Tag.NOUN
    masked_words = mask_top_k(batch, is_noun + torch.rand_like(is_noun, dtype=torch.float32))
    return masked_words & (is_noun | ~is_noun.any(dim=1, keepdim=True))


def select_keyword_proposal(errors: Tensor, is_valid: Tensor) -> Tensor:
    """Eq. 2-4: select the best proposal of the word mask whose softmaxed errors vary most.

    Args:
        errors: (G, B, K) ε of Eq. 1, for G word masks.
        is_valid: (B, K) False at unused proposal slots.

    Returns:
        (B, 1) proposal indices.
    """
    probabilities = errors.float().where(is_valid, -torch.inf).softmax(dim=2)
    # Each mask's probabilities have the same mean, so the sum of squares orders the variances.
    keyword_mask_indices = probabilities.double().square().sum(dim=2).argmax(dim=0)
    keyword_errors = errors[
        keyword_mask_indices,
        torch.arange(len(keyword_mask_indices), device=keyword_mask_indices.device),
    ]
    return keyword_errors.where(is_valid, torch.inf).argmin(dim=1, keepdim=True)


def mine_pseudo_spans(
    branch: HookDispatcher, batch: Batch, strategy: MaskingStrategy, mask_count: int
) -> Tensor:
    """Return (B, 2) pseudo-labels, from `mask_count` word masks if `strategy` is "mined"."""
    if strategy == "nouns":
        word_masks = sample_noun_mask(batch)[None]
    else:
        word_masks = sample_distinct_word_masks(batch, mask_count if strategy == "mined" else 1)
    proposals = branch.proposals(batch)
    errors = [
        branch.reconstruction_loss(batch, proposals.spans, masked_words)
        for masked_words in word_masks
    ]
    proposal_indices = select_keyword_proposal(torch.stack(errors), proposals.scores > -torch.inf)
    return gather_spans(proposals.spans, proposal_indices)[:, 0]
