"""The benchmark harness: its rows, its checks and its arithmetic, but never a speed."""

import copy
import itertools
import json
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import (
    cliffs,
    gpu,
    idioms,
    jobs,
    memory,
    numpy_functions,
    processes,
    report,
    throughput,
    timing,
)
from benchmarks.__main__ import main
from benchmarks.bandwidth import Probe
from benchmarks.checks import DiffFacts, matches
from benchmarks.contest import Case, Peer, measure
from benchmarks.operands import LAYOUTS, MI, Array, draw
from benchmarks.peers import PEERS
from benchmarks.results import ALLOCATING, NUMPY, OUT, Goal, Group, Result, Settings, geometric_mean
from benchmarks.rows import COMPARISONS, DIFFS, FUSED

INSTANT = 1e-3
ONLY_NUMPY = {NUMPY: PEERS[NUMPY]}
ROW = replace(COMPARISONS[0].scaled(1e-4), ours=np.less_equal)


def measured(row=ROW, peers=ONLY_NUMPY, **options):
    return measure(Case.on_host(row), peers, INSTANT, **options)


def last_element_wrong(a, b, out=None):
    mask = np.less_equal(a, b, out=out)
    mask[-1] ^= True
    return mask


def raises(a, b, out=None):
    raise RuntimeError("no kernel")


def test_a_right_result_is_timed_in_both_forms():
    result = measured()
    assert not result.failed
    assert set(result.times) == {OUT, ALLOCATING, NUMPY}
    assert result.ours == result.times[OUT]


@pytest.mark.parametrize(
    "ours",
    [
        last_element_wrong,
        raises,
        pytest.param(lambda a, b, out=None: a <= b, id="ignores out"),
        pytest.param(lambda a, b, out=None: a <= b if out is None else out, id="leaves out stale"),
        pytest.param(lambda a, b, out=None: np.less_equal(a, b, out).view("u1"), id="dtype"),
        pytest.param(lambda a, b, out=None: np.less_equal(a, b, out)[None], id="shape"),
    ],
)
def test_a_wrong_result_of_ours_fails_and_earns_no_ratio(ours):
    result = measured(replace(ROW, ours=ours))
    assert result.failed
    assert result.speedup(NUMPY) is None
    assert not throughput.beats_every_peer(result).met


def test_an_early_exit_that_always_says_no_is_caught():
    row = FUSED[-1].scaled(1e-4)
    assert not measured(replace(row, ours=np.array_equal)).failed
    assert measured(replace(row, ours=lambda a, b: False)).failed


def test_peers_that_are_missing_wrong_or_unable_get_no_time():
    def forms(*functions):
        return lambda case: [partial(function, *case.operands) for function in functions]

    peers = {
        "absent": Peer("no_such_module", forms(np.less_equal)),
        "wrong": Peer("numpy", forms(last_element_wrong)),
        "raising": Peer("numpy", forms(raises)),
        "formless": Peer("numpy", forms()),
        "one right form": Peer("numpy", forms(last_element_wrong, np.less_equal)),
    }
    result = measured(peers=peers)
    assert result.absent == {"absent": "missing"} | dict.fromkeys(list(peers)[1:4], "n/a")
    assert result.fastest_peer == "one right form"
    assert not result.failed


def test_the_limit_is_the_traffic_over_the_bandwidth_of_the_same_rounds():
    probe = Probe(lambda: None, nbytes=1000)
    result = measured(probe=probe, clock=lambda call, repeats: 2.0 if call is probe.call else 1.0)
    assert result.bandwidth == 500
    assert result.limit == (4 + 4 + 1) * ROW.shape[0] / 500


def test_contenders_take_turns_and_the_median_counts():
    turns = []
    samples = {"a": iter([1.0, 900.0, 2.0]), "b": itertools.repeat(5.0)}

    def sample(name):
        turns.append(name)
        return [next(samples[name])]

    medians = timing.interleave({name: partial(sample, name) for name in samples}, 0)
    assert medians == {"a": 2.0, "b": 5.0}
    assert "".join(turns) == "abbaab"


def test_a_burst_warms_up_and_then_times_several_calls():
    untimed = []
    sampler = timing.bursts(lambda: untimed.append(1), INSTANT, lambda call, n: n * 1e-6)
    assert sampler() == pytest.approx([1e-6] * 3)
    assert len(untimed) == 1


