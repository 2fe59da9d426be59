"""The CPU target: `schedule` arranges a kernel's loops and `lower` turns them into a function."""

from akg_compare.schedules.cpu.lowering import lower
from akg_compare.schedules.cpu.tiling import schedule

__all__ = ["lower", "schedule"]
