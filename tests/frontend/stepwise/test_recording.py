"""Recording steps changes nothing that a function can see, and costs little."""

import contextlib
import itertools
import runpy
import sys
import traceback
import tracemalloc
import warnings

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.frontend.stepwise import recording
from akg_compare.frontend.stepwise.tapes import Progress
from tests.frontend.stepwise import programs

X = np.float32([[3, -1, 0.5, 8], [0, 2, 7, 1]])


def stepwise(function, *arguments):
    assert not isinstance(recording.code_of(function), str)
    return recording.run(function, arguments, {}, Progress(2))


def described(function, *arguments):
    """Returns the types, values, layout and sharing of a call's results and arguments."""
    try:
        result = function(*arguments)
    except Exception as error:
        result = type(error).__name__, str(error)
    found, arrays = [], []
    for each in (pending := [result, arguments]):
        if type(each) in (tuple, list):
            pending += each
            found.append(len(each))
        elif hasattr(each, "tolist") and not isinstance(each, type):
            arrays.append(array := np.asarray(each))
            # Adding 0 drops the sign of a zero, which a maximum does not specify.
            layout = [n for n, size in zip(array.strides, array.shape, strict=True) if size > 1]
            found.append((type(each), array.dtype, repr((array + 0).tolist()), layout))
        else:
            found.append((type(each), repr(each + 0 if type(each) is float else each)))
    return found, [np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2)]


def assert_alike(function, make=X.copy):
    assert described(lambda x: stepwise(function, x), make()) == described(function, make())


def check_program(folder, seed, library):
    (path := folder / f"{library}{seed}.py").write_text(text := programs.source(seed, library))
    function, lib = runpy.run_path(str(path))["program"], __import__(library)
    fixed = lib, contextlib.nullcontext(), lib.asarray([2, 0, 3, 1]), lib.eye(4, dtype=lib.float32)
    data = np.random.default_rng(seed).integers(-4, 6, (2, 4, 4)).astype("float32")
    with np.errstate(all="ignore"):
        plain, fused = (
            described(call, *(lib.asarray(each.copy()) for each in data), [])
            for call in (lambda *n: function(*fixed, *n), lambda *n: stepwise(function, *fixed, *n))
        )
    assert fused == plain, text


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 30))]
)
def test_random_programs(seed, library, tmp_path):
    check_program(tmp_path, seed, library)


def counts_after_an_error(x):
    done = 0
    with contextlib.suppress(ValueError):
        y = x * 2 + x[:, :3]
        done += 1
        x = y + 1
    return done


def has_two_errors(x):
    try:
        return (x * 2 + x[:, :3]) * {}["absent"]
    except ValueError:
        y = x * 2 + x[:, :3]
        return y * absent  # noqa: F821


def calls_a_number(x):
    return (x * 2 + 1).ndim()


def holds_itself(x):
    items = []
    items.append(items)
    y = x * 2 + 1
    return len(items), y


@pytest.mark.parametrize(
    "function",
    [
        counts_after_an_error,
        has_two_errors,
        calls_a_number,
        holds_itself,
        lambda x: np.where((x * 2).max() > 0, 1, 2),
        lambda x: np.asarray((x * 2).max()),
        lambda x: (x * 2 + 1)[:, x[0] > 0] * 2 + 1,
        lambda x: np.broadcast_to(x[0], (4, 4)).astype("float64") + 1,
        lambda x: (x * 2 + 1).astype(">f4").copy().copy(),
    ],
)
def test_results_are_of_the_same_kind(function):
    assert_alike(function)


def test_tensors_are_written_in_order_and_keep_a_new_gradient():
    import torch

    def writes(x):
        y = x.conj()
        y += 1
        y = x[0, 0].item
        return y()

    assert_alike(writes, lambda: torch.tensor(X))
    made = stepwise(lambda x: torch.ones_like(x, requires_grad=True) * 2 + x, torch.tensor(X))
    assert made.requires_grad


