"""Schedules in the open: what a kernel shows, what a user may set, and that no choice matters."""

import os
import pickle
import random

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.runtime import processors, targets
from tests import oracle, processes
from tests.oracle import assert_same

ROWS, COLUMN = ac.Spec(("n", "m"), "float32"), ac.Spec(("n", 1), "float32")
# More sets of choices for each kernel of the sweep.
DRAWS = int(os.environ.get("AKG_COMPARE_TEST_CHOICES", "2"))


def sample(dtype, *shape):
    return oracle.sample(np.random.default_rng(shape), dtype, shape)


def two_passes(x):
    return x > ac.count(x, axis=0)


def test_each_step_can_be_printed():
    kernel = ac.compile(ac.less_equal, ROWS, COLUMN, schedule={"run": 512})
    stages, steps = kernel.source("te"), kernel.source("schedule")
    for stage in ('sblock("broadcast")', "T.Select(", 'T.Cast("bool"'):
        assert stage in stages
    assert "512" not in stages
    assert "factors=[None, 512]" in steps
    assert "T.parallel(" in steps
    with pytest.raises(ac.OptionError, match=r"use te, inline, schedule, .*, tir, llvm, asm"):
        kernel.source("ptx")


def test_each_pass_does_its_own_work():
    x = np.zeros(1000, "float32")
    kernel = ac.compile(
        lambda x: x[::2] < x[1::2], x, target="x86-64-v3", schedule={"stream_from": 1}
    )
    signs = {
        "inline": 'sblock("element")',
        "schedule": "T.parallel(",
        "loops": "akg.streamed_store",
        "stream": "end_streams",
        "vectorize": "T.Broadcast(",
        "shuffle": "T.Shuffle(",
        "builtins": "pragma_import_llvm",
    }
    before = kernel.source("te")
    for name, sign in signs.items():
        assert sign not in before
        assert sign in (before := kernel.source(name))


@pytest.mark.parametrize("step", [-1, 2])
def test_a_reversed_or_interleaved_operand_is_loaded_in_vectors(step):
    x = np.random.default_rng(0).random(1001, "float32")
    kernel = ac.compile(lambda x: x[::step] < 0.5, x)
    assert "T.Shuffle(" in kernel.source("tir")
    assert np.array_equal(kernel(x), x[::step] < 0.5)


def test_each_cuda_pass_can_be_printed():
    kernel = ac.compile(ac.less_equal, ROWS, COLUMN, target="sm_90")
    assert "threadIdx.x" not in kernel.source("inline")
    for name in ("schedule", "loops", "ssa", "tir", "cuda"):
        assert "threadIdx.x" in kernel.source(name)


def test_choices_are_set_shown_and_kept(tmp_path):
    usual = ac.compile(ac.less_equal, ROWS, COLUMN)
    kernel = ac.compile(ac.less_equal, ROWS, COLUMN, schedule={"lanes": np.int64(8)})
    assert kernel.choices == usual.choices | {"lanes": 8}
    assert "<8 x float>" in kernel.source("llvm")
    assert not kernel.is_tuned
    assert ac.load(kernel.export(tmp_path)).choices == kernel.choices
    assert pickle.loads(pickle.dumps(kernel)).valid_choices == kernel.valid_choices


def test_the_choices_of_several_passes():
    kernel = ac.compile(two_passes, ROWS, schedule={"run 2": 1024, "run": 512})
    assert (kernel.choices["run 1"], kernel.choices["run 2"]) == (512, 1024)
    assert ac.compile(two_passes, ROWS, schedule=kernel.choices).choices == kernel.choices


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"lane": 8}, "no choice 'lane'; use run, .*lanes"),
        ({"threads": 64}, "no choice 'threads'"),
        ({"lanes 2": 8}, "no choice 'lanes 2'"),
        ({"lanes": 7}, "lanes the value 7; use one of 1, 8, 16"),
        ({"lanes": 8.0}, "lanes the value 8.0; use one of"),
        ({"lanes": True}, "lanes the value True; use one of"),
        ("lanes=8", "give a dict"),
        ({8: "lanes"}, "give a dict"),
    ],
)
def test_an_unknown_choice_or_value_lists_the_valid_ones(schedule, message):
    with pytest.raises(ac.OptionError, match=message):
        ac.compile(ac.less_equal, ROWS, COLUMN, schedule=schedule)


def test_a_function_with_a_parameter_called_schedule_still_gets_it():
    kernel = ac.compile(lambda x, schedule: x < schedule, ROWS, schedule=2.0)
    assert kernel(np.float32([[1, 3]])).tolist() == [[True, False]]


