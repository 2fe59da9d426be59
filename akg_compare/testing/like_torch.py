"""`assert_close`, as `torch.testing` has it."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.api.extension import Array
from akg_compare.forks import no_fork
from akg_compare.interop import kinds, torch_tensors
from akg_compare.ir.shapes.rules import MAX_RANK
from akg_compare.testing import rules
from akg_compare.testing.verdict import Case, passes
from akg_compare.verify.tensors.operands import default_tolerances

Path = tuple[object, ...]
# torch has no promotion for these, so its assertion treats them as int64.
_WIDE_UNSIGNED = ("uint16", "uint32", "uint64")
_NUMBERS = (float, int, np.float16, np.float32, np.float64)


class _Options(NamedTuple):
    allow_subclasses: bool
    rtol: Array
    atol: Array
    equal_nan: bool
    check_device: bool
    check_dtype: bool
    check_layout: bool
    check_stride: bool


def assert_close(
    actual: object,
    expected: object,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Do as `torch.testing.assert_close` does, in one pass, and say where a failure is.

    The arguments and the verdict are torch's, which must be installed. What no kernel can judge,
    such as a sparse tensor, goes to torch's own function.

    >>> ac.testing.assert_close({"w": np.float32([1, 2])}, {"w": np.float32([1, 2.000001])})
    """
    __tracebackhide__ = True
    torch = _torch()
    checks = check_device, check_dtype, check_layout, check_stride
    options = _Options(allow_subclasses, rtol, atol, equal_nan, *checks)
    failing, left, has_judged = None, [], False
    for path, one, other in _leaves(actual, expected, ()) if _suits_kernels(options) else ():
        case = _case(one, other, options)
        verdict = case and passes(case)
        # A single number that fails has no place to report.
        if case is None or verdict is None or not (verdict or case.actual.ndim):
            left.append((one, other))
            continue
        has_judged = True
        if not verdict:
            failing = failing or (case, path)
    # Which of several faults is reported, and as which exception, is left to torch.
    if not has_judged or (left and not _original_accepts(left, options)):
        torch.testing.assert_close(actual, expected, **options._asdict(), msg=msg)
    elif failing:
        if isinstance(msg, str):
            raise AssertionError(msg)
        message = _message(*failing)
        raise AssertionError(msg(message) if callable(msg) else message)


def _torch() -> ModuleType:
    if "torch" not in sys.modules:
        with no_fork:
            import torch  # noqa: F401
    return sys.modules["torch"]


def _original_accepts(pairs: list[tuple[object, object]], options: _Options) -> bool:
    try:
        _torch().testing.assert_close(*zip(*pairs, strict=True), **options._asdict())
    except Exception:
        return False
    return True


def _leaves(actual: Array, expected: Array, path: Path) -> Iterator[tuple[Path, object, object]]:
    """Yield what is compared, in the original's order. Containers that disagree stay whole."""
    keys: Any = None
    if isinstance(actual, Sequence) and isinstance(expected, Sequence):
        is_text = isinstance(actual, str) or isinstance(expected, str)
        keys = range(len(actual)) if not is_text and len(actual) == len(expected) else None
    elif isinstance(actual, Mapping) and isinstance(expected, Mapping):
        keys = _in_order(set(actual.keys())) if set(actual.keys()) == set(expected.keys()) else None
    if keys is None:
        yield path, actual, expected
    for key in keys or ():
        yield from _leaves(actual[key], expected[key], (*path, key))


