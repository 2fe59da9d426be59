"""The CUDA target: `schedule` binds a kernel's loops and `lower` turns them into a kernel."""

from akg_compare.schedules.cuda.binding import schedule
from akg_compare.schedules.cuda.lowering import lower

__all__ = ["lower", "schedule"]
