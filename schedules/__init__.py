"""Per-target schedules."""

from akg_compare.schedules import cpu

_BY_KIND = {"cpu": cpu}
