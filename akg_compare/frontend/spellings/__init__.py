"""The rules behind NumPy's and torch's spellings. Importing a file enters them in the table."""

# isort: off
from akg_compare.frontend.spellings import ufuncs, elementwise, reductions, binning, dry_run  # noqa: F401
from akg_compare.frontend.spellings import reshaping, indexing, joining, creation, ordered  # noqa: F401
from akg_compare.frontend.spellings import sorting, quantiles  # noqa: F401
from akg_compare.frontend.spellings import syntax, attributes, tensors, advice  # noqa: F401