def test_goals_and_means():
    assert [Goal("", value, 2).met for value in (1, 2, None)] == [False, True, None]
    assert [Goal("", value, 2, at_most=True).met for value in (2, 3)] == [True, False]
    assert geometric_mean([2, 8]) == pytest.approx(4)
    assert geometric_mean([2, None]) is None


def test_a_diff_report_must_give_every_figure():
    facts = DiffFacts.of(np.array([1.0, 6.0, 3.0]), np.array([1.0, 4.0, 1.5]), rtol=0.6, atol=0)
    right = {"ok": False, "size": 3, "mismatches": 1, "max_abs": 2.0, "max_rel": 1.0}
    right["rel_l2"] = 2.5 / 19.25**0.5
    assert matches(SimpleNamespace(**right), facts, ours=True)
    for name, value in right.items():
        assert not matches(SimpleNamespace(**right | {name: value + 1}), facts, ours=True)
    assert matches(False, facts, ours=False)
    assert not matches(True, facts, ours=False)


def test_extra_memory_counts_a_temporary_but_not_the_result():
    size = 40 * MI
    temporary = memory.extra_bytes(lambda: np.ones(size, np.uint8).max())
    if temporary is None:
        pytest.skip("this kernel cannot reset a process's peak memory")
    assert temporary == pytest.approx(size, rel=0.2)
    assert memory.extra_bytes(lambda: np.ones(size, np.uint8)) < size / 5


