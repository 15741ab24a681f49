"""The training engine. It names no backbone and no method."""
