"""Reads from the operands what a trace is specialised on, beside dtypes and sizes."""

import contextlib
import sys
from collections.abc import Collection, Sequence

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import Error
from akg_compare.frontend.libraries import like_numpy
from akg_compare.frontend.tracing import (
    Array,
    Facts,
    Hint,
    OperandLibrary,
    RetraceReason,
    Writability,
)
from akg_compare.interop import dlpack, kinds, torch_tensors
from akg_compare.interop.adapter import Place
from akg_compare.interop.session import Session

_PLAIN = {np.ndarray, list, tuple, *dtypes.WEAK_TYPES}
# Past this much work, two arrays whose bounds overlap are taken to share memory.
_MOST_WORK = 100_000


def libraries_of(operands: Sequence[Array]) -> Facts:
    """Return the facts that decide whose rules a step has."""
    found = tuple(map(OperandLibrary.of, operands))
    names = [each.name for each in found]
    if set(found) <= {OperandLibrary(), OperandLibrary("numpy")}:
        return Facts()
    device, settings = "cpu", list[object]()
    if "torch" in names:
        torch, device = sys.modules["torch"], str(operands[names.index("torch")].device)
        settings += torch.get_default_dtype(), torch.is_autocast_enabled("cuda")
    if "jax" in names:
        config = sys.modules["jax"].config
        settings += config.jax_enable_x64, config.jax_numpy_dtype_promotion
    return Facts(found, device, tuple(settings))


def facts_of(operands: Sequence[Array], names: Sequence[str], hints: Collection[Hint]) -> Facts:
    facts = Facts()
    if not _PLAIN.issuperset(map(type, operands)):
        place = kinds.place_of(*operands)
        is_on_host = place in (Place.HOST, Place.TRACED)
        facts = libraries_of(operands)._replace(
            is_lazy=place > Place.GPU, is_compiled=place is Place.TE, is_on_host=is_on_host
        )
    if traps := like_numpy.traps():
        facts = facts._replace(settings=(*facts.settings, traps))
    if RetraceReason.IDENTITY in hints:
        facts = facts._replace(same=tuple(map([*map(id, operands)].index, map(id, operands))))
    written = [at for at, name in enumerate(names) if (RetraceReason.ACCESS, name) in hints]
    if facts.is_compiled or not (written or RetraceReason.STRIDES in hints):
        return facts
    storages: list[int] = []
    memory = [_memory(*each, storages) for each in zip(operands, names, strict=True)]
    shared = [at for at in written if (RetraceReason.SHARED, names[at]) in hints]
    ways = (
        Writability.SHARED if at in shared else _access(operands[at], memory[at]) for at in written
    )
    access = tuple((at, way, *_sharing(at, memory)) for at, way in zip(written, ways, strict=True))
    strides = tuple(() if n is None else tuple(s // n.itemsize for s in n.strides) for n in memory)
    if any(each[1] is Writability.WITHOUT_GRADIENT for each in access):
        facts = facts._replace(settings=(*facts.settings, sys.modules["torch"].is_grad_enabled()))
    return facts._replace(
        access=access, strides=strides if RetraceReason.STRIDES in hints else None
    )


def _memory(value: Array, name: str, storages: list[int]) -> Array:
    """Return an array with an operand's address and strides. It must not be read."""
    place = kinds.place_of(value)
    if isinstance(value, np.ndarray):
        return value
    if place is Place.TRACED and kinds.TORCH.recognises(value):
        return torch_tensors.placed(value, name, storages)
    if place > Place.GPU or kinds.adapter_of(value) is kinds.DEFAULT:
        return None
    if place is Place.GPU:
        return dlpack.as_array(Session([value], [name]).borrow(value, name))
    return kinds.take(value, name)


def _access(value: Array, memory: Array) -> Writability:
    if isinstance(value, np.generic):
        return Writability.SCALAR
    if kinds.place_of(value) is Place.DASK:
        return Writability.NO_MEMORY
    if kinds.TORCH.recognises(value) and value.requires_grad:
        return Writability.WITHOUT_GRADIENT
    try:
        kinds.adapter_of(value).check_out(value)
    except Error:
        return Writability.READ_ONLY
    return (
        Writability.WRITABLE
        if memory is not None and memory.flags.writeable
        else Writability.READ_ONLY
    )


def _sharing(at: int, memory: Sequence[Array]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the other operands that are this very array, and those that overlap it otherwise."""
    own = memory[at]
    others = [n for n, each in enumerate(memory) if n != at and _overlap(own, each)]
    same = [n for n in others if memory[n].__array_interface__ == own.__array_interface__]
    return tuple(same), tuple(n for n in others if n not in same)


def shares_memory(array: Array, *others: Array) -> bool:
    """Say whether an array or a tensor overlaps any such among other values."""

    def memory(value: Array) -> Array:
        is_array = isinstance(value, np.ndarray) or kinds.TORCH.recognises(value)
        with contextlib.suppress(Error):
            is_read = is_array and kinds.place_of(value) <= Place.GPU
            return _memory(value, "an array", []) if is_read else None
        return None

    return any(array is each or _overlap(memory(array), memory(each)) for each in others)


def _overlap(one: Array, other: Array) -> bool:
    try:
        return one is not None and other is not None and np.shares_memory(one, other, _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
