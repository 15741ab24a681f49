"""Datasets, preprocessing and batching."""
