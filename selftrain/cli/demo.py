"""`selftrain demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from selftrain.cli import options
from selftrain.errors import InputError
from selftrain.utils.console import print_stderr, print_stdout, print_table

_TIMELINE_WIDTH = 43  # characters
_EXAMPLE_COUNT = 6
_METRICS = ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")
_DATA_FILE_NAMES = ("train.jsonl", "test.jsonl", "features.h5")
_LEGEND = """\
R1@t is the percentage of rows whose top-1 prediction has an IoU of at least t
with the ground truth, and mIoU is the mean IoU. The rows below the first are
baselines that do not use the correct video. The fixed span is the constant
prediction with the highest mIoU on the test labels.

For your own data, see: selftrain check --help, then selftrain train --help"""


def _format_timeline(start: float, end: float, duration: float) -> str:
    times = ((index + 0.5) * duration / _TIMELINE_WIDTH for index in range(_TIMELINE_WIDTH))
    bar = "".join("#" if start <= time <= end else "." for time in times)
    return f"|{bar}| {start:4.1f} to {end:4.1f} s"


def run(
    backbone: Annotated[str, Option(help="An installed backbone, or module:Class.")] = "match",
    recipe: Annotated[str, Option(help="An installed recipe, or file.py:Class.")] = "guided",
    epochs: options.Epochs = None,
    rounds: options.Rounds = None,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    save_data: Annotated[
        Path | None,
        Option(help="Also write the synthetic dataset to this directory."),
    ] = None,
) -> None:
    """Train on a small synthetic dataset and show predictions. Needs no files or network."""
    from selftrain import SelfTrainer
    from selftrain.data.synthetic import create_demo_data, write_demo_data
    from selftrain.experiments.baselines import blind_baselines, wrong_video

    if save_data is not None:
        if existing_names := [name for name in _DATA_FILE_NAMES if (save_data / name).exists()]:
            raise InputError(
                f"Cannot write --save-data {save_data}: {existing_names[0]} already exists in it. "
                "Choose another --save-data."
            )
        write_demo_data(save_data)
        print_stderr(f"Wrote {', '.join(_DATA_FILE_NAMES)} to {save_data}.")
    train_dataset, test_dataset = create_demo_data()
    print_stderr(f"Generated {len(train_dataset)} (video, sentence) pairs with no timestamps.")
    model = SelfTrainer(backbone, recipe=recipe, epochs=epochs, rounds=rounds, seed=seed).fit(
        train_dataset
    )

    print_stdout("\nPredictions on held-out videos. Each timeline covers one video.")
    for index, row in enumerate(test_dataset.annotations.rows[:_EXAMPLE_COUNT]):
        duration = test_dataset.duration(index)
        top_moment = model.predict(test_dataset[index]["frames"], row.sentence, duration)[0]
        print_stdout(f"\n{row.sentence}")
        timeline = _format_timeline(top_moment.start, top_moment.end, duration)
        print_stdout(f"  prediction {timeline}, confidence {top_moment.confidence:.2f}")
        for window in row.windows or ():
            print_stdout(f"  label      {_format_timeline(*window, duration)}")

    scores = {
        backbone: model.evaluate(test_dataset),
        f"{backbone}, wrong video": model.evaluate(wrong_video(test_dataset)),
        **blind_baselines(test_dataset),
    }
    print_stdout(
        f"\nScores on {len(test_dataset)} synthetic test rows, in percent. Higher is better."
    )
    print_table(
        ("", *_METRICS),
        (
            [name, *(f"{row_scores[metric]:.1f}" for metric in _METRICS)]
            for name, row_scores in scores.items()
        ),
    )
    print_stdout(_LEGEND)
