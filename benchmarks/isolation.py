"""A child process for calls that may crash or hang, which is replaced after one has."""

from __future__ import annotations

import multiprocessing
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

_EXIT_SECONDS = 10


class Child:
    """Starts at its first call. What it prints goes to stderr."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self._end(_EXIT_SECONDS)

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """Return the function's result, or raise ChildProcessError."""
        if not self._running:
            # A forked child could not use CUDA.
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            with theirs:
                (process := context.Process(target=_serve, args=(theirs,))).start()
            self._running = process, ours
        _, connection = self._running
        try:
            connection.send((function, arguments))
            has_answered = connection.poll(timeout)
            result, failure = connection.recv() if has_answered else (None, "a hang")
        except (EOFError, OSError):
            raise ChildProcessError(f"a crash with status {self._end(_EXIT_SECONDS)}") from None
        if failure:
            self._end(0)
            raise ChildProcessError(failure)
        return result

    def _end(self, patience: float) -> int | None:
        if not self._running:
            return None
        (process, connection), self._running = self._running, None
        connection.close()
        process.join(patience)
        process.kill()
        process.join()
        return process.exitcode


def _serve(connection: Connection) -> None:
    os.dup2(2, 1)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((function(*arguments), ""))
        except Exception as error:
            traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {error}".partition("\n")[0]))
