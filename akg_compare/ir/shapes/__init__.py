"""Sizes, specs and the mappings between axes."""
