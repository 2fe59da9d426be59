"""Tells a user's inputs from their outputs, and finds where a call gets each size and scalar."""

from collections.abc import Sequence

import tvm
from tvm import ir, s_tir, te, tirx

from akg_compare import dtypes
from akg_compare.compiler.user_te.embedding import EMBEDDED
from akg_compare.compiler.user_te.loops import addressed
from akg_compare.compiler.user_te.symbols import Symbols
from akg_compare.errors import DTypeError, ShapeError, TargetError
from akg_compare.ir.shapes.dims import Dim, Size, symbols_in
from akg_compare.ir.shapes.sizes import substituted
from akg_compare.ir.shapes.spec import Spec
from akg_compare.te.checks import RAISE
from akg_compare.te.tir.buffers import Buffer
from akg_compare.te.tir.expressions import Expr, all_of

_SCALARS = dict.fromkeys(dtypes.INTEGERS, "weak_int") | {"bool": "weak_bool"}
_SCALARS |= dict.fromkeys(("float32", "float64"), "weak_float")
_LIST_THEM = "pass te.create_prim_func([*inputs, *outputs])"


def function_of(given: object) -> tirx.PrimFunc:
    """Return the one function that a list of tensors, or a module, stands for."""
    if isinstance(given, list | tuple):
        _check_reductions(given)
        try:
            given = te.create_prim_func(list(given))
        except (TypeError, ValueError, RuntimeError) as error:
            cause = f"function is a list that TVM refuses: {str(error).strip().splitlines()[-1]}"
            raise DTypeError(
                f"{cause}; list every placeholder and scalar, and the outputs"
            ) from None
    if isinstance(given, tvm.IRModule):
        if len(given.functions) != 1:
            names = ", ".join(sorted(repr(each.name_hint) for each in given.functions)) or "none"
            cause = f"function is an IRModule of {len(given.functions)} functions ({names})"
            raise DTypeError(f"{cause}; pass one of them, as module[name]")
        (given,) = given.functions.values()
    if not isinstance(given, tirx.PrimFunc):
        cause = f"function is a {type(given).__name__}, which does not list inputs and outputs"
        raise DTypeError(f"{cause}; {_LIST_THEM}")
    for var in (n for at, n in enumerate(given.params) if n in set(given.params[:at])):
        raise DTypeError(f"function lists {var.name} twice; list each tensor and scalar once")
    if any(EMBEDDED in block.annotations for block in all_of(given.body, s_tir.SBlock)):
        cause = "function comes from schedules.schedule, and holds code for TVM's runtime"
        raise DTypeError(f"{cause}; pass the function as it was before that")
    for call in filter(is_packed, all_of(given.body, ir.Call)):
        if not (name := str(getattr(call.args[0], "value", ""))).startswith(RAISE):
            cause = f"function calls {name}, which only TVM's runtime has"
            raise TargetError(f"{cause}; use schedules.schedule and TVM's own build for it")
    return given


def _check_reductions(listed: Sequence[object]) -> None:
    """Refuse the two options of a reduction that `te.create_prim_func` drops without a word."""
    stages = [each.op for each in listed if isinstance(each, te.Tensor)]
    seen = set(stages)
    for stage in stages:
        if isinstance(stage, te.ComputeOp) and isinstance(total := stage.body[0], tirx.Reduce):
            is_whole = isinstance(total.condition, tirx.IntImm) and total.condition
            if total.init or not is_whole:
                raise DTypeError(
                    f"{stage.name} reduces with where= or init=, which TVM ignores; reduce "
                    "if_then_else(condition, value, identity), and add a first value afterwards"
                )
        stages += (new := {each.op for each in stage.input_tensors} - seen)
        seen |= new


def is_packed(call: ir.Call) -> bool:
    return "call_packed" in getattr(call.op, "name", "")


def is_buffer(var: tirx.Var) -> bool:
    return isinstance(var.ty, tirx.BufferType)


