"""Tracks where the labels of each traced axis come from, so that each call can check them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from akg_compare.errors import LabelError
from akg_compare.frontend.tracing import trace
from akg_compare.interop.columns.labels import Meeting
from akg_compare.interop.columns.libraries import Label
from akg_compare.ir.nodes import Node
from akg_compare.ir.selections import are_same

_ALIGNING = {Label.SERIES, Label.NULLABLE, Label.ARROW_BACKED, Label.XARRAY}
_ALIGNING |= {Label.FRAME, Label.MIXED_FRAME, Label.POLARS_FRAME, Label.ARROW_TABLE, Label.OTHER}


class Axis(NamedTuple):
    """An axis of an argument, by name, or of a captured column; and the masks that filtered it."""

    source: object
    number: int
    masks: tuple[Node, ...] = ()


Axes = tuple[Axis, ...] | None


def axes(source: object, label: str, rank: int) -> Axes:
    return tuple(Axis(source, n) for n in range(rank)) if label in _ALIGNING else None


def kept(own: Axes, mask: Node) -> Axes:
    """Return the axes of the rows that a mask keeps."""
    return own and (own[0]._replace(masks=(*own[0].masks, mask)), *own[1:])


def meet(operands: Sequence[object], is_strict: bool = True, from_left: bool = False) -> Axes:
    """Note the axes that meet, for each call to check. Returns those of the widest operand.

    A library aligns by label, so for its steps the check is strict. An operator goes by position.
    """
    found = [own for each in operands if (own := getattr(each, "_labels", None))]
    widest, step = max(found, key=len, default=None), 1 if from_left else -1
    for own, its in itertools.combinations(found, 2):
        for one, other in zip(own[::step], its[::step], strict=False):
            if is_strict and not _have_same_rows(one, other):
                raise LabelError(
                    "columns that different masks have cut meet, and their library would align "
                    "them; cut both with one mask, or pass .to_numpy() of one to go by position"
                )
            key = tuple((_name(each.source), each.number) for each in (one, other))
            if key[0] != key[1]:
                trace().meetings[key, is_strict] = Meeting(one[:2], other[:2], is_strict)
    return widest


def _have_same_rows(one: Axis, other: Axis) -> bool:
    return len(one.masks) == len(other.masks) and all(map(are_same, one.masks, other.masks))


def _name(source: object) -> object:
    return source if isinstance(source, str) else id(source)
