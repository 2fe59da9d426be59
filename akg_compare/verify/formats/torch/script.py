"""TorchScript's code, apart from the numbers that one process happened to give its classes."""

import hashlib
import re
from collections.abc import Mapping

_NUMBER = re.compile(r"\.___torch_mangle_\d+")
_REFERENCE = re.compile(r"\b__torch__(?:\.\w+)+")
_PICKLED_CLASS = re.compile(rb"c(__torch__[\w.]{0,1000})\n(\w+)\n")
_DEFINITION = re.compile(r"^(?=class |def )", re.MULTILINE)
_NAME = re.compile(r"(?:class|def) (\w+)")


def unnumbered(name: str) -> str:
    return _NUMBER.sub("", name)


def code_digest(files: Mapping[str, bytes], pickle: bytes) -> bytes:
    """Hash the records under code/. Classes are numbered anew, in the order that they are used."""
    sources: dict[str, list[str]] = {}
    for file, content in sorted(files.items()):
        module = file.removeprefix("code/").removesuffix(".py").replace("/", ".")
        for source in filter(None, _DEFINITION.split(content.decode(errors="surrogateescape"))):
            name = _NAME.match(source)
            sources.setdefault(f"{module}.{name[1] if name else ''}", []).append(source)
    used: list[str] = []
    numbers: dict[str, int] = {}

    def numbered(name: str) -> str:
        if name not in numbers:
            numbers[name] = len(used)
            used.append(name)
        return f"{unnumbered(name)}#{numbers[name]}"

    pieces = [numbered(b".".join(each).decode()) for each in _PICKLED_CLASS.findall(pickle)]
    for each in used:  # It grows as the sources lead to more.
        pieces += [_REFERENCE.sub(lambda n: numbered(n[0]), "".join(sources.pop(each, ())))]
    pieces += sorted(unnumbered(f"{name} {''.join(own)}") for name, own in sources.items())
    return hashlib.sha256(ascii(pieces).encode()).digest()
