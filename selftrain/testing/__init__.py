"""Conformance checks: `check_backbone` reports contract violations and how to fix them."""

from selftrain.testing.conformance import Conformance, check_backbone

__all__ = ["Conformance", "check_backbone"]
