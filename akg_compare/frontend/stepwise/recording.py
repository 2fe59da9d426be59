"""The recorder that a rewritten function hands its steps to.

A step on large arrays goes onto the tape, and gives a lazy value. Any other runs at once. Unless it
surely changes nothing, the tape runs first, so each step sees what it would with no decorator.
"""

from __future__ import annotations

import ast
import contextvars
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from akg_compare.frontend import bytecode, origins
from akg_compare.frontend.captures import is_constant
from akg_compare.frontend.dispatch.runner import remember
from akg_compare.frontend.stepwise import recordable, rewriting
from akg_compare.frontend.stepwise.recordable import INERT, NUMBERS, library_of
from akg_compare.frontend.stepwise.tapes import CONSTANTS, Break, Playing, Progress, Step, size_of
from akg_compare.frontend.tracing import UserFunction

# Any of the user's objects, or a lazy value.
Value: TypeAlias = Any

progress: contextvars.ContextVar[Progress] = contextvars.ContextVar("progress")
# A longer tape would take long to compile.
_MOST_STEPS = 200

_BINARY, _IN_PLACE = dict[str, UserFunction](), dict[str, UserFunction]()
for _kind, _symbol in rewriting.SYMBOLS.items():
    if not issubclass(_kind, ast.unaryop):
        _BINARY[_symbol] = eval(f"lambda left, right: left {_symbol} right")
_NAMES = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE |= {
    n: getattr(operator, f"i{name}") for n, name in zip(_BINARY, _NAMES.split(), strict=False)
}
_UNARY: dict[str, UserFunction] = {"-": operator.neg, "~": operator.invert}


class Lazy:
    """The result of a recorded step. It has its `value` once the tape has run."""

    __slots__ = ("__weakref__", "is_new", "library", "slot", "value")

    def __init__(self, slot: int, library: str, is_new: bool) -> None:
        self.slot: int | None = slot
        self.library, self.is_new = library, is_new
        self.value: Value = None

    def __call__(self) -> Lazy:
        """It also stands for the call that gives it."""
        return self


class _Method(NamedTuple):
    owner: Value
    name: str
    call: recordable.Call


def _known(value: Value) -> Value:
    return value.value if type(value) is Lazy and value.slot is None else value


def _is_inert(value: Value) -> bool:
    """Say whether reading a value, its items or its attributes runs none of the user's code."""
    if (kind := type(value)) in (tuple, list):
        return len(value) < 16 and all(map(_is_inert, value))
    return kind in INERT or bool(library_of(value)) or is_constant(value)


