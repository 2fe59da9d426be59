"""Lowering for LLVM."""
