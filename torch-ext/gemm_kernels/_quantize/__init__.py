"""Weight formats, casts to them, and the norms and gates that are fused with a cast."""
