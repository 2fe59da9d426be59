"""Turns a program and its operands' shapes and strides into steps, for any target."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare import dtypes
from akg_compare.errors import ShapeError
from akg_compare.ir.program import Program
from akg_compare.plan import layout, passes
from akg_compare.plan.layout import Layout, Loops, Operand
from akg_compare.plan.passes import Expression, Pass
from akg_compare.shapes.dims import same_size
from akg_compare.shapes.rules import feeding_axes, surviving_axes

MAX_ELEMENTS = 1 << 62
# Threads add into a reduction's result of up to this many elements, so it is filled beforehand.
# A larger one has enough elements for each thread to own some.
SHARED_RESULT_ELEMENTS = 1 << 16


class View(NamedTuple):
    """An array without its address. Strides count real numbers: two to a complex element."""

    dtype: str
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    @classmethod
    def dense(cls, dtype: str, shape: Sequence[Any], order: Sequence[int] | None = None) -> View:
        """Return the view of an array with no gaps, in C order unless `order` is given."""
        order = range(len(shape)) if order is None else order
        return cls(dtype, tuple(shape), layout.dense_strides(shape, order, _width(dtype)))

    @classmethod
    def strided(cls, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> View:
        """Return the view of an array whose strides count whole elements."""
        return cls(dtype, tuple(shape), tuple([stride * _width(dtype) for stride in strides]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)

    @property
    def element_strides(self) -> tuple[int, ...]:
        return tuple(stride // _width(self.dtype) for stride in self.strides)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        unit = dtypes.itemsize(dtypes.part_of(self.dtype))
        return tuple(stride * unit for stride in self.strides)


class Signature(NamedTuple):
    """All that the compiler needs to know of one kernel, apart from the target."""

    expression: Expression
    layout: Layout

    def digest(self) -> str:
        """Return a name for it. Tuning records are filed under this name."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:32]


class Step(NamedTuple):
    """One launch. Its frame is the pointers of `work`'s arrays, its scalars, then `words`."""

    work: Pass
    loops: Loops
    words: list[int]
    traffic: int

    @property
    def signature(self) -> Signature:
        return Signature(self.work.expression, self.loops.layout)

    @property
    def elements(self) -> int:
        return math.prod(self.work.shape)


class Plan(NamedTuple):
    """The arrays to allocate, the sink that makes each, and the launches.

    `fills` holds the byte that a CPU kernel needs each array to start as, if any.
    """

    arrays: list[View]
    makers: list[str]
    fills: list[int | None]
    steps: list[Step]
    faults: tuple[int, ...]


def plan(
    program: Program, operands: Sequence[View], out: View | None = None, c_order: bool = False
) -> Plan:
    """Plan a call. Results follow their inputs' memory order, unless `c_order` is set."""
    split = passes.split(program, [each.shape for each in operands])
    views = dict(enumerate(operands))
    if out is not None:
        views[split.results[0]] = out
    fills: dict[int, int | None] = {}
    makers: dict[int, str] = {}
    steps = []
    for work in split.passes:
        if math.prod(work.shape) > MAX_ELEMENTS:
            is_stored = any(sink.op == "store" for sink in work.expression.sinks)
            raise (MemoryError if is_stored else ShapeError)(
                f"{describe(program, operands)} broadcast to {work.shape}, more than the limit of "
                "2**62 elements; work on parts of them"
            )
        known = [
            aligned(views[each], work.shape) for each in work.inputs + work.outputs if each in views
        ]
        order = layout.memory_order(work.shape, known)
        if packs_bits(work):
            order = list(range(len(work.shape)))
        for array, sink, axes in zip(
            work.outputs, work.expression.sinks, work.reduced, strict=True
        ):
            shape, dtype = split.arrays[array - len(operands)]
            own_order = None if c_order else _kept_order(order, axes, len(shape), sink.op)
            views.setdefault(array, View.dense(dtype, shape, own_order))
            makers[array] = sink.op
            fills[array] = fill(sink.op, work.shape, shape)
        if math.prod(work.shape):
            seen = seen_by(work, views)
            loops = layout.choose(work.shape, order, seen, reduced_axes(work), packs_bits(work))
            steps.append(Step(work, loops, loops.words(work.shape, seen), traffic(work, views)))
    own = range(len(operands), len(operands) + len(split.arrays))
    return Plan(
        [views[each] for each in own],
        [makers[each] for each in own],
        [fills[each] for each in own],
        steps,
        split.faults,
    )


