"""Lists of commands, as the launcher runs them."""

import array

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.plan import commands, launching
from akg_compare.plan.commands import Command, Status
from akg_compare.plan.views import View
from akg_compare.runtime import _native, driver, kernels, targets
from tests.oracle import assert_same
from tests.plans import step_of


def sevens_for_each_true(target, queue=()):
    """Returns a list that counts a mask, then allocates and fills that many elements."""
    step = step_of(ac.count, np.zeros(1000, bool))
    kernel, loaded = kernels.find(step, target)
    mask, total = Command(), commands.allocate(1, View.dense("int64", ()))
    counting = launching.run(step, kernel, [mask, total], [1], [], is_cuda=bool(queue))
    found = commands.read(total, "int64")
    result = commands.allocate(0, View.dense("int16", [found]))
    listed = [*counting, result, commands.fill(result, found, "int16", 7)]
    encoded = commands.encode([*queue, Command(), mask], listed)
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
    plan = commands.encode([address, limit], listed), (out.dtype,), 1, False, False
    assert (_native.run(plan, False, [], out, 128), out.sum()) == (Status.SCALAR_OVERFLOW, 0)
    assert _native.run(plan, False, [], out, 127).sum() == 3
