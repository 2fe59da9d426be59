"""Choosing the tensors of two sides to compare, and pairing them by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from akg_compare.diffing.containers import MISSING, Leaves, leaf_pairs
from akg_compare.errors import OptionError
from akg_compare.formats.tensors import StoredTensor, UnreadableTensor

# The key None stands for a tensor that has no name.
Named = Mapping[str | None, Any]


@dataclass(frozen=True)
class Selection:
    """Prefixes to strip from names, in order, and globs to match against what is left."""

    strip_prefix: Sequence[str] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    is_command: bool = False

    @classmethod
    def of(cls, **options: Any) -> Selection:
        """Take keywords from Python, each a string or several."""
        for name, given in options.items():
            options[name] = own = (given,) if isinstance(given, str) else given or ()
            if not isinstance(own, Sequence) or not all(isinstance(each, str) for each in own):
                raise OptionError(f"{name} is {given!r}; give a string, or a list of them")
        return cls(**options)

    def spelled(self, option: str) -> str:
        """Return an option as the caller writes it."""
        return f"--{option.replace('_', '-')}" if self.is_command else f"{option}="

    def renamed(self, name: str) -> str:
        for prefix in self.strip_prefix:
            name = name.removeprefix(prefix)
        return name

    def pair(self, actual: Named, expected: Named, files: int) -> list[Leaves]:
        """Return the selected tensors side by side, in the order of `expected`.

        `files` says how many of the two sides were read from one.
        """
        sides = self._rename(actual, "actual"), self._rename(expected, "expected")
        known = [name for side in sides for name in side if name is not None]
        # The columns of a frame have no names until it is paired.
        is_late = not files
        left, right = sides if is_late else map(self._select, sides)
        is_emptied = known and not (left and right) and not (left.keys() | right.keys()) - {None}
        one = _name_bare(left, right)
        other = _name_bare(right, dict(one.items()))
        pairs = [Leaves(n, n, one.get(n, MISSING), other.get(n, MISSING)) for n in other | one]
        if files < 2:
            pairs = [leaves for pair in pairs for leaves in leaf_pairs(pair)]
        if is_late and (known := [pair.name for pair in pairs if pair.name]):
            pairs = [pair for pair in pairs if self._wants(pair.name)]
            is_emptied = not pairs
        # A mistyped glob must not pass for "no differences".
        for pattern in self.include:
            if not any(fnmatchcase(name, pattern) for name in known):
                hint = f"names look like {known[0]!r}" if known else "these tensors have no names"
                cause = f"{self.spelled('include')} {pattern!r} matches no tensor"
                raise OptionError(f"{cause}; {hint}")
        if is_emptied:
            raise OptionError(f"{self.spelled('exclude')} leaves no tensor to compare; narrow it")
        return pairs

    def _rename(self, tensors: Named, side: str) -> Named:
        renamed = {}
        for original, tensor in tensors.items():
            if (name := original and self.renamed(original)) in renamed:
                holder = tensor.source.path if isinstance(tensor, StoredTensor) else side
                cause = f"gives two tensors of {holder} the name {name!r}"
                fix = "strip a prefix that keeps them apart"
                raise OptionError(f"{self.spelled('strip_prefix')} {cause}; {fix}")
            renamed[name] = tensor
        return renamed

    def _select(self, tensors: Named) -> Named:
        selected = {}
        for name, tensor in tensors.items():
            if name is not None and not self._wants(name):
                continue
            if isinstance(tensor, UnreadableTensor):
                fix = f"leave it out with {self.spelled('exclude')}"
                named = f"holds {name!r}, which {tensor.problem}, or {fix}"
                raise tensor.source.error(tensor.problem if name is None else named)
            selected[name] = tensor
        return selected

    def _wants(self, name: str) -> bool:
        included = not self.include or any(fnmatchcase(name, glob) for glob in self.include)
        return included and not any(fnmatchcase(name, glob) for glob in self.exclude)


def _name_bare(tensors: Named, others: Named) -> dict[str, Any]:
    """Give a tensor without a name that of the other side's only tensor, or else its file's."""
    only_other = next(iter(others)) if len(others) == 1 else None
    named = {}
    for name, tensor in tensors.items():
        if name is None:
            stem = tensor.source.path.stem if isinstance(tensor, StoredTensor) else ""
            name = stem if only_other is None else only_other
        named[name] = tensor
    return named
