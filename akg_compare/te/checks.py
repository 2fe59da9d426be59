"""The stages by which a user's TE raises.

A check of sizes, or of a flag, is a gate: a stage of one element that runs before the stages that
depend on it, however few elements those have.
"""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import ir, te, tirx

from akg_compare.errors import ShapeError
from akg_compare.ir import faults
from akg_compare.ir.ops import Fault
from akg_compare.te.broadcasting import Indices, Value, compute, elementwise
from akg_compare.te.tir.expressions import Expr, all_of, is_call

# The start of the tag of a stage that raises at a fault. Its inputs are a mask and the values.
CHECKED = "akg.checked."
# The tag of a copy that waits for gates. Its inputs are those, and then the values.
GATED = "akg.gated"
# The attribute of a gate.
GATE = "akg.gate"
# The prefix of the packed functions that a stage calls to raise an error.
RAISE = "akg_compare.raise_"


def _register(name: str, kind: type[Exception], message: str) -> None:
    def fail() -> int:
        raise kind(message)

    # The FFI rebuilds an exception from its class's name.
    tvm_ffi.register_error(kind.__name__, kind)
    tvm.register_global_func(RAISE + name, fail, override=True)


for _fault, (_kind, _text) in faults.FAILURES.items():
    _register(_fault, _kind, _text.format("TE tensors"))
_register("clash", ShapeError, "two sizes do not broadcast; make them equal, or one of them 1")
_register(
    "unfit",
    ShapeError,
    "a size does not fit a reshape, a join, a window or a mask; check the sizes",
)
_register(
    "length",
    ShapeError,
    "an output does not have the length that the data gives it; allocate ac.count(mask) rows for a "
    "selection, and at least ac.max(x) + 1 bins",
)


def _raise(name: str) -> Expr:
    return tirx.call_packed(RAISE + name)


def may_raise(node: object) -> bool:
    """Say whether TIR calls one of those. TVM's runtime garbles an error from a parallel loop."""
    return any(each.value.startswith(RAISE) for each in all_of(node, ir.StringImm))


def refuse_length() -> Expr:
    return tirx.Evaluate(_raise("length"))


def gate(name: str, *tests: Expr) -> te.Tensor:
    """Return a stage that raises if any test holds. As a reduction, it cannot be inlined."""
    is_same = tvm_ffi.structural_equal
    distinct = (n for at, n in enumerate(tests) if not any(is_same(n, m) for m in tests[:at]))
    once = te.reduce_axis((0, 1), "once")
    failure = tirx.if_then_else(tirx.any(*distinct), _raise(name), 0)
    return compute((), lambda _: te.sum(failure, axis=once), "gate", attrs={GATE: 1})


def gated(tensor: te.Tensor, gates: Sequence[te.Tensor]) -> te.Tensor:
    """Return a copy that reads the gates first, so that TVM puts their stages first."""
    if not gates:
        return tensor
    is_open, zero = tirx.all(*(each() == 0 for each in gates)), tirx.const(0, tensor.dtype)
    return compute(
        tensor.shape, lambda at: tirx.Select(is_open, tensor(*at), zero), "gated", tag=GATED
    )


def raising(value: Expr, raised: tuple[Fault, Expr]) -> Expr:
    """Return a value, or raise a fault's error if its mask holds."""
    return tirx.if_then_else(raised[1], _raise(raised[0]).astype(value.ty.dtype), value)


def fault_of(value: Expr) -> Fault | None:
    """Return the fault of what `raising` returned, and None of any other expression."""
    if not (isinstance(value, ir.Call) and value.op.name.endswith("if_then_else")):
        return None
    call = value.args[1].value if isinstance(value.args[1], tirx.Cast) else value.args[1]
    name = call.args[0].value if is_call(call, "tirx.tvm_call_packed") else ""
    return next((fault for fault in Fault if name == RAISE + fault), None)


def checked(tensor: te.Tensor, raised: tuple[Fault, Value]) -> te.Tensor:
    """Return a copy that raises at each element where a mask holds."""
    fault, mask = raised[0], elementwise("has_failed", lambda failed, _: failed, raised[1], tensor)

    def element(index: Indices) -> Expr:
        return raising(tensor(*index), (fault, mask(*index)))

    return compute(tensor.shape, element, "checked", tag=CHECKED + fault)
