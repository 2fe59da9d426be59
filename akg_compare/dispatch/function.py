"""The one path of a call: look at the operands' kinds, then trace, plan and run."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.dispatch.host import CompilingHostRunner
from akg_compare.dispatch.running import remember
from akg_compare.dtypes import WEAK_TYPES
from akg_compare.errors import DTypeError
from akg_compare.interop import arrays, dlpack
from akg_compare.interop.te_tensors import Complex
from akg_compare.ir import nodes
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node
from akg_compare.ir.program import Program, finish
from akg_compare.runtime import _native
from akg_compare.runtime.cache import Binary

# A dtype and a rank. A rank of None is a NumPy scalar that travels as a Python one.
Kind = tuple[str, int | None]

_NATIVE_TYPES = {np.ndarray, *WEAK_TYPES}
_functions: weakref.WeakSet[Function] = weakref.WeakSet()


class Results(NamedTuple):
    """What a trace gives: nodes, whether they came as a tuple, and the arrays that it captured."""

    nodes: Sequence[Node]
    is_tuple: bool = False
    captured: Sequence[Any] = ()
    # Makes a named tuple, if that is what the function returned.
    named: Callable[[Sequence[Any]], Any] | None = None

    def pack(self, values: Sequence[Any]) -> Any:
        """Return a value for each node, in the form that the function returned."""
        return _pack(self, values)


class Specialised(NamedTuple):
    """A function for one signature, with its plans for each target."""

    program: Program
    is_tuple: bool
    captured: Sequence[Any]
    runners: dict[str, Any]
    named: Callable[[Sequence[Any]], Any] | None = None

    def pack(self, values: Sequence[Any]) -> Any:
        """Return a value for each result, in the form that the function returned."""
        return _pack(self, values)


def _pack(form: Results | Specialised, values: Sequence[Any]) -> Any:
    return (form.named or tuple)(values) if form.is_tuple else values[0]


def build(*request: Any) -> Binary:
    """Compile a kernel. This is where a cache miss first imports TVM."""
    from akg_compare.codegen import building

    return building.build(*request)


def forget_plans() -> None:
    """Make every function plan again, and so see new tuning records."""
    for function in list(_functions):
        function.table.clear()
        function.traces.clear()


class Function:
    """An operator or a fused function. `call(options, out, *operands)` runs it.

    Options are whatever is fixed at trace time. They are hashable, and None when there are none.
    """

    def __init__(self) -> None:
        self.table: dict[Any, Any] = {}
        self.traces: dict[Any, Specialised] = {}
        self.call: Callable[..., Any] = functools.partial(_native.call, self.table, self.route)
        _functions.add(self)

    def names(self, options: Any, count: int) -> Sequence[str]:
        """Return what error messages call the operands."""
        raise NotImplementedError

    def trace(self, options: Any, operands: list[Node]) -> Results:
        """Build the results from a node for each operand."""
        raise NotImplementedError

    def traced(self, options: Any, kinds: tuple[Kind, ...]) -> Specialised:
        """Return the program for operands of these kinds, tracing it the first time."""
        found = self.traces.get((options, kinds))
        if found is None:
            results = self.trace(options, [_argument(*each) for each in enumerate(kinds)])
            names = [
                *self.names(options, len(kinds)),
                *["a captured array"] * len(results.captured),
            ]
            found = Specialised(
                finish(results.nodes, names), results.is_tuple, results.captured, {}, results.named
            )
            remember(self.traces, (options, kinds), found)
        return found

    def route(self, options: Any, out: Any, operands: tuple[Any, ...]) -> Any:
        """Handle a call that has no native plan yet, or whose operands are not plain arrays."""
        if out is None and (shared := arrays.share_plain_torch(operands)):
            return _each(arrays.to_torch, self.call(options, None, *shared))
        names = self.names(options, len(operands))
        unusual = [each for each in operands if type(each) not in _NATIVE_TYPES]
        if any(map(is_te, unusual)):
            return self._on_te(options, out, operands, names)
        if any(map(is_dask, unusual)):
            from akg_compare.dispatch import on_dask as blockwise

            return blockwise.apply(self, options, out, operands)
        if any(map(dlpack.is_on_gpu, (*unusual, out))):
            from akg_compare.dispatch import on_gpu

            return on_gpu.apply(self, options, out, operands)
        taken = [arrays.take(each, name) for each, name in zip(operands, names, strict=True)]
        target = None if out is None else arrays.take_out(out)
        if target is not out or any(
            new is not old for new, old in zip(taken, operands, strict=True)
        ):
            result = self.call(options, target, *taken)
            if out is not None:
                arrays.mark_written(out)
                return out
            give = arrays.giver(unusual)
            return result if give is None else _each(give, result)
        return self._on_host(options, out, taken)

    def _on_host(self, options: Any, out: Any, operands: list[Any]) -> Any:
        views = [arrays.view_of(each) for each in operands]
        traced = self.traced(options, tuple((view.dtype, len(view.shape)) for view in views))
        captured = [arrays.take(each, "a captured array") for each in traced.captured]
        if "cpu" not in traced.runners:
            traced.runners["cpu"] = CompilingHostRunner(traced.program, traced.is_tuple, build)
        runner = traced.runners["cpu"]
        if not captured and not traced.named:
            return runner.run(out, operands, self.table, options)
        result = runner.run(out, [*operands, *captured])
        return traced.pack(result) if traced.is_tuple else result

    def _on_te(self, options: Any, out: Any, operands: Sequence[Any], names: Sequence[str]) -> Any:
        from akg_compare.te import user_tensors as te_operators

        if out is not None:
            raise DTypeError("out= takes an array, but TE tensors give a new tensor; leave it away")
        traces: list[Results] = []

        def trace(operand_nodes: list[Node]) -> Sequence[Node]:
            results = self.trace(options, operand_nodes)
            if results.captured:
                raise DTypeError(
                    "the function uses a captured array or tensor beside TE tensors; pass it as an "
                    "argument, as a te.placeholder"
                )
            traces.append(results)
            return results.nodes

        tensors = te_operators.apply(trace, operands, names)
        return traces[0].pack(tensors)


def _each(give: Callable[[Any], Any], result: Any) -> Any:
    if not isinstance(result, tuple):
        return give(result)
    return getattr(result, "_make", tuple)(map(give, result))


def is_te(operand: Any) -> bool:
    """Say whether this is a TE tensor, without importing TVM."""
    return isinstance(operand, (Complex, getattr(sys.modules.get("tvm.te"), "Tensor", Complex)))


def is_dask(operand: Any) -> bool:
    """Say whether this is a Dask array, without importing Dask."""
    return isinstance(operand, getattr(sys.modules.get("dask.array"), "Array", ()))


def _argument(position: int, kind: Kind) -> Node:
    dtype, rank = kind
    if rank is not None:
        return nodes.argument(position, dtype, rank)
    weak = WEAK_TYPES[type(np.zeros((), dtypes.to_numpy(dtype)).item())]
    return convert(nodes.argument(position, weak, 0), dtype)
