"""A call on tensors that torch traces, wraps or distributes: it goes through our custom op."""

import contextvars
import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental import symbolic_shapes

from akg_compare import dtypes
from akg_compare.api.frameworks import text, torch_op
from akg_compare.api.frameworks.staged import Slot, Staged, evaluated, stage
from akg_compare.errors import DTypeError, Error, ShapeError, TargetError, TraceError
from akg_compare.frontend.dispatch.function import Function, Results
from akg_compare.frontend.tracing import Array
from akg_compare.interop import kinds, torch_tensors
from akg_compare.interop.torch_tensors import SYMBOLIC, hint, is_distributed
from akg_compare.ir.operands import kind_of
from akg_compare.ir.ops import SHAPING, Op
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Shape

# An array of up to this many bytes is written into the call, and a larger one becomes a tensor.
_WRITTEN_OUT = 4096
# A program with none of these gives each element from the operands' at the same index.
_NOT_ELEMENTWISE = {*SHAPING, Op.REDUCE, Op.POSITION, Op.RANGE, Op.EXPAND, Op.IF_SAME_SHAPE}


class Rehearsed(BaseException):
    """Ends a call once it is traced, if `rehearsing` is set. It holds the trace."""


rehearsing = contextvars.ContextVar("rehearsing", default=False)


def call(function: Function, options: Hashable, out: Array, operands: Sequence[Array]) -> Array:
    results, staged, passed = stage(function, options, operands, _described)
    if rehearsing.get():
        raise Rehearsed(results, staged)
    if out is not None and not isinstance(out, Tensor):
        raise DTypeError(f"out is a {type(out).__name__} beside traced tensors; pass a tensor")
    if out is not None and not passed:
        # Only `out` is traced, and the op needs a tensor to know the device by.
        passed[len(staged.slots)] = torch.zeros((), device=out.device)
        program = staged.program._replace(names=(*staged.program.names, "out"))
        staged = Staged(program, (*staged.slots, Slot(("float32", 0))), staged.guards)
    _guard(staged, [getattr(each, "shape", ()) for each in operands])
    _check_devices(staged, passed, operands)
    tensors = [_tensor(each, staged.program.names[at]) for at, each in passed.items()]
    run = _on_shards if any(map(is_distributed, tensors)) else _through_op
    with torch_tensors.allocating():
        values = run(staged, tensors)
    torch_tensors.warn_if_detached(passed.values(), values)
    return results.pack(values) if out is None else _written(out, results, values[0])


def _described(value: Array, name: str) -> tuple[Slot, Shape]:
    if isinstance(value, Tensor):
        torch_tensors.check_dense(value, name)
        *_, inner = torch_tensors.layers(value._local_tensor if is_distributed(value) else value)
        if not torch_tensors.is_wrapped(inner):
            torch_tensors.check_stored(inner, name)
        return Slot(kind_of(value, name)), tuple(map(hint, value.shape))
    if kinds.TORCH_NUMBER.recognises(value):
        return Slot((dtypes.WEAK_TYPES[SYMBOLIC[type(value).__name__]], 0)), ()
    taken = kinds.take(value, name)
    is_small = getattr(taken, "nbytes", 0) <= _WRITTEN_OUT
    return Slot(kind_of(taken, name), taken if is_small else None), np.shape(taken)


def _tensor(value: Array, name: str) -> Array:
    if isinstance(value, Tensor):
        return value
    if kinds.TORCH_NUMBER.recognises(value):
        dtype = getattr(torch, np.dtype(SYMBOLIC[type(value).__name__]).name)
        if dtype is torch.float64:
            # The compiler keeps a float dynamic only in arithmetic.
            return torch.ones((), dtype=dtype, device="cpu") * value
        return torch.full((), value, dtype=dtype, device="cpu")
    return kinds.TORCH.give(None, np.array(kinds.take(value, name)))


def _guard(staged: Staged, shapes: Sequence[Shape]) -> None:
    """Have torch guard whatever the function's Python code has asked of dynamic sizes."""
    given = sizes.of_arguments(
        [n if isinstance(n, torch.SymInt) else int(n) for n in s] for s in shapes
    )
    for size, value in staged.guards:
        try:
            bool(evaluated(size, given.__getitem__, torch_op.OPERATORS) == value)
        except symbolic_shapes.GuardOnDataDependentSymNode:
            raise TraceError(
                "the function's Python code needs a length that the data decides; make the "
                "selection inside the fused function, or work with its mask"
            ) from None


