"""A call in an XLA program: its text, and the commands that `runtime/native/xla.c` runs for it."""

import array
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from akg_compare import dtypes
from akg_compare.api.frameworks import text
from akg_compare.api.frameworks.staged import Staged
from akg_compare.errors import DTypeError
from akg_compare.frontend.dispatch.runner import Request, Runner
from akg_compare.ir import comparing
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import argument
from akg_compare.ir.ops import Encoding, Op
from akg_compare.ir.plan import commands, encoding, scalars
from akg_compare.ir.plan.commands import Code, Command, Listed, Number, Numbers, Status
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program, Term, finish, reachable
from akg_compare.ir.reductions import reduce
from akg_compare.ir.shapes.dims import Shape
from akg_compare.runtime import _native, settings, targets

# Saved programs hold this name.
TARGET = "akg_compare"
# The statuses from this one up say which result JAX cannot hold.
_NARROWED = 1 + max(each for each in Status if each is not Status.CUDA_FAILED)
_LOADED = ("int32", "int64", "float32", "float64")
# XLA's number for each dtype.
_CODES = dict(zip(dtypes.DTYPES, (*range(1, 11), 16, 11, 12, 20, 19, 15, 18), strict=True))


class Buffer(NamedTuple):
    """One of XLA's, in C order. It may be typed as bytes, so that JAX does not narrow it."""

    dtype: str
    shape: Shape
    is_bytes: bool = False

    @property
    def described(self) -> tuple[int, ...]:
        """Its bytes, and the dtype, rank and shape that XLA sees."""
        view = View.dense(self.dtype, self.shape)
        seen = View.dense("uint8", (view.nbytes,)) if self.is_bytes else view
        return view.nbytes, _CODES[seen.dtype], len(seen.shape), *seen.shape


def narrowed(wide: Node, dtype: str) -> list[Node]:
    """Return a result in the dtype that JAX holds, and whether that kept every value."""
    narrow = convert(wide, dtype)
    is_same = comparing.equal(convert(narrow, wide.dtype), wide, equal_nan=True)
    return [narrow, reduce("all", is_same)]


def not_held(wide: str, narrow: str, names: Sequence[str]) -> DTypeError:
    return DTypeError(
        f"the {wide} result of {', '.join(dict.fromkeys(names))} has values that JAX's {narrow} "
        f"cannot hold; set jax_enable_x64, or end a fused function with .astype('{narrow}')"
    )


def written(staged: Staged, operands: Sequence[Buffer], results: Sequence[Buffer]) -> str:
    """Return a call's attribute. The only constants of `staged` are Python scalars."""
    call = f"{text.written(staged)}\n{json.dumps([operands, results])}"
    return hashlib.sha256(call.encode()).hexdigest() + call


class _Planner:
    """Gathers the commands of several programs into one list."""

    def __init__(self, architecture: int) -> None:
        self.target = targets.named(f"sm_{architecture}") if architecture else targets.host()
        self.queue = [Command(), Command()] if architecture else []
        self.steps: list[Listed] = []
        self.keep: list[object] = []

    def run(
        self, runner: Runner, views: Sequence[View], addresses: Numbers, values: dict[int, Number]
    ) -> None:
        """`addresses` are those of the operands, and then of the results."""
        given = dict(enumerate(addresses))
        work = runner.work(Request(views, None, self.target, True, given, values, (), self.queue))
        self.steps += work.commands
        self.keep.append(work.keep)

    def scalar(self, weak: str, dtype: str, address: Number) -> scalars.Scalar:
        """Read what `jit` made of a Python scalar. A kernel first gives it Python's width."""
        wide = dtype if dtype == "uint64" else dtypes.WEAK_DEFAULT[weak]
        if wide != dtype:
            runner = Runner(finish([convert(argument(0, (dtype, 0)), wide)], ["a scalar"]))
            source, address = address, commands.scratch(dtypes.itemsize(wide))
            self.run(runner, [View.dense(dtype, ())], [source, address], {})
        part = dtypes.part_of(wide)
        bits = [
            commands.read(address + at * dtypes.itemsize(part), part)
            for at in range(dtypes.width(wide))
        ]
        sign = 0 if wide == "uint64" else 2**63
        signed = (commands.compute(Code.XOR, each, sign) - sign for each in bits)
        return scalars.Scalar(not dtypes.is_inexact(weak), *signed)


