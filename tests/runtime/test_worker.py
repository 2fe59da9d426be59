"""The process that compiles: where it starts from, how it fails, and that it never lingers."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time

import numpy as np
import psutil
import pytest

import akg_compare as ac
from akg_compare.cli import main
from akg_compare.runtime import cache, source, worker
from tests import processes
from tests.oracle import assert_same
from tests.processes import PATIENCE, in_fork, output_of, run_python, start_python

X = np.arange(5, dtype="float32")
PRELUDE = "import os, sys, numpy as np, akg_compare as ac\nx = np.arange(5, dtype='float32')\n"
pytestmark = pytest.mark.usefixtures("own_home")


def script(code):
    return PRELUDE + textwrap.dedent(code)


def check():
    assert_same(ac.less(X, 2), X < 2)


def shared_worker():
    return worker.call("os:getpid")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_script_with_no_main_guard_runs_once_and_imports_no_compiler(tmp_path):
    code = """
        print("started")
        ac.compile(ac.less, ac.Spec(("n",), "int8"), 0).source("asm")
        print(ac.less(x, 2).sum(), ac.diff(x, -x).unequal, ac.less(ac.dim("n"), ac.dim("n") + 1))
        print([name for name in sys.modules if name.startswith(("tvm", "torch"))])
        from akg_compare.runtime import worker
        print(worker.call("os:getpid"), worker.call("sys:modules.get", "torch"))
    """
    (tmp_path / "script.py").write_text(script(code))
    command = [sys.executable, "-W", "default", tmp_path / "script.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    *words, pid, torch = done.stdout.split()
    assert (words, torch, done.stderr) == (["started", "2", "4", "True", "[]"], "None", "")
    assert not psutil.pid_exists(int(pid))


def test_it_starts_from_a_notebook():
    manager = pytest.importorskip("jupyter_client.manager")
    printed = []
    with manager.run_kernel(kernel_name="python3") as client:
        client.execute_interactive(
            script("print(ac.less(x, 2).sum())"),
            output_hook=lambda message: printed.append(message["content"].get("text", "")),
            timeout=PATIENCE,
        )
    assert "".join(printed) == "2\n"


def count_first(rows):
    return int(ac.count(rows[0]))


def test_it_starts_from_a_daemonic_data_loader_worker():
    data = pytest.importorskip("torch.utils.data")
    loader = data.DataLoader([X], num_workers=1, collate_fn=count_first)
    assert list(loader) == [4]


def test_it_starts_from_a_dask_worker():
    distributed = pytest.importorskip("distributed")
    with distributed.Client(n_workers=1, dashboard_address=None, host="127.0.0.1") as client:
        assert client.submit(ac.count, X).result(PATIENCE) == 4


@pytest.mark.parametrize(
    ("request_", "cause"), [(["os:abort"], "Aborted"), (["os:_exit", 1], "status 1")]
)
def test_a_crash_is_an_error_and_the_next_call_works(request_, cause):
    with pytest.raises(ac.TargetError, match=f"process ended .{cause}"):
        worker.call(*request_)
    check()


def test_a_worker_that_was_killed_while_idle_is_replaced():
    process = psutil.Process(shared_worker())
    process.kill()
    wait_until(lambda: has_ended(process))
    check()


def test_a_program_that_dies_of_sigpipe_outlives_its_worker():
    def child():
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        test_a_worker_that_was_killed_while_idle_is_replaced()

    assert in_fork(child) == 0


def test_the_users_own_timeout_gets_through():
    def time_out(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, time_out)
    try:
        shared_worker()
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(TimeoutError):
            worker.call("time:sleep", PATIENCE)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_deleted_current_folder_and_an_odd_path(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := tempfile.mkdtemp(dir=tmp_path))
    os.rmdir(folder)
    monkeypatch.setattr(sys, "path", ["", None, *sys.path])
    with contextlib.closing(worker.Worker()) as own:
        assert own.call("builtins:abs", (-1,)) == 1


def test_nothing_is_compiled_from_files_that_changed_under_the_process(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(source, "as_first_seen", lambda: "an earlier state")
        with pytest.raises(ac.TargetError, match="have changed since this process started"):
            check()
    assert not cache.entries()
    check()


def test_with_no_descriptor_left_a_call_is_an_error_and_the_next_works():
    code = """
        import contextlib, resource
        from akg_compare.runtime import loading, source

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        held = []
        with contextlib.suppress(OSError):
            while True:
                held.append(os.dup(1))
        for step in (source.as_first_seen, lambda: loading.Library(b"")):
            try:
                step()
            except ac.TargetError as error:
                print("Too many open files" in str(error), "ulimit" in str(error))
        for each in held:
            os.close(each)
        print(ac.less(x, 2).sum())
    """
    assert run_python(script(code)) == "True True\nTrue True\n2"


def test_a_full_disk_is_an_error_and_not_a_difference(tmp_path, capsys):
    np.save(tmp_path / "x.npy", X)
    # With no room for a file, LLVM ends its process with status 1, as on a full disk.
    psutil.Process(shared_worker()).rlimit(psutil.RLIMIT_FSIZE, (100, 100))
    assert main(["diff", *[str(tmp_path / "x.npy")] * 2]) == 2
    assert "TMPDIR" in capsys.readouterr().err
    check()


@pytest.mark.parametrize(
    ("name", "value"), [("TMPDIR", "/proc/none"), ("CC", " "), ("HOME", "/proc/none")]
)
def test_a_setting_that_is_of_no_use_is_passed_over(name, value, monkeypatch):
    if name == "HOME":
        for variable in ("AKG_COMPARE_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
            monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv(name, value)
    check()


def test_with_no_home_folder_calls_work_and_the_cache_command_says_so(monkeypatch, capsys):
    def no_user(_):
        raise KeyError

    for variable in ("AKG_COMPARE_HOME", "HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", no_user)
    check()
    assert main(["cache", "info"]) == 2
    assert "set AKG_COMPARE_HOME" in capsys.readouterr().err


def test_a_compiler_setting_that_cannot_be_read(monkeypatch):
    monkeypatch.setenv("CC", "'cc")
    with pytest.raises(ac.OptionError, match="CC is"):
        check()


def test_ctrl_c_during_the_first_call_and_then_the_same_call():
    code = """
        import signal, threading, time, psutil

        def interrupt():
            while not psutil.Process().children():
                time.sleep(0.001)
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)

        # A shell's background job starts with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            ac.less(x, 2)
        except KeyboardInterrupt:
            print("interrupted", psutil.Process().children())
        print(ac.less(x, 2).sum())
    """
    assert run_python(script(code)) == "interrupted []\n2"


def test_exit_while_a_daemon_thread_compiles():
    code = """
        import threading, time, psutil
        threading.Thread(target=ac.less, args=(x, 2), daemon=True).start()
        while not (children := psutil.Process().children()):
            time.sleep(0.001)
        print(children[0].pid)
    """
    process = start_python(script(code))
    output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors) == (0, "")
    assert not psutil.pid_exists(int(output))


def test_a_busy_worker_ends_with_a_parent_that_is_killed():
    code = """
        from akg_compare.runtime import worker
        print(worker.call("os:getpid"), flush=True)
        worker.call("os:system", "sleep 600")
    """
    parent = start_python(script(code))
    child = psutil.Process(int(parent.stdout.readline()))
    wait_until(child.children)
    family = [child, *child.children(recursive=True)]
    parent.kill()
    output_of(parent, -signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, family)))


def test_an_idle_worker_ends(monkeypatch):
    monkeypatch.setattr(worker, "IDLE_SECONDS", 0.2)
    with contextlib.closing(worker.Worker()) as own:
        pid = own.call("os:getpid", ())
        wait_until(lambda: not psutil.pid_exists(pid))


def test_a_fork_during_another_threads_compile(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    before, is_asking = shared_worker(), threading.Event()

    def ask():
        with worker.turn():
            is_asking.set()
            return worker.call("pathlib:Path.read_text", pipe)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        is_asking.wait(PATIENCE)
        status = in_fork(check)
        pipe.write_text("done")
        assert (status, asking.result()) == (0, "done")
    processes.forget_kernels()
    check()
    assert shared_worker() == before
