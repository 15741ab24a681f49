"""Write the files of the current format: python -m tests.formats.make

Run it once, for a new format. Files of a format that has been released must not be regenerated.
"""

import shutil
import signal
import tempfile
from pathlib import Path

from selftrain import GroundingDataset, SelfTrainer, write_predictions
from selftrain.data.synthetic import write_demo_data
from selftrain.models.serialization import FORMAT_VERSION

BACKBONE_SETTINGS = {
    "match": {"width": 8},
    "cpl": {"width": 8, "word_width": 8, "heads": 2, "video_layers": 1, "text_layers": 1},
}
INTERRUPT_STEP = 8  # in the teacher's epoch, when the checkpoint has every kind of state


class Stopper:
    """Counts steps, and raises SIGINT after `interrupt_step`.

    The released checkpoints record the name of this class, so it cannot change.
    """

    def __init__(self, interrupt_step=None):
        self.step_count, self.interrupt_step = 0, interrupt_step

    def on_event(self, event):
        self.step_count += event.kind == "step"
        if event.kind == "step" and self.step_count == self.interrupt_step:
            signal.raise_signal(signal.SIGINT)


def open_split(directory, split):
    return GroundingDataset(directory / f"{split}.jsonl", directory / "features.h5")


def train_model(directory, backbone, interrupter, output_directory=None):
    """Train for nine steps on the demo data."""
    trainer = SelfTrainer(
        backbone,
        recipe="paper",
        epochs=1,
        rounds=1,
        batch_size=4,
        settings={"student_epochs": 1, **BACKBONE_SETTINGS[backbone]},
        plugins=[interrupter],
        out=output_directory,
        resume=output_directory is not None,
        device="cpu",
        quiet=True,
    )
    return trainer.fit(open_split(directory, "train"))


def main():
    directory = Path(__file__).with_name(str(FORMAT_VERSION))
    write_demo_data(directory, train_videos=6, test_videos=2)
    for backbone in BACKBONE_SETTINGS:
        model = train_model(directory, backbone, Stopper())
        model.save(directory / backbone)
        predictions = model.predict_dataset(open_split(directory, "test"), top=1)
        write_predictions(directory / f"{backbone}.jsonl", predictions)
    with tempfile.TemporaryDirectory() as output_directory:
        try:
            train_model(directory, "match", Stopper(INTERRUPT_STEP), output_directory)
        except KeyboardInterrupt:
            shutil.copy(Path(output_directory, "checkpoint.safetensors"), directory)


if __name__ == "__main__":
    main()
