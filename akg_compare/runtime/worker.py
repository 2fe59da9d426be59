"""The process that holds TVM, so that its memory, its imports and its crashes are not the caller's.

It is a plain child, not one of `multiprocessing`, which would run the user's script again and
which a daemonic process may not use. Another of the same kind holds libhdf5.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import multiprocessing.connection
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from akg_compare.errors import Error, TargetError
from akg_compare.forks import no_fork
from akg_compare.runtime import source
from akg_compare.runtime.storage import memory_file

IDLE_SECONDS = 60.0

# It takes this same package, but imports only the public names that it is sent. TVM would spend
# seconds on importing torch and ml_dtypes, which it has no use for here.
_START = """
import contextlib, importlib, sys, types
package = sys.modules["akg_compare"] = types.ModuleType("akg_compare")
idle, folder, *sys.path = sys.argv[1:]
package.__path__, sys.modules["torch"], sys.modules["ml_dtypes"] = [folder], None, None
package.__getattr__ = importlib.import_module("akg_compare.stored").find
with contextlib.suppress(Exception):
    import {}
del sys.modules["ml_dtypes"]
from akg_compare.runtime.worker import serve
serve(float(idle))
"""

_turn = threading.RLock()
_idle: dict[str, Worker] = {}
_started: weakref.WeakSet[Worker] = weakref.WeakSet()


class CrashError(TargetError):
    """The worker has ended. `status` is that of its process."""

    status = 0


class NotTakenError(CrashError):
    """The worker had ended before it took the request."""


def call(function: str, *arguments: object, library: str = "tvm") -> Any:
    """Return `function(*arguments)` from the library's shared worker. It is "module:name"."""
    with _turn:
        worker = _idle.pop(library, None) or Worker(library)
        try:
            with contextlib.suppress(NotTakenError):
                return worker.call(function, arguments)
            worker = Worker(library)
            return worker.call(function, arguments)
        finally:
            _idle[library] = worker


def turn() -> threading.RLock:
    """Return the lock that `call` holds."""
    return _turn


