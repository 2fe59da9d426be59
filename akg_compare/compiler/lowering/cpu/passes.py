"""The passes that rewrite a CPU kernel's explicit loops, in the order in which they run."""

import tvm
import tvm_ffi
from tvm import ir, tirx

from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.te.broadcasting import size_of
from akg_compare.te.inlined.memory import VECTOR_STRIDES
from akg_compare.te.tir.buffers import address, load
from akg_compare.te.tir.expressions import Expr, all_of, is_call
from akg_compare.te.tir.statements import Statement, sequence, when

# Attributes whose value says whether to stream: around a vector's store, and around all of a task.
STREAMED_STORE, STREAMING_TASK = "akg.streamed_store", "akg.streaming_task"
# Shuffles are cheapest within this many bytes of a vector.
PIECE_BYTES = 16


def stream_stores(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Make the marked stores non-temporal, so that the result's old contents are not read first."""

    def streamed(mark: tirx.AttrStmt) -> Statement:
        if mark.attr_key == STREAMING_TASK:
            return sequence(mark.body, when(mark.value, builtins.call("end_streams")))
        if mark.attr_key != STREAMED_STORE:
            return mark
        array, (ramp,), vector = mark.body.buffer, mark.body.indices, mark.body.value.source
        pieces = (
            builtins.call("stream", address(array, ramp.base + n), address(vector, n))
            for n in range(0, int(ramp.lanes), 8 * builtins.STREAMED_BYTES // array.dtype.bits)
        )
        return when(mark.value, sequence(*pieces), mark.body)

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.AttrStmt, streamed)))


def vectorize(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Turn the loops over lanes into vector operations."""
    kernel = kernel.with_body(tvm_ffi.structural_map(kernel.body, (ir.Call, _with_vector_form)))
    kernel = tirx.transform.VectorizeLoop()(tvm.IRModule({"kernel": kernel}))["kernel"]
    cheaper = [(ir.Call, _fenced), (tirx.Cast, _narrowed)]
    if any(str(each.ty.dtype).startswith("float64x") for each in all_of(kernel.body, tirx.Cast)):
        cheaper.append((tirx.Select, _before_widening))
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, cheaper))


def shuffle_loads(kernel: tirx.PrimFunc, vector_bytes: int) -> tirx.PrimFunc:
    """Replace gathers of reversed or interleaved elements by contiguous loads and a shuffle."""
    every = filter(_stride_of, all_of(kernel.body, ir.TensorLoad))
    gathers = [*{tvm_ffi.structural_hash(each): each for each in every}.values()]
    shuffled = ir.TensorLoad, lambda each: _shuffled(each, gathers, vector_bytes)
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, shuffled))


def import_builtins(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Define the functions that the kernel calls, for LLVM to inline."""
    calls = (each for each in all_of(kernel.body, ir.Call) if each.op.name == "tirx.call_extern")
    symbols = sorted({each.args[0].value for each in calls})
    text = "\n".join(dict.fromkeys(n for each in symbols for n in builtins.definitions(each)))
    imported = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(text), kernel.body)
    return kernel.with_body(imported) if text else kernel


def _stride_of(gather: ir.TensorLoad) -> int | None:
    """Return the stride of a vector load that shuffles can replace."""
    (ramp,) = gather.indices
    stride = size_of(ramp.stride) if isinstance(ramp, tirx.Ramp) else None
    return stride if isinstance(stride, int) and stride in VECTOR_STRIDES[1:] else None


