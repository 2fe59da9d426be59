"""Describes a user's TVM target in our terms."""

import json

import tvm

from akg_compare.errors import TargetError
from akg_compare.runtime import targets

# What changes the instructions. Anything else is left out, so fast math cannot come in.
_KEPT = ("mtriple", "mcpu", "mattr")


def describe(named: dict[str, object]) -> targets.Target | None:
    """Return the target, or None if it leaves the hardware open."""
    if named["kind"] == "cuda":
        # TVM calls some GPUs sm_90a or sm_100f, for instructions that no kernel here uses.
        return targets.named(str(named["arch"]).rstrip("af")) if "arch" in named else None
    options = {key: named[key] for key in _KEPT if key in named}
    triple = str(options.setdefault("mtriple", tvm.target.codegen.llvm_get_system_triple()))
    machine = triple.partition("-")[0]
    # This comes first, because TVM crashes on a triple that LLVM does not know.
    if machine not in targets.FEATURES or "linux" not in triple:
        raise TargetError(f"target is for {triple}; use Linux on {' or '.join(targets.FEATURES)}")
    plain = tvm.target.Target({"kind": "llvm", "mtriple": triple})
    known = ("generic", *tvm.target.codegen.llvm_get_cpu_archlist(plain))
    if (mcpu := options.get("mcpu", "generic")) not in known:
        raise TargetError(f"target has the mcpu {mcpu!r}; use one that LLVM knows for {machine}")
    try:
        available = set(tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(named)))
    except (ValueError, TypeError, RuntimeError) as error:
        raise TargetError(f"target is not one that TVM takes: {error}") from None
    features = tuple(each for each in targets.FEATURES[machine] if each in available)
    text = json.dumps({"kind": "llvm", **options}, default=list)
    return targets.Target("cpu", "custom", machine, features, text)
