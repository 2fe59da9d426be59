"""Pairing the weights of a graph with the parameters of the modules that its nodes name."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from akg_compare.verify.formats.tensors import WeightUse
from akg_compare.verify.models.leaves import Shape

# Each module's parameters by their last names.
_Modules = dict[str, dict[str, WeightUse]]
_Shapes = Mapping[str, Shape]


class Claim(NamedTuple):
    """The graph takes its tensor `own` for the other side's `other`."""

    own: str
    other: str
    is_transposed: bool
    # Whether anything shows which way round the other side keeps a square matrix.
    is_sure: bool


def renamed_uses(uses: Iterable[WeightUse], rename: Callable[[str], str]) -> list[WeightUse]:
    """Rename the modules too, as the names of their parameters would be."""
    return [
        use._replace(
            name=rename(use.name),
            module=use.module and rename(f"{use.module}.{use.role}").rpartition(".")[0],
        )
        for use in uses
    ]


def claims(
    uses: Sequence[WeightUse], own: _Shapes, other_uses: Sequence[WeightUse], other: _Shapes
) -> list[Claim]:
    """Return the pairs that the graph decides. The other side is a checkpoint, or a graph too."""
    modules = _of_graph(n for n in other_uses if n.name in other) or _of_checkpoint(other)
    found = _resolved({use.module for use in uses if use.module is not None}, modules)
    users: dict[tuple[str, str], list[WeightUse]] = defaultdict(list)
    for use in uses:
        if use.module in found and use.name in own:
            parameters = modules[found[use.module]]
            if role := _role(use, parameters, own[use.name], other):
                users[use.module, role].append(use)
    # Several tensors in one role are the module's own and its children's, in no known order.
    pairs = [
        (rivals[0], modules[found[path]][role])
        for (path, role), rivals in users.items()
        if len({each.name for each in rivals}) == 1
    ]
    # Oblong matrices show how the source keeps the square ones that are stored and used alike.
    seen: dict[object, set[bool]] = defaultdict(set)
    for use, partner in pairs:
        if use.inputs_first and len(set(own[use.name])) == 2:
            seen[use.source, use.name in other].add(own[use.name] != other[partner.name])
    made = []
    for use, partner in pairs:
        shape, is_named = own[use.name], use.name in other
        turn: bool | None = shape != other[partner.name]
        if use.inputs_first is not None and len(shape) == 2 and shape[0] == shape[1] > 1:
            turn = _is_square_transposed(use, partner, is_named, seen[use.source, is_named])
        made.append(Claim(use.name, partner.name, bool(turn), turn is not None))
    return [*dict.fromkeys(made)]


def _is_square_transposed(
    use: WeightUse, partner: WeightUse, is_named: bool, seen: set[bool]
) -> bool | None:
    if partner.inputs_first is not None:
        return use.inputs_first != partner.inputs_first
    if not use.inputs_first or use.source == "linear":
        return use.inputs_first
    if is_named and (use.source == "as_used" or partner.role != "weight"):
        return False
    if len(seen) == 1:
        return True in seen
    # An exporter drops a weight's name when it folds nn.Linear's transposition into it.
    return True if not is_named or use.source == "rewritten" else None


def _role(
    use: WeightUse, parameters: Mapping[str, WeightUse], shape: Shape, other: _Shapes
) -> str | None:
    """Return the parameter of the module that a tensor stands for."""
    shapes = {shape, shape if use.inputs_first is None else shape[::-1]}
    fitting = [role for role, each in parameters.items() if other.get(each.name) in shapes]
    stem, _, last = use.name.rpartition(".")
    if stem and use.name in other and last not in ("weight", "bias") and last in fitting:
        return use.role if use.role.startswith("running_") and use.role in fitting else last
    if use.role in fitting:
        return use.role
    is_sole = len(fitting) == 1 and use.inputs_first is not None and use.name not in other
    return fitting[0] if is_sole else None


def _of_checkpoint(names: Iterable[str]) -> _Modules:
    modules: _Modules = defaultdict(dict)
    for name in names:
        module, _, last = name.rpartition(".")
        # Flax and Keras keep the inputs' axis first.
        modules[module][last] = WeightUse(name, module, last, True if last == "kernel" else None)
    return modules


def _of_graph(uses: Iterable[WeightUse]) -> _Modules:
    users: dict[tuple[str, str], dict[str, WeightUse]] = defaultdict(dict)
    for use in uses:
        if use.module is not None:
            users[use.module, use.role].setdefault(use.name, use)
    modules: _Modules = {module: {} for module, _ in users}
    for (module, role), rivals in users.items():
        if len(rivals) == 1:
            (modules[module][role],) = rivals.values()
    return modules


def _resolved(paths: Iterable[str], modules: Collection[str]) -> dict[str, str]:
    """Find each path's module. A wrapper adds names to a path, and a ModuleDict leaves its out."""
    endings: dict[str, list[str]] = defaultdict(list)
    for module in modules:
        for ending in _endings(module):
            endings[ending].append(module)
    scored = {}
    for path in paths:
        # TorchScript numbers the second call of a module.
        forms = dict.fromkeys((path, re.sub(r"_\d+$", "", path)))
        if hits := [hit for form in forms for hit in _nearest(form, endings)]:
            scored[path] = max(hits, key=lambda hit: hit[0])
    best = {module: score for score, module in sorted(scored.values())}
    return {path: module for path, (score, module) in scored.items() if score == best[module]}


def _nearest(path: str, endings: Mapping[str, list[str]]) -> Iterator[tuple[tuple[bool, int], str]]:
    """Yield the one module that shares the longest ending, with how well it fits."""
    ending = next((each for each in _endings(path) if each in endings), None)
    rivals = [] if ending is None else endings[ending]
    if rivals[1:]:
        rivals = [ending] if ending in rivals else [n for n in rivals if _is_within(path, n)]
    if len(rivals) == 1:
        yield (rivals[0] == path, len(ending or "")), rivals[0]


def _endings(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _is_within(path: str, module: str) -> bool:
    parts = iter(module.split("."))
    return all(part in parts for part in path.split("."))
