"""Recognises the blocks of a user's function that the schedules have rules for.

Those are elementwise blocks, and sums, minima and maxima of integers or bools, that read at linear
indices. Floats are not reduced here, because their result depends on the order.
"""

from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from akg_compare import dtypes
from akg_compare.ir.conversions import NARROW_FLOATS
from akg_compare.ir.reductions import Form
from akg_compare.ir.shapes.dims import Shape, SizeExpr
from akg_compare.te import elements
from akg_compare.te.broadcasting import size_of
from akg_compare.te.checks import GATE, RAISE, may_raise
from akg_compare.te.externs import SCATTERS
from akg_compare.te.reductions import PACKS, PADS, STOPS_EARLY, Attributes
from akg_compare.te.tir.buffers import Buffer
from akg_compare.te.tir.expressions import Expr, all_of, int64, is_call
from akg_compare.te.tir.statements import Statement

# An index, as a coefficient for each axis of a block and then a constant.
Linear = Shape
# How far each of a block's variables runs.
Extents = dict[tirx.Var, SizeExpr]

# In place of an error's name, for the block that gives the ranks at which values are taken.
RANKS = "ranks"

_PURE, _REDUCE = 1, 2
_COMBINERS = {tirx.Add: tirx.Add, tirx.Max: tirx.Max, tirx.Min: tirx.Min}
_COMBINERS |= {tirx.Or: tirx.Max, tirx.And: tirx.Min}


class BufferAccess(NamedTuple):
    buffer: Buffer
    indices: tuple[Linear, ...]


class UserBlock(NamedTuple):
    """`value` has a variable for each of `reads`. A narrow float in any of them is its bits."""

    extents: Shape
    write: BufferAccess
    value: Expr
    reads: dict[tirx.Var, BufferAccess]
    # For a reduction: the node that joins two totals, the first total, and the stage's attributes.
    combiner: Callable[[Expr, Expr], Expr] | None = None
    identity: int = 0
    attributes: Attributes = MappingProxyType({})
    # What raises if the sizes that it reduces do not broadcast.
    check: Expr = None
    # Where it raises, each with the name of its error; or with None, the rows that it selects.
    masks: tuple[tuple[str | None, "UserBlock"], ...] = ()

    @property
    def buffers(self) -> list[Buffer]:
        """Those that it reads."""
        blocks = self, *(mask for _, mask in self.masks)
        return [each.buffer for block in blocks for each in block.reads.values()]

    @property
    def scalars(self) -> list[tirx.Var]:
        """The other variables in its value: sizes, and parameters of the function."""
        named = {*self.reads, *(let.var for let in all_of(self.value, tirx.Let))}
        return [*dict.fromkeys(var for var in all_of(self.value, ir.Var) if var not in named)]

    @property
    def packs(self) -> bool:
        return PACKS in self.attributes


class _UnrecognisedError(Exception):
    pass


def block_of(nest: Statement) -> s_tir.SBlock:
    """Return the `SBlock` inside a nest of loops, or None."""
    while isinstance(nest, tirx.For):
        nest = nest.body
    return nest.block if isinstance(nest, s_tir.SBlockRealize) else None


def recognised(nest: Statement, writers: dict[Buffer, s_tir.SBlock]) -> UserBlock | None:
    """Describe a nest of loops. `writers` has the `SBlock` that writes each earlier buffer."""
    try:
        extents, block = _axes(nest)
        store = block.body
        _require(isinstance(store, tirx.BufferStore) and not block.alloc_buffers)
        if PACKS in block.annotations:
            return _packing(block)
        spatial = [axis.var for axis in block.iter_vars if axis.iter_type != _REDUCE]
        _require_whole(store, {var: extents[var] for var in spatial})
        if block.init is None:
            _require(len(spatial) == len(extents))
            return _elementwise(extents, store, store.value)
        return _reduction(extents, block, writers)
    except _UnrecognisedError:
        return None


def recognised_with_masks(nest: Statement, writers: dict[Buffer, s_tir.SBlock]) -> UserBlock | None:
    """Describe also a selection, ranks, and a stage that raises: our launcher serves those."""
    try:
        if block_of(nest).annotations.get(SCATTERS) == Form.SELECTION.name:
            return _selection(block_of(nest))
        if block_of(nest).annotations.get(SCATTERS) == Form.RANKED.name:
            return _ranked(block_of(nest))
        if not may_raise(nest):
            return recognised(nest, writers)
        extents, block = ({}, block_of(nest)) if is_gate(block_of(nest)) else _axes(nest)
        _require(isinstance(store := block.body, tirx.BufferStore))
        value, masks = store.value.b if is_gate(block) else store.value, []
        _require_whole(store, dict(extents))
        while _is_lazy(value) and may_raise(value.args[1]):
            failed, error, value = value.args
            _require(not all_of(error, ir.TensorLoad))
            name = all_of(error, ir.StringImm)[0].value.removeprefix(RAISE)
            masks.append((name, _swept(extents, failed)))
        return _elementwise(extents, store, value)._replace(masks=tuple(masks))
    except _UnrecognisedError:
        return None


