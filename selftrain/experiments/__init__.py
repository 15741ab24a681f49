"""Comparisons of backbones and methods, and their reports."""
