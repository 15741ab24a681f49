"""SQRT: self-improving query reconstruction (Zhong et al., ECAI 2023)."""

from selftrain_backbones.sqrt.backbone import SQRT
from selftrain_backbones.sqrt.settings import SQRTSettings
from selftrain_backbones.sqrt.shared_words import SharedWordOverlap, shared_word_overlap

__all__ = ["SQRT", "SQRTSettings", "SharedWordOverlap", "shared_word_overlap"]
