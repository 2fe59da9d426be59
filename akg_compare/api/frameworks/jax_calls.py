"""Calls whose results are JAX arrays: at once, or as a callback in what JAX traces.

Unless `jax_enable_x64` is set, JAX would cut a 64-bit result to 32 bits without a word. Here a
kernel narrows it, and checks that no value changed.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from akg_compare import dtypes, versions
from akg_compare.api.frameworks.staged import Replay, Slot, Staged, stage
from akg_compare.errors import DTypeError, TraceError
from akg_compare.frontend.dispatch.function import Function, Results, Unfinished
from akg_compare.frontend.tracing import Array
from akg_compare.interop import gradients, kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.dlpack_tensors import handed_over
from akg_compare.interop.session import read
from akg_compare.ir import comparing
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import kind_of
from akg_compare.ir.reductions import reduce
from akg_compare.ir.shapes.dims import Shape


class _Narrowing(Function):
    """Gives an array in the dtype that is its option, and whether that kept every value."""

    def names(self, options: Hashable, count: int) -> Sequence[str]:
        return ["the result"]

    def trace(self, options: Any, operands: list[Node], shapes: object) -> Results:
        narrow = convert(wide := operands[0], options)
        is_same = comparing.equal(convert(narrow, wide.dtype), wide, equal_nan=True)
        return Results([narrow, reduce("all", is_same)], True)


_narrowing = _Narrowing().call


def _held_as(dtype: str) -> str:
    return dtypes.name_of(jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtype)))


def _narrowed(result: Array, dtype: str, names: Sequence[str]) -> Array:
    if (wide := dtypes.name_of(result.dtype)) == dtype:
        return result
    narrow, is_exact = _narrowing(dtype, None, result)
    if not read(is_exact):
        raise DTypeError(
            f"the {wide} result of {', '.join(dict.fromkeys(names))} has values that JAX's {dtype} "
            f"cannot hold; set jax_enable_x64, or end a fused function with .astype('{dtype}')"
        )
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
    library, sharding = model.__array_namespace__(), model.sharding
    is_on_gpu = kinds.place_of(result) is Place.GPU
    if len(sharding.device_set) == 1 and (is_on_gpu or not model.committed):
        return handed_over(result, model) if is_on_gpu else library.asarray(result)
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
    call = jax.custom_jvp(_mappable(staged))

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


def _mappable(staged: Staged) -> Callable[..., list[jax.Array]]:
    call = jax.custom_batching.custom_vmap(functools.partial(_called_back, staged))

    def mapped(_: int, is_mapped: Sequence[bool], *arrays: jax.Array) -> tuple[object, ...]:
        given = [each.shape[has:] for each, has in zip(arrays, is_mapped, strict=True)]
        results = _mappable(staged.batched(given, is_mapped))(*arrays)
        return results, [True] * len(results)

    call.def_vmap(mapped)
    return call


def _called_back(staged: Staged, *arrays: jax.Array) -> list[Array]:
    # A JAX that is too old for this still makes calls that are not traced.
    from jax.experimental.buffer_callback import buffer_callback

    shapes, replay = staged.shapes([each.shape for each in arrays]), Replay(staged)
    held = [*map(_held_as, staged.dtypes)]
    promised = [*map(jax.ShapeDtypeStruct, shapes, map(dtypes.to_numpy, held))]
    is_direct = len(held) == 1 and held == staged.dtypes

    def fill(_: object, outs: Sequence[Array], *buffers: Array) -> None:
        outs, buffers = [*map(np.asarray, outs)], (*map(np.asarray, buffers),)
        for index, parts in replay.turns(buffers) if staged.loops else [((), buffers)]:
            targets = [each[(*index, ...)] for each in outs]
            if is_direct:
                replay.run(parts, targets[0])
                continue
            for target, result, dtype in zip(targets, replay.run(parts), held, strict=True):
                target[...] = _narrowed(result, dtype, staged.program.names)

    def on_copies(*copies: Array) -> list[Array]:
        outs = [np.empty(each.shape, each.dtype) for each in promised]
        fill(None, outs, *map(np.asarray, copies))
        return outs

    results = jax.lax.platform_dependent(
        *arrays,
        cpu=buffer_callback(fill, promised),
        default=functools.partial(jax.pure_callback, on_copies, promised),
    )
    # Under `shard_map`, a callback's results would be taken for the same on every device.
    varying = tuple({axis for each in arrays for axis in _varying_axes(jax.typeof(each))})
    return [_made_varying(each, varying) if varying else each for each in results]


def _varying_axes(kind: jax.core.ShapedArray) -> Iterable[Hashable]:
    """JAX 0.10 renamed them."""
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def _made_varying(array: jax.Array, axes: Sequence[Hashable]) -> Array:
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, axes, to="varying")
    return jax.lax.pvary(array, axes)
