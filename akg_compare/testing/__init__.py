"""Stand-ins for the assertions of `torch.testing` and `numpy.testing`, with the same verdicts."""

import pkgutil
from typing import Any

import numpy as np

from akg_compare import stored
from akg_compare.forks import no_fork
from akg_compare.testing.like_numpy import assert_allclose, assert_array_equal
from akg_compare.testing.like_torch import assert_close

__all__ = ["assert_allclose", "assert_array_equal", "assert_close"]
stored.publish(__name__, map(globals().get, __all__))

_OF_TORCH = ("make_tensor", "FileCheck")


def __getattr__(name: str) -> Any:
    """Give the originals' other names, so that this module can be imported in place of either."""
    with no_fork:
        if name in _OF_TORCH:
            return pkgutil.resolve_name(f"torch.testing:{name}")
        if not name.startswith("_") and hasattr(np.testing, name):
            return getattr(np.testing, name)
    raise AttributeError(f"neither {__name__} nor numpy.testing has {name!r}")
