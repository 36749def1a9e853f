"""Tokens per second through transformers' decoder layers: `python -m benchmarks.models`."""
