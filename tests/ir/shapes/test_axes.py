import itertools
import pickle

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.ir.shapes.axes import AxisChange, Inferred
from akg_compare.ir.shapes.dims import dim
from akg_compare.ir.shapes.rules import broadcast
from akg_compare.ir.shapes.spec import Spec

SLICES = [np.s_[:], np.s_[1:], np.s_[:0], np.s_[::-2], np.s_[-1:], np.s_[7:9]]
SHAPE_GROUPS = [
    [(2, 3, 4), (2, 3, 4)],
    [(2, 3, 4), (4,)],
    [(3, 1), (2, 1, 4)],
    [(1, 3), (1, 1)],
    [(1,), (4, 3, 1)],
    [(1,), (1,)],
    [(), (3, 3)],
    [(0, 3), (1, 3)],
]


def inferred(*shapes, reduced=()):
    """Describe an elementwise operation on these shapes, then a reduction over `reduced`."""
    specs = [Spec(shape, "int64") for shape in shapes]
    full = broadcast([spec.shape for spec in specs], "abc")
    kept = [axis - len(full) for axis in range(len(full)) if axis not in reduced]
    sources = [
        [(i, spec.ndim + axis) for i, spec in enumerate(specs) if spec.ndim >= -axis]
        for axis in kept
    ]
    return Inferred([full[axis] for axis in kept], "int64", inputs=specs, sources=sources)


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 1000, shape) for shape in shapes]


def sliced(inputs, indices):
    return [array[index] for array, index in zip(inputs, indices, strict=True)]


def changed(inputs, changes):
    return [change(array) for array, change in zip(inputs, changes, strict=True)]


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_it_is_the_plain_spec_and_keeps_its_mapping_when_pickled():
    output, plain = inferred(("n", 3), (3,)), Spec(("n", 3), "int64")
    assert output == plain
    assert {plain: "found"}[output] == "found"
    assert pickle.loads(pickle.dumps(output)).input_axes(-1) == (1, 0)


def test_input_axes_leave_out_what_is_broadcast():
    output = inferred((2, 1, "n"), (3, 1), ())
    assert [output.input_axes(axis) for axis in range(3)] == [
        (0, None, None),
        (None, 0, None),
        (2, None, None),
    ]
    assert inferred((2, 3, 4), (4,), reduced=(1,)).input_axes(1) == (2, 0)


@pytest.mark.parametrize("shapes", SHAPE_GROUPS, ids=str)
def test_sliced_inputs_give_the_sliced_output(shapes):
    inputs, output = arrays(*shapes), inferred(*shapes)
    whole = np.subtract(*inputs)
    indices = [*itertools.product(SLICES, repeat=whole.ndim), np.s_[1:], np.s_[..., 1:], ..., ()]
    for index in indices:
        assert_same(np.subtract(*sliced(inputs, output.input_slices(index))), whole[index])


@pytest.mark.parametrize("shapes", SHAPE_GROUPS, ids=str)
def test_slicing_goes_through_a_reduction(shapes):
    inputs = arrays(*shapes)
    for axis in range(max(map(len, shapes))):
        output = inferred(*shapes, reduced=(axis,))
        whole = np.count_nonzero(np.less(*inputs), axis=axis)
        for index in itertools.product(SLICES, repeat=output.ndim):
            parts = sliced(inputs, output.input_slices(index))
            assert_same(np.count_nonzero(np.less(*parts), axis=axis), whole[index])


def test_only_inputs_that_vary_are_sliced():
    assert inferred(("n", 3), (1, 3), ("n", 1)).input_slices(np.s_[2:4]) == (
        (np.s_[2:4],),
        (),
        (np.s_[2:4],),
    )


@pytest.mark.parametrize("second", ["n", "m", 3, 1])
def test_slices_are_right_when_a_symbol_turns_out_to_be_one(second):
    output = inferred(("n",), (second,))
    for a, b, index in itertools.product(range(4), range(4), SLICES):
        sizes = {"n": a, "m": b}
        inputs = arrays((a,), (sizes.get(second, second),))
        try:
            whole = np.subtract(*inputs)
        except ValueError:
            with pytest.raises(ac.ShapeError, match="broadcast"):
                output.input_slices(np.s_[1:], sizes)
        else:
            parts = sliced(inputs, output.input_slices(index, sizes))
            assert_same(np.subtract(*parts), whole[index])


def test_a_symbol_that_may_be_broadcast_needs_its_size():
    with pytest.raises(ac.UndeterminedError, match=r"inputs\[0\] has size n.*give m in sizes"):
        inferred(("n",), ("m",)).input_slices(np.s_[1:], {"n": 1})


@pytest.mark.parametrize("shapes", SHAPE_GROUPS, ids=str)
def test_axes_move_appear_and_vanish_across_an_elementwise_operation(shapes):
    inputs, output = arrays(*shapes), inferred(*shapes)
    whole, rank = np.subtract(*inputs), output.ndim
    for source, destination in itertools.product(range(-rank, rank), repeat=2):
        moved = changed(inputs, output.move_axis(source, destination))
        assert_same(np.subtract(*moved), np.moveaxis(whole, source, destination))
    for axis in range(-rank - 1, rank + 1):
        added = changed(inputs, output.add_axis(axis))
        assert_same(np.subtract(*added), np.expand_dims(whole, axis))
    for axis in range(-rank, rank):
        if whole.shape[axis] == 1:
            dropped = changed(inputs, output.drop_axis(axis))
            assert_same(np.subtract(*dropped), np.squeeze(whole, axis))
        else:
            with pytest.raises(ac.ShapeError, match="only a fixed size of 1"):
                output.drop_axis(axis)


