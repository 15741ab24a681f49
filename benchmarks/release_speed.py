"""Compare the speed of training and prediction with release 0.1.0, and print the ratios.

    python benchmarks/release_speed.py QVH_CAPTIONS RELEASE_PYTHON [--part NAME ...]

QVH_CAPTIONS has train.jsonl, dev.jsonl and features.h5. RELEASE_PYTHON is the interpreter of an
environment with release 0.1.0. Times are CPU seconds (user + system). It needs Linux.
"""

import argparse
import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
HOUR_FRAME_COUNT = 3600
PARTS = ("encoding", "commands", "prediction")


def read_dev_rows(data_directory):
    return list(map(json.loads, (data_directory / "dev.jsonl").read_text().splitlines()))


def measure_median_seconds(function, argument_lists):
    """Return the median CPU seconds of a call for each of `argument_lists`."""
    durations = []
    for arguments in argument_lists:
        start_time = time.process_time()
        function(*arguments)
        durations.append(time.process_time() - start_time)
    return statistics.median(durations)


def run_python(python, directory, *arguments):
    """Return the standard output and the CPU seconds of a process."""
    usage_before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = subprocess.run(
        [python, *arguments], cwd=directory, capture_output=True, text=True, check=False
    )
    if process.returncode:
        sys.exit(f"{python} {arguments} failed:\n{process.stderr}")
    usage_after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (
        process.stdout,
        usage_after.ru_utime + usage_after.ru_stime - usage_before.ru_utime - usage_before.ru_stime,
    )


def time_encoding(data_directory):
    """Return the seconds of sentence-transformers and of selftrain, for 500 sentences."""
    import torch
    from sentence_transformers import SentenceTransformer

    from selftrain_backbones.match.text_encoder import TextEncoder

    sentences = [row["query"] for row in read_dev_rows(data_directory)]
    reference, encoder = (
        SentenceTransformer(TEXT_ENCODER, device="cpu"),
        TextEncoder(TEXT_ENCODER, 384),
    )
    durations = []
    for encode in (reference.encode, lambda texts: encoder(texts, torch.device("cpu"))):
        encode(sentences[-8:])
        durations.append(
            measure_median_seconds(encode, [(sentences[:500],), (sentences[500:1000],)])
        )
    return durations


def time_commands(python, data_directory, model_directory):
    """Return the seconds of training with the encoder and of evaluating, and the mIoU."""
    train_seconds = train_model(
        python, data_directory, model_directory, "--text-encoder", TEXT_ENCODER
    )
    output, evaluate_seconds = run_python(
        *(python, model_directory.parent, "-m", "selftrain", "evaluate", model_directory, "--json"),
        *("--annotations", data_directory / "dev.jsonl"),
        *("--features", data_directory / "features.h5"),
    )
    durations = {"train": train_seconds, "evaluate": evaluate_seconds}
    return durations | {"train + evaluate": sum(durations.values())}, json.loads(output)["mIoU"]


def train_model(python, data_directory, model_directory, *options):
    return run_python(
        *(python, model_directory.parent, "-m", "selftrain", "train", "--recipe", "backbone"),
        *("--train", data_directory / "train.jsonl", "--features", data_directory / "features.h5"),
        *("--out", model_directory, *options),
    )[1]


def time_prediction(data_directory, model_directory):
    """Return the seconds of each case. No sentence repeats, so that no encoding is cached."""
    import h5py
    import numpy as np

    from selftrain import Grounder

    rows, model = read_dev_rows(data_directory), Grounder.load(model_directory, device="cpu")
    sentences = iter(dict.fromkeys(row["query"] for row in rows))
    with h5py.File(data_directory / "features.h5") as store:
        videos = [store[row["vid"]][:].astype(np.float32) for row in rows[:100]]
    hour_frames = np.concatenate(videos)[:HOUR_FRAME_COUNT]
    oversampled_frames = hour_frames.repeat(4, axis=0)[:HOUR_FRAME_COUNT]  # Match pools these

    def time_predict(videos):
        return measure_median_seconds(
            model.predict, [(frames, next(sentences), len(frames)) for frames in videos]
        )

    def time_predict_many(frames):
        sentence_lists = [list(itertools.islice(sentences, 100)) for _ in range(3)]
        return measure_median_seconds(
            model.predict_many, [(frames, texts, 3600) for texts in sentence_lists]
        )

    warnings.simplefilter("ignore")  # of low presence
    return {
        "predict, 75 frames": time_predict(videos),
        "predict, 3,600 frames": time_predict([hour_frames] * 9),
        "predict_many, 100 sentences, 3,600 frames": time_predict_many(hour_frames),
        "predict_many, the same with each frame 4 times": time_predict_many(oversampled_frames),
    }


def print_ratios(reference_durations, current_durations, suffix=""):
    for label, reference_seconds in reference_durations.items():
        seconds = current_durations[label]
        print(
            f"{reference_seconds:9.4f} s {seconds:9.4f} s {reference_seconds / seconds:6.2f}×  "
            f"{label}{suffix}",
            flush=True,
        )


def compare_prediction(pythons, data_directory, directory):
    for suffix, options in (("encoder", ["--text-encoder", TEXT_ENCODER]), ("no encoder", [])):
        durations = []
        for name, python in pythons.items():
            model_directory = directory / f"{name}, {suffix}"
            if not model_directory.exists():
                train_model(python, data_directory, model_directory, *options)
            script = Path(__file__).resolve()
            output, _ = run_python(
                python, directory, script, data_directory, python, "--model", model_directory
            )
            durations.append(json.loads(output))
        print_ratios(*durations, f", {suffix}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("release_python", type=lambda path: Path(path).absolute())
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", type=Path, help="Print only this model's times, as JSON.")
    options = parser.parse_args()
    if options.model:
        print(json.dumps(time_prediction(options.data, options.model)))
        return
    pythons = {"release": options.release_python, "current": sys.executable}
    print(f"{'reference':>11} {'current':>11}")
    if "encoding" in options.part:
        label = "500 sentences, against sentence-transformers"
        print_ratios(*({label: seconds} for seconds in time_encoding(options.data)))
    with tempfile.TemporaryDirectory() as directory:
        if "commands" in options.part:
            results = [
                time_commands(python, options.data, Path(directory, f"{name}, encoder"))
                for name, python in pythons.items()
            ]
            durations, mean_ious = zip(*results, strict=True)
            print_ratios(*durations)
            print(f"{mean_ious[0]:9.2f}   {mean_ious[1]:9.2f}            mIoU")
        if "prediction" in options.part:
            compare_prediction(pythons, options.data, Path(directory))


if __name__ == "__main__":
    main()
