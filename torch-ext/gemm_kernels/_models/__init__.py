"""Whole models: FP8 modules, putting them in place, and the libraries around them."""
