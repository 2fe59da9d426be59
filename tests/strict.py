"""The decorator for tests of the tracer and of kernels."""

from akg_compare import Fused
from akg_compare import fuse as _fuse


def fuse(function):
    """Refuses where the default would run the plain function, and so test no kernel."""
    return _fuse(function, strict=True)


def again(function):
    """Makes a function strict if it was decorated elsewhere, and leaves an operator as it is."""
    return fuse(function) if isinstance(function, Fused) else function
