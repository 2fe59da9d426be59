"""Lining up the recording of an export with that of its source, which knows what the graph lost."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from akg_compare.verify.formats.tensors import FOLDED, UNPLACED
from akg_compare.verify.models.containers import LeafPair
from akg_compare.verify.models.criteria import Criteria
from akg_compare.verify.models.judging import judge
from akg_compare.verify.models.leaves import shape_of
from akg_compare.verify.models.objects import Leaf
from akg_compare.verify.models.outcome import NO_VALUE
from akg_compare.verify.models.recording import ROOT, module_of
from akg_compare.verify.models.selection import Named

# A relative error under which two activations are the same one.
_SAME = 1e-3
_Tensors = dict[str, Leaf]


def lined_up(export: Named, source: Named) -> tuple[Named, Named, dict[str, str]]:
    """Return both sides under the source's names, and what was left out, each with the reason.

    No output of the export is ever left out, so it cannot pass without computing the right result.
    """
    own, theirs = ({n: leaf for n, leaf in side.items() if n} for side in (export, source))
    wanted: dict[str, _Tensors] = defaultdict(dict)
    for name, leaf in theirs.items():
        wanted[module_of(name)][name] = leaf
    offered: dict[str, _Tensors] = defaultdict(dict)
    folded: dict[str, str] = {}
    free = wanted.keys() - map(module_of, own)
    for name, leaf in own.items():
        if known := _in_source(name, wanted, free):
            if name.endswith(FOLDED):
                folded[name] = known + name.removesuffix(FOLDED).removeprefix(module_of(name))
            else:
                offered[known][name] = leaf
    inner = {module_of(name) for name in own} - {ROOT}
    if not (offered or folded) or (inner and not folded and offered.keys() == {ROOT}):
        # These are not the same model's names. The rows and their hint will say so.
        return export, source, {}
    # The export's name for each of the source's.
    found = {n: m for module in offered for n, m in _paired(offered[module], wanted[module])}
    busy = {*offered, *map(module_of, folded.values())}
    for name, convolution in folded.items():
        if norm := _norm_after(convolution, own[name], theirs, found, busy):
            found[norm] = name
    taken = set(found.values())
    outputs = {n: own[n] for n in own if n not in taken and module_of(n) == ROOT}
    lost = [n for n in theirs if n not in found and n not in outputs]
    lost = [n for n in lost if ROOT in offered or module_of(n) != ROOT]
    # What the user misses most comes first.
    left_out = dict.fromkeys(sorted(lost, key=lambda n: module_of(n) != ROOT), NO_VALUE)
    rest = (n for n in own if n not in taken and n not in outputs and n not in theirs)
    left_out |= dict.fromkeys(rest, "only in the export")
    named: Named = {n: own[found[n]] for n in theirs if n in found}
    named.update(outputs.items())
    return named, {n: leaf for n, leaf in source.items() if n not in left_out}, left_out


def _in_source(name: str, modules: dict[str, _Tensors], free: set[str]) -> str | None:
    """Return the module of a value. TorchScript's names have two flaws that the source can mend."""
    module = module_of(name)
    # `relu_1` is a module, or else the second call of `relu`.
    call = re.match(r"#(\d+)", name.removeprefix(module))
    if call and (sibling := f"{module}_{int(call[1]) - 1}") in free:
        return sibling
    for each in module, re.sub(r"_\d+$", "", module):
        if each in modules:
            return each
    last = module.rpartition(".")[2]
    longer = [n for n in free if n.endswith(last) and _as_traced(n, modules) == module]
    return longer[0] if len(longer) == 1 else None


def _as_traced(module: str, called: dict[str, _Tensors]) -> str:
    """TorchScript omits a parent that is never called, such as a ModuleDict, but not a list."""
    *parents, last = parts = module.split(".")
    kept = (
        n
        for n in range(len(parents))
        if parts[n + 1].isdigit() or ".".join(parts[: n + 1]) in called
    )
    return ".".join([*(parts[n] for n in kept), last])


def _paired(own: _Tensors, theirs: _Tensors) -> Iterator[tuple[str, str]]:
    """Pair the values of one module: by name where the graph is sure, or else by nearness."""
    is_output = module_of(next(iter(theirs))) == ROOT
    is_placed = not any(UNPLACED in name for name in own)
    if is_output and ROOT not in own and (named := [n for n in own if n in theirs]):
        yield from zip(named, named, strict=True)
        own, theirs = ({n: side[n] for n in side if n not in named} for side in (own, theirs))
    if is_output and len(own) == len(theirs):
        yield from zip(theirs, own, strict=True)
    elif is_placed and own.keys() == theirs.keys():
        yield from ((n, n) for n in own if not _is_another_value(own[n], theirs[n]))
    else:
        errors = {(n, m): _error(own[m], theirs[n]) for n in theirs for m in own}
        own, theirs = dict(own), dict(theirs)
        for (name, other), error in sorted(errors.items(), key=lambda item: item[1]):
            if name in theirs and other in own and (is_output or error < math.inf):
                del theirs[name], own[other]
                yield name, other


def _norm_after(
    convolution: str, value: Leaf, source: _Tensors, found: dict[str, str], busy: set[str]
) -> str | None:
    """Name the BatchNorm that was folded: it finished later, and has no node of its own."""
    names, errors = [*source], {}
    for name in names[names.index(convolution) :] if convolution in source else ():
        if name not in found:
            errors[name] = _error(value, source[name])
        elif module_of(name) in busy and not convolution.startswith(f"{module_of(name)}."):
            break
    if errors and errors[nearest := min(errors, key=errors.__getitem__)] < _SAME:
        return nearest
    norms = (n for n, error in errors.items() if error < math.inf and module_of(n) not in busy)
    return next((n for n in norms if not convolution.startswith(f"{module_of(n)}.")), None)


def _is_float(leaf: Leaf) -> bool:
    return "float" in str(getattr(leaf, "stored_dtype", None) or getattr(leaf, "dtype", ""))


def _is_another_value(one: Leaf, other: Leaf) -> bool:
    """Exporters share sizes among modules, and merge a module's last reshape with the next."""
    shapes = {shape_of(each) or () for each in (one, other)}
    return _is_float(one) != _is_float(other) or len(shapes) > len({*map(math.prod, shapes)})


def _error(one: Leaf, other: Leaf) -> float:
    """Return the relative error, which is infinite only if the two cannot be the same value."""
    if shape_of(one) != shape_of(other) or _is_another_value(one, other):
        return math.inf
    criteria = Criteria.of((None, None, True), (None, None, None, None), False)
    report = judge(LeafPair("", "", one, other), criteria).report
    if report is None or report.nan_mismatches or report.inf_mismatches:
        return 1 / _SAME
    return min(1 / _SAME, report.rel_l2)
