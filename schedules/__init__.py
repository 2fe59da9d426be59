"""Per-target schedules. `cpu.py` and `cuda.py` hold the rules; `schedule` is public."""

from akg_compare.schedules.user_functions import schedule

__all__ = ["schedule"]
