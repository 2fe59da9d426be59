"""Each step has the dtypes and values of the library that would have run it."""

from akg_compare.frontend.libraries import routing  # noqa: F401
