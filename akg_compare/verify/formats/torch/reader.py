"""Files from `torch.save` or `pickle.dump`, of which nothing is imported or run."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from akg_compare.verify.formats.source import SourceFile
from akg_compare.verify.formats.tensors import Listing, Tensors, UnreadableError
from akg_compare.verify.formats.torch.archive import DAMAGE_ERRORS, read_content
from akg_compare.verify.formats.torch.names import Names, Path
from akg_compare.verify.formats.torch.tensors import TensorMaker


@contextmanager
def reading(source: SourceFile, kind: str) -> Iterator[None]:
    """Turn what a bad file raises into errors that name it."""
    # A pickle makes many containers and no garbage. Searching them again and again is slow.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with source.parsing(kind, *DAMAGE_ERRORS):
            yield
    except UnreadableError as problem:
        raise source.error(str(problem)) from None
    finally:
        if was_enabled:
            gc.enable()


def list_torch(source: SourceFile) -> Listing:
    """Return what a torch file holds, named by dotted paths."""
    return with_state_dict(*list_saved(source))


def list_saved(
    source: SourceFile, span: range | None = None, root: Path = ()
) -> tuple[Listing, list[str]]:
    """List a file or a span of it under `root`. Also name what a state dict would leave out."""
    tensors: Tensors = {}
    maker = TensorMaker(source)
    with reading(source, "a torch"):
        content, records = read_content(source, span)
        names = Names(content, root)
        for name, node in names.leaves.items():
            where = name or source.path.stem
            try:
                tensors[name] = maker.make(node, where)
            except ValueError as error:
                raise ValueError(f"{where[-100:]!r}: {error}") from None
    unread = names.unread
    for name, entry in records.items():
        unread[names.unused(".".join(map(str, (*root, name))))] = entry
    code = [name for name, entry in records.items() if entry.is_structure]
    return Listing(tensors, texts=names.texts, unread=unread), [*names.extras, *code]


def with_state_dict(listing: Listing, extras: list[str]) -> Listing:
    """Let a listing with modules in it meet one that has only their state dicts."""
    if extras:
        listing.as_source = functools.partial(
            listing.without, extras, "a tensor outside the state dict"
        )
    return listing
