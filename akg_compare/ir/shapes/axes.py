"""Which input axis feeds each output axis, and the rewrites that follow from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from akg_compare.errors import DTypeError, ShapeError, UndeterminedError
from akg_compare.ir.shapes.dims import Size, evaluate, same_size, symbols_in
from akg_compare.ir.shapes.rules import MAX_RANK, normalise_axis
from akg_compare.ir.shapes.spec import Spec

# The (input, input axis) pairs lined up with one output axis; None where there is no such mapping.
Sources: TypeAlias = Sequence[tuple[int, int]] | None
Index: TypeAlias = slice | EllipsisType | tuple[slice | EllipsisType, ...]
_Inputs: TypeAlias = Sequence[Spec | complex]

_WHOLE = slice(None)


@dataclass(frozen=True)
class AxisChange:
    """What to do to one input of rank `ndim`. Call it on the input to get a view.

    `axes` lists the old axes in their new order. None is a new axis of size 1, and an old axis
    that is left out has size 1 and is dropped.

    >>> ac.AxisChange(ndim=3, axes=(2, None, 0))(np.zeros((4, 1, 5))).shape
    (5, 1, 4)
    """

    ndim: int
    axes: tuple[int | None, ...]

    def __call__(self, tensor: Any) -> Any:
        """Return `tensor` so changed: a NumPy or torch view, or itself if nothing changes."""
        shape = tuple(np.shape(tensor))
        dropped = [axis for axis in range(self.ndim) if axis not in self.axes]
        if len(shape) != self.ndim or any(shape[axis] != 1 for axis in dropped):
            cause = f"{self} does not fit a tensor of shape {shape}"
            raise ShapeError(f"{cause}; apply each change to the input at the same position")
        if self.axes == tuple(range(self.ndim)):
            return tensor
        order = [*dropped, *(axis for axis in self.axes if axis is not None)]
        is_torch = hasattr(tensor, "permute")
        ordered = tensor.permute(order) if is_torch else np.transpose(tensor, order)
        kept = (None if axis is None else _WHOLE for axis in self.axes)
        return ordered[(*(0 for _ in dropped), *kept, ...)]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Inferred(Spec):
    """An output's `Spec`, from `infer`, that also knows where each of its axes comes from.

    It equals the plain `Spec` of that shape and dtype. Each method answers with one entry for
    each of `inputs`, in order.

    >>> mask = ac.infer(ac.less, ac.Spec(("n", 3), "int8"), ac.Spec((3,), "int8"))
    >>> mask == ac.Spec(("n", 3), "bool")
    True
    """

    inputs: tuple[Spec | complex, ...]
    _sources: tuple[Sources, ...]

    def __init__(
        self,
        shape: Sequence[Size | str],
        dtype: object,
        inputs: _Inputs,
        sources: Sequence[Sources],
    ) -> None:
        super().__init__(shape, dtype)
        object.__setattr__(self, "inputs", tuple(inputs))
        entries = tuple(None if entry is None else tuple(sorted(set(entry))) for entry in sources)
        object.__setattr__(self, "_sources", entries)

    def input_axes(self, axis: int) -> tuple[int | None, ...]:
        """Return each input's axis that feeds this output axis, or None if it is broadcast there.

        A symbolic size counts as feeding, though it may turn out to be 1.

        >>> mask = ac.infer(ac.less, ac.Spec(("n", 3), "int8"), ac.Spec((3,), "int8"))
        >>> mask.input_axes(0), mask.input_axes(1)
        ((0, None), (1, 0))
        """
        feeding = self._feeding(normalise_axis(axis, self.ndim))
        return tuple(feeding.get(position) for position in range(len(self.inputs)))

    def input_slices(
        self, index: Index, sizes: Mapping[str, int] | None = None
    ) -> tuple[tuple[slice, ...], ...]:
        """Return an index for each input, such that the operation on those gives `output[index]`.

        `index` holds slices and at most one `...`. An input that is needed whole gets `()`.
        `sizes` gives the symbols' values; it is needed only where a symbol may be a broadcast 1.

        >>> mask = ac.infer(ac.less, ac.Spec(("n", 3), "int8"), ac.Spec((3,), "int8"))
        >>> mask.input_slices(np.s_[2:4])
        ((slice(2, 4, None),), ())
        """
        chosen: list[dict[int, slice]] = [{} for _ in self.inputs]
        for axis, part in enumerate(_one_slice_an_axis(index, self.ndim)):
            if part == _WHOLE:
                continue
            for position, input_axis in self._feeding(axis).items():
                if self._spans(position, input_axis, axis, sizes or {}):
                    chosen[position][input_axis] = part
        return tuple(
            tuple(parts.get(axis, _WHOLE) for axis in range(max(parts, default=-1) + 1))
            for parts in chosen
        )

    def move_axis(self, source: int, destination: int) -> tuple[AxisChange, ...]:
        """Return the change to each input that has the effect of `np.moveaxis` on the output.

        >>> mask = ac.infer(ac.less, ac.Spec(("n", 3), "int8"), ac.Spec((3,), "int8"))
        >>> [change.axes for change in mask.move_axis(1, 0)]
        [(1, 0), (0, None)]
        """
        order = list(range(self.ndim))
        moved = order.pop(normalise_axis(source, self.ndim, "source"))
        order.insert(normalise_axis(destination, self.ndim, "destination"), moved)
        return self._realigned(order) if self._is_elementwise() else self._permuted(order)

    def add_axis(self, axis: int) -> tuple[AxisChange, ...]:
        """Return the change to each input that has the effect of `np.expand_dims` on the output.

        >>> mask = ac.infer(ac.less, ac.Spec(("n", 3), "int8"), ac.Spec((3,), "int8"))
        >>> [change.axes for change in mask.add_axis(1)]
        [(0, None, 1), (0,)]
        """
        layout: list[int | None] = list(range(self.ndim))
        layout.insert(normalise_axis(axis, self.ndim + 1), None)
        if self.ndim == MAX_RANK:
            raise ShapeError(f"the output already has {MAX_RANK} axes; drop or merge one first")
        if self.ndim == 0:
            cause = "the output is a scalar, so no input axis is known to reach it"
            raise ShapeError(f"{cause}; add the axis to the output instead")
        self._require_elementwise("add")
        return self._realigned(layout)

    def drop_axis(self, axis: int) -> tuple[AxisChange, ...]:
        """Return the change to each input that has the effect of `np.squeeze` on the output.

        >>> mask = ac.infer(ac.less, ac.Spec((1, 3), "int8"), ac.Spec((3,), "int8"))
        >>> [change.axes for change in mask.drop_axis(0)]
        [(1,), (0,)]
        """
        axis = normalise_axis(axis, self.ndim)
        if not same_size(self.shape[axis], 1):
            raise ShapeError(
                f"axis {axis} of the output has size {self.shape[axis]}, and only a fixed size of "
                "1 can be dropped; slice it to one element first"
            )
        self._require_elementwise("drop")
        return self._realigned([kept for kept in range(self.ndim) if kept != axis])

    @cached_property
    def _shapes(self) -> list[tuple[Size, ...]]:
        return [given.shape if isinstance(given, Spec) else () for given in self.inputs]

    def _is_mapped(self, axis: int) -> bool:
        entry = self._sources[axis] or ()
        return 0 < len(dict(entry)) == len(entry)

    def _aligned(self, axis: int) -> dict[int, int]:
        """Map the position of each input that has this output axis to its own axis."""
        if not self._is_mapped(axis):
            raise ShapeError(
                f"axis {axis} of the output does not follow one axis of each input: it is packed, "
                "or its input axis is also reduced or used elsewhere; compute it whole, and slice "
                "or rearrange the output instead"
            )
        return dict(self._sources[axis] or ())

    def _feeding(self, axis: int) -> dict[int, int]:
        # Nothing is stretched along an output axis of size 1, and a slice of it may be empty.
        stretched = not same_size(self.shape[axis], 1)
        aligned, shapes = self._aligned(axis).items(), self._shapes
        return {at: own for at, own in aligned if not (stretched and same_size(shapes[at][own], 1))}

    def _spans(self, position: int, input_axis: int, axis: int, sizes: Mapping[str, int]) -> bool:
        """Say whether an input axis is as long as the output axis, and not a broadcast 1."""
        own, full = self._shapes[position][input_axis], self.shape[axis]
        if same_size(own, full):
            return True
        where = f"axis {input_axis} of inputs[{position}] has size {own}"
        if missing := sorted(symbols_in((own, full)).difference(sizes)):
            cause = f"{where}, which may be a 1 that is broadcast to {full}"
            raise UndeterminedError(f"{cause}; give {', '.join(missing)} in sizes=")
        length, full_length = evaluate(own, sizes), evaluate(full, sizes)
        if length not in (1, full_length):
            cause = f"{where} = {length}, which does not broadcast to {full_length}"
            raise ShapeError(f"{cause}; make it {full_length} or 1")
        return length == full_length

    def _kept_axes(self, position: int, axes: Sequence[int]) -> dict[int, int]:
        """Map each of these output axes that the input has to the input's own axis."""
        aligned = {axis: self._aligned(axis) for axis in axes}
        return {axis: inputs[position] for axis, inputs in aligned.items() if position in inputs}

    def _is_elementwise(self) -> bool:
        """Say whether each input reaches the output with all of its axes, or with none."""
        axes, shapes = range(self.ndim), self._shapes
        whole = (len(self._kept_axes(at, axes)) in (0, len(own)) for at, own in enumerate(shapes))
        return all(map(self._is_mapped, axes)) and all(whole)

    def _require_elementwise(self, verb: str) -> None:
        if not self._is_elementwise():
            raise ShapeError(
                f"cannot {verb} an axis across a reduction or packbits, which would then work on "
                f"other axes; {verb} it on the output instead"
            )

    def _realigned(self, layout: Sequence[int | None]) -> tuple[AxisChange, ...]:
        """Lay every input out as the output will be, with size 1 where it lacks an axis."""
        changes = []
        rank_is_reached = False
        for position, rank in enumerate(map(len, self._shapes)):
            kept = self._kept_axes(position, range(self.ndim))
            if not kept:
                changes.append(AxisChange(rank, tuple(range(rank))))
                continue
            axes = [None if axis is None else kept.get(axis) for axis in layout]
            # Broadcasting supplies leading axes, as long as one input has them all.
            if rank == self.ndim and not rank_is_reached:
                rank_is_reached = True
            else:
                while axes and axes[0] is None:
                    del axes[0]
            changes.append(AxisChange(rank, tuple(axes)))
        return tuple(changes)

    def _permuted(self, order: Sequence[int]) -> tuple[AxisChange, ...]:
        """Reorder kept axes only among themselves, so that a reduction's `axis` stays right."""
        moved = [axis for axis, old in enumerate(order) if axis != old]
        changes = []
        for position, shape in enumerate(self._shapes):
            kept, axes = self._kept_axes(position, moved), list(range(len(shape)))
            if len(kept) == len(moved):
                for axis in moved:
                    axes[kept[axis]] = kept[order[axis]]
            elif not all(same_size(shape[axis], 1) for axis in kept.values()):
                raise ShapeError(
                    f"cannot move output axes {moved} across a reduction, because "
                    f"inputs[{position}] of shape {shape} has only some of them; "
                    "give it the others as leading axes of size 1"
                )
            changes.append(AxisChange(len(shape), tuple(axes)))
        return tuple(changes)


def _one_slice_an_axis(index: Index, rank: int) -> list[slice]:
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        if not isinstance(part, slice | EllipsisType):
            cause = f"index takes slices and ..., not {type(part).__name__}"
            raise DTypeError(f"{cause}; write i:i + 1 for a single position")
    slices = [part for part in parts if isinstance(part, slice)]
    for part in slices:
        try:
            part.indices(0)
        except TypeError:
            raise DTypeError(f"index has {part}; give a slice integer bounds") from None
        except ValueError:
            raise ShapeError(f"index has {part}; give a slice a step other than 0") from None
    if len(slices) > rank or len(parts) > len(slices) + 1:
        raise ShapeError(f"index {index} does not fit; give at most {rank} slices and one ...")
    gap = parts.index(...) if len(parts) > len(slices) else len(slices)
    return [*slices[:gap], *[_WHOLE] * (rank - len(slices)), *slices[gap:]]
