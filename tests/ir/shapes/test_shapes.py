import itertools
import pickle
import random

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.ir.shapes import dims
from akg_compare.ir.shapes.dims import dim, same_size
from akg_compare.ir.shapes.rules import broadcast, normalise_axes
from akg_compare.ir.shapes.spec import Spec

n, m, k = dim("n"), dim("m"), dim("k")
NAMES = ("a", "b", "c")


def numpy_broadcast(shapes):
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def test_fixed_shapes_broadcast_as_in_numpy():
    shapes = [shape for rank in range(3) for shape in itertools.product(range(4), repeat=rank)]
    for group in itertools.product(shapes, repeat=3):
        expected = numpy_broadcast(group)
        if expected is None:
            with pytest.raises(ac.ShapeError):
                broadcast(group, NAMES)
        else:
            assert broadcast(group, NAMES) == expected


def test_symbolic_shapes_agree_with_numpy_wherever_it_accepts_the_sizes():
    rng = random.Random(0)
    pool = [0, 1, 1, 2, n, n, m, k, n + 1]
    agreed = 0
    for _ in range(300):
        group = [tuple(rng.choices(pool, k=rng.randrange(3))) for _ in range(3)]
        for values in itertools.product(range(3), repeat=3):
            sizes = dict(zip("nmk", values, strict=True))
            real = [tuple(dims.evaluate(size, sizes) for size in shape) for shape in group]
            if (expected := numpy_broadcast(real)) is not None:
                assert tuple(dims.evaluate(s, sizes) for s in broadcast(group, NAMES)) == expected
                agreed += 1
    assert agreed > 2000


@pytest.mark.parametrize(("other", "expected"), [(1, n), (n, n), (4, 4), (0, 0)])
def test_a_symbol_beside_a_known_size(other, expected):
    assert same_size(broadcast([(n,), (other,)], NAMES)[0], expected)
    assert same_size(broadcast([(other,), (n,)], NAMES)[0], expected)


def test_two_symbols_broadcast_at_run_time():
    (size,) = broadcast([(n,), (m,)], NAMES)
    assert [size.evaluate({"n": a, "m": b}) for a, b in [(5, 1), (1, 0), (2, 2)]] == [5, 0, 2]
    with pytest.raises(ac.ShapeError, match=r"broadcast\(m, n\) .* m = 3, n = 2"):
        size.evaluate({"n": 2, "m": 3})


def test_order_and_repeats_do_not_change_a_broadcast_size():
    orders = itertools.permutations([(n,), (m,), (k,), (n,)])
    assert len({str(broadcast(order, "abcd")) for order in orders}) == 1


def test_a_clash_names_the_two_operands_that_clash():
    message = r"b of shape \(n, 3\) and c of shape \(4,\) .* axis -1 .* 3 and 4.*size 1"
    with pytest.raises(ac.ShapeError, match=message):
        broadcast([(m,), (n, 3), (4,)], NAMES)


def test_rank_goes_up_to_64():
    assert broadcast([(1,) * 64, (2,)], NAMES) == (1,) * 63 + (2,)
    assert broadcast([], ()) == ()
    with pytest.raises(ac.ShapeError, match="b has 65 axes"):
        broadcast([(), (1,) * 65], NAMES)


@pytest.mark.parametrize("rank", range(4))
def test_axes_are_taken_or_refused_as_numpy_does(rank):
    array = np.ones((2, 3, 4)[:rank])
    pairs = itertools.product(range(-4, 4), repeat=2)
    for axis in [None, (), *range(-4, 4), *pairs, np.int8(0), (0,), True, (False,), 0.0, "0"]:
        try:
            expected = np.any(array, axis=axis).shape
        except (np.exceptions.AxisError, ValueError, TypeError) as refusal:
            with pytest.raises(ac.Error) as caught:
                normalise_axes(axis, rank)
            assert isinstance(caught.value, type(refusal)), axis  # noqa: PT017
        else:
            axes = normalise_axes(axis, rank)
            assert tuple(np.delete(array.shape, axes)) == expected
            assert list(axes) == sorted(axes)


def test_a_list_of_axes_is_taken():
    assert normalise_axes([-1, 0], 3) == (0, 2)


def test_an_axis_error_gives_the_range_and_survives_pickling():
    with pytest.raises(ac.ShapeError) as caught:
        normalise_axes(2, 2)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert str(copy) == "axis 2 is out of range for rank 2; use -2 to 1"
    assert (copy.axis, copy.ndim) == (2, 2)


def test_a_spec_normalises_its_shape_and_dtype():
    spec = Spec(["h", dim("w"), np.int32(3)], np.uint8)
    assert spec.shape == ("h", "w", 3)
    assert spec.shape == (dim("h"), dim("w"), 3)
    assert spec.shape != ("w", "h", 3)
    assert (spec.dtype, spec.ndim, type(spec.shape[2])) == ("uint8", 3, int)
    assert repr(spec) == "Spec(('h', 'w', 3), 'uint8')"
    assert Spec("rows", bool).shape == ("rows",)
    assert Spec(5, bool) == Spec(np.array([5]), "bool")


def test_specs_are_values():
    shapes = [(), (3,), (n,), (m,), (n + 1,), (1 + n,), (n, m), (m, n)]
    specs = [Spec(shape, dtype) for shape in shapes for dtype in ("int8", "bool")]
    copies = pickle.loads(pickle.dumps(specs))
    assert [[a == b for b in copies] for a in specs] == np.eye(len(specs), dtype=bool).tolist()
    assert len({*specs, *copies}) == len(specs)
    with pytest.raises(AttributeError):
        specs[0].dtype = "int16"


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "message"),
    [
        ((2, -1), "int8", ac.ShapeError, "axis 1 of shape is -1"),
        ((None,), "int8", ac.ShapeError, "a name such as 'n'"),
        ((2.0,), "int8", ac.ShapeError, "axis 0"),
        ((True,), "int8", ac.ShapeError, "axis 0"),
        ((2**63,), "int8", ac.ShapeError, "axis 0"),
        ({2, 3}, "int8", ac.ShapeError, "not set"),
        ((1,) * 65, "int8", ac.ShapeError, "65 axes"),
        (("n+1",), "int8", ac.OptionError, "cannot name a dimension"),
        ((2,), "float128", ac.DTypeError, "unsupported dtype"),
    ],
)
def test_a_bad_spec_is_refused(shape, dtype, error, message):
    with pytest.raises(error, match=message):
        Spec(shape, dtype)
