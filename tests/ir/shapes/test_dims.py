import asyncio
import copy
import itertools
import json
import math
import operator
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.api.assumptions import assume, compare, holds_dims
from akg_compare.compiler import prover
from akg_compare.ir.shapes import dims
from akg_compare.ir.shapes.dims import dim, same_size
from akg_compare.ir.shapes.rules import broadcast

n, m, k = dim("n"), dim("m"), dim("k")
COMPARISONS = {
    "less": ("<", "greater"),
    "less_equal": ("<=", "greater_equal"),
    "greater": (">", "less"),
    "greater_equal": (">=", "less_equal"),
    "equal": ("==", "equal"),
    "not_equal": ("!=", "not_equal"),
}
SMALL = [-3, -2, -1, 1, 2, 3, 4, 8]
HUGE = [2**31, 2**32, 2**62, -(2**62), 2**63 - 1, 1 - 2**63]


def random_text(rng, depth, constants=SMALL):
    """Python source for a size. Run on integers it is the oracle, and on Dims the subject."""
    if depth == 0:
        return rng.choice("nm")
    other = rng.choice(constants) if rng.random() < 0.65 else random_text(rng, depth - 1, constants)
    sides = [random_text(rng, depth - 1, constants), other][:: rng.choice([1, 1, 1, -1])]
    return f"({sides[0]} {rng.choice(['+', '-', '*', '//', '%'])} {sides[1]})"


def random_relation(rng, constants):
    left = random_text(rng, rng.randrange(3), constants)
    right = rng.choice([0, rng.choice(constants), random_text(rng, rng.randrange(2), constants)])
    return f"{left} {rng.choice(list(COMPARISONS.values()))[0]} {right}"


def symbolic(text):
    return eval(text, {"n": n, "m": m})


def values_of(text, points):
    function = eval(f"lambda n, m: {text}")
    for point in points:
        try:
            yield function(*point)
        except ZeroDivisionError:
            yield None


def answer(name, left, right):
    try:
        return compare(name, left, right)
    except (ac.UndeterminedError, ac.DivisionByZeroError):
        return None


def test_expressions_evaluate_print_and_serialise_faithfully():
    rng = random.Random(0)
    points = list(itertools.product(range(4), repeat=2))
    for _ in range(300):
        text = rng.choice(["", "-"]) + random_text(rng, 3)
        size, expected = symbolic(text), list(values_of(text, points))
        assert list(values_of(str(size), points)) == expected
        for (a, b), value in zip(points, expected, strict=True):
            if value is None:
                with pytest.raises(ac.DivisionByZeroError):
                    size.evaluate({"n": a, "m": b})
            else:
                assert size.evaluate({"n": a, "m": b}) == value
        assert same_size(dims.from_json(json.loads(json.dumps(dims.to_json(size)))), size)
        assert same_size(pickle.loads(pickle.dumps(size)), size)


def test_the_tree_is_public_and_fixed():
    size = np.int64(2) * n + np.uint8(1)
    assert dims.to_json(size) == ["+", ["*", 2, "n"], 1]
    assert (size.operator, size.name, size.symbols) == ("+", None, {"n"})
    assert (n.operator, n.name, n.operands) == ("symbol", "n", ())
    assert type(size.operands[1]) is int
    assert str(math.prod([n, m]) + sum([k])) == "n * m + k"
    with pytest.raises(AttributeError):
        n.name = "m"


