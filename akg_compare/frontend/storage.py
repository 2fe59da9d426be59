"""The memory that a traced array and its views share, so that all see an in-place step."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from akg_compare.errors import ShapeError
from akg_compare.frontend.tracing import RetraceReason, Trace, Writability
from akg_compare.ir import selections
from akg_compare.ir.nodes import Node, fitting, spread
from akg_compare.ir.ops import Op
from akg_compare.ir.plan.layout import dense_strides
from akg_compare.ir.shapes.sizes import substituted
from akg_compare.ir.shapes.views import WHOLE, Indexed, Permuted, Reshaped, Viewing

Path = tuple[Viewing, ...]


class Storage:
    """`node` is the present contents. `position` is that of the argument that it is, if any."""

    def __init__(self, trace: Trace, node: Node, position: int | None = None) -> None:
        self.trace, self.node, self.first, self.position = trace, node, node, position
        # Whether NumPy would make it in C order, whatever the order of its inputs.
        self.is_in_c_order = False
        self.is_read_only = self.is_captured = False
        # Whether it is a NumPy scalar, which `+=` replaces, and not an array of no axes.
        self.is_scalar = not node.rank and position is None
        # Why a write cannot be traced, and why it can no longer be read.
        self.lock = self.spoiled = ""

    @property
    def access(self) -> Writability:
        if self.position is None:
            return Writability.READ_ONLY if self.is_read_only else Writability.WRITABLE
        if self.trace.facts.is_compiled:
            return Writability.NO_MEMORY
        for position, access, _, _ in self.trace.facts.access:
            if position == self.position:
                return access
        self.trace.ask((RetraceReason.ACCESS, self.trace.names[self.position]))

    def read(self, path: Path, since: Node) -> Node:
        """Return a view's contents. It was made when the whole was `since`."""
        if self.spoiled:
            self.trace.refuse(self.spoiled)
        if since is not self.node:
            self._need_strides(path)
        node = self.node
        for viewing in path:
            node = selections.viewed(node, viewing)
        return node

    def write(self, path: Path, node: Node, fits: bool) -> None:
        """Replace a view's contents by a node of its dtype. If it `fits`, it has its shape."""
        self._need_strides(path)
        if not (path and _is_part(path[-1])):
            old = self.read(path, self.node)
            node = node if fits else selections.elementwise(_stretched, {"new": node, "old": old})
            with contextlib.suppress(ShapeError):
                self.trace.note_shape(node, old)
        for depth in reversed(range(len(path))):
            node = self._restored(self.read(path[:depth], self.node), path[depth], node)
        self.node = node
        for position, _, same, overlapping in self.trace.facts.access:
            for other in (*same, *overlapping) if position == self.position else ():
                self.trace.storages[other].node = node if other in same else self.first
                if other in overlapping:
                    one, two = self.trace.names[position], self.trace.names[other]
                    cause = f"{two} is read after a write to {one}, whose memory it overlaps"
                    self.trace.storages[other].spoiled = f"{cause}; pass a copy of one of them"

    def _need_strides(self, path: Path) -> None:
        facts = self.trace.facts
        if facts.strides is None and not facts.is_compiled and Reshaped in map(type, path):
            self.trace.ask(RetraceReason.STRIDES)

    def _restored(self, whole: Node, viewing: Viewing, part: Node) -> Node:
        if isinstance(viewing, Permuted):
            return selections.viewed(part, Permuted(tuple(np.argsort(viewing.axes).tolist())))
        if isinstance(viewing, Reshaped):
            shape = (-1 if self.trace.is_found(n) else n for n in self.trace.shape_of(whole))
            return selections.viewed(part, Reshaped(tuple(shape)))
        if isinstance(viewing, Indexed) and not _is_part(viewing):
            return selections.viewed(part, Indexed(tuple(n or 0 for n in viewing.items)))
        return Node(Op.PATCHED, (whole, part), whole.dtype, viewing, whole.rank)

    def can_view(self, path: Path, is_ravel: bool) -> bool:
        """Say whether NumPy makes the last step, a reshape, with no copy. It may never matter."""
        trace = self.trace
        if trace.facts.strides is None:
            return not (trace.facts.is_compiled and Permuted in map(type, path))
        shape = [3 if trace.is_found(n) else trace.value_of(n) for n in trace.shape_of(self.node)]
        strides = self._strides(shape)
        given = {str(n): trace.value_of(n) for own in trace.symbolic for n in own}
        for viewing in path:
            seen = substituted(viewing, given).of(tuple(shape))
            if isinstance(viewing, Reshaped):
                model = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)
                if is_ravel and viewing is path[-1]:
                    return bool(model.flags.c_contiguous)
                try:
                    moved = list(model.reshape(seen.shape, copy=False).strides)
                except ValueError:
                    return False
            else:
                moved = [0] * len(seen.shape)
                for index, stride in zip(seen.source, strides, strict=True):
                    for axis, step in index.moves:
                        moved[axis] += step * stride
            shape, strides = list(seen.shape), moved
        return True

    def _strides(self, shape: Sequence[int]) -> list[int]:
        """Return an argument's strides, or those that NumPy gives a result of its inputs."""
        known = self.trace.facts.strides or ()
        if self.position is not None and len(known[self.position]) == len(shape):
            return list(known[self.position])
        inputs = (known[n] for n in self.trace.arguments_under([self.first]) if n < len(known))
        orders = {tuple(np.argsort(-np.abs(n), kind="stable")) for n in inputs if len(n) > 1}
        in_order = tuple(range(len(shape)))
        if self.is_in_c_order or len(shape) < 2:
            orders = set()
        elif self.trace.has_permuted or (
            any(sorted(order) != list(order) for order in orders)
            and (len(orders) > 1 or len(next(iter(orders))) != len(shape))
        ):
            self.trace.refuse(
                "whether this reshape is a view depends on how NumPy would lay its operand out, "
                "and the function writes through one; reshape a .copy(), or use .flatten()"
            )
        order = next((each for each in orders if len(each) == len(shape)), in_order)
        return list(dense_strides(shape, order))


class Derived(Storage):
    """A view that no `Viewing` describes. `read` makes it of `source`, and `write` stores it."""

    def __init__(
        self,
        trace: Trace,
        source: Callable[[], Node],
        read: Callable[[], Node],
        write: Callable[[Node], None] | None,
    ) -> None:
        self._source, self._read, self._write = source, read, None
        self._seen = source(), read()
        super().__init__(trace, self.node)
        self._write, self.is_read_only, self.is_scalar = write, write is None, False

    @property
    def node(self) -> Node:
        if self._seen[0] is not (source := self._source()):
            self._seen = source, self._read()
        return self._seen[1]

    @node.setter
    def node(self, node: Node) -> None:
        if self._write:
            self._write(node)


def _is_part(viewing: Viewing) -> bool:
    return isinstance(viewing, Indexed) and any(
        n is not None and n is not WHOLE for n in viewing.items
    )


def _stretched(given: Mapping[str, Node]) -> Node:
    new, old = given["new"], given["old"]
    return spread(new, fitting(old, new, "value") if new.rank else old)
