"""The primitive operations, and the details that some of them carry."""

import enum
from enum import auto
from typing import Literal, NamedTuple

from akg_compare.ir.shapes.dims import Dim, Size
from akg_compare.ir.shapes.views import Viewing


class Op(enum.StrEnum):
    """What a node does. Exports and tuning records store these names, so they never change."""

    # The detail counts the call's operands, or for INPUT a kernel's own.
    ARGUMENT, INPUT = auto(), auto()
    # The detail is a number: a user's, which reaches the kernel at run time, or a rule's own.
    CONSTANT, LITERAL = auto(), auto()
    # A step among Python scalars, by its name, and the `Encoding` by which a kernel takes one.
    PYTHON, SCALAR = auto(), auto()

    LESS, LESS_EQUAL, GREATER, GREATER_EQUAL = auto(), auto(), auto(), auto()
    EQUAL, NOT_EQUAL, ISNAN = auto(), auto(), auto()
    ADD, SUBTRACT, MULTIPLY, DIVIDE, FMOD, FMA = auto(), auto(), auto(), auto(), auto(), auto()
    # C's own functions, which NumPy's scalars call.
    POW, HYPOT = auto(), auto()
    # PTX's `div.full` and `sqrt.approx`, which XLA uses for float32. Only a GPU has them.
    DIV_FULL, SQRT_APPROX = auto(), auto()
    # For a GPU too: PTX's `rcp.approx.ftz`, and an ABS that may change a NaN but costs nothing.
    RCP_APPROX, FABS = auto(), auto()
    # A product of floats that may be fused into the sum which takes it, and so not be rounded.
    PRODUCT = auto()
    NEGATIVE, ABS, COPYSIGN, MAXIMUM, MINIMUM = auto(), auto(), auto(), auto(), auto()
    FLOOR, TRUNC, SQRT, ROUND_TO_ODD = auto(), auto(), auto(), auto()
    CEIL, RINT, SHIFT_LEFT, SHIFT_RIGHT, POPCOUNT = auto(), auto(), auto(), auto(), auto()
    AND, OR, XOR, NOT = auto(), auto(), auto(), auto()
    CAST, BITCAST, SELECT = auto(), auto(), auto()
    # A user's own expression. The detail is TVM's JSON of it, then of a variable for each operand.
    TIR = auto()

    # A value with the mask of where it met a `Fault`, and a SELECT that can hide that mask.
    CHECKED, WHERE = auto(), auto()
    # A complex number from its parts, and the part that the detail counts.
    COMPLEX, PART = auto(), auto()
    # The first operand: broadcast against the second, or False unless the others have one shape.
    SPREAD, IF_SAME_SHAPE = auto(), auto()
    # The detail is a `Reduce`. A second operand holds, in its first element, the result's length;
    # or for the form ORDERED, what the result starts as.
    REDUCE = auto()
    # Several values for one reduction; and a reduction that a pass writes out, step by step.
    TUPLE, UNROLLED = auto(), auto()

    # Each element's flat index among the axes in the detail.
    POSITION = auto()
    # 0, 1, 2 and so on: as many as the detail, or one for that many of the operand's elements.
    RANGE = auto()
    # The operand with as many more axes of size 1 at its end as the detail says.
    EXPAND = auto()
    # The first operand, if the second has the shape that a "mask", "where" or "value" needs.
    MASKED = auto()
    # A whole array of one axis, and a routine of `te/routines.py` that reads one for each element.
    TABLE, LOOKUP = auto(), auto()

    # A size, and an array of a shape with any values. Like a view's, these details may have symbols
    # for the arguments' sizes.
    SIZE, BLANK = auto(), auto()
    # The operand as a `Viewing` sees it; and the operand with the second in place of that part.
    VIEW, PATCHED = auto(), auto()
    # The operands end to end, along the axis in the detail.
    JOINED = auto()


# A program with none of these has only the sizes that its arguments have, or that it finds.
SHAPING = (Op.SIZE, Op.BLANK, Op.VIEW, Op.PATCHED, Op.JOINED)


class Fault(enum.StrEnum):
    """What the data can have wrong with it. Each is also a member of `Status`."""

    DIVISION_BY_ZERO, EMPTY, NEGATIVE_BIN, TOO_MANY_BINS = auto(), auto(), auto(), auto()
    SCALAR_OVERFLOW, BAD_INDEX, NEGATIVE_POWER, BAD_RANGE = auto(), auto(), auto(), auto()
    BAD_QUANTILE, NAN_QUANTILE = auto(), auto()


COMPARISONS = {
    Op.LESS: "<",
    Op.LESS_EQUAL: "<=",
    Op.GREATER: ">",
    Op.GREATER_EQUAL: ">=",
    Op.EQUAL: "==",
    Op.NOT_EQUAL: "!=",
}


class Reduce(NamedTuple):
    """A row of the reduction table, by name, and the axes that it runs over."""

    name: str
    axes: tuple[int, ...]
    keepdims: bool


class Encoding(NamedTuple):
    """How a Python scalar becomes a value of `dtype`.

    `real`, `imag` and `truth` take that of any scalar, and `share` is a `real` that must be from 0
    to 1. The others take an integer and differ in what they do outside the dtype's range: `exact`
    raises, `clamp` takes the nearest value, `lower` and `upper` clamp on their own side only, and
    `side` gives -1, 0 or 1 for below, inside or above.
    """

    kind: Literal["real", "imag", "truth", "exact", "clamp", "lower", "upper", "side", "share"]
    dtype: str


class FewValues(NamedTuple):
    """A lookup in a set that a GPU's plan lets compare with a few values instead.

    The terms lead from one value, an ARGUMENT, to a TUPLE of its key and whether it is a member.
    """

    terms: tuple[tuple[Op, tuple[int, ...], str, "Detail"], ...]


_Shaping = Viewing | Dim | tuple[Size, ...]
Detail = int | float | complex | str | Encoding | Reduce | FewValues | _Shaping | None
