"""From a program and its operands' layouts to a list of commands."""
