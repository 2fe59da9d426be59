"""The table of what is traced. `spellings` fills it, and the manual's table is printed from it."""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Spelling(NamedTuple):
    group: str
    rule: Callable[..., Any]
    is_property: bool = False


# "np.sum", ".sum" for a method or a property, "torch.sum", "tensor.sum" and "jnp.sum".
SPELLINGS: dict[str, Spelling] = {}
# What to write in place of a name that is not traced.
ADVICE: dict[str, str] = {}


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def spelled(group: str, names: str, is_property: bool = False) -> Callable[[Rule], Rule]:
    """Enter a rule under each of these names. It takes what the function of that name takes."""

    def enter(rule: Rule) -> Rule:
        SPELLINGS.update(dict.fromkeys(names.split(), Spelling(group, rule, is_property)))
        return rule

    return enter


@functools.cache
def signature_of(name: str) -> inspect.Signature:
    return inspect.signature(SPELLINGS[name].rule)


def name_in_numpy(function: object) -> str | None:
    return _names("np", np).get(id(function), (None,))[0]


def name_in_jax(function: object) -> str | None:
    jnp = sys.modules.get("jax.numpy")
    return _names("jnp", jnp).get(id(function), (None,))[0] if jnp else None


def in_numpy(function: object) -> Any:
    """Return NumPy's function of the same name as one of CuPy's, if that is traced."""
    cupy = sys.modules.get("cupy")
    return _cupy_functions(cupy).get(id(function)) if cupy else None


def is_cupys(value: object) -> bool:
    """Say whether it is CuPy, or one of its functions that has a stand-in."""
    if (cupy := sys.modules.get("cupy")) is None:
        return False
    is_special = value is cupy or value is vars(cupy).get("get_array_module", cupy)
    return is_special or in_numpy(value) is not None


@functools.cache
def _cupy_functions(cupy: ModuleType) -> dict[int, object]:
    found = {}
    for name, function in _names("np", np).values():
        with contextlib.suppress(AttributeError):
            if (own := operator.attrgetter(name[3:])(cupy)) is not function:
                found[id(own)] = function
    return found


@functools.cache
def _names(prefix: str, library: ModuleType) -> dict[int, tuple[str, object]]:
    """Return a library's traced functions with their names, by id: some cannot be hashed."""
    names = (name for name in SPELLINGS if name.startswith(f"{prefix}."))
    found = ((name, operator.attrgetter(name.partition(".")[2])(library)) for name in names)
    return {id(function): (name, function) for name, function in found}


def as_markdown() -> str:
    """Return the manual's table."""
    groups: dict[str, dict[str, list[str]]] = {}
    for name, (group, _, _) in sorted(SPELLINGS.items()):
        owner, _, own = name.partition(".")
        if not own.startswith("_"):
            kind = "methods" if owner in ("", "tensor") else "functions"
            groups.setdefault(group, {"functions": [], "methods": []})[kind].append(f"`{own}`")
    rows = ([name, *map(" ".join, groups[name].values())] for name in sorted(groups))
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(["| Kind | Functions | Methods and attributes |", "|---|---|---|", *lines])
