"""Everything that needs TVM: TE operators, element rules, building and proving."""

import sys

from akg_compare.errors import TargetError

_callers_hook = sys.excepthook
try:
    import tvm  # noqa: F401
except ModuleNotFoundError as missing:
    raise TargetError(
        f"this call needs the compiler, and {missing.name!r} is not installed; "
        "run `pip install .` in a checkout of akg-compare"
    ) from missing
finally:
    # Importing TVM installs a hook that kills child processes on any uncaught exception.
    sys.excepthook = _callers_hook
