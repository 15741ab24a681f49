"""The API of self-training methods."""
