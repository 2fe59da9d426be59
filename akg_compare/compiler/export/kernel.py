"""`compile` and `load`: a kernel with a fixed signature, which ships without the compiler."""

from __future__ import annotations

import os
import re
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from akg_compare.compiler.export.design import Design, checked, is_tvms
from akg_compare.compiler.export.design import read as read_te
from akg_compare.compiler.export.entry import LibraryRunner
from akg_compare.compiler.export.folder import Export, check_name, read, write
from akg_compare.compiler.export.interface import Interface
from akg_compare.dtypes import SCALAR_TYPES
from akg_compare.errors import DTypeError, FormatError, TargetError
from akg_compare.frontend import signatures
from akg_compare.frontend.annotated import units
from akg_compare.frontend.dispatch.function import Function, Results, Specialised
from akg_compare.frontend.values import Traced
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns import labels, reading
from akg_compare.interop.kinds import place_of
from akg_compare.ir.operands import Kind
from akg_compare.ir.shapes.spec import Spec
from akg_compare.runtime import _native, cache, processors, records
from akg_compare.runtime.choosing import target_of
from akg_compare.runtime.targets import Target

_PICKLE_VERSION = 1
_UNSET: Mapping[str, int] = types.MappingProxyType({})
_LIBRARY = "akg_compare.compiler.export.library"


def compile(
    function: Any,
    /,
    *specs: object,
    target: object = "cpu",
    schedule: object = _UNSET,
    **options: object,
) -> Kernel:
    """Compile an operator or a fused function for these inputs, or a function of your own TE.

    A name in a spec's shape is a run-time size, and a Python scalar stands for a run-time scalar
    of its type. An array stands for its spec, and its strides get the fastest code. Keywords such
    as `axis` or `tolerance` are fixed in the kernel. `schedule` sets any of the kernel's `choices`.
    A function from `te.create_prim_func` needs no specs: its kernel takes the inputs and returns
    the outputs.

    >>> kernel = ac.compile(ac.less, ac.Spec(("n",), "float32"), 0.0)
    >>> kernel(np.float32([1, 2, 3]), 2.5)
    array([ True,  True, False])
    >>> ac.compile(ac.less, np.zeros(100, "float32"), 0.0, schedule={"lanes": 8}).choices["lanes"]
    8
    """
    is_given = schedule is not _UNSET and callable(function) and not is_tvms(function)
    if is_given and "schedule" in signatures.signature_of(function).parameters:
        options["schedule"], schedule = schedule, _UNSET
    asked = checked(_UNSET if schedule is None else schedule)
    if is_tvms(function):
        machine = target_of(target)
        own = read_te(function, specs, options, machine.kind == "cuda")
        name, design = (
            own.name,
            Design(own, Interface.of_users(own), processors.fitted(machine), {}),
        )
    else:
        call, machine = signatures.trace(function, specs, options), target_of(target)
        interface = Interface.of(call.program, call.is_tuple, call.ports, machine.kind == "cuda")
        design = Design(call.program, interface, processors.fitted(machine), call.strides)
        name = signatures.name_of(function)
    recorded = [records.choices_for(s.signature, machine, s.elements) for s in design.first_steps]
    design = design._replace(recorded=recorded, asked=asked)
    name = "ac_" + re.sub("[^A-Za-z0-9]+", "_", name).strip("_")[:48]
    return Kernel(_built(name, design), design)


def _built(name: str, design: Design) -> Export:
    is_cuda = design.target.kind == "cuda"
    library, about = cache.built(f"{_LIBRARY}:build", name, design, is_cuda=is_cuda)
    return Export(name, design.interface, design.target._replace(defaults=()), library, *about)


def load(folder: str | os.PathLike[str]) -> Kernel:
    """Return the kernel that `Kernel.export` wrote. TVM is not needed.

    Calling it runs the folder's native code, so load only what you trust.

    >>> _ = ac.compile(ac.less, ac.Spec(("n",), "int8"), 0).export("below")
    >>> ac.load("below")(np.int8([-1, 1]), 0)
    array([ True, False])
    """
    return Kernel(read(folder))


def _unpickled(version: int, *fields: Any) -> Kernel:
    if version != _PICKLE_VERSION:
        raise FormatError(f"the kernel's pickle has format version {version}; upgrade akg-compare")
    name, signature, target, *files = fields
    return Kernel(Export(name, Interface.from_json(signature), Target(*target), *files))


