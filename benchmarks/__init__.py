"""Races the package against its peers. Run `python -m benchmarks --help`."""
