"""`open_tensors`: the readers as a lazy mapping from name to array."""

from __future__ import annotations

import functools
import mmap
import os
import pkgutil
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from akg_compare.errors import DTypeError, OptionError, warn
from akg_compare.verify.formats.checkpoint import Files, open_checkpoint
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import (
    FileTensor,
    Listing,
    MappedTensor,
    OpaqueTensor,
    StoredTensor,
    UnreadableTensor,
)

_NAMED = 3
# Reading one byte may make this many around it resident.
_HUGE_PAGE = 2 << 20


def open_tensors(path: str | os.PathLike[str], *, dequantize: bool = False) -> TensorMapping:
    """Open any file or model folder that `akg-compare diff` reads. Only headers are read yet.

    With `dequantize`, weights come multiplied by the scales that are stored beside them.

    >>> np.savez("model.npz", weight=np.eye(2, dtype="float32"), bias=np.zeros(2))
    >>> with ac.open_tensors("model.npz") as tensors:
    ...     sorted(tensors), tensors.info("weight").shape, tensors["bias"]
    (['bias', 'weight'], (2, 2), array([0., 0.]))
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise DTypeError(f"path is a {type(path).__name__}; give the path of a file or a folder")
    if not (text := os.fsdecode(path)) or "\0" in text:
        raise OptionError(f"path is {path!r}, which is no path; name a file or a folder")
    # The working folder may change before an array is asked for.
    place = Path(text).absolute()
    listing, files = open_checkpoint(place)
    if dequantize:
        from akg_compare.verify.formats.quantised.scaled import dequantized

        listing = dequantized(listing, files.folder)
    if files.missed:
        cause = f"{text} holds weights that were not read ({', '.join(sorted(files.missed))})"
        warn(f"{cause}; open them separately", UserWarning)
    if listing.unread:
        entries = ", ".join(f"{name} ({each.kind})" for name, each in listing.unread.items())
        warn(f"{text} holds data that cannot be read: {entries}", UserWarning)
    for warning in listing.warnings:
        warn(f"{text}: {warning}", UserWarning)
    tensors = TensorMapping(text, listing, files)
    tensors._reopen = functools.partial(open_tensors, place, dequantize=dequantize)
    return tensors


class TensorInfo(NamedTuple):
    """What the header says. `dtype` is the array's, and None where there can be no array."""

    shape: tuple[int, ...]
    dtype: np.dtype | None
    stored_dtype: str
    file: Path


class TensorMapping(Mapping[str, np.ndarray]):
    """The result of `open_tensors`. It keeps no array, and no file open but for arrays in use."""

    _reopen: Callable[[], TensorMapping]

    def __init__(self, title: str, listing: Listing, files: Files) -> None:
        # `diff_all` and `assert_close` stream from these, and never ask for an array.
        self._title, self._listing, self._files = title, listing, files
        self._tensors: dict[str, FileTensor] = {
            tensor.source.path.stem if name is None else name: tensor
            for name, tensor in listing.tensors.items()
        }
        for name, target in listing.aliases.items():
            if target in self._tensors and name not in listing.guessed:
                self._tensors.setdefault(name, self._tensors[target])

    @property
    def passed_over(self) -> Mapping[str, str]:
        """The entries that are no tensors, or are left out, each with what it is."""
        listing = self._listing
        texts = {name: type(text).__name__ for name, text in listing.texts.items()}
        unread = {name: each.kind for name, each in listing.unread.items()}
        return MappingProxyType(listing.passed_over | texts | unread)

    def info(self, name: str) -> TensorInfo:
        """Return the shape, the dtypes and the file of a tensor, without reading it."""
        tensor = self._find(name)
        if isinstance(tensor, OpaqueTensor):
            return TensorInfo(tensor.shape, None, tensor.stored_dtype, tensor.source.path)
        layout = tensor.layout
        return TensorInfo(layout.shape, layout.dtype, tensor.stored_dtype, tensor.source.path)

    def __getitem__(self, name: str) -> np.ndarray:
        tensor = self._find(name)
        if isinstance(tensor, OpaqueTensor):
            cause = f"{name!r} is stored as {tensor.stored_dtype}, which has no arithmetic here"
            raise DTypeError(f"{cause}; skip the names whose info(name).dtype is None")
        is_plain = type(tensor) is MappedTensor and tensor.layout.extent
        array = _mapped(tensor) if is_plain else tensor.whole().view()  # type: ignore[arg-type]
        array.flags.writeable = False
        return array

    def _find(self, name: str) -> StoredTensor | OpaqueTensor:
        if name not in self._tensors:
            if kind := self.passed_over.get(name):
                raise KeyError(f"{name!r} of {self._title} is skipped ({kind})")
            import difflib

            close = difflib.get_close_matches(str(name)[:200], self._tensors, 1)
            hint = "the closest is" if close else "names look like"
            example = (close or [*self._tensors] or [""])[0]
            raise KeyError(f"{self._title} has no tensor {name!r}; {hint} {example!r}")
        if isinstance(tensor := self._tensors[name], UnreadableTensor):
            raise tensor.source.error(f"holds {name!r}, which {tensor.problem}")
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def get(self, name: str, default: Any = None) -> Any:
        # The error's hint would search every name.
        return self[name] if name in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    # A mapping's own `==` would read everything, and then ask arrays for their truth.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds the path, and none of the readers' classes."""
        return self._reopen, ()

    def __setstate__(self, state: dict[str, object]) -> None:
        """Only an earlier release's pickle has a state."""
        vars(self).update(vars(pkgutil.resolve_name("akg_compare.released:reopened")(state)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """There is nothing to close, and arrays stay valid."""

    def __repr__(self) -> str:
        names = ", ".join([*map(repr, [*self][:_NAMED]), *["..."] * (len(self) > _NAMED)])
        count = f"{len(self):,} tensor{'s' * (len(self) != 1)}"
        return f"<TensorMapping of {self._title!r}, {count}: {names}>"


# A mapping takes a file descriptor, so the arrays of a file share one while any of them lives.
_pages: weakref.WeakValueDictionary[SourceFile, mmap.mmap] = weakref.WeakValueDictionary()


def _mapped(tensor: MappedTensor) -> np.ndarray:
    source, layout = tensor.source, tensor.layout
    if tensor.verify:
        tensor.verify()
    with source.open() as file:
        if (pages := _pages.get(source)) is None:
            pages = _pages[source] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    array = np.ndarray(layout.shape, layout.dtype, pages, tensor.offset, layout.strides)
    # Without this, a loop over the arrays would end with the whole file resident.
    lead = tensor.offset % _HUGE_PAGE
    span = tensor.offset - lead, lead + layout.extent + _HUGE_PAGE
    weakref.finalize(array, pages.madvise, mmap.MADV_DONTNEED, *span).atexit = False
    return array
