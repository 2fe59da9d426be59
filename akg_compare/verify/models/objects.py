"""The data of an object that is neither a tensor nor a plain container, by its public interface."""

import collections
import dataclasses
import math
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MappingView
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeAlias

from akg_compare.api.extension import frames, labels
from akg_compare.errors import DTypeError, Error
from akg_compare.forks import no_fork
from akg_compare.verify.formats.mapping import TensorMapping

# What a container or a file holds at one name: a tensor, a plain value, or a handle of a library.
Leaf: TypeAlias = Any

MAX_DENSE = 2**28
# What transformers' caches keep in private, and work out from their public attributes.
_DERIVED = {("transformers", "_sliding_window_tensor")}


@dataclasses.dataclass(frozen=True)
class Metadata:
    """An attribute of data. It is compared if both sides have it, as a setting or else a row."""

    value: Leaf
    is_setting: bool = True


@dataclasses.dataclass(frozen=True)
class HiddenState:
    """State that cannot be compared. It raises, unless both sides have an equal `mark`."""

    what: str
    mark: object = None


def opened(value: Leaf) -> Leaf:
    """Return what a library's handle holds, and anything else as it is. A stream is used up."""
    if not (opener := _opener_of(value.__class__)):
        return value
    try:
        return opener(value)
    except (Error, MemoryError):
        raise
    except Exception as error:
        # Each library has errors of its own.
        return HiddenState(f"a {type(value).__name__} that cannot be read ({error})")


def metadata_of(value: object) -> dict[str, Metadata]:
    return {f"@{name}": Metadata(each) for name, each in labels.attributes_of(value).items()}


def state_of(value: object) -> dict[str, Leaf]:
    """Return what an object has in its `__dict__` and its slots."""
    state: Leaf = object.__getstate__(value)
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else state or {}


def attributes(value: object) -> dict[str, Leaf] | None:
    """Return an object's public attributes and mark its others; None if it has state in C."""
    kind = type(value)
    slots = sum(type(n).__name__ == "member_descriptor" for b in kind.__mro__ for n in _slots(b))
    pointers = slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    if kind.__basicsize__ > object.__basicsize__ + pointers * struct.calcsize("P"):
        return None
    own = state_of(value)
    found: dict[str, Leaf] = {}
    for name, held in own.items():
        public = name.lstrip("_")
        is_declared = name in getattr(kind, "__dataclass_fields__", ())
        if dataclasses.is_dataclass(kind) and isinstance(getattr(kind, name, 0), cached_property):
            continue
        if name == public or is_declared:
            found[name] = held
        elif isinstance(getattr(kind, public, None), property) and _gives(value, public, held):
            found[public] = held
        elif (frames.library_of(value), name) not in _DERIVED and name != "__orig_class__":
            is_scalar = isinstance(held, str | bytes | int | float | None)
            twins = [n for n, each in own.items() if each is held and not n.startswith("_")]
            mark = repr(held) if is_scalar else twins or None
            found[name] = HiddenState(f"a private attribute of a {kind.__name__}", mark)
    return found


def refusal(value: object, side: str) -> DTypeError:
    """Return the error for a leaf that has no data to compare."""
    what = f"a {type(value).__name__}, whose state cannot be seen"
    fix = "pass its tensors in a dict, or give its name to the exclude= of diff_all"
    if isinstance(value, HiddenState):
        what = value.what
    elif isinstance(value, Iterator):
        what, fix = f"a {type(value).__name__}, which may never end", "pass a list of its items"
    elif hasattr(value, "state_dict"):
        fix = "pass its state_dict()"
    return DTypeError(f"{side} is {what}; {fix}")


def _slots(kind: type) -> Iterable[object]:
    return vars(kind).values() if "__slots__" in vars(kind) else ()


def _gives(value: object, name: str, held: object) -> bool:
    try:
        return getattr(value, name) is held
    except Exception:
        return False


def _of_xarray(value: Leaf) -> dict[Hashable, Leaf]:
    """A variable brings its coordinates, so only those of no variable are listed."""
    found = dict(value.data_vars)
    taken = {name for each in found.values() for name in each.coords}
    found |= {name: value.coords[name] for name in value.coords if name not in taken}
    return found


