"""Runs a function that cannot be traced whole: its Python as it is, and its array steps fused."""
