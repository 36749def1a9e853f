"""Building, checking and shipping the package. Run from the repository's root."""
