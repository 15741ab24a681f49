"""Video augmentations."""

import attrs
import torch

from selftrain import Batch, Strength, Warp


class StretchAndShift:
    """View V: stretch time, then crop to the original length at a random offset."""

    def augment(self, batch: Batch, strength: Strength, generator: torch.Generator) -> Batch:
        """Warp each row's time axis, and record the transform in `Batch.warp`.

        Args:
            batch: The rows to augment, which are not modified.
            strength: The scale is uniform in [1, stretch], and the crop's start in [-shift, shift],
                as a fraction of the video.
            generator: A CPU random number generator.

        Returns:
            The augmented batch, or `batch` itself if the augmentation is disabled.
        """
        if strength.stretch == 1 and strength.shift == 0:
            return batch
        uniform_samples = torch.rand(2, len(batch), generator=generator)
        uniform_samples = uniform_samples.to(batch.frames.device, non_blocking=True)
        scale = 1 + (strength.stretch - 1) * uniform_samples[0]
        start = strength.shift * (2 * uniform_samples[1] - 1)
        return batch.warped(Warp(scale, -start * scale))


class MaskFrames:
    """View M: set a random fraction of each video's frames to zero."""

    def augment(self, batch: Batch, strength: Strength, generator: torch.Generator) -> Batch:
        """Zero randomly selected frames. `Batch.frame_mask` is unchanged.

        Args:
            batch: The rows to augment, which are not modified.
            strength: `mask` is the fraction of each row's unpadded frames to zero.
            generator: A CPU random number generator.

        Returns:
            The augmented batch, or `batch` itself if the augmentation is disabled.
        """
        if strength.mask == 0:
            return batch
        frame_mask = batch.frame_mask
        sort_keys = torch.rand(frame_mask.shape, generator=generator).to(
            frame_mask.device, non_blocking=True
        )
        ranks = sort_keys.masked_fill(~frame_mask, 2).argsort(dim=1).argsort(dim=1)
        keep_mask = ranks >= (strength.mask * frame_mask.sum(dim=1, keepdim=True)).round()
        return attrs.evolve(batch, frames=batch.frames * keep_mask[..., None])
