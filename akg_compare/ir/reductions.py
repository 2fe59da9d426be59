"""The reduction table. A row is all that any target, TE, `infer` and Dask know of a reduction."""

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from akg_compare import dtypes
from akg_compare.errors import DTypeError
from akg_compare.ir.conversions import NARROW_FLOATS, convert, widen
from akg_compare.ir.nodes import Node, Nodes, literal, select, together
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.shapes.dims import Shape, Size
from akg_compare.ir.shapes.rules import surviving_axes

# A selection notes how many elements it has kept before each block of this many.
BLOCK = 2048
# On a GPU it does so before each tile of this many.
TILE = 8192
# A set has this many words for each of its values, and these many more.
SET_SPARSITY, SET_ROOM = 4, 1 << 15

# A `Node`, or a `Term` of `program.py`, which imports this file.
NodeOrTerm = Any


class Form(enum.Enum):
    """What a reduction gives."""

    # One total for each element of the axes that are kept.
    TOTALS = enum.auto()
    # One byte for each eight elements, in C order.
    BITS = enum.auto()
    # The total, its first flat index, and a lock. All are 0 if no element beats the identity.
    PLACE = enum.auto()
    # The total, then the running totals, and a counter for the kernel's own use.
    RANKS = enum.auto()
    # The rows whose bit is set, in C order.
    SELECTION = enum.auto()
    # How often each index comes.
    BINS = enum.auto()
    # A table in which `isin` finds the elements.
    SET = enum.auto()
    # An array that the elements update one after another: a running total, or a scatter.
    ORDERED = enum.auto()
    # The key at a rank, for each element of the axes that are kept.
    RANKED = enum.auto()
    # A flat array of sorted runs, which tasks write that each read a line at any index.
    RUNS = enum.auto()
    # The rest are what `ir/plan/rewriting.py` makes of those. The CPU has only `SCAN`.
    # How many elements of a mask are set, how many before each tile, and then each tile's bits.
    MARKS = enum.auto()
    # How many of those are set up to each element.
    RUNNING_COUNT = enum.auto()
    # The running totals along one axis.
    SCAN = enum.auto()
    # An array of integers that the elements update in any order.
    ATOMIC = enum.auto()

    @property
    def is_scatter(self) -> bool:
        """Whether the data says where an element goes. Such a result has a pass to itself."""
        return self not in (Form.TOTALS, Form.BITS, Form.PLACE)

    @property
    def keeps_axes(self) -> bool:
        """Whether the result has one element for each of the axes that are not reduced."""
        return self in (Form.TOTALS, Form.RANKED)

    @property
    def updates(self) -> bool:
        """Whether the result starts as the second operand, if there is one."""
        return self in (Form.ORDERED, Form.ATOMIC)


class Fold(NamedTuple):
    """A total of one or two words. No two threads share one, and they are merged in one order."""

    # The words of no elements, given the dtype of the first.
    init: Callable[[str], tuple[float, ...]]
    merge: Callable[[Nodes, Nodes], Nodes]
    finalize: Callable[..., Node]


class Aggregate(NamedTuple):
    """How a reduction runs on data that comes in chunks, such as Dask's or Arrow's.

    The first two take the reduction, the dtype of its state, and an operand or the state's words.
    """

    # One chunk's state, as one word or two.
    consume: Callable[[Reduce, str, Node], Nodes]
    # The total of many chunks' states. If a state is one word, the total is a state again.
    merge: Callable[..., Node]
    # The result, given the total and the result's dtype.
    finalize: Callable[[Node, str], Node] = Node.cast
    # The dtype of the state, if it is not the result's.
    dtype: str | None = None


def _by_rows(consumes: str | None = None, merges: str | None = None) -> Aggregate:
    """Return the aggregate whose two steps are these rows of the table, or the reduction's own."""
    return Aggregate(
        lambda how, dtype, x: (reduction(consumes or how.name, x, dtype, *how[1:]),),
        lambda how, dtype, x: reduction(merges or how.name, x, dtype, *how[1:]),
    )


