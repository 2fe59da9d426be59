"""What a pickle holds beside tensors and numbers: as text where it has one, or else as a digest."""

import cmath
import contextlib
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np

from akg_compare.verify.formats.torch.inert_pickle import MAX_STEPS, SET, Name, Pickled, Placeholder
from akg_compare.verify.formats.torch.pickled_arrays import (
    SCALAR,
    any_dtype,
    numeric_dtype,
    short_bytes,
)
from akg_compare.verify.formats.torch.script import unnumbered

_MAX_SPELLED = 1000
_NESTED = (list, tuple, Placeholder)
# For a tensor: what stands for it, and what else it holds. None for any other node.
Marker = Callable[[object], tuple[str, Pickled] | None]


def is_short(value: object, depth: int = 0) -> bool:
    """Whether a value from a file is safe to hash and print. Tuples may nest `depth` deep."""
    if isinstance(value, tuple):
        return depth > 0 and len(value) <= 16 and all(is_short(each, depth - 1) for each in value)
    if isinstance(value, str | bytes):
        return len(value) <= _MAX_SPELLED
    return (
        value is None
        or isinstance(value, float | complex)
        or (isinstance(value, int) and value.bit_length() <= _MAX_SPELLED)
    )


def text_of(node: object) -> str | bytes | None:
    """Spell a value that a line describes in full. A dtype, a device or a path is its `str`."""
    if isinstance(node, str):
        return node
    if type(node) is Name:
        return node.text
    if (content := short_bytes(node)) is not None or type(node) is not Placeholder:
        return content
    if (dtype := numeric_dtype(node)) is not None:
        return str(dtype)
    is_scalar = node.kind == SCALAR and len(node.args) == 2
    if is_scalar and (kind := any_dtype(node.args[0])) is not None:
        content = short_bytes(node.args[1])
        if kind.kind == "U" and content is not None and len(content) == kind.itemsize:
            with contextlib.suppress(UnicodeDecodeError):
                return content.decode("utf-32-be" if kind.str[0] == ">" else "utf-32-le")
    values = node.items if node.kind == SET else node.args
    if node.states or node.pairs or (node.args and node.items) or len(values) > _MAX_SPELLED:
        return None
    if (node.items and node.kind != SET) or not all(map(is_short, values)):
        return None
    if node.kind == SET:
        return spelled_set(values)
    if node.kind == "torch.device":
        return ":".join(map(str, values))
    if node.kind.startswith("pathlib.") and all(type(each) is str for each in values):
        return str((PureWindowsPath if "Windows" in node.kind else PurePosixPath)(*values))
    return f"{unnumbered(node.kind)}({', '.join(map(repr, values))})"


def spelled_set(members: Collection[object]) -> str:
    """Spell a set in an order that does not depend on the process."""
    return "{" + ", ".join(sorted(map(repr, members))) + "}" if members else "set()"


class Digests:
    """Hashes objects by what they hold, whatever the pickle shares, memoizes or calls a storage."""

    def __init__(self) -> None:
        # Many objects may lead to one that is large.
        self._budget = 2 * MAX_STEPS
        self.is_finite = True  # of the numbers in the last object

    def of(self, root: object, marker: Marker) -> bytes | None:
        """Return the digest, or None once the file's objects have taken too long."""
        # The nodes are kept, so that no id is used twice.
        done: dict[int, tuple[object, bytes]] = {}
        entered: set[int] = set()
        self.is_finite = True
        labels: dict[int, int] = {}  # of the nodes that a cycle leads back to
        result: list[bytes] = []
        stack: list[tuple[object, str, Iterator[Pickled], list[bytes]]] = []
        stack.append((None, "", iter([root]), result))
        while not result:
            node, head, parts, found = stack[-1]
            for part in parts:
                self._budget -= 1
                if self._budget < 0:
                    return None
                if id(part) in done:
                    found.append(done[id(part)][1])
                elif id(part) in entered:
                    found.append(_hash("cycle", b"%d" % labels.setdefault(id(part), len(labels))))
                elif opened := marker(part) or _opened(part):
                    entered.add(id(part))
                    self.is_finite &= _is_finite(part)
                    stack.append((part, opened[0], iter(opened[1]), []))
                    break
                else:
                    kind, content = _atom(part)
                    self.is_finite &= _is_finite(part)
                    self._budget -= len(content) >> 8
                    done[id(part)] = part, _hash(kind, content)
                    found.append(done[id(part)][1])
            else:
                stack.pop()
                # A set's order changes from one process to the next.
                content = b"".join(sorted(found) if head == "set" else found)
                done[id(node)] = node, _hash(f"{labels.get(id(node))} {head}", content)
                if stack:
                    stack[-1][3].append(done[id(node)][1])
        return result[0]


def _is_finite(node: object) -> bool:
    if type(node) is Placeholder and node.kind == SCALAR and len(node.args) == 2:
        dtype, content = numeric_dtype(node.args[0]), short_bytes(node.args[1]) or b""
        if dtype is not None and len(content) == dtype.itemsize:
            return bool(np.isfinite(np.frombuffer(content, dtype)[0]))
    return not isinstance(node, float | complex) or cmath.isfinite(node)


def _opened(node: Pickled) -> tuple[str, Pickled] | None:
    if not isinstance(node, _NESTED) or short_bytes(node) is not None:
        return None
    if not isinstance(node, Placeholder):
        return type(node).__name__, node
    if node.kind == SET and not (node.args or node.pairs or node.states):
        return "set", node.items
    parts = node.args, node.items, node.pairs, node.states
    return f"{unnumbered(node.kind)} {[*map(len, parts)]}", itertools.chain(*parts)


def _atom(node: Pickled) -> tuple[str, bytes]:
    if (content := short_bytes(node)) is not None:
        return "bytes", content
    if isinstance(node, str | Name):
        text = node if isinstance(node, str) else node.text
    else:
        text = hex(node) if type(node) is int else repr(node)
    return type(node).__name__, text.encode(errors="surrogatepass")


def _hash(head: str, content: bytes) -> bytes:
    return hashlib.sha256(ascii(head).encode() + b"\0" + content).digest()
