"""Weights that are stored with scales."""
