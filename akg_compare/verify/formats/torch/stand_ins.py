"""The calls in a torch pickle that only wrap or spell a value, each reduced to that value.

So a dict, a parameter or a number looks the same under every protocol and release.
"""

from collections.abc import Callable

from akg_compare.verify.formats.torch.inert_pickle import DICT, SET, Name, Pickled, Placeholder
from akg_compare.verify.formats.torch.pickled_arrays import is_array

ORDERED_DICT = "collections.OrderedDict"
SIZES = "torch.Size"
_FROM_TYPE = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
# The names of a sparse tensor's parts, as torch's methods have them.
_SPARSE_PARTS = {
    "torch.sparse_coo": ("indices", "values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
Args = tuple[Pickled, ...]


def stand_in(callee: object, args: Args) -> object:
    """Return what stands for the result of a call: a placeholder, unless its form is known."""
    rule = _RULES.get(callee.text) if isinstance(callee, Name) else None
    value = rule(args) if rule and args else None
    return Placeholder.of_call(callee, args) if value is None else value


def _first(args: Args) -> object:
    return args[0]


def _parameter_with_state(args: Args) -> object:
    match args:
        case (Placeholder() as tensor, _, _, state):
            tensor.add("states", [state])
            return tensor
    return None


def _subclass(args: Args) -> object:
    match args:
        case (Name(text="torch._utils._rebuild_wrapper_subclass"), kind, _, state):
            # It has no data of its own: its attributes hold it.
            tensor: object = Placeholder.of_call(kind, ())
        case (Name() as rebuild, _, tuple(inner), state) if rebuild.text not in _FROM_TYPE:
            tensor = stand_in(rebuild, inner)
        case _:
            return None
    return _parameter_with_state((tensor, None, None, state))


def _sparse(args: Args) -> object:
    match args:
        case (Name(text=layout), tuple(parts)) if layout in _SPARSE_PARTS:
            names = _SPARSE_PARTS[layout]
            shape = Placeholder(SIZES, parts[len(names) : len(names) + 1])
            return _record([*zip(names, parts, strict=False), ("shape", shape)])
    return None


def _nested(args: Args) -> object:
    names = "values", "sizes", "strides", "offsets"
    return _record([*zip(names, args, strict=True)]) if len(args) == len(names) else None


def _record(pairs: list[tuple[str, Pickled]]) -> Placeholder:
    return Placeholder.holding(DICT, "pairs", pairs)


def _jax_array(args: Args) -> object:
    """JAX passes on how NumPy would make the array, and then its state."""
    return args[2] if len(args) > 2 and is_array(args[2]) else None


def _layout(args: Args) -> object:
    return Name("torch", args[0][:100].removeprefix("torch.")) if type(args[0]) is str else None


def _attribute(args: Args) -> object:
    """Before protocol 4, this is how a class inside another is named."""
    match args:
        case (Name(text=outer), str(inner)):
            return Name(outer, inner)
    return None


def _complex(args: Args) -> object:
    match args:
        case (float(real), float(imag)):
            return complex(real, imag)
    return None


def _mapping(args: Args) -> object:
    match args:
        case (Placeholder(kind="builtins.dict", pairs=pairs),) | (list(pairs),):
            return _record(pairs)
    return None


def _set(args: Args) -> object:
    return Placeholder.holding(SET, "items", args[0]) if type(args[0]) is list else None


def _bytes(args: Args) -> object:
    """Before protocol 3, bytes are spelled as text. They are encoded only if they are needed."""
    return Placeholder("builtins.bytes", args[:1])


def _reconstructed(args: Args) -> object:
    """Protocol 1 makes every object through this."""
    match args:
        case (kind, _, Placeholder(kind="builtins.dict", pairs=pairs)):
            made = Placeholder.of_call(kind, ())
            made.pairs = pairs
        case (kind, _, list(items)):
            made = Placeholder.of_call(kind, ())
            made.items = items
        case (kind, _, value):
            spread = value if type(value) is tuple else () if value is None else (value,)
            made = Placeholder.of_call(kind, spread)
        case _:
            return None
    return made


_RULES: dict[str, Callable[[Args], object]] = {
    **dict.fromkeys(
        (
            "torch._utils._rebuild_parameter",
            "torch._utils._rebuild_device_tensor_from_cpu_tensor",
            "torch._utils._rebuild_device_tensor_from_numpy",
            "torch._utils._rebuild_xla_tensor",
            "torch.nn.parameter.Parameter",
            "torch.jit._pickle.restore_type_tag",
            *(f"torch.jit._pickle.build_{of}list" for of in ("tensor", "int", "double", "bool")),
            "builtins.bytearray",
            SIZES,
        ),
        _first,
    ),
    "torch._utils._rebuild_parameter_with_state": _parameter_with_state,
    **dict.fromkeys(_FROM_TYPE, _subclass),
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch.serialization._get_layout": _layout,
    "jax._src.array._reconstruct_array": _jax_array,
    "builtins.getattr": _attribute,
    "builtins.complex": _complex,
    **dict.fromkeys((ORDERED_DICT, "collections.Counter"), _mapping),
    **dict.fromkeys((SET, "builtins.frozenset"), _set),
    "_codecs.encode": _bytes,
    "copyreg._reconstructor": _reconstructed,
}
