"""Keras's int8 layers, whose codes are divided by their scales. Its files number the variables."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from akg_compare.verify.formats.blocks import Boxes
from akg_compare.verify.formats.quantised.grids import Grid
from akg_compare.verify.formats.scaling import Scaling, unknown
from akg_compare.verify.formats.source import Json
from akg_compare.verify.formats.tensors import FileTensor, StoredTensor

_CONFIG = "model_config"
_NUMBERED = re.compile(r"((?:.*/)?vars/)[0-9]+")
# In memory, variables have their names. Each is given with the axis of its scales.
_NAMED = re.compile(r"(?:.*[./])?(kernel|embeddings|reverse_embeddings)")
_AXES = {"kernel": 1, "embeddings": 0, "reverse_embeddings": 1}
# A layer in a list is saved under the name of its class.
_CLASS = re.compile(r"(?:.*/)?layers/(?:(dense)|(?:reversible_)?embedding)(?:_\d+)?/vars/0")
_ATTENTION = re.compile(r"(?:multi_head|grouped_query)_attention(?:_\d+)?/\w+/(?:vars/0|kernel)$")
_OTHER = unknown("a Keras layer that is not int8")
_OPEN = (
    "has axes of one size, and nothing says which of them its scales follow; make its layer "
    "one of a Sequential or functional model, and save that as .keras"
)
_SAMPLED_CHANNELS = 16


def keras_scalings(
    held: Mapping[str, FileTensor], settings: Mapping[str, Json]
) -> dict[str, Scaling]:
    stored = {name: each for name, each in held.items() if isinstance(each, StoredTensor)}
    models = [key for key in settings if key.endswith(_CONFIG)]
    equations = dict(
        n for key in models for n in _equations(settings, key, key.removesuffix(_CONFIG))
    )
    layers: dict[str, list[str]] = defaultdict(list)
    found: dict[str, Scaling] = {}
    for name, tensor in stored.items():
        if numbered := _NUMBERED.fullmatch(name):
            layers[numbered[1]].append(name)
        elif _is_codes(tensor) and (named := _NAMED.fullmatch(name)) and f"{name}_scale" in stored:
            found[name] = _scaling(name, f"{name}_scale", _AXES[named[1]], stored, equations)
    for layer, names in layers.items():
        codes = [name for name in names if _is_codes(stored[name])]
        own = [f"{layer}{number}" for number in range(len(names))]
        if not codes or len(names) == 1:
            continue
        if set(own) == set(names) and codes == own[:1] and len(own) <= 3:
            # The kernel or the embeddings, a bias if there is one, and the scales.
            listed = _CLASS.fullmatch(own[0])
            axis = 1 if len(own) == 3 else int(bool(listed[1])) if listed else None
            found[own[0]] = _scaling(own[0], own[-1], axis, stored, equations)
        elif set(own) == set(names) and _is_reversible([stored[name] for name in own]):
            found[own[0]] = _scaling(own[0], own[1], 0, stored, equations)
            found[own[2]] = _scaling(own[2], own[3], 1, stored, equations)._replace(name=own[1])
        else:
            found |= {name: Scaling(name, problem=_OTHER) for name in codes}
    return found


def holds_int4(weight: StoredTensor, grid: Grid) -> bool:
    """Tell pairs of int4 from int8, which have the same shapes and type in a file.

    Each channel of int8 reaches 127, unless it is all zeros, and no int4 is ever -8.
    """
    shape = weight.layout.shape
    shared = tuple(axis for axis, count in enumerate(grid.cells) if count == 1)
    box = tuple(
        slice(0, n if a in shared else min(n, _SAMPLED_CHANNELS)) for a, n in enumerate(shape)
    )
    (sample,) = (np.array(each) for each in weight.read(Boxes.of(shape, [box])))
    peaks = np.abs(sample.astype(np.int16)).max(shared, initial=0)
    return bool(np.mean(peaks % 127 == 0) <= 0.5 and not (sample & 15 == 8).any())


def _is_codes(tensor: StoredTensor) -> bool:
    return tensor.stored_dtype in ("int8", "uint8") and len(tensor.layout.shape) > 1


def _is_reversible(variables: list[StoredTensor]) -> bool:
    """Whether they are an embedding and its untied reverse, each with its scales."""
    table, *others = (each.layout.shape for each in variables)
    return others == [table[:1], table[::-1], table[:1]]


def _scaling(
    name: str,
    scale: str,
    axis: int | None,
    stored: Mapping[str, StoredTensor],
    equations: Mapping[str, str],
) -> Scaling:
    """`axis` is that of a Dense or an Embedding, if it is known which this is."""
    weight, sizes = stored[name], stored[scale].layout.shape
    shape, counts = weight.layout.shape, tuple(size for size in sizes if size != 1)
    choices: Iterable[tuple[int, ...]] = itertools.permutations(range(len(shape)), len(counts))
    if len(shape) > 8 or not sizes or weight.stored_dtype != "int8":
        choices = []
    elif len(sizes) == 1 and len(shape) == 2:
        choices = choices if axis is None or not counts else [(axis,)]
    elif equation := equations.get(name):
        # An EinsumDense lays its scales out as its output is.
        kernel, _, output = equation.partition(",")[2].partition("->")
        kept = [kernel.index(label) for label in output if label in kernel]
        choices = [tuple(n for n in kept if shape[n : n + 1] not in ((), (1,)))]
    elif _ATTENTION.search(name):
        choices = [tuple(n for n, size in enumerate(shape) if size != 1)[-len(counts) :]]
    fitting = [axes for axes in choices if tuple(shape[n] for n in axes) == counts]
    if len(fitting) != 1:
        return Scaling(name, problem=_OPEN if fitting else _OTHER)
    return Scaling(name, (scale,), axes=fitting[0], divides=True)


def _equations(settings: Mapping[str, Json], model: str, path: str) -> Iterator[tuple[str, str]]:
    """Yield the kernel and the equation of each EinsumDense that a model's config lists."""
    seen: Counter[str] = Counter()
    for place in itertools.count():
        layer = f"{model}.config.layers.{place}"
        if not (kind := str(settings.get(f"{layer}.class_name", ""))):
            return
        number = f"_{seen[kind]}" if seen[kind] else ""
        seen[kind] += 1
        if kind == "EinsumDense":
            equation = str(settings.get(f"{layer}.config.equation", ""))
            yield f"{path}layers/einsum_dense{number}/vars/0", equation
        elif kind in ("Sequential", "Functional"):
            yield from _equations(settings, layer, f"{path}layers/{kind.lower()}{number}/")
