"""Expressions: nodes, the operator and reduction tables, and NumPy's rules."""
