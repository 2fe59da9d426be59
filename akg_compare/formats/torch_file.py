"""Files from `torch.save`, read without torch. Nothing that a file names is imported or run."""

import dataclasses
import functools
import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from akg_compare.errors import FormatError
from akg_compare.formats.inert_pickle import MAX_STEPS, TooLongError
from akg_compare.formats.source import SourceFile
from akg_compare.formats.tensors import Listing, Tensors
from akg_compare.formats.torch_archive import DAMAGE_ERRORS, read_content
from akg_compare.formats.torch_names import Names
from akg_compare.formats.torch_tensors import TensorMaker

_EXTRA = "a tensor outside the state dict"


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A pickle makes many containers and no garbage. Searching them again and again is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def list_torch(source: SourceFile) -> Listing:
    """Return the tensors and numbers of a torch file, named by their dotted paths."""
    tensors: Tensors = {}
    maker, where = TensorMaker(source), ""
    try:
        names = Names(source, read_content(source))
        for name, node in names.leaves.items():
            where = name or "the tensor"
            tensors[name] = maker.make(node)
    except FormatError:
        raise
    except TooLongError:
        cause = f"has a pickle of over {MAX_STEPS:,} opcodes"
        raise source.error(f"{cause}; save the state dict alone, or in shards") from None
    except DAMAGE_ERRORS as error:
        raise source.damaged("a torch", f"{where[-100:]!r}: {error}" if where else error) from None
    listing = Listing(tensors, passed_over=names.passed_over)
    if names.extras:
        listing.as_source = functools.partial(_as_state_dict, listing, names.extras)
    return listing


def _as_state_dict(listing: Listing, extras: list[str], others: Collection[str]) -> Listing:
    """Pass over what a state dict leaves out, unless the other side has it too."""
    left_out = dict.fromkeys(extras, _EXTRA)
    for name in others:
        left_out.pop(name, None)
    return dataclasses.replace(
        listing,
        tensors={name: each for name, each in listing.tensors.items() if name not in left_out},
        passed_over=listing.passed_over | left_out,
        as_source=None,
    )
