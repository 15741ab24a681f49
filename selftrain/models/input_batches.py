"""Converting a caller's arrays and datasets to the batches of a trained model."""

import contextlib
import reprlib
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import torch

from selftrain.core.batch import Batch
from selftrain.data.batching import PreprocessedRow, stream_batches
from selftrain.data.custom_items import collate_extras
from selftrain.data.dataset import GroundingDataset
from selftrain.data.preprocessing import Preparation
from selftrain.data.provenance import inspect_dataset_features, inspect_video_features
from selftrain.errors import InputError
from selftrain.io.features import Frames
from selftrain.models.limitations import warn_of_downsampling

_SYNTHETIC_FRAME_COUNT, _SYNTHETIC_SENTENCE = 32, "A person opens the door."


def create_samples(
    preparation: Preparation, raw_frames: Frames, sentences: Sequence[str]
) -> list[PreprocessedRow]:
    """Preprocess one video once, and pair it with each of `sentences`."""
    # An iterator would be exhausted by this check, and silently give no result.
    if isinstance(sentences, str | Iterator) or not all(
        isinstance(text, str) for text in sentences
    ):
        raise InputError(
            "Expected a str for predict(sentence=) or a list of str for "
            f"predict_many(sentences=), but the sentences are {reprlib.repr(sentences)}."
        )
    frames = preparation.align_streams(inspect_video_features(raw_frames)).preprocess_frames(
        raw_frames
    )
    return [(row, 0, frames, sentence) for row, sentence in enumerate(sentences)]


def iter_dataset_batches(
    preparation: Preparation,
    dataset: GroundingDataset,
    batch_size: int,
    device: torch.device,
    *,
    expand_frames: bool = False,
) -> Iterator[Batch]:
    """Validate the arguments now, and return lazy batches with the rows grouped by video."""
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    rows = dataset.annotations.rows
    aligned_preparation = preparation.align_streams(inspect_dataset_features(dataset))
    text_features = aligned_preparation.get_text_features(dataset)
    row_indices_by_video: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        row_indices_by_video.setdefault(row.video, []).append(index)

    def iter_samples() -> Iterator[PreprocessedRow]:
        video_lengths = []
        for video_index, (video, indices) in enumerate(row_indices_by_video.items()):
            raw_frames = dataset.frames(video)
            with contextlib.suppress(InputError):  # only the warning needs a duration
                video_lengths.append((len(raw_frames), dataset.duration(indices[0])))
            frames = aligned_preparation.preprocess_frames(raw_frames)
            yield from ((index, video_index, frames, rows[index].sentence) for index in indices)
        warn_of_downsampling(aligned_preparation.inputs, video_lengths)

    def attach_row_fields(batch: Batch) -> Batch:
        extras = collate_extras([rows[index].extras for index in batch.rows.tolist()])
        batch = aligned_preparation.add_text_features_by_row(batch, text_features)
        return attrs.evolve(batch, extras=extras).to(device)

    batches = stream_batches(
        preparation, iter_samples(), batch_size, device, expand_frames=expand_frames
    )
    return map(attach_row_fields, batches)


def create_probe_batch(preparation: Preparation, sentence: str) -> Batch:
    """Return two rows of constant frames and `sentence` on the CPU, without text features."""
    frames = torch.ones(preparation.inputs.frames or 8, sum(preparation.widths))
    return preparation.collate_batch([frames] * 2, [sentence] * 2, [0, 1], [0, 1])


def create_synthetic_batch(preparation: Preparation) -> Batch:
    """Return one row of random frames and a fixed sentence."""
    shape = _SYNTHETIC_FRAME_COUNT, sum(preparation.widths)
    raw_frames = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    frames = preparation.preprocess_frames(raw_frames)
    batch = preparation.collate_batch([frames], [_SYNTHETIC_SENTENCE], [0], [0])
    text_record = preparation.provenance.text_features
    return batch if text_record is None else text_record.add_placeholder_features(batch)
