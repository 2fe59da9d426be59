"""Keeps memory alive until the GPU has finished with it, without making the caller wait."""

import atexit
import collections
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from akg_compare.runtime import driver

# A host that runs this far ahead of a stream waits for its oldest call. The latest ones are never
# waited for, however large, so the GPU has work meanwhile.
MOST_CALLS, MOST_BYTES, FEWEST_CALLS = 1024, 2 << 30, 2
# Seconds between the watcher's polls: while kernels are under way, and while only graphs are.
_SOON, _LATER = 0.005, 0.5


class _Call(NamedTuple):
    done: driver.Event
    owners: object
    # The bytes of the calls before it on its stream, since that was last idle.
    bytes_before: int
    size: int


class _Held:
    """One process's holds. A thread watches them while there are any."""

    def __init__(self) -> None:
        # Reentrant, since the garbage collector may free a result at any point.
        self.lock = threading.RLock()
        self.calls: dict[tuple[int, int], collections.deque[_Call]] = {}
        # By capture, or by address: what says that the hold is over, and what it keeps.
        self.lasting: dict[object, tuple[Callable[[], bool], list[object]]] = {}
        self.watcher: threading.Thread | None = None
        self.wake, self.is_idle, self.is_closing = threading.Event(), False, False


_held = _Held()
_of_parents: list[_Held] = []


def until_done(queue: driver.Queue, owners: object, size: int) -> driver.Event:
    """Keep `owners`, which hold `size` bytes, until the stream has passed this point."""
    done, key = queue.mark(), (queue.device, queue.stream)
    with _held.lock:
        calls = _held.calls.setdefault(key, collections.deque())
        before = calls[-1].bytes_before + calls[-1].size if calls else 0
        calls.append(_Call(done, owners, before, size))
    while oldest := _release_done(key):
        oldest.wait()
    _watch()
    return done


def while_graph_lives(queue: driver.Queue, owners: object) -> None:
    """Keep `owners` until the graph that the stream is being captured into can run no more."""
    if not (capture := queue.capture()):
        return
    with _held.lock:
        if (key := ("graph", capture)) not in _held.lasting:
            _held.lasting[key] = queue.follow_graph(), []
        _held.lasting[key][1].append(owners)
    _watch()


def free(device: int, address: int) -> None:
    """Free memory after what is in the default stream, as soon as no capture forbids that."""
    if not driver.release(device, address):
        with _held.lock:
            _held.lasting["memory", address] = lambda: driver.release(device, address), []
        _watch()


def release(wait: bool = False) -> None:
    """Release all that the GPU has finished with, after waiting for its streams if asked."""
    with _held.lock:
        streams = [(key, calls[-1].done) for key, calls in list(_held.calls.items())]
    for key, latest in streams:
        if wait:
            latest.wait()
        _release_done(key)
    with _held.lock:
        over = [key for key, (is_over, _) in list(_held.lasting.items()) if is_over()]
        ended: list[object] = [_held.lasting.pop(key) for key in over]
    _drop(ended)


def _release_done(key: tuple[int, int]) -> driver.Event | None:
    """Returns the oldest call's event if the stream still holds too much."""
    ended: list[object] = []
    oldest = None
    with _held.lock:
        calls = _held.calls.get(key)
        while calls and calls[0].done.has_passed():
            ended.append(calls.popleft())
        if not calls:
            _held.calls.pop(key, None)
        elif len(calls) > FEWEST_CALLS:
            size = calls[-1].bytes_before + calls[-1].size - calls[0].bytes_before
            oldest = calls[0].done if len(calls) > MOST_CALLS or size > MOST_BYTES else None
    _drop(ended)
    return oldest


def _drop(ended: list[object]) -> None:
    """A library's deleter may take its own locks, and may free in a way that ends a capture."""
    if ended:
        with driver.beside_captures():
            ended.clear()


def _watch() -> None:
    with _held.lock:
        if _held.is_closing or not (_held.calls or _held.lasting):
            return
        if _held.watcher is None:
            _held.watcher = watcher = threading.Thread(target=_poll, name="akg-holds", daemon=True)
            try:
                watcher.start()
            except RuntimeError:
                # With no thread to be had, later calls do the releasing.
                _held.watcher = None
        elif _held.is_idle and _held.calls:
            _held.wake.set()


def _poll() -> None:
    while True:
        with _held.lock:
            if _held.is_closing or not (_held.calls or _held.lasting):
                _held.watcher = None
                return
            _held.is_idle = not _held.calls
            _held.wake.clear()
        _held.wake.wait(_LATER if _held.is_idle else _SOON)
        release()


@atexit.register
def _close() -> None:
    """The driver must not be shut down under the watcher."""
    with _held.lock:
        _held.is_closing = True
        _held.wake.set()
    if (watcher := _held.watcher) and watcher.is_alive():
        watcher.join()


def _forget() -> None:
    """A child cannot use CUDA, so it must not run the deleters either."""
    global _held
    _of_parents.append(_held)
    _held = _Held()


os.register_at_fork(after_in_child=_forget)
