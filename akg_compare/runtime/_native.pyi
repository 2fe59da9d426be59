from collections.abc import Callable
from typing import Any

import numpy as np

def dispatcher(bound: tuple[object, object, bool, bool], is_packed: bool, /) -> Callable[..., Any]:
    """Return a `call(options, out, *operands)` that runs the table's plan, or else `on_miss`.

    `bound` is the table, `on_miss`, whether the table may hold plans of families, and whether
    tensors go by `with_settings`. `on_miss`, and a packed call, take the operands as one tuple.
    """

def know_tensors(*known: object) -> None:
    """Let calls take torch's tensors: see `open_short_way` in `interop/torch_tensors.py`."""

def view_tensor(tensor: object, /) -> Any:
    """Return an array in a plain CPU tensor's memory, or None if Python must look at it."""

def as_tensor(array: object, /) -> Any:
    """Return a tensor of torch's own that takes over an array's memory, or None if it cannot."""

def with_settings(options: object, out: object, /, *operands: object) -> Any:
    """Return the options with all that torch's rules depend on, or None if there is no tensor."""

def fetch(*tensors: object) -> list[Any] | None:
    """Return the values of plain, dense CUDA tensors after one wait, or None for any others."""

def run(
    plan: tuple[object, ...], is_family: bool, scalars: list[float], /, *operands: object
) -> Any:
    """Run a plan on `out` and these operands. An int is a failure's status, not a result."""

def queue(
    plan: tuple[object, ...],
    allocate: Callable[[bytes], int],
    scalars: list[float],
    /,
    *inputs: object,
) -> int:
    """Queue a plan on a GPU, given its device, its stream, then numbers. Returns a status."""

def key(is_family: bool, options: object, out: object, /, *operands: object) -> Any:
    """Return the key under which `call` looks for a plan, or None if it never would."""

def overlaps(in_place: bool, out: object, /, *operands: object) -> bool:
    """Say whether writing `out` might change an element before it is read.

    With `in_place`, kernels read an element only to write that very one.
    """

def lend(tensor: bytes, owner: object, version: tuple[int, int] | None, flags: int, /) -> object:
    """Return a DLPack capsule of this DLTensor that holds on to `owner`."""

def take(capsule: object, /) -> tuple[object, int, bool] | None:
    """Consume a DLPack capsule, or return None if it is no unused one.

    Returns what calls its deleter in the end, its struct's address, and whether it has a version.
    """

def xla_handlers(planner: Callable[[bytes, int], object], /) -> dict[str, object]:
    """Return the capsule of XLA's FFI handler for each platform: see `native/xla.c`."""

def empty(length: int, dtype: np.dtype[Any], /) -> np.ndarray[Any, Any]:
    """Return what `np.empty` does, from the pool if it is large: see `native/pool.c`."""

def release_pool() -> int:
    """Unmap all that the pool holds, and return how many bytes that was."""

def set_threads(threads: int, /) -> int: ...
def limit_threads(threads: int, /) -> int: ...
def cpu_has(feature: str, /) -> int: ...
def runner_address() -> int: ...
def launcher_address() -> int: ...
def pool_address() -> int: ...