def test_dims_are_keys_whatever_their_order_or_the_assumptions():
    keys = [n, m, n + 1, 1 + n, n + -1, n + -2, n // m, n - (m - k), n - m - k, 3]
    with assume(n == 3, m == 3):
        table = {key: position for position, key in enumerate(keys)}
        assert [table[copy.deepcopy(key)] for key in keys] == list(range(len(keys)))
    assert table["n"] == 0
    assert k not in table


def test_shapes_and_keys_do_not_import_tvm():
    program = """
import sys
from akg_compare.ir.shapes.spec import Spec
from akg_compare.api.assumptions import holds_dims
first, second = Spec(("h", "w"), "int8"), Spec(("w", "h"), "int8")
assert first != second and first.shape == second.shape[::-1] == ("h", "w")
assert len({*first.shape, *second.shape}) == 2 and holds_dims([first.shape])
assert "tvm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: dim("2n"), ac.OptionError, "cannot name"),
        (lambda: dim("é"), ac.OptionError, "ASCII"),
        (lambda: dim("n" * 65), ac.OptionError, "up to 64"),
        (lambda: dim(3), ac.DTypeError, "not int"),
        (lambda: n + 0.5, ac.DTypeError, "not float"),
        (lambda: n == 3.0, ac.DTypeError, "not float"),
        (lambda: np.arange(2) == n, ac.DTypeError, "not ndarray"),
        (lambda: n / 2, ac.DTypeError, "//"),
        (lambda: n % 0, ac.DivisionByZeroError, "n % 0"),
        (lambda: n + 2**63, OverflowError, "too large"),
        (lambda: n.evaluate({"m": 1}), ac.ShapeError, "no value for n"),
        (lambda: n.evaluate({"n": -1}), ac.ShapeError, "zero or more"),
        (lambda: sum([n] * 200), ac.ShapeError, "nest 100 deep"),
        (lambda: compare("less", n, 2.5), ac.DTypeError, "input2 .* not float"),
        (lambda: compare("less", [n, True], 2), ac.DTypeError, "input1 .* not bool"),
        (lambda: compare("less", [n, [1, 2]], 2), ac.DTypeError, "input1 is ragged"),
        (lambda: compare("less", n, np.ma.array([1])), ac.DTypeError, "masked"),
        (lambda: compare("less", [n, n], [1, 2, 3]), ac.ShapeError, "input1 of shape"),
        (lambda: assume(n), ac.DTypeError, "fact 1 is a Dim"),
        (lambda: assume(n > 0, [n < m]), ac.DTypeError, "fact 2 is a list"),
    ],
)
def test_bad_input_is_refused(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_an_expression_cannot_grow_by_doubling():
    with pytest.raises(ac.ShapeError, match="1000 symbols"):
        list(itertools.accumulate([n] * 40, lambda size, _: size * size))


@pytest.mark.parametrize(
    "data",
    [None, 1.5, True, "a b", [], ["**", "n", 2], [[], "n", 2], ["+", 1, 2], ["//", "n", 0], 2**64],
)
def test_damaged_json_is_refused(data):
    with pytest.raises(ac.FormatError):
        dims.from_json(data)


def test_deep_json_is_refused():
    data = "n"
    for _ in range(5000):
        data = ["+", data, 1]
    with pytest.raises(ac.FormatError, match="deep"):
        dims.from_json(data)


@pytest.mark.parametrize(
    ("name", "left", "right", "expected"),
    [
        ("less", n, n + 1, True),
        ("less", n + 1, n, False),
        ("less", n, n, False),
        ("greater_equal", n, 0, True),
        ("equal", n + m, m + n, True),
        ("not_equal", 2 * n, 2 * m + 1, True),
        ("equal", n // 4 * 4 + n % 4, n, True),
        ("greater_equal", (n + 7) // 8 * 8, n, True),
        ("less", n % (m + 1), m + 1, True),
        ("less_equal", n % -3, 0, True),
        ("less_equal", n // (-m - 1), 0, True),
        ("greater_equal", n * n + m * m, 2 * n * m, True),
        ("less", n // 2**62, 2, True),
        ("less", n, m, None),
        ("equal", n, m, None),
        ("greater", n, 0, None),
        ("less", n, 10**6, None),
        ("less_equal", n * m, 2**63 - 1, None),
        ("less_equal", n // m, n, None),
    ],
    ids=str,
)
def test_known_answers_in_both_orders(name, left, right, expected):
    assert answer(name, left, right) is expected
    assert answer(COMPARISONS[name][1], right, left) is expected


def test_every_answer_holds_at_every_small_size_in_both_orders():
    rng = random.Random(1)
    points = list(itertools.product(range(20), repeat=2))
    decided = 0
    for _ in range(70):
        left, right = random_text(rng, rng.randrange(3)), random_text(rng, rng.randrange(3))
        for name, (sign, mirror) in COMPARISONS.items():
            given = answer(name, symbolic(left), symbolic(right))
            assert answer(mirror, symbolic(right), symbolic(left)) is given, (left, sign, right)
            if given is not None:
                assert set(values_of(f"{left} {sign} {right}", points)) == {given}
                decided += 1
    assert decided > 40


@pytest.mark.parametrize(
    ("constants", "values"),
    [(SMALL, range(16)), (SMALL + HUGE * 2, [*range(6), *(size for size in HUGE if size > 0)])],
    ids=["small", "huge"],
)
def test_the_prover_alone_is_sound_under_assumptions(constants, values):
    rng = random.Random(2)
    proofs = contradictions = 0
    for _ in range(150):
        fact, claim = random_relation(rng, constants), random_relation(rng, constants)
        points = list(itertools.product(values, repeat=2))
        points = list(itertools.compress(points, values_of(fact, points)))
        try:
            if prover.contradiction([symbolic(fact)]) is not None:
                assert not points, fact
                contradictions += 1
                continue
            for truth, relation in ((True, symbolic(claim)), (False, ~symbolic(claim))):
                if prover.proves(relation, [symbolic(fact)]):
                    assert set(values_of(claim, points)) <= {truth}, (fact, claim)
                    proofs += 1
        except (ac.UndeterminedError, ac.DivisionByZeroError):
            continue
    assert proofs > 20
    assert contradictions > 5


@pytest.mark.parametrize(
    "claim", [n // 2**62 >= 4, n // 2**32 >= 2**32, 1 - n < 1 - 2**63, n // (2**63 - 1) >= 2**31]
)
def test_overflow_in_the_analyzer_proves_nothing_false(claim):
    assert not claim.evaluate({"n": 0})
    assert not prover.proves(claim)


def test_hard_questions_end_soon():
    nested, polynomial = n, n
    for _ in range(32):
        nested, polynomial = (nested * 3 + m) // 2, m - polynomial * k
    start = time.monotonic()
    with pytest.raises(ac.UndeterminedError, match="more than 8 deep"):
        compare("greater_equal", nested, n)
    assert not prover.proves(polynomial != 77777)
    with assume(n > 0, m > 0, k > 0), pytest.raises(ac.UndeterminedError, match="neither"):
        compare("equal", n * n * n + m * m * m, k * k * k)
    assert time.monotonic() - start < 30


def test_an_undetermined_error_names_the_expression_its_symbols_and_two_cases():
    message = r"index \[1\], cannot decide 2 \* n < m: .*true at m = 1, n = 0 .* about m, n"
    with pytest.raises(ac.UndeterminedError, match=message):
        compare("less", [-1, 2 * n], m)


def test_python_operators_never_guess():
    assert n < n + 1
    assert not (n + 1 <= n)
    assert n + 1
    assert max(n, n + 2).operands == (n, 2)
    assert n != None  # noqa: E711
    for question in (operator.eq, operator.ne, operator.lt, max, lambda a, b: a or b):
        with pytest.raises(ac.UndeterminedError):
            bool(question(n, m))


def test_arrays_of_dims_broadcast():
    result = compare("less", [n, 4], [n + 1, 2])
    assert (result.dtype, result.tolist()) == (bool, [True, False])
    column = np.array([[n], [n + 2]], dtype=object)
    assert compare("less", column, (n + 1, n + 3)).tolist() == [[True, True], [False, True]]
    assert compare("greater", n + 2, np.array([0, 1], "uint64")).tolist() == [True, True]
    assert compare("less", n, np.zeros((0, 3), int)).shape == (0, 3)
    assert compare("less", np.array(n), n + 1) is True


def test_holds_dims():
    loop = [1]
    loop.append(loop)
    assert all(map(holds_dims, [n, [1, (2, n)], np.array([[1, n]]), [np.array(n)]]))
    assert not any(map(holds_dims, [3, "n", [], [[1]], np.arange(3), np.array([None]), loop]))


def test_assumptions_nest_and_end_with_their_block():
    with assume(n < m):
        assert compare("less", 2 * n, 2 * m) is True
        with assume(np.int64(5) >= m, True):
            assert compare("less", n, 5) is True
        assert answer("less", n, 5) is None
    with pytest.raises(KeyError), assume(n < m):
        raise KeyError
    assert answer("less", 2 * n, 2 * m) is None


def test_bindings_and_divisibility():
    with assume(n == 3, m == n + 1):
        assert compare("equal", [n * m, n], [12, 4]).tolist() == [True, False]
    with assume(n == 2**40):
        assert compare("greater", n * n, 2**62) is True
    with assume(n % m == 0):
        assert compare("equal", n // m * m, n) is True
    with assume(n // (m - k) == 2, m > k):
        assert compare("greater", n, 1) is True
    with assume(m == 0), pytest.raises(ac.DivisionByZeroError, match="n // m"):
        compare("less", n // m, 1)


def test_a_divisor_of_unknown_sign_is_named():
    with pytest.raises(ac.UndeterminedError, match=r"depending on k, m;.*assume\(m - k > 0\)"):
        prover.proves(n // (m - k) <= n)


def test_broadcast_sizes_are_reasoned_about():
    (size,) = broadcast([(n,), (m,)], "ab")
    assert answer("greater_equal", size, n) is None  # 1 and 0 broadcast to 0.
    for fact in (m == 1, n == m, n > 1):
        with assume(fact):
            assert compare("equal", size, n) is True
    with assume(n == 2, m == 3), pytest.raises(ac.ShapeError, match="no value"):
        compare("equal", size, 3)


@pytest.mark.parametrize(
    "facts",
    [[n < 0], [n < m, m < n], [n == 3, n == 4], [2 * n == 7], [n != n], [n * n == 2], [False]],
    ids=str,
)
def test_contradictions_are_refused(facts):
    with pytest.raises(ac.ShapeError, match="contradict"):
        assume(*facts)
    assert answer("less", n, m) is None


def test_a_block_is_checked_against_the_blocks_around_it_on_each_entry():
    small = assume(n < 3)
    with assume(n > 5), pytest.raises(ac.ShapeError, match="n < 3 together with n > 5"), small:
        pass
    with small:
        with small:
            pass
        assert compare("less", n, 4) is True
    assert answer("less", n, 4) is None


def test_each_thread_has_its_own_assumptions():
    everyone_is_inside = threading.Barrier(4, timeout=60)

    def work(value):
        with assume(n == value):
            everyone_is_inside.wait()
            return compare("equal", n * n, [0, 1, 4, 9]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == np.eye(4, dtype=bool).tolist()


def test_each_task_has_its_own_assumptions():
    async def work(fact):
        with assume(fact):
            await asyncio.sleep(0)
            return compare("less", n, m)

    async def both():
        return await asyncio.gather(work(n < m), work(n > m))

    assert asyncio.run(both()) == [True, False]
