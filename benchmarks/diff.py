"""The diff group: `ac.diff` on arrays, and the command line on checkpoints."""

from __future__ import annotations

import json
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

from benchmarks import memory, peers, processes
from benchmarks.checks import DiffFacts
from benchmarks.contest import announce
from benchmarks.operands import Array, draw, first_operand
from benchmarks.results import (
    ALLOCATING,
    FAILED,
    MISSING,
    NUMPY,
    Goal,
    Group,
    Result,
    Settings,
    ratio,
)
from benchmarks.rows import DIFFS
from benchmarks.throughput import against_limit, select

_FILE_BYTES = 250_000_000
_TENSORS = 25
_RTOL, _ATOL = 1.3e-6, 1e-5
_COMMAND_LINE = "import sys; from akg_compare.cli import main; sys.exit(main())"
_SCRIPT = f"""
import sys
import numpy as np
from safetensors.numpy import load_file
actual, expected = map(load_file, sys.argv[1:])
for name in expected:
    np.testing.assert_allclose(actual[name], expected[name], rtol={_RTOL}, atol={_ATOL})
"""


def run(settings: Settings) -> Group:
    contenders = peers.chosen(settings, "torch")
    group = Group("diff", list(contenders), [])
    for row in select(DIFFS, settings):
        result = against_limit(row, contenders, settings, with_memory=True)
        if len({array.dtype for array in row.arrays}) == 1:
            result.goals += [Goal(f"x {name}", result.speedup(name), 30.0) for name in contenders]
        group.results.append(result)
    name = f"akg-compare diff, two {_FILE_BYTES * settings.scale / 1e6:g} MB safetensors files"
    if settings.wants_row(name):
        group.results.append(_checkpoints(Result(name), settings))
        group.notes.append("The memory of the command line is the process's peak anonymous memory.")
    return group


def _checkpoints(result: Result, settings: Settings) -> Result:
    announce(result.name)
    if find_spec("safetensors") is None:
        result.drop(NUMPY, MISSING, "this row needs the safetensors package")
        return result
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{name}.safetensors")) for name in ("actual", "expected")]
        facts = _write_checkpoints(files, max(1, int(_FILE_BYTES * settings.scale / 4 / _TENSORS)))
        jobs = {ALLOCATING: (_COMMAND_LINE, "diff", *files), NUMPY: (_SCRIPT, *files)}
        samplers = {name: lambda job=job: [processes.run(*job)[0]] for name, job in jobs.items()}
        try:
            _check_report(processes.run(*jobs[ALLOCATING], "--json")[1], facts)
        except processes.ChildError as error:
            result.drop(ALLOCATING, FAILED, error)
            del samplers[ALLOCATING]
        processes.race(result, samplers, settings.seconds or 4.0)
        for name in result.times:
            command = processes.command(*jobs[name])
            if peak := memory.peak_anonymous_bytes(command, processes.environment()):
                result.extra_bytes[name] = peak
    result.goals += [
        Goal("x NumPy", result.speedup(NUMPY), 5.0),
        Goal("MB anonymous", ratio(result.extra_bytes.get(ALLOCATING), 1e6), 150.0, at_most=True),
    ]
    return result


def _write_checkpoints(files: list[str], size: int) -> dict[str, DiffFacts]:
    from safetensors.numpy import save_file

    shape = (_TENSORS, size)
    pair = draw([Array("float32", shape), Array("float32", shape, first_operand(noise=5e-7))])
    names = [f"layer{index}.weight" for index in range(_TENSORS)]
    for file, tensors in zip(files, pair, strict=True):
        save_file(dict(zip(names, tensors, strict=True)), file)
    # Writing back in the background would disturb the timing.
    for file in files:
        with open(file, "rb") as written:
            os.fsync(written.fileno())
    return {
        name: DiffFacts.of(actual, expected, _RTOL, _ATOL)
        for name, actual, expected in zip(names, *pair, strict=True)
    }


def _check_report(printed: str, facts: dict[str, DiffFacts]) -> None:
    reports = {entry["name"]: SimpleNamespace(**entry) for entry in json.loads(printed)["tensors"]}
    if reports.keys() != facts.keys() or not all(facts[n].agree_with(reports[n]) for n in facts):
        raise processes.ChildError("wrong result")