class Reduction(NamedTuple):
    """One reduction. Threads and vector lanes apply `combine` in any order and grouping."""

    # Two totals as one, from the primitives of `Node`. A bool total is the uint8 0 or 1 here.
    combine: Callable[[Node, Node], Node]
    # The total of no elements, given the total's dtype.
    identity: Callable[[str], float]
    # The result's dtype, given the operand's; or it raises DTypeError for one that is not taken.
    # A narrow float is totalled in float32.
    dtype: Callable[[str], str]
    # Whether the operand counts only as zero or not. Otherwise it may have any real dtype.
    takes_mask: bool = False
    # Whether a total that has left the identity is final, so that the rest need not be read.
    stops_early: bool = False
    form: Form = Form.TOTALS
    # What takes the place of `combine`, where the order matters or an index goes along.
    fold: Fold | None = None
    # Whether an axis with no elements is an error.
    needs_elements: bool = False
    # Whether a short axis may be unrolled, so that its totals are never stored.
    unrolls: bool = False
    # Whether the total is an index, so that stopping early may skip only the elements after it.
    is_bounded: bool = False
    # Whether it is an upper bound, as float32 bits, on the float64 keys of the `_argmax` after it.
    # That skips tiles whose bound is below the current maximum.
    is_ceiling: bool = False
    # The bytes at the result's end that must be zero before a kernel starts.
    padding: int = 0
    aggregate: Aggregate = _by_rows()

    def shape(
        self, operand: Shape, axes: tuple[int, ...], keepdims: bool, found: Size = 1
    ) -> Shape:
        """Return the shape of the result. `found` is a length that the data decides."""
        if self.form.keeps_axes:
            kept = surviving_axes(len(operand), axes, keepdims)
            return tuple(1 if axis in axes else operand[axis] for axis in kept)
        if self.form.updates or self.form in (Form.SCAN, Form.RUNNING_COUNT):
            return operand
        if self.form is Form.SELECTION:
            return (found, *operand[len(axes) :])
        return (_LENGTHS[self.form](math.prod(operand), self.padding, found),)

    def unrolled(self, elements: Sequence[Nodes], dtype: str) -> Node:
        """Return the total of a few elements, each given as its words, in a kernel's order."""
        if self.fold is None:
            total = "uint8" if dtype == "bool" else dtype
            values = (value.cast(total) for value, *_ in elements)
            return convert(functools.reduce(self.combine, values), dtype)
        types = (word.dtype for word in elements[0])
        start = tuple(map(literal, self.fold.init(elements[0][0].dtype), types))
        return self.fold.finalize(*functools.reduce(self.fold.merge, elements, start)).cast(dtype)


_LENGTHS: dict[Form, Callable[[Size, int, Size], Size]] = {
    Form.BITS: lambda size, padding, _: (size + 7) // 8 + padding,
    Form.PLACE: lambda *_: 3,
    Form.RANKS: lambda size, *_: size + 2,
    Form.MARKS: lambda size, *_: (size + (TILE - 1)) // TILE * (1 + TILE // 64) + 1,
    Form.BINS: lambda size, _, found: found,
    Form.RUNS: lambda size, _, found: found,
    Form.SET: lambda size, *_: size * SET_SPARSITY + SET_ROOM,
}


def lowest(dtype: str) -> float:
    if dtype in dtypes.INTEGERS:
        return dtypes.integer_range(dtype)[0]
    return 0 if dtype == "bool" else -math.inf


def highest(dtype: str) -> float:
    if dtype in dtypes.INTEGERS:
        return dtypes.integer_range(dtype)[1]
    return 1 if dtype == "bool" else math.inf


def _all_ones(dtype: str) -> float:
    return -1 if dtype in dtypes.SIGNED else highest(dtype)


def _add_exactly(one: Nodes, other: Nodes) -> Nodes:
    """Add two sums, each with the error that its rounding has made so far."""
    total = one[0] + other[0]
    from_other = total - one[0]
    lost = (one[0] - (total - from_other)) + (other[0] - from_other)
    return total, one[1] + (other[1] + lost)


def _corrected(total: Node, error: Node) -> Node:
    # The error of an infinite sum is NaN.
    return select(abs(error) < math.inf, total + error, total)


def _better(one: Nodes, other: Nodes) -> Nodes:
    wins = (other[0] > one[0]) | (other[0].equals(one[0]) & (other[1] < one[1]))
    return one[0].maximum(other[0]), select(wins, other[1], one[1])


def _earlier(one: Node, other: Node) -> Node:
    # As uint64, -1 sorts last, so `min` ignores it.
    return one.bitcast("uint64").minimum(other.bitcast("uint64")).bitcast("int64")


def _larger_float(one: Node, other: Node) -> Node:
    """Of float64 bits with no sign or NaN. AVX2 takes four instructions to do it on integers."""
    one, other = one.bitcast("float64"), other.bitcast("float64")
    return select(one > other, one, other).bitcast("uint64")


def _adding(dtype: Callable[[str], str] = str, **rest: Any) -> Reduction:
    return Reduction(operator.add, lambda _: 0, dtype, **rest)


def _best_index(how: Reduce, _: str, keys: Node, index: Node) -> Node:
    is_best = keys.equals(reduce("_highest", keys, how.axes, True))
    return reduce("_lowest", select(is_best, index, highest("int64")), *how[1:])