def describe(program: Program, operands: Sequence[View]) -> str:
    """Name a call's arrays with their shapes, for an error message."""
    return " and ".join(
        f"{name} of shape {view.shape}"
        for name, view in zip(program.names, operands, strict=True)
        if view.dtype not in dtypes.WEAK_DEFAULT
    )


def seen_by(work: Pass, views: dict[int, View]) -> list[Operand]:
    """Return a pass's inputs and outputs with a stride for each of its axes."""
    seen = [aligned(views[each], work.shape) for each in work.inputs]
    rank = len(work.shape)
    for array, sink, axes in zip(work.outputs, work.expression.sinks, work.reduced, strict=True):
        view = views[array]
        if sink.op in ("packbits", "argmax"):
            seen.append(Operand(layout.dense_strides(work.shape, range(rank))))
        else:
            kept = surviving_axes(rank, axes, keepdims=len(view.shape) == rank)
            strides = dict(zip(kept, view.strides, strict=True))
            own = tuple(0 if axis in axes else strides[axis] for axis in range(rank))
            seen.append(Operand(own, _width(view.dtype)))
    return seen


def aligned(view: View, shape: Sequence[Any]) -> Operand:
    """Return an array's strides against the shape that it broadcasts to."""
    strides = (
        0
        if own is None or (same_size(view.shape[own], 1) and not same_size(full, 1))
        else view.strides[own]
        for own, full in zip(feeding_axes(len(view.shape), len(shape)), shape, strict=True)
    )
    return Operand(tuple(strides), _width(view.dtype))


def reduced_axes(work: Pass) -> tuple[int, ...]:
    """Return the axes that a pass reduces while it keeps others."""
    return next((axes for axes in work.reduced if 0 < len(axes) < len(work.shape)), ())


def packs_bits(work: Pass) -> bool:
    """Say whether a pass packs bits, and so must visit elements in C order."""
    return any(sink.op == "packbits" for sink in work.expression.sinks)


def identity(op: str) -> int:
    """Return the byte that fills a reduction's result before anything is added to it."""
    return int(op == "all")


def fill(op: str, swept: Sequence[int], shape: Sequence[int]) -> int | None:
    """Return the byte that a CPU kernel needs its output to start as, or None."""
    if op == "packbits":
        # Rows can share a byte; a single row cannot.
        return 0 if sum(size > 1 for size in swept) > 1 else None
    is_owned = math.prod(shape) > SHARED_RESULT_ELEMENTS and math.prod(swept) > 0
    return None if is_owned or op == "store" else identity(op)


def _kept_order(order: list[int], axes: tuple[int, ...], rank: int, op: str) -> list[int] | None:
    if op in ("packbits", "argmax"):
        return None
    kept = surviving_axes(len(order), axes, keepdims=rank == len(order))
    return [kept.index(axis) for axis in order if axis in kept]


def traffic(work: Pass, views: dict[int, View]) -> int:
    """Estimate a pass's work in bytes. Broadcast operands are read from cache, but not for free."""
    sizes = [views[each].nbytes for each in work.inputs + work.outputs]
    widest = max(dtypes.itemsize(term.dtype) for term in work.expression.terms)
    return max(sum(sizes), math.prod(work.shape) * widest)


def _width(dtype: str) -> int:
    return 2 if dtype in dtypes.COMPLEX else 1
