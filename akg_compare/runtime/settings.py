"""The environment variables."""

from __future__ import annotations

import os
from pathlib import Path

from akg_compare.errors import OptionError


def cache_folder() -> Path:
    """Return where compiled kernels are kept. Its contents are disposable."""
    return _folder("kernels", "user_cache_path")


def tuning_folder() -> Path:
    """Return where tuning records are kept."""
    return _folder("tuning", "user_data_path")


def _folder(name: str, platform_default: str) -> Path:
    if home := os.environ.get("AKG_COMPARE_HOME"):
        return Path(os.path.expanduser(home), name)
    import platformdirs

    return getattr(platformdirs, platform_default)("akg-compare") / name


def check_thread_setting() -> None:
    """Refuse a thread cap that the pool would ignore."""
    setting = os.environ.get("AKG_COMPARE_NUM_THREADS", "").strip()
    if setting and not (setting.isascii() and setting.isdigit() and int(setting) > 0):
        raise OptionError(
            f"AKG_COMPARE_NUM_THREADS is {setting!r}; set it to a whole number from 1, or unset it"
        )
