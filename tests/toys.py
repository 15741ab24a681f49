"""A minimal backbone, dataset and trainer for fast tests."""

import multiprocessing
import sys

import attrs
import pytest
import torch
from torch import nn

from selftrain import Grounder, Inputs, Proposals, Recipe, SelfTrainer, compare, spans_from_centres
from selftrain.data.synthetic import create_demo_data
from selftrain.methods.recipe import resolve_recipe
from selftrain.models.serialization import hash_tensors
from selftrain.utils.registry import list_extension_names

RECIPES = list_extension_names("recipe")
SHORT_RUN_SETTINGS = {"student_epochs": 1, "batch_size": 4}

# OpenMP's threads do not survive a fork, and neither do those that autograd starts for a GPU.
torch.set_num_threads(1)
requires_fork = pytest.mark.skipif(
    torch.cuda.is_available() or sys.platform != "linux",
    reason="fork requires Linux, and an empty CUDA_VISIBLE_DEVICES on a machine with a GPU",
)


def run_in_processes(*functions, timeout_seconds=600):
    """Run each function in a forked process, and return the exit codes."""
    processes = [
        multiprocessing.get_context("fork").Process(target=function) for function in functions
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout_seconds)
    for process in processes:
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


class Toy(nn.Module):
    """A minimal backbone with dropout, `loss` and `reconstruction_loss`, to cover every loss."""

    def __init__(self, width=8):
        super().__init__()
        self.width = width

    def arguments(self):
        return {"width": self.width}

    def inputs(self):
        return Inputs(frames=8)

    def build(self, spec):
        self.frames = nn.Linear(spec.feature_width, self.width)
        self.words = nn.Embedding(spec.vocabulary_size, self.width, padding_idx=0)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(self.width, 9))

    def encode_rows(self, batch):
        return (
            self.frames(batch.frames).mean(dim=1) + self.words(batch.word_ids).sum(dim=1)
        ).tanh()

    def proposals(self, batch):
        centers, widths, scores = self.head(self.encode_rows(batch)).float().chunk(3, dim=1)
        return Proposals(spans_from_centres(centers.sigmoid(), widths.sigmoid()), scores)

    def loss(self, batch, proposals, progress):
        return {"toy": proposals.scores.square().mean() + proposals.spans.mean()}

    def reconstruction_loss(self, batch, spans, hidden):
        return (spans - self.encode_rows(batch)[:, None, :2]).square().sum(dim=-1) * hidden.sum(
            1, True
        )


class EventRecorder:
    """Records every event, and calls `on_step` with the one-based number of each step."""

    def __init__(self, on_step=None):
        self.events, self.on_step = [], on_step

    def on_event(self, event):
        self.events.append(event)
        if event.kind == "step" and self.on_step:
            self.on_step(len(self.get_events("step")))

    def get_events(self, kind):
        return [event.values for event in self.events if event.kind == kind]


class BatchRecorder:
    """Records every batch that is passed to the `loss` hook."""

    def __init__(self):
        self.batches = []

    def loss(self, batch):
        self.batches.append(batch)


class WidthLossPlugin:
    def loss(self, proposals):
        return {"width": proposals.spans.diff().mean()}


def create_toy_data(seed=0):
    """Return 12 unlabeled training rows and 6 labeled test rows."""
    return create_demo_data(seed, train_videos=6, test_videos=3)


_TRAIN, _TEST = create_toy_data()


def create_trainer(backbone=Toy, **options):
    """Return a trainer for three epochs (backbone, student, teacher) of three steps on toy data."""
    settings = SHORT_RUN_SETTINGS.copy()
    if isinstance(resolve_recipe(options.get("recipe", "paper")), Recipe):
        settings["passes"] = 2
    settings |= options.pop("settings", {})
    default_options = {"recipe": "paper", "epochs": 1, "rounds": 1, "quiet": True, "device": "cpu"}
    return SelfTrainer(backbone, settings=settings, **default_options | options)


def fit_toy_model(data=None, validation=None, **options):
    return create_trainer(**options).fit(create_toy_data()[0] if data is None else data, validation)


def run_comparison(output_directory, train=_TRAIN, test=_TEST, *, allow_failures=False, **options):
    """Return a short comparison on toy data. `settings` are added to `SHORT_RUN_SETTINGS`."""
    defaults = {"backbones": [Toy], "recipes": ["backbone"], "seeds": 1, "epochs": 1, "rounds": 1}
    options["settings"] = SHORT_RUN_SETTINGS | options.get("settings", {})
    comparison = compare(
        train, test, output_directory, quiet=True, device="cpu", **defaults | options
    )
    assert allow_failures or not comparison.failures, comparison.failures
    return comparison


def label_with_predictions(model, data):
    """Return `data`, labeled so that `model` has an mIoU of 100."""
    moments = [prediction.moments[0] for prediction in model.predict_dataset(data)]
    return data.replace_rows(
        attrs.evolve(row, windows=((moment.start, moment.end),))
        for row, moment in zip(data.annotations.rows, moments, strict=True)
    )


def are_state_dicts_equal(first_state, second_state):
    return first_state.keys() == second_state.keys() and all(
        torch.equal(first_state[name], second_state[name]) for name in first_state
    )


def has_equal_weights(first_model: Grounder, second_model: Grounder):
    return are_state_dicts_equal(
        first_model.backbone.state_dict(), second_model.backbone.state_dict()
    )


def hash_weights(model):
    return hash_tensors(model.backbone.state_dict())
