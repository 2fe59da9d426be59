"""Traced values that carry nulls, a time's unit or a quantity's. Each is a rule over plain ones."""
