"""Readers of tensor files. They list tensors from the headers and hand out data in blocks."""
