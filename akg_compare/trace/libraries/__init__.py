"""Each step has the dtypes and values of the library that would have run it."""

from akg_compare.trace.libraries import choosing  # noqa: F401
