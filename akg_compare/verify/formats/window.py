"""A span of a file, as a file. Unlike zipfile's stream, it seeks without reading."""

import io
import os
from collections.abc import Callable
from typing import Any


class Window(io.RawIOBase):
    """`read` takes an offset in the whole file and a size."""

    def __init__(self, read: Callable[[int, int], bytes], span: range) -> None:
        self._read, self.span, self._position = read, span, 0

    def at(self, position: int, size: int) -> bytes:
        part = self.span[position : position + size]
        return self._read(part.start, len(part))

    def read(self, size: int = -1) -> bytes:
        content = self.at(self._position, len(self.span) if size < 0 else size)
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        memoryview(buffer).cast("B")[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := (0, self._position, len(self.span))[whence] + offset) < 0:
            raise OSError("it refers to a place before its start")
        self._position = position
        return position

    def seekable(self) -> bool:
        return True
