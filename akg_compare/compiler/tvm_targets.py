"""Describes a user's TVM target in our terms."""

from __future__ import annotations

import json
from typing import Any

import tvm

from akg_compare.core.errors import TargetError
from akg_compare.runtime import targets

# What changes the instructions. Anything else is left out, so fast math cannot come in.
_KEPT = ("mtriple", "mcpu", "mattr")


def describe(given: Any) -> targets.Target | None:
    """Return the target, or None if it leaves the hardware open."""
    named = dict(given.export()) if isinstance(given, tvm.target.Target) else dict(given)
    if named["kind"] == "cuda":
        return targets.named(str(named["arch"])) if "arch" in named else None
    try:
        target = tvm.target.Target(named)
        available = set(tvm.target.codegen.llvm_get_cpu_features(target))
    except (ValueError, TypeError, RuntimeError) as error:
        raise TargetError(f"target is not one that TVM takes: {error}") from None
    options = {key: named[key] for key in _KEPT if key in named}
    triple = options.setdefault("mtriple", tvm.target.codegen.llvm_get_system_triple())
    machine = triple.partition("-")[0]
    if machine not in targets.FEATURES or "linux" not in triple:
        raise TargetError(f"target is for {triple}; use Linux on {' or '.join(targets.FEATURES)}")
    if "mcpu" in options and options["mcpu"] not in (
        "generic",
        *tvm.target.codegen.llvm_get_cpu_archlist(target),
    ):
        raise TargetError(
            f"target has the mcpu {options['mcpu']!r}, which LLVM does not know for {machine}"
        )
    features = tuple(each for each in targets.FEATURES[machine] if each in available)
    text = json.dumps({"kind": "llvm", **options}, default=list)
    return targets.Target("cpu", "custom", machine, features, text)
