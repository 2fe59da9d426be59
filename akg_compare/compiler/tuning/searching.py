"""What tuning a call and tuning a machine share, in the caller's process."""

import contextlib
import dataclasses
import importlib.util
import math
import numbers
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from akg_compare import versions
from akg_compare.errors import OptionError, TargetError
from akg_compare.frontend.dispatch.function import forget_plans
from akg_compare.ir.shapes.dims import is_integer
from akg_compare.progress import progress_bar
from akg_compare.runtime import cache, driver, records, settings, targets

DEFAULT_TRIALS = 64
MAX_TRIALS = 100_000


@dataclasses.dataclass(frozen=True)
class TuneResult:
    """What a search found. With several passes, times are sums and choices are numbered by pass."""

    default_seconds: float
    best_seconds: float
    default_choices: dict[str, int]
    best_choices: dict[str, int]
    trials: int
    failures: int
    """Trials that crashed, hung or gave a wrong answer."""
    records: tuple[Path, ...]
    """The files written. None is, when the default schedule stays the best."""

    @property
    def speedup(self) -> float:
        """The measured gain over the default schedule; 1.0 if no gain was confirmed."""
        return self.default_seconds / self.best_seconds


def budget(trials: Any, seconds: Any, seed: Any) -> tuple[int, float]:
    if trials is not None and not (is_integer(trials) and 1 <= trials <= MAX_TRIALS):
        raise OptionError(f"trials is {trials!r}; give a whole number from 1 to {MAX_TRIALS}")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise OptionError(f"seconds is {seconds!r}; give a positive number")
    if not is_integer(seed):
        raise OptionError(f"seed is {seed!r}; give a whole number")
    return int(trials or (MAX_TRIALS if seconds else DEFAULT_TRIALS)), float(seconds or math.inf)


def check_here(machine: targets.Target) -> None:
    targets.check_runnable(machine, f"a kernel for {machine.name}")
    if machine.kind == "cuda" and (present := driver.target_of(0)) != machine:
        raise TargetError(
            f"target is {machine.name}, but this GPU is {present.name}; tune for that, "
            "or through a tracker"
        )


@contextlib.contextmanager
def searcher(description: str, total: int) -> Iterator[Callable[..., Any]]:
    """Yield what calls a "module:function" of this folder in a worker, and shows its progress."""
    missing = [n for n in ("cloudpickle", "psutil", "tornado") if not importlib.util.find_spec(n)]
    if versions.installed("apache-tvm-ffi") not in ("", versions.TUNERS_FFI):
        missing.append(f"apache-tvm-ffi {versions.TUNERS_FFI}")
    if missing:
        raise TargetError(
            f'tuning needs {missing[0]}; run `pip install ".[tune]"` in a checkout of akg-compare'
        )
    # Before the search, so that a folder which cannot be made loses nothing.
    settings.tuning_folder().mkdir(parents=True, exist_ok=True)

    # A worker of its own, so that other threads can go on compiling.
    with (
        progress_bar(description, total) as advance,
        contextlib.closing(cache.compiler().Worker()) as worker,
    ):
        yield lambda name, *request: worker.call(
            f"akg_compare.compiler.tuning.{name}", request, advance
        )


def store(record: records.Record) -> Path:
    """Write a record, and have this process's next calls use it."""
    path = records.store(record)
    forget_plans()
    return path
