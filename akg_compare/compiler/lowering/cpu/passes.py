"""The passes that rewrite a CPU kernel's explicit loops, in the order in which they run."""

import tvm
import tvm_ffi
from tvm import ir, tirx

from akg_compare.compiler.lowering.cpu import builtins
from akg_compare.te.broadcasting import size_of
from akg_compare.te.inlined.memory import VECTOR_STRIDES
from akg_compare.te.tir.buffers import address, load
from akg_compare.te.tir.expressions import Expr, all_of
from akg_compare.te.tir.statements import Statement, sequence, when

# Attributes whose value says whether to stream: around a vector's store, and around all of a task.
STREAMED_STORE, STREAMING_TASK = "akg.streamed_store", "akg.streaming_task"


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
    return tirx.transform.VectorizeLoop()(tvm.IRModule({"kernel": kernel}))["kernel"]


def shuffle_loads(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Replace gathers of reversed or interleaved elements by contiguous loads and a shuffle."""
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (ir.TensorLoad, _shuffled)))


def import_builtins(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Define the functions that the kernel calls, for LLVM to inline."""
    calls = (each for each in all_of(kernel.body, ir.Call) if each.op.name == "tirx.call_extern")
    symbols = sorted({each.args[0].value for each in calls})
    text = "\n".join(dict.fromkeys(n for each in symbols for n in builtins.definitions(each)))
    imported = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(text), kernel.body)
    return kernel.with_body(imported) if text else kernel


def _shuffled(gather: ir.TensorLoad) -> Expr:
    """The loads read no further than the gather would."""
    (ramp,) = gather.indices
    stride = size_of(ramp.stride) if isinstance(ramp, tirx.Ramp) else None
    if not isinstance(stride, int) or stride not in VECTOR_STRIDES[1:]:
        return gather
    lanes, array = int(ramp.lanes), gather.source
    reach, lowest = (lanes - 1) * abs(stride) + 1, min((lanes - 1) * stride, 0)
    starts = [lowest + min(start, reach - lanes) for start in range(0, reach, lanes)]
    loaded = [start + lane for start in starts for lane in range(lanes)]
    places = {offset: place for place, offset in enumerate(loaded)}
    pieces = [load(array, ramp.base + start, lanes) for start in starts]
    return tirx.Shuffle(pieces, [places[lane * stride] for lane in range(lanes)])


def _with_vector_form(call: ir.Call) -> Expr:
    """Swap a call that would be made lane by lane. Nothing simplifies the result any more."""
    if call.op.name == "tirx.isnan":
        return tirx.Not(tirx.EQ(call.args[0], call.args[0]))
    if call.op.name == "tirx.call_pure_extern" and call.args[0].value in ("fma", "fmaf"):
        return tirx.call_llvm_pure_intrin(call.ty.dtype, "llvm.fma", *list(call.args)[1:])
    return call
