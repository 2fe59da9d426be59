"""The tool that compares tensors, checkpoints and models."""
