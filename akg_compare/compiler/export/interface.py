"""The fixed signature of a compiled kernel, and the checks of a call against it.

The library's entry takes one frame: a pointer for each array input and each output, a number for
each scalar term, the named sizes, each array input's strides, and for CUDA a device and a stream.
For an output whose length the data decides, the pointer is to an `akg_caller` that allocates it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from akg_compare.compiler.user_te.parts import UserFunction
from akg_compare.dtypes import SCALAR_TYPES
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.ir.ops import Encoding, Op
from akg_compare.ir.plan import passes
from akg_compare.ir.plan.commands import Number
from akg_compare.ir.plan.rewriting import pruned
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program, Term
from akg_compare.ir.shapes import dims
from akg_compare.ir.shapes.dims import Dim, Size, same_size, symbols_in
from akg_compare.ir.shapes.spec import Spec

# A JSON object of a manifest.
Json = dict[str, Any]


class Interface(NamedTuple):
    """An input is a spec or the type of a Python scalar. In each pair of `broadcasts`, the first
    size must be 1 or equal the second. `program` holds the scalar terms alone."""

    inputs: tuple[Spec | str, ...]
    outputs: tuple[Spec, ...]
    is_tuple: bool
    writes_in_place: bool
    broadcasts: tuple[tuple[Size, Size], ...]
    program: Program
    # Whether the data can end a call, when part of a result may be written already.
    can_fail: bool = True

    @classmethod
    def of(
        cls, program: Program, is_tuple: bool, inputs: Sequence[Spec | str], on_gpu: bool
    ) -> Interface:
        """Return the interface of a program for these inputs."""
        shapes = [each.shape if isinstance(each, Spec) else () for each in inputs]
        split = passes.split(program, shapes, on_gpu=on_gpu)
        outputs = tuple(Spec(*split.arrays[array]) for array in split.results)
        used = [each for work in split.passes for each in work.scalars]
        scalars = Program(
            pruned(program.terms, used), tuple(range(len(outputs))), (), program.names
        )
        broadcasts = tuple(n for n in split.relations if symbols_in(n).isdisjoint(split.lengths))
        in_place, can_fail = program.writes_in_place, bool(program.faults)
        return cls(
            tuple(inputs), outputs, is_tuple, in_place, broadcasts, scalars, can_fail
        )._bound()

    @classmethod
    def of_users(cls, function: UserFunction) -> Interface:
        """Return the interface of a user's TE."""
        outputs = tuple(function.arrays[array] for array in function.outputs)
        made = cls(function.ports, outputs, len(outputs) > 1, False, (), function.program)
        pairs = tuple(n for n in function.broadcasts if symbols_in(n) <= {*made.size_names})
        return made._replace(broadcasts=pairs, can_fail=function.can_fail)._bound()

    def _bound(self) -> Interface:
        if unbound := symbols_in(n.shape for n in self.arrays.values()) - set(self.size_names):
            raise ShapeError(
                f"no input has {' or '.join(sorted(unbound))} alone as a size, so a call could not "
                "tell its value; give the whole size a name instead"
            )
        return self

    @property
    def arrays(self) -> dict[int, Spec]:
        """The inputs that are arrays, by position."""
        return {at: each for at, each in enumerate(self.inputs) if isinstance(each, Spec)}

    @property
    def size_names(self) -> tuple[str, ...]:
        """The run-time sizes, in the order in which the inputs first name them."""
        sizes = (size for spec in self.arrays.values() for size in spec.shape)
        return tuple(dict.fromkeys(n.name for n in sizes if isinstance(n, Dim) and n.name))

    @property
    def found(self) -> list[int]:
        """The outputs whose length the data decides, which have sizes that no input names."""
        known = set(self.size_names)
        return [at for at, spec in enumerate(self.outputs) if symbols_in(spec.shape) - known]

    @property
    def fits_version_1(self) -> bool:
        """Whether the first release could read it."""
        has_powers = any(term.detail == "power" for term in self.program.terms)
        has_bounds = re.search(r"\b(max|min)\(", str((self.inputs, self.outputs, self.broadcasts)))
        return not (self.found or has_powers or has_bounds)

    @property
    def scalar_terms(self) -> list[int]:
        """The terms whose numbers are in the frame, in order."""
        return [at for at, term in enumerate(self.program.terms) if term.op is Op.SCALAR]

    def check_types(self, kinds: Sequence[tuple[str, int | None]]) -> None:
        """Refuse operands of another dtype or rank than was compiled for."""
        for name, wanted, (dtype, rank) in zip(self.program.names, self.inputs, kinds, strict=True):
            given = _spell(dtype, rank)
            if isinstance(wanted, str):
                order = list(SCALAR_TYPES)
                if dtype not in order or order.index(dtype) > order.index(wanted):
                    takes = _spell(wanted, 0)
                    raise DTypeError(f"{name} is {given}, but the kernel takes {takes}; pass one")
            elif dtype != wanted.dtype or rank is None:
                fix = "convert it, or compile another"
                raise DTypeError(f"{name} is {given}, but the kernel takes {wanted}; {fix}")
            elif rank != wanted.ndim:
                fix = "reshape it, or compile another"
                raise ShapeError(f"{name} has rank {rank}, but the kernel takes {wanted}; {fix}")

    def bind(self, views: Sequence[View]) -> dict[str, int]:
        """Return the value of each named size, after checking every relation among the sizes."""
        axes = [
            (at, size, actual)
            for at, spec in self.arrays.items()
            for size, actual in zip(spec.shape, views[at].shape, strict=True)
        ]
        sizes = {dim.name: n for _, dim, n in reversed(axes) if isinstance(dim, Dim) and dim.name}
        bound = f" with {', '.join(f'{n} = {sizes[n]}' for n in self.size_names)}" if sizes else ""
        for at, size, actual in axes:
            if dims.evaluate(size, sizes) != actual:
                raise ShapeError(
                    f"{self.program.names[at]} has shape {views[at].shape}, but the kernel takes "
                    f"{self.inputs[at]}{bound}; pass that shape, or compile with a name for the "
                    "size"
                )
        names = self.program.names
        shapes = " and ".join(f"{names[at]} of shape {views[at].shape}" for at in self.arrays)
        listed = set(map(str, self.broadcasts))
        for own, full in self.broadcasts:
            try:
                if dims.evaluate(own, sizes) in (1, dims.evaluate(full, sizes)):
                    continue
                cause = f"do not broadcast: {own} must be 1 or {full}"
            except ShapeError as clash:
                cause = f"do not broadcast: {clash}"
            # A mask's size is listed both ways round, but for a 1.
            if str((full, own)) in listed or same_size(full, 1):
                cause = f"do not fit: {own} must equal {full}"
            raise ShapeError(f"{shapes} {cause}")
        return sizes

    def results(self, sizes: dict[str, int]) -> list[View]:
        """Return the outputs at these sizes. They are in C order; a found length is a symbol."""

        def known(size: Size) -> Size:
            return size if symbols_in([size]) - {*sizes} else dims.evaluate(size, sizes)

        return [View.dense(spec.dtype, [*map(known, spec.shape)]) for spec in self.outputs]

    def geometry(self, views: Sequence[View], sizes: Mapping[str, Number]) -> list[Number]:
        """Return the frame's sizes and strides."""
        numbers = [sizes[name] for name in self.size_names]
        for view in (views[at] for at in self.arrays):
            # An axis of size 1 may have any stride. The dense one lets the faster kernel match.
            axes = zip(view.shape, view.strides, View.dense(*view[:2]).strides, strict=True)
            numbers += [dense if size == 1 else stride for size, stride, dense in axes]
        return numbers

    def to_json(self) -> Json:
        """Return the `signature` of a manifest."""
        named = zip(self.program.names, self.inputs, strict=True)
        return {
            "inputs": [{"name": name, **_port_to_json(each)} for name, each in named],
            "outputs": [_port_to_json(each) for each in self.outputs],
            "returns_tuple": self.is_tuple,
            "writes_in_place": self.writes_in_place,
            **({} if self.can_fail or self.writes_in_place else {"can_fail": False}),
            "broadcasts": [[dims.to_json(size) for size in pair] for pair in self.broadcasts],
            "scalars": [
                [op, list(operands), dtype, repr(detail) if op == Op.CONSTANT else detail]
                for op, operands, dtype, detail in self.program.terms
            ],
        }

    @classmethod
    def from_json(cls, content: Json) -> Interface:
        """Return the interface that `to_json` described."""
        ports = content["inputs"]
        inputs = [f"weak_{p['scalar']}" if "scalar" in p else _spec_from_json(p) for p in ports]
        outputs = tuple(map(_spec_from_json, content["outputs"]))
        terms = tuple(_term_from_json(*each) for each in content["scalars"])
        names = tuple(port["name"] for port in ports)
        is_tuple, in_place = content["returns_tuple"], content["writes_in_place"]
        pairs = tuple((dims.from_json(a), dims.from_json(b)) for a, b in content["broadcasts"])
        scalars = Program(terms, tuple(range(len(outputs))), (), names)
        can_fail = content.get("can_fail", True)
        return cls(tuple(inputs), outputs, is_tuple, in_place, pairs, scalars, can_fail)


def _spell(dtype: str, rank: int | None) -> str:
    if dtype in SCALAR_TYPES:
        return f"a Python {SCALAR_TYPES[dtype].__name__}"
    return f"a NumPy scalar of {dtype}" if rank is None else f"an array of {dtype}"


def _port_to_json(port: Spec | str) -> Json:
    if isinstance(port, str):
        return {"scalar": port.removeprefix("weak_")}
    return {"dtype": port.dtype, "shape": [dims.to_json(size) for size in port.shape]}


def _spec_from_json(content: Json) -> Spec:
    return Spec([dims.from_json(size) for size in content["shape"]], content["dtype"])


def _term_from_json(op: str, operands: list[int], dtype: str, detail: Any) -> Term:
    if op == Op.CONSTANT:
        detail = detail == "True" if dtype == "weak_bool" else SCALAR_TYPES[dtype](detail)
    return Term(Op(op), tuple(operands), dtype, Encoding(*detail) if op == Op.SCALAR else detail)
