"""Exact, fast tensor comparisons: a tensor-expression DSL on Apache TVM."""

from akg_compare import released  # noqa: F401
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
from akg_compare.api.inference import infer
from akg_compare.api.reductions import all, allclose, any, array_equal, count, packbits
from akg_compare.diffing.assertion import assert_close
from akg_compare.diffing.measure import diff
from akg_compare.diffing.report import DiffReport
from akg_compare.errors import (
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
from akg_compare.export.kernel import Kernel, compile, load
from akg_compare.interop.te_tensors import Complex
from akg_compare.proofs.assumptions import assume
from akg_compare.shapes.axes import AxisChange, Inferred
from akg_compare.shapes.dims import Dim, Relation, dim
from akg_compare.shapes.spec import Spec
from akg_compare.trace.fusion import Fused, fuse
from akg_compare.tuning.tune import TuneResult, tune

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
