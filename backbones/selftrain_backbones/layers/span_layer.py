"""The head that predicts proposal centers and widths."""

import torch
from torch import Tensor, nn

from selftrain_backbones.layers.masks import compute_frame_times

# Standard deviation of each proposal's attention prior, as a fraction of the video.
_PRIOR_STD = 0.25


def apply_in_float32(layer: nn.Module, states: Tensor) -> Tensor:
    """Apply a module with autocast disabled, since bfloat16 is too coarse for timestamps.

    Args:
        layer: A module with float32 parameters.
        states: Its input, in any floating-point dtype.

    Returns:
        `layer(states.float())`.
    """
    with torch.autocast(states.device.type, enabled=False):
        output: Tensor = layer(states.float())
    return output


def compute_bin_centers(count: int, like: Tensor) -> Tensor:
    """Return the centers of equal bins of [0, 1].

    Args:
        count: Number of bins.
        like: A tensor on the target device.

    Returns:
        (count,) values (i + 0.5) / count.
    """
    return (torch.arange(count, device=like.device) + 0.5) / count


class SpanLayer(nn.Linear):
    """A linear head that predicts the centers and widths of K proposals.

    Args:
        width: Hidden dimension d.
        proposals: Number of proposals K.
        by_content: If False, regress both values from the last state, as published. If True, each
            proposal attends over the frames: its center is the attention-weighted mean time, and
            its width comes from the attended states. This generalizes across positions, which
            regression has to learn one at a time.
    """

    def __init__(self, width: int, proposals: int, *, by_content: bool) -> None:
        super().__init__(width, 2 * proposals)
        self.by_content = by_content

    def predict_centers_and_widths(
        self, states: Tensor, prior: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Predict the proposals in float32.

        Args:
            states: (B, T, d) encoded frames. Without `by_content`, only the last is used.
            prior: (B, T, K) logits added to the attention of `by_content`. The default is one
                Gaussian per proposal, evenly spaced over the video.

        Returns:
            (B, K) centers and (B, K) widths, as fractions of the video in [0, 1].
        """
        logits = apply_in_float32(self, states if self.by_content else states[:, -1:])
        center_logits, width_logits = logits.unflatten(-1, (-1, 2)).unbind(dim=-1)
        if not self.by_content:
            return center_logits[:, 0].sigmoid(), width_logits[:, 0].sigmoid()
        _, frame_count, proposal_count = center_logits.shape
        times = compute_frame_times(frame_count, states)[:, None]
        if prior is None:
            prior = (
                -((times - compute_bin_centers(proposal_count, states)) / _PRIOR_STD).square() / 2
            )
        attention = (center_logits + prior).softmax(dim=1)
        return (attention * times).sum(dim=1), (attention * width_logits).sum(dim=1).sigmoid()