def test_a_failing_process_is_not_timed():
    result = Result("row")
    scripts = {ALLOCATING: "raise SystemExit('wrong result')", NUMPY: "pass"}
    samplers = {name: lambda s=s: [processes.run(s)[0]] for name, s in scripts.items()}
    processes.race(result, samplers, 0)
    assert result.failed
    assert list(result.times) == [NUMPY]
    assert "wrong result" in result.notes[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_changes_the_strides_but_not_the_values(layout):
    [plain], [view] = (draw([Array("float32", (5, 7), layout=x)]) for x in ("contiguous", layout))
    np.testing.assert_array_equal(view, plain)
    assert view.flags.c_contiguous == (layout == "contiguous")


@pytest.mark.parametrize("row", COMPARISONS + FUSED + DIFFS, ids=lambda row: row.name)
def test_each_row_gives_numpys_answer_on_data_with_both_outcomes(row):
    case = Case.on_host(row.scaled(20_000 / math.prod(row.shape)))
    if np.ndim(case.expected):
        assert len(np.unique(case.expected)) > 1
    assert matches(row.ours(*case.operands), case.expected, ours=True)


@pytest.mark.parametrize("job", jobs.JOBS, ids=lambda job: job.name)
def test_each_job_is_checked_against_numpy(job, monkeypatch):
    monkeypatch.setattr(jobs, "read_probe", lambda: Probe(lambda: None, 1))
    small, settings = job.scaled(20_000 / math.prod(job.swept.shape)), Settings(seconds=INSTANT)
    assert set(jobs.measure(small, [NUMPY], settings).times) == {ALLOCATING, NUMPY}
    right = jobs.OURS[job.kind]
    monkeypatch.setitem(jobs.OURS, job.kind, lambda *operands: np.asarray(right(*operands)) * 2 + 1)
    assert jobs.measure(small, [], settings).failed


each_idiom = pytest.mark.parametrize(
    "idiom", [job.scaled(1e-3) for job in idioms.IDIOMS], ids=lambda job: job.kind
)


@each_idiom
def test_each_idiom_keeps_its_arguments_and_has_data_with_both_outcomes(idiom):
    arguments = idioms.arguments_of(idiom)
    before = copy.deepcopy(arguments)
    found = getattr(numpy_functions, idiom.kind)(*arguments)
    np.testing.assert_equal(arguments, before)
    if isinstance(found, dict):
        found = tuple(found.values())
    for part in found if isinstance(found, tuple) else [found]:
        assert len(np.unique(part)) > 1 if np.ndim(part) else part not in (0, 1)


@each_idiom
def test_each_idiom_fuses_unchanged(idiom):
    result = idioms.measure(idiom, [NUMPY], Settings(seconds=INSTANT))
    assert set(result.times) == {ALLOCATING, NUMPY}, result.notes


@pytest.mark.parametrize(
    ("fuse", "status"),
    [
        pytest.param(lambda function: function, 0, id="right"),
        pytest.param(lambda function: lambda image: ~function(image), 1, id="wrong"),
        pytest.param(lambda function: partial(raises, None), 1, id="raises when called"),
        pytest.param(partial(raises, None), 1, id="raises when decorating"),
    ],
)
def test_an_idiom_that_fails_is_reported_and_earns_no_mean(fuse, status, monkeypatch, capsys):
    monkeypatch.setattr(idioms.ac, "fuse", fuse)
    options = "--rows skin --peers numpy --scale 0.001 --seconds 0.001 --json"
    assert main(["idioms", *options.split()]) == status
    group = json.loads(capsys.readouterr().out)["groups"]["idioms"]
    [row], [mean] = group["rows"], group["goals"]
    assert NUMPY in row["times"]
    assert (mean["value"] is None) == row["failed"] == bool(status)


def test_idioms_are_compared_part_by_part_and_only_sums_with_a_tolerance():
    values, total = np.array([1, np.nan], np.float32), np.float32(1000)

    def verdicts(*found):
        expected = values, {"total": total}
        return [idioms.agrees(found, expected, ours=ours) for ours in (True, False)]

    assert verdicts(values.copy(), {"total": total + 0.01}) == [True, True]
    assert verdicts(values, {"total": 1000.0}) == [False, True]
    for wrong in (
        (np.nextafter(values, 2), {"total": total}),
        (values, {"total": total + 1}),
        (values, {"total": total[None]}),
        (values, {"sum": total}),
        (values, total),
        (values,),
    ):
        assert verdicts(*wrong) == [False, False]


def test_row_names_are_distinct():
    names = [row.name for row in (*COMPARISONS, *FUSED, *DIFFS, *idioms.IDIOMS, *cliffs.rows())]
    assert len(set(names)) == len(names)


def test_gpu_rows_have_the_same_operands_at_256mi():
    *rows, launch = gpu.calls()
    assert launch.shape == (16,)
    assert {row.title for row in rows} == {row.title for row in COMPARISONS + FUSED + DIFFS}
    assert all(256 * MI <= math.prod(row.shape) < 270 * MI for row in rows)
    assert sum(array.transposed for row in rows for array in row.arrays) == 1


@pytest.mark.parametrize("markdown", [False, True])
def test_tables_show_ratios_absences_and_verdicts(markdown, capsys):
    result = Result("row", {OUT: 0.002, NUMPY: 0.007, "JAX": 0.001}, absent={"torch": "missing"})
    result.goals.append(throughput.beats_every_peer(result))
    report.show(Group("group", [NUMPY, "torch", "JAX"], [result]), markdown=markdown)
    printed = capsys.readouterr().out
    for text in ("2.00 ms", "3.50", "0.50 JAX", "missing", "MISSED"):
        assert text in printed


@pytest.mark.parametrize(("ours", "status"), [(np.less_equal, 0), (last_element_wrong, 1)])
def test_json_and_exit_status(ours, status, monkeypatch, capsys):
    monkeypatch.setattr(throughput, "COMPARISONS", (replace(ROW, ours=ours, limit_goal=None),))
    assert main(["comparisons", "--json", "--peers", "numpy", "--seconds", "0.001"]) == status
    group = json.loads(capsys.readouterr().out)["groups"]["comparisons"]
    [row] = group["rows"]
    assert row["failed"] == bool(status)
    assert group["goals"][0]["value"] == pytest.approx(row["speedup_over_numpy"])


@pytest.mark.parametrize(
    "arguments",
    [["nothing"], ["--peers", "nobody"], ["--scale", "0"], ["--rows", "?"], ["--chart", "a.txt"]],
)
def test_bad_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit) as raised:
        main(arguments)
    assert raised.value.code == 2


def test_every_contender_agrees_on_columns_with_nulls(capsys):
    assert main(["columns", "--scale", "0.02", "--seconds", "0.001", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["groups"]["columns"]["rows"]
    assert [set(row["times"]) for row in rows] == [{ALLOCATING, "Polars", "pyarrow"}] * 2
