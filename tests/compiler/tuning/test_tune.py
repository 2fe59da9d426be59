"""The search, on real builders and runners. Verdicts that rest on timing use made-up times."""

import math
import random
import tempfile
import zlib

import numpy as np
import pytest
import tvm
from tvm.rpc import server, tracker

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.compiler.tuning import bench, candidates, problems, search, trials, tune
from akg_compare.compiler.tuning.optimizer import Optimizer
from akg_compare.compiler.tuning.search import winner
from akg_compare.frontend import signatures
from akg_compare.interop.kinds import view_of
from akg_compare.ir.plan.calls import plan
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import processors, records, settings, targets, worker
from akg_compare.runtime.choosing import target_of
from tests.compiler.tuning import faults, given_times
from tests.plans import steps_of

VECTOR = ac.Spec((1 << 18,), "uint8")


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    monkeypatch.setattr("akg_compare.runtime.settings.tuning_folder", lambda: tmp_path / "tuning")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def slow_default(monkeypatch):
    """Candidates are built, run and checked as usual, but the default takes twice as long."""
    choices, defaults = bench.Bench.choices, []

    def noted(*request):
        defaults.append((found := choices(*request))[0])
        return found

    monkeypatch.setattr(bench.Bench, "choices", noted)
    monkeypatch.setattr(bench.Bench, "seconds", lambda _, built: 1.0 + (built.choices in defaults))


def test_a_poor_default_is_replaced_and_the_winner_is_used(slow_default, capsys):
    assert main(["tune", "less", "uint8:262144", "uint8:262144", "--trials", "4"]) == 0
    assert "2.00x the default, after 4 trials, of which 0 failed" in capsys.readouterr().out
    assert main(["show", "less", "uint8:n", "uint8:n"]) == 0
    assert "tuned schedule" in capsys.readouterr().out.splitlines()[0]
    a, b = np.random.default_rng(0).integers(0, 256, (2, 300_001), np.uint8)
    assert np.array_equal(ac.less(a, b), a < b)


def test_a_crash_a_hang_and_a_wrong_answer_cost_one_trial_each(monkeypatch):
    default, run = ac.compile(ac.less, VECTOR, VECTOR).choices, bench.Bench.run

    def run_impatiently(self, built):
        for each in built:
            monkeypatch.setattr(bench, "RUN_SECONDS", 1 if each.choices["run"] == 1024 else 60)
            outcomes.extend(run(self, [each]))
            yield outcomes[-1]

    runs, outcomes = iter([1024, 512, 2048, 8192]), []
    monkeypatch.setattr(Optimizer, "propose", lambda *_: [default | {"run": next(runs)}])
    monkeypatch.setattr(bench, "BUILD", "tests.compiler.tuning.faults:spoilt_build")
    monkeypatch.setattr(bench.Bench, "run", run_impatiently)
    monkeypatch.setattr(bench.Bench, "seconds", lambda _, n: 1 - (n.choices["run"] == 2048) / 2)
    result = ac.tune(ac.less, VECTOR, VECTOR, trials=5)
    assert (result.trials, result.failures) == (5, 3)
    assert result.best_choices["run"] not in faults.FAULTS
    assert "did not end within 1 s" in outcomes[1].error
    assert [bool(each.error) for each in outcomes] == [False, True, True, False, False]


@pytest.mark.exhaustive
def test_diff_is_tuned_on_a_remote_device(slow_default):
    hub = tracker.Tracker(host="127.0.0.1", port=19190, port_end=19290, silent=True)
    address = f"127.0.0.1:{hub.port}"
    try:
        with pytest.raises(ac.TargetError, match="no device with the key 'board'"):
            ac.tune(ac.less, VECTOR, VECTOR, tracker=address, key="board")
        device = server.Server(
            "127.0.0.1",
            19300,
            19400,
            tracker_addr=("127.0.0.1", hub.port),
            key="board",
            silent=True,
        )
        try:
            session = tvm.rpc.connect_tracker("127.0.0.1", hub.port).request("board")
            del session
            spec = ac.Spec((1000,), "float32")
            result = ac.tune(
                ac.diff, spec, spec, target="x86-64-v2", trials=3, tracker=address, key="board"
            )
        finally:
            device.terminate()
    finally:
        hub.terminate()
    assert (result.trials, result.failures) == (3, 0)
    assert [records.read(path).hardware for path in result.records] == ["x86-64-v2"]
    with pytest.raises(ac.TargetError, match="no RPC tracker answers"):
        ac.tune(ac.less, VECTOR, VECTOR, tracker=address, key="board")


