"""Turns object files and C into a shared library, with the system's C compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from akg_compare.errors import TargetError


def link(
    machine: str, modules: Sequence[Any], sources: dict[str, str], flags: Sequence[str]
) -> bytes:
    """Return the library of these LLVM modules and of the C files, by name, in `sources`."""
    is_native = machine == os.uname().machine
    compiler = shlex.split(
        (os.environ.get("CC") or "cc") if is_native else f"{machine}-linux-gnu-gcc"
    )
    if not shutil.which(compiler[0]):
        package = "gcc" if is_native else f"gcc-{machine.replace('_', '-')}-linux-gnu"
        raise TargetError(
            f"linking a kernel needs {compiler[0]}, which is not on PATH; install it, as in "
            f"`apt install {package}`"
        )
    with tempfile.TemporaryDirectory(prefix="akg-compare-") as folder:
        files = [name for name in sources if name.endswith(".c")]
        for name, text in sources.items():
            Path(folder, name).write_text(text)
        for number, module in enumerate(modules):
            files.append(f"kernel{number}.o")
            module.write_to_file(os.path.join(folder, files[-1]))
        command = [*compiler, "-shared", "-fPIC", "-s", "-o", "library.so", *files, *flags, "-lm"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise TargetError(f"{compiler[0]} could not link the kernel: {done.stderr.strip()}")
        return Path(folder, "library.so").read_bytes()
