"""Dense, batched and grouped products, and their gradients."""
