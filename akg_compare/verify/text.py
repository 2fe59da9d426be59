"""Wording that the reports share."""

from collections.abc import Iterable, Mapping
from typing import Any

# An object that strict JSON can hold.
JsonObject = dict[str, Any]


def printable(text: str) -> str:
    r"""Spell out the characters that a terminal or a browser would act on, or hide.

    >>> print(printable("poids é\x1b[2J\n"))
    poids é\x1b[2J\n
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def some(names: Iterable[str], most: int = 3, see: str = "") -> str:
    """List the first few names, and count the rest."""
    listed = [name or "the tensor" for name in names]
    rest = f" and {len(listed) - most:,} more{see}" if listed[most:] else ""
    return ", ".join(listed[:most]) + rest


def with_kinds(kinds: Mapping[str, str]) -> list[str]:
    return [f"{name} ({kind})" for name, kind in kinds.items()]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def spelled(option: str, is_command: bool, value: str = "") -> str:
    """Return an option as the caller writes it: a flag, or a keyword."""
    return f"--{option.replace('_', '-')} {value}".rstrip() if is_command else f"{option}={value}"
