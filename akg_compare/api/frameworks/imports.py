"""Registers with torch or JAX when it is imported, whether before this package or after.

The first call would be too late: `torch.compile` and saved programs need it before that.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from akg_compare import versions

# A framework's module, and ours that registers with it.
_WAITING = {
    "jax": "akg_compare.api.frameworks.jax_calls",
    "torch": "akg_compare.api.frameworks.torch_op",
    "torch._dynamo": "akg_compare.api.frameworks.torch_compile",
}


def watch() -> None:
    sys.meta_path.insert(0, _Watcher())
    for name in [*_WAITING]:
        if sys.modules.get(name):
            _register(name)


def _register(name: str) -> None:
    try:
        ours = _WAITING.pop(name, None)
        if ours and not versions.is_too_old(name):
            importlib.import_module(ours)
        elif ours and name == "torch._dynamo":
            importlib.import_module("akg_compare.api.frameworks.torch_entries").refuse()
    except Exception as error:
        # A release that we do not fit must still import, and run plain calls.
        cause = f"akg-compare cannot register with this {name} ({error!r})"
        warnings.warn(f"{cause}; call it outside its tracers", RuntimeWarning, stacklevel=2)


class _Watcher:
    """An import hook that wraps the usual loader, to learn when a module has been imported."""

    def __init__(self) -> None:
        # Another library's finder may ask all the others in turn, as this one does.
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _WAITING or name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            specs = (each.find_spec(name, path, target) for each in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._asking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            reporting: Any = _Reporting(spec.loader)
            spec.loader = reporting
        return spec


class _Reporting:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module.__spec__.name)
