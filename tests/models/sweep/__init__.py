"""Converts, saves and reloads each architecture of transformers at a tiny size."""
