"""Searches a kernel's schedule choices with MetaSchedule."""
