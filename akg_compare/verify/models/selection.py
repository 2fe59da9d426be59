"""The options that rename the tensors of a comparison, choose among them and line them up."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from akg_compare.errors import OptionError
from akg_compare.verify.formats.tensors import UnreadableTensor
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.text import spelled

# The key None stands for a tensor that has no name.
Named = dict[str | None, Leaf]
Renaming = tuple[re.Pattern[str], str]


@dataclass(frozen=True)
class NameFilter:
    """Prefixes are stripped and names are rewritten, in order. The globs see what is left."""

    strip_prefix: Sequence[str] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    is_command: bool = False
    rename: Sequence[Renaming] = ()
    transpose: Sequence[str] = ()
    match_values: bool = False
    dequantize: bool = False

    def spelled(self, option: str) -> str:
        """Return an option as the caller writes it."""
        return spelled(option, self.is_command)

    def renamed(self, name: str) -> str:
        for prefix in self.strip_prefix:
            name = name.removeprefix(prefix)
        for pattern, replacement in self.rename:
            name = pattern.sub(replacement, name)
        return name

    def rename_all(self, tensors: Named, holder: str) -> Named:
        renamed: Named = {}
        for original, tensor in tensors.items():
            if (name := original and self.renamed(original)) in renamed:
                option = self.spelled("rename" if self.rename else "strip_prefix")
                cause = f"{option} gives two tensors of {holder} the name {name!r}"
                fix = (
                    "narrow the pattern" if self.rename else "strip a prefix that keeps them apart"
                )
                raise OptionError(f"{cause}; {fix}")
            if original and self.rename and not name:
                raise OptionError(
                    f"{self.spelled('rename')} leaves {original!r} no name; narrow it"
                )
            renamed[name] = tensor
        return renamed

    def wants(self, name: str) -> bool:
        included = not self.include or matches(name, self.include)
        return included and not self.excludes(name)

    def excludes(self, name: str) -> bool:
        return matches(name, self.exclude)

    def select(self, tensors: Named) -> Named:
        """Return the tensors that are wanted, or raise if one of them cannot be read."""
        selected = {}
        for name, tensor in tensors.items():
            if name is not None and not self.wants(name):
                continue
            if isinstance(tensor, UnreadableTensor):
                fix = f"leave it out with {self.spelled('exclude')}"
                named = f"holds {name!r}, which {tensor.problem}, or {fix}"
                raise tensor.source.error(tensor.problem if name is None else named)
            selected[name] = tensor
        return selected

    def require_matches(self, option: str, names: Sequence[str]) -> None:
        require_matches(self.spelled(option), getattr(self, option), names)


def require_matches(option: str, globs: Iterable[str], names: Sequence[str]) -> None:
    """Refuse a glob that matches nothing: a typo must not pass for "no differences"."""
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            hint = f"names look like {names[0]!r}" if names else "these tensors have no names"
            raise OptionError(f"{option} {glob!r} matches no tensor; {hint}")


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def strings(option: str, given: object) -> Sequence[str]:
    """Check a keyword that takes a string or several."""
    own = (given,) if isinstance(given, str) else given or ()
    if not isinstance(own, Sequence) or not all(isinstance(each, str) for each in own):
        raise OptionError(f"{option} is {given!r}; give a string, or a list of them")
    return own


def renaming(pattern: str, replacement: str) -> Renaming:
    """Check a regular expression and what replaces it."""
    try:
        compiled = re.compile(pattern)
        compiled.sub(replacement, "")
        if not isinstance(replacement, str):
            raise TypeError("the replacement is no string")
    except (re.error, TypeError, IndexError, OverflowError, RecursionError) as error:
        cause = f"cannot rename {pattern!r} to {replacement!r}: {error}"
        raise OptionError(f"{cause}; give a regular expression and a template for re.sub") from None
    return compiled, replacement
