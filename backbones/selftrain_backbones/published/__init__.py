"""Importer for checkpoints of the published CPL and CNM implementations."""

from selftrain_backbones.published.importer import import_checkpoint

__all__ = ["import_checkpoint"]
