"""Decodes with fused kernels and a CUDA graph inside transformers' `generate`."""
