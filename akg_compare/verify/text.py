"""Showing text that comes from a file."""


def printable(text: str) -> str:
    r"""Spell out the characters that a terminal or a browser would act on, or hide.

    >>> print(printable("poids é\x1b[2J\n"))
    poids é\x1b[2J\n
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def some(names: list[str], most: int = 3) -> str:
    named = ", ".join(name or "the tensor" for name in names[:most])
    return named + (f" and {len(names) - most:,} more" if names[most:] else "")
