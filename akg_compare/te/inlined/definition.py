"""What a schedule is given: a function made from TE, and where its tensors lie in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import tvm_ffi
from tvm import ir, tirx

from akg_compare.ir.plan.layout import Channel, Shift
from akg_compare.ir.plan.ranking import Axes
from akg_compare.ir.reductions import Form
from akg_compare.te.inlined.memory import VECTOR_STRIDES, Memory
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.expressions import Expr

# The block that all elementwise stages are inlined into.
ELEMENT = "element"


class Scatter(NamedTuple):
    """A sink whose data says where an element goes. A kernel that has one has no other kind."""

    form: Form
    length: Expr
    # For a selection: the slots of its bits and of their ranks, and each element's row.
    tables: tuple[int, ...] = ()
    row: Memory | None = None
    # What its stage stores in each local, by name.
    steps: Mapping[str, Expr] = MappingProxyType({})
    # For ranks: the loops that list them.
    listed: tuple[int, ...] = ()
    # For sorted runs: the extern stage, whose own statements are lowered.
    stage: Expr = None
    # For a scan: whether its elements may be grouped in any way.
    is_associative: bool = True

    def step(self, name: str, **given: Expr | Sequence[Expr]) -> Expr:
        """Return a step's value, given the locals that it reads. A list gives numbered ones."""
        for stem, words in [*given.items()]:
            given |= {f"{stem}{n}": w for n, w in enumerate(words)} if type(words) is list else {}
        put = ir.TensorLoad, lambda load: given[load.source.name]
        return tvm_ffi.structural_map(self.steps[name], put)

    def words(self, stem: str, **given: Expr | Sequence[Expr]) -> list[Expr]:
        """Return the values of the numbered steps that have this name."""
        return [self.step(name, **given) for name in self.steps if name[:-1] == stem]


