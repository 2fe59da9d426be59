"""Traces an operator or a fused function on specs, which `infer`, `compile` and `tune` share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from akg_compare import dtypes
from akg_compare.diffing.measure import diff
from akg_compare.errors import DTypeError, TraceError
from akg_compare.ir import inference as provenance
from akg_compare.ir.program import Program
from akg_compare.plan import passes
from akg_compare.runtime import targets
from akg_compare.shapes.axes import Inferred
from akg_compare.shapes.spec import Spec
from akg_compare.trace.fusion import specialise
from akg_compare.trace.tracing import NeedsValue


class Call(NamedTuple):
    """A traced function, and its inputs as given: specs, or samples of Python scalars."""

    program: Program
    is_tuple: bool
    inputs: tuple[Any, ...]

    @property
    def ports(self) -> list[Spec | str]:
        """The inputs, with each scalar replaced by its type."""
        return [
            each if isinstance(each, Spec) else dtypes.WEAK_TYPES[type(each)]
            for each in self.inputs
        ]


def trace(function: Callable[..., Any], specs: Sequence[Any], keywords: dict[str, Any]) -> Call:
    """Trace a call. A keyword is an input if it is a spec, and is fixed otherwise."""
    if not callable(function):
        raise DTypeError(
            f"function is a {type(function).__name__}; pass an operator such as ac.less, or a "
            "fused function"
        )
    if function is diff:
        raise DTypeError("diff can be tuned, but not compiled or inferred; call it on the tensors")
    named = {key: value for key, value in keywords.items() if isinstance(value, Spec)}
    fixed = {key: value for key, value in keywords.items() if key not in named}
    inputs = (*specs, *named.values())
    for position, each in enumerate(specs, 1):
        if not isinstance(each, Spec) and type(each) not in dtypes.WEAK_TYPES:
            raise DTypeError(
                f"spec {position} is a {type(each).__name__}; describe an array with "
                "ac.Spec(shape, dtype), and give options by keyword"
            )
    try:
        inspect.signature(function).bind(*specs, **keywords)
    except TypeError as error:
        raise DTypeError(f"the specs do not fit {name_of(function)}: {error}") from None
    kinds = tuple(
        (i.dtype, i.ndim) if isinstance(i, Spec) else (dtypes.WEAK_TYPES[type(i)], 0)
        for i in inputs
    )
    try:
        traced = specialise(function, kinds, tuple(named), fixed)
    except NeedsValue as need:
        raise TraceError(
            f"spec {need.position + 1} is used as an option; give it by keyword"
        ) from None
    if traced.captured:
        raise TraceError(
            f"{name_of(function)} uses an array that is not among the specs; make it an argument"
        )
    return Call(traced.program, traced.is_tuple, inputs)


def infer(function: Callable[..., Any], /, *specs: Any, **options: Any) -> Any:
    """Return the result's spec, or a tuple of them, with nothing compiled.

    Each is an `Inferred`, which also says which input axis feeds each of its axes.

    >>> mask = ac.infer(ac.less_equal, ac.Spec(("h", "w", 3), "uint8"), ac.Spec((3,), "uint8"))
    >>> mask == ac.Spec(("h", "w", 3), "bool"), mask.input_axes(-1)
    (True, (2, 0))
    """
    call = trace(function, specs, options)
    results = inferred(call.program, call.inputs)
    return tuple(results) if call.is_tuple else results[0]


def inferred(program: Program, inputs: Sequence[Any]) -> list[Inferred]:
    """Return the spec of each of a program's results."""
    shapes = [each.shape if isinstance(each, Spec) else () for each in inputs]
    terms, found = passes.resolve(program, shapes)
    ranks = [len(shape) for shape in shapes]
    return [
        Inferred(
            found[result], terms[result].dtype, inputs, provenance.sources(terms, ranks, result)
        )
        for result in program.results
    ]


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def target_of(target: Any) -> targets.Target:
    """Return the target that a name, a TVM target or its dict stands for."""
    kind = targets.kind_of(target)
    if not isinstance(target, str):
        from akg_compare.codegen import tvm_targets

        return tvm_targets.describe(target) or target_of(kind)
    if target == "cuda":
        from akg_compare.runtime import driver

        return driver.default_target()
    return targets.host() if target in ("cpu", "llvm") else targets.named(target)