class Kernel:
    """What `compile` and `load` return. Call it with the inputs in order, and perhaps `out=`."""

    def __init__(self, export: Export, design: Design | None = None) -> None:
        self._export, self._design = export, design
        fixed, has_families = _Fixed(export), export.target.kind == "cuda"
        self._call = _native.dispatcher((fixed.table, fixed.route, has_families, False), True)

    def __call__(self, /, *operands: object, out: object = None) -> Any:
        return self._call(None, out, operands)

    @property
    def inputs(self) -> tuple[Spec | type, ...]:
        """A spec for each array, and the type of each Python scalar."""
        ports = self._export.interface.inputs
        return tuple(port if isinstance(port, Spec) else SCALAR_TYPES[port] for port in ports)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self._export.interface.outputs

    @property
    def target(self) -> str:
        """The name of the hardware that it needs, such as `x86-64-v3` or `sm_90`."""
        return self._export.target.name

    @property
    def is_tuned(self) -> bool:
        """Whether `compile` scheduled it by a tuning record."""
        return bool(self._design and any(self._design.recorded))

    @property
    def choices(self) -> dict[str, int]:
        """The numbers that scheduled it. With several passes, each name ends in its pass's."""
        return dict(self._export.choices)

    @property
    def valid_choices(self) -> dict[str, tuple[int, ...]]:
        """The values that `schedule=` may give each choice. An exported kernel keeps none."""
        return {name: tuple(values) for name, values in self._export.valid_choices.items()}

    def source(self, form: str = "tir") -> str:
        """Return the kernel's code after one of the compiler's passes.

        They are "te", "inline", "schedule" and "loops"; then for a CPU "stream", "vectorize",
        "shuffle", "builtins", "tir", "llvm" and "asm"; or for CUDA "ssa", "tir", "cuda" and "ptx".
        """
        return cache.compiler().call(f"{_LIBRARY}:source", self._compiled_from(), form)

    def export(self, folder: str | os.PathLike[str], name: str | None = None) -> Path:
        """Write a folder with the library, a C header and a manifest. `name` is the function's."""
        if name is None or name == self._export.name:
            return write(self._export, folder)
        check_name(name)
        return write(_built(name, self._compiled_from()), folder)

    def _compiled_from(self) -> Design:
        if self._design is None:
            fix = "use ac.compile for its source or another name"
            raise TargetError(f"a loaded kernel has only its machine code; {fix}")
        return self._design

    def __reduce__(self) -> tuple[object, ...]:
        name, interface, target, *files = self._export
        return _unpickled, (_PICKLE_VERSION, name, interface.to_json(), tuple(target), *files)

    def __repr__(self) -> str:
        inputs = ", ".join(getattr(each, "__name__", None) or repr(each) for each in self.inputs)
        return f"<kernel {self._export.name}({inputs}) for {self.target}>"


class _Fixed(Function):
    """Checks each call against the one signature that was compiled."""

    def __init__(self, export: Export) -> None:
        super().__init__()
        self._interface, self._kind = export.interface, export.target.kind
        runner = LibraryRunner(self._interface, export.library, export.target)
        self._only = Specialised(Results((), self._interface.is_tuple), runner)

    def names(self, options: object, count: int) -> Sequence[str]:
        names = self._interface.program.names
        if count != len(names):
            raise DTypeError(f"the kernel takes {', '.join(names)} and out, but got {count} inputs")
        return names

    def traced(self, options: object, kinds: tuple[Kind, ...], shapes: object = ()) -> Specialised:
        self._interface.check_types(kinds)
        return self._only

    def route(self, options: object, out: Any, operands: tuple[Any, ...]) -> Any:
        if out is None and len(operands) == len(self._interface.inputs) + 1:
            return self.call(options, operands[-1], *operands[:-1])
        place = place_of(*operands, out)
        if place > Place.GPU or any(isinstance(each, Traced) for each in operands):
            raise DTypeError(
                "a compiled kernel takes arrays in memory; give traced, wrapped or distributed "
                "values, TE tensors and Dask arrays to the function itself"
            )
        if (place is Place.GPU) != (self._kind == "cuda"):
            wanted = "a GPU" if self._kind == "cuda" else "the CPU"
            raise TargetError(
                f"the kernel is for {wanted} and its operands are not there; move them, or "
                "compile for their device"
            )
        names = self.names(options, len(operands))
        labels.check(zip(names, operands, strict=True))
        units.check_operands("a compiled kernel", map(reading.read, operands, names))
        return super().route(options, out, operands)
