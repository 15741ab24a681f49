"""Constructing, saving and running trained models."""
