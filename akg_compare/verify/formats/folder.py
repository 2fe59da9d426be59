"""Finding the files of weights in a model's folder, and the subfolders that belong to it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from akg_compare.errors import FormatError
from akg_compare.verify.formats.file_names import (
    ADAPTER,
    ASIDE,
    LAST_RESORT,
    WEIGHTS,
    choose,
    owner_of,
    subfolder_of,
)
from akg_compare.verify.formats.source import SourceFile

MAX_DEPTH = 16
_PIECE_BYTES = 1 << 20


class Folder:
    """Files are named by their relative paths. A subfolder's ends in a slash; the top is ""."""

    def __init__(self, path: Path, exclude: Sequence[str]) -> None:
        self.path, self.exclude = path, exclude
        self.named = {"", *_named_subfolders(path)}
        self.files = list(_walk([path], ""))
        # Only such a glob is sure to match every tensor of a file whose path it matches.
        whole = [glob for glob in exclude if glob.endswith("/*")]
        self.aside: set[str] = set()
        for file in self.files:
            name = Path(file).name if subfolder_of(file) in self.named else file
            if ASIDE.search(name) or any(fnmatchcase(file, glob) for glob in whole):
                self.aside.add(file)
        self.wanted = [file for file in self.files if file not in self.aside]
        if not self.wanted and not any(map(subfolder_of, self.files)):
            # With no model around, a lone optimizer.pt is what was meant.
            self.wanted = [file for file in self.files if not file.startswith(".")]

    def parts(self, other: Folder | None) -> list[list[str]]:
        """Return the files of each subfolder that is part of the model, outer ones first."""
        included = self.named | set(map(owner_of, other.wanted if other else ()))
        parts: dict[str, list[str]] = {}
        for file in self.wanted:
            parts.setdefault(owner_of(file), []).append(file)
        return [parts[subfolder] for subfolder in sorted(parts.keys() & included)]

    def main_files(self, part: Sequence[str], other: Folder | None) -> list[str]:
        """Return a part's model, and its adapter if that is alone or `other` has one there too."""
        beside_onnx = {subfolder_of(file) for file in part if file.lower().endswith(".onnx")}
        part = [n for n in part if not (subfolder_of(n) in beside_onnx and self._is_raw_data(n))]
        # In a subfolder, a converted model is left alone on request.
        converted = [file for file in part if owner_of(file) and file.lower().endswith(LAST_RESORT)]
        part = [file for file in part if not (file in converted and self.is_excluded(file))]
        adapters = [file for file in part if ADAPTER.search(file)]
        base, adapter = choose([file for file in part if file not in adapters]), choose(adapters)
        if not (base and adapter):
            return [*filter(None, (base, adapter))]
        theirs = filter(ADAPTER.search, other.wanted if other else ())
        is_shared = subfolder_of(adapter) in map(subfolder_of, theirs)
        wanted = [file for file in (base, adapter) if not self.is_excluded(file)] or [base]
        return wanted if is_shared else wanted[:1]

    def _is_raw_data(self, file: str) -> bool:
        """Whether a .bin file is neither named nor begins as torch's, like ONNX's external data."""
        if not file.lower().endswith(".bin") or "pytorch_model" in file or ADAPTER.search(file):
            return False
        try:
            return not re.match(rb"PK\x03\x04|\x80[\x02-\x05]", SourceFile(self.path / file).start)
        except FormatError:
            return False

    def is_excluded(self, file: str) -> bool:
        return any(fnmatchcase(file, glob) for glob in self.exclude)


def are_copies(one: Path, other: Path) -> bool:
    """Whether two paths lead to one file, or to regular files with the same bytes."""
    try:
        if one.samefile(other):
            return True
        if not (one.is_file() and other.is_file()) or one.stat().st_size != other.stat().st_size:
            return False
        with one.open("rb") as left, other.open("rb") as right:
            pieces = iter(lambda: left.read(_PIECE_BYTES), b"")
            return all(piece == right.read(_PIECE_BYTES) for piece in pieces)
    except OSError:
        return False


def _walk(trail: list[Path], subfolder: str) -> Iterator[str]:
    if len(trail) > MAX_DEPTH + 1:
        raise FormatError(f"{trail[-1]} is over {MAX_DEPTH} folders deep; name an inner folder")
    try:
        entries = [(entry.is_dir(), entry) for entry in trail[-1].iterdir()]
    except OSError:
        if not subfolder:
            raise
        yield subfolder  # It may hold weights, so it counts as a file that is not read.
        return
    for is_folder, entry in sorted(entries):
        if entry.name == ".git" or entry.name.startswith("._"):  # macOS adds those to a copy
            continue
        if not is_folder and WEIGHTS.search(entry.name):
            yield subfolder + entry.name
        # A link that leads back up would never end.
        elif is_folder and not any(up.resolve().is_relative_to(entry.resolve()) for up in trail):
            yield from _walk([*trail, entry], f"{subfolder}{entry.name}/")


def _named_subfolders(folder: Path) -> Iterator[str]:
    """Yield the modules of a sentence-transformers model, or the parts of a diffusers pipeline."""
    for name in ("modules.json", "model_index.json"):
        if not os.path.lexists(folder / name):
            continue
        source = SourceFile(folder / name)
        content = source.read_json()
        try:
            if name == "modules.json":
                paths = [module["path"] for module in content]
            else:
                paths = [key for key, value in content.items() if isinstance(value, list)]
            yield from (f"{source.inside(path)}/" for path in paths)
        except (AttributeError, KeyError, TypeError):
            raise source.damaged(f"a {name}", "it does not list subfolders") from None
