"""Compiled kernels: their libraries, headers and folders."""
