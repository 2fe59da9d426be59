"""The folder of an exported kernel: a library, a C header and `manifest.json`."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from akg_compare.core.errors import FormatError, OptionError
from akg_compare.runtime import targets
from akg_compare.runtime.interface import Interface

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_C_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept
    const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true try typedef typeid typename
    typeof union unsigned using virtual void volatile wchar_t while xor xor_eq main linux unix
"""
# The library's own symbols and types, and names that a compiler reserves.
_RESERVED = re.compile(
    r"akg_(run|runner|entry|cpu_has|queue|gpu|(kernel|cuda|set|limit|own)_?.*)|.*_t|cu[A-Z].*|AKG_.*"
)


class Export(NamedTuple):
    """All that an export holds. `name` is its C function."""

    name: str
    interface: Interface
    target: targets.Target
    library: bytes
    header: str


def check_name(name: Any) -> None:
    """Refuse a name that cannot be a C function's."""
    import ctypes

    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name)):
        raise OptionError(
            f"name is {name!r}; use up to 64 ASCII letters, digits and underscores, from a letter"
        )
    # A program that linked it would have that function of the C library replaced.
    is_taken = any(hasattr(ctypes.CDLL(library), name) for library in ("libc.so.6", "libm.so.6"))
    if is_taken or name in _C_WORDS.split() or _RESERVED.fullmatch(name):
        raise OptionError(
            f"name is {name!r}, which C already uses; add a prefix, as in 'my_{name}'"
        )


def write(export: Export, folder: str | os.PathLike[str]) -> Path:
    """Write the folder whole or not at all. It may replace an empty one or an earlier export."""
    final = Path(os.path.realpath(os.path.expanduser(folder)))
    _check_replaceable(final)
    signature = export.interface.to_json()
    manifest = {
        "version": FORMAT_VERSION,
        "name": export.name,
        "library": f"lib{export.name}.so",
        "header": f"{export.name}.h",
        "target": {
            "kind": export.target.kind,
            "name": export.target.name,
            "machine": export.target.machine,
            "cpu_features": list(export.target.features),
        },
        "signature": signature,
        "checksums": _checksums(export.library, signature),
    }
    final.parent.mkdir(parents=True, exist_ok=True)
    draft, old = (final.with_name(f".{os.urandom(8).hex()}.{role}") for role in ("draft", "old"))
    draft.mkdir()
    try:
        (draft / f"lib{export.name}.so").write_bytes(export.library)
        (draft / f"{export.name}.h").write_text(export.header, encoding="utf-8")
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        if final.exists():
            final.rename(old)
        draft.rename(final)
    finally:
        if old.exists() and not final.exists():
            old.rename(final)
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
    return final


def read(folder: str | os.PathLike[str]) -> Export:
    """Return an export that is whole and that this machine can run. None of its code runs."""
    root = Path(os.path.expanduser(folder))
    root = root.parent if root.name == MANIFEST else root
    try:
        manifest = json.loads((root / MANIFEST).read_bytes())
        if manifest["version"] != FORMAT_VERSION:
            raise FormatError(
                f"{root} has format version {manifest['version']!r}, and this release reads "
                f"{FORMAT_VERSION}; upgrade akg-compare"
            )
        built = manifest["target"]
        target = targets.Target(
            built["kind"], built["name"], built["machine"], tuple(built["cpu_features"]), ""
        )
        targets.check_runnable(target, str(root))
        library = (root / Path(manifest["library"]).name).read_bytes()
        for part, found in _checksums(library, manifest["signature"]).items():
            if manifest["checksums"][part] != found:
                raise ValueError(f"its {part} does not match its checksum")
        header = root / Path(manifest["header"]).name
        text = header.read_text(encoding="utf-8") if header.exists() else ""
        return Export(
            manifest["name"], Interface.from_json(manifest["signature"]), target, library, text
        )
    except FormatError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as cause:
        reason = f"its manifest lacks {cause}" if isinstance(cause, KeyError) else cause
        raise FormatError(
            f"{root} is not a whole export: {reason}; give the folder that export wrote, or export it again"
        ) from None


def _checksums(library: bytes, signature: Any) -> dict[str, str]:
    canonical = json.dumps(signature, sort_keys=True).encode()
    return {
        "library": hashlib.sha256(library).hexdigest(),
        "signature": hashlib.sha256(canonical).hexdigest(),
    }


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else {folder.name}
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        names -= {MANIFEST, manifest["library"], manifest["header"]}
    except (OSError, ValueError, KeyError, TypeError):
        pass
    if names:
        raise FormatError(
            f"{folder} holds {min(names)}, which is not part of an export and would be lost; give a new "
            "or empty folder"
        )
