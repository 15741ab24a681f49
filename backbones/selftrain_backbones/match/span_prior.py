"""Learning the prior of the span posterior, and its mixture weight, without timestamps.

Both are held in 8 `prior_parameters`, which are 0 by default: the 6 offsets of
`SpanTable.compute_log_prior`, the log of the contrastive logit scale, and the offset of the mixture
logit.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from selftrain import EagerLBFGS
from selftrain_backbones.match.span_posterior import SpanTable

NEGATIVE_SENTENCE_COUNT = 7  # other sentences on a row's video
_OFFSET_COUNT, _SCALE_INDEX, _MIXTURE_INDEX = 6, 6, 7
_DEFAULT_MIXTURE_WEIGHT = 0.4
_DEFAULT_MIXTURE_LOGIT = math.log(_DEFAULT_MIXTURE_WEIGHT / (1 - _DEFAULT_MIXTURE_WEIGHT))
_EQUAL_WEIGHT_INFORMATION = 0.1  # nats, at which the posterior and the chains have equal weight
_MAX_PARAMETER_MAGNITUDE = 8.0  # in standard deviations of the hyperprior
_MAX_POSTERIOR_ODDS = 20.0
POSTERIOR_ONLY_PARAMETERS = functional.pad(torch.tensor([5.0]), (_MIXTURE_INDEX, 0))


class SpanPrior(nn.Module):
    """The prior parameters that the backbone loss learns, which a teacher's can replace.

    Args:
        learning_rate_scale: The multiplier of `contrastive`, which scales its learning rate.
    """

    teacher_fraction: Tensor

    def __init__(self, learning_rate_scale: float) -> None:
        super().__init__()
        self._learning_rate_scale = learning_rate_scale
        # The mixture weight needs held-out rows, so the backbone's loss does not learn it.
        self.contrastive = nn.Parameter(torch.zeros(_MIXTURE_INDEX))
        self.fitted = nn.Parameter(torch.zeros(_MIXTURE_INDEX + 1))
        self.register_buffer("teacher_fraction", torch.zeros(()))

    def forward(self) -> Tensor:
        """Return the (8,) prior parameters for decoding. Only `fitted` receives their gradient."""
        contrastive = functional.pad(self._learning_rate_scale * self.contrastive.detach(), (0, 1))
        return self.fitted + (1 - self.teacher_fraction) * contrastive

    def compute_loss(self, table: SpanTable, row_count: Tensor) -> Tensor:
        """Return the scalar objective of `fit_prior` on a sample of the `row_count` rows."""
        prior_parameters = self._learning_rate_scale * self.contrastive
        return _compute_contrastive_losses(
            table, prior_parameters
        ).mean() + prior_parameters.square().sum() / (2 * row_count)

    @torch.no_grad()
    def set_teacher_parameters(self, prior_parameters: Tensor, fraction: float) -> None:
        """Interpolate by `fraction` from the contrastive parameters to (8,) `prior_parameters`."""
        self.fitted.copy_(fraction * prior_parameters)
        self.teacher_fraction.fill_(fraction)


def compute_mixture_weight_and_offsets(
    prior_parameters: Tensor, noise_gate: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the posterior's (B, 1) mixture weight and the (6,) offsets of its prior.

    On a clean curve, whose (B, 1) `noise_gate` is 0, only the weight above the default remains.
    The weight also shrinks the offsets: the stronger the curves are, the more the learned prior
    describes whole scenes rather than moments.
    """
    mixture_weight = (prior_parameters[_MIXTURE_INDEX] + _DEFAULT_MIXTURE_LOGIT).sigmoid()
    noise_free_weight = (mixture_weight - _DEFAULT_MIXTURE_WEIGHT).clamp(min=0) / (
        1 - _DEFAULT_MIXTURE_WEIGHT
    )
    return noise_free_weight + noise_gate * (
        mixture_weight - noise_free_weight
    ), mixture_weight * prior_parameters[:_OFFSET_COUNT]


@torch.enable_grad()
def fit_prior(tables: Sequence[SpanTable]) -> Tensor:
    """Return the (8,) prior parameters that minimize the contrastive loss of held-out curves.

    They have a standard normal hyperprior. The odds of the posterior against the chains are
    I₀ / I, with I the information that a curve carries about its sentence: log R less the loss.
    """
    prior_parameters = tables[0].evidence.new_zeros(_MIXTURE_INDEX, requires_grad=True)
    row_count = sum(len(table.evidence) for table in tables)
    optimizer = EagerLBFGS([prior_parameters], max_iter=20, line_search_fn="strong_wolfe")

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        losses = torch.cat(
            [_compute_contrastive_losses(table, prior_parameters) for table in tables]
        )
        objective = (losses.sum() + prior_parameters.square().sum() / 2) / row_count
        objective.backward()
        return objective.detach()

    optimizer.step(compute_objective)  # type: ignore[no-untyped-call]
    information = math.log(1 + NEGATIVE_SENTENCE_COUNT) - float(compute_objective())
    odds = _EQUAL_WEIGHT_INFORMATION / max(
        information, _EQUAL_WEIGHT_INFORMATION / _MAX_POSTERIOR_ODDS
    )
    return functional.pad(
        prior_parameters.detach().cpu(), (0, 1), value=math.log(odds) - _DEFAULT_MIXTURE_LOGIT
    )


def _compute_contrastive_losses(table: SpanTable, prior_parameters: Tensor) -> Tensor:
    """Return (B,) InfoNCE, −log softmax(t·m)[0], of each row's first curve against its others.

    m holds the (B, R) log marginal likelihoods, and t is the logit scale. A row's curves share one
    video, so the prior gains nothing by fitting that video's noise.
    """
    # A line search can overshoot until the exponentials overflow. The clamp prevents that.
    clamped_parameters = prior_parameters.clamp(-_MAX_PARAMETER_MAGNITUDE, _MAX_PARAMETER_MAGNITUDE)
    logits = clamped_parameters[_SCALE_INDEX].exp() * table.compute_log_marginal(
        clamped_parameters[:_OFFSET_COUNT]
    )
    return -logits.log_softmax(dim=1)[:, 0]