@pytest.mark.exhaustive
def test_tensors_keep_their_tangent_and_autocast_and_can_grow(all_large):
    import torch
    from torch.autograd import forward_ad

    def differentiates(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, x) * 2 + 1).tangent

    def widens(x):
        with torch.autocast("cpu"):
            return (x.bfloat16() * 2).prod(0)

    def fills(x):
        buffer, y = x.new_zeros(0), x * 2 + 1
        return torch.sort(torch.add(y, 1, out=buffer))[0]

    def grows(x):
        return (x.sort()[0] * 2 + 1).resize_(99).shape[0]

    for function in (differentiates, widens, fills, grows):
        x = torch.tensor(X)
        assert described(ac.fuse(function), x) == described(function, x)


def test_a_function_that_listens_for_warnings_gets_them(all_large):
    def has_zero(x):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            return 1 / x + 1, len(warned)

    assert ac.fuse(has_zero)(X)[1] == 1


def test_an_error_state_holds_for_a_kernel_that_is_already_made():
    def divides(x):
        return 1 / x + 1

    with np.errstate(all="ignore"):
        [stepwise(divides, X) for _ in range(3)]
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        stepwise(divides, X)


def test_warnings_and_tracebacks_name_the_users_line():
    class Old:
        @property
        def size(self):
            warnings.warn("old", DeprecationWarning, stacklevel=2)

    def warns(x, old):
        y = np.log(x * 2 + 1)
        _ = old.size, np.float32(1) / 0
        z = y * 2 + x[:, :3]
        return z + 1

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with pytest.raises(ValueError, match="broadcast") as raised:
            stepwise(warns, X, Old())
    first = warns.__code__.co_firstlineno
    assert [(n.filename, n.lineno - first) for n in warned] == [(__file__, n) for n in (1, 2, 2)]
    last = traceback.extract_tb(raised.tb)[-1]
    assert (last.filename, last.lineno, last.name) == (__file__, first + 3, "warns")


def test_a_library_that_reads_its_callers_variables(all_large):
    import pandas as pd

    def above(x, frame):
        limit = (x * 2).max()  # noqa: F841
        return len(frame.query("a > @limit"))

    assert ac.fuse(above)(X, pd.DataFrame({"a": [1, 20]})) == 1


def test_a_number_that_changes_is_traced_once(traces):
    def narrows(x, rounds):
        for n in range(rounds):
            near = np.isclose(x, 2, atol=5.5 + n)
            x = np.nan_to_num(x * near, nan=n + 9.5) / 8
        return x

    stepwise(narrows, X, 1)
    traces.clear()
    assert np.array_equal(stepwise(narrows, X, 5), narrows(X, 5))
    assert not traces


def many_breaks(x):
    y = ((x**0.3) ** 0.3) ** 0.3
    return ((y**0.3) ** 0.3) ** 0.3


def many_lookups(x):
    at = np.arange(len(x), dtype="int32")
    y = x[at] * 2 + x[at] * 2 + x[at] * 2 + x[at] * 2 + x[at] * 2 + x[at] * 2
    return y + x[at] * 2 + x[at] * 2 + x[at] * 2


@pytest.mark.parametrize(
    ("function", "arrays"), [(many_breaks, 3), (many_lookups, 7), (lambda x: np.sort(x) * x, 1)]
)
def test_a_temporary_goes_once_it_is_read(function, arrays):
    stepwise(function, x := np.ones(1 << 18, "float32"))
    tracemalloc.start()
    stepwise(function, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (arrays + 0.2) * x.nbytes


def total(x, low, high):
    if high - low == 1:
        return x[0, low % 4] * 2 + 1
    middle = (low + high) // 2
    return total(x, low, middle) + total(x, middle, high)


def loops(x, low, high):
    made = 0
    for n in range(low, high):
        made += x[0, n % 4] * 2 + 1
    return made


@pytest.mark.parametrize("function", [total, loops])
def test_work_on_scalars_leaves_the_recorder(function):
    calls = []

    def count(frame, event, _):
        if event == "call" and frame.f_code is recording.Recorder.enters.__code__:
            calls.append(1)

    sys.setprofile(count)
    try:
        found = stepwise(function, X, 0, 4000)
    finally:
        sys.setprofile(None)
    assert found == function(X, 0, 4000)
    assert 0 < len(calls) < 100
