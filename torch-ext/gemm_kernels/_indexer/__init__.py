"""Scoring keys for sparse attention."""
