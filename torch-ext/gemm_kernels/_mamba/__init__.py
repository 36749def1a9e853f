"""State-space layers: Mamba and Mamba-2."""
