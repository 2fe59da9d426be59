"""The machines that kernels are built for, described without TVM."""

from __future__ import annotations

import functools
import json
import os
from typing import Any, NamedTuple

from akg_compare.core.errors import TargetError
from akg_compare.runtime import _native

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


class Target(NamedTuple):
    """`kind` is "cpu" or "cuda". `options` is a TVM target as JSON, so that this is hashable."""

    kind: str
    name: str
    machine: str
    features: tuple[str, ...]
    options: str


def _cpu(name: str, machine: str, features: tuple[str, ...], **options: Any) -> Target:
    described = {"kind": "llvm", "mtriple": f"{machine}-linux-gnu", **options}
    return Target("cpu", name, machine, features, json.dumps(described))


# From the least to the most that a CPU must have.
NAMED = {
    target.name: target
    for target in (
        _cpu("x86-64", "x86_64", (), mcpu="x86-64"),
        _cpu("x86-64-v2", "x86_64", _V2, mcpu="x86-64-v2"),
        _cpu("x86-64-v3", "x86_64", _V3, mcpu="x86-64-v3"),
        _cpu("x86-64-v4", "x86_64", _V4, mcpu="x86-64-v4", mattr=["-prefer-256-bit"]),
        _cpu("aarch64", "aarch64", ("neon",), mattr=["+neon"]),
    )
}


def cuda(architecture: str) -> Target:
    """Return the target of a GPU architecture such as `sm_90`."""
    options = json.dumps({"kind": "cuda", "arch": architecture})
    return Target("cuda", architecture, os.uname().machine, (), options)


def obstacle(machine: str, features: tuple[str, ...]) -> str | None:
    """Return why this CPU cannot run code with these needs, or None if it can."""
    if machine != os.uname().machine:
        return f"it is for {machine} and this machine is {os.uname().machine}"
    missing = [feature for feature in features if not _cpu_has(feature)]
    return f"this CPU lacks {', '.join(missing)}" if missing else None


@functools.cache
def _cpu_has(feature: str) -> bool:
    return _native.cpu_has(feature) == 1


def host() -> Target:
    """Return the best named target that this CPU runs, or the one that AKG_COMPARE_CPU names."""
    return _host(os.environ.get("AKG_COMPARE_CPU", ""))


@functools.cache
def _host(setting: str) -> Target:
    usable = [name for name, each in NAMED.items() if not obstacle(each.machine, each.features)]
    if setting and setting not in usable:
        raise TargetError(
            f"AKG_COMPARE_CPU is {setting!r}; this CPU runs {', '.join(usable)}: name one or unset it"
        )
    return NAMED[setting or usable[-1]]
