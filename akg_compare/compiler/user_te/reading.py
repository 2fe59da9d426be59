"""Reads a user's function for `ac.compile` and `ac.tune`, and divides it into parts."""

import math
from collections.abc import Iterator, Sequence

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from akg_compare import dtypes, versions
from akg_compare.compiler.user_te import foreign, ports
from akg_compare.compiler.user_te.blocks import UserBlock, block_of, is_gate, recognised_with_masks
from akg_compare.compiler.user_te.fallback import fused, prepared, with_root
from akg_compare.compiler.user_te.functions import buffers_of, sorted_blocks
from akg_compare.compiler.user_te.lifting import Lifting
from akg_compare.compiler.user_te.parts import Length, Ours, Requirement, Theirs, UserFunction
from akg_compare.compiler.user_te.symbols import Symbols
from akg_compare.frontend import signatures
from akg_compare.interop.kinds import view_of
from akg_compare.ir import scalars
from akg_compare.ir.ops import Encoding, Op
from akg_compare.ir.program import Program, Term
from akg_compare.ir.reductions import Form
from akg_compare.ir.shapes.sizes import larger
from akg_compare.ir.shapes.spec import Spec
from akg_compare.te.checks import may_raise
from akg_compare.te.externs import SCATTERS
from akg_compare.te.tir.buffers import Buffer
from akg_compare.te.tir.expressions import Expr, all_of, substitute
from akg_compare.te.tir.statements import Statement, sequence

_ENCODINGS = {"weak_bool": Encoding("truth", "bool"), "weak_float": Encoding("real", "float64")}


def read(function: object, specs: Sequence[object], is_cuda: bool) -> UserFunction:
    """Return a function as plain data. `specs` is empty, or has one for each input."""
    versions.require_ffi("compiling TE")
    func = prepared(ports.function_of(function))
    func = _on_plain_buffers(func, func.params, func.body)
    outputs, symbols = ports.outputs_of(func), Symbols()
    inputs = [each for each in func.params if each not in outputs]
    given, samples = signatures.described(specs)
    kinds = ports.ports_of(inputs, given, symbols)
    reader, terms = _Reader(func, symbols), list[Term]()
    taken: list[int | str] = []
    numbers: dict[str, int] = {}
    for at, (var, port) in enumerate(zip(inputs, kinds, strict=True)):
        if isinstance(port, Spec):
            taken.append(reader.add(var, port))
            continue
        symbol = symbols.fresh(var.name)
        symbols.scalars.add(name := str(symbol))
        symbols.require_equal(symbols.known.setdefault(var, symbol), symbol)
        encoding = _ENCODINGS.get(port, Encoding("exact", str(var.ty.dtype)))
        terms += [Term(Op.ARGUMENT, (), port, at)]
        terms += [Term(Op.SCALAR, (len(terms) - 1,), encoding.dtype, encoding)]
        number = scalars.encode(given[at] if given else 1, encoding, var.name)
        numbers[name] = dtypes.bits_of(number, "float64") if port == "weak_float" else int(number)
        taken.append(name)
    for var, port in zip(inputs, kinds, strict=True):
        if isinstance(port, Spec):
            ports.check_sizes(var, port, symbols)
    parts = tuple(reader.parts(is_cuda))
    made = tuple(map(reader.array_of, outputs))
    names = tuple(each.name for each in inputs)
    return UserFunction(
        str((func.attrs or {}).get("global_symbol", "main")),
        Program(tuple(terms), tuple(range(len(made))), (), names),
        tuple(kinds),
        tuple(taken),
        made,
        tuple(reader.arrays),
        parts,
        tuple(symbols.requirements.values()),
        tuple(symbols.broadcasts.values()),
        {int(taken[at]): view_of(array).strides for at, array in samples.items()},
        numbers,
    )


def _on_plain_buffers(
    func: tirx.PrimFunc, parameters: Sequence[tirx.Var], body: Statement
) -> tirx.PrimFunc:
    """Return a function of dense buffers that are aligned only to their elements."""
    plain = {
        each: tirx.decl_buffer(
            each.shape, each.dtype, each.name, data_alignment=each.dtype.itemsize
        )
        for each in filter(ports.is_buffer, parameters)
    }
    parameters = [plain.get(each, each) for each in parameters]
    return tirx.PrimFunc(parameters, substitute(body, plain), attrs=func.attrs)


