"""Errors, dtypes, shapes and expression nodes. Nothing here imports TVM."""
