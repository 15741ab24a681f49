"""The backbone under test, built as a run would build it, and its test batches."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from selftrain.core.backbone import Progress, Proposals
from selftrain.core.batch import Batch
from selftrain.core.hooks import HookDispatcher
from selftrain.core.spans import gather_spans, rank_spans
from selftrain.data.synthetic import create_demo_data
from selftrain.models.grounder import Grounder
from selftrain.training.data_module import BuiltModel, build_model, load_training_data
from selftrain.training.distributed import DistributedContext
from selftrain.training.run_config import create_backbone
from selftrain.training.trainer import SelfTrainer

CPU = torch.device("cpu")
SHORT_RUN_EPOCH_COUNT = 2
_VIDEO_COUNT = 6
_ROW_COUNT = 12
_COMPARED_PROPOSAL_COUNT = 5  # top-scoring proposals per row
_TOLERANCE = 1e-4


class CheckNotApplicable(Exception):
    """A check does not apply to this backbone. The message is the reason."""


@contextlib.contextmanager
def add_error_note(note: str) -> Iterator[None]:
    """Attach `note`, a test case or a likely fix, to any exception raised in the block."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


class BackboneFixture:
    """The state that the checks share.

    Attributes:
        unbuilt_backbone: The backbone as provided, before `build`.
        data: The rows that it is built on: the demo data, unless `has_custom_data`.
    """

    def __init__(self, backbone: Any, data: Any) -> None:
        self.unbuilt_backbone = create_backbone(backbone, None, {})
        self.has_custom_data = data is not None
        self.data = (
            data
            if self.has_custom_data
            else create_demo_data(train_videos=_VIDEO_COUNT, test_videos=1)[0]
        )
        self.distributed = DistributedContext.join(CPU)
        self._training_data = load_training_data(self.data, None, CPU, None, None, 0)
        self._trained_models: dict[int, Grounder] = {}

    def train_model(self, epochs: int) -> Grounder:
        """Return the cached model after `epochs` of pretraining on the custom or demo data."""
        if epochs not in self._trained_models:
            trainer = SelfTrainer(
                self.unbuilt_backbone, recipe="backbone", epochs=epochs, device=CPU, quiet=True
            )
            self._trained_models[epochs] = trainer.fit(
                self.data if self.has_custom_data else create_demo_data()[0]
            )
        return self._trained_models[epochs]

    def create_backbone(self) -> nn.Module:
        """Return a new copy of `unbuilt_backbone`."""
        return create_backbone(self.unbuilt_backbone, None, {})

    @functools.cached_property
    def _dispatcher_and_built_model(self) -> tuple[HookDispatcher, BuiltModel]:
        model = HookDispatcher(self.create_backbone())
        return model, build_model(model.backbone, self._training_data, {}, 0, self.distributed)

    @property
    def model(self) -> HookDispatcher:
        return self._dispatcher_and_built_model[0]

    @property
    def built_model(self) -> BuiltModel:
        return self._dispatcher_and_built_model[1]

    def create_batch(self, rows: Sequence[int] | None = None) -> Batch:
        """Return a new batch of the row indices `rows`, by default the first `_ROW_COUNT`."""
        batcher = self.built_model.batcher
        return batcher[rows or range(min(len(batcher.metadata), _ROW_COUNT)), "conformance"]

    def begin_phase(self, phase_index: int) -> Progress:
        """Begin a phase, as the training loop does."""
        phase = self.model.phases()[phase_index]
        self.model.backbone.eval()
        with torch.no_grad():
            self.model.hook.begin_phase(phase=phase.name, batches=[self.create_batch()])
        return Progress(phase.name)


@torch.no_grad()
def predict_proposals(model: HookDispatcher, batch: Batch) -> Proposals:
    """Return the proposals for `batch` in eval mode, without gradients."""
    model.backbone.eval()
    return model.proposals(batch)


def are_proposals_close(first: Proposals, second: Proposals, rows: slice = slice(None)) -> bool:
    """Return whether `first` equals the `rows` of `second`, up to rounding and ties."""
    spans, scores = second.spans[rows], second.scores[rows].float()
    ranked_indices = rank_spans(first.spans, first.scores, top=_COMPARED_PROPOSAL_COUNT, nms=None)
    ranked_indices = ranked_indices.where(ranked_indices >= 0, ranked_indices[:, :1])
    top_spans = gather_spans(first.spans, ranked_indices)
    top_scores = first.scores.gather(1, ranked_indices).float()
    is_close = functools.partial(torch.isclose, rtol=_TOLERANCE, atol=_TOLERANCE)
    matches = is_close(top_spans[:, :, None], spans[:, None]).all(dim=3)
    matches &= is_close(top_scores[:, :, None], scores[:, None])
    return bool(matches.any(dim=2).all() and is_close(top_scores[:, 0], scores.amax(dim=1)).all())
