"""Loads native code from memory, so that no later change to a file can reach a kernel."""

import _ctypes
import ctypes
import itertools
import weakref

from akg_compare.errors import TargetError
from akg_compare.runtime.storage import memory_file

_loads = itertools.count(1)


class Library:
    """A loaded shared library. It is unloaded when the last plan that uses it is dropped."""

    def __init__(self, image: bytes) -> None:
        # `dlopen` caches libraries by path, and descriptors are reused. So spell the same folder in
        # a new way each time.
        detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        try:
            with open(memory_file(), "wb") as memory:
                memory.write(image)
                memory.flush()
                self._library = ctypes.CDLL(f"/proc/self/fd/{detour}{memory.fileno()}")
        except OSError as error:
            fix = "check that /proc is mounted, and the limits that `ulimit -a` shows"
            raise TargetError(f"this system cannot load the kernel: {error}; {fix}") from None
        weakref.finalize(self, _ctypes.dlclose, self._library._handle).atexit = False

    def address(self, symbol: str) -> int:
        """Return where a function or a variable of the library is."""
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))
