"""Lists of commands, as the launcher runs them."""

import array

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.ir.plan import commands, encoding, launching
from akg_compare.ir.plan.bounds import Bounds
from akg_compare.ir.plan.commands import Command, Extent, Found, Status, Use
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import _native, driver, kernels, targets
from tests.oracle import assert_same
from tests.plans import step_of
from tests.strict import fuse


def sevens_for_each_true(target, queue=()):
    """Returns a list that counts a mask, then allocates and fills that many elements."""
    step = step_of(ac.count, np.zeros(1000, bool))
    kernel, loaded = kernels.find(step, target)
    mask, total = Command(), commands.allocate(1, View.dense("int64", ()))
    counting = launching.run(step, kernel, [mask, total], [1], [], is_cuda=bool(queue))
    found = commands.read(total, "int64")
    result = commands.allocate(0, View.dense("int16", [found]))
    listed = [*counting, result, commands.fill(result, found, "int16", 7)]
    encoded = encoding.encode([*queue, Command(), mask], listed)
    return encoded, (np.dtype("int16"), np.dtype("int64")), 1, False, False, loaded


@pytest.mark.parametrize("count", [0, 1, 777])
def test_an_allocation_takes_a_size_that_a_kernel_found(count):
    plan = sevens_for_each_true(targets.host())
    result = _native.run(plan, False, [], None, np.arange(1000) < count)
    assert_same(result, np.full(count, 7, "int16"))


def test_the_same_list_on_cuda(cuda):
    plan = sevens_for_each_true(driver.target_of(0), queue=(Command(), Command()))
    (mask,), made = cuda.put(np.arange(1000) < 777), {}

    def allocate(request):
        number, *axes = array.array("q", request)
        made[number] = axes, cuda.queue.allocate(2000)
        return made[number][1]

    assert _native.queue(plan, allocate, [], 0, 0, 0, mask.storage.address + mask.offset) == 0
    axes, address = made[0]
    assert axes == [777, 2]
    assert_same(np.frombuffer(cuda.queue.read(address, 1554), "int16"), np.full(777, 7, "int16"))
    for _, address in made.values():
        cuda.queue.free(address)


def test_a_failed_requirement_ends_the_list():
    out, limit = np.zeros(3, "int8"), Command()
    listed = [
        commands.require(commands.at_most(limit, 127), Status.SCALAR_OVERFLOW),
        commands.fill(address := Command(), 3, "int8", 1),
    ]
    plan = encoding.encode([address, limit], listed), (out.dtype,), 1, False, False
    assert (_native.run(plan, False, [], out, 128), out.sum()) == (Status.SCALAR_OVERFLOW, 0)
    assert _native.run(plan, False, [], out, 127).sum() == 3


# Lists that are not sound


def eight_bytes():
    return commands.allocate(0, View.dense("int64", ()))


def kernel_on(*extents):
    return commands.launch(1, 0, 1, 0, [each.address for each in extents], extents)


def _length_before_it_is_found():
    total, length = eight_bytes(), Command()
    found = Found(length, commands.read(total, "int64"))
    return [commands.fill(total, 1, "int64", 3), commands.scratch(length), found]


def _length_found_twice():
    return [Found(length := Command(), 1), Found(length, 2)]


def _read_between_fill_and_kernel():
    total = eight_bytes()
    early = commands.read(total, "int64")
    return [commands.fill(total, 1, "int64", 0), early, kernel_on(Extent(Use.WRITE, total, 8))]


UNSOUND = {
    "before the step that gives": [
        lambda: [commands.scratch(Command())],
        _length_before_it_is_found,
    ],
    "twice": [_length_found_twice],
    "no earlier step wrote": [
        lambda: [commands.read(eight_bytes(), "int64")],
        lambda: [kernel_on(Extent(Use.READ, commands.scratch(8), 8))],
    ],
    "before the last write": [_read_between_fill_and_kernel],
    "does not say": [lambda: [commands.launch(1, 0, 1, 0, [eight_bytes() + 4])]],
    "past the end": [
        lambda: [commands.fill(eight_bytes(), 9, "int8", 0)],
        lambda: [commands.fill(eight_bytes() + 1, 1, "int64", 0)],
        lambda: [commands.fill(eight_bytes() + -1, 1, "int8", 0)],
        lambda: [kernel_on(Extent(Use.WRITE, eight_bytes(), 2, [(2, 4), (2, 3)]))],
        lambda: [kernel_on(Extent(Use.WRITE, eight_bytes() + 4, 2, [(4, -2)]))],
    ],
}


@pytest.mark.parametrize(
    ("cause", "listed"), [(cause, each) for cause, lists in UNSOUND.items() for each in lists]
)
def test_the_encoder_refuses(cause, listed):
    with pytest.raises(encoding.UnsoundError, match=cause):
        encoding.encode([], listed())


def test_a_step_is_checked_by_the_numbers_that_its_kernel_takes():
    step = step_of(ac.less, np.zeros((5, 7))[:, :6], 0.0)
    kernel, _ = kernels.find(step, targets.host())

    def into(*shape):
        result = commands.allocate(0, View.dense("bool", shape))
        listed = launching.run(step, kernel, [given := Command(), result], [30], [0], False)
        return encoding.encode([given], listed)

    assert into(5, 6)
    with pytest.raises(encoding.UnsoundError, match="past the end"):
        into(29)


def test_an_extent_that_only_the_call_knows_is_checked_then():
    room, count = Command(), Command()
    result = commands.allocate(0, View.dense("int16", [room]))
    code = encoding.encode([Command(), room, count], [commands.fill(result, count, "int16", 7)])
    plan = code, (np.dtype("int16"),), 1, False, False
    assert _native.run(plan, False, [], None, 3, 4) == Status.BAD_SIZE
    assert_same(_native.run(plan, False, [], None, 3, 3), np.full(3, 7, "int16"))


@pytest.mark.parametrize(
    "function", [lambda x: x < 1, lambda x: x.sum(0), lambda x: (x > 0).any(), lambda x: x.sum()]
)
def test_a_common_call_has_nothing_left_to_check(function, monkeypatch):
    left, doubts = [], Bounds.doubts
    monkeypatch.setattr(Bounds, "doubts", lambda *given: left.append([*doubts(*given)]) or left[-1])
    fuse(function)(np.ones((30, 20)))
    assert left
    assert not any(left)
