"""How an operand of any kind becomes a node."""

from typing import Any

import numpy as np

from akg_compare import dtypes
from akg_compare.dtypes import WEAK_TYPES
from akg_compare.ir.conversions import convert
from akg_compare.ir.nodes import Node, constant
from akg_compare.ir.ops import Op

# What a call is given: an array of any library, or a scalar.
Operand = Any
# A dtype and a rank. A rank of None is a NumPy scalar that travels as a Python one.
Kind = tuple[str, int | None]


def kind_of(operand: Operand, name: str = "an operand") -> Kind:
    """Describe a Python scalar, or anything that has a dtype and a shape."""
    if type(operand) in WEAK_TYPES:
        return WEAK_TYPES[type(operand)], 0
    return dtypes.name_of(operand.dtype, name), len(operand.shape)


def argument(position: int, kind: Kind) -> Node:
    """Return the node that stands for a call's operand."""
    dtype, rank = kind
    if rank is not None:
        return Node(Op.ARGUMENT, (), dtype, position, rank)
    weak = kind_of(np.zeros((), dtypes.to_numpy(dtype)).item())
    return convert(argument(position, weak), dtype)


def scalar(operand: Operand, name: str) -> Node | None:
    """Return the constant of a Python scalar, or of a NumPy one, which keeps its dtype."""
    if isinstance(operand, np.generic):
        dtype = dtypes.name_of(operand.dtype, name)
        return convert(constant(operand.item()), dtype)
    return constant(operand) if type(operand) in WEAK_TYPES else None
