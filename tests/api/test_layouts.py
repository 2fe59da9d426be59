"""Any shape and any strides give the answer of a contiguous copy."""

import tracemalloc

import numpy as np
import pytest

import akg_compare as ac
from tests import oracle
from tests.oracle import assert_same
from tests.processes import threads
from tests.strict import fuse
from tests.views import scrambled, view_like

SHAPES = [
    (70_001,),
    (3, 9001),
    (517, 301),
    (257, 256),
    (20_011, 3),
    (5003, 16),
    (1201, 17),
    (7, 1009, 4),
    (37, 41, 43),
    (3, 270, 2, 67),
    (2, 3, 2, 5, 3),
]


@pytest.fixture(autouse=True)
def _uneven_threads():
    with threads(3):
        yield


def numbers(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def broadcastable(rng, shape):
    """Returns a shape with some axes of `shape` set to 1 and some leading ones left off."""
    if rng.random() < 0.5:
        return shape
    return tuple(1 if rng.random() < 0.4 else size for size in shape)[rng.integers(0, 2) :]


def around_out(backend, function, a, b, *, out, whole):
    """Returns all of `whole` after a call that writes a part. A GPU would send back only `out`."""

    def call(a, b, out, whole):
        function(a, b, out=out)
        return whole

    return backend.run(call, a, b, out, whole)


def test_random_shapes_and_strides(backend):
    for seed in range(4 * len(SHAPES) if backend.name == "cpu" else len(SHAPES)):
        rng = np.random.default_rng(seed)
        shape = SHAPES[seed % len(SHAPES)]
        types = rng.choice(
            ["bool", "uint8", "float16", "int32", "float64", "complex64"], 2
        ).tolist()
        shapes = (shape, broadcastable(rng, shape))[:: rng.choice([1, -1])]
        a, b = (oracle.sample(rng, t, s) for t, s in zip(types, shapes, strict=True))
        name = rng.choice(["less", "add"])
        expected = getattr(oracle, name)(a, b)
        out = scrambled(rng, np.zeros_like(expected)) if seed % 3 == 0 else None
        result = backend.run(getattr(ac, name), scrambled(rng, a), scrambled(rng, b), out=out)
        assert_same(result if out is None else out, expected, f"seed {seed}:")


def test_every_length_and_offset_of_a_flat_run(backend):
    a, b = numbers(9000), numbers(9000, seed=1)
    lengths = [*range(1, 140), 255, 256, 257, 4095, 4096, 4097, 8193]
    for length in lengths if backend.name == "cpu" else lengths[::6]:
        start = length % 19
        x, y = a[start : start + length], b[1 : 1 + length]
        whole = np.full(length + 2 * 64, 7, "uint8")
        whole = around_out(backend, ac.less, x, y, out=whole[64:-64].view(bool), whole=whole)
        assert_same(whole, np.pad((x < y).view("uint8"), 64, constant_values=7), length)


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "float64", "complex128"])
def test_a_transposed_operand_at_the_edges_of_tiles(backend, dtype):
    for shape in [(17, 19), (255, 257), (256, 512), (513, 31), (33, 1025), (700, 701)]:
        a, b = numbers(shape, dtype), numbers(shape, dtype, seed=1)
        assert_same(backend.run(ac.less, a, np.asfortranarray(b)), oracle.less(a, b), shape)


@pytest.mark.parametrize("width", [2, 3, 7, 16])
def test_a_short_last_axis_with_a_value_for_each_column_and_row(backend, width):
    inside = fuse(lambda x, low, high: (x >= low) & (x < high))
    for rows in (2**14 // width - 1, 2**14 // width + 1, 12_289, 50_001):
        x, low, high = numbers((rows, width)), numbers(width, seed=1), numbers((rows, 1), seed=2)
        assert_same(backend.run(inside, x, low, high), (x >= low) & (x < high), rows)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[..., :3], lambda x: x[..., 2::-1], lambda x: x[::-1, 5:, 1:]],
    ids=["alpha left out", "channels reversed", "flipped and cropped"],
)
def test_views_of_an_image(backend, view):
    image, bound = view(numbers((131, 257, 4), "uint8")), np.uint8([20, 50, 80])
    assert_same(backend.run(ac.less_equal, image, bound), image <= bound)


