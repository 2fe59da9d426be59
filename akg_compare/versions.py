"""The oldest release of each optional library that works. An extra's bound binds only its users."""

import functools
import re
import sys

from akg_compare.errors import Error, TargetError
from akg_compare.forks import no_fork

# By module. `setup.cfg` has the same bounds.
OLDEST = {
    "gguf": "0.17",
    "h5py": "3.11",
    "jax": "0.6.2",
    "nanoarrow": "0.10",
    "onnx": "1.19",
    "onnxruntime": "1.22",
    "torch": "2.8",
    "torch._dynamo": "2.12",
}
# Later releases crash when this TVM serialises a function.
FFI = "0.1.14.post1"


def require_ffi(step: str) -> None:
    """Refuse a step that serialises TIR, if another package has replaced the pinned release."""
    if (found := installed("apache-tvm-ffi")) not in ("", FFI):
        raise TargetError(
            f"{step} needs apache-tvm-ffi {FFI}, and this is {found}; "
            f"run `pip install apache-tvm-ffi=={FFI}`"
        )


def require(module: str, step: str, error: type[Error] = TargetError) -> None:
    """Refuse a step if the library of an imported module is too old for it."""
    if is_too_old(module):
        package, oldest = module.partition(".")[0], OLDEST[module]
        raise error(
            f"{step} needs {package} {oldest} or later, and this is {_version(package)}; "
            f'run `pip install "{package}>={oldest}"`'
        )


def is_too_old(module: str) -> bool:
    # A copy with no version, such as the gguf in a checkout of llama.cpp, is let through.
    found = _release(_version(module.partition(".")[0]))
    return bool(found) and found < _release(OLDEST[module])


def _version(package: str) -> str:
    return str(getattr(sys.modules[package], "__version__", None) or installed(package))


@functools.cache
def installed(package: str) -> str:
    """Return a package's version without importing it, or "" if pip has no record of it."""
    with no_fork:
        from importlib import metadata
    return next((each.version for each in metadata.distributions(name=package)), "")


@functools.cache
def _release(version: str) -> list[int]:
    """A nightly build, such as 2.12.0a0+git1234, counts as the release that it leads to."""
    return [int(each) for each in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