class Recorder:
    """That of one frame. `rewriting` writes the calls of its public methods."""

    __slots__ = (
        "_block",
        "_fused",
        "_idle",
        "_lazies",
        "_places",
        "_progress",
        "_steps",
        "_values",
    )

    def __init__(self) -> None:
        self._progress, self._idle = progress.get(), set[int]()
        self._steps: list[Step] = []

    @classmethod
    def start(cls) -> Recorder:
        return cls()

    def enters(self, block: int) -> bool:
        """Start a block, unless it has run in this frame with nothing fused."""
        if block in self._idle:
            return False
        # An exception may have left steps of another block.
        self._block, self._fused, self._steps = block, self._progress.fused, []
        return True

    def finish(self, value: Value) -> Value:
        value = self.settled(value)
        if self._fused == self._progress.fused and not self._progress.listener:
            self._idle.add(self._block)
        return value

    def settled(self, value: Value) -> Value:
        """Run the tape, and return a real value."""
        if self._steps:
            self._flush()
        return value.value if type(value) is Lazy else value

    def value(self, value: Value) -> Value:
        value = _known(value)
        return self.settled(value) if type(value) is Lazy else value

    def unless_lazy(self, value: Value) -> Value:
        return None if type(value) is Lazy else value

    def filled(self, items: Value) -> Value:
        if type(items) is dict:
            return {key: self.value(each) for key, each in items.items()}
        return type(items)(map(self.value, items))

    def slice(self, *bounds: Value) -> Value:
        return slice(*map(self.value, bounds))

    def binary(self, symbol: str, left: Value, right: Value) -> Value:
        operands = _known(left), _known(right)
        if symbol != "@" and (library := self._library(operands)):
            return self._record(
                f"{{}} {symbol} {{}}", operands, 2 - (symbol == "**"), symbol, library
            )
        return _BINARY[symbol](*self._real(operands, symbol))

    def unary(self, symbol: str, operand: Value) -> Value:
        operands = (_known(operand),)
        if library := self._library(operands):
            return self._record(f"{symbol}{{}}", operands, 1, symbol, library)
        return _UNARY[symbol](*self._real(operands, symbol))

    def update(self, symbol: str, target: Value, other: Value) -> Value:
        operands = target, other = _known(target), _known(other)
        if symbol != "@" and (library := self._writable(target, other)):
            text = f"{{}}; {{result}} {symbol}= {{}}"
            count = 2 - (symbol == "**")
            return self._record(text, operands, count, f"{symbol}=", library, target=target.slot)
        is_pure = type(target) in NUMBERS
        return _IN_PLACE[symbol](*self._real(operands, f"{symbol}=", is_pure))

    def item(self, owner: Value, index: Value, are_fixed: Sequence[bool]) -> Value:
        owner, items = _known(owner), self._items(index)
        if text := self._index_text(index, items, are_fixed):
            is_view = not any(type(n) is Lazy or library_of(n) for n in items)
            # A lookup in a table is only as quick as NumPy's own, but a selection needs no mask.
            is_worth = Lazy in map(type, (owner, *items))
            if is_worth and (library := self._library((owner, *items), True)):
                name = "" if is_view else "indexing"
                return self._record(f"{{}}[{text}]", (owner, *items), 1, name, library, False)
        if type(owner) in (dict, list, tuple) and _is_inert(index):
            return owner[index]
        owner, *items = self._real((owner, *items), "")
        return owner[(*items,) if type(index) is tuple else items[0]]

    def store(self, value: Value, owner: Value, index: Value, are_fixed: Sequence[bool]) -> None:
        value, owner, items = _known(value), _known(owner), self._items(index)
        text = self._index_text(index, items, are_fixed)
        if text and (library := self._writable(owner, value, *items)):
            # The statement names the value last, as the operands do.
            text = f"None; {{}}[{text}] = {{value}}"
            self._record(text, (owner, value, *items), 2, "assignment", library, target=owner.slot)
            return
        owner, value, *items = self._real((owner, value, *items), "assignment", False)
        owner[(*items,) if type(index) is tuple else items[0]] = value

    def attribute(self, owner: Value, name: str) -> Value:
        if self._steps or type(owner) is Lazy:
            owner = _known(owner)
            if type(owner) is Lazy and (name, owner.library) == ("size", "numpy"):
                return self._record("{}.size", (owner,), 1, "", "numpy", False)
            if type(owner) is Lazy or not (_is_inert(owner) or _is_stored(owner, name)):
                owner = self.settled(owner)
        return getattr(owner, name)

    def method(self, owner: Value, name: str) -> Value:
        owner = _known(owner)
        library = owner.library if type(owner) is Lazy else library_of(owner)
        call = library and recordable.of_method(library, name)
        return _Method(owner, name, call) if call else self.attribute(owner, name)

    def call(self, function: Value, /, *given: Value, **named: Value) -> Callable[[], Value]:
        """Return what makes the call."""
        is_method, is_pure = type(function) is _Method, False
        if is_method:
            call, given = function.call, (function.owner, *given)
        else:
            call = recordable.of_function(function := self.value(function))
        operands = (*map(_known, (*given, *named.values())),)
        if call and len(given) <= call.most_arguments:
            is_pure = recordable.KEYWORDS_NOT_RECORDED.isdisjoint(named)
            is_worth = is_pure and not (call.is_free and Lazy not in map(type, operands))
            library = self._library(operands, True) if is_worth else None
            if library and call.library in ("", library):
                return self._record_call(function, call, operands, [*named], library)
        is_pure = is_pure or recordable.is_pure(function)
        is_free = recordable.is_pure(function) or bool(call and call.is_free)
        name = "" if is_free else call.name if call else function
        operands = (*self._real(operands, name, is_pure),)
        given, named = operands[: len(given)], dict(zip(named, operands[len(given) :], strict=True))
        if is_method:
            function, given = getattr(given[0], function.name), given[1:]
        elif _is_users(function) and any(map(self._is_large, operands)):
            function = stepwise(function)
        return functools.partial(function, *given, **named)

    def _record_call(
        self, function: Value, call: recordable.Call, operands: Sequence[Value],
        keywords: Sequence[str], library: str,
    ) -> Lazy:  # fmt: skip
        is_method, count = type(function) is _Method, len(operands) - len(keywords)
        # A keyword may be any text, so it is written as a string.
        named = ", ".join(f"{_escaped(repr(each))}: {{}}" for each in keywords)
        listed = ["{}"] * (count - is_method) + [f"**{{{{{named}}}}}"] * bool(keywords)
        text = f"{{}}.{function.name}" if is_method else _constant(function)
        name, count = "" if call.is_free else call.name, min(call.operands, count)
        return self._record(
            f"{text}({', '.join(listed)})", operands, count, name, library, call.is_new
        )

    def _items(self, index: Value) -> list[Value]:
        return [*map(_known, index if type(index) is tuple else (index,))]

    def _index_text(self, index: Value, items: Sequence[Value], are_fixed: Sequence[bool]) -> str:
        """Return "" for an index with numbers that may change, which would each need a trace."""
        pairs = zip(items, are_fixed, strict=False)
        is_steady = all(fixed or type(n) is Lazy or library_of(n) for n, fixed in pairs)
        if not (is_steady and len(items) == len(are_fixed)):
            return ""
        return "{}, " * len(items) if type(index) is tuple else "{}"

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
            elif takes_options and _is_option(each):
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
        if self._steps and not (is_pure and all(map(_is_inert, operands))):
            self._flush()
            operands = [*map(_known, operands)]
        listener = self._progress.listener
        if listener and name and not _is_users(name) and any(map(self._is_large, operands)):
            listener(Break(_title(name), *origins.of_step(_users_frame())[1:]))
        return operands

    def _record(
        self, text: str, operands: Sequence[Value], count: int, name: str, library: str,
        is_new: bool = True, target: int | None = None,
    ) -> Lazy:  # fmt: skip
        """The first `count` operands are run-time values. Later numbers go into the text."""
        if not self._steps:
            self._values: dict[int, Value] = {}
            self._lazies: list[weakref.ref[Lazy]] = []
            self._places: dict[int, origins.Origin] = {}
        values, names, reads = self._values, list[str](), list[int]()
        for at, each in enumerate(operands):
            if type(each) is Lazy:
                slot: Any = each.slot
            elif (at >= count or type(each) not in NUMBERS) and _is_option(each):
                names.append(_literal(each))
                continue
            else:
                # Equal numbers must not share a slot, or the text would rest on their values.
                known = (n for n, held in values.items() if held is each)
                slot = None if type(each) in NUMBERS else next(known, None)
                slot = len(values) + len(self._steps) if slot is None else slot
                values[slot] = each
            reads.append(slot)
            names.append(f"v{slot}")
        lazy = Lazy(result := len(values) + len(self._steps), library, is_new)
        stored = names.pop(1) if "{value}" in text and name == "assignment" else ""
        text = f"v{result} = {text.format(*names, result=f'v{result}', value=stored)}"
        self._steps.append(Step(text, tuple(reads), result, name, target))
        self._lazies.append(weakref.ref(lazy))
        self._progress.recorded += 1
        if self._progress.listener:
            self._note(result, reads)
        if len(self._steps) >= _MOST_STEPS:
            self._flush()
        return lazy

    def _note(self, result: int, reads: Sequence[int]) -> None:
        step = self._places[result] = origins.of_step(frame := _users_frame())
        for slot in (each for each in reads if each not in self._places):
            name = origins.variable_of(frame, lambda n, at=slot: _known(n) is self._values[at])  # type: ignore[misc]
            self._places[slot] = step._replace(name=name or f"an operand of {step.name}")

    def _flush(self) -> None:
        steps, values, self._steps, self._values = tuple(self._steps), self._values, [], {}
        held = {lazy.slot: lazy for each in self._lazies if (lazy := each())}
        Playing(values, self._progress, self._places).run(steps, (*held,))  # type: ignore[arg-type]
        for slot, lazy in held.items():
            lazy.slot, lazy.value = None, values[slot]  # type: ignore[index]


def _is_option(value: Value) -> bool:
    """Say whether a value can be written into a tape."""
    if type(value) is slice:
        return all(map(_is_option, (value.start, value.stop, value.step)))
    if type(value) is tuple:
        return len(value) <= 64 and all(map(_is_option, value))
    if type(value) in (bool, int, str, type(None), type(...)):
        return True
    is_dtype = isinstance(value, np.dtype | type) or type(value).__name__ == "dtype"
    return (type(value) is float and value - value == 0) or (is_dtype and is_constant(value))


def _literal(value: Value) -> str:
    if type(value) is tuple:
        return f"({''.join(f'{_literal(each)}, ' for each in value)})"
    if type(value) is slice:
        return f"slice{_literal((value.start, value.stop, value.step))}"
    is_plain = type(value) in (bool, int, float, str, type(None), type(...))
    return f"({value!r})" if is_plain else _constant(value)


_NAMES_OF_CONSTANTS: dict[object, str] = {}


def _constant(value: object) -> str:
    name = _NAMES_OF_CONSTANTS.setdefault((type(value), value), f"c{id(value)}")
    CONSTANTS.setdefault(name, value)
    return name


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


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
