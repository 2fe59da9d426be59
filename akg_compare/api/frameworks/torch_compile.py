"""Registers our functions with `torch.compile`, which runs them on fake tensors without inlining.

Each call is one node of its graph, which its backends trace down to our custom op.
"""

import functools
import inspect
import itertools
import pkgutil
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import guards, source, trace_rules
from torch._subclasses.fake_tensor import fake_tensor_tls

from akg_compare import api, frontend
from akg_compare.api.frameworks import torch_arguments as arguments
from akg_compare.api.frameworks.torch_arguments import Form, entries, form_of, leaves_of, value_of
from akg_compare.api.frameworks.torch_entries import OPERATORS
from akg_compare.api.frameworks.torch_guards import Watch, check_assignments
from akg_compare.api.operators import OperatorFunction
from akg_compare.errors import Error, TraceError
from akg_compare.frontend import pytrees
from akg_compare.frontend.captures import is_constant
from akg_compare.frontend.dispatch.function import Function
from akg_compare.frontend.fusion import Fused
from akg_compare.frontend.pytrees import Entries, PyTree
from akg_compare.frontend.tracing import Array, UserFunction
from akg_compare.interop.columns import reading
from akg_compare.interop.torch_tensors import pinned

# The parameters of operators that decide the program, where any other number is read at run time.
_OPTIONS = ("axis", "keepdims", "equal_nan", "invert")
# torch does not look into these packages, nor into `api` and `frontend` but for `_INTERPRETED`.
_SKIPPED = "compiler interop ir runtime verify"
_INTERPRETED = ("frameworks", "pytrees")


class _Objects:
    """What the graphs refer to by number. As attributes, each is guarded apart from the rest."""


_objects, _numbers = _Objects(), itertools.count()


class _Site:
    """One call in a graph. Its first run, on fake tensors, finds the form of what it gives."""

    def __init__(self, function: int, form: Form) -> None:
        self._function, self._form = function, form
        # The items that the call changes, and what it returns; or why it cannot be in the graph.
        self.outcome: Any = None
        self._dtypes: list[torch.dtype | None] = []

    def run(self, leaves: Sequence[Array]) -> list[Array]:
        if self.outcome is None:
            return self._first_run(leaves)
        (returned, containers, _), (changes, form) = self._call(leaves), self.outcome
        parts = [(new, (entries(containers[at]) or {})[key]) for at, key, new in changes if new]
        results = (leaf for part in (*parts, (form, returned)) for leaf in leaves_of(*part))
        # A backend that runs the graph as it is gets Python's numbers where a trace has tensors.
        pairs = zip(results, self._dtypes, strict=True)
        return [torch.as_tensor(each, dtype=dtype) if dtype else each for each, dtype in pairs]

    def _first_run(self, leaves: Sequence[Array]) -> list[Array]:
        try:
            _refuse_columns(_kept_in(self._form))
            if isinstance(fused := _kept(self._function), Fused):
                check_assignments(fused, [*_kept_in(self._form)])
            returned, containers, before = self._call(leaves)
        except Error as error:
            self.outcome = f"{type(error).__name__}: {error}"
            return []
        results: list[Array] = []
        changes: list[tuple[int, object, Form | None]] = []

        def described(value: PyTree) -> Form:
            return form_of(value, arguments.is_result, results, containers, _keep)

        for at, old in enumerate(before):
            new = entries(containers[at]) or {}
            removed, changed = pytrees.changes(old, new)
            changes += [(at, key, None) for key in removed]
            changes += [(at, key, described(new[key])) for key in changed]
        self.outcome = tuple(changes), described(returned)
        self._dtypes = [getattr(each, "dtype", None) for each in results]
        self._examples = Watch.examples(leaves)
        return results

    def guard(self) -> None:
        """Have torch compile again when a fused function would trace differently."""
        if not isinstance(fused := _kept(self._function), Fused):
            return
        is_plain = all(map(_is_plain, _kept_in(self._form)))
        watch = Watch(fused, is_plain, lambda: self._call(self._examples))

        def install(builder: guards.GuardBuilder, guard: object) -> None:
            reason = [f"what {fused!r} reads is unchanged"]
            builder.guard_manager.root.add_lambda_guard(lambda _: watch.holds(), reason, None)

        guards.install_guard(source.GlobalStateSource().make_guard(install))

    def _call(self, leaves: Sequence[Array]) -> tuple[PyTree, list[PyTree], list[Entries]]:
        """Returns the result, the call's containers, and their items as they were before it."""
        function, containers = _kept(self._function), list[Array]()
        given, named = value_of(self._form, leaves, containers, _kept)
        if not isinstance(function, Fused):
            bound = inspect.signature(function).bind(*given, **named).arguments
            given, named = (), {key: _fixed(n, key in _OPTIONS) for key, n in bound.items()}
        before = [entries(each) or {} for each in containers]
        return function(*given, **named), containers, before


