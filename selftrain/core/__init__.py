"""The backbone API."""
