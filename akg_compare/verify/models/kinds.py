"""The SNR of a whole model, and of each kind of layer, from the sums that its rows hold."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from akg_compare.verify.tensors.moments import Moments
from akg_compare.verify.tensors.report import DiffReport, non_finite_mismatches

_COMMON = "weight", "kernel", "vars"
_NUMBER = re.compile(r"[_#][0-9]+$")


class Pooled(NamedTuple):
    snr_db: float | None
    # Lowest first.
    by_kind: dict[str, float]
    # Whether some kind has several tensors, so that this says more than the rows do.
    has_layers: bool


def kind_of(name: str) -> str:
    """Return the kind of layer that a tensor belongs to.

    >>> [kind_of(n) for n in ("h.3.q_proj.weight", "h.3.q_proj.bias", "layers/dense_2/vars/0")]
    ['q_proj', 'bias', 'dense']
    """
    parts = reversed(name.replace("/", ".").split("."))
    kind = next((n for n in parts if not n.isdigit() and n not in _COMMON), name)
    return _NUMBER.sub("", kind) or kind


def pooled(reports: Iterable[tuple[str, DiffReport | None]]) -> Pooled:
    """Counters and indices are left out, as their squares would drown those of the weights."""
    kinds: dict[str, list[Moments]] = defaultdict(list)
    broken = set()
    for name, report in reports:
        if report is None or not report._moments:
            continue
        if "float" in report.expected_dtype or "complex" in report.expected_dtype:
            kinds[kind := kind_of(name)].append(report._moments)
            if non_finite_mismatches(report):
                broken.add(kind)
    if not kinds:
        return Pooled(None, {}, False)
    sums = {kind: Moments.merged(each) if each[1:] else each[0] for kind, each in kinds.items()}
    # The sums are over finite pairs, and would call a kind with a stray NaN perfect.
    found = {n: -math.inf if n in broken else each.fields()["snr_db"] for n, each in sums.items()}
    whole = -math.inf if broken else Moments.merged([*sums.values()]).fields()["snr_db"]
    has_layers = any(each[1:] for each in kinds.values())
    return Pooled(whole, dict(sorted(found.items(), key=lambda item: item[1])), has_layers)
