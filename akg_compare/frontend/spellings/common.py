"""What the rules of several spellings share."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError, TraceError
from akg_compare.frontend.table import spelled
from akg_compare.frontend.tracing import ALIASED, Writability, trace
from akg_compare.frontend.values import (
    AxisLike,
    DTypeLike,
    Integer,
    Number,
    Operand,
    ShapeLike,
    Traced,
    array,
    as_dtype,
    fresh,
    is_python,
    lift,
    number,
    plain,
)
from akg_compare.ir import nodes, selections
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node
from akg_compare.ir.ops import Fault
from akg_compare.ir.reductions import reduce
from akg_compare.ir.shapes.dims import Size, is_integer
from akg_compare.ir.shapes.rules import normalise_axis
from akg_compare.ir.shapes.sizes import differs
from akg_compare.ir.shapes.views import Windows

ALL = slice(None)


def dtype_of(value: Operand) -> str:
    return dtypes.promote(lift(value).dtype)


def rank_of(value: Operand) -> int:
    return lift(value).rank


def shape_of(value: Operand) -> tuple[int | Number, ...]:
    """Return the sizes as numbers. One that the data decides is counted by a kernel."""
    node = lift(value)
    sizes = enumerate(trace().shape_of(node))
    return tuple(_counted(node, n) if trace().is_found(size) else number(size) for n, size in sizes)


def _counted(node: Node, axis: int) -> Number:
    if (found := selections.as_selection(node)) and not axis:
        # Only the mask is counted, so no kernel would check it.
        if sizes_differ(*found.values.operands):
            raise ShapeError(
                "a mask has other sizes than the array that it indexes; make them equal"
            )
        counted = found.mask
        line = node if node.rank == 1 else selections.filter(counted, counted)
    else:
        ones = nodes.spread(nodes.literal(1, "bool"), node)
        others = tuple(each for each in range(node.rank) if each != axis)
        counted = line = reduce("all", ones, others) if others else ones
    length = Number(reduce("count", counted))
    length._length_of = line
    return length


def is_counted(size: object) -> TypeGuard[Number]:
    """Say whether a size is a length that the data decides."""
    return isinstance(size, Number) and bool(size._length_of)


def sizes_differ(one: Node, other: Node, if_unknown: bool = False) -> bool:
    """Say whether two nodes differ in the size of a leading axis."""
    pairs = zip(trace().shape_of(one), trace().shape_of(other), strict=False)
    return any(trace().value_of(differs(*pair), int(if_unknown)) for pair in pairs)


def size(value: Integer, what: str = "a size") -> Size:
    """Return a number that the shapes alone decide."""
    if isinstance(value, Number) and value._size is not None and value._node.dtype == "int64":
        return value._size
    if not is_integer(value := plain(value)) and not hasattr(value, "__index__"):
        raise DTypeError(f"{what} must be an integer, not {type(value).__name__}; use // or int()")
    return value.__index__()


def sizes(shape: ShapeLike) -> tuple[Size, ...]:
    """Return a shape that is given as one number or as several."""
    if isinstance(shape, Traced) and shape._node.rank:
        shape = plain(shape)
    return tuple(map(size, shape if isinstance(shape, tuple | list | np.ndarray) else [shape]))


def is_sequence(value: Operand) -> bool:
    return isinstance(value, tuple | list) or bool(rank_of(value))


def listed(value: Any) -> list[Any]:
    """Return the items of an argument that is one value or several."""
    return list(value) if is_sequence(value) else [value]


def axes_in(axis: AxisLike, rank: int) -> Sequence[int]:
    """Return the axes of an `axis=` in their order. None means all of this rank."""
    return range(rank) if axis is None else n if isinstance(n := plain(axis), tuple) else [n]


def along(a: Operand, axis: Integer | None) -> tuple[Traced, int]:
    """Return an array and one of its axes. With no axis, the array is flattened."""
    a = array(a).ravel() if axis is None or not rank_of(a) else array(a)
    return a, normalise_axis(0 if axis is None else plain(axis), a.ndim)


def padded(a: Traced, count: int) -> Traced:
    """Return a view with so many new axes at the end."""
    return a[(..., *[None] * count)]


def packed(several: tuple[object, ...]) -> Any:
    """Return what a method was given, either as one sequence or as its items."""
    return several[0] if len(several) == 1 else several


def by_element(rule: Callable[..., Node], *operands: Operand) -> Traced:
    """Apply a rule of nodes. It is moved above any filter among its operands."""
    given = {str(at): lift(each) for at, each in enumerate(operands)}
    return fresh(selections.elementwise(lambda found: rule(*found.values()), given))


def failing(value: Operand, has_failed: Operand, fault: Fault) -> Traced:
    return by_element(lambda own, mask: nodes.checked(own, mask, fault), value, has_failed)


def in_bounds(index: Traced, extent: Integer) -> Traced:
    """Return indices, which the call checks against a size."""
    return failing(index, (index < 0) | (index >= extent), Fault.BAD_INDEX)


def spread(value: Operand, like: Operand) -> Traced:
    return by_element(nodes.spread, value, like)


def cast(value: Operand, dtype: DTypeLike) -> Traced:
    name = dtypes.name_of(dtype)
    return by_element(lambda node: convert(node, name), array(value))


def inexact(value: Operand) -> Traced:
    return array(value) if dtypes.is_inexact(dtype_of(value)) else cast(value, "float64")


def accumulator_of(dtype: str) -> str:
    """Return the dtype in which NumPy adds or multiplies integers."""
    return "uint64" if dtype in dtypes.UNSIGNED else "int64"


def can_cast(source: str, target: str, casting: str = "same_kind") -> bool:
    return bool(np.can_cast(dtypes.to_numpy(source), dtypes.to_numpy(target), casting))


def store(target: Operand, node: Node, fits: bool = False) -> None:
    """Replace a target's elements by a node of its dtype. If it `fits`, it has its shape too."""
    target = array(target)
    if target._storage.lock:
        trace().has_written_to_capture |= target._storage.is_captured
        trace().refuse(target._storage.lock, [target._node])
    access, position = target._storage.access, target._storage.position
    name = "the target" if position is None else trace().names[position]
    if access is Writability.SHARED:
        raise TraceError(ALIASED)
    if access is Writability.NO_MEMORY:
        raise TraceError(
            f"the function writes to {name}, which is a spec, a TE tensor or a Dask array; write "
            "x = x + y for x += y, or start with x = x.copy()"
        )
    if target._library == "jax":
        raise DTypeError(f"{name} is a JAX array, which cannot be written; use jnp.where")
    if access is Writability.WITHOUT_GRADIENT and sys.modules["torch"].is_grad_enabled():
        raise ShapeError(f"{name} needs a gradient; write to it under torch.no_grad()")
    is_windowed = Windows in map(type, target._path)
    if is_windowed or access not in (Writability.WRITABLE, Writability.WITHOUT_GRADIENT):
        raise ShapeError(
            f"{name} is read-only, a list or a scalar; write x = x + y for x += y, or copy it"
        )
    target._storage.write(target._path, node, fits)


