"""Pack the CUDA tests and the GPU benchmark for a machine with no network and no TVM.

That machine needs a GPU, torch, CuPy and NumPy. Every kernel is built here, with no GPU: the
tests' by running them on the emulator, and the benchmark's by planning its calls.
"""

from __future__ import annotations

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = "akg-compare-gpu"
MOST_BYTES = 64 * 2**20
TESTS = (
    *("runtime/test_cuda_calls.py", "interop/test_gpu_libraries.py", "export/test_compile.py"),
    *("interop/test_cuda_holding.py", "interop/test_cuda_graphs.py", "interop/test_dlpack.py"),
    *("api", "diffing/test_diff.py"),
)
# The CPU kernels that the tests and the rehearsal use must not depend on this machine's CPU.
_PORTABLE_CPU = {"x86_64": "x86-64-v2", "aarch64": "aarch64"}
_NOT_SOURCE = shutil.ignore_patterns("__pycache__", "*.so")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--architecture", required=True, help="that of the GPU, such as sm_90")
    add("-o", "--output", type=Path, required=True, metavar="FILE.tar.gz")
    add("--python", nargs="+", default=["3.11", "3.12", "3.13"], help="its possible versions")
    add("--scale", type=float, default=1.0, help="multiply the benchmark's sizes by this")
    add("-k", dest="only", metavar="EXPRESSION", help="only these tests, as for pytest")
    options = parser.parse_args()
    if not re.fullmatch(r"sm_\d{2,3}", options.architecture):
        parser.error(f"--architecture is {options.architecture}; write it as in sm_90")
    if options.output.is_dir():
        parser.error(f"--output is the folder {options.output}; name a file")
    options.output.parent.mkdir(parents=True, exist_ok=True)

    selection = "cuda or gpu_libraries"
    settings = {
        "EMULATED_ARCHITECTURE": options.architecture.removeprefix("sm_"),
        "AKG_COMPARE_CPU": _PORTABLE_CPU[platform.machine()],
        "BUNDLE_TESTS": " ".join(f"tests/{name}" for name in TESTS),
        "BUNDLE_SELECTION": f"({selection}) and ({options.only})" if options.only else selection,
        "AKG_COMPARE_TEST_ALL": "1",
        "BUNDLE_SCALE": str(options.scale),
    }
    with tempfile.TemporaryDirectory(dir=options.output.parent, prefix=".bundle-") as scratch:
        work = Path(scratch).resolve()
        bundle = work / NAME
        copy_sources(bundle, settings)
        wheel = build_wheel(work / "source", bundle / "wheels")
        download_wheels(bundle / "wheels", options.python)
        build_kernels(bundle, wheel, work / "site", settings)
        size = pack(bundle, work / "bundle.tar.gz")
        if size > MOST_BYTES:
            sys.exit(f"The bundle takes {size / 2**20:.0f} MiB; name fewer --python versions or -k")
        kernels = len(list(bundle.glob("home/kernels/*")))
        (work / "bundle.tar.gz").replace(options.output)
    print(f"Wrote {options.output}: {kernels} kernels, {size / 2**20:.1f} MiB")
    print(f"There, run: tar xf {options.output.name} && {NAME}/run.sh")


def copy_sources(bundle: Path, settings: dict[str, str]) -> None:
    """Copy what runs there, and write the settings that `run.sh` reads."""
    shutil.copytree(ROOT / "tools/bundle", bundle, ignore=_NOT_SOURCE)
    for folder in ("tests", "benchmarks"):
        shutil.copytree(ROOT / folder, bundle / folder, ignore=_NOT_SOURCE)
    # Or pytest would look for its settings in the folders above.
    (bundle / "pytest.ini").write_text("[pytest]\n")
    lines = (f"export {name}={shlex.quote(value)}\n" for name, value in settings.items())
    (bundle / "settings.sh").write_text("".join(lines))


def build_wheel(source: Path, wheels: Path) -> Path:
    """Build this package from a copy, so that nothing stale in the checkout gets in."""
    for folder in ("akg_compare", "schedules"):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=_NOT_SOURCE)
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, source)
    _python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", wheels, source)
    return next(wheels.glob("akg_compare-*.whl"))


def download_wheels(wheels: Path, versions: list[str]) -> None:
    """Fetch what the tests import, apart from NumPy, which that machine has."""
    download = ("-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={wheels}")
    _python(*download, "pytest", "platformdirs", "cachetools")
    tags = (f"--platform=manylinux{glibc}_{platform.machine()}" for glibc in ("_2_28", "2014"))
    matching = (*download, "--no-deps", *tags)
    for version in versions:
        _python(*matching, f"--python-version={version}", "ml_dtypes>=0.5")


def build_kernels(bundle: Path, wheel: Path, site: Path, settings: dict[str, str]) -> None:
    """Fill the bundle's cache. Its keys hash the package's code, so the wheel itself must run."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    home = str(bundle / "home")
    environment = os.environ | settings | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    environment |= {"AKG_COMPARE_HOME": home, "AKG_COMPARE_TEST_HOME": home}
    tests = (*settings["BUNDLE_TESTS"].split(), "-k", settings["BUNDLE_SELECTION"])
    for arguments in (("plan.py",), ("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)):
        _python(*arguments, folder=bundle, environment=environment)


def pack(bundle: Path, archive: Path) -> int:
    """Write the archive, and return its size."""
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(bundle, NAME)
    return archive.stat().st_size


def _python(
    *arguments: str | Path, folder: Path | None = None, environment: dict[str, str] | None = None
) -> None:
    words = [str(each) for each in arguments]
    if subprocess.run([sys.executable, *words], cwd=folder, env=environment).returncode:
        sys.exit(f"No bundle was written, because this failed: python {shlex.join(words)}")


if __name__ == "__main__":
    main()
