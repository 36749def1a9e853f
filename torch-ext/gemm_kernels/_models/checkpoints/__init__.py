"""Reads and writes the checkpoints of other libraries, through transformers."""
