"""Time common commands and API calls on synthetic data of several sizes.

    python benchmarks/everyday.py [--rows 800 37000 370000]
    python benchmarks/everyday.py --workflows python commands

Each line gives wall seconds, CPU seconds and, for a process, its peak memory. It needs Linux.
`--workflows` times training, labeling and prediction at one size and at ten times its rows and its
video length.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

WORKFLOW_SIZES = {  # rows, and the factor of the demo's 35 frames per video
    "500 rows": (500, 1),
    "5,000 rows": (5000, 1),
    "500 rows, 10 times as long": (500, 10),
}
WORKFLOW_FEATURE_DIM = 256


def print_timing(label, seconds, cpu_seconds, megabytes=None):
    memory = "" if megabytes is None else f"{megabytes:,.0f} MB"
    print(f"{seconds:9.4f} s {cpu_seconds:9.4f} CPU s {memory:>9}  {label}", flush=True)


def time_function(label, function, repeat_count=1):
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    for _ in range(repeat_count):
        function()
    print_timing(
        label,
        (time.perf_counter() - wall_start) / repeat_count,
        (time.process_time() - cpu_start) / repeat_count,
    )


def time_python_process(label, directory, *arguments):
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed:\n{output.decode()}")
    cpu_seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    print_timing(label, time.perf_counter() - start_time, cpu_seconds, megabytes)


def run_in_subprocess(function, *arguments):
    """Keep this process small, since a child process inherits its peak memory."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{function.__name__} failed.")


