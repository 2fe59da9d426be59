"""Streams and graphs through the driver's own functions, on a GPU or on the emulator."""

import contextlib
import ctypes
import gc
import time

from akg_compare.runtime import holding
from tests import backends, processes

Pointer = ctypes.c_void_p
_GLOBAL_MODE = 0


def call(name, *arguments):
    """Calls the driver in the first GPU's primary context."""
    backends.Cuda()
    library, context = ctypes.CDLL("libcuda.so.1"), Pointer()
    assert not library.cuInit(0)
    assert not library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    library.cuCtxPushCurrent_v2(context)
    status = getattr(library, name)(*arguments)
    library.cuCtxPopCurrent_v2(ctypes.byref(context))
    assert not status, f"{name} gave CUresult {status}"


def made_by(name, *arguments):
    call(name, ctypes.byref(handle := Pointer()), *arguments)
    return handle


def new_stream(is_blocking=False):
    return made_by("cuStreamCreate", int(not is_blocking)).value


@contextlib.contextmanager
def paused(stream):
    """Nothing in an emulated stream runs meanwhile, unless the host waits. Gives its backlog."""
    emulator = backends.Cuda().emulator
    emulator.emulated_pause(Pointer(stream), True)
    try:
        yield lambda: emulator.emulated_backlog(Pointer(stream))
    finally:
        emulator.emulated_pause(Pointer(stream), False)


class Graph:
    """`with Graph(stream) as graph` captures, in the strictest mode. A spoilt capture fails."""

    def __init__(self, stream):
        self.stream = Pointer(stream)

    def __enter__(self):
        call("cuStreamBeginCapture_v2", self.stream, _GLOBAL_MODE)
        return self

    def __exit__(self, *_):
        call("cuStreamEndCapture", self.stream, ctypes.byref(graph := Pointer()))
        call("cuGraphGetNodes", graph, None, ctypes.byref(nodes := ctypes.c_size_t()))
        self.nodes = nodes.value
        self._runnable = made_by("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        call("cuGraphDestroy", graph)

    def replay(self):
        call("cuGraphLaunch", self._runnable, self.stream)
        call("cuStreamSynchronize", self.stream)

    def reset(self):
        call("cuGraphExecDestroy", self._runnable)


def settle():
    """Lets go of what earlier calls and graphs still hold."""
    gc.collect()
    holding.release(wait=True)
    # The product's thread may be in the middle of dropping something.
    if (watcher := holding._held.watcher) and not holding._held.lasting:
        holding._held.wake.set()
        watcher.join()
    # What was let go may be in a cycle.
    gc.collect()


def eventually(condition):
    """Waits for the product's own thread, and calls nothing of the product's."""
    deadline = time.monotonic() + processes.PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
