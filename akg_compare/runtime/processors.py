"""The numbers that default schedules start from: by the processor's model, or as fitted to it."""

import functools
import os
import re

from akg_compare.errors import OptionError
from akg_compare.runtime import records, targets
from akg_compare.runtime.targets import Target

Defaults = dict[str, int]

# What stands for the kernel in the record of a machine's fitted defaults.
MACHINE = "machine"

_KIB = 1024
# Each default's value where nothing is known of the processor, then the others that may be fitted.
# `schedules/cpu.py` and `schedules/cuda.py` say what they mean.
OFFERED = {
    "cpu": {
        "prefetch_short": (0, 512, 1024, 2048),
        "prefetch": (1024, 0, 512, 2048),
        "stream_from": (16, 0, 4, 64),
        "in_order": (1, 0),
        "joined_stages": (0, 16),
        "square_rows": (64, 128, 256),
        "columns_ahead": (8, 16),
        "square_run": (256, 128, 512),
        "grain": (192 * _KIB, 48 * _KIB, 96 * _KIB),
    },
    "cuda": {"threads": (256, 128, 512), "vector_bytes": (16, 8)},
}

_SKYLAKE = {"prefetch_short": 2048, "prefetch": 2048, "stream_from": 0, "in_order": 0}
_SKYLAKE |= {"square_rows": 256, "columns_ahead": 16, "grain": 96 * _KIB, "joined_stages": 16}
# A name, the models that take its defaults, and where those differ. AMD's Zen 3 and Zen 4 do best
# with the values above.
PROCESSORS: dict[str, tuple[str, Defaults]] = {
    "skylake": ("GenuineIntel-.*", _SKYLAKE),
    "zen": (".*", {}),
}
_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")


@functools.cache
def model() -> str:
    """Name this CPU's model, in characters that are safe in a file name."""
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
            text = file.read(2048).partition("\n\n")[0]
    except OSError:
        text = ""
    fields = dict(re.findall(r"^(.*?)\s*: (\w+)$", text, re.M))
    return "-".join(fields[name] for name in _MODEL_FIELDS if name in fields) or "unknown"


def fitted(target: Target) -> Target:
    """Return the target with the defaults for this machine's processor, if it runs here."""
    stored = records.nearest(lambda: MACHINE, hardware_of(target), 1)
    found = built_in(target)
    found |= {name: n for name, n in stored.items() if n in OFFERED[target.kind].get(name, ())}
    return target._replace(defaults=tuple(found.items()))


def built_in(target: Target) -> Defaults:
    """Return the defaults that hold until `tune --machine` has stored any."""
    found = {name: values[0] for name, values in OFFERED[target.kind].items()}
    if target.kind != "cpu":
        return found
    if name := os.environ.get("AKG_COMPARE_PROCESSOR", "").strip():
        if name not in PROCESSORS:
            fix = f"use one of {', '.join(PROCESSORS)}, or unset it"
            raise OptionError(f"AKG_COMPARE_PROCESSOR is {name!r}; {fix}")
        return found | PROCESSORS[name][1]
    own = model() if target.name == targets.host().name else ""
    return found | next(best for models, best in PROCESSORS.values() if re.fullmatch(models, own))


def hardware_of(target: Target) -> str:
    """Name what a target's fitted defaults are filed under."""
    return records.hardware_of(target) + f"-{model()}" * (target.kind == "cpu")
