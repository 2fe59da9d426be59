"""Turns object files and C into a shared library, with the system's C compiler or with Zig's."""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from akg_compare.errors import OptionError, TargetError
from akg_compare.runtime import settings

_NATIVE = Path(settings.__file__).with_name("native")
_C_FLAGS = ("-O1", "-w", "-fPIC", "-ffp-contract=off", "-pthread", f"-I{_NATIVE}")


class LlvmModule(Protocol):
    def write_to_file(self, path: str, /) -> None: ...


def link(
    machine: str, modules: Sequence[LlvmModule], sources: Mapping[str, str], flags: Sequence[str]
) -> bytes:
    """Return the library of these LLVM modules and of the files, by name, in `sources`.

    With any sources it holds our own runtime too, so that it needs no other library.
    """
    compiler, files = _compiler(machine), [name for name in sources if name.endswith(".c")]
    with tempfile.TemporaryDirectory(prefix="akg-compare-") as folder:
        for name, text in sources.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        for number, module in enumerate(modules):
            files.append(f"kernel{number}.o")
            module.write_to_file(os.path.join(folder, files[-1]))
        if sources:
            Path(folder, "runtime.o").write_bytes(_runtime(*compiler))
            files += ["runtime.o", *_C_FLAGS, "-ldl", "-Wl,-Bsymbolic"]
        return _run([*compiler, "-shared", "-s", *files, *flags, "-lm"], folder)


@functools.cache
def _runtime(*compiler: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="akg-compare-") as folder:
        return _run([*compiler, "-c", *_C_FLAGS, "-O2", str(_NATIVE / "export.c")], folder)


def _compiler(machine: str) -> list[str]:
    is_native = machine == os.uname().machine
    try:
        chosen = shlex.split(os.environ.get("CC", "")) if is_native else []
    except ValueError as error:
        raise OptionError(f"CC is {os.environ['CC']!r}: {error}; correct it or unset it") from None
    program, *options = chosen or ["cc" if is_native else f"{machine}-linux-gnu-gcc"]
    if found := shutil.which(program):
        return [os.path.abspath(found), *options]
    if not chosen and (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        return [str(Path(zig.origin).with_name("zig")), "cc", f"--target={machine}-linux-gnu.2.28"]
    package = "gcc" if is_native else f"gcc-{machine.replace('_', '-')}-linux-gnu"
    raise TargetError(
        f"linking a kernel needs {program}, which is not on PATH; install it, as in `apt install "
        f'{package}`, or {"unset CC and " * bool(chosen)}run `pip install ".[toolchain]"` in a '
        "checkout of akg-compare"
    )


def _run(command: list[str], folder: str) -> bytes:
    # Zig builds its C library's stubs once, and needs a folder to keep them in.
    try:
        (kept := settings.cache_folder().absolute() / "zig").parent.mkdir(0o700, True, True)
    except (OSError, OptionError):
        kept = Path(folder, "zig")
    kept = kept if os.access(kept.parent, os.W_OK) else Path(folder, "zig")
    environment = {"ZIG_GLOBAL_CACHE_DIR": str(kept), "ZIG_LOCAL_CACHE_DIR": folder} | os.environ
    command = [*command, "-o", "made.o"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
    if done.returncode or not Path(folder, "made.o").exists():
        said = done.stderr.decode(errors="replace").strip()
        raise TargetError(f"{command[0]} could not link the kernel: {said}; check CC and TMPDIR")
    return Path(folder, "made.o").read_bytes()
