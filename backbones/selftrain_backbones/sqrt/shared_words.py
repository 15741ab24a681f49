"""The diagnostic of section 4.5.1: the IoU between predictions for sentences that share words."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

from selftrain import (
    Batch,
    Grounder,
    GroundingDataset,
    HookDispatcher,
    InputError,
    Row,
    Tag,
    fork_seeded_rng,
    gather_spans,
    sample_word_mask,
    span_iou,
)

_PAIRS_PER_BATCH = 32


@attrs.frozen
class SharedWordOverlap:
    """Figure 4: mean IoUs, in percent, between the two spans of a sentence pair.

    Attributes:
        pairs: Number of pairs that share a word and describe different moments of one video.
        labels: IoU of the ground-truth moments; the maximum if a sentence has several.
        predictions: IoU of the model's top-1 predictions.
        random_words_hidden: IoU of the lowest-error proposals with a random third of the words
            masked. None if the backbone has no `reconstruction_loss`, like SQRT itself.
        shared_words_hidden: The same, with the shared words masked.
    """

    pairs: int
    labels: float
    predictions: float
    random_words_hidden: float | None = None
    shared_words_hidden: float | None = None


@torch.no_grad()
def shared_word_overlap(
    model: Grounder, dataset: GroundingDataset, *, seed: int = 0
) -> SharedWordOverlap:
    """Measure how much a model's predictions overlap for sentences that share words.

    Args:
        model: A trained model. Its backbone is left in evaluation mode.
        dataset: Labeled rows, with several sentences per video.
        seed: Seed of the random word masks.

    Returns:
        The mean IoUs over all qualifying sentence pairs.

    Raises:
        InputError: If no two sentences share a word and describe different moments of one video.
    """
    dispatcher = HookDispatcher(model.backbone.eval())
    ious: defaultdict[str, list[float]] = defaultdict(list)
    with fork_seeded_rng(seed, device=model.device):
        for pairs, batch in _iterate_pair_batches(model, dataset):
            ious["labels"] += itertools.starmap(_compute_label_iou, pairs)
            for name, spans in _predict_spans_by_masking(dispatcher, batch).items():
                ious[name] += span_iou(spans[0::2], spans[1::2]).tolist()
    if not ious:
        raise InputError(
            f"{dataset.annotations.name} has no two sentences that share a word and are labeled "
            "with different moments of one video. Pass a dataset with several labeled rows "
            "per video."
        )
    mean_ious = {name: 100 * statistics.fmean(pair_ious) for name, pair_ious in ious.items()}
    return SharedWordOverlap(len(ious["labels"]), **mean_ious)


def _iterate_pair_batches(
    model: Grounder, dataset: GroundingDataset
) -> Iterator[tuple[Sequence[tuple[Row, Row]], Batch]]:
    """Yield row pairs, with a batch that has pair i at rows 2i and 2i + 1."""
    rows_by_video: defaultdict[str, list[Row]] = defaultdict(list)
    for row in dataset.annotations.rows:
        if row.windows:
            rows_by_video[row.video].append(row)
    columns = model.find_columns(dataset)
    for video, rows in rows_by_video.items():
        if len(rows) < 2:
            continue
        frames = dataset.frames(video)[:, columns]
        word_sets = _get_word_sets(model.batch(frames, [row.sentence for row in rows]))
        pairs = [
            (rows[i], rows[j])
            for i, j in itertools.combinations(range(len(rows)), 2)
            if word_sets[i] & word_sets[j]
            and set(rows[i].windows or ()) != set(rows[j].windows or ())
        ]
        for start in range(0, len(pairs), _PAIRS_PER_BATCH):
            batch_pairs = pairs[start : start + _PAIRS_PER_BATCH]
            yield (
                batch_pairs,
                model.batch(frames, [row.sentence for pair in batch_pairs for row in pair]),
            )


def _get_word_sets(batch: Batch) -> list[set[str]]:
    """Return each row's set of words, excluding punctuation."""
    return [
        {word for word, tag in zip(words, tags, strict=False) if tag != Tag.PUNCTUATION}
        for words, tags in zip(batch.words, batch.word_tags.tolist(), strict=True)
    ]


def _predict_spans_by_masking(dispatcher: HookDispatcher, batch: Batch) -> dict[str, Tensor]:
    """Return (B, 2) spans for each prediction field of `SharedWordOverlap`."""
    proposals = dispatcher.proposals(batch)
    predicted_spans = {"predictions": proposals.best()}
    if not dispatcher.can_reconstruct:
        return predicted_spans
    word_sets, shared_word_mask = (
        _get_word_sets(batch),
        torch.zeros(batch.word_ids.shape, dtype=torch.bool),
    )
    for row, words in enumerate(batch.words):
        shared_word_mask[row, : len(words)] = torch.tensor(
            [word in word_sets[row ^ 1] for word in words]
        )
    word_masks = {
        "random_words_hidden": sample_word_mask(batch),
        "shared_words_hidden": shared_word_mask,
    }
    for name, masked_words in word_masks.items():
        errors = dispatcher.reconstruction_loss(
            batch, proposals.spans, masked_words.to(batch.rows.device)
        )
        best_indices = errors.where(proposals.scores > -torch.inf, torch.inf).argmin(
            dim=1, keepdim=True
        )
        predicted_spans[name] = gather_spans(proposals.spans, best_indices)[:, 0]
    return predicted_spans


def _compute_label_iou(first_row: Row, second_row: Row) -> float:
    return float(
        span_iou(torch.tensor(first_row.windows)[:, None], torch.tensor(second_row.windows)).max()
    )
