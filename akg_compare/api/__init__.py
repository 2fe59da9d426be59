"""The public operators, with their examples."""
