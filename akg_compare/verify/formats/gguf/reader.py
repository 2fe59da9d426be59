"""A GGUF file, or the parts of a split model."""

import re
from dataclasses import replace
from functools import partial

from akg_compare.verify.formats.gguf.header import Header
from akg_compare.verify.formats.gguf.names import as_source
from akg_compare.verify.formats.gguf.tensors import tensors_of
from akg_compare.verify.formats.leftovers import outside
from akg_compare.verify.formats.settings import flattened
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import Listing, in_natural_order

# The starts of the keys that say only how the file is laid out.
_LAYOUT = "split.", "general.alignment", "general.quantization_version"
_NUMBERED = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_FIX = "download all parts of one model again"


def list_gguf(source: SourceFile) -> Listing:
    """List a file, or the whole of the split model that it is a part of."""
    parts = _read_parts(source)
    own = Listing({}, parts=[part.source.path.name for part in parts if part.source is not source])
    for number, part in enumerate(parts, 1):
        spans = [(0, part.size)]
        for name, tensor, span in tensors_of(part):
            if own.tensors.setdefault(name, tensor) is not tensor:
                raise part.source.damaged("a GGUF", f"it holds a second {name!r}")
            spans.append(span)
        suffix = f"#{number}" * (number > 1)
        own.unread |= outside(part.source, spans, f"extra-bytes{suffix}")
        values = {key: n for key, n in part.values.items() if not key.startswith(_LAYOUT)}
        own.settings |= {key + suffix: value for key, value in flattened("", values)}
    own.tensors = in_natural_order(own.tensors)
    return replace(own, as_source=partial(as_source, parts[0], own))


def _read_parts(source: SourceFile) -> list[Header]:
    """Return the header of each part, given any of them. Only the first describes the model."""
    given = Header(source)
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
        part = given if each == number else Header(SourceFile(path))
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
