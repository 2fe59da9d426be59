"""The GGUF format. The files named `gguf_*` import its package, so only this one leads to them."""

from dataclasses import replace
from functools import partial

from akg_compare.verify.formats.leftovers import outside
from akg_compare.verify.formats.settings import flattened
from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import Listing, Tensors, natural_order

# The starts of the keys that say only how the file is laid out.
_LAYOUT = "split.", "general.alignment", "general.quantization_version"


def list_gguf(source: SourceFile) -> Listing:
    """List a file, or the whole of the split model that it is a part of."""
    source.library("gguf")
    from akg_compare.verify.formats.gguf.names import as_source
    from akg_compare.verify.formats.gguf.parts import read_parts
    from akg_compare.verify.formats.gguf.tensors import spans_of, tensors_of

    parts = read_parts(source)
    found = {}
    for part in parts:
        for name, tensor in tensors_of(part):
            if name in found:
                raise part.source.damaged("a GGUF", f"it holds a second {name!r}")
            found[name] = tensor
    tensors: Tensors = {name: found[name] for name in sorted(found, key=natural_order)}
    others = [part.source.path.name for part in parts if part.source is not source]
    own = Listing(tensors, parts=others)
    for number, part in enumerate(parts, 1):
        suffix = f"#{number}" * (number > 1)
        own.unread |= {n + suffix: each for n, each in outside(part.source, spans_of(part)).items()}
        values = {key: n for key, n in part.values.items() if not key.startswith(_LAYOUT)}
        own.settings |= {key + suffix: value for key, value in flattened("", values)}
    return replace(own, as_source=partial(as_source, parts[0], own))
