"""Searching a corpus of videos for the moments that a sentence describes."""
