"""Decides comparisons of symbolic sizes."""