def _best_of_chunk(how: Reduce, dtype: str, words: Node) -> Nodes:
    keys, index = words.operands
    best = reduce("_highest", keys, *how[1:])
    if index.op is not Op.ADD:
        return best, _best_index(how, dtype, keys, index)
    # The one-pass reducer takes the chunk's own positions, so its offset is added afterwards.
    own, offset = index.operands
    return best, reduction(how.name, together(keys, own), dtype, *how[1:]) + offset


def _first_of_chunk(how: Reduce, dtype: str, words: Node) -> Nodes:
    return (reduction("_lowest", words.operands[0].bitcast(dtype), dtype, *how[1:]),)


_FLOAT_SUM = _by_rows()._replace(
    merge=lambda how, dtype, sums: compensated_sum(sums, dtype, *how[1:]), dtype="float64"
)
_EARLIEST = Aggregate(_first_of_chunk, _by_rows(merges="_lowest").merge, Node.bitcast, "uint64")
_IN_FLOAT64 = Fold(lambda _: (0.0,), lambda a, b: (a[0] + b[0],), lambda total: total)
_COMPENSATED = Fold(lambda _: (0.0, 0.0), _add_exactly, _corrected)
_LOCATED = Fold(lambda dtype: (lowest(dtype), highest("int64")), _better, lambda _, index: index)
# One chunk may have no elements, though the whole has some.
_HIGHEST = Reduction(
    Node.maximum, lowest, str, unrolls=True, aggregate=_by_rows("_highest", "_highest")
)
_LOWEST = Reduction(
    Node.minimum, highest, str, unrolls=True, aggregate=_by_rows("_lowest", "_lowest")
)
_FIRST = Reduction(
    _earlier, lambda _: -1, str, stops_early=True, is_bounded=True, aggregate=_EARLIEST
)


def _unless_nan(best: Callable[[Node, Node], Node], one: Node, other: Node) -> Node:
    return select(one.apply(Op.ISNAN), other, select(other.apply(Op.ISNAN), one, best(one, other)))


# The ufuncs that can be applied in order, by NumPy's names.
IN_ORDER: dict[str, Reduction] = {
    "add": Reduction(operator.add, lambda _: -0.0, str),
    "subtract": Reduction(operator.sub, lambda _: 0, str),
    "multiply": Reduction(operator.mul, lambda _: 1, str),
    "bitwise_and": Reduction(operator.and_, _all_ones, str),
    "bitwise_or": Reduction(operator.or_, lambda _: 0, str),
    "bitwise_xor": Reduction(operator.xor, lambda _: 0, str),
    "maximum": Reduction(Node.maximum, lowest, str),
    "fmax": Reduction(functools.partial(_unless_nan, Node.maximum), lambda _: math.nan, str),
    "minimum": Reduction(Node.minimum, highest, str),
    "fmin": Reduction(functools.partial(_unless_nan, Node.minimum), lambda _: math.nan, str),
}
# A GPU's scan may group floats as it likes. The CPU's is chained, and keeps their order.
_UFUNC_FORMS = {"in_order": Form.ORDERED, "scan": Form.SCAN, "chained": Form.SCAN}
_UFUNC_FORMS |= {"at": Form.ATOMIC}

