"""`where` for many tensors: a mask applies to each one whose leading axes it fits."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from akg_compare.api.extension import Array, Column, to_host
from akg_compare.errors import OptionError, ShapeError
from akg_compare.verify.formats.mapping import open_tensors
from akg_compare.verify.models.containers import LeafPair
from akg_compare.verify.models.leaves import Shape, is_measured, shape_of
from akg_compare.verify.models.selection import require_matches
from akg_compare.verify.tensors.extras import fits
from akg_compare.verify.tensors.operands import mask_of
from akg_compare.verify.text import printable, some


class Masks(NamedTuple):
    """Each pair's mask or None, and the names that have none but seem to hold padding."""

    each: list[Array]
    padded: frozenset[str] = frozenset()


def masks_of(pairs: Sequence[LeafPair], where: object, is_command: bool = False) -> Masks:
    """Take a mask, the path of one, or a mask for each glob of names. The last that fits wins."""
    option = "--where" if is_command else "where"
    if isinstance(where, str | os.PathLike):
        where = _only_tensor(where, option)
    by_glob = where if isinstance(where, Mapping) else {"*": where}
    if not by_glob or not all(isinstance(glob, str) for glob in by_glob):
        raise OptionError(f"{option} needs globs of names as its keys, as in {{'*': mask}}")
    require_matches(option, by_glob, [pair.name for pair in pairs])
    shapes = [shape_of(n.expected) or () if is_measured(n.expected) else None for n in pairs]
    masks: list[Array] = [None] * len(pairs)
    padded: set[int] = set()
    for glob, given in by_glob.items():
        title = option if glob == "*" else f"{option}[{glob!r}]"
        named = ((n, shape) for n, shape in enumerate(shapes) if fnmatchcase(pairs[n].name, glob))
        own = {n: shape for n, shape in named if shape is not None}
        mask = _checked(given, title)
        if not (fitted := [n for n, shape in own.items() if _fits(mask.shape, shape)]):
            cause = f"{title} has shape {mask.shape}, which fits the leading axes of no tensor"
            seen = some(dict.fromkeys(map(str, own.values()))) or "none"
            fix = "give it the first axes of one, with 1 for any size"
            raise ShapeError(printable(f"{cause}; their shapes are {seen}, so {fix}"))
        for n in fitted:
            masks[n] = mask.reshape(mask.shape + (1,) * (len(own[n]) - mask.ndim))
        padded |= {n for n, shape in own.items() if _has_axes(mask, shape)}
    return Masks(masks, frozenset(pairs[n].name for n in padded if masks[n] is None))


def _only_tensor(path: str | os.PathLike[str], option: str) -> Array:
    with open_tensors(path) as tensors:
        if len(tensors) != 1:
            cause = f"{option} names a file of {len(tensors):,} tensors"
            raise OptionError(f"{cause}; save the mask alone, as np.save does")
        return np.array(*tensors.values())


def _checked(given: object, title: str) -> np.ndarray:
    if given is None or isinstance(own := mask_of(given), Column):
        raise OptionError(f"{title} is no plain tensor; give booleans, or 0 and 1, with no nulls")
    values = to_host(own)
    if not np.array_equal(mask := values.astype(bool), values):
        fix = "compare it to make booleans that are true for the pairs to keep"
        raise OptionError(f"{title} holds values other than 0 and 1; {fix}")
    if not mask.any():
        raise OptionError(f"{title} keeps nothing; it must be true for the pairs to compare")
    return mask


def _fits(mask: Shape, shape: Shape) -> bool:
    if len(mask) == 2 and len(shape) > 3 and mask[1] == shape[1] == shape[2]:
        # There are as many heads as tokens, and a guess might leave out whole heads.
        return False
    return fits(mask, shape)


def _has_axes(mask: np.ndarray, shape: Shape) -> bool:
    """Say whether a mask leaves out places on axes that a shape has elsewhere, or flattened."""
    rest = iter(shape)
    is_within = all(size in rest for size in mask.shape if size > 1)
    return (is_within or shape[:1] == (mask.size,)) and not mask.all()
