"""The recorder that a rewritten function hands its steps to.

A step on large arrays goes onto the tape, and gives a lazy value. Any other runs at once. Unless it
surely changes nothing, the tape runs first, so each step sees what it would with no decorator.
"""

from __future__ import annotations

import contextvars
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from akg_compare.frontend import bytecode, origins
from akg_compare.frontend.captures import is_constant
from akg_compare.frontend.dispatch.runner import remember
from akg_compare.frontend.stepwise import recordable, rewriting
from akg_compare.frontend.stepwise.recordable import INERT, NUMBERS, is_option, library_of, size_of
from akg_compare.frontend.stepwise.tapes import Break, Lazy, Progress, Tape, constant, known
from akg_compare.frontend.tracing import UserFunction

# Any of the user's objects, or a lazy value.
Value: TypeAlias = Any
# The user's frame calls it for the result of a step.
Action: TypeAlias = Callable[[], Value]

progress: contextvars.ContextVar[Progress] = contextvars.ContextVar("progress")
# A longer tape would take long to compile.
_MOST_STEPS = 200
# A tape holds its operands, so it waits for only so many products or lookups.
_MOST_WAITS = 2
# A block that has fused nothing so many times in a row runs as written for the rest of the call.
_MOST_TRIES = 4

_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow",
    "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
    "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne",
}  # fmt: skip
_BINARY = {n: getattr(operator, f"__{name}__") for n, name in _OPERATORS.items()}
_IN_PLACE: dict[str, Any] = {n: vars(operator).get(f"i{name}") for n, name in _OPERATORS.items()}
_UNARY: dict[str, UserFunction] = {"-": operator.neg, "~": operator.invert}


class _Method(NamedTuple):
    owner: Value
    name: str
    call: recordable.Call


def _is_inert(value: Value, depth: int = 0) -> bool:
    """Say whether reading a value, its items or its attributes runs none of the user's code."""
    if (kind := type(value)) in (tuple, list):
        return len(value) < 16 and depth < 2 and all(_is_inert(n, depth + 1) for n in value)
    return kind in INERT or bool(library_of(value)) or is_constant(value)


def _is_array(value: Value) -> bool:
    return type(value) is Lazy or bool(library_of(value))