def is_gate(block: s_tir.SBlock) -> bool:
    """Say whether a block is one of `checks.gate`."""
    return GATE in block.annotations


def _swept(extents: Extents, value: Expr) -> UserBlock:
    """Return an expression that is not stored as a block of its own."""
    unused = tirx.decl_buffer([], value.ty.dtype, "swept")
    return _elementwise(extents, tirx.BufferStore(unused, value, []), value)


def _whole(buffer: Buffer, *first: int) -> UserBlock:
    """Return a sweep over a buffer, or over what it has at these first indices."""
    sizes = list(buffer.shape)[len(first) :]
    extents = {tirx.Var("axis", "int64"): _wide(size) for size in sizes}
    return _swept(extents, tirx.BufferLoad(buffer, [*map(int64, first), *extents]))


def _arrays(block: s_tir.SBlock) -> list[Buffer]:
    """Return those that an extern stage loads, in that order, and then the one that it stores."""
    loaded = (each.source for each in all_of(block.body, ir.TensorLoad))
    stored = (each.buffer for each in all_of(block.body, tirx.BufferStore))
    return [each for each in (*loaded, *stored) if each.scope() == "global"]


def _selection(block: s_tir.SBlock) -> UserBlock:
    mask, values, result = _arrays(block)
    return _whole(values)._replace(write=BufferAccess(result, ()), masks=((None, _whole(mask)),))


def _ranked(block: s_tir.SBlock) -> UserBlock:
    ranks, keys, result = _arrays(block)
    return _whole(keys, 0)._replace(write=BufferAccess(result, ()), masks=((RANKS, _whole(ranks)),))


def _require(holds: object) -> None:
    if not holds:
        raise _UnrecognisedError


def _is(value: SizeExpr, number: int) -> bool:
    return isinstance(size_of(value), int) and size_of(value) == number


def _axes(nest: Statement) -> tuple[Extents, s_tir.SBlock]:
    """Return how far each of a block's variables runs, if each has a plain loop of its own."""
    loops = {}
    while isinstance(nest, tirx.For):
        _require(nest.kind == tirx.ForKind.SERIAL and _is(nest.min, 0) and not nest.annotations)
        loops[nest.loop_var], nest = nest.extent, nest.body
    _require(isinstance(nest, s_tir.SBlockRealize) and _is(nest.predicate, 1))
    bound = zip(nest.block.iter_vars, nest.iter_values, strict=True)
    extents = {axis.var: 1 if _is(value, 0) else loops.pop(value, None) for axis, value in bound}
    _require(not loops and not nest.block.match_buffers)
    _require(all(each is not None for each in extents.values()))
    return {var: _wide(extent) for var, extent in extents.items()}, nest.block


def _require_whole(store: tirx.BufferStore, spatial: Extents) -> None:
    """Each element of the buffer must be written by just one value of these variables."""
    for index, size in zip(store.indices, store.buffer.shape, strict=True):
        extent = 1 if _is(index, 0) else spatial.pop(index, None)
        _require(extent is not None and tvm_ffi.structural_equal(extent, _wide(size)))
    _require(all(_is(extent, 1) for extent in spatial.values()))


def _elementwise(extents: Extents, store: tirx.BufferStore, value: Expr) -> UserBlock:
    # Found beforehand: what a callback raises does not come back through TVM as it was.
    accesses = {load: _access(load, extents) for load in all_of(value, ir.TensorLoad)}
    reads = {}

    def read(load: Expr) -> Expr:
        dtype = str(load.source.dtype)
        reads[var := tirx.Var(load.source.name, elements.carrier(dtype))] = accesses[load]
        return tirx.reinterpret(dtype, var) if dtype in NARROW_FLOATS else var

    value = tvm_ffi.structural_map(value, (ir.TensorLoad, read))
    if (dtype := str(store.buffer.dtype)) in NARROW_FLOATS:
        value = tirx.reinterpret(elements.carrier(dtype), value)
    value = tvm_ffi.structural_map(value, (ir.Call, _with_plain_bits))
    for node in all_of(value, ir.Expr):
        _require(not (isinstance(node, ir.Var) and node in extents) and _can_lower(node))
    write = _access(tirx.BufferLoad(store.buffer, store.indices), extents)
    return UserBlock(tuple(extents.values()), write, value, reads)


def _with_plain_bits(call: Expr) -> Expr:
    is_twice = is_call(call, "tirx.reinterpret") and is_call(call.args[0], "tirx.reinterpret")
    if is_twice and str(call.args[0].ty.dtype) in NARROW_FLOATS:
        return elements.reinterpret(str(call.ty.dtype), call.args[0].args[0])
    return elements.with_folded_bits(call)


