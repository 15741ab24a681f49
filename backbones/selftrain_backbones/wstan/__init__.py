"""WSTAN: Wang et al., "Weakly Supervised Temporal Adjacent Network for Language Grounding"."""

from selftrain_backbones.wstan.backbone import WSTAN
from selftrain_backbones.wstan.settings import WSTANSettings

__all__ = ["WSTAN", "WSTANSettings"]
