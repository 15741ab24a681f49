"""Unoptimized implementations of the published computations, used as speed baselines."""