# Each name is also a row of the operator table, but for those that start with an underscore.
REDUCTIONS: dict[str, Reduction] = {
    "any": Reduction(Node.maximum, lambda _: 0, lambda _: "bool", True, stops_early=True),
    "all": Reduction(Node.minimum, lambda _: 1, lambda _: "bool", True, stops_early=True),
    "count": _adding(lambda _: "int64", takes_mask=True, aggregate=_by_rows(merges="sum")),
    # A count of all the elements along some axes, of which there must be some.
    "_length": _adding(
        lambda _: "int64", takes_mask=True, needs_elements=True, aggregate=_by_rows("count", "sum")
    ),
    "packbits": _adding(lambda _: "uint8", takes_mask=True, form=Form.BITS),
    "sum": _adding(lambda dtype: "uint64" if dtype in dtypes.UNSIGNED else "int64", unrolls=True),
    "_sum_in_float64": _adding(fold=_IN_FLOAT64, unrolls=True, aggregate=_FLOAT_SUM),
    "_sum_compensated": _adding(fold=_COMPENSATED, unrolls=True, aggregate=_FLOAT_SUM),
    "max": _HIGHEST._replace(needs_elements=True),
    "min": _LOWEST._replace(needs_elements=True),
    "_highest": _HIGHEST,
    "_lowest": _LOWEST,
    "argmax": _HIGHEST._replace(
        identity=lambda _: 0,
        fold=_LOCATED,
        needs_elements=True,
        aggregate=Aggregate(_best_of_chunk, _best_index),
    ),
    "first": _FIRST,
    # As `first`, but an empty axis is an error, as it is for `argmax`.
    "_first_of_some": _FIRST._replace(needs_elements=True),
    # Of integers, for NumPy's `ufunc.reduce`.
    "_product": Reduction(operator.mul, lambda _: 1, str, unrolls=True),
    "_and": Reduction(operator.and_, _all_ones, str, unrolls=True),
    "_or": Reduction(operator.or_, lambda _: 0, str, unrolls=True),
    "_xor": Reduction(operator.xor, lambda _: 0, str, unrolls=True),
    # A selection's mask. Whole words can be read from any of its bits on.
    "_bits": _adding(lambda _: "uint8", takes_mask=True, form=Form.BITS, padding=16),
    "_ranks": _adding(form=Form.RANKS, padding=8),
    "_filter": _adding(form=Form.SELECTION),
    "_bins": _adding(form=Form.BINS),
    "_set": _adding(form=Form.SET),
    "_ranked": Reduction(Node.minimum, highest, str, form=Form.RANKED, needs_elements=True),
    "_best_of_runs": _adding(form=Form.RUNS),
    "_merged_runs": _adding(form=Form.RUNS),
    "_marks": _adding(form=Form.MARKS),
    "_compact": _adding(form=Form.SELECTION),
    "_running_count": _adding(form=Form.RUNNING_COUNT),
    **{
        f"_{ufunc}_{way}": row._replace(form=form)
        for ufunc, row in IN_ORDER.items()
        for way, form in _UFUNC_FORMS.items()
    },
    # In order too, but with a total in float64.
    "_add_wide_chained": IN_ORDER["add"]._replace(form=Form.SCAN),
    # Of the unsigned keys by which `diff` orders its errors.
    "_max": Reduction(Node.maximum, lambda _: 0, lambda _: "uint64"),
    "_ceiling": Reduction(Node.maximum, lambda _: 0, str, is_ceiling=True),
    "_argmax": Reduction(Node.maximum, lambda _: 0, lambda _: "uint64", form=Form.PLACE),
    "_argmax_of_floats": Reduction(_larger_float, lambda _: 0, lambda _: "uint64", form=Form.PLACE),
}


def reduce(
    name: str, node: Node, axes: tuple[int, ...] | None = None, keepdims: bool = False
) -> Node:
    """Return a row's reduction over these axes, or over all."""
    row = REDUCTIONS[name]
    node = convert(node, "bool" if row.takes_mask else dtypes.promote(node.dtype))
    if node.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name} does not take a complex operand; pass its .real or its .imag")
    dtype = row.dtype(node.dtype)
    total = "float32" if dtype in NARROW_FLOATS else dtype
    return convert(reduction(name, widen(node), total, axes, keepdims), dtype)


def reduction(
    name: str,
    operand: Node,
    dtype: str,
    axes: tuple[int, ...] | None = None,
    keepdims: bool = False,
    length: Node | None = None,
) -> Node:
    """Return a row's node, for an operand that is ready for it."""
    row = REDUCTIONS[name]
    if operand.rank and axes == () and row.form is Form.TOTALS:
        # Each element is its own total. Later steps take no axes for all of a scalar's.
        return row.unrolled([operand.operands if operand.op is Op.TUPLE else (operand,)], dtype)
    axes = tuple(range(operand.rank)) if axes is None else axes
    rank = len(row.shape((1,) * operand.rank, axes, keepdims))
    operands = (operand,) if length is None else (operand, length)
    return Node(Op.REDUCE, operands, dtype, Reduce(name, axes, keepdims), rank)


def compensated_sum(values: Node, dtype: str, axes: tuple[int, ...], keepdims: bool) -> Node:
    """Return the sum of float64 values, corrected by its own rounding errors."""
    # Adding -0.0 changes no number, so it takes no instruction.
    words = together(values, literal(-0.0, "float64"))
    return reduction("_sum_compensated", words, dtype, axes, keepdims)


def row_of(term: NodeOrTerm) -> Reduction | None:
    """Return the row of a node or a term that is a reduction."""
    return REDUCTIONS[term.detail.name] if term.op is Op.REDUCE else None


def ufunc_of(name: str) -> str:
    """Return the key of `IN_ORDER` from which a row was made."""
    return next(ufunc for ufunc in IN_ORDER if name.startswith(f"_{ufunc}_"))


def base_of(term: NodeOrTerm) -> Any:
    """Return the operand that a node or a term starts as, if it is one that updates an array."""
    is_update = (row := row_of(term)) and row.form.updates and len(term.operands) > 1
    return term.operands[1] if is_update else None
