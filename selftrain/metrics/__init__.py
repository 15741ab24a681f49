"""Metrics and scoring. They do not import torch."""
