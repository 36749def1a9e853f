"""What every family shares: calling an op, its errors, and the settings."""
