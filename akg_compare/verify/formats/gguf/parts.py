"""Finding the other files of a split GGUF model."""

import re

from akg_compare.verify.formats.gguf.header import Header, read_header
from akg_compare.verify.formats.source import SourceFile

_NUMBERED = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_FIX = "download all parts of one model again"


def read_parts(source: SourceFile) -> list[Header]:
    """Return the header of each part, given any of them. Only the first describes the model."""
    given = read_header(source)
    number, count, total = _place(given)
    if count <= 1:
        return [given]
    named = _NUMBERED.fullmatch(source.path.name)
    if not named or (int(named[2]), int(named[3])) != (number, count) or not 0 < number <= count:
        fix = f"give it back its name, which ends in -{number:05}-of-{count:05}.gguf"
        raise source.error(f"is part {number} of {count} of a split model; {fix}")
    parts = []
    for each in range(1, count + 1):
        path = source.path.with_name(f"{named[1]}-{each:05}-of-{count:05}{named[4]}")
        if not path.exists():
            cause = f"is one of {count} parts, and {path.name} is missing"
            raise source.error(f"{cause}; put all of them in one folder")
        part = given if each == number else read_header(SourceFile(path))
        if _place(part) != (each, count, total):
            cause = f"is not part {each} of the model that {source.path.name} belongs to"
            raise part.source.error(f"{cause}; {_FIX}")
        parts.append(part)
    if (found := sum(len(part.entries) for part in parts)) != total:
        raise source.error(f"is part of {total} tensors, but the parts hold {found}; {_FIX}")
    return parts


def _place(header: Header) -> tuple[int, int, int]:
    """Return which part it is, from 1, of how many, and the number of tensors in all."""
    values = (header.values.get(f"split.{key}") for key in ("no", "count", "tensors.count"))
    index, count, total = (each if isinstance(each, int) else 0 for each in values)
    return index + 1, count, total
