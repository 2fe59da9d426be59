"""The benchmark harness: its rows, its checks and its arithmetic, but never a speed."""

import copy
import dataclasses
import itertools
import json
import math
import os
import re
import signal
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import akg_compare as ac
from benchmarks import (
    cliffs,
    gpu,
    idioms,
    jobs,
    listing,
    memory,
    numpy_functions,
    order,
    processes,
    report,
    sass,
    throughput,
    timing,
)
from benchmarks.__main__ import main
from benchmarks.bandwidth import Probe
from benchmarks.checks import DiffFacts, matches
from benchmarks.contest import Case, Peer, measure
from benchmarks.isolation import Child
from benchmarks.operands import LAYOUTS, MI, Array, draw
from benchmarks.peers import PEERS
from benchmarks.results import ALLOCATING, NUMPY, OUT, Goal, Group, Result, Settings, geometric_mean
from benchmarks.rows import COMPARISONS, DIFFS, FUSED
from tests import strict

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
    assert result.ours == result.times[ALLOCATING]
    assert result.over_out == result.ours / result.times[OUT]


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
    x = np.zeros(size, np.uint8)
    assert memory.extra_bytes(lambda: ac.less(x, 1).max()) == pytest.approx(size, rel=0.2)
    assert memory.extra_bytes(lambda: ac.less(x, 1)) < size / 5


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
    assert matches(strict.again(row.ours)(*case.operands), case.expected, ours=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("row", order.ROWS, ids=lambda row: row.name)
def test_each_order_row_is_checked_against_numpy(row):
    small, settings = row.scaled(20_000 / math.prod(row.data.shape)), Settings(seconds=INSTANT)
    assert set(order.measure(small, [NUMPY], settings).times) == {ALLOCATING, NUMPY}
    wrong = dataclasses.replace(small, ours=lambda x: row.forms[NUMPY](x) * 2 + 1)
    assert order.measure(wrong, [], settings).failed


@pytest.mark.parametrize("job", jobs.JOBS, ids=lambda job: job.name)
def test_each_job_is_checked_against_numpy(job, monkeypatch):
    monkeypatch.setattr(jobs, "read_probe", lambda: Probe(lambda: None, 1))
    monkeypatch.setitem(jobs.OURS, job.kind, right := strict.again(jobs.OURS[job.kind]))
    small, settings = job.scaled(20_000 / math.prod(job.swept.shape)), Settings(seconds=INSTANT)
    assert set(jobs.measure(small, [NUMPY], settings).times) == {ALLOCATING, NUMPY}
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
def test_each_idiom_fuses_unchanged(idiom, all_strict):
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
    assert len({row.name for row in gpu.ROWS}) == len(gpu.ROWS)


@pytest.mark.parametrize("markdown", [False, True])
def test_tables_show_ratios_absences_and_verdicts(markdown, capsys):
    result = Result("row", {ALLOCATING: 0.002, OUT: 0.0016, NUMPY: 0.007, "JAX": 0.001})
    result.absent["torch"] = "missing"
    result.goals.append(throughput.beats_every_peer(result))
    report.show(Group("group", [NUMPY, "torch", "JAX"], [result]), markdown=markdown)
    printed = capsys.readouterr().out
    for text in ("2.00 ms", "1.60 ms", "1.25", "3.50", "0.50 JAX", "missing", "MISSED"):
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


REHEARSAL = Settings(seconds=INSTANT, device="cpu")


def gpu_row(title, **changes):
    row = next(row for row in gpu.ROWS if row.title.startswith(title))
    return replace(row, **{"sizes": (1001,)} | changes)


def test_a_gpu_rows_goals_are_those_of_the_call_that_allocates():
    result = gpu.measure(gpu_row("less_equal float32", limit_goal=1.1), ["torch"], REHEARSAL)
    assert set(result.times) == {ALLOCATING, OUT, "torch"}
    assert result.limit * result.bandwidth == pytest.approx(9 * 1001)
    ours, with_out, peer = (result.times[name] for name in (ALLOCATING, OUT, "torch"))
    assert [goal.value for goal in result.goals] == [
        ours / result.limit,
        peer / ours,
        with_out / ours,
    ]


@pytest.mark.parametrize(
    ("title", "ours"),
    [
        ("less_equal", raises),
        ("less_equal", lambda a, b, out=None: a.gt(b) if out is None else out.copy_(a <= b)),
        ("less_equal", lambda a, b, out=None: a <= b),
        ("less_equal", lambda a, b, out=None: a.le(b).byte() if out is None else out.copy_(a <= b)),
        ("allclose", lambda a, b: False),
        ("diff", lambda a, b: ac.diff(a, b, rtol=0, atol=0)),
    ],
    ids=["raises", "values", "ignores out", "dtype", "verdict", "figures"],
)
def test_a_wrong_gpu_row_fails_and_its_peer_is_still_timed(title, ours):
    result = gpu.measure(gpu_row(title, ours=ours), ["torch"], REHEARSAL)
    assert result.failed
    assert "torch" in result.times
    assert not any(goal.met for goal in result.goals)


def test_a_child_that_raises_crashes_or_hangs_is_replaced():
    with Child() as child:
        ids = [child.call(os.getpid, timeout=60)]
        assert child.call(os.getpid, timeout=60) == ids[0]
        for cause, *call in [
            ("ValueError", int, "x"),
            ("status 3", os._exit, 3),
            ("hang", signal.pause),
        ]:
            with pytest.raises(ChildProcessError, match=cause):
                child.call(*call, timeout=0.1 if cause == "hang" else 60)
            ids.append(child.call(os.getpid, timeout=60))
    assert len(set(ids)) == 4


def test_a_gpu_row_that_ends_its_process_costs_no_other(monkeypatch):
    def call(self, function, number, peers, settings, timeout):
        title = gpu.ROWS[number].title
        if title == "argmax" or (title == "scatter" and "CuPy" in peers):
            raise ChildProcessError("a crash")
        return Result(title, dict.fromkeys(peers, 1.0))

    monkeypatch.setattr(Child, "call", call)
    results = gpu.run(replace(REHEARSAL, rows="argmax|scatter|isin")).results
    assert [(each.failed, len(each.times)) for each in results] == [
        (True, 0),
        (False, 1),
        (False, 3),
    ]


def test_a_hot_path_takes_the_wide_loads_and_skips_the_cold_blocks():
    lines = """
        S2R R0, SR_TID.X
        .L_x_0:
        @P0 BRA `(.L_x_1)
        LDG.E.128 R4, [R2.64]
        FSETP.GT.AND P1, PT, R4, R5, PT
        FSETP.GT.AND P2, PT, R6, R7, PT
        @P1 BRA P2, `(.L_x_4)
        .L_x_2:
        STG.E.U8 [R8.64], R4
        @P3 BRA `(.L_x_0)
        EXIT
        .L_x_1:
        LDG.E R4, [R2.64]
        BRA `(.L_x_2)
        .L_x_4:
        MUFU.RCP R4, R5
        BRA `(.L_x_2)
        .L_x_3:
        BRA `(.L_x_3)
    """
    text = re.sub(r"(?m)^ +(?=[@A-Z])(.*)", r"/*0010*/ \1 ;", lines).replace(" " * 8, "")
    kernel = listing.Kernel("kernel", text, {})
    # Neither the jumps back from cold blocks nor the trap at the end is a loop.
    [loop] = kernel.loops()
    tally = listing.Tally.of(loop.path)
    assert (*tally[:3], tally.others["divisions"]) == (7, {16: 1}, {1: 1}, 0)
    assert listing.Tally.of(kernel.code).others["divisions"] == 1


def test_the_sass_tool_shows_a_rows_launch_and_its_source(monkeypatch, tmp_path, capsys):
    # The disassembler is not among the tests' packages.
    used = dict.fromkeys(["REG", "SHARED", "LOCAL", "STACK"], 0)
    monkeypatch.setattr(
        listing, "kernels_in", lambda _: [listing.Kernel("", "/*00*/ EXIT ;", used)]
    )
    assert sass.main(["less_equal float16", "--dump", str(tmp_path)]) == 0
    assert re.search(r"(?m)^kernel 1 <<<\d+, \d+>>>$", capsys.readouterr().out)
    [source] = tmp_path.glob("*.cu")
    assert "__global__" in source.read_text()
