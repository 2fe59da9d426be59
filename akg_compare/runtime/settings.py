"""The environment variables."""

import os
from pathlib import Path

from akg_compare.errors import OptionError
from akg_compare.forks import no_fork

CACHE_MEGABYTES = 256


def cache_folder() -> Path:
    """Return where compiled kernels are kept. Its contents are disposable."""
    return _folder("kernels", "user_cache_dir")


def tuning_folder() -> Path:
    """Return where tuning records are kept."""
    return _folder("tuning", "user_data_dir")


def cache_bytes() -> int:
    """Return the bound of the kernel cache."""
    return (whole_number("AKG_COMPARE_CACHE_MB") or CACHE_MEGABYTES) * 10**6


def whole_number(name: str, least: int = 1) -> int | None:
    """Return a setting that counts something, or None if it is not set."""
    setting = os.environ.get(name, "").strip()
    if setting and not (setting.isascii() and setting.isdigit() and int(setting) >= least):
        fix = f"set it to a whole number from {least}, or unset it"
        raise OptionError(f"{name} is {setting!r}; {fix}")
    return int(setting) if setting else None


def _folder(name: str, platform_default: str) -> Path:
    try:
        if not (home := os.environ.get("AKG_COMPARE_HOME")):
            with no_fork:
                import platformdirs
            home = getattr(platformdirs, platform_default)("akg-compare")
        return Path(home, name).expanduser()
    except RuntimeError:
        raise OptionError("there is no home folder; set AKG_COMPARE_HOME to a folder") from None
