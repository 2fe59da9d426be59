"""The folder of an exported kernel: a library, a C header and `manifest.json`."""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from akg_compare.compiler.export.interface import Interface, Json
from akg_compare.errors import DTypeError, FormatError, OptionError
from akg_compare.runtime import targets

# Version 2 may have found lengths, `max` and `min` of sizes, and powers of scalars. An export with
# none of those is of version 1.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"

_LOCK_SECONDS = 5
_IDENTIFIER = "[A-Za-z][A-Za-z0-9_]{0,63}"
_C_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept
    const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true try typedef typeid typename
    typeof union unsigned using virtual void volatile wchar_t while xor xor_eq main linux unix
    alloca assert complex errno fpclassify isfinite isgreater isgreaterequal isless islessequal
    islessgreater isnormal isunordered offsetof signbit std
"""
# The library's own symbols and types, and the forms of C's types and macros.
_RESERVED = re.compile(
    r"akg_(run|runner|entry|cpu_has|queue|gpu|launch|number|caller|float_state|(kernel|cuda|set|limit|own).*)|.*_t|cu[A-Z].*|"
    r"AKG_.*|[A-Z0-9_]+"
)


class Export(NamedTuple):
    """All that an export holds. `name` is its C function."""

    name: str
    interface: Interface
    target: targets.Target
    library: bytes
    header: str
    # The schedule's choices and their valid values, for people to read.
    choices: Mapping[str, int] = {}
    valid_choices: Mapping[str, Sequence[int]] = {}


def check_name(name: object) -> None:
    """Refuse a name that cannot be a C function's."""
    if not (isinstance(name, str) and re.fullmatch(_IDENTIFIER, name)):
        fix = "use up to 64 ASCII letters, digits and underscores, from a letter"
        raise OptionError(f"name is {name!r}; {fix}")
    # A program that linked it would have that function of the C library replaced.
    is_taken = any(hasattr(ctypes.CDLL(library), name) for library in ("libc.so.6", "libm.so.6"))
    if is_taken or name in _C_WORDS.split() or _RESERVED.fullmatch(name):
        fix = f"add a prefix, as in 'my_{name}'"
        raise OptionError(f"name is {name!r}, which C uses or reserves; {fix}")


def write(export: Export, folder: str | os.PathLike[str]) -> Path:
    """Write the folder whole or not at all. It may replace an empty one or an earlier export."""
    final = Path(os.path.realpath(_path(folder)))
    final.parent.mkdir(parents=True, exist_ok=True)
    with _locked(final):
        _check_replaceable(final)
        _write(export, final)
    return final


def _write(export: Export, final: Path) -> None:
    kind, chip, machine, features, *_ = export.target
    manifest: Json = {
        "version": 1 if export.interface.fits_version_1 else FORMAT_VERSION,
        "name": export.name,
        "library": f"lib{export.name}.so",
        "header": f"{export.name}.h",
        "target": {"kind": kind, "name": chip, "machine": machine, "cpu_features": list(features)},
        "signature": export.interface.to_json(),
    }
    manifest |= {"choices": export.choices} if export.choices else {}
    manifest["checksums"] = _checksums(export.library, manifest)
    draft, old = (final.with_name(f".{os.urandom(8).hex()}.{role}") for role in ("draft", "old"))
    draft.mkdir()
    try:
        (draft / f"lib{export.name}.so").write_bytes(export.library)
        (draft / f"{export.name}.h").write_text(export.header, encoding="utf-8")
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        with contextlib.suppress(FileNotFoundError):
            final.rename(old)
        draft.rename(final)
    except BaseException as error:
        # Machines on NFS share no lock. An export that slipped in counts as the later one.
        if getattr(error, "errno", None) not in (errno.ENOTEMPTY, errno.EEXIST):
            with contextlib.suppress(OSError):
                old.rename(final)
            raise
    finally:
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the nearest folder above that can be locked, if any: `folder` itself gets replaced."""
    with contextlib.ExitStack() as stack:
        for parent in Path(os.path.realpath(folder)).parents:
            with contextlib.suppress(OSError):
                stack.callback(os.close, held := os.open(parent, os.O_RDONLY | os.O_DIRECTORY))
                _lock(held)
                # Closing would not unlock it while a forked child has the descriptor.
                stack.callback(fcntl.flock, held, fcntl.LOCK_UN)
                break
        yield


def _lock(descriptor: int) -> None:
    """Wait for a folder's lock, but not for ever: the user's own script may be holding it."""
    for _ in range(_LOCK_SECONDS * 500):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.002)


def read(folder: str | os.PathLike[str]) -> Export:
    """Return an export that is whole and that this machine can run. None of its code runs."""
    root = _path(folder)
    root = root.parent if root.name == MANIFEST else root
    with _locked(root):
        return _read(root)


def _read(root: Path) -> Export:
    try:
        manifest = json.loads((root / MANIFEST).read_bytes())
        if manifest["version"] not in range(1, FORMAT_VERSION + 1):
            raise FormatError(
                f"{root} has format version {manifest['version']!r}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade akg-compare"
            )
        library = (root / Path(manifest["library"]).name).read_bytes()
        for part, found in _checksums(library, manifest).items():
            if manifest["checksums"][part] != found:
                raise ValueError(f"its {part} does not match its checksum")
        if not re.fullmatch(_IDENTIFIER, manifest["name"]):
            raise ValueError(f"its name, {manifest['name']!r}, is not a C function's")
        built = manifest["target"]
        kind, chip, machine = built["kind"], built["name"], built["machine"]
        target = targets.Target(kind, chip, machine, tuple(built["cpu_features"]), "")
        targets.check_runnable(target, str(root))
        header = (root / Path(manifest["header"]).name).read_text(encoding="utf-8")
        interface = Interface.from_json(manifest["signature"])
        choices = dict(manifest.get("choices", {}))
        return Export(manifest["name"], interface, target, library, header, choices)
    except FormatError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as cause:
        reason = f"its manifest lacks {cause}" if isinstance(cause, KeyError) else cause
        raise FormatError(
            f"{root} is not a whole export: {reason}; give the folder that export wrote, or "
            "export it again"
        ) from None


def _path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise DTypeError(f"folder is a {type(folder).__name__}; give a path")
    if not os.fspath(folder) or "\0" in os.fsdecode(folder):
        raise OptionError(f"folder is {folder!r}, which is not a path; name a folder")
    return Path(os.path.expanduser(os.fsdecode(folder)))


def _checksums(library: bytes, manifest: Json) -> dict[str, str]:
    parts = {"library": library}
    for key in ("target", "signature"):
        parts[key] = json.dumps(manifest[key], sort_keys=True).encode()
    return {part: hashlib.sha256(content).hexdigest() for part, content in parts.items()}


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise FormatError(f"{folder} is a file; give a new or empty folder")
    if folder.samefile("."):
        cause = f"{folder} is the current folder, and an export replaces its folder"
        raise FormatError(f"{cause}; name one inside it")
    names = {path.name for path in folder.iterdir()}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if "checksums" in manifest:
            names -= {MANIFEST, f"lib{manifest['name']}.so", f"{manifest['name']}.h"}
    if names:
        raise FormatError(
            f"{folder} holds {min(names)}, which is not part of an export and would be lost; "
            "give a new or empty folder"
        )
