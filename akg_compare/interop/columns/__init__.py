"""Operands that carry more than numbers: nulls, times, units, labels or text."""
