"""Turns a scheduled nest into flat TIR, for each target."""
