"""Helpers of the end-to-end benchmarks: synthetic files, the published loader, and timing."""

import itertools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.data_loading import (
    choose_tagger,
    collate_reference_batch,
    load_reference_sample,
    read_rows,
)
from benchmarks.plain.cpl_cases import DEVICE, VOCABULARY_SIZE, create_word_vectors
from selftrain import GroundingDataset
from selftrain.experiments.run import get_peak_megabytes
from tests.batches import create_batch

ON_GPU = DEVICE.type == "cuda"
WORDS = [
    "".join("abcdefghij"[int(digit)] for digit in f"{index:04}")
    for index in range(VOCABULARY_SIZE - 2)
]


def write_synthetic_dataset(directory, row_count, *, rows_per_video=2, feature_dim=1024):
    """Write videos of 120 to 280 frames, sentences of 5 to 10 words, and word vectors."""
    rng = np.random.default_rng(0)
    words = itertools.cycle(rng.permutation(WORDS))  # few rows then cover the vocabulary
    with h5py.File(directory / "features.h5", "w") as store:
        for video_index in range(row_count // rows_per_video):
            store[f"v{video_index}"] = rng.random((rng.integers(120, 281), feature_dim), np.float32)
    with (directory / "train.jsonl").open("w") as file:
        for row_index in range(row_count):
            sentence = " ".join(itertools.islice(words, rng.integers(5, 11)))
            record = {"vid": f"v{row_index // rows_per_video}", "query": sentence, "duration": 30}
            print(json.dumps(record), file=file)
    with (directory / "vectors.txt").open("w") as file:
        for word, vector in zip(WORDS, create_word_vectors().tolist(), strict=False):
            print(word, *(f"{value:.5f}" for value in vector), file=file)
    return directory


def load_dataset(directory):
    return GroundingDataset(directory / "train.jsonl", directory / "features.h5")


def iterate_published_batches(
    directory, batch_size=32, frame_count=200, *, shuffle=True, tag_parts_of_speech=True
):
    """Return one epoch. Each sample is read from the file, pooled and optionally POS-tagged."""
    vocabulary = {word: index for index, word in enumerate(WORDS, 1)}
    tag_words = (
        choose_tagger()[1] if tag_parts_of_speech else lambda words: [(word, "") for word in words]
    )

    def collate_rows(rows):
        path = directory / "features.h5"
        samples = [
            load_reference_sample(path, row, frame_count, tag_words, vocabulary) for row in rows
        ]
        videos, (word_ids, masking_weights) = collate_reference_batch(samples)
        return create_batch(videos, word_ids, word_tags=(masking_weights == 2).long())

    # GPU runs leave CPU cores for loading. `collate_rows` is a closure, so it requires fork.
    worker_options = {"num_workers": 8, "multiprocessing_context": "fork"} if ON_GPU else {}
    loader = DataLoader(
        read_rows(directory), batch_size, shuffle, collate_fn=collate_rows, **worker_options
    )
    return (batch.to(DEVICE) for batch in loader)


def train_baseline(model, step_fn, iterate_batches, epoch_count, output_directory):
    """Train on `iterate_batches()` each epoch and save only the weights, as published."""
    for _ in range(epoch_count):
        for batch in iterate_batches():
            step_fn(batch)
        torch.save(model.state_dict(), output_directory / "weights.pt")


def _warm_up(workload):
    """Trigger lazy imports and device initialization. Unpickling `workload` imports its module."""
    choose_tagger()[1](["warm"])
    torch.optim.Adam([torch.ones(2, 2, device=DEVICE).matrix_power(2).requires_grad_()])


def time_in_subprocess(benchmark, workload, *arguments):
    """Time `workload(*arguments)` in a new process, so that cases share no caches or memory.

    Peak memory is that of the whole process on a CPU, and that of the tensors on a GPU.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(_warm_up, workload).result()
        benchmark.pedantic(lambda: executor.submit(workload, *arguments).result())
        benchmark.extra_info["peak_mb"] = executor.submit(get_peak_megabytes, DEVICE).result()
