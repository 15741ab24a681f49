"""CNM: contrastive negative sample mining (Zheng et al., AAAI 2022)."""

from selftrain_backbones.cnm.backbone import CNM
from selftrain_backbones.cnm.settings import CNMSettings

__all__ = ["CNM", "CNMSettings"]