class Recorder:
    """That of one frame. `rewriting` writes the calls of its public methods."""

    __slots__ = ("_block", "_fused", "_progress", "_tape")

    def __init__(self) -> None:
        self._progress = progress.get()
        self._tape: Tape | None = None

    @classmethod
    def start(cls) -> Recorder:
        return cls()

    def enters(self, block: int) -> bool:
        """Start a block, unless recording it has not paid."""
        own = self._progress
        tries = own.tries[block] = own.tries.get(block, 0) + 1
        # An exception may have left steps of another block.
        self._block, self._fused, self._tape = block, own.fused, None
        own.blocks += tries <= _MOST_TRIES
        return tries <= _MOST_TRIES or bool(own.listener)

    def finish(self, value: Value) -> Value:
        value = self.settled(value)
        if self._fused != self._progress.fused:
            self._progress.tries[self._block] = 0
        return value

    def settled(self, value: Value) -> Value:
        """Run the tape, and return a real value."""
        if tape := self._tape:
            self._tape = None
            tape.run(_users_frame())
        return value.value if type(value) is Lazy else value

    def value(self, value: Value) -> Value:
        value = known(value)
        return self.settled(value) if type(value) is Lazy else value

    def unless_lazy(self, value: Value) -> Value:
        return None if type(value) is Lazy else value

    def filled(self, items: Value) -> Value:
        if type(items) is dict:
            return {key: self.value(each) for key, each in items.items()}
        return type(items)(map(self.value, items))

    def slice(self, *bounds: Value) -> Value:
        return slice(*map(self.value, bounds))

    def binary(self, symbol: str, left: Value, right: Value) -> Action:
        operands = known(left), known(right)
        if symbol != "@" and (library := self._library(operands)):
            count = 1 if symbol == "**" else 2
            return self._record(f"{{}} {symbol} {{}}", operands, count, symbol, library)
        return partial(_BINARY[symbol], *self._real(operands, symbol))

    def unary(self, symbol: str, operand: Value) -> Action:
        operands = (known(operand),)
        if library := self._library(operands):
            return self._record(f"{symbol}{{}}", operands, 1, symbol, library)
        return partial(_UNARY[symbol], *self._real(operands, symbol))

    def update(self, symbol: str, target: Value, other: Value) -> Action:
        operands = target, other = known(target), known(other)
        if symbol != "@" and (library := self._writable(target, other)):
            form, count = f"{{}}; {{result}} {symbol}= {{}}", 1 if symbol == "**" else 2
            return self._record(form, operands, count, f"{symbol}=", library, True, target.slot)
        is_pure = type(target) in NUMBERS
        return partial(_IN_PLACE[symbol], *self._real(operands, f"{symbol}=", is_pure))

    def item(self, owner: Value, index: Value, are_fixed: Sequence[bool]) -> Action:
        owner, items = known(owner), _items(index)
        if type(owner) in (dict, list, tuple) and _is_inert(index):
            return partial(operator.getitem, owner, index)
        are_arrays = [*map(_is_array, items)]
        name = "indexing" if any(are_arrays) else ""
        # A lookup in a table is only as quick as NumPy's own, but a selection needs no mask.
        is_worth = Lazy in map(type, (owner, *items))
        # NumPy lays the result of `x[:, columns]` out in another order than a kernel.
        is_in_order = are_arrays == sorted(are_arrays, reverse=True)
        is_sorted = type(owner) is Lazy and owner.is_sorted
        are_fixed = [True] * len(items) if is_sorted else are_fixed
        form = _index_form(index, items, are_fixed, 1) if is_worth and is_in_order else ""
        if form and (library := self._library((owner, *items), True)):
            return self._record(f"{{0}}[{form}]", (owner, *items), 1, name, library, False)
        owner, *items = self._real((owner, *items), name)
        return partial(operator.getitem, owner, (*items,) if type(index) is tuple else items[0])

    def store(self, value: Value, owner: Value, index: Value, are_fixed: Sequence[bool]) -> Action:
        operands = owner, value, *items = known(owner), known(value), *_items(index)
        form = _index_form(index, items, are_fixed, 2)
        if form and (library := self._writable(*operands)):
            form = f"None; {{0}}[{form}] = {{1}}"
            return self._record(form, operands, 2, "assignment", library, True, owner.slot)
        owner, value, *items = self._real(operands, "assignment", False)
        index = (*items,) if type(index) is tuple else items[0]
        return partial(operator.setitem, owner, index, value)

    def attribute(self, owner: Value, name: str) -> Action:
        owner = known(owner)
        if type(owner) is Lazy and (name, owner.library) == ("size", "numpy"):
            return self._record("{}.size", (owner,), 1, "", "numpy", False)
        if type(owner) is Lazy and owner.is_sorted and (name, owner.library) == ("values", "torch"):
            return self._record("{}.values", (owner,), 1, "", "torch", False)
        if type(owner) is Lazy or (
            self._tape and not (_is_inert(owner) or _is_stored(owner, name))
        ):
            owner = self.settled(owner)
        return partial(getattr, owner, name)

    def method(self, owner: Value, name: str) -> Action:
        owner = known(owner)
        library = owner.library if type(owner) is Lazy else library_of(owner)
        call = library and recordable.of_method(library, name)
        return partial(_Method, owner, name, call) if call else self.attribute(owner, name)

    def call(self, function: Value, /, *given: Value, **named: Value) -> Action:
        is_method, is_pure = type(function) is _Method, False
        if is_method:
            call, given = function.call, (function.owner, *given)
        else:
            call = recordable.of_function(function := self.value(function))
        operands = (*map(known, (*given, *named.values())),)
        if call and call.name.rpartition(".")[2] in recordable.QUANTILES:
            # A list of shares could change before the tape runs.
            operands = (*operands[:1], *(tuple(n) if type(n) is list else n for n in operands[1:]))
        if call and len(given) <= call.most_arguments:
            is_pure = recordable.KEYWORDS_NOT_RECORDED.isdisjoint(named)
            is_worth = is_pure and not (call.is_free and Lazy not in map(type, operands))
            library = self._library(operands, True) if is_worth else None
            if library and call.library in ("", library):
                form, count = (
                    _call_form(function, len(given), named),
                    min(call.operands, len(given)),
                )
                name = "" if call.is_free else call.name
                return self._record(form, operands, count, name, library, call.is_new)
        is_pure = is_pure or recordable.is_pure(function)
        is_free = recordable.is_pure(function) or bool(call and call.is_free)
        name = "" if is_free else call.name if call else function
        if (follow := self._progress.follow) and (followed := follow(function)):
            name, function = "", followed
        operands = (*self._real(operands, name, is_pure),)
        given, named = operands[: len(given)], dict(zip(named, operands[len(given) :], strict=True))
        if is_method:
            function, given = getattr(given[0], function.name), given[1:]
        elif _is_users(function) and any(map(self._is_large, operands)):
            function = stepwise(function)
        # Anything else raises Python's own error when it is called.
        return partial(function, *given, **named) if callable(function) else function

    def _is_large(self, value: Value) -> bool:
        return bool(library_of(value)) and size_of(value) >= self._progress.least

    def _library(self, operands: Sequence[Value], takes_options: bool = False) -> str | None:
        """Return the one library of a step's arrays, if some are large and the rest are plain."""
        found, is_large = None, False
        library: str | None
        for each in operands:
            if type(each) in NUMBERS:
                continue
            if type(each) is Lazy:
                library, is_large = each.library, True
            elif library := library_of(each):
                is_large = is_large or size_of(each) >= self._progress.least
            elif takes_options and is_option(each):
                continue
            if not library or library != (found := found or library):
                return None
        return found if is_large else None

    def _writable(self, target: Value, *others: Value) -> str | None:
        """Only a write to an array that is not yet in memory can wait."""
        is_own = type(target) is Lazy and target.is_new
        return self._library((target, *others), True) if is_own else None

    def _real(
        self, operands: Sequence[Value], name: object, is_pure: bool = True
    ) -> Sequence[Value]:
        """Return the operands of a step that runs now. It is pure only on inert ones."""
        tape, listener = self._tape, self._progress.listener
        if tape:
            tape.waits += bool(is_pure and name) and any(map(self._is_large, operands))
            if not (is_pure and tape.waits <= _MOST_WAITS and all(map(_is_inert, operands))):
                self.settled(None)
                operands = [*map(known, operands)]
        if listener and name and not _is_users(name) and any(map(self._is_large, operands)):
            listener(Break(_title(name), *origins.of_step(_users_frame())[1:]))
        return operands

    def _record(self, *step: Value) -> Lazy:
        tape = self._tape = self._tape or Tape(self._progress)
        lazy = tape.add(_users_frame(), *step)
        if len(tape.steps) >= _MOST_STEPS:
            self.settled(None)
        return lazy


