"""The calls in a torch pickle that only wrap or spell a value, each reduced to that value.

So a dict, a parameter or a number looks the same under every protocol and release.
"""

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
# These return their first argument, as far as its values go.
_WRAPPERS = {
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_xla_tensor",
    "torch.nn.parameter.Parameter",
    "torch.jit._pickle.restore_type_tag",
    *(f"torch.jit._pickle.build_{of}list" for of in ("tensor", "int", "double", "bool")),
    "builtins.bytearray",
    SIZES,
}


def stand_in(callee: object, args: tuple[Pickled, ...]) -> object:
    """Return what stands for the result of a call: a placeholder, unless its form is known."""
    value = _reduced(callee.text, args) if isinstance(callee, Name) and args else None
    return Placeholder.of_call(callee, args) if value is None else value


def _reduced(call: str, args: tuple[Pickled, ...]) -> object:
    match call, args:
        case _ if call in _WRAPPERS:
            return args[0]
        case "torch._utils._rebuild_parameter_with_state", (tensor, _, _, state):
            return _with_state(tensor, state)
        case _, (Name() as rebuild, kind, inner, state) if call in _FROM_TYPE:
            if rebuild.text == "torch._utils._rebuild_wrapper_subclass":
                # It has no data of its own: its attributes hold it.
                return _with_state(Placeholder.of_call(kind, ()), state)
            if isinstance(inner, tuple) and rebuild.text not in _FROM_TYPE:
                return _with_state(stand_in(rebuild, inner), state)
        case "torch._utils._rebuild_sparse_tensor", (Name(text=layout), tuple(parts)):
            if names := _SPARSE_PARTS.get(layout):
                shape = Placeholder(SIZES, parts[len(names) : len(names) + 1])
                return _dict([*zip(names, parts, strict=False), ("shape", shape)])
        case "torch._utils._rebuild_nested_tensor", (_, _, _, _):
            return _dict([*zip(("values", "sizes", "strides", "offsets"), args, strict=True)])
        case "torch.serialization._get_layout", (str(layout), *_):
            return Name("torch", layout[:100].removeprefix("torch."))
        # JAX passes on how NumPy would make the array, and then its state.
        case "jax._src.array._reconstruct_array", (_, _, state, *_) if is_array(state):
            return state
        # Before protocol 4, this is how a class inside another is named.
        case "builtins.getattr", (Name(text=outer), str(inner)):
            return Name(outer, inner)
        case "builtins.complex", (float(real), float(imag)):
            return complex(real, imag)
        case "collections.OrderedDict" | "collections.Counter", (
            Placeholder(kind="builtins.dict", pairs=pairs) | list(pairs),
        ):
            return _dict(pairs)
        case "builtins.set" | "builtins.frozenset", (list(items), *_):
            return Placeholder.holding(SET, "items", items)
        # Before protocol 3, bytes are spelled as text. They are encoded only if they are needed.
        case "_codecs.encode", _:
            return Placeholder("builtins.bytes", args[:1])
        # Protocol 1 makes every object through this.
        case "copyreg._reconstructor", (kind, _, value):
            return _reconstructed(kind, value)
    return None


def _with_state(tensor: object, state: object) -> Placeholder | None:
    if not isinstance(tensor, Placeholder):
        return None
    tensor.add("states", [state])
    return tensor


def _dict(pairs: Pickled) -> Placeholder:
    return Placeholder.holding(DICT, "pairs", pairs)


def _reconstructed(kind: object, value: object) -> Placeholder:
    made = Placeholder.of_call(kind, ())
    if isinstance(value, Placeholder) and value.kind == DICT:
        made.pairs = value.pairs
    elif isinstance(value, list):
        made.items = value
    elif value is not None:
        made.args = value if isinstance(value, tuple) else (value,)
    return made