def _fixed(value: PyTree, is_option: bool) -> PyTree:
    if type(value) in (list, tuple):
        return type(value)(_fixed(each, True) for each in value)
    return pinned(value) if is_option else value


def _kept_in(form: Form) -> Iterator[object]:
    if form[0] in (arguments.KEPT, arguments.NESTED):
        yield _kept(form[1])
    for each in form[3] if form[0] == arguments.NESTED else ():
        yield from _kept_in(each)


def _refuse_columns(kept: Iterable[object]) -> None:
    for each in kept:
        if reading.may_be_annotated(each) and hasattr(each, "shape") and not is_constant(each):
            cause = f"the values of a {type(each).__name__} would be fixed in the graph"
            raise TraceError(f"{cause}; pass a tensor")


def _is_plain(kept: object) -> bool:
    return is_constant(kept) or any(kept is each for each in (tuple, list, dict))


@torch.compiler.assume_constant_result
def _keep(value: PyTree) -> int:
    # The graph is dropped with a model or a fused function, so it need not keep one alive.
    is_guarded = isinstance(value, torch.nn.Module | Fused)
    number = next(_numbers)
    setattr(_objects, f"at{number}", weakref.ref(value) if is_guarded else lambda: value)
    return number


def _kept(number: int) -> Any:
    return getattr(_objects, f"at{number}")()


@torch.compiler.assume_constant_result
def _new_site(function: int, form: Form) -> int:
    return _keep(_Site(function, form))


@torch.compiler.assume_constant_result
def _outcome(site: int) -> Any:
    if not isinstance(outcome := _kept(site).outcome, str):
        _kept(site).guard()
    return outcome


@torch.compiler.allow_in_graph
def akg_compare_call(site: int, *leaves: Array) -> list[Array]:
    # A fused function may capture real tensors, which become constants of the graph.
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        return _kept(site).run(leaves)
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


@torch.compiler.disable
def _outside(function: int, given: PyTree, named: PyTree) -> PyTree:
    return _kept(function)(*given, **named)


def _in_graph(function: int, given: PyTree, named: PyTree) -> PyTree:
    """This is the code that `torch.compile` follows."""
    leaves: list[Array] = []
    containers: list[Array] = []
    form = form_of((given, named), arguments.is_operand, leaves, containers, _keep)
    if not any(isinstance(each, torch.Tensor) for each in leaves):
        return _outside(function, given, named)
    leaves = [torch.as_tensor(each) if isinstance(each, np.ndarray) else each for each in leaves]
    site = _new_site(function, form)
    results = akg_compare_call(site, *leaves)
    outcome = _outcome(site)
    if isinstance(outcome, str):
        # Unless the graph must be whole, the call then raises its own error.
        torch._dynamo.graph_break(msg=outcome)
        return _outside(function, given, named)
    for at, key, change in outcome[0]:
        if change is None:
            pytrees.remove(containers[at], key, delattr)
        else:
            pytrees.put(containers[at], key, value_of(change, results, containers, _kept))
    return value_of(outcome[1], results, containers, _kept)


def _substitute(operator: UserFunction) -> None:
    number = _keep(operator)

    def call(*given: PyTree, **named: PyTree) -> PyTree:
        return _in_graph(number, given, named)

    torch.compiler.substitute_in_graph(operator, skip_signature_check=True)(call)


def _call_fused(self: Fused, /, *given: PyTree, **named: PyTree) -> PyTree:
    return _in_graph(_keep(self), given, named)


def _bind_fused(self: Fused, instance: object, owner: type | None = None) -> UserFunction:
    return self if instance is None else functools.partial(_call_fused, self, instance)


def _register() -> None:
    for operator in OPERATORS:
        _substitute(operator)
    vars(Fused.__call__)["_torchdynamo_inline"] = _call_fused
    vars(Fused.__get__)["_torchdynamo_inline"] = _bind_fused
    for name in _SKIPPED.split():
        trace_rules.add(f"akg_compare.{name}")
    for package in (api, frontend):
        for module in pkgutil.iter_modules(package.__path__):
            if module.name not in _INTERPRETED:
                trace_rules.add(f"{package.__name__}.{module.name}")
    # Past a break in the graph, torch must not compile what these call, such as the user's body.
    never = eval_frame._FrameExecStrategy(*[eval_frame._FrameAction.SKIP] * 2)
    for entry in (Fused.__call__, Function.route, OperatorFunction.route):
        eval_frame.set_code_exec_strategy(entry.__code__, never)


_register()
