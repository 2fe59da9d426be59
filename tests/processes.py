"""Runs code where a crash, a hang or a change of settings cannot reach the other tests."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from akg_compare.frontend.dispatch.function import forget_plans
from akg_compare.runtime import _native, kernels

# Only a hang comes near this.
PATIENCE = 180
ROOT = Path(__file__).parents[1]


def forget_kernels():
    """Leaves only what a new process would find: the entries on disk."""
    forget_plans()
    kernels._loaded.cache_clear()


def in_fork(function):
    """Returns the exit status of a forked child that calls `function`: 0, 1 or minus a signal."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(PATIENCE)
    child.kill()
    child.join()
    return child.exitcode


def start_python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process, status=0):
    with process:
        try:
            output, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode == status, errors
    return output.strip()


def run_python(code, **environment):
    """Returns what a new interpreter prints. It shares this one's kernel cache by default."""
    return output_of(start_python(code, **environment))


@contextlib.contextmanager
def threads(count):
    """Runs kernels on this many threads, however many cores there are."""
    _native.set_threads(count)
    try:
        yield
    finally:
        _native.set_threads(0)