def _plan(call: str, architecture: int) -> tuple[bytes, bytes, bytes, object]:
    first, _, second = call.partition("\n")
    staged, planner = text.parsed(first), _Planner(architecture)
    operands, results = (
        [Buffer(dtype, tuple(shape), is_bytes) for dtype, shape, is_bytes in each]
        for each in json.loads(second)
    )
    settings.whole_number("AKG_COMPARE_NUM_THREADS")
    sources, outs = ([Command() for _ in each] for each in (operands, results))
    rest = zip(operands, sources, strict=True)
    views, addresses, traced = list[View](), list[Number](), dict[int, scalars.Scalar]()
    program, errors = staged.program, list[Exception]()
    taken = {term.place: term.dtype for term in program.terms if term.op is Op.ARGUMENT}
    for at, ((dtype, _), constant) in enumerate(staged.slots):
        buffer, address = next(rest) if constant is None else (Buffer(dtype, ()), 0)
        dtype = taken.get(at, buffer.dtype)
        if constant is None and dtype in dtypes.WEAK_DEFAULT:
            # Reading a scalar back would wait for a GPU.
            if architecture and (loads := _with_loaded(program, at, buffer)):
                program, dtype = loads, buffer.dtype
            else:
                traced[at] = planner.scalar(dtype, buffer.dtype, address)
        is_weak = dtype in dtypes.WEAK_DEFAULT
        views.append(View(dtype, (), ()) if is_weak else View.dense(dtype, buffer.shape))
        addresses.append(address)
    values = dict(_scalars(program, [slot.constant for slot in staged.slots], traced))
    planner.steps += values.values()

    for at, (wide, held) in enumerate(zip(staged.dtypes, results, strict=True)):
        if wide != held.dtype:
            program = _with_narrowed(program, at, held)
            errors.append(not_held(wide, held.dtype, program.names))
    flags, runner = [commands.scratch(1) for _ in errors], Runner(program, True)
    planner.run(runner, views, [*addresses, *outs, *flags], values)
    for status, flag in enumerate(flags, _NARROWED):
        planner.steps.append(Command(Code.REQUIRE, 0, commands.read(flag, "bool"), status))

    errors[:0] = (runner.failure(views, status) for status in range(_NARROWED))
    described = (n for each in (*operands, *results) for n in each.described)
    return (
        encoding.encode([*planner.queue, *sources, *outs], planner.steps),
        array.array("q", [len(sources) + len(outs), *described]).tobytes(),
        b"\0".join(map(_message, errors)),
        planner.keep,
    )


def _scalars(
    program: Program, constants: Sequence[complex], traced: dict[int, scalars.Scalar]
) -> Iterator[tuple[int, Number]]:
    """Yield what kernels see for each SCALAR term. Python works out those that are constant."""
    terms = program.terms
    for at in (at for at, term in enumerate(terms) if term.op is Op.SCALAR):
        used = [terms[n].place for n in reachable(terms, [at]) if terms[n].op is Op.ARGUMENT]
        if traced.keys() & used:
            given = {n: traced.get(n) or scalars.constant(constants[n]) for n in used}
            yield at, scalars.translate(program, [at], given)[0]
        else:
            yield at, scalars.constant(*program.scalar_values(constants, [at])).value


def _with_loaded(program: Program, place: int, held: Buffer) -> Program | None:
    """Have kernels load a Python scalar from its buffer, if all they need is a cast that fits."""
    terms = [*program.terms]
    own = {at for at, term in enumerate(terms) if term.op is Op.ARGUMENT and term.place == place}
    for at, term in enumerate(terms):
        if at in own:
            terms[at] = term._replace(dtype=held.dtype)
        elif own.intersection(term.operands):
            if not isinstance(term.detail, Encoding) or held.dtype not in _LOADED:
                return None
            kind, dtype = term.detail
            if kind != "real" and (
                dtype not in dtypes.INTEGERS or not np.can_cast(held.dtype, dtype)
            ):
                return None
            is_side = kind == "side"
            terms[at] = (
                Term(Op.LITERAL, (), "int8", 0) if is_side else Term(Op.CAST, term.operands, dtype)
            )
    return program._replace(terms=tuple(terms))


def _with_narrowed(program: Program, result: int, held: Buffer) -> Program:
    """Narrow a result in the kernel that makes it. Whether that was exact is a new last result."""
    terms, results, places = [*program.terms], [*program.results], list[int]()
    wide = argument(0, (terms[results[result]].dtype, len(held.shape)))
    added = finish(narrowed(wide, held.dtype), ())
    for term in added.terms:
        places.append(results[result] if term.op is Op.ARGUMENT else len(terms))
        if term.op is not Op.ARGUMENT:
            terms.append(term._replace(operands=tuple(places[n] for n in term.operands)))
    results[result], is_exact = (places[n] for n in added.results)
    return program._replace(terms=tuple(terms), results=(*results, is_exact))


def _message(error: Exception) -> bytes:
    return f"{type(error).__name__}: {error}".replace("\0", "").encode(errors="replace")


def _plan_or_message(call: bytes, architecture: int) -> tuple[object, ...] | bytes:
    try:
        return _plan(call.decode(), architecture)
    except Exception as error:
        return _message(error)


HANDLERS = _native.xla_handlers(_plan_or_message)
