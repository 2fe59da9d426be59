"""Per-target schedules. `cpu.py` and `cuda.py` hold the rules; `schedule` is public."""

import pkgutil
from typing import TYPE_CHECKING

__all__ = ["schedule"]

if TYPE_CHECKING:
    from akg_compare.compiler.user_te.functions import schedule
else:

    def __getattr__(name):
        # The compiler imports the rules, so this cannot import it first.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = pkgutil.resolve_name(f"akg_compare.compiler.user_te.functions:{name}")
        globals()[name], found.__module__ = found, __name__
        return found
