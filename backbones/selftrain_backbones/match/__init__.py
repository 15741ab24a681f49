"""Match: a contrastive clip-sentence backbone that decodes by expected IoU."""

from selftrain_backbones.match.model import Match
from selftrain_backbones.match.settings import MatchSettings

__all__ = ["Match", "MatchSettings"]