def _shuffled(gather: ir.TensorLoad, others: list[ir.TensorLoad], vector_bytes: int) -> Expr:
    """Gathers that interleave get the same loads, which read no further than they would."""
    (ramp,), array, stride = gather.indices, gather.source, _stride_of(gather)
    if stride is None:
        return gather
    lanes, simplify = int(ramp.lanes), tvm.sym.Analyzer().simplify
    ramps = (n.indices[0] for n in others if n.source.same_as(array) and _stride_of(n) == stride)
    gaps = (size_of(simplify(n.base - ramp.base)) for n in ramps if int(n.lanes) == lanes)
    near = [0, *(gap for gap in gaps if isinstance(gap, int) and abs(gap) < stride)]
    lowest = min(near) + min((lanes - 1) * stride, 0)
    reach = (lanes - 1) * abs(stride) + max(near) - min(near) + 1
    size, piece = lanes, 8 * PIECE_BYTES // array.dtype.bits
    is_odd_bytes = array.dtype.bits == 8 and stride % 2
    if stride > 0 and (vector_bytes == 32 or (vector_bytes == 64 and is_odd_bytes)):
        # These have no quick shuffle across pieces, so each is loaded where the result needs it.
        size = min(lanes, piece)
    starts = [lowest + min(n, reach - size) for n in range(0, lanes * abs(stride), size)]
    own = [starts[n :: abs(stride)] for n in range(abs(stride))]
    vectors = [_joined([load(array, ramp.base + n, size) for n in each], lanes) for each in own]
    loaded = [start + lane for each in own for start in each for lane in range(size)]
    places = {offset: place for place, offset in reversed([*enumerate(loaded)])}
    picks = [places[lane * stride] for lane in range(lanes)]
    sources = {pick % lanes: pick for pick in picks}
    if size == lanes or len(sources) < lanes:
        return tirx.Shuffle(vectors, picks)
    # No two come from the same lane, so blends gather them in one vector.
    blended = tirx.Shuffle(vectors, [sources[lane] for lane in range(lanes)])
    return tirx.Shuffle([_opaque(blended)], [pick % lanes for pick in picks])


def _joined(pieces: list[Expr], lanes: int) -> Expr:
    return _opaque(tirx.Shuffle(pieces, [*range(lanes)])) if pieces[1:] else pieces[0]


def _opaque(vector: Expr) -> Expr:
    """Keep LLVM from merging what makes a vector with what uses it. This takes no instruction."""
    dtype = vector.ty.dtype
    floats = str(dtype) if "float" in str(dtype) else f"float32x{dtype.bits * dtype.lanes // 32}"
    bits = ir.Call("tirx.reinterpret", [vector], ret_ty=floats)
    fenced = tirx.call_llvm_pure_intrin(floats, "llvm.arithmetic.fence", bits)
    return ir.Call("tirx.reinterpret", [fenced], ret_ty=str(dtype))


def _before_widening(select: tirx.Select) -> Expr:
    """LLVM would select after a conversion to float64, and widen the mask for each piece."""
    return _opaque(select) if str(select.ty.dtype).startswith("float32x") else select


def _fenced(call: ir.Call) -> Expr:
    """Undo `elements._rounded`, which only scalars need: LLVM does not vectorise a fence."""
    least = _unhidden(call.args[0]) if is_call(call, "tirx.reinterpret") else None
    if not (isinstance(least, tirx.Min) and isinstance(least.b, tirx.Broadcast)):
        return call
    limit, highest = least.b.value, 2 ** (call.ty.dtype.bits - 1) - 1
    if not (isinstance(limit, tirx.IntImm) and limit.value == highest - 1):
        return call
    is_product = is_call(least.a, "tirx.reinterpret") and least.a.args[0].ty.dtype == call.ty.dtype
    return _opaque(least.a.args[0]) if is_product and "float" in str(call.ty.dtype) else call


def _narrowed(cast: tirx.Cast) -> Expr:
    """Wrap in the narrow width. With a scalar operand, LLVM would keep twice as wide lanes."""
    wide, dtype = _unhidden(cast.value), cast.ty.dtype
    is_integer = all(str(each.ty.dtype).startswith("uint") for each in (cast, wide))
    is_narrowed = is_integer and dtype.lanes > 1 and dtype.bits < wide.ty.dtype.bits
    if not (is_narrowed and isinstance(wide, tirx.Add | tirx.Sub | tirx.Mul)):
        return cast
    name = f"wrapping_{type(wide).__name__.lower()}.{dtype.bits}.{dtype.lanes}"
    return tirx.call_extern(str(dtype), name, *(tirx.Cast(str(dtype), n) for n in (wide.a, wide.b)))


def _unhidden(value: Expr) -> Expr:
    while isinstance(value, tirx.BitwiseNot) and isinstance(value.a, tirx.BitwiseNot):
        value = value.a.a
    return value


def _with_vector_form(call: ir.Call) -> Expr:
    """Swap a call that would be made lane by lane. Nothing simplifies the result any more."""
    if call.op.name == "tirx.isnan":
        return tirx.Not(tirx.EQ(call.args[0], call.args[0]))
    if call.op.name == "tirx.call_pure_extern" and call.args[0].value in ("fma", "fmaf"):
        return tirx.call_llvm_pure_intrin(call.ty.dtype, "llvm.fma", *list(call.args)[1:])
    return call
