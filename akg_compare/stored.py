"""The names that new pickles hold. None tells where a definition is, so files can move freely.

A public object is pickled as `akg_compare.<name>`, and a private part of one as
`akg_compare.stored.<name>`. `released.py` has the names that earlier releases wrote.
"""

import pkgutil
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType

from akg_compare.forks import no_fork

# Public names, by their modules: those that are imported on first use, so that a process which only
# compares arrays starts sooner, and those that a worker is sent.
PUBLIC = {
    "assert_close": "verify.models.assertion",
    "Explanation": "frontend.explaining",
    "diff": "verify.tensors.measure",
    "DiffReport": "verify.tensors.report",
    "diff_all": "verify.models.comparison",
    "DiffResult": "verify.models.result",
    **dict.fromkeys(("record", "Recording"), "verify.models.recording"),
    "record_onnx": "verify.models.onnx_recording",
    **dict.fromkeys(("open_tensors", "TensorMapping"), "verify.formats.mapping"),
    **dict.fromkeys(("compile", "load", "Kernel"), "compiler.export.kernel"),
    **dict.fromkeys(("tune", "tune_machine", "TuneResult"), "compiler.tuning.tune"),
    **dict.fromkeys(("Dim", "Relation"), "ir.shapes.dims"),
    "Spec": "ir.shapes.spec",
}
# Private names, by their modules. To rename one, keep its old name in `released.py`.
PARTS = {
    "_Scope": "api.assumptions",
    "_unpickled": "compiler.export.kernel",
    "MissingAttributeError": "frontend.values",
    **dict.fromkeys(("Encoding", "Op"), "ir.ops"),
    "AxisError": "ir.shapes.rules",
    "Files": "verify.formats.checkpoint",
    "TensorInfo": "verify.formats.mapping",
    "Pooled": "verify.models.kinds",
    **dict.fromkeys(("Match", "Row", "Side"), "verify.models.outcome"),
    "_Idle": "verify.models.recording",
    "Baseline": "verify.tensors.baseline",
    "Sums": "verify.tensors.differences",
    "Moments": "verify.tensors.moments",
    **dict.fromkeys(("Pattern", "Period"), "verify.tensors.regions"),
    "Slice": "verify.tensors.slices",
}
# The packages and modules of earlier releases that are gone, and where their public names are.
_GONE = {
    **dict.fromkeys(("core", "front", "runtime.exports", "runtime.interface"), "akg_compare"),
    **dict.fromkeys(("diffing", "dispatch", "export", "formats", "ir.differences"), "akg_compare"),
    **dict.fromkeys(("proofs", "shapes", "trace", "tuning"), "akg_compare"),
    **dict.fromkeys(("schedules.general", "schedules.user_functions"), "akg_compare.schedules"),
}


def publish(module: str, values: Iterable[object] = ()) -> None:
    """Have pickle find `values` in `module`, and all that the tables list and is imported."""
    for value in values:
        value.__module__ = module
    for home, table in (("akg_compare", PUBLIC), (__name__, PARTS)):
        for name, place in table.items():
            if value := getattr(sys.modules.get(f"akg_compare.{place}"), name, None):
                value.__module__ = home


def find(name: str, table: dict[str, str] = PUBLIC) -> object:
    """Import a name of a table."""
    if name not in table:
        raise AttributeError(f"module 'akg_compare' has no attribute {name!r}")
    with no_fork:
        value = pkgutil.resolve_name(f"akg_compare.{table[name]}:{name}")
    publish("akg_compare")
    return value


def __getattr__(name: str) -> object:
    return find(name, PARTS)


class _OldModules:
    """Makes a module that is gone when a pickle imports it. It is asked after all other finders."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        for old, public in _GONE.items():
            if f"{name}.".startswith(f"akg_compare.{old}."):
                return ModuleSpec(name, self, loader_state=public, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, _: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        def find_old(name: str) -> object:
            if name.startswith("__") or not module.__spec__:
                raise AttributeError(name)
            with no_fork:
                find = pkgutil.resolve_name("akg_compare.released:find")
                return find(module.__name__, module.__spec__.loader_state, name)

        vars(module)["__getattr__"] = find_old


sys.meta_path.append(_OldModules())
