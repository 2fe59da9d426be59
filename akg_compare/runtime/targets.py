"""The machines that kernels are built for, described without TVM."""

import functools
import json
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from akg_compare.errors import TargetError
from akg_compare.runtime import _native

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Left alone, LLVM copies a selection's rows by gathers, which take twice as long as plain loads.
_V4_TUNING = ("-prefer-256-bit", "+prefer-no-gather", "+prefer-no-scatter")


class Target(NamedTuple):
    """`kind` is "cpu" or "cuda". `options` is a TVM target as JSON, so that this is hashable."""

    kind: str
    name: str
    machine: str
    features: tuple[str, ...]
    options: str
    # What `processors.fitted` found for the schedules to start from.
    defaults: tuple[tuple[str, int], ...] = ()

    @property
    def vector_bytes(self) -> int:
        """The width of a vector register."""
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16


def _cpu(name: str, machine: str, features: tuple[str, ...], **options: object) -> Target:
    described = {"kind": "llvm", "mtriple": f"{machine}-linux-gnu", **options}
    return Target("cpu", name, machine, features, json.dumps(described))


# From the least to the most that a CPU must have.
NAMED = {
    target.name: target
    for target in (
        _cpu("x86-64", "x86_64", (), mcpu="x86-64"),
        _cpu("x86-64-v2", "x86_64", _V2, mcpu="x86-64-v2"),
        _cpu("x86-64-v3", "x86_64", _V3, mcpu="x86-64-v3"),
        _cpu("x86-64-v4", "x86_64", _V4, mcpu="x86-64-v4", mattr=_V4_TUNING),
        _cpu("aarch64", "aarch64", ("neon",), mattr=["+neon"]),
    )
}


# The features that `native/features.c` can test for.
FEATURES = {
    "x86_64": (
        *_V4,
        *("avx512ifma", "avx512vbmi", "avx512vbmi2"),
        *("avx512vnni", "avx512bitalg", "avx512vpopcntdq"),
        *("avx512fp16", "avx512bf16", "avxvnni", "gfni", "sse4a", "xop", "fma4"),
    ),
    "aarch64": ("neon", "lse", "fullfp16", "dotprod", "sve", "sve2", "i8mm", "bf16", "sha3"),
}
OLDEST_GPU = 75


def named(name: str) -> Target:
    """Return a portable CPU target, or that of a GPU architecture such as `sm_90`."""
    if name in NAMED:
        return NAMED[name]
    if not re.fullmatch(r"sm_\d{2,3}", name) or int(name[3:]) < OLDEST_GPU:
        raise TargetError(
            f"the GPU architecture is {name}; use one from sm_{OLDEST_GPU}, such as sm_90"
        )
    return Target("cuda", name, os.uname().machine, (), json.dumps({"kind": "cuda", "arch": name}))


def check_runnable(target: Target, what: str) -> None:
    """Refuse code that this machine's CPU would crash on."""
    if obstacle := _obstacle(target):
        raise TargetError(
            f"{what} cannot run here: {obstacle}; compile it with target={host().name!r}"
        )


def _obstacle(target: Target) -> str | None:
    if target.machine != os.uname().machine:
        return f"it is for {target.machine} and this machine is {os.uname().machine}"
    missing = [feature for feature in target.features if not _cpu_has(feature)]
    return f"this CPU lacks {', '.join(missing)}" if missing else None


@functools.cache
def _cpu_has(feature: str) -> bool:
    return _native.cpu_has(feature) == 1


def host() -> Target:
    """Return the best named target that this CPU runs, or the one that AKG_COMPARE_CPU names."""
    return _host(os.environ.get("AKG_COMPARE_CPU", ""))


@functools.cache
def _host(setting: str) -> Target:
    usable = [name for name, each in NAMED.items() if not _obstacle(each)]
    if setting and setting not in usable:
        raise TargetError(
            f"AKG_COMPARE_CPU is {setting!r}; this CPU runs {', '.join(usable)}: "
            "name one or unset it"
        )
    return NAMED[setting or usable[-1]]


def kind_of(target: object) -> str:
    """Return "cpu" or "cuda" for a target's name, a TVM target or its dict."""
    if isinstance(target, Mapping):
        name = target.get("kind")
    else:
        name = getattr(getattr(target, "kind", None), "name", target)
    if isinstance(name, str) and (name in ("cpu", "llvm") or name in NAMED):
        return "cpu"
    if isinstance(name, str) and re.fullmatch(r"cuda|sm_\d{2,3}", name):
        return "cuda"
    raise TargetError(
        f"target is {target!r}; use 'cpu', 'cuda', one of {', '.join(NAMED)}, a GPU architecture "
        "such as sm_90, or a tvm.target.Target of kind llvm or cuda"
    )