def test_many_transposed_operands_in_one_function():
    function = fuse(lambda *operands: sum(operands))
    operands = [numbers((300, 270), "float64", seed) for seed in range(12)]
    mixed = [np.asfortranarray(x) if n % 2 else x for n, x in enumerate(operands)]
    assert_same(function(*mixed), sum(operands))


def test_one_function_follows_changes_of_strides_between_calls():
    a, b = numbers((40, 40)), numbers((40, 40), seed=1)
    pairs = [(a, b), (a.T, b.T), (a, b.T), (a[::-1], b), (a, b[0]), (a, b[:, :1]), (a, a)]
    for x, y in pairs * 2:
        assert_same(ac.less(x, y), x < y, (x.strides, y.strides))


def test_rank_64(backend):
    a = numbers([2 if axis % 16 == 0 else 1 for axis in range(64)])
    b = numbers([3 if axis % 16 == 15 else 1 for axis in range(64)], seed=1)
    assert_same(backend.run(ac.less, a, b), a < b)


def test_sixteen_axes_of_which_none_merge(backend):
    a, b = numbers((2, 1) * 8), numbers((1, 2) * 8, seed=1)
    assert_same(backend.run(ac.less, a, b), a < b)


def test_broadcast_views_and_sliding_windows(backend):
    row = numbers(700)
    spread = np.broadcast_to(row[:100], (601, 100))
    windows = np.lib.stride_tricks.sliding_window_view(row, 100)
    assert_same(backend.run(ac.less, spread, windows), spread < windows)
    same = np.broadcast_to(np.float32(50), (601, 100))
    assert_same(backend.run(ac.less, same, 51), same < 51)


@pytest.mark.parametrize(
    ("left", "right"), [((0,), (0,)), ((0,), ()), ((3, 0), (1,)), ((0, 1), (1, 5)), ((1, 1), ())]
)
def test_empty_and_single_elements(backend, left, right):
    a, b = numbers(left), np.asarray(numbers(right, seed=1))
    assert_same(backend.run(ac.less, a, b), a < b)


def test_results_of_different_shapes_from_one_function(backend):
    def steps(ops, column, row):
        return {"column": ops.add(column, 1), "both": ops.less(column, row), "row": row}

    oracle.assert_agrees(backend.run, steps, numbers((301, 1)), numbers(517))


def read_only(values, _):
    values = values.copy()
    values.flags.writeable = False
    return values


def memory_mapped(values, folder):
    np.save(folder / "values.npy", values)
    return np.load(folder / "values.npy", mmap_mode="r")


def big_endian(values, _):
    return values.astype(values.dtype.newbyteorder(">"))


def field(align):
    def of_records(values, _):
        dtype = np.dtype([("tag", "u1"), ("value", values.dtype)], align=align)
        records = np.zeros(values.shape, dtype)
        records["value"] = values
        return records["value"]

    return of_records


def misaligned(values, _):
    view = np.zeros(values.nbytes + 1, "uint8")[1:].view(values.dtype).reshape(values.shape)
    view[...] = values
    return view


READABLE_IN_PLACE = {
    "offset": lambda values, _: view_like(values, margins=[1, 1]),
    "strided": lambda values, _: view_like(values, steps=[1, 2]),
    "reversed": lambda values, _: view_like(values, steps=[-1, -1]),
    "transposed": lambda values, _: np.asfortranarray(values),
    "read-only": read_only,
    "memory-mapped": memory_mapped,
    "aligned field": field(align=True),
}
COPIED = {"big-endian": big_endian, "packed field": field(align=False), "misaligned": misaligned}


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("kind", READABLE_IN_PLACE | COPIED)
def test_kinds_of_host_memory(kind, dtype, tmp_path):
    a, b = (oracle.sample(np.random.default_rng(seed), dtype, (67, 131)) for seed in (0, 1))
    unusual = (READABLE_IN_PLACE | COPIED)[kind](a, tmp_path)
    # The plain call first leaves a plan that the other must not be mistaken for.
    for x in (a, unusual, unusual):
        assert_same(ac.less(x, b), oracle.less(a, b))


