"""Finds the target that a user names."""

import json
from collections.abc import Mapping

from akg_compare.errors import TargetError
from akg_compare.runtime import cache, driver, targets


def target_of(target: object) -> targets.Target:
    """Return the target that a name, a TVM target or its dict stands for."""
    kind = targets.kind_of(target)
    if not isinstance(target, str):
        text = json.dumps(dict(target), default=str) if isinstance(target, Mapping) else str(target)
        found = cache.compiler().call(
            "akg_compare.compiler.codegen.tvm_targets:describe", json.loads(text)
        )
        return found or target_of(kind)
    if target != "cuda":
        return targets.host() if target in ("cpu", "llvm") else targets.named(target)
    try:
        return driver.target_of(0)
    except TargetError:
        # Every later GPU can run this one's code.
        return targets.named("sm_80")
