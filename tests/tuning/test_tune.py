"""The search, on real builders and runners. Verdicts that rest on timing use made-up times."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.rpc import server, tracker

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.plan import steps as planning
from akg_compare.runtime import targets
from akg_compare.trace import specs
from akg_compare.tuning import bench, candidates, problems, search
from tests import tuning_faults

VECTOR = ac.Spec((1 << 18,), "uint8")


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    monkeypatch.setattr("akg_compare.runtime.settings.tuning_folder", lambda: tmp_path / "tuning")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


def step_of(function, *arrays):
    call = specs.trace(function, [ac.Spec(each.shape, each.dtype) for each in arrays], {})
    views = [
        planning.View.strided(a.dtype.name, a.shape, [s // a.itemsize for s in a.strides])
        for a in arrays
    ]
    (step,) = planning.plan(call.program, views).steps
    return step


def test_a_poor_default_is_replaced_and_the_winner_is_used(monkeypatch, capsys):
    # Eight bytes at a time, with a prefetch for each: several times slower, whatever the noise.
    poor = {"lanes": 8, "unroll": 1, "grain": 1 << 30}
    defaults = candidates.defaults
    monkeypatch.setattr(candidates, "defaults", lambda *kernel: defaults(*kernel) | poor)
    assert main(["tune", "less", "uint8:262144", "uint8:262144", "--trials", "4"]) == 0
    assert "x the default, after 4 trials, of which 0 failed" in capsys.readouterr().out
    assert main(["show", "less", "uint8:n", "uint8:n"]) == 0
    assert "tuned schedule" in capsys.readouterr().out.splitlines()[0]
    a, b = np.random.default_rng(0).integers(0, 256, (2, 300_001), np.uint8)
    assert np.array_equal(ac.less(a, b), a < b)


def test_a_crash_a_hang_and_a_wrong_answer_cost_one_trial_each(monkeypatch):
    monkeypatch.setattr(candidates, "build", tuning_faults.spoilt_build)
    monkeypatch.setattr(candidates, "draws", tuning_faults.one_of_each)
    bench_run = bench.Bench.run

    def run_impatiently(self, built, together=False):
        for number, each in enumerate(built):
            # The hang follows a crash, so its limit also covers starting a worker.
            self._runner.pool._timeout = 20 if together and number == 2 else bench.RUN_SECONDS
            yield from bench_run(self, [each])

    monkeypatch.setattr(bench.Bench, "run", run_impatiently)
    result = ac.tune(ac.less, VECTOR, VECTOR, trials=5)
    assert (result.trials, result.failures) == (5, 3)
    assert result.best_choices["run"] not in tuning_faults.FAULTS


def test_diff_is_tuned_on_a_remote_device_within_a_time_budget():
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
                ac.diff, spec, spec, target="x86-64-v2", seconds=0.01, tracker=address, key="board"
            )
        finally:
            device.terminate()
    finally:
        hub.terminate()
    assert (result.trials, result.failures) == (search._TIMED_BATCH, 0)
    assert all("x86-64-v2" in path.name for path in result.records)
    with pytest.raises(ac.TargetError, match="no RPC tracker answers"):
        ac.tune(ac.less, VECTOR, VECTOR, tracker=address, key="board")


class NoisyBench:
    """Each candidate is its true time."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def run(self, built):
        return [bench.Outcome(seconds * self.rng.lognormvariate(0, 0.1)) for seconds in built]


def wins(true_seconds):
    default = search._Tried(1.0, {}, 1.0)
    lucky = [search._Tried(0.5, {"run": 1}, true_seconds)] * 3
    return sum(
        bool(search._confirm(NoisyBench(seed), default, lucky)[1].choices) for seed in range(200)
    )


def test_noise_does_not_crown_a_slower_schedule():
    assert wins(1.1) == 0
    assert wins(1.0) <= 8
    assert wins(0.6) == 200


@pytest.mark.parametrize("target", [targets.host(), targets.named("sm_90")], ids=["cpu", "cuda"])
def test_a_seed_fixes_the_candidates(target):
    signature = step_of(ac.less, *np.zeros((2, 100), np.float32)).signature

    def drawn(seed):
        return list(itertools.islice(candidates.draws(signature, target, seed), 10))

    assert drawn(1) == drawn(1) != drawn(2)
    assert len(set(map(str, drawn(1)))) == 10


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
def test_sampled_schedules_give_the_default_answers(kind, tmp_path):
    step, target = step_of(*KERNELS[kind]), targets.host()
    _, *checks = problems.problems(
        step.signature, step.loops.extents(step.work.shape), [], step.traffic
    )
    drawn = itertools.islice(candidates.draws(step.signature, target, 0), 2)
    answers = set()
    for choices in (candidates.defaults(step.signature, target), *drawn):
        library = candidates.build(step.signature, target, candidates.carrier(choices))
        module = tvm.runtime.load_module(candidates.export(tmp_path, library))
        answers.add(tuple(problems.solve(checks, module, tvm.cpu())))
    (only,) = answers
    assert len(set(only)) == len(checks)


def test_cuda_candidates_give_the_default_answers(cuda, tmp_path):
    step, target = step_of(*KERNELS["transposed"]), specs.target_of("cuda")
    tasks = problems.problems(
        step.signature, step.loops.extents(step.work.shape), [], step.elements
    )
    figures = []
    for where, choices in [
        (targets.host(), {"run": 64}),
        (target, {"lanes": 4}),
        (target, {"threads": 64}),
    ]:
        library = candidates.build(step.signature, where, candidates.carrier(choices))
        module = tvm.runtime.load_module(candidates.export(tmp_path, library))
        figures.append(problems.solve(tasks, module, tvm.cpu()))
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
        ({"input2": ac.Spec(("n",), "uint8")}, ac.ShapeError, "named size"),
    ],
)
def test_bad_requests_are_refused_before_the_search(options, error, words):
    with pytest.raises(error, match=words):
        ac.tune(ac.less, VECTOR, **{"input2": VECTOR, **options})
