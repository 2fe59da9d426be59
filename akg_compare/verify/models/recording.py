"""Capturing what each module of a torch model returns."""

import contextlib
import dataclasses
import itertools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np

from akg_compare.api.extension import Array, frames, readable, write_whole
from akg_compare.errors import DTypeError, FormatError, OptionError, ShapeError, TargetError
from akg_compare.verify.formats.safetensors import save_in_order
from akg_compare.verify.models.containers import MAX_NESTING, children_of
from akg_compare.verify.models.objects import HiddenState, Leaf, Metadata
from akg_compare.verify.models.selection import NameFilter
from akg_compare.verify.text import counted, printable, some

ROOT = "<output>"
# Where torch.compile, FSDP and the checkpoint wrapper keep the module that they stand for.
_WRAPPED_AS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_Keys = tuple[object, ...]
# A `torch.nn.Module`. torch is optional, so its types are not at hand.
Module: TypeAlias = Any


class Recording(Mapping[str, Array]):
    """The tensors that `record` captured, by name, in the order in which their modules finished.

    It is a read-only mapping, so `diff_all` and `assert_close` take it as either side.
    """

    # Whether `record_onnx` made it.
    _is_export = False

    def __init__(self, tensors: dict[str, Array]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Array:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        size = sum(tensor.nbytes for tensor in self.values())
        return f"<Recording of {counted(len(self), 'tensor')}, {size:,} bytes>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that keeps the order, whole or not at all."""
        if not isinstance(path, str | os.PathLike):
            raise DTypeError(f"path is a {type(path).__name__}; pass the name of a file")
        if not str(os.fspath(path)).lower().endswith(".safetensors"):
            cause = f"path {os.fspath(path)!r} would not be read as safetensors"
            raise OptionError(f"{cause}; end it in .safetensors")
        if not self:
            raise FormatError("the recording is empty; call the model inside the `with` block")
        with write_whole(path) as draft:
            save_in_order(self._tensors, draft, self._is_export)


def module_of(name: str) -> str:
    """Return a recorded name without its call and its part."""
    return name.partition(":")[0].partition("#")[0]


def is_export(value: object) -> bool:
    return isinstance(value, Recording) and value._is_export


@contextlib.contextmanager
def record(
    model: Module,
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    keep_on_device: bool = False,
) -> Iterator[Recording]:
    """Capture a copy of what each module of a torch model returns inside the `with` block.

    `include` and `exclude` are globs of module names. The copies go to the host, unless
    `keep_on_device` is set. The model itself is `<output>`, a second call of a module is `name#2`,
    and the parts of a nested output are `name:key`; the first item of a tuple is plain `name`.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(inplace=True))
    >>> with ac.record(model) as activations:
    ...     _ = model(torch.ones(2, 4))
    >>> list(activations), activations["0"].shape
    (['0', '1', '<output>'], torch.Size([2, 8]))
    """
    if (torch := sys.modules.get("torch")) is None or not isinstance(model, torch.nn.Module):
        raise DTypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    if isinstance(_unwrapped(model), torch.jit.ScriptModule):
        cause = "model is a ScriptModule, whose layers run no hooks"
        raise DTypeError(f"{cause}; record it before it is scripted or traced")
    if not isinstance(keep_on_device, bool):
        raise OptionError(f"keep_on_device is {keep_on_device!r}; pass True or False")
    modules = select(dict(_named_modules(model, "", set())), include, exclude)
    tensors: dict[str, Array] = {}
    left_out: list[str] = []
    with contextlib.ExitStack() as undo:
        if any(map(_is_compiled, model.modules())):
            # Code that is already compiled would skip the hooks, and say nothing.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            warnings.warn("a compiled model runs eagerly while it is recorded", RuntimeWarning, 3)
        for name, module in modules:
            hook = _Hook(name, tensors, left_out, keep_on_device)
            # A ScriptModule hides the method, but runs its hooks when Python calls it.
            undo.enter_context(torch.nn.Module.register_forward_hook(module, hook))
        yield Recording(tensors)
    if not tensors:
        cause = "nothing was recorded, as no selected module returned a tensor"
        fix = "call the model inside the `with` block, and outside any compiled function"
        warnings.warn(f"{cause}; {fix}", RuntimeWarning, 3)
    elif left_out:
        cause = f"not recorded, so not compared: {printable(some(left_out))}"
        warnings.warn(f"{cause}; compare these separately, or return tensors", RuntimeWarning, 3)


@dataclasses.dataclass(eq=False)
class _Hook:
    name: str
    tensors: dict[str, Array]
    left_out: list[str]
    keep_on_device: bool
    calls: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))

    def __call__(self, module: Module, inputs: object, output: object) -> None:
        call = next(self.calls)
        stem = self.name if call == 1 else f"{self.name}#{call}"
        for keys, tensor in _parts_of(output, (), stem):
            name = stem if all(key == 0 for key in keys) else f"{stem}:{'.'.join(map(str, keys))}"
            if not isinstance(tensor, sys.modules["torch"].Tensor):
                kind = "private" if isinstance(tensor, HiddenState) else type(tensor).__name__
                self.left_out.append(f"{name} ({kind})")
                continue
            copy = _copy(tensor, f"the output of {printable(name)}", self.keep_on_device)
            # Modules and keys can be called anything, these marks included.
            while name == "__metadata__" or self.tensors.setdefault(name, copy) is not copy:
                name += "'"

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A model that is copied or pickled inside the block must not go on recording."""
        return _Idle, ()


class _Idle:
    def __call__(self, *_: object) -> None:
        pass


def _unwrapped(module: Module) -> Module:
    nn = sys.modules["torch"].nn
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        cause = "model is a DataParallel whose replicas finish in no fixed order"
        raise TargetError(f"{cause}; record and call its `.module`")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    inner = [child for name, child in module.named_children() if name in _WRAPPED_AS]
    return _unwrapped(inner[0]) if inner else module


def _is_compiled(module: Module) -> bool:
    return (
        "_orig_mod" in module._modules
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    )


def _named_modules(module: Module, name: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
    """Yield each module once, under the first name that it would have with no wrappers."""
    if id(module := _unwrapped(module)) in seen:
        return
    seen.add(id(module))
    yield name, module
    if not isinstance(module, sys.modules["torch"].jit.ScriptModule):
        for key, child in module.named_children():
            yield from _named_modules(child, f"{name}.{key}" if name else key, seen)


def select(
    modules: dict[str, Module], include: object, exclude: object
) -> list[tuple[str, Module]]:
    named = [(name or ROOT, module) for name, module in modules.items()]
    selection = NameFilter(include=_globs(include, "include"), exclude=_globs(exclude, "exclude"))
    for glob in selection.include:
        if not any(fnmatchcase(name, glob) for name, _ in named):
            first = printable(", ".join(name for name, _ in named[:6]))
            raise OptionError(f"include={glob!r} matches no module; the names start with {first}")
    if not (chosen := [each for each in named if selection.wants(each[0])]):
        raise OptionError("exclude leaves no module to record; narrow it")
    return chosen


def _globs(given: Leaf, argument: str) -> list[str]:
    globs = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(glob, str) for glob in globs):
        raise OptionError(
            f"{argument} is {given!r}; pass a glob of module names, or a list of them"
        )
    return globs


def _parts_of(
    value: Leaf, keys: _Keys, name: str, entered: tuple[int, ...] = ()
) -> Iterator[tuple[_Keys, Leaf]]:
    """Yield the parts of an output, with its arrays and numbers as tensors."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        yield keys, value
        return
    is_numeric = isinstance(value, int | float | complex | np.ndarray | np.generic)
    if is_numeric and (array := np.asarray(value)).dtype.kind in "biufc":
        yield keys, torch.from_numpy(array.astype(array.dtype.newbyteorder("=").str, "C"))
        return
    # An object's private number or flag is not part of its output.
    if (
        id(value) in entered
        or isinstance(value, Metadata)
        or (isinstance(value, HiddenState) and value.mark)
    ):
        return
    is_container = isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)
    if value is None or (not is_container and frames.library_of(value) == "transformers"):
        return
    # An object that a layer returns, as a cache is, shows in what the later layers return.
    items = children_of(value) if is_container or name.partition("#")[0] == ROOT else None
    if items is None:
        yield keys, value
        return
    entered = entered if is_container else (*entered, id(value))
    for key, item in items.items():
        if len(keys) == MAX_NESTING:
            cause = f"the output of {printable(name)} nests deeper than {MAX_NESTING} levels"
            raise ShapeError(f"{cause}, or contains itself; exclude that module")
        step = str(key) if isinstance(value, Mapping) else key
        yield from _parts_of(item, (*keys, step), name, entered)


def _copy(tensor: Array, name: str, keep_on_device: bool) -> Array:
    torch = sys.modules["torch"]
    with torch.no_grad():
        if tensor.is_nested:
            tensor = tensor.to_padded_tensor(0.0)
        elif tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        tensor = readable(tensor, name).detach().as_subclass(torch.Tensor)
        device = tensor.device if keep_on_device else "cpu"
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)