def test_a_machines_defaults_are_fitted_and_reach_kernels_never_tuned(monkeypatch, capsys):
    monkeypatch.setattr(bench.Bench, "seconds", lambda _, n: 2.0 - (n.choices["grain"] == 48 << 10))
    monkeypatch.setattr(tune, "SUITE", [(ac.less, (View.dense("int8", [999]),) * 2, False)])
    assert main(["tune", "--machine"]) == 0
    assert "2.00x the default" in capsys.readouterr().out
    (path,) = settings.tuning_folder().iterdir()
    assert records.read(path).choices == processors.built_in(targets.host()) | {"grain": 48 << 10}
    assert ac.compile(ac.isnan, ac.Spec((9,), "float64")).choices["grain"] == 48 << 10
    monkeypatch.setattr(processors, "model", lambda: "another")
    assert ac.compile(ac.isnan, ac.Spec((9,), "float64")).choices["grain"] != 48 << 10


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "or --machine"), (["less", "int8:9", "1", "--machine"], "leave out the function")],
)
def test_the_command_takes_a_call_or_the_machine(words, message, capsys):
    assert main(["tune", *words]) == 2
    assert message in capsys.readouterr().err


def wins(true_seconds):
    def noisy(rng):
        return lambda entrant: entrant[0] * rng.lognormvariate(0, 0.1)

    default, lucky = [1.0], [[true_seconds]] * 3
    verdicts = (winner(noisy(random.Random(seed)), default, lucky) for seed in range(200))
    return sum(each.best is not default for each in verdicts)


def test_noise_does_not_crown_a_slower_schedule():
    assert wins(1.1) == 0
    assert wins(1.0) <= 8
    assert wins(0.6) == 200
    # Nine timings alone would confirm this in three searches of five.
    assert wins(0.85) >= 185


@pytest.mark.parametrize("failing", [0, 5])
def test_a_candidate_that_crashes_now_and_then_does_not_win(failing):
    times = iter([0.5] * failing + [math.inf] + [0.5] * 99)
    timers = {"default": lambda: 1.0, "slow": lambda: 2.0, "flaky": lambda: next(times)}
    verdict = winner(lambda name: timers[name](), "default", ["flaky", "slow"])
    assert verdict.best == "default"
    assert "crashed" in verdict.reason


def test_passes_that_share_a_record_share_a_search(monkeypatch):
    # A second search would find nothing, and erase the record of the first.
    gains = iter([{"lanes": 4}, {"lanes": 8}])

    def found(*_):
        return search.Found(2.0, 1.0, {"lanes": 8}, next(gains), 3, 0, "")

    monkeypatch.setattr(search, "search", found)
    specs = ac.Spec((9999,), "float32"), ac.Spec((10_000,), "float32")
    result = ac.tune(lambda a, b: (ac.count(a < 1), ac.count(b < 1)), *specs)
    assert [records.read(path).choices for path in result.records] == [{"lanes": 4}]
    assert (result.best_choices, result.trials) == ({"lanes 1": 4, "lanes 2": 4}, 3)


ROW_CALL = ac.less, np.zeros((9, 99), "float32"), np.zeros(99, "float32")


def searched(target, seed, cost, most, call=ROW_CALL):
    """Returns the choices that the search tries, when their times are given."""
    signature = steps_of(*call, on_gpu=target.kind == "cuda")[-1].signature
    default, offered = candidates.default_choices(signature, target)
    optimizer, tried = Optimizer(offered, default, seed), [default]
    optimizer.tell(default, cost(default))
    while len(tried) < most and (batch := optimizer.propose(min(4, most - len(tried)))):
        for choices in batch:
            optimizer.tell(choices, cost(choices))
        tried += batch
    return tried


def test_a_seed_fixes_the_candidates():
    first, same, other = (searched(targets.host(), n, lambda c: c["run"], 12) for n in (1, 1, 2))
    assert first == same != other
    assert len(set(map(str, first))) == 12


def test_a_small_space_is_covered_once():
    scan = (lambda x: np.cumsum(x), np.zeros(99, "int32"))
    tried = searched(targets.named("sm_90"), 0, lambda choices: choices["blocks"], 99, scan)
    assert len(tried) == len(set(map(str, tried))) == 5 * 5


def test_the_search_reaches_a_schedule_that_is_far_from_the_default():
    best = {"lanes": 16, "unroll": 4, "prefetch": 4096, "run": 512, "rows": 128}

    def cost(choices):
        return (
            1 + sum(abs(math.log2((choices[n] + 1) / (v + 1))) ** 0.5 for n, v in best.items()) / 8
        )

    # One draw in 40,000 has all five.
    assert min(map(cost, searched(targets.host(), 0, cost, 64))) == 1