def _of_netcdf(group: Leaf) -> dict[str, Leaf]:
    sizes = {f"@{name}.size": Metadata(len(n), False) for name, n in group.dimensions.items()}
    return {**group.variables, **group.groups, **sizes}


def _of_h5py(group: Leaf) -> dict[str, Leaf]:
    broken = HiddenState("a link that leads nowhere")
    return {name: broken if each is None else each for name, each in group.items()}


def _of_zarr(group: Leaf) -> dict[str, Leaf]:
    return dict(sorted([*group.arrays(), *group.groups()]))


def _of_checkpoint(tensors: TensorMapping) -> dict[str, Leaf]:
    listing = tensors._listing
    found: dict[str, Leaf] = {f"@{name}": Metadata(each) for name, each in listing.settings.items()}
    for name, entry in listing.unread.items():
        found[name] = HiddenState(f"data that cannot be read ({entry.kind})", entry.digest)
    found |= dict.fromkeys(
        tensors._files.missed, HiddenState("a file of weights that was not read")
    )
    texts = {n + " (text)" * (n in tensors): text for n, text in listing.texts.items()}
    return tensors._tensors | texts | {n + " " * (n in tensors): m for n, m in found.items()}


def _of_sparse(value: Leaf) -> Leaf:
    if math.prod(value.shape) > MAX_DENSE:
        cause = f"a {type(value).__name__} of shape {value.shape} is too large to make dense"
        raise DTypeError(f"{cause}; compare slices of at most {MAX_DENSE:,} elements")
    return value.toarray()


def _of_arrow(value: object) -> Leaf:
    """Read another library's stream or column once, as a table if it has fields."""
    with no_fork:
        if not find_spec("pyarrow"):
            is_column = hasattr(value, "__arrow_c_array__")
            return value if is_column else HiddenState("an Arrow stream, which needs pyarrow here")
        pyarrow = import_module("pyarrow")
    is_stream = hasattr(value, "__arrow_c_stream__")
    column = pyarrow.chunked_array(value) if is_stream else pyarrow.array(value)
    if is_stream and not (len(column) or hasattr(value, "__len__")):
        return HiddenState(f"a {type(value).__name__} with no rows left, so it may have been read")
    if not pyarrow.types.is_struct(column.type) or column.null_count:
        return column
    return pyarrow.Table.from_arrays(column.flatten(), schema=pyarrow.schema(column.type))


def _with_metadata(members: Callable[[Leaf], Mapping[Any, Leaf]]) -> Callable[[Leaf], Leaf]:
    return lambda group: {**metadata_of(group), **members(group)}


# By a class's library and name. The nearest of an object's classes that is here decides.
_OPENERS: dict[tuple[str, str], Callable[[Leaf], Leaf]] = {
    ("akg_compare", "TensorMapping"): _of_checkpoint,
    ("xarray", "Dataset"): _with_metadata(_of_xarray),
    ("xarray", "DataTree"): _with_metadata(lambda n: _of_xarray(n) | dict(n.children)),
    ("netCDF4", "Dataset"): _with_metadata(_of_netcdf),
    ("h5py", "Group"): lambda n: (
        _with_metadata(_of_h5py)(n) if n else HiddenState("a closed HDF5 file")
    ),
    ("h5py", "Datatype"): lambda each: each.dtype,
    ("zarr", "Group"): _with_metadata(_of_zarr),
    ("onnxruntime", "OrtValue"): lambda each: each.numpy(),
    ("scipy", "sparray"): _of_sparse,
    ("scipy", "spmatrix"): _of_sparse,
    ("polars", "LazyFrame"): lambda each: each.collect(),
    ("dask", "FrameBase"): lambda each: each.compute(),
    ("pyarrow", "RecordBatchReader"): _of_arrow,
}


@lru_cache(maxsize=1024)
def _opener_of(kind: type) -> Callable[[Leaf], Leaf] | None:
    keys = [(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__]
    if known := [_OPENERS[key] for key in keys if key in _OPENERS]:
        return known[0]
    if issubclass(kind, collections.deque | MappingView):
        return list
    is_arrow = hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")
    is_read = any(library in ("pandas", "polars", "pyarrow", "xarray") for library, _ in keys)
    is_read = is_read or hasattr(kind, "__dlpack__")
    return _of_arrow if is_arrow and not is_read else None
