"""Tuning records: one small JSON file for each kernel, kind of hardware and order of size."""

import functools
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from akg_compare.errors import FormatError, OptionError
from akg_compare.ir.plan.commands import Number
from akg_compare.ir.plan.steps import Signature
from akg_compare.runtime import settings
from akg_compare.runtime.storage import write_whole
from akg_compare.runtime.targets import Target

FORMAT_VERSION = 1
# A record serves sizes from this many times smaller than the tuned one to as many times larger.
NEARBY = 4


class Record(NamedTuple):
    """The choices that won for a kernel at one size, with the timings that justified them."""

    kernel: str
    hardware: str
    elements: int
    choices: dict[str, int]
    call: str
    default_seconds: float
    tuned_seconds: float


def digest(signature: Signature) -> str:
    """Return the name that a kernel's records are filed under. It is part of the format."""
    (terms, sinks), layout = signature
    named = [((name or "store").lstrip("_"), term, dtype) for name, term, dtype in sinks]
    return hashlib.sha256(json.dumps([[terms, named], layout[:3]]).encode()).hexdigest()[:32]


def hardware_of(target: Target) -> str:
    """Name the kind of hardware, in characters that are safe in a file name."""
    if target.name != "custom":
        return target.name
    return f"custom-{hashlib.sha256(target.options.encode()).hexdigest()[:12]}"


def choices_for(signature: Signature, target: Target, elements: Number) -> dict[str, int]:
    """Return the choices of the nearest record, or none. For a run-time size, the largest."""
    for kernel in filter(None, (signature, _as_released(signature))):
        if found := nearest(functools.partial(digest, kernel), hardware_of(target), elements):
            return found
    return {}


def _as_released(signature: Signature) -> Signature | None:
    """The first release's `diff` is today's without its sums, which come last."""
    (terms, sinks), layout = signature
    if [name for name, _, _ in sinks[5:9]] != ["_argmax"] * 4:
        return None
    used = terms[: 1 + max(term for _, term, _ in sinks[:9])]
    accesses = layout.accesses[: len(layout.accesses) - len(sinks[9:])]
    return Signature(type(signature[0])(used, sinks[:9]), layout._replace(accesses=accesses))


def nearest(name: Callable[[], str], hardware: str, elements: Number) -> dict[str, int]:
    """`name` computes the kernel's digest, which is slow, so it is called only if records exist."""
    try:
        folder = settings.tuning_folder()
    except OptionError:
        return {}
    if not elements or not os.path.isdir(folder):
        return {}
    kernel = name()
    stored = map(_read_or_warn, folder.glob(f"{kernel}.{hardware}.*.json"))
    found = [record for record in stored if record and record[:2] == (kernel, hardware)]

    def distance(record: Record) -> float:
        if not isinstance(elements, int):
            return 1 / record.elements
        return max(record.elements / elements, elements / record.elements)

    best = min(found, key=distance, default=None)
    return best.choices if best and distance(best) <= NEARBY else {}


def store(record: Record) -> Path:
    """Write a record in place of any for the same order of size. A damaged one is kept aside."""
    folder = settings.tuning_folder()
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{record.kernel}.{record.hardware}.{record.elements.bit_length()}"
    paths = (folder / f"{stem}{f'-{n}' if n else ''}.json" for n in itertools.count())
    path = next(each for each in paths if not each.exists() or _read_or_warn(each))
    with write_whole(path) as draft:
        content = {"version": FORMAT_VERSION, **record._asdict()}
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    return path


def read(path: Path) -> Record:
    """Return the record in a file."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != FORMAT_VERSION:
            raise ValueError(f"it has format {content['version']!r}; upgrade akg-compare")
        record = Record(**{field: content[field] for field in Record._fields})
        numbers = record.elements - 1, *record.choices.values()
        if not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError("its size and its choices must be whole numbers")
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as cause:
        raise FormatError(f"the tuning record {path} cannot be used: {cause!r}") from None
    return record


def _read_or_warn(path: Path) -> Record | None:
    try:
        return read(path)
    except FormatError as error:
        _warn_once(f"{error}. It is skipped and left as it is.")
        return None


@functools.lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