@pytest.mark.parametrize("seeds", [2, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_32_trials_come_near_the_best_of_an_exhaustive_search_on_a_gpu(seeds):
    cases = [(kernel, seed) for kernel in given_times.CALLS for seed in range(seeds)]
    tuned, default, drawn = np.array([given_times.over_the_best(*each) for each in cases]).T
    assert np.mean(tuned <= 1.03) >= 0.8 > 0.5 > np.mean(drawn <= 1.03)
    assert tuned.mean() < 1.02 < 1.05 < default.mean()


@pytest.mark.parametrize(
    ("times", "noise", "most", "words"),
    [
        ([1], 0, 9, "has no other choices"),
        ([1, 0.5], 0, 1, "no other candidate was tried"),
        ([1, 1.2, 1.3], 0, 9, "no other candidate was faster"),
        ([1, 0.995], 0, 9, "only 0.5% faster, and a record needs over 1%"),
        ([1, 0.6], 0.8, 9, "of 27 timings, and a record needs 20"),
        ([1, math.inf], 0, 9, "of which 1 failed: every other candidate crashed"),
    ],
)
def test_a_result_says_why_the_default_stands(times, noise, most, words):
    space = {"run": 0}, {"run": [*range(len(times))]}, np.array(times, float)
    found = given_times.GivenBench(*space, np.random.default_rng(1), noise).search(most)
    result = ac.TuneResult(*found[:6], (), found.reason)
    assert (result.default_stands, result.speedup) == (True, 1)
    assert str(result).startswith("The default stands, after ")
    assert words in str(result)


def test_a_call_with_nothing_to_time_says_so(capsys):
    result = ac.tune(lambda x: np.cumsum(x), ac.Spec((99,), "float32"))
    assert (result.default_stands, result.speedup, result.trials) == (True, 1, 0)
    assert "none of its passes has choices" in str(result)


def jobs_of(function, *operands, has_out=False):
    call = signatures.trace(function, operands, {})
    views = [view_of(each) for each in operands]
    return problems.jobs(call, plan(call.program, views), has_out)


def test_the_timed_problem_is_the_real_call():
    wide = np.arange(40 * 64, dtype="int16").reshape(40, 64)
    for has_out in (False, True):
        ((_, (timed, *_)),) = jobs_of(ac.less, wide[:, 3:33:3], wide[0, :10], has_out=has_out)
        table, frame = timed.numbers[6:24].reshape(3, 6), timed.numbers[24:].tolist()
        # After three pointers and the result's size: the extents, then the first input's strides.
        assert frame[4:8] == [40, 10, 64, 3]
        assert table[0, 0] % 4096 == wide[:, 3:].ctypes.data % 4096
        assert timed.samples.view("int16")[:2].tolist() == [3, 4]
        assert table[:, 5].tolist() == [0, 0, not has_out]


IMAGE, SQUARE = np.zeros((9000, 3), np.uint8), np.zeros((40, 50), np.float32)
KERNELS = {
    "transposed": (ac.less, SQUARE, np.asfortranarray(SQUARE)),
    "short rows": (ac.less, IMAGE, IMAGE[0]),
    "reversed, complex": (ac.add, SQUARE[:, ::-1], SQUARE.astype(np.complex64)),
    "columns": (lambda a, b: ac.count(a < b, axis=0), SQUARE, SQUARE),
    "short axis": (lambda a, b: ac.all(a <= b, axis=1), IMAGE, IMAGE[0]),
    "bits": (lambda a, b: ac.packbits(a < b), SQUARE, SQUARE[0]),
}


@pytest.mark.parametrize("kind", KERNELS)
def test_a_trial_checks_answers_at_several_sizes(kind):
    ((step, tasks),) = jobs_of(*KERNELS[kind])
    seconds, *answers = trials.solve(candidates.build(step, targets.host(), {}), tasks)
    assert seconds > 0
    assert len(set(answers)) == len(tasks) - 1


def test_answers_are_checked_at_the_calls_own_size():
    x = np.zeros(1 << 21, "float32")
    ((step, (timed, *_, task)),) = jobs_of(ac.less, x, x.copy())
    assert np.array_equal(task.numbers[24:], timed.numbers[24:])
    library = candidates.build(step, targets.host(), {})
    a, b = task.samples[: task.results[0][0].start].view("float32").reshape(2, -1)
    assert 0 < np.mean(a < b) < 1
    assert trials.solve(library, [task]) == [zlib.crc32(a < b)]

    task.numbers[3] = 1 << 60
    with pytest.raises(ac.TargetError, match="do not fit in memory"):
        trials.solve(library, [task])


def test_cuda_candidates_give_the_default_answers(cuda):
    ((step, tasks),), gpu = jobs_of(*KERNELS["transposed"]), target_of("cuda")
    figures = []
    for where, choices in [
        (targets.host(), {"run": 64}),
        (gpu, {"lanes": 4}),
        (gpu, {"threads": 64}),
    ]:
        figures.append(trials.solve(worker.call(bench.BUILD, step, where, choices), tasks))
    assert figures[0][1:] == figures[1][1:] == figures[2][1:]
    assert all(seconds > 0 for seconds, *_ in figures)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"trials": 0}, ac.OptionError, "trials is 0"),
        ({"seconds": -1}, ac.OptionError, "seconds is -1"),
        ({"seed": "x"}, ac.OptionError, "seed is 'x'"),
        ({"tracker": "nowhere", "key": "k"}, ac.OptionError, "host:port"),
        (
            {"target": "aarch64" if targets.host().machine == "x86_64" else "x86-64"},
            ac.TargetError,
            "cannot run here",
        ),
        ({"out": np.zeros(3, bool)}, ac.ShapeError, "out has shape"),
        ({"input2": ac.Spec(("n",), "uint8")}, ac.ShapeError, "named size"),
    ],
)
def test_bad_requests_are_refused_before_the_search(options, error, words):
    with pytest.raises(error, match=words):
        ac.tune(ac.less, VECTOR, **{"input2": VECTOR, **options})
