"""Settings as they are compared: plain values by dotted names, without paths and versions."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator

import numpy as np

from akg_compare.verify.formats.source import Json

MAX_DEPTH = 64
MAX_ITEMS = 1024  # A longer array is shown as its hash.
# What says where, when or with what a file was saved: the end of a name, and its text.
_INCIDENTAL = [
    (re.compile(rf"(?i)(?:^|[._@])(?:{name})$"), re.compile(text))
    for name, text in {
        r"path|dir|file|file_?name|imatrix\.dataset|commit_hash|NCProperties": "",
        r"date_(?:saved|created|modified)|creation_(?:date|time)|(?:created|saved)_at": "",
        r"(?:keras|transformers|diffusers|peft|torch|h5py|hdf5)_version": "",
        r"(?<!model_)(?<!data_)(?<!general\.)version(?:__\.\w+)?": r"v?\d+\.\d+\.\d+",
    }.items()
]


class Float32(float):
    """Equal to each number that rounds to it, as that of a config.json did."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float) and max(abs(self), abs(other)) < 1e38:
            return bool(np.float32(self) == np.float32(other))
        return float(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return str(np.float32(self) if abs(self) < 1e38 else float(self))


def flattened(name: str, value: Json, depth: int = 0) -> Iterator[tuple[str, Json]]:
    """Yield each setting in a value that JSON could hold.

    >>> dict(flattened("", {"rope": {"factor": 8}, "_name_or_path": "/models/a"}))
    {'rope': '{...}', 'rope.factor': 8}
    """
    if depth > MAX_DEPTH:
        raise ValueError(f"its settings nest over {MAX_DEPTH} deep")
    if isinstance(value, dict):
        # The whole is a setting too, so that it meets a null on the other side.
        whole, parts = "{...}", list(value.items())
    elif isinstance(value, list) and any(isinstance(each, dict | list) for each in value):
        whole, parts = f"[{len(value):,} items]", list(enumerate(value))
    else:
        is_text = isinstance(value, str)
        if not (is_text and any(a.search(name) and b.match(value) for a, b in _INCIDENTAL)):
            yield name, value
        return
    if name:
        yield name, whole
    for key, part in parts:
        yield from flattened(f"{name}.{key}" if name else str(key), part, depth + 1)


def of_text(
    name: str, text: str, tidy: Callable[[Json], Json] = lambda same: same
) -> dict[str, Json]:
    """Return a text as a setting, or the settings in it if it is a JSON object."""
    try:
        return dict(flattened(name, tidy(json.loads(text)) if text[:1] == "{" else text))
    except (ValueError, RecursionError):
        return {name: text}


def of_numbers(array: np.ndarray) -> Json:
    """Return an array of real numbers as lists, or as its hash if it is long."""
    if array.size <= MAX_ITEMS:
        return array.tolist()
    ordered = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return hashed("x".join(map(str, array.shape)), hashlib.sha256(ordered.tobytes()).digest())


def hashed(count: object, digest: bytes) -> str:
    return f"{count} items, hash {digest[:12].hex()}"