def _in_order(keys: set[Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return list(keys)


def _suits_kernels(options: _Options) -> bool:
    """Say whether torch would take these options, and is computing rather than recording."""
    are_default = options.rtol is None and options.atol is None
    return (
        type(options.equal_nan) is bool
        and (are_default or (_is_tolerance(options.rtol) and _is_tolerance(options.atol)))
        and not _torch().compiler.is_compiling()
        and not torch_tensors.is_tracing()
    )


def _is_tolerance(value: Array) -> bool:
    if type(value) is _torch().Tensor and _has_kernel(value):
        is_number = not value.ndim and value.is_floating_point() and not value.requires_grad
        return is_number and float(value) >= 0
    return type(value) in _NUMBERS and value >= 0 and (type(value) is not int or value < 2**63)


def _has_kernel(tensor: Array) -> bool:
    torch = _torch()
    return (
        tensor.layout is torch.strided
        and (tensor.is_cpu or (tensor.is_cuda and not torch.version.hip))
        and not (tensor.is_nested or tensor._is_zerotensor() or torch_tensors.is_wrapped(tensor))
        and tensor.ndim <= MAX_RANK
        and tensor.numel() > 0
    )


def _case(actual: Array, expected: Array, options: _Options) -> Case | None:
    """Return what a kernel can judge: two dense tensors that agree in all but their values."""
    torch = _torch()
    if type(actual) is type(expected) is np.ndarray:
        try:
            actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        except Exception:
            return None
    plain = (torch.Tensor, torch.nn.Parameter)
    if not (
        type(actual) in plain
        and type(expected) in plain
        and (options.allow_subclasses or type(actual) is type(expected))
        and _has_kernel(actual)
        and _has_kernel(expected)
        and actual.shape == expected.shape
        and not (options.check_dtype and actual.dtype != expected.dtype)
        and not (options.check_stride and actual.stride() != expected.stride())
    ):
        return None
    if actual.device != expected.device:
        if options.check_device:
            return None
        actual, expected = actual.cpu(), expected.cpu()
    given = None if options.rtol is None else (float(options.rtol), float(options.atol))
    types = actual.dtype, expected.dtype
    rtol, atol = given or default_tolerances(*map(_name, types))
    rule = rule_for(*types, torch.get_default_dtype(), rtol == atol == 0, actual.is_cuda)
    if rule is None:
        return None
    if actual.is_cpu:
        actual = kinds.TORCH.to_numpy(actual, "actual")
        expected = kinds.TORCH.to_numpy(expected, "expected")
    return Case(rule, actual, expected, rtol, atol, options.equal_nan)


@functools.cache
def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def rule_for(
    actual: object, expected: object, default_float: object, is_exact: bool, is_on_gpu: bool
) -> rules.Closeness | None:
    """Return the rule for tensors of two of torch's dtypes, if a kernel can follow torch there."""
    torch, names = _torch(), {_name(actual), _name(expected)}
    if not names <= {*dtypes.DTYPES}:
        return None
    # torch compares float8 only exactly, and only with the same dtype.
    if not names.isdisjoint(dtypes.FLOAT8) and not (is_exact and actual == expected):
        return None
    common = _name(actual)
    if actual != expected:
        signed = (torch.int64 if _name(n) in _WIDE_UNSIGNED else n for n in (actual, expected))
        common = _name(torch.promote_types(*signed))
    if is_exact:
        return rules.Closeness(rules.exactly, common)
    measured_in = common if dtypes.is_inexact(common) else _name(default_float)
    is_narrow_on_gpu = is_on_gpu and dtypes.itemsize(measured_in) == 2
    return rules.Closeness(rules.by_torch, common, measured_in, is_narrow_on_gpu)


def _message(case: Case, path: Path) -> str:
    with no_fork:
        from akg_compare.testing.failure import Failure
    found, is_exact = Failure(case), case.rule.judge is rules.exactly
    # The original quotes the word for float8, and tests match on its text.
    equal = "'equal'" if case.rule.common in dtypes.FLOAT8 else "equal"
    share = found.mismatches / found.size
    lines = [
        f"Tensor-likes are not {equal if is_exact else 'close'}!\n",
        f"Mismatched elements: {found.mismatches} / {found.size} ({share:.1%})",
    ]
    for kind, error, at, allowed in (
        ("absolute", found.by_absolute.absolute, found.by_absolute.at, case.atol),
        ("relative", found.by_relative.relative, found.by_relative.at, case.rtol),
    ):
        limit = "" if is_exact else f" (up to {allowed} allowed)"
        lines.append(f"Greatest {kind} difference: {error} at index {at}{limit}")
    lines += found.whereabouts()
    if path:
        lines.append(f"\nThe failure occurred for item {''.join(str([key]) for key in path)}")
    return "\n".join(lines)