def test_an_array_stands_for_its_spec_with_its_strides(backend):
    a, b = sample("float32", 40, 50), sample("float32", 50, 40).T
    given = backend.put(a, b) if backend.name == "cuda" else (a, b)
    kernel = ac.compile(ac.less, given[0], input2=given[1], target=backend.name)
    dense = ac.compile(ac.less, a, a, target=backend.name)
    assert kernel.inputs == dense.inputs == (ac.Spec((40, 50), "float32"),) * 2
    assert kernel.source("schedule") != dense.source("schedule")
    for other in (b, b.copy(), np.broadcast_to(b[0], b.shape)):
        assert_same(backend.run(kernel, a, other), a < other)


def test_strides_of_zero_in_a_sample_do_not_bind_other_calls():
    a = sample("int8", 5, 7)
    kernel = ac.compile(ac.less, a, np.broadcast_to(a[0], a.shape))
    assert_same(kernel(a, a[::-1]), a < a[::-1])


def test_the_command_shows_and_sets_them(capsys):
    call = ["show", "greater", "float32:n,m", "float32:n,1"]
    assert main([*call, "--as", "schedule", "--schedule", "lanes=16, run=512"]) == 0
    heading, choices, *steps = capsys.readouterr().out.splitlines()
    assert heading.endswith("given schedule")
    assert {"run=512,", "lanes=16,"} <= set(choices.split())
    assert any("sch.split(" in line for line in steps)
    for wrong in ("lanes=7", "lanes"):
        assert main([*call, "--schedule", wrong]) == 2


def test_defaults_follow_the_processors_model(monkeypatch, own_home):
    def prefetch():
        return ac.compile(ac.less, ROWS, ROWS).choices["prefetch"]

    monkeypatch.setattr(processors, "model", lambda: "GenuineIntel-6-85")
    assert prefetch() == 2048
    monkeypatch.setattr(processors, "model", lambda: "AuthenticAMD-25-17")
    assert prefetch() == 0
    monkeypatch.setenv("AKG_COMPARE_PROCESSOR", "skylake")
    assert prefetch() == 2048
    monkeypatch.setenv("AKG_COMPARE_PROCESSOR", "abacus")
    with pytest.raises(ac.OptionError, match="AKG_COMPARE_PROCESSOR is 'abacus'; use one of sky"):
        prefetch()


WIDE, BOXES = sample("float32", 5, 8209), sample("float32", 1100, 4)
IMAGE, SQUARE = sample("uint8", 5471, 3), sample("float64", 131, 67)
SWEPT = {
    "long rows": (lambda ops, a, b: ops.less(a, b), WIDE, WIDE[:, :1]),
    "in place": (lambda ops, a, b: ops.maximum(a, b), WIDE, WIDE[0, ::-1]),
    "strided row": (lambda ops, a, b: ops.isclose(a, b), BOXES[:35, :1], BOXES[:, 2]),
    "transposed": (lambda ops, a, b: ops.equal(a, b), SQUARE, np.asfortranarray(SQUARE[::-1])),
    "short rows": (lambda ops, a, b: ops.greater(a, b), IMAGE, IMAGE[7]),
    "short axis": (lambda ops, a, b: ops.all(ops.less(a, b), axis=1), IMAGE, IMAGE[9]),
    "total": (lambda ops, a, b: ops.count(ops.less_equal(a, b)), IMAGE.ravel(), IMAGE.ravel()),
    "rows": (lambda ops, a, b: ops.count(ops.less(a, b), axis=1), WIDE, WIDE[2]),
    "columns": (lambda ops, a, b: ops.any(ops.less(a, b), axis=0), SQUARE, SQUARE[3]),
    "bits": (lambda ops, a, b: ops.packbits(ops.less(a, b)), SQUARE, SQUARE[3]),
}


@pytest.mark.parametrize("kind", SWEPT)
def test_no_valid_choices_change_an_answer(backend, kind):
    (steps, *operands), rng, choices = SWEPT[kind], random.Random(kind), {}
    for _ in range(DRAWS + 1):
        kernel = ac.compile(
            lambda a, b: steps(ac, a, b), *operands, target=backend.name, schedule=choices
        )
        with processes.threads(3):
            assert_same(backend.run(kernel, *operands), steps(oracle, *operands), choices)
        choices = {name: rng.choice(values) for name, values in kernel.valid_choices.items()}


@pytest.mark.parametrize("shape", [(1 << 20 | 5,), (257, 4112), (257, 4111), (349_600, 3)])
def test_a_streamed_result_at_any_alignment(shape):
    a, b = sample("uint8", *shape), sample("uint8", shape[-1])
    kernel = ac.compile(ac.add, a, b, schedule={"stream_from": 1})
    assert "movnt" in kernel.source("asm") or targets.host().machine != "x86_64"
    for offset in (16, 32, 19):
        whole = np.full(a.size + 64, 7, "uint8")
        kernel(a, b, out=whole[offset:][: a.size].reshape(shape))
        assert_same(whole, np.pad((a + b).ravel(), (offset, 64 - offset), constant_values=7))
    expected = a + b
    assert_same(kernel(a, b, out=a), expected)
