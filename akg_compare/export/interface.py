"""The fixed signature of a compiled kernel, and the checks of a call against it.

The library's entry takes one frame: a pointer for each array input and each output, a number for
each scalar term, the named sizes, each array input's strides, and for CUDA a device and a stream.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare.dtypes import SCALAR_TYPES
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.ir.ops import Encoding, Op
from akg_compare.ir.program import Program, Term, reachable
from akg_compare.plan import passes, variants
from akg_compare.plan.commands import Command, Number
from akg_compare.plan.steps import Plan
from akg_compare.plan.views import View
from akg_compare.shapes import dims
from akg_compare.shapes.dims import Dim, Size, same_size
from akg_compare.shapes.spec import Spec


class Frame(NamedTuple):
    """The entry's numbers in order, and which of them are arrays and SCALAR terms."""

    numbers: list[Number]
    addresses: dict[int, Number]
    scalars: dict[int, Number]


class Interface(NamedTuple):
    """An input is a spec or the type of a Python scalar. In each pair of `broadcasts`, the first
    size must be 1 or equal the second. `program` holds the scalar terms alone."""

    inputs: tuple[Spec | str, ...]
    outputs: tuple[Spec, ...]
    is_tuple: bool
    writes_in_place: bool
    broadcasts: tuple[tuple[Size, Size], ...]
    program: Program

    @classmethod
    def of(cls, program: Program, is_tuple: bool, inputs: Sequence[Spec | str]) -> Interface:
        """Return the interface of a program for these inputs."""
        shapes = [each.shape if isinstance(each, Spec) else () for each in inputs]
        split = passes.split(program, shapes)
        every = [*shapes, *(array.shape for array in split.arrays.values())]
        pairs = {
            str(pair): pair
            for work in split.passes
            for array in work.inputs
            for pair in zip(every[array][::-1], work.shape[::-1], strict=False)
            if isinstance(pair[0], Dim) and not same_size(*pair)
        }
        outputs = tuple(Spec(*split.arrays[array]) for array in split.results)
        used = [each for work in split.passes for each in work.scalars]
        scalars = Program(_only(program.terms, used), tuple(range(len(outputs))), (), program.names)
        made = cls(
            tuple(inputs),
            outputs,
            is_tuple,
            program.writes_in_place,
            tuple(pairs.values()),
            scalars,
        )
        unbound = {n for shape in shapes for size in shape for n in getattr(size, "symbols", ())}
        if unbound := unbound - set(made.size_names):
            raise ShapeError(
                f"no input has {' or '.join(sorted(unbound))} alone as a size, so a call could not "
                "tell its value; give the whole size a name instead"
            )
        return made

    @property
    def arrays(self) -> dict[int, Spec]:
        """The inputs that are arrays, by position."""
        return {at: each for at, each in enumerate(self.inputs) if isinstance(each, Spec)}

    @property
    def size_names(self) -> tuple[str, ...]:
        """The run-time sizes, in the order in which the inputs first name them."""
        sizes = (size for spec in self.arrays.values() for size in spec.shape)
        return tuple(
            dict.fromkeys(size.name for size in sizes if isinstance(size, Dim) and size.name)
        )

    @property
    def scalar_terms(self) -> list[int]:
        """The terms whose numbers are in the frame, in order."""
        return [at for at, term in enumerate(self.program.terms) if term.op is Op.SCALAR]

    def planned(self, program: Program) -> tuple[Frame, Plan]:
        """Return the entry's frame, and the plan of the whole program in terms of it."""
        given = [
            passes.Array(n.shape, n.dtype) if isinstance(n, Spec) else passes.Array((), n)
            for n in self.inputs
        ]
        outputs = range(len(given), len(given) + len(self.outputs))
        addresses: dict[int, Number] = {array: Command() for array in (*self.arrays, *outputs)}
        sizes = {name: Command() for name in self.size_names}
        strides = {at: tuple(Command() for _ in spec.shape) for at, spec in self.arrays.items()}
        plan = variants.plan(program, given, variants.Sizes(sizes), strides)
        used = sorted({position for work in plan.split.passes for position in work.scalars})
        scalars: dict[int, Number] = {position: Command() for position in used}
        numbers = [
            *addresses.values(),
            *scalars.values(),
            *sizes.values(),
            *sum(strides.values(), ()),
        ]
        return Frame(numbers, addresses, scalars), plan

    def check_types(self, kinds: Sequence[tuple[str, int | None]]) -> None:
        """Refuse operands of another dtype or rank than was compiled for."""
        for name, wanted, (dtype, rank) in zip(self.program.names, self.inputs, kinds, strict=True):
            given = _spell(dtype, rank)
            if isinstance(wanted, str):
                order = list(SCALAR_TYPES)
                if dtype not in order or order.index(dtype) > order.index(wanted):
                    raise DTypeError(
                        f"{name} is {given}, but the kernel takes {_spell(wanted, 0)}; pass one"
                    )
            elif dtype != wanted.dtype or rank is None:
                raise DTypeError(
                    f"{name} is {given}, but the kernel takes {wanted}; convert it, or compile "
                    "another"
                )
            elif rank != wanted.ndim:
                raise ShapeError(
                    f"{name} has rank {rank}, but the kernel takes {wanted}; reshape it, or "
                    "compile another"
                )

    def bind(self, views: Sequence[View]) -> dict[str, int]:
        """Return the value of each named size, after checking every relation among the sizes."""
        axes = [
            (at, size, actual)
            for at, spec in self.arrays.items()
            for size, actual in zip(spec.shape, views[at].shape, strict=True)
        ]
        sizes = {
            size.name: n for _, size, n in reversed(axes) if isinstance(size, Dim) and size.name
        }
        bound = f" with {', '.join(f'{n} = {sizes[n]}' for n in self.size_names)}" if sizes else ""
        for at, size, actual in axes:
            if dims.evaluate(size, sizes) != actual:
                raise ShapeError(
                    f"{self.program.names[at]} has shape {views[at].shape}, but the kernel takes "
                    f"{self.inputs[at]}{bound}; pass that shape, or compile with a name for the "
                    "size"
                )
        shapes = " and ".join(
            f"{self.program.names[at]} of shape {views[at].shape}" for at in self.arrays
        )
        try:
            for own, full in self.broadcasts:
                if dims.evaluate(own, sizes) not in (1, dims.evaluate(full, sizes)):
                    raise ShapeError(f"{own} must be 1 or {full}")
        except ShapeError as clash:
            raise ShapeError(f"{shapes} do not broadcast: {clash}") from None
        return sizes

    def results(self, sizes: dict[str, int]) -> list[View]:
        """Return the outputs at these sizes. They are in C order."""
        return [
            View.dense(s.dtype, [dims.evaluate(n, sizes) for n in s.shape]) for s in self.outputs
        ]

    def geometry(self, views: Sequence[View], sizes: dict[str, int]) -> list[int]:
        """Return the frame's sizes and strides."""
        numbers = [sizes[name] for name in self.size_names]
        for view in (views[at] for at in self.arrays):
            # An axis of size 1 may have any stride. The dense one lets the faster kernel match.
            dense = View.dense(view.dtype, view.shape).strides
            numbers += [
                d if n == 1 else s for n, s, d in zip(view.shape, view.strides, dense, strict=True)
            ]
        return numbers

    def to_json(self) -> dict[str, Any]:
        """Return the `signature` of a manifest."""
        named = zip(self.program.names, self.inputs, strict=True)
        return {
            "inputs": [{"name": name, **_port_to_json(each)} for name, each in named],
            "outputs": [_port_to_json(each) for each in self.outputs],
            "returns_tuple": self.is_tuple,
            "writes_in_place": self.writes_in_place,
            "broadcasts": [[dims.to_json(size) for size in pair] for pair in self.broadcasts],
            "scalars": [
                [op, list(operands), dtype, repr(detail) if op == Op.CONSTANT else detail]
                for op, operands, dtype, detail in self.program.terms
            ],
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Interface:
        """Return the interface that `to_json` described."""
        outputs = tuple(map(_spec_from_json, content["outputs"]))
        terms = tuple(
            Term(Op(op), tuple(of), dtype, _detail(op, dtype, d))
            for op, of, dtype, d in content["scalars"]
        )
        names = tuple(each["name"] for each in content["inputs"])
        return cls(
            tuple(
                f"weak_{each['scalar']}" if "scalar" in each else _spec_from_json(each)
                for each in content["inputs"]
            ),
            outputs,
            content["returns_tuple"],
            content["writes_in_place"],
            tuple(
                (dims.from_json(own), dims.from_json(full)) for own, full in content["broadcasts"]
            ),
            Program(terms, tuple(range(len(outputs))), (), names),
        )


def _only(terms: Sequence[Term], roots: Sequence[int]) -> tuple[Term, ...]:
    kept = {old: new for new, old in enumerate(reachable(terms, roots))}
    return tuple(
        terms[old]._replace(operands=tuple(kept[each] for each in terms[old].operands))
        for old in kept
    )


def _spell(dtype: str, rank: int | None) -> str:
    if dtype in SCALAR_TYPES:
        return f"a Python {SCALAR_TYPES[dtype].__name__}"
    return f"a NumPy scalar of {dtype}" if rank is None else f"an array of {dtype}"


def _port_to_json(port: Spec | str) -> dict[str, Any]:
    if isinstance(port, str):
        return {"scalar": port.removeprefix("weak_")}
    return {"dtype": port.dtype, "shape": [dims.to_json(size) for size in port.shape]}


def _spec_from_json(content: dict[str, Any]) -> Spec:
    return Spec([dims.from_json(size) for size in content["shape"]], content["dtype"])


def _detail(op: str, dtype: str, stored: Any) -> Any:
    if op == Op.CONSTANT:
        return stored == "True" if dtype == "weak_bool" else SCALAR_TYPES[dtype](stored)
    return Encoding(*stored) if op == Op.SCALAR else stored