class Definition(NamedTuple):
    """A kernel before scheduling. Its frame is a pointer for each slot, then `parameters`.

    `memory` and `sinks` go by buffer name. A sink is the reducer of what the element block writes
    there, a scatter, or None if that is stored.
    """

    func: tirx.PrimFunc
    extents: tuple[Expr, ...]
    memory: dict[str, Memory]
    parameters: tuple[Expr, ...]
    sinks: dict[str, Reducer | Scatter | None]
    # The dtype at each pointer, and by name the arrays that routines take whole.
    slots: dict[int, str]
    tables: dict[str, Memory]
    # Whether a result has an input's dtype, so that `out=` could be that very input.
    may_be_in_place: bool
    # The bytes of each number that is computed anew for each element, and of a vector register.
    stage_sizes: tuple[int, ...]
    vector_bytes: int
    # How many of those numbers take arithmetic on 32 bits or more.
    wide_steps: int
    shifts: tuple[Shift, ...]
    channels: tuple[Channel, ...]

    def with_joined_channels(self) -> "Definition":
        """Return it with interleaved inputs read through one pointer."""
        memory, by_slot = dict(self.memory), {each.slot: each for each in self.inputs.values()}
        for slot, first, start in self.channels:
            for name in (n for n, own in self.inputs.items() if own.slot == slot):
                if first in by_slot:
                    memory[name] = replace(by_slot[first], start=by_slot[first].start + start)
        return self._replace(memory=memory)

    @property
    def is_long(self) -> bool:
        """Whether it has so many stages that a compiler should not unroll or vectorise them."""
        return len(self.stage_sizes) > 2000

    @property
    def outputs(self) -> list[Reducer | Scatter | None]:
        """The sink of each output array."""
        return [sink for name, sink in self.sinks.items() if not self.memory[name].part]

    @property
    def reducers(self) -> dict[str, Reducer]:
        return {name: sink for name, sink in self.sinks.items() if isinstance(sink, Reducer)}

    @property
    def folds(self) -> dict[str, Reducer]:
        """The reducers whose totals are gathered in parts."""
        return {name: each for name, each in self.reducers.items() if each.finish is not None}

    @property
    def has_totals(self) -> bool:
        return any(not reducer.bits for reducer in self.reducers.values())

    @property
    def adds_floats(self) -> bool:
        """Whether the order of the elements shows in a result."""
        return not all(fold.position for fold in self.folds.values())

    @property
    def has_slow_reducer(self) -> bool:
        """Whether a total takes several dependent instructions for each element."""
        return any(not (each.bare or each.finds_place) for each in self.reducers.values())

    @property
    def scatter(self) -> Scatter | None:
        return next((sink for sink in self.sinks.values() if isinstance(sink, Scatter)), None)

    @property
    def form(self) -> Form | None:
        """The form of its scatter, if it has one."""
        return self.scatter.form if self.scatter else None

    @property
    def selected_row(self) -> Memory:
        """For a selection: each element's row."""
        assert self.scatter
        assert self.scatter.row
        return self.scatter.row

    @property
    def scanned_axis(self) -> int:
        """For a scan: the loop along its lines, or one past the last if each has one element."""
        (place,), rank = (self.memory[name] for name in self.sinks), len(self.extents)
        return next((axis for axis in range(rank) if place.has_stride(axis, 0)), rank)

    @property
    def ranked_axes(self) -> Axes:
        """For ranks: what each loop is for."""
        assert self.scatter
        result, listed = self.memory[next(iter(self.sinks))], self.scatter.listed
        loops = range(len(self.extents))
        reduced = tuple(axis for axis in loops if result.has_stride(axis, 0))
        return Axes(reduced, listed, tuple(n for n in loops if n not in reduced + listed))

    @property
    def transposed(self) -> list[Memory]:
        """The operands that are contiguous across the innermost loop."""
        return [each for each in self.operands if each.is_transposed]

    @property
    def has_transposed(self) -> bool:
        """Whether any tensor is, a result included."""
        return any(place.is_transposed for place in self.memory.values())

    @property
    def packs_bits(self) -> bool:
        return any(reducer.bits for reducer in self.reducers.values())

    @property
    def inputs(self) -> dict[str, Memory]:
        return {name: place for name, place in self.memory.items() if name not in self.sinks}

    @property
    def operands(self) -> list[Memory]:
        """Each input once. A complex one goes by its real part, even if that is not read."""
        whole = {n.slot: replace(n, part=0, start=n.start - n.part) for n in self.inputs.values()}
        return [*whole.values()]

    @property
    def short_axis(self) -> int | None:
        """The last axis's length, if it is compiled in."""
        return self.extents[-1] if isinstance(self.extents[-1], int) else None

    @property
    def moved(self) -> dict[str, Memory]:
        """The tensors that are loaded or stored, rather than reduced into."""
        arrays = {name: place for name, place in self.memory.items() if not place.is_position}
        return {name: place for name, place in arrays.items() if not self.sinks.get(name)}

    @property
    def streams(self) -> list[Memory]:
        """The tensors that are read or written once, in order."""
        arrays = (place for place in self.moved.values() if not place.part)
        in_order = (p for p in arrays if any(p.has_stride(-1, step) for step in VECTOR_STRIDES))
        return [place for place in in_order if len(self.extents) < 2 or not place.has_stride(-2, 0)]

    @property
    def repeated_rows(self) -> dict[str, Memory]:
        """The inputs of which every row reads the same elements."""
        rows = self.inputs.items() if len(self.extents) > 1 else ()
        return {n: own for n, own in rows if own.has_stride(-2, 0) and not own.has_stride(-1, 0)}

    @property
    def stores_one_run(self) -> bool:
        """Whether just one tensor is stored, and that in order."""
        stored = [self.memory[name] for name, sink in self.sinks.items() if not sink]
        return len(stored) == 1 and stored[0].has_stride(-1, 1)

    @property
    def widest(self) -> int:
        """The bytes in the widest number that is loaded or stored at every element."""
        return max((place.itemsize for place in self.moved.values()), default=1)

    @property
    def kept_axes(self) -> tuple[int, ...]:
        """The axes that a reduction along other axes keeps. Empty for any other kernel."""
        for name, reducer in self.reducers.items():
            if reducer.gives_totals:
                place = self.memory[name]
                return tuple(a for a in range(len(self.extents)) if not place.has_stride(a, 0))
        return ()

    @property
    def keeps_column(self) -> bool:
        """Whether a reduction along other axes keeps the innermost one."""
        return len(self.extents) - 1 in self.kept_axes

    def spans_rows(self, name: str) -> bool:
        """Say whether one short row of a tensor runs straight on into the next."""
        place, step = self.memory[name], self.memory[name].strides[-1]
        return isinstance(step, int) and place.has_stride(-2, step * self.extents[-1])
