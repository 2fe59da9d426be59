"""Routes a call by the kinds of its operands."""
