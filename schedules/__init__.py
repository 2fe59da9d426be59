"""Per-target schedules. `schedule` is public; `cpu.py` and `cuda.py` serve our own kernels."""

from akg_compare.schedules.general import schedule

__all__ = ["schedule"]
