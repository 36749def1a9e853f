"""The measured figures of the docs, from the recorded results: `python -m benchmarks.tables`."""
