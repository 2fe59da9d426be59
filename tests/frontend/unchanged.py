"""Runs a function with and without `ac.fuse`, and compares what it returns and what it changes."""

import copy
import dataclasses
import warnings

import numpy as np

from tests import oracle
from tests.backends import Cpu
from tests.strict import fuse


def mapped(change, value):
    """Returns containers like these, with each of their leaves changed."""
    if isinstance(value, dict):
        return type(value)((key, mapped(change, item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        items = [mapped(change, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if dataclasses.is_dataclass(value):
        made = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(made, field.name, mapped(change, getattr(value, field.name)))
        return made
    return change(value)


def leaves(value):
    found = []
    mapped(found.append, value)
    return found


def like(array):
    """Returns a copy with the same strides."""
    if not isinstance(array, np.ndarray) or not array.size:
        return copy.copy(array)
    low, high = np.lib.array_utils.byte_bounds(array)
    memory = np.ones(high - low, np.uint8)
    made = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)
    made[...] = array
    made.flags.writeable = array.flags.writeable
    return made


def called(backend, function, arguments):
    """Returns a function's result, and its arguments afterwards, as NumPy's values."""
    if backend.name == "cpu":
        return function(*arguments), arguments
    moved = iter(backend.put(*leaves(arguments)))
    arguments = mapped(lambda _: next(moved), arguments)
    found = function(*arguments), arguments
    assert not backend.emulator or not backend.emulator.emulated_take_fault()
    return mapped(backend.get, found)


def assert_alike(actual, expected, sums=False, note=""):
    __tracebackhide__ = True
    assert mapped(lambda _: 0, actual) == mapped(lambda _: 0, expected), note
    assert repr(mapped(lambda _: 0, actual)) == repr(mapped(lambda _: 0, expected)), note
    for at, (got, wanted) in enumerate(zip(leaves(actual), leaves(expected), strict=True)):
        where = f"{note} value {at}:"
        if wanted is None or isinstance(wanted, str | slice | type):
            assert got == wanted, where
            continue
        # A Python number that is returned alone or in a tuple comes back as NumPy's.
        if not isinstance(got, np.generic | np.ndarray):
            assert type(got) is type(wanted), f"{where} {got!r} for {wanted!r}"
        if sums and np.asarray(wanted).dtype.kind in "fc":
            got, wanted = np.asarray(got), np.asarray(wanted)
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), where
            bound = np.finfo(wanted.dtype).eps * (4 if wanted.itemsize == 2 else 2**8)
            bound = max(bound, 2**-15 if sums == "float32" else 0)
            np.testing.assert_allclose(got, wanted, bound, bound, err_msg=where)
        else:
            oracle.assert_same(got, wanted, where)


def assert_unchanged(function, *arguments, backend=Cpu, sums=False, fused=None):
    """`sums` allows for the rounding of float sums. No step may be left to NumPy unsaid."""
    __tracebackhide__ = True
    theirs = mapped(like, arguments)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        expected = function(*theirs)
    actual, ours = called(backend, fused or fuse(function), mapped(like, arguments))
    assert_alike(actual, expected, sums, "result")
    assert_alike(ours, theirs, sums, "argument")
