"""The module names that the first release's pickles hold, and what they lead to now."""

import functools
import importlib
import sys
import types
from typing import Any

from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.program import Program, Term
from akg_compare.ir.reductions import REDUCTIONS

# Any other name in a module here is one of the package's public ones.
_MOVED = {
    **dict.fromkeys(("core", "core.axes", "core.complex_tensor", "core.dims", "core.errors"), ""),
    **dict.fromkeys(("core.spec", "front", "front.arithmetic", "front.comparisons"), ""),
    **dict.fromkeys(("front.reductions", "front.fusion", "front.specs", "front.tuning"), ""),
    **{f"front.diffing{name}": "" for name in ("", ".assertion", ".measure", ".report")},
    "core.program": ".ir.program",
    "core.scalars": ".ir.ops",
    "core.shapes": ".ir.shapes.rules",
    "front.blockwise": ".released",
    "front.cli": ".cli",
    "front.kernels": ".released",
    "front.symbolic": ".api.assumptions",
    "front.tracing": ".frontend.values",
    "runtime.exports": ".compiler.export.folder",
    "runtime.interface": ".compiler.export.interface",
    "schedules.general": ".schedules",
    "diffing": "",
    "diffing.assertion": ".verify.models.assertion",
    "diffing.comparison": ".verify.models.comparison",
    "diffing.criteria": ".verify.models.criteria",
    "diffing.measure": ".verify.tensors.measure",
    "diffing.moments": ".verify.tensors.moments",
    "diffing.outcome": ".verify.models.outcome",
    "diffing.recording": ".verify.models.recording",
    "diffing.report": ".verify.tensors.report",
    "diffing.result": ".verify.models.result",
    "export": "",
    "export.kernel": ".compiler.export.kernel",
    "formats": "",
    "formats.mapping": ".verify.formats.mapping",
    "ir.differences": ".verify.tensors.differences",
    "proofs": "",
    "proofs.assumptions": ".api.assumptions",
    "schedules.user_functions": ".schedules",
    "shapes": "",
    "shapes.axes": ".ir.shapes.axes",
    "shapes.dims": ".ir.shapes.dims",
    "shapes.rules": ".ir.shapes.rules",
    "shapes.spec": ".ir.shapes.spec",
    "shapes.views": ".ir.shapes.views",
    "trace": "",
    "trace.fusion": ".frontend.fusion",
    "trace.values": ".frontend.values",
    "tuning": "",
    "tuning.machine": ".compiler.tuning.machine",
    "tuning.searching": ".compiler.tuning.searching",
    "tuning.tune": ".compiler.tuning.tune",
    "dispatch": "",
    "dispatch.blocks": ".frontend.dispatch.blocks",
    "dispatch.on_dask": ".frontend.dispatch.on_dask",
}


def _find(module: str, name: str) -> Any:
    # pickle asks every module for a name whose home it seeks, and that must not import TVM.
    if name.startswith("__") or (module == ".schedules" and name != "schedule"):
        raise AttributeError(name)
    name = {"_NoSuchMethodError": "MissingAttributeError"}.get(name, name)
    moved = importlib.import_module(f"akg_compare{module}")
    return getattr(moved if hasattr(moved, name) else sys.modules["akg_compare"], name)


for _old, _new in _MOVED.items():
    _alias = sys.modules[f"akg_compare.{_old}"] = types.ModuleType(f"akg_compare.{_old}")
    vars(_alias).update(__getattr__=functools.partial(_find, _new), __path__=[])


def _upgraded(program: Any) -> Program:
    """Operations were strings, and each reduction was one."""
    terms = (
        Term(Op.REDUCE, operands, dtype, Reduce(op, *detail))
        if op in REDUCTIONS
        else Term(Op(op), operands, dtype, detail)
        for op, operands, dtype, detail in program.terms
    )
    return Program(tuple(terms), *program[1:4])


def _loaded(export: Any) -> Any:
    """The oldest protocols make a named tuple without the defaults of its newer fields."""
    name, interface, target, *files = export
    interface = type(interface)(*interface)._replace(program=_upgraded(interface.program))
    whole = type(export)(name, interface, type(target)(*target), *files)
    return _find(".compiler.export.kernel", "_loaded")(whole)


class _Block:
    """A task of a lazy Dask array."""

    program: Any
    used: tuple[int, ...]

    def __call__(self, *blocks: Any) -> Any:
        return _find(".frontend.dispatch.blocks", "Block")(_upgraded(self.program), self.used)(
            *blocks
        )


def _on_one_thread(*call: Any) -> Any:
    return _find(".frontend.dispatch.blocks", "on_one_thread")(*call)
