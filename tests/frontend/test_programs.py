"""Random programs give what they give without the decorator, and stay inside their memory.

AKG_COMPARE_TEST_PROGRAMS sets their number, and AKG_COMPARE_TEST_SEED the first seed.
"""

import os
import signal

import pytest

from tests.backends import RUNS_ALL
from tests.frontend.programs import guarding
from tests.frontend.programs.sweeping import described, sweep

PROGRAMS = int(os.environ.get("AKG_COMPARE_TEST_PROGRAMS", 200 if RUNS_ALL else 18))
FIRST_SEED = int(os.environ.get("AKG_COMPARE_TEST_SEED", 0))


@pytest.mark.parametrize(
    ("library", "count"), [("numpy", PROGRAMS * 2 // 3), ("torch", PROGRAMS // 3)]
)
def test_random_programs(library, count):
    found = dict(sweep(library, FIRST_SEED, FIRST_SEED + count))
    failures = "".join(described(library, *each) for each in found.items())
    assert not failures, failures
    words = [word for verdicts in found.values() for word, _ in verdicts]
    assert len(found) == count
    assert words.count("same") > 0.8 * len(words)


# A list of commands that the encoder would refuse, with its checks turned off.
PLANTED = """
import numpy as np
from akg_compare.ir.plan import commands, encoding
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import _native
encoding._MemoryChecker.checks = lambda *_: ()
array, scratch = commands.allocate(0, View.dense("uint8", [24])), commands.scratch(24)
listed = encoding.encode([], [array, commands.fill({}, {}, "uint8", 1)])
print(_native.run((listed, (np.dtype("uint8"),), 1, False, False), False, [], None).max())
"""


@pytest.mark.parametrize(
    ("address", "count", "status", "output"),
    [
        ("array", 24, 0, "1\n"),
        ("array", 23, 0, f"{0x5B}\n"),
        ("array", 25, -signal.SIGSEGV, ""),
        ("scratch", 25, -signal.SIGSEGV, ""),
        ("scratch + -1", 1, -signal.SIGABRT, ""),
    ],
)
def test_the_guard_shows_a_planted_fault(address, count, status, output):
    with guarding.start(PLANTED.format(address, count)) as process:
        assert process.stdout.read() == output
    assert process.returncode == status
