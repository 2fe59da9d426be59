"""Lowering for CUDA."""
