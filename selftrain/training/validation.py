"""Evaluating a model between epochs: span widths, collapse, and the best validation score."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import nn

from selftrain.core.backbone import Proposals, validate_proposals
from selftrain.core.batch import Batch
from selftrain.core.hooks import HookDispatcher
from selftrain.core.spans import span_widths
from selftrain.data.batching import Batcher
from selftrain.data.dataset import GroundingDataset
from selftrain.data.samplers import EpochBatchSampler
from selftrain.errors import InputError
from selftrain.io.predictions import Moment, Prediction
from selftrain.io.text_files import pluralize_count
from selftrain.metrics.scoring import score
from selftrain.models.grounder import Grounder
from selftrain.training.distributed import DistributedContext
from selftrain.training.run_record import DEFAULT_METRIC, BestEpoch
from selftrain.training.stopping import count_epochs_without_improvement
from selftrain.utils.config import format_choices

_PROBED_ROW_COUNT = 32
INPUT_MODEL_LABEL = "the model as given"  # the input model's label, stored as best_epoch
COLLAPSE_STD_THRESHOLD = 0.005  # standard deviation of the spans, in video fractions


@torch.no_grad()
def compute_valid_proposals(model: HookDispatcher, batch: Batch) -> Proposals:
    """Return the proposals in eval mode. Raise PluginError if they violate the contract."""
    model.backbone.eval()
    proposals = model.proposals(batch)
    validate_proposals(proposals, len(batch))
    return proposals


def compute_span_statistics(
    model: HookDispatcher, batcher: Batcher, sampler: EpochBatchSampler
) -> dict[str, Any]:
    """Return the log's width statistics and collapse flag, from a fixed sample's best spans."""
    row_count = len(batcher.metadata)
    rows = np.linspace(0, row_count - 1, min(row_count, _PROBED_ROW_COUNT)).astype(int).tolist()
    row_lists = [
        list(batch_rows) for batch_rows in itertools.batched(rows, sampler.batch_size, strict=False)
    ]
    batches = batcher.iterate_batches(
        [(batch_rows, "probe") for batch_rows in sampler.split_overpadded_batches(row_lists)]
    )
    spans = torch.cat([compute_valid_proposals(model, batch).best() for batch in batches])
    widths, max_endpoint_std = span_widths(spans), float(spans.std(dim=0, correction=0).max())
    return {
        "width": float(widths.mean()),
        "width_deviation": float(widths.std(correction=0)),
        "collapsed": len(rows) > 1 and max_endpoint_std < COLLAPSE_STD_THRESHOLD,
    }


def has_only_zero_losses(
    history: Sequence[Mapping[str, Any]], *, ignore_teacher: bool = False
) -> bool:
    """Whether the log has losses and all are 0, as contrastive ones are without negatives."""
    terms = (term for entry in history for term in entry["losses"].items())
    return {
        value for name, value in terms if not (ignore_teacher and name.startswith("self/"))
    } == {0}


def get_training_warning(history: Sequence[Mapping[str, Any]]) -> str | None:
    """Return a warning about a problem that first appears in the last epoch."""
    *earlier_entries, entry = history
    if not earlier_entries and has_only_zero_losses(history):
        return (
            f"Every loss was 0 in {entry['label']}, so the model learned nothing. A contrastive "
            "loss needs at least two videos."
        )
    if entry.get("collapsed") and not (earlier_entries and earlier_entries[-1].get("collapsed")):
        return (
            f"After {entry['label']} the model has collapsed: it predicts the same span for every "
            "input. Try a lower learning rate or another seed."
        )
    return None


def validate_windows(dataset: GroundingDataset) -> None:
    """Raise if every model would score 0 on `dataset`, so that it cannot select an epoch."""
    for row, duration in zip(dataset.annotations.rows, dataset.durations(), strict=True):
        if any(max(start, 0) < min(end, duration) for start, end in row.windows or ()):
            return
    raise InputError(
        f"{dataset.annotations.name} cannot select an epoch: every window has zero length or lies "
        "outside its video, so every model scores 0. Provide windows with start < end in "
        "seconds, or omit --val."
    )


def validate_selection_metric(metric: str) -> None:
    """Raise unless `metric` is one that validation computes."""
    row = {"qid": 0, "vid": "video", "query": "sentence", "relevant_windows": [[0, 1]]}
    metric_names = score([Prediction(0, "video", "sentence", [Moment(0, 1, 0)])], [row]).values
    if metric not in list(metric_names):
        raise InputError(
            f"There is no selection_metric {metric!r}. {format_choices(metric, metric_names)}"
        )


@attrs.define(eq=False)
class EpochValidator:
    """Selects the best epoch on labeled rows, which are never used in a loss."""

    dataset: GroundingDataset
    batcher: Batcher
    distributed: DistributedContext
    metric: str = DEFAULT_METRIC
    early_stopping_epochs: int | None = None
    is_ordered: bool = False
    best_epoch: BestEpoch | None = None

    def __attrs_post_init__(self) -> None:
        validate_windows(self.dataset)

    def evaluate_candidate(self, backbone: nn.Module, label: str) -> dict[str, float]:
        """Score the model, and keep it if it is the best.

        A tie keeps the later model: a small validation set saturates before training converges.
        """
        # A copy, so that scoring cannot change the state of the model in training.
        model = Grounder(copy.deepcopy(backbone), self.batcher.preparation)
        scores = self.compute_scores(model)
        if self.best_epoch is None or scores[self.metric] >= self.best_epoch.scores[self.metric]:
            self.best_epoch = BestEpoch(label, scores, model.backbone.state_dict())
        return scores

    def describe_plateau(self, history: Sequence[Mapping[str, Any]]) -> str | None:
        """Return the reason to stop after `early_stopping_epochs` without improvement, or None."""
        epoch_count = count_epochs_without_improvement(history, self.metric)
        if self.early_stopping_epochs is None or epoch_count < self.early_stopping_epochs:
            return None
        return (
            f"validation {self.metric} has not improved for {pluralize_count(epoch_count, 'epoch')}"
        )

    def compute_scores(self, model: Grounder) -> dict[str, float]:
        """Score `model` on all rows. Every process must call it, and predicts its own shard."""
        annotations = self.dataset.annotations
        # By video, so that each is read once and its sentences can be decoded jointly.
        videos = list(dict.fromkeys(row.video for row in annotations.rows))
        shard_videos = set(self.distributed.shard_items(videos))
        dataset = self.dataset.replace_rows(
            row for row in annotations.rows if row.video in shard_videos
        )
        shard_predictions = (
            model.predict_dataset(dataset, ordered=self.is_ordered) if shard_videos else []
        )
        predictions = [
            prediction
            for rank_predictions in self.distributed.gather(shard_predictions)
            for prediction in rank_predictions
        ]
        return dict(score(predictions, annotations).values)
