"""Teaches `torch.compile` our functions. It does not read them, but runs them on its fake tensors.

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

from akg_compare import api
from akg_compare.api.frameworks import torch_arguments as arguments
from akg_compare.api.frameworks.torch_arguments import entries, form_of, leaves_of, value_of
from akg_compare.api.frameworks.torch_entries import OPERATORS
from akg_compare.api.frameworks.torch_guards import Watch, check_assignments
from akg_compare.api.operators import OperatorFunction
from akg_compare.errors import Error, TraceError
from akg_compare.frontend.captures import is_constant
from akg_compare.frontend.dispatch.function import Function
from akg_compare.frontend.fusion import Fused
from akg_compare.interop.columns import reading
from akg_compare.interop.torch_tensors import pinned

# The parameters of operators that decide the program, where any other number is read at run time.
_OPTIONS = ("axis", "keepdims", "equal_nan", "invert")
_UNREAD = "compiler frontend interop ir runtime verify"


class _Objects:
    """What the graphs refer to by number. As attributes, each is guarded apart from the rest."""


_objects, _numbers = _Objects(), itertools.count()


class _Site:
    """One call in a graph. Its first run, on fake tensors, finds the form of what it gives."""

    def __init__(self, function: int, form: Any) -> None:
        self._function, self._form = function, form
        # The items that the call changes, and what it returns; or why it cannot be in the graph.
        self.outcome: Any = None
        self._dtypes: list[Any] = []

    def run(self, leaves: Sequence[Any]) -> list[Any]:
        if self.outcome is None:
            return self._first_run(leaves)
        (returned, containers, _), (changes, form) = self._call(leaves), self.outcome
        parts = [(new, (entries(containers[at]) or {})[key]) for at, key, new in changes if new]
        results = (leaf for part in (*parts, (form, returned)) for leaf in leaves_of(*part))
        # A backend that runs the graph as it is gets Python's numbers where a trace has tensors.
        pairs = zip(results, self._dtypes, strict=True)
        return [torch.as_tensor(each, dtype=dtype) if dtype else each for each, dtype in pairs]

    def _first_run(self, leaves: Sequence[Any]) -> list[Any]:
        try:
            _refuse_columns(_kept_in(self._form))
            if isinstance(fused := _kept(self._function), Fused):
                check_assignments(fused, [*_kept_in(self._form)])
            returned, containers, before = self._call(leaves)
        except Error as error:
            self.outcome = f"{type(error).__name__}: {error}"
            return []
        results: list[Any] = []
        changes: list[tuple[int, Any, Any]] = []

        def described(value: Any) -> Any:
            return form_of(value, arguments.is_result, results, containers, _keep)

        for at, old in enumerate(before):
            new = entries(containers[at]) or {}
            changes += [(at, key, None) for key in reversed(old) if key not in new]
            changed = (key for key in new if key not in old or new[key] is not old[key])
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

        def install(builder: Any, guard: Any) -> None:
            reason = [f"what {fused!r} reads is unchanged"]
            builder.guard_manager.root.add_lambda_guard(lambda _: watch.holds(), reason, None)

        guards.install_guard(source.GlobalStateSource().make_guard(install))

    def _call(self, leaves: Sequence[Any]) -> tuple[Any, list[Any], list[dict[Any, Any]]]:
        """Returns the result, the call's containers, and their items as they were before it."""
        function, containers = _kept(self._function), list[Any]()
        given, named = value_of(self._form, leaves, containers, _kept)
        if not isinstance(function, Fused):
            bound = inspect.signature(function).bind(*given, **named).arguments
            given, named = (), {key: _fixed(n, key in _OPTIONS) for key, n in bound.items()}
        before = [entries(each) or {} for each in containers]
        return function(*given, **named), containers, before


def _fixed(value: Any, is_option: bool) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_fixed(each, True) for each in value)
    return pinned(value) if is_option else value


def _kept_in(form: Any) -> Iterator[Any]:
    if form[0] in (arguments.KEPT, arguments.NESTED):
        yield _kept(form[1])
    for each in form[3] if form[0] == arguments.NESTED else ():
        yield from _kept_in(each)


def _refuse_columns(kept: Iterable[Any]) -> None:
    for each in kept:
        if reading.may_be_annotated(each) and hasattr(each, "shape") and not is_constant(each):
            cause = f"the values of a {type(each).__name__} would be fixed in the graph"
            raise TraceError(f"{cause}; pass a tensor")


def _is_plain(kept: Any) -> bool:
    return is_constant(kept) or any(kept is each for each in (tuple, list, dict))


@torch.compiler.assume_constant_result
def _keep(value: Any) -> int:
    # The graph is dropped with a model or a fused function, so it need not keep one alive.
    is_guarded = isinstance(value, torch.nn.Module | Fused)
    number = next(_numbers)
    setattr(_objects, f"at{number}", weakref.ref(value) if is_guarded else lambda: value)
    return number


def _kept(number: int) -> Any:
    return getattr(_objects, f"at{number}")()


@torch.compiler.assume_constant_result
def _new_site(function: int, form: Any) -> int:
    return _keep(_Site(function, form))


@torch.compiler.assume_constant_result
def _outcome(site: int) -> Any:
    if not isinstance(outcome := _kept(site).outcome, str):
        _kept(site).guard()
    return outcome


@torch.compiler.allow_in_graph
def akg_compare_call(site: int, *leaves: Any) -> list[Any]:
    # A fused function may capture real tensors, which become constants of the graph.
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        return _kept(site).run(leaves)
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


@torch.compiler.disable
def _outside(function: int, given: Any, named: Any) -> Any:
    return _kept(function)(*given, **named)


def _in_graph(function: int, given: Any, named: Any) -> Any:
    """This is the code that `torch.compile` follows."""
    leaves: list[Any] = []
    containers: list[Any] = []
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
            arguments.remove(containers[at], key)
        else:
            arguments.put(containers[at], key, value_of(change, results, containers, _kept))
    return value_of(outcome[1], results, containers, _kept)


def _substitute(operator: Any) -> None:
    number = _keep(operator)

    def call(*given: Any, **named: Any) -> Any:
        return _in_graph(number, given, named)

    torch.compiler.substitute_in_graph(operator, skip_signature_check=True)(call)


def _call_fused(self: Fused, /, *given: Any, **named: Any) -> Any:
    return _in_graph(_keep(self), given, named)


def _bind_fused(self: Fused, instance: Any, owner: Any = None) -> Any:
    return self if instance is None else functools.partial(_call_fused, self, instance)


def _register() -> None:
    for operator in OPERATORS:
        _substitute(operator)
    vars(Fused.__call__)["_torchdynamo_inline"] = _call_fused
    vars(Fused.__get__)["_torchdynamo_inline"] = _bind_fused
    for name in _UNREAD.split():
        trace_rules.add(f"akg_compare.{name}")
    # The files of `api`, but not this folder, which torch must trace.
    for module in pkgutil.iter_modules(api.__path__):
        if not module.ispkg:
            trace_rules.add(f"{api.__name__}.{module.name}")
    # Past a break in the graph, torch must not compile what these call, such as the user's body.
    never = eval_frame._FrameExecStrategy(*[eval_frame._FrameAction.SKIP] * 2)
    for entry in (Fused.__call__, Function.route, OperatorFunction.route):
        eval_frame.set_code_exec_strategy(entry.__code__, never)


_register()
