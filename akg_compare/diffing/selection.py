"""Choosing the tensors of two checkpoints to compare, and pairing them by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from akg_compare.errors import OptionError
from akg_compare.formats.tensors import StoredTensor, Tensors, UnreadableTensor


class Pair(NamedTuple):
    """The tensors of one name. One of them is None if its checkpoint lacks the name."""

    name: str
    actual: StoredTensor | None
    expected: StoredTensor | None


@dataclass(frozen=True)
class Selection:
    """Prefixes to strip from names, in order, and globs to match against what is left."""

    strip_prefixes: Sequence[str] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def pair(self, actual: Tensors, expected: Tensors) -> list[Pair]:
        """Return the selected tensors side by side, in the order of their names."""
        sides = self._rename(actual), self._rename(expected)
        known = [name for side in sides for name in side if name is not None]
        # A mistyped glob must not pass for "no differences".
        for pattern in self.include:
            if not any(fnmatchcase(name, pattern) for name in known):
                hint = f"names look like {known[0]!r}" if known else "these tensors have no names"
                raise OptionError(f"--include {pattern!r} matches no tensor; {hint}")
        left, right = (self._select(side) for side in sides)
        if not (left and right) and not (left.keys() | right.keys()) - {None}:
            raise OptionError("--exclude leaves no tensor to compare; narrow it")
        named_actual = _name_bare(left, right)
        named_expected = _name_bare(right, dict(named_actual.items()))
        names = sorted(dict.fromkeys([*named_actual, *named_expected]), key=_natural_order)
        return [Pair(name, named_actual.get(name), named_expected.get(name)) for name in names]

    def _rename(self, tensors: Tensors) -> Tensors:
        renamed: Tensors = {}
        for original, tensor in tensors.items():
            name = original
            for prefix in self.strip_prefixes:
                name = name and name.removeprefix(prefix)
            if name in renamed:
                raise OptionError(
                    f"--strip-prefix gives two tensors of {tensor.source.path} the name {name!r}; "
                    "strip a prefix that keeps them apart"
                )
            renamed[name] = tensor
        return renamed

    def _select(self, tensors: Tensors) -> dict[str | None, StoredTensor]:
        selected: dict[str | None, StoredTensor] = {}
        for name, tensor in tensors.items():
            if name is not None and not self._wants(name):
                continue
            if isinstance(tensor, UnreadableTensor):
                named = f"holds {name!r}, which {tensor.problem}, or leave it out with --exclude"
                raise tensor.source.error(tensor.problem if name is None else named)
            selected[name] = tensor
        return selected

    def _wants(self, name: str) -> bool:
        included = not self.include or any(fnmatchcase(name, glob) for glob in self.include)
        return included and not any(fnmatchcase(name, glob) for glob in self.exclude)


def _name_bare(
    tensors: dict[str | None, StoredTensor], others: dict[str | None, StoredTensor]
) -> dict[str, StoredTensor]:
    """Give a tensor without a name that of the other side's only tensor, or else its file's."""
    only_other = next(iter(others)) if len(others) == 1 else None
    named = {}
    for name, tensor in tensors.items():
        if name is None:
            name = tensor.source.path.stem if only_other is None else only_other
        named[name] = tensor
    return named


def _natural_order(name: str) -> list[tuple[int, str]]:
    """Sort layer.2 before layer.10."""
    runs = re.split(r"([0-9]+)", name)
    return [(len(run) if position % 2 else 0, run) for position, run in enumerate(runs)]
