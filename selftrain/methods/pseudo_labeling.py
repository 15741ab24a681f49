"""Pseudo-labels and their uncertainty, from Monte Carlo dropout."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from selftrain.core.batch import Batch
from selftrain.core.hooks import HookDispatcher
from selftrain.core.spans import Warp


def to_original_time(spans: Tensor, warp: Warp) -> Tensor:
    """Map spans from a view's time coordinates to the original ones.

    Args:
        spans: (B, ..., 2) fractions of the view.
        warp: The view's `Batch.warp`.

    Returns:
        (B, ..., 2) video fractions, clamped to [0, 1].
    """
    return warp.inverse().crop(spans)[0]


def compute_mean_and_variance(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Aggregate sampled spans into pseudo-labels and their uncertainty, Eq. 2-3.

    Args:
        samples: (D, B, 2) spans from D forward passes or models.

    Returns:
        The (B, 2) mean, and the (B,) population variance var(start) + var(end).
    """
    return samples.mean(dim=0), samples.var(dim=0, correction=0).sum(dim=-1)


def compute_rank_weights(uncertainty: Tensor) -> Tensor:
    """Convert uncertainties to loss weights: one minus the normalized rank.

    Args:
        uncertainty: (N,) values on any scale. Tied values share their mean rank.

    Returns:
        (N,) weights in (0, 1) with mean 0.5. The lowest uncertainty has the highest weight.
    """
    uncertainty = uncertainty.contiguous()
    sorted_uncertainty = uncertainty.sort().values
    left_indices, right_indices = (
        torch.searchsorted(sorted_uncertainty, uncertainty, right=is_right_side)
        for is_right_side in (False, True)
    )
    return 1 - (left_indices + right_indices) / (2 * len(uncertainty))


def enable_dropout(backbone: nn.Module) -> None:
    """Set `backbone` to train mode, and its batch and instance normalization to eval mode."""
    for module in backbone.train().modules():
        if isinstance(module, _NormBase):
            module.eval()


@torch.no_grad()
def predict_with_mc_dropout(model: HookDispatcher, view: Batch, pass_count: int) -> Tensor:
    """Predict pseudo-labels by Monte Carlo dropout, without gradients.

    Args:
        model: The teacher. Its train or eval mode is changed and not restored.
        view: A batch or view of B rows.
        pass_count: The number of forward passes. With 1, dropout is disabled and the variance is 0.

    Returns:
        (B, 3) mean start and end in original time coordinates (Eq. 2), and variance u (Eq. 3).
    """
    model.backbone.eval()
    if pass_count > 1:
        enable_dropout(model.backbone)
    samples = [to_original_time(model.proposals(view).best(), view.warp) for _ in range(pass_count)]
    spans, uncertainty = compute_mean_and_variance(torch.stack(samples))
    return torch.cat([spans, uncertainty[:, None]], dim=1)