def _is_lazy(node: Expr) -> bool:
    return isinstance(node, ir.Call) and getattr(node.op, "name", "").endswith("if_then_else")


def is_pure(call: ir.Call) -> bool:
    effect = call.op.get_attr("TCallEffectKind") if isinstance(call.op, ir.Op) else None
    return effect is not None and int(effect) <= _PURE


def _can_lower(node: Expr) -> bool:
    if not isinstance(getattr(node, "ty", None), ir.PrimType):
        return isinstance(node, ir.Op | ir.StringImm)
    if isinstance(node, ir.Call) and (not is_pure(node) or _is_lazy(node)):
        return False
    # float16 may be converted, but only TVM's own pipeline computes in narrow floats.
    operand: Expr = getattr(node, "a", node)
    dtype = str(node.ty.dtype)
    if isinstance(node, tirx.Cast) or is_call(node, "tirx.reinterpret"):
        return dtype == "float16" or _is_plain(dtype)
    return _is_plain(dtype) and _is_plain(str(operand.ty.dtype))


def _is_plain(dtype: str) -> bool:
    return dtype in ("bool", *dtypes.INTEGERS, "float32", "float64")


def _access(load: Expr, extents: Extents) -> BufferAccess:
    buffer = load.source
    _require(str(buffer.dtype) in dtypes.DTYPES and buffer.scope() == "global")
    _require(not buffer.strides and _is(buffer.elem_offset, 0))
    return BufferAccess(buffer, tuple(_linear(index, list(extents)) for index in load.indices))


def _linear(index: Expr, axes: Sequence[tirx.Var]) -> Linear:
    def as_product(select: Expr) -> Expr:
        # As broadcasting writes the index of a size that may be 1.
        if not _is(select.true_value, 0):
            return select
        zero, one = (tirx.const(n, select.ty.dtype) for n in (0, 1))
        return select.false_value * tirx.Select(select.condition, zero, one)

    _require(not all_of(index, ir.TensorLoad))
    index = tvm_ffi.structural_map(index, (tirx.Select, as_product))
    terms = tvm.sym.detect_linear_equation(index, axes)
    _require(terms)
    return tuple(map(_wide, terms))


def _wide(size: SizeExpr) -> SizeExpr:
    return size_of(size) if isinstance(size_of(size), int) else size.astype("int64")


def _reduction(
    extents: Extents, block: s_tir.SBlock, writers: dict[Buffer, s_tir.SBlock]
) -> UserBlock:
    store, start = block.body, getattr(block.init, "value", block.init)
    dtype, combiner = str(store.buffer.dtype), _COMBINERS.get(type(store.value))
    _require(combiner and isinstance(start, tirx.IntImm) and dtype in ("bool", *dtypes.INTEGERS))
    _require(tvm_ffi.structural_equal(store.value.a, tirx.BufferLoad(store.buffer, store.indices)))
    low, high = (0, 1) if dtype == "bool" else dtypes.integer_range(dtype)
    identity = {tirx.Add: 0, tirx.Max: low, tirx.Min: high}[combiner]
    attributes = {STOPS_EARLY: 1} if STOPS_EARLY in block.annotations or dtype == "bool" else {}
    _require(_is(start, identity) or STOPS_EARLY in block.annotations)
    value, check = store.value.b, None
    for load in all_of(value, ir.TensorLoad):
        _require(not load.source.same_as(store.buffer))
        if (padding := writers.get(load.source)) and PADS in padding.annotations:
            # Our kernels need no padding of an empty axis, so they read what was padded.
            _, inner, check = padding.body.value.args
            sizes = zip(load.indices, inner.source.shape, strict=True)
            extents |= {var: _wide(size) for var, size in sizes if isinstance(var, ir.Var)}
            value = tirx.BufferLoad(inner.source, load.indices).astype(dtype)
    if isinstance(value, tirx.Cast) and str(value.value.ty.dtype) == "bool":
        # A mask can be counted in narrow lanes.
        value = value.value
    found = _elementwise(extents, store, value)
    return found._replace(
        combiner=combiner, identity=int(start), attributes=attributes, check=check
    )


def _packing(block: s_tir.SBlock) -> UserBlock:
    """Return `packbits` as a sweep over its mask."""
    (mask,) = (region.source for region in block.reads)
    extents = {tirx.Var("axis", "int64"): _wide(size) for size in mask.shape}
    bit = tirx.Var("bit", "bool")
    packed = BufferAccess(block.body.buffer, ((0,) * (len(extents) + 1),))
    reads = {bit: _access(tirx.BufferLoad(mask, list(extents)), extents)}
    return UserBlock(tuple(extents.values()), packed, bit, reads, tirx.Add, 0, {PACKS: 1})
