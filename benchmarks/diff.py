"""The diff group: `ac.diff` on arrays, and the command line on checkpoints."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import akg_compare as ac
from benchmarks import gguf_diff, gptq_diff, peers, processes, timing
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
    others = {
        "assert_close on NumPy arrays, 16": partial(_small_assertion, np.asarray),
        "assert_close on torch tensors, 16": partial(_small_assertion, lambda tensor: tensor),
        "diff in bfloat16 with a baseline and a mask": _with_baseline,
        name: _checkpoints,
        gguf_diff.NAME: gguf_diff.row,
        gptq_diff.NAME: gptq_diff.row,
        f"{_count(settings):,} small tensors, table and HTML (CPU time)": _many_tensors,
    }
    for name, row in others.items():
        if settings.wants_row(name):
            announce(name)
            group.results.append(row(Result(name), settings))
    if any(result.name.startswith("akg-compare") for result in group.results):
        group.notes.append("The memory of the command line is the process's peak anonymous memory.")
    return group


def _small_assertion(convert: Callable[[Any], Any], result: Result, settings: Settings) -> Result:
    if find_spec("torch") is None:
        result.absent[ALLOCATING] = result.absent["torch"] = MISSING
        return result
    import torch

    expected, seconds = torch.rand(16), settings.seconds or 2.0
    pair = expected * (1 + 2e-7), expected
    calls = {
        ALLOCATING: partial(ac.assert_close, *map(convert, pair)),
        "torch": partial(torch.testing.assert_close, *pair),
    }
    for call in calls.values():
        call()
    samplers = {who: timing.bursts(call, seconds, timing.wall_clock) for who, call in calls.items()}
    result.times.update(timing.interleave(samplers, seconds, on_cpu=True))
    result.goals.append(Goal("x torch", result.speedup("torch"), 5.0))
    return result


def _with_baseline(result: Result, settings: Settings) -> Result:
    """The peer finds only the two ratios, in float32."""
    if find_spec("torch") is None:
        result.absent[ALLOCATING] = result.absent["torch"] = MISSING
        return result
    import torch

    rows, seconds = max(8, int(8192 * settings.scale)), settings.seconds or 2.0
    expected = torch.randn(rows, 4096, generator=torch.Generator().manual_seed(0))
    actual, baseline = (expected * 1.001).bfloat16(), expected.bfloat16()
    where = torch.arange(rows) % 8 > 0

    def ours() -> list[float]:
        report = ac.diff(actual, expected, baseline=baseline, where=where)
        return [report.error_ratio, report.max_abs / report.baseline_max_abs]

    def theirs() -> list[float]:
        own, usual = ((each - expected)[where].abs_() for each in (actual, baseline))
        return [(figure(own) / figure(usual)).item() for figure in (torch.norm, torch.max)]

    calls = {ALLOCATING: ours, "torch": theirs}
    if not np.allclose(ours(), theirs(), rtol=0.02):
        result.drop(ALLOCATING, FAILED, "wrong result")
        return result
    samplers = {who: timing.bursts(call, seconds, timing.wall_clock) for who, call in calls.items()}
    result.times.update(timing.interleave(samplers, seconds, on_cpu=True))
    result.goals.append(Goal("x torch", result.speedup("torch"), 3.0))
    return result


def _count(settings: Settings) -> int:
    return max(1, int(20_000 * settings.scale))


def _many_tensors(result: Result, settings: Settings) -> Result:
    """Every tensor differs, so that each has a line in the table and mismatches to locate."""
    from safetensors.numpy import save_file

    shape = (_count(settings), 16, 16)
    pair = draw([Array("float32", shape), Array("float32", shape, first_operand(noise=2e-6))])
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{name}.safetensors")) for name in ("actual", "expected")]
        for file, tensors in zip(files, pair, strict=True):
            save_file({f"layers.{n}.weight": each for n, each in enumerate(tensors)}, file)
        command = processes.command(
            processes.COMMAND_LINE, "diff", *files, "--html", f"{folder}/page.html"
        )

        def sample() -> list[float]:
            before = sum(os.times()[2:4])
            child = subprocess.run(command, env=processes.environment(), capture_output=True)
            if child.returncode > 1 or child.stdout.count(b"layers.") < shape[0] // 2:
                raise processes.ChildError("wrong result")
            return [sum(os.times()[2:4]) - before]

        processes.race(result, {ALLOCATING: sample}, settings.seconds or 4.0)
    result.goals.append(Goal("s", result.ours, 5.0, at_most=True))
    return result


def _checkpoints(result: Result, settings: Settings) -> Result:
    if find_spec("safetensors") is None:
        result.drop(NUMPY, MISSING, "this row needs the safetensors package")
        return result
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, f"{name}.safetensors")) for name in ("actual", "expected")]
        facts = _write_checkpoints(files, max(1, int(_FILE_BYTES * settings.scale / 4 / _TENSORS)))
        jobs = {ALLOCATING: (processes.COMMAND_LINE, "diff", *files), NUMPY: (_SCRIPT, *files)}
        seconds = settings.seconds or 4.0
        processes.race_jobs(result, jobs, lambda text: _check_report(text, facts), seconds)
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