def _items(index: Value) -> list[Value]:
    return [*map(known, index if type(index) is tuple else (index,))]


def _index_form(index: Value, items: Sequence[Value], are_fixed: Sequence[bool], first: int) -> str:
    """Return its fields, or "" if it has numbers that may change, which would each need a trace."""
    pairs = zip(items, are_fixed, strict=False)
    if len(items) != len(are_fixed) or not all(fixed or _is_array(n) for n, fixed in pairs):
        return ""
    return "".join(f"{{{first + at}}}{', ' * (type(index) is tuple)}" for at in range(len(items)))


def _call_form(function: Value, count: int, keywords: Mapping[str, Value]) -> str:
    listed = ["{}"] * count
    if keywords:
        listed.append("**{{" + ", ".join(f"{constant(each)}: {{}}" for each in keywords) + "}}")
    own = f"{listed.pop(0)}.{function.name}" if type(function) is _Method else constant(function)
    return f"{own}({', '.join(listed)})"


def _is_stored(owner: object, name: str) -> bool:
    """Say whether an attribute is just a variable or a method, and no property."""
    kind = type(owner)
    found = getattr(kind, name, None)
    if kind.__getattribute__ is not object.__getattribute__:
        return False
    if type(found) is FunctionType:
        return True
    return not hasattr(found, "__get__") and name in getattr(owner, "__dict__", ())


def _is_users(function: object) -> bool:
    return bytecode.is_users(function.__func__ if type(function) is MethodType else function)


def _title(step: Value) -> str:
    if isinstance(step, str):
        return step
    name = getattr(step, "__name__", type(step).__name__)
    if library_of(getattr(step, "__self__", None)):
        return f".{name}"
    module = getattr(step, "__module__", None) or ("numpy" if hasattr(np, name) else "")
    public = ".".join(each for each in module.split(".") if each[:1] != "_" and each != "builtins")
    return f"{public.replace('numpy', 'np', 1)}.{name}".lstrip(".")


def _users_frame() -> FrameType:
    frame: Any = sys._getframe(1)
    while frame.f_globals is globals():
        frame = frame.f_back
    return frame


_CODES: dict[int, tuple[CodeType, CodeType | str]] = {}


def code_of(function: object) -> CodeType | str:
    """Return the code of a function's stepwise copy, or else why it has none."""
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is not FunctionType:
        return "it is not a Python function"
    code = function.__code__
    if not (found := _CODES.get(id(code))):
        # Holding the code keeps its id from being used again.
        found = code, rewriting.rewritten(code, function.__globals__, Recorder)
        remember(_CODES, id(code), found)
    return found[1]


def stepwise(function: Value) -> UserFunction:
    """Return the copy of a function that records its steps, or else the function itself."""
    if isinstance(code := code_of(function), str):
        return function
    if type(function) is MethodType:
        return MethodType(stepwise(function.__func__), function.__self__)
    held = function.__name__, function.__defaults__, function.__closure__
    copy = FunctionType(code, function.__globals__, *held)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def run(
    function: UserFunction, given: Sequence[Value], named: Mapping[str, Value], own: Progress
) -> Value:
    token = progress.set(own)
    try:
        return stepwise(function)(*given, **named)
    finally:
        progress.reset(token)