@pytest.mark.parametrize("kind", READABLE_IN_PLACE)
def test_inputs_are_not_copied(kind, tmp_path):
    b = numbers((1000, 1000))
    a, out = READABLE_IN_PLACE[kind](b, tmp_path), np.empty(b.shape, bool)
    ac.less(a, b, out=out)
    tracemalloc.start()
    try:
        ac.less(a, b, out=out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < out.nbytes // 10


@pytest.mark.parametrize("kind", [*COPIED, "aligned field"])
def test_out_in_unusual_host_memory(kind):
    a = numbers((67, 131))
    out = (READABLE_IN_PLACE | COPIED)[kind](np.zeros_like(a), None)
    assert ac.add(a, a, out=out) is out
    assert_same(out.astype("float32"), a + a)


@pytest.mark.parametrize(
    "index", [np.s_[1:-1, 2:-3], np.s_[::-1, ::2], np.s_[:, 5:8]], ids=["block", "steps", "narrow"]
)
def test_a_strided_out_keeps_what_lies_between_its_elements(backend, index):
    whole = np.full((6001, 40), -1, "float32")
    expected, a = whole.copy(), numbers(whole[index].shape)
    expected[index] = a + 1
    assert_same(around_out(backend, ac.add, a, 1, out=whole[index], whole=whole), expected)


OVERLAPS = {
    "the same": lambda x: (x, x),
    "one ahead": lambda x: (x.ravel()[:-1], x.ravel()[1:]),
    "one behind": lambda x: (x.ravel()[1:], x.ravel()[:-1]),
    "reversed": lambda x: (x[::-1], x),
    "transposed": lambda x: (x.T, x),
    "its own first row": lambda x: (x[0], x),
    "its own first element": lambda x: (x[0, 0, ...], x),
    "interleaved": lambda x: (x[:, ::2], x[:, 1::2]),
    "narrower elements": lambda x: (x.view("int16").ravel()[: x.size].reshape(x.shape), x),
}


@pytest.mark.parametrize("kind", OVERLAPS)
def test_out_that_overlaps_an_input_acts_as_if_the_input_were_copied(kind):
    a, out = OVERLAPS[kind](numbers((300, 300)))
    b = numbers(out.shape, seed=1)
    expected = a + b
    # The call with no overlap leaves a plan for the same shapes and strides.
    ac.add(a, b, out=OVERLAPS[kind](numbers((300, 300)))[1])
    assert ac.add(a, b, out=out) is out
    assert_same(out, expected)


def test_out_may_be_an_input_that_is_read_twice_or_reduced():
    z = oracle.sample(np.random.default_rng(0), "complex64", 9001)
    expected = oracle.multiply(z, z)
    assert_same(ac.multiply(z, z, out=z), expected)
    x = numbers((300, 300), "int64")
    expected = x - np.sum(x > 50, axis=0)
    assert_same(fuse(lambda x: x - ac.count(x > 50, axis=0))(x, out=x), expected)


def test_more_than_2_to_the_31_elements():
    size = 2**31 + 77
    # Pages that are only read take no memory.
    x = np.zeros(size, "uint8")
    marked = [0, 2**31 - 1, 2**31, size - 1]
    x[marked] = 1
    assert np.flatnonzero(ac.greater(x, 0)).tolist() == marked
    assert fuse(lambda x: ac.count(x == 0))(x) == size - len(marked)
    far = x[:: 2**31]
    assert ac.greater(far, 0).tolist() == [True, True]
    bits = ac.packbits(x)
    assert np.flatnonzero(bits).tolist() == [each // 8 for each in marked]


def test_a_count_past_2_to_the_32():
    column, row = np.zeros((2**16 + 1, 1), "uint8"), np.ones(2**16 + 1, "uint8")
    assert fuse(lambda a, b: ac.count(a < b))(column, row) == (2**16 + 1) ** 2
