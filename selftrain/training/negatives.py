"""Rejecting batches from which a contrastive loss cannot learn, because they have no negatives."""

import copy
from collections.abc import Sequence

import attrs
import numpy as np
import torch

from selftrain.core.hooks import HookDispatcher
from selftrain.errors import InputError
from selftrain.methods.losses import create_backbone_loss_fn
from selftrain.training.data_module import BuiltModel
from selftrain.training.epochs import Epoch
from selftrain.utils.rng import fork_seeded_rng


def validate_negatives(model: BuiltModel, epoch: Epoch, row_lists: Sequence[Sequence[int]]) -> None:
    """Raise if the backbone's loss needs several videos in a batch, and no batch has them.

    No batch size helps a dataset of one video. Its model is marked as untrained instead.

    Args:
        row_lists: The row indices of this process's batches in the first epoch of a phase.
    """
    distributed, metadata = model.distributed, model.data.metadata
    has_negatives = any(len(set(metadata.videos[list(rows)])) > 1 for rows in row_lists)
    if distributed.reduce_any(has_negatives) or len(metadata.video_ids) == 1:
        return
    probe_model = HookDispatcher(copy.deepcopy(model.backbone).train())

    def has_gradient(rows: Sequence[int]) -> bool:
        batch = model.batcher[rows, "negatives"]
        loss_fn = create_backbone_loss_fn(
            probe_model, batch, attrs.evolve(epoch.progress, fraction=1.0)
        )
        probe_model.backbone.zero_grad()
        with fork_seeded_rng("negatives", device=model.data.device):
            for update in probe_model.phases()[epoch.phase_index].updates:
                total_loss = sum(loss_fn(update).values())
                if isinstance(total_loss, torch.Tensor) and total_loss.requires_grad:
                    total_loss.backward()
        gradients = (
            parameter.grad
            for parameter in probe_model.backbone.parameters()
            if parameter.grad is not None
        )
        return any(gradient.to_dense().any() for gradient in gradients)

    if distributed.reduce_any(any(map(has_gradient, row_lists))):
        return
    # A backbone whose loss never has a gradient learns from its teacher, at any batch size.
    if has_gradient(np.unique(metadata.videos, return_index=True)[1][:8].tolist()):
        raise InputError(
            f"{type(probe_model.backbone).__name__} would learn nothing: its loss has no gradient "
            "unless a batch has at least two videos, and no batch does "
            f"(batch_size={model.sampler.batch_size}). Increase --batch-size (the DataLoader's "
            "batch_size), or use a sampler that mixes videos."
        )