def _check_devices(staged: Staged, passed: dict[int, Array], operands: Sequence[Array]) -> None:
    places = {at: n.device for at, n in passed.items() if isinstance(n, Tensor)}
    first = next((at for at, device in places.items() if device.type != "cpu"), None)
    if first is None:
        return
    names, device = staged.program.names, places[first]
    for at, ((_, rank), constant) in enumerate(staged.slots):
        own = places.get(at, torch.device("cpu"))
        # As in a plain call, a list or a small captured array is copied to the device.
        is_array = at < len(operands) and isinstance(operands[at], np.ndarray)
        is_copied = constant is not None and not is_array
        if own != device and (own.type != "cpu" or (rank and not is_copied)):
            cause = f"{names[first]} is on {device} but {names[at]} is on {own}"
            raise TargetError(f"{cause}; move them to one device")


def _through_op(staged: Staged, tensors: list[Tensor]) -> list[Tensor]:
    given, _ = torch_op.named([each.shape for each in tensors])
    # Bad shapes are reported here, where torch does not wrap the error.
    staged.shapes(given)
    if any(each.is_meta for each in tensors):
        staged.require_fixed(given, "the meta device")
    try:
        return torch_op.run(text.written(staged), [each.detach() for each in tensors])
    except torch._subclasses.fake_tensor.DynamicOutputShapeException:
        staged.require_fixed(given, "this mode of torch's")
        raise
    except (NotImplementedError, TypeError, AssertionError) as error:
        kind = next((type(n).__name__ for n in tensors if type(n) is not Tensor), None)
        if isinstance(error, Error) or not kind:
            raise
        cause = f"a {kind} among {', '.join(staged.program.names)} does not run custom ops"
        raise DTypeError(f"{cause}; pass plain tensors") from error


def _on_shards(staged: Staged, tensors: list[Tensor]) -> list[Tensor]:
    """Work on each rank's own shards if they line up. Else every rank gathers the whole."""
    from torch.distributed.tensor import DTensor, Replicate

    model = next(filter(is_distributed, tensors))
    mesh, program = model.device_mesh, staged.program
    if any(each.device_mesh != mesh for each in filter(is_distributed, tensors)):
        raise TargetError(f"{', '.join(program.names)} are on several meshes; move them to one")
    if mesh.get_coordinate() is None:
        cause = f"this rank is outside the mesh of {', '.join(program.names)}"
        raise TargetError(f"{cause}; call only on the mesh's own ranks")
    arrays = [each for each in tensors if each.ndim or is_distributed(each)]
    is_local = (
        # A fault on one rank alone would leave the others waiting for it.
        not (program.faults or staged.guards)
        and not any(each.is_partial() for each in model.placements)
        and not any(term.op in _NOT_ELEMENTWISE or term.op is Op.TABLE for term in program.terms)
        and not any(np.ndim(slot.constant) for slot in staged.slots)
        and all(is_distributed(n) and n.placements == model.placements for n in arrays)
        and all(each.shape == model.shape for each in arrays)
        and all(len(n) == model.ndim for n in staged.shapes([(2,) * t.ndim for t in tensors]))
    )
    if is_local:
        shards = [each.to_local() if is_distributed(each) else each for each in tensors]
        lengths = [torch.sym_max(size, 1) for size in model.shape]
        strides = tuple(math.prod(lengths[at + 1 :]) for at in range(model.ndim))
        placing = {"placements": model.placements, "shape": model.shape, "stride": strides}
    else:
        shards = [each.full_tensor() if is_distributed(each) else each for each in tensors]
        placing = {"placements": [Replicate()] * mesh.ndim}
    return [DTensor.from_local(each, mesh, **placing) for each in _through_op(staged, shards)]


def _written(out: Array, results: Results, result: Tensor) -> Array:
    kinds.TORCH.check_out(out)
    if results.is_tuple:
        raise DTypeError("out= takes one array, but the function returns a tuple; omit it")
    pairs = zip(out.shape, result.shape, strict=False)
    are_equal = (symbolic_shapes.guard_or_false(one == other) for one, other in pairs)
    if out.ndim != result.ndim or not all(are_equal):
        cause = f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}"
        raise ShapeError(f"{cause}; pass a tensor of that shape")
    if out.dtype != result.dtype:
        cause = f"out has dtype {out.dtype}, but the result has {result.dtype}"
        raise DTypeError(f"{cause}; pass a tensor of that dtype, or convert the result")
    if not torch_tensors.is_wrapped(out):
        torch_tensors.check_stored(out, "out")
    try:
        return out.copy_(
            result.full_tensor() if is_distributed(result) > is_distributed(out) else result
        )
    except RuntimeError as error:
        fix = "pass a tensor that is batched and placed as the operands are, with no overlap"
        raise ShapeError(f"out cannot take the result ({error}); {fix}") from None