class Worker:
    """One such process. It ends when it is closed, is idle for long, or loses its parent."""

    def __init__(self, library: str = "tvm") -> None:
        python = Path(sys.executable or "")
        if not python.name.startswith("python"):  # A server that embeds Python names itself.
            python = Path(sys.exec_prefix, "bin", f"python3.{sys.version_info.minor}")
        paths = [str(Path(__file__).parents[1])]
        for path in (each for each in sys.path if isinstance(each, str)):
            with contextlib.suppress(FileNotFoundError):  # The current folder has been deleted.
                paths.append(os.path.abspath(path))
        self._scratch, self._is_abandoned = "", False
        try:
            with no_fork:
                self._connection, theirs = multiprocessing.connection.Pipe()
                self._log, watched, lifeline = memory_file(), *os.pipe()
                self._ends = contextlib.ExitStack()
                for descriptor in (self._log, watched, lifeline):
                    self._ends.enter_context(open(descriptor, "rb", buffering=0))  # noqa: SIM115
                self._ends.enter_context(self._connection)
                with theirs:
                    self._process = subprocess.Popen(
                        [python, "-P", "-c", _START.format(library), str(IDLE_SECONDS), *paths],
                        stdin=theirs.fileno(),
                        stdout=self._log,
                        stderr=self._log,
                        pass_fds=[watched],
                        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                        start_new_session=True,
                    )
                # However this process ends, the system then kills the worker and its children.
                fcntl.fcntl(watched, fcntl.F_SETOWN, -self._process.pid)
                fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
                _started.add(self)
        except OSError as error:
            fix = "check the limits that `ulimit -a` shows"
            raise TargetError(f"the compiler's process could not start: {error}; {fix}") from None
        # Without this, one that ends when idle would be a zombie until the next request.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._process.wait, name="akg-compare", daemon=True).start()

    def call(
        self,
        function: str,
        arguments: tuple[object, ...],
        hear: Callable[[int], None] | None = None,
    ) -> Any:
        """Return the function's result. With `hear`, its last argument sends that progress."""
        kind = None
        with contextlib.suppress(OSError), no_fork:
            # Made here, so that it is removed after a crash too.
            self._scratch = tempfile.mkdtemp(prefix="akg-compare-")
        environment = os.environ | ({"TMPDIR": self._scratch} if self._scratch else {})
        try:
            self._send((function, arguments, environment, hear is not None, source.as_first_seen()))
            while kind not in ("result", "error"):
                kind, content = self._connection.recv()
                if hear and kind == "progress":
                    hear(content)
        except BaseException as error:
            # Any other error is the user's, such as a TimeoutError from a signal's handler.
            if type(error) in (EOFError, OSError) or isinstance(error, ConnectionError):
                raise self._ended(CrashError if kind else NotTakenError) from None
            self.close()
            raise
        finally:
            self._remove_scratch()
        if kind == "error":
            raise content
        return content

    def close(self) -> None:
        self._ends.close()
        self._process.kill()
        self._process.wait()
        self._remove_scratch()

    def _send(self, request: object) -> None:
        """Write to a worker that may have ended, in a program that may not ignore SIGPIPE."""
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            self._connection.send(request)
        finally:
            signal.sigtimedwait([signal.SIGPIPE], 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _remove_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch = ""

    def _ended(self, kind: type[CrashError]) -> BaseException:
        if self._is_abandoned:
            # This ends a daemon thread without a traceback.
            return SystemExit()
        written = b""
        if not self._connection.closed:
            written = os.pread(self._log, 500, max(os.fstat(self._log).st_size - 500, 0))
        self.close()
        status, said = self._process.returncode, written.decode(errors="replace").strip()
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        error = kind(
            f"the compiler's process ended ({cause}){said and ': ' + said.splitlines()[-1]}; check "
            "that there is free memory and room in TMPDIR, and call again"
        )
        error.status = status
        return error


def serve(idle_seconds: float) -> None:
    """Answer requests, in the worker."""
    connection = multiprocessing.connection.Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # Each state of the package's files at which this process may have imported some.
    seen, modules = {source.on_disk()}, 0
    while connection.poll(idle_seconds):
        function, arguments, environment, reports, callers = connection.recv()
        connection.send(("taken", None))
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        with contextlib.suppress(OSError):
            os.chdir(f"/proc/{os.getppid()}/cwd")
        progress = [lambda amount: connection.send(("progress", amount))] * reports
        try:
            reply = "result", pkgutil.resolve_name(function)(*arguments, *progress)
        except Exception as error:
            reply = "error", _explained(error)
        if modules != (modules := len(sys.modules)):
            seen.add(source.on_disk())
        if seen != {callers}:
            cause = "the files of akg-compare have changed since this process started"
            connection.send(("error", TargetError(f"{cause}; restart it")))
            break
        connection.send(reply)
    os._exit(0)


def _explained(error: Exception) -> Error:
    """Return an error that the caller can unpickle without importing TVM."""
    if isinstance(error, Error):
        return error
    if isinstance(error, ModuleNotFoundError):
        return TargetError(
            f"this call needs the compiler, and {error.name!r} is not installed; "
            "run `pip install .` in a checkout of akg-compare"
        )
    advice = "check that TMPDIR has room" if isinstance(error, OSError) else "please report this"
    failure = TargetError(f"the compiler failed with {type(error).__name__}: {error}; {advice}")
    failure.add_note("".join(traceback.format_tb(error.__traceback__)))
    return failure


@atexit.register
def _close_all() -> None:
    # The lock waits for one that a daemon thread is starting.
    with no_fork:
        started = list(_started)
    for worker in started:
        worker._is_abandoned = True
        worker.close()
    _idle.clear()


def _forget_the_parents() -> None:
    global _turn
    for worker in list(_started):
        worker._process.returncode = 0
        worker._ends.close()
    _turn = threading.RLock()
    _idle.clear()
    _started.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
