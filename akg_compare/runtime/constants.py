"""Keeps small host arrays on a GPU by their content, so that each is copied there once.

Like kernels they stay until the process ends, since a stream or a graph may use them at any time.
"""

import functools
import threading

from akg_compare.runtime.driver import Event, Queue

_LARGEST, _ROOM, _ALIGNMENT = 4096, 1 << 20, 256


class _Constants:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.start = self.used = 0
        self.addresses: dict[bytes, int] = {}
        # The copies that have not been seen to end, by address, and under 0 the allocation.
        self.pending: dict[int, Event] = {}


@functools.cache
def _of(device: int) -> _Constants:
    return _Constants()


def find(
    queue: Queue, content: bytes, is_capturing: bool, may_vary: bool
) -> tuple[int, bool] | None:
    """Return where the queue can read these bytes, and whether the copy has finished.

    Returns None if there is no room, or if they would be copied in a capture. What `may_vary` from
    call to call gets only half of the room.
    """
    if not 0 < len(content) <= _LARGEST:
        return None
    own, room = _of(queue.device), _ROOM // 2 if may_vary else _ROOM
    with own.lock:
        if not (address := own.addresses.get(content)):
            if is_capturing or own.used + len(content) > room:
                return None
            if not own.start:
                own.start, own.pending[0] = queue.allocate(_ROOM), queue.mark()
            _is_ready(own, 0, queue, False)
            queue.write(address := own.start + own.used, content)
            own.pending[address], own.addresses[content] = queue.mark(), address
            own.used += -(-len(content) // _ALIGNMENT) * _ALIGNMENT
        return address, _is_ready(own, address, queue, is_capturing)


def _is_ready(own: _Constants, address: int, queue: Queue, is_capturing: bool) -> bool:
    """Order the queue after a copy, and say whether that has ended."""
    if not (done := own.pending.get(address)):
        return True
    if is_capturing:
        # A graph cannot wait for what is outside it.
        done.wait()
    elif not done.has_passed():
        done.precede(queue.stream)
        return False
    del own.pending[address]
    return True
