"""Each step has the dtypes and values of the library that would have run it."""

from akg_compare.frontend.libraries import choosing  # noqa: F401
