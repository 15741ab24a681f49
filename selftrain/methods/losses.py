"""Losses that methods share. Equations are those of Huang, Yang and Sato (CVPR 2023)."""

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from selftrain.core.backbone import Progress, Proposals, Update
from selftrain.core.batch import Batch
from selftrain.core.hooks import HookDispatcher
from selftrain.core.spans import MIN_VISIBLE_FRACTION, Warp

# Scalar loss terms by name. A term that requires no gradient is only logged.
type LossTerms = dict[str, Tensor]
# The loss of one batch, called once per `Update`.
type LossFn = Callable[[Update], LossTerms]


@attrs.frozen(eq=False)
class BackboneLossFn:
    """The result of `create_backbone_loss_fn`, with its arguments as attributes."""

    model: HookDispatcher
    view: Batch
    progress: Progress
    compute_extra_terms: Callable[[Update, Proposals], LossTerms] | None

    def __call__(self, update: Update) -> LossTerms:
        proposals = self.model.proposals(self.view)
        progress = attrs.evolve(self.progress, update=update.name)
        terms = self.model.loss(self.view, proposals, progress)
        if self.compute_extra_terms is None:
            return terms
        extra_terms = self.compute_extra_terms(update, proposals)
        return terms | {name: terms.get(name, 0) + term for name, term in extra_terms.items()}


def create_backbone_loss_fn(
    model: HookDispatcher,
    view: Batch,
    progress: Progress,
    compute_extra_terms: Callable[[Update, Proposals], LossTerms] | None = None,
) -> LossFn:
    """Create a loss function that computes the backbone loss, L_init.

    Args:
        model: The model in training.
        view: The batch or view for the forward pass.
        progress: The position in training. Its `update` is replaced by each update's name.
        compute_extra_terms: A function from the update and the same pass's proposals to additional
            scalar terms.

    Returns:
        A function from an `Update` to loss terms. Terms of equal name are summed.
    """
    return BackboneLossFn(model, view, progress, compute_extra_terms)


def compute_span_distance(proposals: Proposals, target: Tensor) -> Tensor:
    """Compute the weighted L1 distance Σ_k weights_k · |span_k − target|.

    Args:
        proposals: K proposals per row. Without `weights`, only the best span counts.
        target: (B, 2) spans in the time coordinates of `proposals`.

    Returns:
        (B,) distances in video fractions, summed over start and end.
    """
    if proposals.weights is None:
        return (proposals.best() - target).abs().sum(dim=-1)
    return (proposals.weights * (proposals.spans - target[:, None]).abs().sum(dim=-1)).sum(dim=1)


def compute_consistency_loss(
    proposals_and_warps: Sequence[tuple[Proposals, Warp]], target_spans: Tensor, row_weights: Tensor
) -> Tensor:
    """Eq. 4: L_s = w/k · Σ_i |T_i(p_t) − p_s,i|, averaged over the batch.

    Args:
        proposals_and_warps: The student's proposals on each of k views, with the view's warp T_i.
        target_spans: (B, 2) p_t in original time coordinates. It receives no gradient.
        row_weights: (B,) w. It receives no gradient.

    Returns:
        A scalar. A target with less than `MIN_VISIBLE_FRACTION` inside a view contributes 0.
    """
    losses = []
    for proposals, warp in proposals_and_warps:
        target, visible_fraction = warp.crop(target_spans.detach())
        distance = compute_span_distance(proposals, target)
        losses.append(distance * (visible_fraction >= MIN_VISIBLE_FRACTION))
    return (row_weights.detach() * torch.stack(losses)).mean()
