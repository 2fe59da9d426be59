"""`assert_close`: `diff` as an assertion, over nested containers."""

import itertools
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from akg_compare.diffing.measure import diff
from akg_compare.errors import Error, LabelError, ShapeError
from akg_compare.interop.columns import frames, labels, reading
from akg_compare.interop.columns.column import Column, Opaque

MAX_NESTING = 64

_MISSING = object()
_PLAIN_VALUES = (str, bytes, type(None))


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> None:
    """Raise `AssertionError` unless `abs(actual - expected) <= atol + rtol * abs(expected)`.

    The operands are tensors or numbers, or dicts, lists and tuples of them, up to 64 levels deep.
    Strings and None among them must be equal. Shapes must be the same; dtypes need not be. A
    tolerance left at None follows each leaf's dtypes, as in `diff`. The message reports every
    leaf that fails, by its path.

    >>> import akg_compare as ac
    >>> ac.assert_close({"w": [1.0, 2.0]}, {"w": [1.0, 2.0 + 1e-9]})
    >>> ac.assert_close({"w": [1.0], "step": 3}, {"w": [1.0, 2.0]})
    Traceback (most recent call last):
    AssertionError: 2 of 2 leaves differ
    ['w']: shape (1,), expected (2,)
    ['step']: only in actual
    """
    __tracebackhide__ = True
    failures = []
    leaves = 0
    for path, got, wanted in _leaf_pairs(actual, expected, "", ()):
        leaves += 1
        try:
            failure = _failure(got, wanted, rtol, atol, equal_nan)
        except Error as error:
            if not path:
                raise
            raise type(error)(f"at {path}: {error}") from None
        if failure and not path:
            raise AssertionError(failure)
        if failure:
            failures.append(f"{path}: {failure}")
    if failures:
        heading = f"{len(failures):,} of {leaves:,} leaves differ"
        raise AssertionError("\n".join([heading, *failures]))


def _leaf_pairs(
    actual: Any, expected: Any, path: str, ancestors: tuple[tuple[int, int], ...]
) -> Iterator[tuple[str, Any, Any]]:
    children = _children(actual, expected)
    if children is None:
        yield path, actual, expected
        return
    pair = id(actual), id(expected)
    if pair in ancestors:
        raise ShapeError(f"actual and expected contain themselves at {path}; remove the cycle")
    if len(ancestors) == MAX_NESTING:
        cause = f"actual and expected nest deeper than {MAX_NESTING} levels at {path}"
        raise ShapeError(f"{cause}; flatten them")
    for key, got, wanted in children:
        yield from _leaf_pairs(got, wanted, f"{path}[{key!r}]", (*ancestors, pair))


def _children(actual: Any, expected: Any) -> list[tuple[Any, Any, Any]] | None:
    """Return the keys and the two values under each, or None if the pair is a leaf."""
    pair = actual, expected
    if all(isinstance(each, Mapping) or frames.is_frame(each) for each in pair):
        if _clash(actual, expected) or () in map(frames.names_of, pair):
            return None
        actual, expected = (n if isinstance(n, Mapping) else _columns(n) for n in pair)
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        if _is_vector(actual) and _is_vector(expected):
            return None
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        keys = dict.fromkeys([*actual, *expected])
        return [(key, actual.get(key, _MISSING), expected.get(key, _MISSING)) for key in keys]
    return None


def _clash(actual: Any, expected: Any) -> str | None:
    """Return why the labels do not line up. Names that only one frame has are reported later."""
    rows = [
        n.index.to_series() if _are_renamed(actual, expected) and hasattr(n, "index") else n
        for n in (actual, expected)
    ]
    try:
        labels.check(zip(("actual", "expected"), rows, strict=True))
    except LabelError as error:
        return str(error)
    return None


def _are_renamed(*pair: Any) -> bool:
    names = [frames.names_of(each) for each in pair]
    return None not in names and len({frozenset(each or ()) for each in names}) > 1


def _columns(frame: Any) -> dict[Any, Any]:
    names: Any = frames.names_of(frame)
    keys = names if len(set(names)) == len(names) else zip(names, itertools.count())
    return dict(zip(keys, frames.unlabelled_columns(frame) or (), strict=True))


def _items(leaf: Any) -> list[Any] | None:
    """Return the values of a column that no kernel can read, with None for each null."""
    found = reading.read(leaf, "a leaf")
    if not (isinstance(found, Column) and isinstance(found.meaning, Opaque)):
        return None
    if found.meaning.has_values:
        return None
    if hasattr(leaf, "as_py"):
        return [leaf.as_py()]
    if frames.library_of(leaf) == "pandas":
        return leaf.to_numpy(object, na_value=None).tolist()
    return (
        (leaf.to_list if hasattr(leaf, "to_list") else np.ravel(leaf).tolist)()
        if frames.library_of(leaf) != "pyarrow"
        else leaf.to_pylist()
    )


def _is_vector(items: list[Any] | tuple[Any, ...]) -> bool:
    """Say whether the items make one array with no rounding, as ints beside floats might not."""
    types = set(map(type, items))
    if types == {int}:
        return min(items) >= -(2**63) and max(items) < 2**63
    return types in ({bool}, {float}, {complex})


def _failure(actual: Any, expected: Any, *options: Any) -> str | None:
    if actual is _MISSING or expected is _MISSING:
        return "only in expected" if actual is _MISSING else "only in actual"
    if isinstance(actual, _PLAIN_VALUES) and isinstance(expected, _PLAIN_VALUES):
        differ = actual != expected
        return f"{reprlib.repr(actual)}, expected {reprlib.repr(expected)}" if differ else None
    if any(isinstance(leaf, (Mapping, *_PLAIN_VALUES)) for leaf in (actual, expected)):
        return f"type {type(actual).__name__}, expected {type(expected).__name__}"
    shapes = _shape(actual), _shape(expected)
    if None not in shapes and shapes[0] != shapes[1]:
        return f"shape {shapes[0]}, expected {shapes[1]}"
    if None not in (items := [_items(actual), _items(expected)]):
        return _clash(actual, expected) or _unequal_items(items[0], items[1], options)
    try:
        report = diff(actual, expected, *options)
    except ShapeError as error:
        return str(error)
    return None if report.ok else str(report)


def _is_close(actual: Any, expected: Any, options: Any) -> bool:
    """The items of a nested column are compared as any other leaves are."""
    if not isinstance(actual, list | dict | float | np.ndarray):
        return not isinstance(expected, np.ndarray) and bool(actual == expected)
    pairs = _leaf_pairs(actual, expected, "", ())
    return not any(_failure(got, wanted, *options) for _, got, wanted in pairs)


def _unequal_items(actual: Any, expected: Any, options: Any) -> str | None:
    if len(actual) != len(expected):
        return f"shape ({len(actual)},), expected ({len(expected)},)"
    places = [at for at, got in enumerate(actual) if not _is_close(got, expected[at], options)]
    if not places:
        return None
    got, wanted = (reprlib.repr(each[places[0]]) for each in (actual, expected))
    return (
        f"{len(places):,} of {len(actual):,} items differ; at {places[0]}: {got}, expected {wanted}"
    )


def _shape(leaf: Any) -> tuple[int, ...] | None:
    """Return the shape where it is known without converting the leaf."""
    if isinstance(leaf, list | tuple):
        return (len(leaf),) if _is_vector(leaf) else None
    shape = getattr(leaf, "shape", None)
    known = isinstance(shape, tuple) and all(isinstance(size, int) for size in shape)
    return tuple(shape) if known and shape is not None else None