def write_input_files(directory, row_count):
    from selftrain.data.synthetic import write_demo_data

    write_demo_data(directory, train_videos=1, test_videos=row_count // 2)
    with (
        (directory / "test.jsonl").open() as annotations_file,
        (directory / "synthetic-predictions.jsonl").open("w") as predictions_file,
    ):
        for row in map(json.loads, annotations_file):
            windows = [[start, start + 9.5, -start] for start in range(10)]
            print(
                json.dumps({"qid": row["qid"], "pred_relevant_windows": windows}),
                file=predictions_file,
            )


def time_commands(directory, row_count):
    data_options = "test.jsonl --features features.h5"
    commands = {
        "check": "check --annotations test.jsonl",
        "check with features": f"check --annotations {data_options}",
        "score": "score synthetic-predictions.jsonl --annotations test.jsonl",
        "train, one epoch": f"train --train {data_options} --out run --epochs 1 --rounds 0",
        "predict": f"predict run --annotations {data_options} --out predictions.jsonl",
        "compare, one run of one epoch": (
            f"compare --train test.jsonl --test {data_options} --out compared "
            "--backbones match --recipes backbone --seeds 1 --epochs 1"
        ),
    }
    for name, command in commands.items():
        time_python_process(
            f"selftrain {name}, {row_count:,} rows", directory, "-m", "selftrain", *command.split()
        )


def time_api_calls(directory):
    import torch

    from selftrain import Grounder, GroundingDataset, HookDispatcher, Strength
    from selftrain_plugins.augmentations import DropWords, MaskFrames, StretchAndShift

    dataset = GroundingDataset(directory / "test.jsonl", directory / "features.h5")
    model, frames = Grounder.load(directory / "run"), dataset[0]["frames"]
    sentences = [row.sentence for row in dataset.annotations.rows[:800]]
    model.predict(frames, sentences[0], 30)
    time_function("Grounder.load", lambda: Grounder.load(directory / "run"), 10)
    time_function("Grounder.save", lambda: model.save(directory / "saved"), 10)
    time_function("one predict call", lambda: model.predict(frames, sentences[0], 30), 20)
    time_function(
        f"{len(sentences)} sentences, one video", lambda: model.predict_many(frames, sentences, 30)
    )
    one_hour_frames = frames.repeat(3600 // len(frames) + 1, 1)[:3600]
    time_function(
        "one predict call, 3,600 frames",
        lambda: model.predict(one_hour_frames, sentences[0], 3600),
        3,
    )
    dispatcher = HookDispatcher(model.backbone, [StretchAndShift(), MaskFrames(), DropWords()])
    batch, strength = model.batch(frames, sentences[:32]), Strength(1.5, 0.25, 0.1, 0.5)
    dispatcher.augment(batch, strength, torch.default_generator)
    time_function(
        "a strong view of 32 rows",
        lambda: dispatcher.augment(batch, strength, torch.default_generator),
        50,
    )


def write_workflow_files(directory, row_count, length_factor):
    """Write the demo's data with longer scenes, more channels, text features and some labels."""
    import h5py
    import numpy as np

    from selftrain.data.synthetic import FEATURE_DIM, write_demo_data

    write_demo_data(directory / "demo", train_videos=1, test_videos=row_count // 2)
    rng = np.random.default_rng(0)
    projection = rng.standard_normal((FEATURE_DIM, WORKFLOW_FEATURE_DIM)) / FEATURE_DIM**0.5
    with (
        h5py.File(directory / "demo/features.h5") as source,
        h5py.File(directory / "features.h5", "x") as store,
    ):
        for video, frames in source.items():
            long_frames = (frames[:] @ projection).repeat(length_factor, axis=0)
            store[video] = (long_frames + rng.standard_normal(long_frames.shape)).astype("f4")
    rows = list(map(json.loads, (directory / "demo/test.jsonl").read_text().splitlines()))
    with h5py.File(directory / "text.h5", "x") as store:
        store.update({str(row["qid"]): rng.standard_normal(512, dtype="f4") for row in rows})
    for name, count in (("rows", row_count), ("labeled", row_count // 5)):
        lines = (json.dumps(row) + "\n" for row in rows[:count])
        (directory / f"{name}.jsonl").write_text("".join(lines))


def time_python_workflows(directory, size_name):
    import pandas

    from selftrain import GroundingDataset, SelfTrainer, finetune_model

    def open_dataset(name="rows", **options):
        return GroundingDataset(directory / f"{name}.jsonl", directory / "features.h5", **options)

    warnings.simplefilter("ignore")
    table, models = pandas.read_json(directory / "rows.jsonl", lines=True), []
    one_epoch_trainer = SelfTrainer("match", recipe="backbone", epochs=1, quiet=True)
    text_features = directory / "text.h5"
    workflows = {
        "fit": lambda: models.append(SelfTrainer("match", quiet=True).fit(open_dataset())),
        "fit, one epoch, text features": lambda: one_epoch_trainer.fit(
            open_dataset(text_features=text_features)
        ),
        "open a DataFrame": lambda: GroundingDataset(table, directory / "features.h5"),
        "predict_dataset": lambda: models[0].predict_dataset(open_dataset()),
        "evaluate, ordered": lambda: models[0].evaluate(open_dataset(), ordered=True),
        "finetune_model, a fifth of the rows": lambda: finetune_model(
            models[0], open_dataset("labeled"), quiet=True
        ),
    }
    for name, function in workflows.items():
        time_function(f"{name}, {size_name}", function)


def time_command_workflows(directory, size_name):
    data_options = "rows.jsonl --features features.h5"
    commands = {
        "train": f"train --train {data_options} --out run",
        "train, one epoch, text features": (
            f"train --train {data_options} --text-features text.h5 --out text-run "
            "--recipe backbone --epochs 1"
        ),
        "predict": f"predict run --annotations {data_options} --out predictions.jsonl",
        "evaluate --ordered": f"evaluate run --annotations {data_options} --ordered",
        "select-rows": f"select-rows run --annotations {data_options} --out selected.csv",
        "finetune, a fifth of the rows": (
            "finetune run --annotations labeled.jsonl --features features.h5 --out finetuned"
        ),
    }
    for name, command in commands.items():
        time_python_process(
            f"selftrain {name}, {size_name}", directory, "-m", "selftrain", *command.split()
        )


def time_workflows(interfaces):
    for size_name, size in WORKFLOW_SIZES.items():
        with tempfile.TemporaryDirectory() as directory:
            run_in_subprocess(write_workflow_files, Path(directory), *size)
            if "python" in interfaces:
                run_in_subprocess(time_python_workflows, Path(directory), size_name)
            if "commands" in interfaces:
                time_command_workflows(Path(directory), size_name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[800, 37_000, 370_000])
    parser.add_argument("--workflows", nargs="+", choices=["python", "commands"])
    options = parser.parse_args()
    if options.workflows:
        time_workflows(options.workflows)
        return
    time_python_process("import selftrain", ".", "-c", "import selftrain")
    time_python_process("import torch", ".", "-c", "import torch")
    time_python_process(
        "import SelfTrainer, with torch", ".", "-c", "from selftrain import SelfTrainer"
    )
    time_python_process("selftrain --help", ".", "-m", "selftrain", "--help")
    for row_count in options.rows:
        with tempfile.TemporaryDirectory() as directory:
            run_in_subprocess(write_input_files, Path(directory), row_count)
            time_commands(Path(directory), row_count)
            if row_count == min(options.rows):
                run_in_subprocess(time_api_calls, Path(directory))


if __name__ == "__main__":
    main()
