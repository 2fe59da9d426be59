"""Differences between tensors, nested containers of them, and checkpoints."""
