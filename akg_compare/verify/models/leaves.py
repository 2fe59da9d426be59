"""What can be told of a leaf, in memory or in a file, without comparing it."""

import numpy as np

from akg_compare.verify.formats.derived import transposed
from akg_compare.verify.formats.tensors import OpaqueTensor, StoredTensor
from akg_compare.verify.models import containers
from akg_compare.verify.models.objects import Leaf

Shape = tuple[int, ...]


def shape_of(leaf: object) -> Shape | None:
    """Return the shape where it is known without converting the leaf."""
    if isinstance(leaf, StoredTensor):
        return leaf.layout.shape
    if isinstance(leaf, list | tuple):
        return (len(leaf),) if containers.is_vector(leaf) else None
    shape = None if isinstance(leaf, str | bytes | np.dtype) else getattr(leaf, "shape", None)
    known = isinstance(shape, tuple) and all(isinstance(size, int) for size in shape)
    return tuple(shape) if known and shape is not None else None


def is_measured(leaf: object) -> bool:
    """Say whether a leaf is a tensor or a number, and so gets figures."""
    if isinstance(leaf, OpaqueTensor) or containers.is_plain(leaf):
        return False
    return shape_of(leaf) is not None or containers.is_tensor(leaf)


def transposed_shapes(leaf: object) -> dict[Shape, tuple[int, ...]]:
    """Return the shapes that transposing gives, and the axes: the last two swapped, or all."""
    shape = shape_of(leaf)
    can_transpose = isinstance(leaf, StoredTensor) or hasattr(leaf, "swapaxes")
    if shape is None or len(shape) < 2 or isinstance(leaf, OpaqueTensor) or not can_transpose:
        return {}
    *outer, row, column = every = range(len(shape))
    turns: dict[Shape, tuple[int, ...]] = {}
    for axes in (*outer, column, row), tuple(reversed(every)):
        turns.setdefault(tuple(shape[axis] for axis in axes), axes)
    return turns


def transpose_to(leaf: Leaf, wanted: Shape | None) -> Leaf:
    """Transpose a leaf, to the `wanted` shape if that can be. One with no two axes stays."""
    if not (turns := transposed_shapes(leaf)):
        return leaf
    axes = turns.get(wanted or (), next(iter(turns.values())))
    if isinstance(leaf, StoredTensor):
        return transposed(leaf, axes)
    # The libraries do not agree on what `transpose` takes.
    for pair in (each for each in enumerate(axes) if each[0] < each[1]):
        leaf = leaf.swapaxes(*pair)
    return leaf
