"""The search, on real builders and runners. Verdicts that rest on timing use made-up times."""

import itertools
import random
import tempfile

import numpy as np
import pytest
import tvm
from tvm.rpc import server, tracker

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.runtime import records, targets, worker
from akg_compare.runtime.choosing import target_of
from akg_compare.tuning import bench, candidates, problems, search
from tests.plans import step_of
from tests.tuning import faults

VECTOR = ac.Spec((1 << 18,), "uint8")


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    monkeypatch.setattr("akg_compare.runtime.settings.tuning_folder", lambda: tmp_path / "tuning")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def search_by(monkeypatch):
    """Names a function of `faults` that takes the search's place in the worker."""
    call = worker.Worker.call

    def choose(name):
        def redirected(self, function, *rest):
            own = f"tests.tuning.faults:{name}" if function.endswith(":search") else function
            return call(self, own, *rest)

        monkeypatch.setattr(worker.Worker, "call", redirected)

    return choose


def test_a_poor_default_is_replaced_and_the_winner_is_used(search_by, capsys):
    search_by("where_the_default_takes_twice_as_long")
    assert main(["tune", "less", "uint8:262144", "uint8:262144", "--trials", "4"]) == 0
    assert "2.00x the default, after 4 trials, of which 0 failed" in capsys.readouterr().out
    assert main(["show", "less", "uint8:n", "uint8:n"]) == 0
    assert "tuned schedule" in capsys.readouterr().out.splitlines()[0]
    a, b = np.random.default_rng(0).integers(0, 256, (2, 300_001), np.uint8)
    assert np.array_equal(ac.less(a, b), a < b)


def test_a_crash_a_hang_and_a_wrong_answer_cost_one_trial_each(search_by):
    search_by("among_spoilt_candidates")
    result = ac.tune(ac.less, VECTOR, VECTOR, trials=5)
    assert (result.trials, result.failures) == (5, 3)
    assert result.best_choices["run"] not in faults.FAULTS


def test_diff_is_tuned_on_a_remote_device_within_a_time_budget(search_by):
    search_by("where_the_default_takes_twice_as_long")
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
    assert (result.trials, result.failures) == (faults.TIMED_BATCH, 0)
    assert [records.read(path).hardware for path in result.records] == ["x86-64-v2"]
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
def test_sampled_schedules_give_the_default_answers(kind):
    step, target = step_of(*KERNELS[kind]), targets.host()
    _, *checks = problems.problems(step, [])
    drawn = itertools.islice(candidates.draws(step.signature, target, 0), 2)
    answers = set()
    for choices in (candidates.defaults(step.signature, target), *drawn):
        library = candidates.build(step, target, candidates.carrier(choices))
        module = tvm.runtime.load_module(candidates.export(library))
        answers.add(tuple(problems.solve(checks, module, tvm.cpu())))
    (only,) = answers
    assert len(set(only)) == len(checks)


def test_cuda_candidates_give_the_default_answers(cuda):
    step, target = step_of(*KERNELS["transposed"]), target_of("cuda")
    tasks = problems.problems(step, [])
    figures = []
    for where, choices in [
        (targets.host(), {"run": 64}),
        (target, {"lanes": 4}),
        (target, {"threads": 64}),
    ]:
        library = worker.call("tests.tuning.faults:built", step, where, choices)
        module = tvm.runtime.load_module(candidates.export(library))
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
