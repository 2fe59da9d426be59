"""Compiled selections, aggregates and lookups, from Python and from C."""

import ctypes
import json
import pickle
import subprocess

import numpy as np
import pytest

import akg_compare as ac
from tests.job_oracle import assert_agrees
from tests.jobs import EDGES, LABELS, OPERANDS, X, jobs


def named_sizes(operands):
    return [ac.Spec([f"n{size}" for size in each.shape], each.dtype) for each in operands]


def test_compiled_exported_and_pickled(backend, tmp_path):
    def run(function, *operands):
        kernel = ac.compile(function, *named_sizes(operands), target=backend.name)
        manifest = json.loads((kernel.export(tmp_path / "jobs") / "manifest.json").read_text())
        assert manifest["version"] == 2
        assert "T.Select" in kernel.source("te")
        return backend.run(pickle.loads(pickle.dumps(ac.load(tmp_path / "jobs"))), *operands)

    steps = jobs if backend.name == "cpu" else few_jobs
    assert_agrees(run, steps, np.asfortranarray(X), LABELS, EDGES)


def few_jobs(ops, *operands):
    return {name: v for name, v in jobs(ops, *operands).items() if name in ("filter", "sum")}


def test_a_compiled_kernel_checks_its_sizes_at_the_call():
    n, m = (ac.Spec((name,), "bool") for name in "nm")
    with pytest.raises(ac.ShapeError, match=r"m must equal n|n must equal m"):
        ac.compile(ac.filter, n, m)(np.ones(3, bool), np.ones(1, bool))
    with pytest.raises(ac.ShapeError, match="no element"):
        ac.compile(ac.argmax, n)(np.ones(0, bool))


PROGRAM = """
#include <stdio.h>
#include "kept.h"
int main(void) {
  int32_t x[] = {3, -1, 4, -1, 5}, out[4] = {7, 7, 7, 7}, highest = 7;
  int64_t size = 2;
  int status = kept(x, 0, out, &size, &highest, 5);
  printf("%d %ld %d, ", status == AKG_NO_ROOM, size, out[0]);
  status = kept(x, 0, out, &size, &highest, 5);
  printf("%d %ld %d %d %d %d %d, ", status, size, out[0], out[1], out[2], out[3], highest);
  printf("%d ", kept(x, 9, out, &size, &highest, 5) == AKG_EMPTY);
  printf("%d", kept(x, 0, out, 0, &highest, 5) == AKG_BAD_POINTER);
}
"""


def test_a_c_caller_allocates_and_is_told_the_length(tmp_path):
    def function(x, bound):
        kept = ac.filter(x, x > bound)
        return kept, ac.max(kept)

    ac.compile(function, ac.Spec(("n",), "int32"), 0).export(tmp_path / "kept", "kept")
    (tmp_path / "main.c").write_text(PROGRAM)
    command = "gcc -Wall -Werror main.c -Ikept -Lkept -lkept -Wl,-rpath,kept && ./a.out"
    output = subprocess.check_output(command, shell=True, cwd=tmp_path, text=True)
    assert output == "1 3 7, 0 3 3 4 5 7 5, 1 1"


@pytest.mark.parametrize("seed", range(2))
def test_no_choice_changes_an_answer(backend, seed):
    rng = np.random.default_rng(seed)

    def steps(ops, *operands):
        names = [("filter", "first", "argmax"), ("isin", "bincount", "argmin")][seed]
        return {name: value for name, value in jobs(ops, *operands).items() if name in names}

    def run(function, *operands):
        valid = ac.compile(function, *operands, target=backend.name).valid_choices
        schedule = {name: int(rng.choice(values)) for name, values in valid.items()}
        kernel = ac.compile(function, *operands, target=backend.name, schedule=schedule)
        return backend.run(kernel, *operands)

    assert_agrees(run, steps, *OPERANDS)


def test_a_call_with_no_room_gives_every_length(tmp_path):
    function = lambda x: (*ac.nonzero(x), ac.bincount(x))  # noqa: E731
    ac.compile(function, ac.Spec((2, 3), "int8")).export(tmp_path / "all", "every")
    x, sizes = np.int8([[0, 8, 1], [1, 0, 1]]), [ctypes.c_int64() for _ in range(3)]
    rooms = [each for size in sizes for each in (None, ctypes.byref(size))]
    assert ctypes.CDLL(tmp_path / "all/libevery.so").every(x.ctypes, *rooms) == 11
    assert [size.value for size in sizes] == [4, 4, 9]