def update(target: Traced, result: Traced, *others: Operand) -> Traced:
    """Store the result of an in-place step. Its other operands must not stretch the target."""
    if result.ndim > target.ndim:
        cause = f"an in-place step gives {result.ndim} axes, but its target has {target.ndim}"
        raise ShapeError(f"{cause}; write it out, as in x = x + y")
    store(target, result._node, fits=not any(map(rank_of, others)))
    return target


def typed(value: Operand, dtype: str) -> Traced:
    """Convert a value as assignment does."""
    if is_python(value) and dtype_of(value) == "float64" and dtype in dtypes.INTEGERS:
        if isinstance(value, Traced):
            whole, limits = np.trunc(array(value)), np.iinfo(dtype)
            fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
            return failing(cast(value, dtype), ~fits, Fault.SCALAR_OVERFLOW)
        # It raises what NumPy raises, on NaN or a number out of range.
        np.zeros(1, dtypes.to_numpy(dtype))[0] = value
    return fresh(as_dtype(value, dtype)) if is_python(value) else cast(value, dtype)


def assign(target: Operand, value: Operand, where: Operand = True) -> None:
    """Do `target[...] = value`, only in the elements `where` a mask holds."""
    own = typed(value, dtype_of(target))
    while own.ndim > rank_of(target):
        own = own.squeeze(0)
    store(target, lift(own if where is True else np.where(where, own, target)))


@spelled("", "._into")
def into(out: Operand, result: Traced, where: Operand = True, casting: str = "same_kind") -> Traced:
    """Write a function's result to its `out=`."""
    out = packed(out) if isinstance(out, tuple) else out
    if isinstance(out, tuple) or isinstance(result, tuple):
        raise TraceError("out= is traced for one result only; assign each with out[...] = value")
    if not can_cast(dtype_of(result), dtype_of(out), casting):
        cause = f"the result is {dtype_of(result)}, which out of {dtype_of(out)} cannot take"
        raise DTypeError(f"{cause}; convert it with .astype, or pass casting='unsafe'")
    assign(out, result, where)
    return out


def is_c(order: str) -> bool:
    """Say whether an `order=` asks for C's. Any other makes the layout unknown."""
    trace().has_permuted |= order in ("F", "A")
    return bool(order == "C")


def only(name: str, value: object, *allowed: object, fix: str = "omit it") -> None:
    """Refuse a keyword's value unless it is one of these."""
    if not any(value is each or (isinstance(value, str) and value == each) for each in allowed):
        shown = repr(value) if isinstance(value, str | bool | int) else "..."
        raise TraceError(f"{name}={shown} cannot be traced; {fix}")
