"""The self-training paper's three augmentations: V, M and D."""

from selftrain_plugins.augmentations.frames import MaskFrames, StretchAndShift
from selftrain_plugins.augmentations.words import DropWords

__all__ = ["DropWords", "MaskFrames", "StretchAndShift"]
