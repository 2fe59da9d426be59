"""Proposes a kernel's choices with MetaSchedule's evolutionary search, and a cost model."""

import logging
import math
import random
from collections.abc import Mapping, Sequence

import numpy as np
import tvm
from tvm import s_tir, te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from akg_compare.compiler import pipeline
from akg_compare.ir.plan.steps import Signature
from akg_compare.runtime.targets import Target
from akg_compare.schedules.choices import Choices

# How unlike two schedules are for each choice in which they differ: at all, and from end to end.
_FOR_ANY_CHANGE, _FOR_THE_RANGE = 0.1, 0.4
# The share of the times' variance that is put down to noise, and the weight of what is unknown.
_NOISE, _EXPLORATION = 0.05, 1.0
# The most trials that it remembers, since its time is cubic in them.
_MOST_TRIALS = 512
Chosen = dict[str, int]

_PREFIX = "akg.choice."
_POPULATION, _GENERATIONS = 64, 3
# A search that proposes nothing new so many times in a row has covered its space.
_MOST_EMPTY_BATCHES = 5


class CostModel:
    """Predicts a schedule's time from its choices: a Gaussian process, which suits few trials."""

    def __init__(self, offered: Mapping[str, Sequence[int]]) -> None:
        self._offered = offered
        self._trials: list[tuple[float, list[float]]] = []

    def learn(self, chosen: Mapping[str, int], seconds: float) -> None:
        self._trials = sorted([*self._trials, (seconds, self._place(chosen))])[:_MOST_TRIALS]

    def scores(self, candidates: Sequence[Mapping[str, int]]) -> np.ndarray:
        """Return a positive score for each: high if it may well be fast."""
        if not self._trials or self._trials[0][0] == math.inf:
            return np.ones(len(candidates))
        seconds, known = map(np.array, zip(*self._trials, strict=True))
        # How bad the bad ones are says little of where the best is.
        costs = np.log(np.minimum(seconds / seconds[0], 2))
        costs = (costs - costs.mean()) / (costs.std() or 1)
        inverse = np.linalg.inv(_covariance(known, known) + _NOISE * np.eye(len(known)))
        near = _covariance(np.array([self._place(each) for each in candidates]), known)
        deviation = np.sqrt(np.maximum(1 - ((near @ inverse) * near).sum(1), 0))
        return np.exp(_EXPLORATION * deviation - near @ inverse @ costs)

    def _place(self, chosen: Mapping[str, int]) -> list[float]:
        return [v.index(chosen[name]) / max(len(v) - 1, 1) for name, v in self._offered.items()]


