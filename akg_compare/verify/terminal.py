"""Tables in the terminal. rich's own takes seconds for the rows of a large model."""

import itertools
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator

_FEWEST_COLUMNS = 5
_GAP = "  "


def print_lines(lines_within: Callable[[int], Iterable[tuple[str, str]]]) -> None:
    """Print the lines, each with its style, that a function gives for the terminal's width."""
    if not sys.stdout.isatty():
        print("\n".join(text for text, _ in lines_within(sys.maxsize)))
        return
    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.style import Style

    lines = lines_within(shutil.get_terminal_size().columns)
    styled = ((Segment(text, Style.parse(style)), Segment.line()) for text, style in lines)
    Console().print(Segments(itertools.chain.from_iterable(styled)), crop=False, end="")


def aligned(cells: list[tuple[str, ...]], numbers: Collection[str], room: int) -> Iterator[str]:
    """Pad each column, and leave out the last ones where a terminal would wrap them.

    The first row has the titles, and those in `numbers` are of columns that align right.
    """
    names, *others = zip(*cells, strict=True)
    lengths = list(map(_cell_length, names))
    widths = [max(lengths), *(max(map(len, column)) for column in others)]
    ends = itertools.accumulate(width + len(_GAP) for width in widths)
    kept = max(_FEWEST_COLUMNS, sum(end - len(_GAP) <= room for end in ends))
    sides = (">" if title in numbers else "<" for title in cells[0][1:kept])
    rest = "".join(f"{_GAP}{{:{side}{n}}}" for side, n in zip(sides, widths[1:], strict=False))
    for (name, *row), length in zip(cells, lengths, strict=True):
        yield (name + " " * (widths[0] - length) + rest.format(*row)).rstrip()


def _cell_length(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
