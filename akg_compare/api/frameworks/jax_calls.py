"""Calls whose results are JAX arrays: at once, or as a custom call in what JAX traces.

Unless `jax_enable_x64` is set, JAX would cut a 64-bit result to 32 bits without a word. Here a
kernel narrows it, and checks that no value changed.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from akg_compare import dtypes, versions
from akg_compare.api.frameworks import xla_plans
from akg_compare.api.frameworks.staged import Slot, Staged, stage
from akg_compare.api.frameworks.xla_plans import Buffer
from akg_compare.errors import DTypeError, TraceError
from akg_compare.frontend.dispatch.function import Function, Results, Unfinished
from akg_compare.frontend.tracing import Array
from akg_compare.interop import gradients, kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.dlpack_tensors import handed_over
from akg_compare.interop.session import read
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import kind_of
from akg_compare.ir.shapes.dims import Shape


class _Narrowing(Function):
    """Gives an array in the dtype that is its option, and whether that kept every value."""

    def names(self, options: Hashable, count: int) -> Sequence[str]:
        return ["the result"]

    def trace(self, options: Any, operands: list[Node], shapes: object) -> Results:
        return Results(xla_plans.narrowed(operands[0], options), True)


_narrowing = _Narrowing().call


def _held_as(dtype: str) -> str:
    return dtypes.name_of(jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtype)))


def _narrowed(result: Array, dtype: str, names: Sequence[str]) -> Array:
    if (wide := dtypes.name_of(result.dtype)) == dtype:
        return result
    narrow, is_exact = _narrowing(dtype, None, result)
    if not read(is_exact):
        raise xla_plans.not_held(wide, dtype, names)
    return narrow


def eager(function: Function, options: Hashable, out: Array, operands: Sequence[Array]) -> Array:
    names, model = function.names(options, len(operands)), kinds.model_of(operands)
    bare = (
        _bare(each, name) if kinds.JAX.recognises(each) else each
        for each, name in zip(operands, names, strict=True)
    )
    result = function.call(options, out, *bare)
    if out is not None:
        return result

    def given(value: Array) -> Array:
        if (place := kinds.place_of(value)) is Place.TRACED:
            return value
        if place is Place.HOST:
            value = kinds.take(value, "the result")
        return _placed(_narrowed(value, _held_as(dtypes.name_of(value.dtype)), names), model)

    if isinstance(result, Unfinished):
        # Those that become Python numbers, or are written to other arrays, never reach JAX.
        arrays = result.results.outcome.arrays()
        values = [given(each) if at in arrays else each for at, each in enumerate(result.values)]
        return result._replace(values=values)
    return tuple(map(given, result)) if isinstance(result, tuple) else given(result)


def _bare(array: jax.Array, name: str) -> Array:
    is_on_gpu = kinds.JAX.place(array) is Place.GPU
    return kinds.JAX.readable(array, name) if is_on_gpu else kinds.JAX.to_numpy(array, name)


def _placed(result: Array, model: jax.Array) -> Array:
    """Return a result on the devices of `model`, and sharded like it if it has its shape."""
    sharding = model.sharding
    is_on_gpu = kinds.place_of(result) is Place.GPU
    if len(sharding.device_set) == 1 and (is_on_gpu or not model.committed):
        # `jnp.asarray` would copy it.
        return handed_over(result, model) if is_on_gpu else jax.device_put(np.asarray(result))
    if result.shape != model.shape and isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.device_put(handed_over(result, model) if is_on_gpu else np.asarray(result), sharding)


def traced(function: Function, options: Hashable, out: Array, operands: Sequence[Array]) -> Array:
    versions.require("jax", "a call that JAX traces")
    if out is not None:
        raise DTypeError("out= cannot be written while JAX traces; use the returned array")
    has_dtype = any(
        np.ndim(n) or not getattr(n, "weak_type", True) for n in operands if hasattr(n, "dtype")
    )
    results, staged, passed = stage(
        function, options, operands, functools.partial(_described, has_dtype)
    )
    staged.require_fixed([each.shape for each in passed.values()], "JAX's tracing")
    return results.pack(_differentiable(staged, function.is_users)(*passed.values()))


def _described(has_dtype: bool, value: Array, name: str) -> tuple[Slot, Shape]:
    if not kinds.JAX.recognises(value):
        # It stays out of JAX, which might narrow it.
        taken = kinds.take(value, name)
        taken = taken.copy() if isinstance(taken, np.ndarray) else taken
        return Slot(kind_of(taken, name), taken), np.shape(taken)
    if not all(isinstance(size, int) for size in value.shape):
        raise TraceError(f"{name} has the symbolic shape {value.shape}; trace it with fixed sizes")
    if not isinstance(value, jax.core.Tracer):
        kinds.JAX.readable(value, name)
    kind = kind_of(value, name)
    if has_dtype and not value.ndim and value.weak_type:
        # `jit` has made this of a Python scalar, which takes the dtype of the arrays beside it.
        kind = kind_of(np.zeros((), value.dtype).item())
    return Slot(kind), value.shape


def _differentiable(staged: Staged, is_users: bool) -> Callable[..., list[jax.Array]]:
    """As in torch, results are constants to differentiation."""
    call = jax.custom_jvp(_mappable(staged, [*map(_held_as, staged.dtypes)]))

    def without_tangents(primals: Sequence[jax.Array], _: object) -> tuple[list[Array], ...]:
        if any(map(dtypes.is_inexact, staged.dtypes)):
            if is_users:
                raise TraceError(
                    "a fused function's float result has no gradient, and JAX would take it for "
                    "0; return just the mask and apply it outside, or pass jax.lax.stop_gradient(x)"
                )
            gradients.warn("jax.lax.stop_gradient(array)")
        results = call(*primals)
        zeros = (
            jax.numpy.zeros_like(n)
            if dtypes.is_inexact(dtype)
            else np.zeros(n.shape, jax.dtypes.float0)
            for n, dtype in zip(results, staged.dtypes, strict=True)
        )
        return results, [*zeros]

    call.defjvp(without_tangents)
    return call


def _mappable(staged: Staged, held: Sequence[str]) -> Callable[..., list[jax.Array]]:
    """The results keep the dtypes `held`, though `jax_enable_x64` may change before a `vmap`."""
    call = jax.custom_batching.custom_vmap(functools.partial(_custom_call, staged, held))

    def mapped(_: int, is_mapped: Sequence[bool], *arrays: jax.Array) -> tuple[object, ...]:
        def turn(parts: dict[int, jax.Array]) -> list[jax.Array]:
            return call(*(parts.get(at, each) for at, each in enumerate(arrays)))

        given = [each.shape[has:] for each, has in zip(arrays, is_mapped, strict=True)]
        if (batched := staged.batched(given, is_mapped)).loops:
            results = jax.lax.map(turn, dict(itertools.compress(enumerate(arrays), is_mapped)))
        else:
            results = _mappable(batched, held)(*arrays)
        return results, [True] * len(results)

    call.def_vmap(mapped)
    return call


def _custom_call(staged: Staged, held: Sequence[str], *arrays: jax.Array) -> list[Array]:
    shapes = staged.shapes([each.shape for each in arrays])
    results = [*map(Buffer, held, shapes)]
    rest, slots, operands, buffers = iter(arrays), [], [], []
    for slot in staged.slots:
        # XLA keeps a captured array with the program, and on its device.
        is_captured = isinstance(slot.constant, np.ndarray)
        slots.append(Slot(slot.kind) if is_captured else slot)
        if is_captured or slot.constant is None:
            each = slot.constant if is_captured else next(rest)
            buffers.append(Buffer(dtypes.name_of(each.dtype), each.shape, is_captured))
            operands.append(np.asarray(each).ravel().view(np.uint8) if is_captured else each)
    call = xla_plans.written(Staged(staged.program, tuple(slots), ()), buffers, results)
    promised = [jax.ShapeDtypeStruct(each.shape, dtypes.to_numpy(each.dtype)) for each in results]
    # Under `shard_map`, the results would be taken for the same on every device.
    axes = {axis for each in arrays for axis in _varying_axes(jax.typeof(each))}
    made = jax.ffi.ffi_call(xla_plans.TARGET, promised)(
        *(_made_varying(each, axes) for each in operands), call=call
    )
    return [_made_varying(each, axes) for each in made]


def _varying_axes(kind: jax.core.ShapedArray) -> Iterable[Hashable]:
    """JAX 0.10 renamed them."""
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def _made_varying(array: Array, axes: set[Hashable]) -> Array:
    if not (missing := tuple(axes.difference(_varying_axes(jax.typeof(array))))):
        return array
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, missing, to="varying")
    return jax.lax.pvary(array, missing)


# A JAX that is too old for this still makes calls that are not traced.
if not versions.is_too_old("jax"):
    for _platform, _handler in xla_plans.HANDLERS.items():
        _stages = {"instantiate": _handler, "execute": _handler}
        jax.ffi.register_ffi_target(xla_plans.TARGET, _stages, _platform)
