"""Time an epoch of data loading against the official CPL code's data loader.

    python benchmarks/data_loading.py DIRECTORY [--frames 200] [--batch-size 32] [--scale 10]

DIRECTORY contains train.jsonl and features.h5. Each measurement runs in a separate process with one
thread and no workers, and excludes imports. Times are CPU seconds with a warm file cache.

For every sample, the reference loader opens the file, POS-tags the sentence and pools frames in a
Python loop. It tags with nltk's perceptron if that model is downloaded, and otherwise with
textblob's lexicon, which is faster. Its word vector lookup is omitted.

--scale N repeats selftrain's measurement on N copies of the data in a temporary directory, to show
how time and memory scale.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import nltk
import numpy as np
import torch
from textblob.en import parser as lexicon

from selftrain import GroundingDataset, Inputs, Preparation
from selftrain.data import batching
from selftrain.data.samplers import EpochBatchSampler
from selftrain.training.data_module import load_training_data
from selftrain.utils.console import print_stderr, print_stdout, print_table

CPU = torch.device("cpu")


def read_rows(directory):
    with (directory / "train.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def choose_tagger():
    try:
        nltk.pos_tag(["warm"])
    except LookupError:
        return "textblob's lexicon", lexicon.find_tags
    return "nltk's perceptron", nltk.pos_tag


def load_reference_sample(path, row, frame_count, tag_words, vocabulary):
    """Load one row as the reference loader does: (frames, word IDs, masking weights)."""
    with h5py.File(path, "r") as file:
        features = np.asarray(file[row["vid"]]).astype(np.float32)
    tagged_words = tag_words(nltk.word_tokenize(row["query"], preserve_line=True))
    word_ids = [
        vocabulary.setdefault(word.lower(), len(vocabulary) + 1) for word, _ in tagged_words
    ]
    masking_weights = [
        2 if pos_tag[:2] in ("NN", "VB", "JJ", "RB") else 1 for _, pos_tag in tagged_words
    ]
    edges = np.round(np.arange(frame_count + 1) / frame_count * len(features)).astype(np.int64)
    edges = np.minimum(edges, len(features) - 1)
    pooled_frames = []
    for index in range(frame_count):
        start, end = edges[index], edges[index + 1]
        pooled_frames.append(features[start] if start == end else features[start:end].mean(axis=0))
    return np.stack(pooled_frames), word_ids, masking_weights


def collate_reference_batch(samples):
    """Collate samples into (B, T, D) frames and (2, B, L) word IDs and masking weights."""
    frames = np.zeros((len(samples), *samples[0][0].shape), np.float32)
    words = np.zeros((2, len(samples), max(len(ids) for _, ids, _ in samples)), np.int64)
    for index, (video, ids, weights) in enumerate(samples):
        frames[index] = video
        words[:, index, : len(ids)] = ids, weights
    return torch.from_numpy(frames), torch.from_numpy(words)


def time_reference_loader(directory, frame_count, batch_size):
    """Return the CPU seconds of one epoch. Without a cache, all epochs cost the same."""
    rows, vocabulary, (_, tag_words) = read_rows(directory), {}, choose_tagger()
    path = directory / "features.h5"
    load_reference_sample(path, rows[0], frame_count, tag_words, vocabulary)
    start_time = time.process_time()
    for batch in EpochBatchSampler(np.arange(len(rows)), batch_size).get_epoch_batches(0, 0):
        collate_reference_batch(
            [
                load_reference_sample(path, rows[i], frame_count, tag_words, vocabulary)
                for i in batch
            ]
        )
    return time.process_time() - start_time


def time_selftrain_loader(directory, frame_count, batch_size, cache_bytes):
    """Return the CPU seconds of the dataset scan and of two epochs, and the peak bytes."""
    batching.CACHE_BYTES = cache_bytes
    lexicon.find_tags(["warm"])
    cpu_times = [time.process_time()]
    dataset = GroundingDataset(directory / "train.jsonl", directory / "features.h5")
    metadata = load_training_data(dataset, None, CPU, None, None, 0).metadata
    batcher = batching.Batcher(metadata, Preparation.fit(Inputs(frames=frame_count), metadata), CPU)
    sampler = EpochBatchSampler(np.arange(len(metadata)), batch_size)
    cpu_times.append(time.process_time())
    for epoch in range(2):
        requests = [(rows, None) for rows in sampler.get_epoch_batches(0, epoch)]
        if sum(len(batch) for batch in batcher.iterate_batches(requests)) != len(metadata):
            raise RuntimeError(f"Epoch {epoch} did not yield all {len(metadata)} rows.")
        cpu_times.append(time.process_time())
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return *np.diff(cpu_times), peak_bytes


def run_in_subprocess(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()


def write_copies(directory, output_directory, copy_count):
    rows = read_rows(directory)
    with (
        h5py.File(directory / "features.h5", "r") as source,
        h5py.File(output_directory / "features.h5", "w") as store,
        (output_directory / "train.jsonl").open("w", encoding="utf-8") as file,
    ):
        for copy_index in range(copy_count):
            for video in dict.fromkeys(row["vid"] for row in rows):
                source.copy(video, store, f"{video}-{copy_index}")
            for row in rows:
                # A unique first word prevents sentence cache hits between copies.
                query = f"{'abcdefghij'[copy_index % 10] * (1 + copy_index // 10)} {row['query']}"
                record = {
                    "vid": f"{row['vid']}-{copy_index}",
                    "query": query,
                    "duration": row["duration"],
                }
                file.write(json.dumps(record) + "\n")


def measure_table_rows(directory, row_count, options, reference_seconds):
    """Yield a table row with the feature cache enabled, and one with it disabled."""
    megabytes = (directory / "features.h5").stat().st_size / 1e6
    for name, cache_bytes in (("selftrain", batching.CACHE_BYTES), ("selftrain, no cache", 0)):
        print_stderr(f"Measuring {name} on {row_count:,} rows.")
        setup_seconds, first_epoch_seconds, second_epoch_seconds, peak_bytes = run_in_subprocess(
            time_selftrain_loader, directory, options.frames, options.batch_size, cache_bytes
        )
        times = [
            f"{seconds:.2f}"
            for seconds in (setup_seconds, first_epoch_seconds, second_epoch_seconds)
        ]
        # The dataset scan also fills the cache, so it counts toward the first epoch.
        epoch_seconds = setup_seconds + first_epoch_seconds, second_epoch_seconds
        speedups = [
            f"{reference_seconds / selftrain_seconds:.1f}x" if reference_seconds else ""
            for selftrain_seconds in epoch_seconds
        ]
        yield [
            name,
            f"{row_count:,}",
            f"{megabytes:,.0f}",
            *times,
            *speedups,
            f"{peak_bytes / 1e6:,.0f}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--frames", type=int, default=200, help="per video; CPL's is 200")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--scale", type=int, default=1)
    options = parser.parse_args()

    row_count = len(read_rows(options.directory))
    reference_seconds = run_in_subprocess(
        time_reference_loader, options.directory, options.frames, options.batch_size
    )
    table_rows = [
        [
            "reference",
            f"{row_count:,}",
            "",
            "",
            f"{reference_seconds:.2f}",
            f"{reference_seconds:.2f}",
            "",
            "",
            "",
        ]
    ]
    table_rows += measure_table_rows(options.directory, row_count, options, reference_seconds)
    if options.scale > 1:
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_copies(options.directory, Path(temporary_directory), options.scale)
            table_rows += measure_table_rows(
                Path(temporary_directory), row_count * options.scale, options, None
            )
    print_stdout(
        f"{options.frames} frames per video; the reference loader tags with {choose_tagger()[0]}."
    )
    header = ["", "rows", "store MB", "scan and cache s", "first epoch s", "second epoch s"]
    print_table([*header, "speedup, first", "speedup, second", "peak MB"], table_rows)


if __name__ == "__main__":
    main()
