"""The bytes of a file that no tensor accounts for."""

import hashlib
from collections.abc import Iterable

from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import Unread


def outside(
    source: SourceFile,
    spans: Iterable[tuple[int, int]],
    name: str = "extra-bytes",
    where: str = "outside the file's own structure",
) -> dict[str, Unread]:
    """Return an entry for what lies in none of these spans, unless that is padding of zeros."""
    digest, count, end = hashlib.sha256(), 0, 0
    for start, stop in (*sorted(spans), (source.size, source.size)):
        for piece in source.pieces(end, min(start, source.size)):
            if piece.count(0) < len(piece):
                digest.update(piece)
                count += len(piece)
        end = max(end, stop)
    return {name: Unread(f"{count:,} bytes {where}", digest.digest())} if count else {}
