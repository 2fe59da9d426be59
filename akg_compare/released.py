"""What the names in earlier releases' pickles are today. Only such a pickle imports this."""

import pkgutil
import sys
from pathlib import Path
from typing import Any, Self

from akg_compare import stored
from akg_compare.frontend.dispatch.blocks import BlockTask
from akg_compare.ir.ops import Op, Reduce
from akg_compare.ir.program import Program, Term
from akg_compare.ir.reductions import REDUCTIONS

# The private names that `stored.PARTS` does not have.
_PRIVATE = {
    "Program": "ir.program:Program",
    "Term": "ir.program:Term",
    "Export": "compiler.export.folder:Export",
    "Interface": "compiler.export.interface:Interface",
    "_NoSuchMethodError": "stored:MissingAttributeError",
    "_loaded": "released:_loaded",
    # The tasks of Dask graphs.
    "_Block": "released:_Block",
    "Block": "frontend.dispatch.blocks:BlockTask",
    **dict.fromkeys(("on_one_thread", "_on_one_thread"), "frontend.dispatch.blocks:on_one_thread"),
    "added": "frontend.dispatch.blocks:added",
    "_reduced": "frontend.dispatch.on_dask:_reduced",
    "_same": "frontend.dispatch.on_dask:_same",
}


def find(module: str, public: str, name: str) -> object:
    """Return what an old module called `name`. The module `public` has its public names."""
    home = sys.modules[public]
    if name in home.__all__:
        return getattr(home, name)
    if module.startswith("akg_compare.formats.") and name not in stored.PARTS:
        return type(name, (_ReaderState,), {})
    if name not in _PRIVATE:
        return stored.find(name, stored.PARTS)
    return pkgutil.resolve_name(f"akg_compare.{_PRIVATE[name]}")


class _ReaderState:
    """Stands for anything that a file's reader left in a `TensorMapping`, which reads it again."""

    def __new__(cls, *_: object) -> Self:
        return object.__new__(cls)

    def __setstate__(self, _: object) -> None: ...


def reopened(state: dict[str, Any]) -> object:
    """Return the `TensorMapping` of the path in an old one's state."""
    files, name = state["_files"], Path(state["_title"]).name
    is_scaled = any(type(each).__name__ == "ScaledTensor" for each in state["_tensors"].values())
    path = files.folder / name if name in files.read else files.folder
    return sys.modules["akg_compare"].open_tensors(path, dequantize=is_scaled)


def _upgraded(program: Program) -> Program:
    """In the first release, operations were strings, and each reduction was one."""
    terms = (
        Term(Op.REDUCE, operands, dtype, Reduce(op, *detail))  # type: ignore[misc]
        if op in REDUCTIONS
        else Term(Op(op), operands, dtype, detail)
        for op, operands, dtype, detail in program.terms
    )
    return Program(tuple(terms), *program[1:4])


def _loaded(export: Any) -> object:
    """The oldest protocols make a named tuple without the defaults of its newer fields."""
    name, interface, target, *files = export
    interface = type(interface)(*interface)._replace(program=_upgraded(interface.program))
    whole = type(export)(name, interface, type(target)(*target), *files)
    return pkgutil.resolve_name("akg_compare.compiler.export.kernel:Kernel")(whole)


class _Block(BlockTask):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(_upgraded(state["program"]), state["used"])