@pytest.mark.parametrize("other", [(2, 3, 4, 5), (2, 1, 1, 5), (1, 1), ()], ids=str)
@pytest.mark.parametrize("reduced", [(0,), (1,), (3,), (0, 2)], ids=str)
def test_kept_axes_move_across_a_reduction(other, reduced):
    inputs, output = arrays((2, 3, 4, 5), other), inferred((2, 3, 4, 5), other, reduced=reduced)
    whole = np.count_nonzero(np.less(*inputs), axis=reduced)
    for source, destination in itertools.product(range(output.ndim), repeat=2):
        moved = changed(inputs, output.move_axis(source, destination))
        assert_same(
            np.count_nonzero(np.less(*moved), axis=reduced), np.moveaxis(whole, source, destination)
        )


def test_scalars_and_wholly_reduced_inputs_are_left_alone():
    def operation(x, y, offset):
        return x - np.count_nonzero(y, axis=0) + offset

    inputs = [*arrays((2, 3), (5,)), 7]
    specs = [Spec((2, 3), "int64"), Spec((5,), "int64"), 7]
    output = Inferred((2, 3), "int64", inputs=specs, sources=[[(0, 0)], [(0, 1)]])
    added = changed(inputs, output.add_axis(0))
    assert added[1] is inputs[1]
    assert type(added[2]) is int
    assert_same(operation(*added), operation(*inputs)[None])
    assert output.input_slices(np.s_[1:])[1:] == ((), ())


def test_an_unmapped_axis_blocks_only_itself():
    def operation(x):
        return x - np.count_nonzero(x > 500, axis=0)

    (x,) = arrays((2, 3, 4))
    sources = [None, [(0, 1)], [(0, 2)]]
    output = Inferred(x.shape, "int64", inputs=[Spec(x.shape, "int64")], sources=sources)
    assert_same(operation(*sliced([x], output.input_slices(np.s_[:, 1:]))), operation(x)[:, 1:])
    assert_same(operation(*changed([x], output.move_axis(1, 2))), operation(x).swapaxes(1, 2))
    for action in (
        lambda: output.input_axes(0),
        lambda: output.input_slices(np.s_[1:]),
        lambda: output.move_axis(0, 1),
    ):
        with pytest.raises(ac.ShapeError, match="axis 0 of the output does not follow"):
            action()


def test_a_change_gives_a_view():
    (x,) = arrays((4, 1, 5))
    view = AxisChange(3, (2, None, 0))(x)
    assert_same(view, x.transpose(2, 1, 0))
    assert np.shares_memory(view, x)


def test_a_change_keeps_a_torch_tensor():
    torch = pytest.importorskip("torch")
    x = torch.arange(20).reshape(4, 1, 5)
    assert torch.equal(AxisChange(3, (2, 0, None))(x), x.permute(2, 0, 1))


MATRIX = inferred((2, 3), (3,))
COUNTS = inferred((1, 3, 4), (4,), reduced=(1,))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: MATRIX.input_axes(2), np.exceptions.AxisError, "use -2 to 1"),
        (lambda: MATRIX.move_axis(0, 2), ac.ShapeError, "destination 2"),
        (lambda: MATRIX.add_axis(3), ac.ShapeError, "use -3 to 2"),
        (lambda: MATRIX.input_slices(0), ac.DTypeError, "i:i \\+ 1"),
        (lambda: MATRIX.input_slices(np.s_[:, :, :]), ac.ShapeError, "at most 2 slices"),
        (lambda: MATRIX.input_slices(np.s_[..., ...]), ac.ShapeError, r"one \.\.\."),
        (lambda: MATRIX.input_slices(np.s_[::0]), ac.ShapeError, "step"),
        (lambda: MATRIX.input_slices(np.s_[: dim("n")]), ac.DTypeError, "integer bounds"),
        (lambda: COUNTS.add_axis(0), ac.ShapeError, "cannot add an axis across a reduction"),
        (lambda: COUNTS.drop_axis(0), ac.ShapeError, "cannot drop an axis across a reduction"),
        (lambda: COUNTS.move_axis(0, 1), ac.ShapeError, r"inputs\[1\] .* only some"),
        (lambda: inferred(("n",)).drop_axis(0), ac.ShapeError, "has size n"),
        (lambda: inferred(()).add_axis(0), ac.ShapeError, "scalar"),
        (lambda: inferred((1,) * 64).add_axis(0), ac.ShapeError, "64 axes"),
        (lambda: AxisChange(2, (1, 0))(np.zeros(3)), ac.ShapeError, r"shape \(3,\)"),
        (lambda: AxisChange(2, (1,))(np.zeros((2, 3))), ac.ShapeError, r"shape \(2, 3\)"),
    ],
)
def test_what_cannot_be_done_is_refused(action, error, message):
    with pytest.raises(error, match=message):
        action()
