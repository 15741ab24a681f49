"""CPL: Gaussian-based contrastive proposal learning (Zheng et al., CVPR 2022)."""

from selftrain_backbones.cpl.backbone import CPL
from selftrain_backbones.cpl.settings import CPLSettings

__all__ = ["CPL", "CPLSettings"]
