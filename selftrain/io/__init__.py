"""Readers and writers of users' files. They do not import torch."""
