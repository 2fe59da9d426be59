"""Exact, fast tensor comparisons: a tensor-expression DSL on Apache TVM."""

import pkgutil
from typing import TYPE_CHECKING

from akg_compare import errors, forks, stored
from akg_compare.api.aggregates import argmax, argmin, cumsum, first, max, mean, min, sum  # noqa: F401
from akg_compare.api.arithmetic import (
    abs,
    add,
    astype,
    clip,
    divide,
    maximum,
    minimum,
    multiply,
    negative,
    subtract,
    where,
)
from akg_compare.api.assumptions import assume
from akg_compare.api.comparisons import (
    equal,
    greater,
    greater_equal,
    isclose,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
)
from akg_compare.api.frameworks import imports as _imports
from akg_compare.api.inference import infer
from akg_compare.api.lookups import bincount, isin, searchsorted
from akg_compare.api.order import median, quantile, topk
from akg_compare.api.reductions import all, allclose, any, array_equal, count, packbits
from akg_compare.api.selections import argwhere, filter, flatnonzero, nonzero  # noqa: F401
from akg_compare.errors import (
    BinError,
    BoundsError,
    DivisionByZeroError,
    DomainError,
    DTypeError,
    Error,
    FormatError,
    FusionWarning,
    GradientWarning,
    LabelError,
    LabelWarning,
    OptionError,
    ScalarOverflowError,
    ShapeError,
    TargetError,
    TraceError,
    UndeterminedError,
    UnitError,
)
from akg_compare.frontend.fusion import Fused, fuse
from akg_compare.interop.te_tensors import Complex
from akg_compare.ir.shapes.axes import AxisChange, Inferred
from akg_compare.ir.shapes.dims import Dim, Relation, dim
from akg_compare.ir.shapes.spec import Spec

__version__ = "0.1.0"

# fmt: off
__all__ = [  # noqa: RUF022
    "less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isclose",
    "isnan", "isinf", "isfinite", "logical_and", "logical_or", "logical_xor", "logical_not",
    "add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "abs", "clip",
    "where", "astype",
    "any", "all", "count", "packbits", "allclose", "array_equal",
    "flatnonzero", "nonzero", "argwhere", "first", "mean", "argmax", "argmin", "cumsum",
    "isin", "searchsorted", "bincount", "median", "quantile", "topk",
    "fuse", "Fused", "Explanation", "Complex",
    "compile", "load", "Kernel", "tune", "tune_machine", "TuneResult",
    "diff", "assert_close", "DiffReport", "diff_all", "DiffResult", "record", "Recording",
    "record_onnx", "open_tensors", "TensorMapping",
    "Spec", "dim", "Dim", "Relation", "assume", "infer", "Inferred", "AxisChange",
    "Error", "DTypeError", "DivisionByZeroError", "FormatError", "OptionError", "ShapeError",
    "ScalarOverflowError", "TargetError", "TraceError", "UndeterminedError", "BinError",
    "BoundsError", "DomainError", "LabelError", "UnitError",
    "FusionWarning", "GradientWarning", "LabelWarning",
]
# fmt: on
# Public too, but `import *` would hide Python's own.
_BUILT_INS = ("filter", "sum", "min", "max")

if TYPE_CHECKING:
    from akg_compare import testing as testing
    from akg_compare.compiler.export.kernel import Kernel, compile, load
    from akg_compare.compiler.tuning.tune import TuneResult, tune, tune_machine
    from akg_compare.frontend.explaining import Explanation
    from akg_compare.verify.formats.mapping import TensorMapping, open_tensors
    from akg_compare.verify.models.assertion import assert_close
    from akg_compare.verify.models.comparison import diff_all
    from akg_compare.verify.models.onnx_recording import record_onnx
    from akg_compare.verify.models.recording import Recording, record
    from akg_compare.verify.models.result import DiffResult
    from akg_compare.verify.tensors.measure import diff
    from akg_compare.verify.tensors.report import DiffReport
else:

    def __getattr__(name):
        if name == "testing":
            with forks.no_fork:
                return pkgutil.resolve_name(f"{__name__}.testing:")
        globals()[name] = stored.find(name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_BUILT_INS, "__version__"]


# The errors keep their module, which tracebacks show.
_imported = {*__all__, *_BUILT_INS} - {*stored.PUBLIC, *vars(errors)}
stored.publish(__name__, map(globals().get, _imported))
_imports.watch()
