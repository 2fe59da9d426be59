"""Lowers the search for the keys at some ranks, for the CPU."""