def _covariance(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    gaps = abs(some[:, None] - others)
    return np.exp(-(_FOR_ANY_CHANGE * (gaps > 0) + _FOR_THE_RANGE * gaps).sum(-1))


def default_choices(signature: Signature, target: Target) -> Choices:
    """Return the choices that the default schedule takes, and those that it offers."""
    pipeline.run(signature, pipeline.Options(target, choices := Choices({}, target)), "schedule")
    return choices


class _Sampled(Choices):
    """Draws each choice, and notes it in a module: MetaSchedule refuses our symbolic sizes."""

    def __init__(self, sch: s_tir.Schedule, target: Target) -> None:
        super().__init__({}, target)
        self._sch = sch
        self.samples: dict[str, s_tir.schedule.Instruction] = {}

    def pick(self, name: str, default: int, offered: Sequence[int]) -> int:
        # Most good schedules are a few changes from the default.
        odds = [len(offered) if each == default else 1 for each in offered]
        value = self._sch.sample_categorical(list(offered), [each / sum(odds) for each in odds])
        self.samples[name] = self._sch.trace.insts[-1]
        self._sch.annotate(self._sch.get_sblock("root"), _PREFIX + name, value)
        return int(self._sch.get(value))


def _noted(module: tvm.IRModule) -> Chosen:
    notes = module["main"].body.block.annotations.items()
    return {str(key).removeprefix(_PREFIX): int(value) for key, value in notes}


@derived_object
class _OneChoice(meta_schedule.mutator.PyMutator):  # type: ignore[misc]
    """Changes one choice, most often to a neighbouring value. No stock mutator changes any."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng

    def _initialize_with_tune_context(self, context: object) -> None: ...

    def clone(self) -> object:
        return _OneChoice(self.rng)

    def apply(self, trace: s_tir.schedule.Trace, _: object) -> s_tir.schedule.Trace:
        samples = [each for each in trace.insts if each.kind.name == "SampleCategorical"]
        sample = self.rng.choice(samples)
        now, places = int(trace.get_decision(sample)), range(len(sample.attrs[0]))
        odds = [1 / abs(place - now) if place != now else 1e-9 for place in places]
        return trace.with_decision(sample, self.rng.choices(places, odds)[0], remove_postproc=True)


@derived_object
class _Scores(meta_schedule.cost_model.PyCostModel):  # type: ignore[misc]
    """The stock features are of loops and buffers, and would not see most of our choices."""

    def __init__(self, model: CostModel) -> None:
        self.model = model

    def predict(
        self, context: object, candidates: Sequence[meta_schedule.MeasureCandidate]
    ) -> np.ndarray:
        return self.model.scores([_noted(each.sch.mod) for each in candidates])


class Evolution:
    """`propose` gives choices that it has not been told of; `tell` gives it their times."""

    def __init__(self, signature: Signature, target: Target, seed: int) -> None:
        self._module = tvm.IRModule({"main": te.create_prim_func([te.compute((1,), lambda i: i)])})
        sch = s_tir.Schedule(self._module, seed=1)
        choices = _Sampled(sch, target)
        pipeline.run(signature, pipeline.Options(target, choices), "schedule")
        self._trace, self._choices = sch.trace, choices
        self.model = CostModel(choices.offered)
        self._told: list[Chosen] = []
        self._database = meta_schedule.database.MemoryDatabase()
        mutators = {_OneChoice(random.Random(seed)): 1.0}
        space = meta_schedule.space_generator.ScheduleFn(lambda each: each, [], [], mutators)
        strategy = meta_schedule.search_strategy.EvolutionarySearch(
            population_size=_POPULATION,
            init_min_unmeasured=_POPULATION // 2,
            genetic_num_iters=_GENERATIONS,
            eps_greedy=0,
        )
        # TuneContext() spends half a minute importing tensor intrinsics, which we do not use.
        make = tvm.get_global_func("s_tir.meta_schedule.TuneContext")
        log = meta_schedule.logging.get_logging_func(logging.getLogger(__name__))
        state, llvm = seed % (2**31 - 2) + 1, tvm.target.Target("llvm")
        # One thread, so that a seed and the same times repeat a search.
        self._context = make(self._module, llvm, space, strategy, "kernel", 1, state, log)
        tvm.get_global_func("s_tir.meta_schedule.TuneContextInitialize")(self._context)
        self._scores, self._space = _Scores(self.model), sch

    def propose(self, count: int) -> list[Chosen]:
        """Return up to `count` choices. There are none when the space is covered."""
        self._context.pre_tuning(
            2**30, count + len(self._told), [self._space], self._database, self._scores
        )
        try:
            for _ in range(_MOST_EMPTY_BATCHES):
                found = self._context.generate_measure_candidates() or ()
                new = [c for c in (_noted(each.sch.mod) for each in found) if c not in self._told]
                if new:
                    return new[:count]
            return []
        finally:
            self._context.post_tuning()

    def tell(self, chosen: Chosen, seconds: float) -> None:
        """A candidate that failed takes an infinite time."""
        self._told.append(chosen)
        self.model.learn(chosen, seconds)
        if seconds == math.inf:
            return
        trace = self._trace
        for name, sample in self._choices.samples.items():
            trace = trace.with_decision(
                sample, self._choices.offered[name].index(chosen[name]), True
            )
        workload = self._database.commit_workload(self._module)
        record = meta_schedule.database.TuningRecord(trace, workload, [seconds])
        self._database.commit_tuning_record(record)