class _Reader:
    """Numbers the buffers that are stored, as the parts come to them."""

    def __init__(self, func: tirx.PrimFunc, symbols: Symbols) -> None:
        self._func, self._symbols = func, symbols
        self.arrays: list[Spec] = []
        self._numbers: dict[Buffer, int] = {}
        # A temporary that is only copied is written where its copy goes.
        self._copies: dict[Buffer, Buffer] = {}

    def add(self, buffer: Buffer, spec: Spec) -> int:
        self.arrays.append(spec)
        return self._numbers.setdefault(buffer, len(self.arrays) - 1)

    def array_of(self, buffer: Buffer) -> int:
        while buffer in self._copies:
            buffer = self._copies[buffer]
        if buffer in self._numbers:
            return self._numbers[buffer]
        shape = [larger(self._symbols.size(each), 0) for each in buffer.shape]
        return self.add(buffer, Spec(shape, ports.dtype_of(buffer)))

    def parts(self, is_cuda: bool) -> Iterator[Ours | Theirs | Length]:
        func = self._func
        if _is_scheduled(func):
            own = func.with_attr("tirx.is_scheduled", True)
            yield self._theirs(own, [*filter(ports.is_buffer, func.params)])
            return
        func = fused(func) if is_cuda else func
        temporaries = func.body.block.alloc_buffers
        nests = _ungated(tirx.stmt_list(func.body.block.body))
        roots, inlined, others = sorted_blocks(nests, set(temporaries), recognised_with_masks)
        for number, root in sorted(roots.items()):
            source = _copied(root)
            if source in set(temporaries) - inlined.keys() - self._copies.keys():
                self._copies[source] = roots.pop(number).write.buffer
        # The number of bins is read between two runs of TVM's blocks.
        needed = {n: _needed_bins(block_of(nests[n])) for n in others}
        runs: list[list[int]] = []
        for number in sorted((*roots, *others)):
            if not runs or number in roots or needed[number] or runs[-1][0] in roots:
                runs.append([])
            runs[-1].append(number)
        uses = [*map(buffers_of, nests)] if others else []
        for run in runs:
            first = run[0]
            if first in roots:
                yield from self._ours(block_of(nests[first]), roots[first], inlined)
                continue
            for length, source in needed[first].items():
                least = self._symbols.fresh(length.name)
                spare = self._symbols.known.setdefault(length, least) - least
                self._symbols.require(Requirement(spare))
                yield Length(str(least), self.array_of(source))
                nests[first] = tvm_ffi.structural_map(nests[first], (tirx.SeqStmt, _unchecked))
            outside = set().union(*(own for n, own in enumerate(uses) if n not in run))
            used = set().union(*(uses[n] for n in run))
            own = [each for each in temporaries if each in used - outside]
            shared = [each for each in (*func.params, *temporaries) if each in used - set(own)]
            yield self._theirs(with_root(func, sequence(*(nests[n] for n in run)), own), shared)

    def _ours(
        self, block: s_tir.SBlock, root: UserBlock, inlined: dict[Buffer, UserBlock]
    ) -> Iterator[Ours]:
        symbols, length = self._symbols, None
        for name, mask in root.masks:
            if name is None:
                var = root.write.buffer.shape[0]
                length = symbols.fresh(var.name)
                symbols.require_equal(symbols.known.setdefault(var, length), length)
            elif is_gate(block) and not mask.reads:
                # A gate on sizes needs no kernel.
                failed = symbols.number(mask.value)
                symbols.require(Requirement(0 - failed, foreign.status_of(name)))
                return
        yield Lifting(symbols, self.array_of, inlined).part(
            root, None if length is None else str(length)
        )

    def _theirs(self, func: tirx.PrimFunc, buffers: list[Buffer]) -> Theirs:
        symbols, arrays = self._symbols, tuple(map(self.array_of, buffers))
        for buffer in (*buffers, *_temporaries(func)):
            sizes = [*map(symbols.size, buffer.shape)]
            if sizes and all(str(each.ty.dtype) == "int32" for each in buffer.shape):
                # TVM's indices have the dtype of the sizes.
                symbols.require(Requirement(2**31 - 1 - math.prod(sizes)))
        variables, numbers = [*symbols.known], tuple(symbols.known.values())
        for var, number in symbols.known.items():
            if str(var.ty.dtype) == "int32":
                symbols.require(Requirement(2**31 - 1 - number))
        func = _on_plain_buffers(func, [*buffers, *variables], func.body)
        axes = [axis.var for block in all_of(func.body, s_tir.SBlock) for axis in block.iter_vars]
        for var in tirx.analysis.undefined_vars(func.body, [*func.params, *axes]):
            if not ports.is_buffer(var):
                symbols.of(var)
        func, raises = foreign.self_contained(func)
        return Theirs(tvm.ir.save_json(func), arrays, numbers, raises)


def _temporaries(func: tirx.PrimFunc) -> Sequence[Buffer]:
    return func.body.block.alloc_buffers if isinstance(func.body, s_tir.SBlockRealize) else ()


def _is_scheduled(func: tirx.PrimFunc) -> bool:
    """Say whether a function has other loops than `te.create_prim_func` makes."""
    if (func.attrs or {}).get("tirx.is_scheduled") or not isinstance(
        func.body, s_tir.SBlockRealize
    ):
        return True
    for nest in tirx.stmt_list(func.body.block.body):
        while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.SERIAL:
            nest = nest.body
        if not isinstance(nest, s_tir.SBlockRealize):
            return True
        if not all(isinstance(each, ir.Var | tirx.IntImm) for each in nest.iter_values):
            return True
    return False


def _ungated(nests: Sequence[Statement]) -> list[Statement]:
    """Return the nests without their reads of gates: a call ends at a gate that fails."""
    gates = {block.body.buffer for block in filter(is_gate, map(block_of, nests))}

    def opened(select: tirx.Select) -> Expr:
        read = {load.source for load in all_of(select.condition, ir.TensorLoad)}
        return select.true_value if read and read <= gates else select

    return [tvm_ffi.structural_map(n, (tirx.Select, opened)) if gates else n for n in nests]


def _copied(block: UserBlock) -> Buffer | None:
    """Return the buffer that a block just copies."""
    if block.combiner or block.masks or not (isinstance(block.value, ir.Var) and block.reads):
        return None
    (read,) = block.reads.values()
    sides = ([each.indices, each.buffer.shape] for each in (read, block.write))
    is_same = read.buffer.dtype == block.write.buffer.dtype and tvm_ffi.structural_equal(*sides)
    return read.buffer if is_same else None


def _needed_bins(block: s_tir.SBlock) -> dict[tirx.Var, Buffer]:
    """Return the length of a `bincount`, with the buffer that says how long it must be."""
    if block.annotations.get(SCATTERS) != Form.BINS.name or not may_raise(block):
        return {}
    check, cleared, _ = tirx.stmt_list(block.body)
    return {cleared.body.buffer.shape[0]: all_of(check, ir.TensorLoad)[0].source}


def _unchecked(steps: tirx.SeqStmt) -> Statement:
    return sequence(*(each for each in steps.seq if not may_raise(each)))