def outputs_of(func: tirx.PrimFunc) -> list[Buffer]:
    """Return the parameters that are written. None may need the values that it starts with."""
    blocks = all_of(func.body, s_tir.SBlock)
    whole = {each.buffer: each.source.source for block in blocks for each in block.match_buffers}
    written = {region.source for block in blocks for region in block.writes}
    starts = (all_of(block.init, tirx.BufferStore) for block in blocks if block.init is not None)
    is_set = {store.buffer: True for stores in starts for store in stores}
    for use in all_of(func.body, (tirx.BufferStore, ir.TensorLoad)):
        is_store = isinstance(use, tirx.BufferStore)
        buffer = use.buffer if is_store else use.source
        is_set.setdefault(buffer := whole.get(buffer, buffer), is_store)
        written |= {buffer} if is_store else set()
    passed = {whole.get(each, each) for each in addressed(func.body)} - written
    for each in (each for each in func.params if each in passed):
        cause = f"function passes the address of {each.name}, which may be an input or an output"
        raise DTypeError(f"{cause}; load and store its elements instead")
    outputs = [each for each in func.params if each in written]
    if not outputs:
        raise DTypeError(f"function writes none of its parameters; {_LIST_THEM}")
    for each in (each for each in outputs if not is_set.get(each, True)):
        cause = f"function reads {each.name} and then writes it, so it is both input and output"
        raise DTypeError(f"{cause}; write the result to a tensor of its own")
    return outputs


def dtype_of(buffer: Buffer) -> str:
    if str(buffer.dtype) not in dtypes.DTYPES:
        cause = f"{buffer.name} has the dtype {buffer.dtype}"
        raise DTypeError(f"{cause}; use bool, or a whole or floating dtype of 8 to 64 bits")
    return str(buffer.dtype)


def ports_of(
    inputs: Sequence[tirx.Var], given: Sequence[object], symbols: Symbols
) -> list[Spec | str]:
    """Return each input's spec or scalar type, and make the variables in those known.

    `given` is empty, or has a spec or a scalar for each input.
    """
    if given and len(given) != len(inputs):
        names = ", ".join(each.name for each in inputs)
        raise DTypeError(f"function takes {names}, but got {len(given)} specs; give all or none")
    specs = dict(zip(inputs, given, strict=False))
    for var, spec in specs.items():
        _check_fits(var, spec)
    wanted = {var: spec.shape for var, spec in specs.items() if isinstance(spec, Spec)}
    symbols.taken |= symbols_in(wanted.values())
    axes = [(var, *axis) for var in filter(is_buffer, inputs) for axis in enumerate(var.shape)]
    sizes: dict[tuple[Buffer, int], Size] = {}
    # Lone variables come first, so that they keep their names.
    for var, axis, extent in sorted(axes, key=lambda each: not isinstance(each[2], ir.Var)):
        free = [*{each for each in all_of(extent, ir.Var) if each not in symbols.known}]
        if var in wanted or free:
            hint = extent.name if isinstance(extent, ir.Var) else f"{var.name}_{axis}"
            sizes[var, axis] = wanted[var][axis] if var in wanted else symbols.fresh(hint)
            _solve(extent, free, sizes[var, axis], symbols)
        else:
            sizes[var, axis] = symbols.size(extent)
    for var in (each for each in inputs if not is_buffer(each)):
        if str(getattr(var.ty, "dtype", "")) not in _SCALARS:
            cause = f"the parameter {var.name} is a {getattr(var.ty, 'dtype', 'pointer')}"
            raise DTypeError(f"{cause}; use a bool, an integer, a float32 or a float64")
    return [
        Spec([sizes[var, axis] for axis in range(len(var.shape))], dtype_of(var))
        if is_buffer(var)
        else _SCALARS[str(var.ty.dtype)]
        for var in inputs
    ]


def check_sizes(buffer: Buffer, spec: Spec, symbols: Symbols) -> None:
    """Have an input's sizes equal what the function says of them."""
    for extent, size in zip(buffer.shape, spec.shape, strict=True):
        own = symbols.size(extent)
        if Dim not in (type(own), type(size)) and own != size:
            cause = f"{buffer.name} is given as {spec}, but the function needs {own} in place of"
            raise ShapeError(f"{cause} {size}; give specs that fit it")
        symbols.require_equal(own, size)


def _solve(extent: Expr, free: list[tirx.Var], size: Size, symbols: Symbols) -> None:
    """Find the one unknown of a size such as `2 * n + 1`."""
    terms = tvm.sym.detect_linear_equation(extent, free) if len(free) == 1 else ()
    if terms and isinstance(terms[0], tirx.IntImm) and int(terms[0]) > 0:
        rest = size - symbols.number(terms[1])
        symbols.known[free[0]] = substituted(rest // int(terms[0]), {})


def _check_fits(var: tirx.Var, spec: object) -> None:
    if not is_buffer(var):
        if isinstance(spec, Spec):
            raise DTypeError(f"{var.name} is a scalar, but is given as {spec}; give a number")
    elif not (isinstance(spec, Spec) and (spec.dtype, spec.ndim) == (var.dtype, len(var.shape))):
        takes = f"{var.dtype} of rank {len(var.shape)}"
        raise DTypeError(
            f"{var.name} is given as {spec}, but the function takes {takes}; give that"
        )
