"""Per-target schedules. `schedule` is public; `cpu` and `cuda` serve our own kernels."""

from akg_compare.schedules.general import schedule

__all__ = ["schedule"]
