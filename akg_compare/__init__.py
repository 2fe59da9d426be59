"""Exact, fast tensor comparisons: a tensor-expression DSL on Apache TVM."""

from akg_compare.core.axes import AxisChange, Inferred
from akg_compare.core.complex_tensor import Complex
from akg_compare.core.dims import Dim, Relation, dim
from akg_compare.core.errors import (
    DivisionByZeroError,
    DTypeError,
    Error,
    FormatError,
    OptionError,
    ScalarOverflowError,
    ShapeError,
    TargetError,
    TraceError,
    UndeterminedError,
)
from akg_compare.core.spec import Spec
from akg_compare.front.arithmetic import (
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
from akg_compare.front.comparisons import (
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
from akg_compare.front.diffing.assertion import assert_close
from akg_compare.front.diffing.measure import diff
from akg_compare.front.diffing.report import DiffReport
from akg_compare.front.fusion import Fused, fuse
from akg_compare.front.kernels import Kernel, compile, load
from akg_compare.front.reductions import all, allclose, any, array_equal, count, packbits
from akg_compare.front.specs import infer
from akg_compare.front.symbolic import assume
from akg_compare.front.tuning import TuneResult, tune

__version__ = "0.1.0"

__all__ = [
    "AxisChange",
    "Complex",
    "DTypeError",
    "DiffReport",
    "Dim",
    "DivisionByZeroError",
    "Error",
    "FormatError",
    "Fused",
    "Inferred",
    "Kernel",
    "OptionError",
    "Relation",
    "ScalarOverflowError",
    "ShapeError",
    "Spec",
    "TargetError",
    "TraceError",
    "TuneResult",
    "UndeterminedError",
    "abs",
    "add",
    "all",
    "allclose",
    "any",
    "array_equal",
    "assert_close",
    "assume",
    "astype",
    "clip",
    "compile",
    "count",
    "diff",
    "dim",
    "divide",
    "equal",
    "fuse",
    "greater",
    "greater_equal",
    "infer",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "load",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "packbits",
    "subtract",
    "tune",
    "where",
]
