"""Searches a kernel's schedule choices, by timing candidates."""
