"""The options and the output that `diff` and `check` share."""

import argparse
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from akg_compare.cli.options import output_file
from akg_compare.errors import OptionError
from akg_compare.runtime.storage import write_whole
from akg_compare.verify.formats.registry import SUFFIXES, format_of
from akg_compare.verify.text import spelled

T = TypeVar("T")
FORMS = f"a file ({', '.join(SUFFIXES)}), the index of a sharded model, or a model folder"


def add_flags(group: argparse._ActionsContainer, **summaries: str) -> None:
    for name, summary in summaries.items():
        group.add_argument(spelled(name, True), action="store_true", help=summary)


def add_repeated(
    group: argparse._ActionsContainer,
    metavar: str,
    parse: Callable[[str], object] = str,
    **summaries: str,
) -> None:
    for name, summary in summaries.items():
        flag = spelled(name, True)
        group.add_argument(
            flag, action="append", default=[], type=parse, metavar=metavar, help=summary
        )


def add_output(parser: argparse.ArgumentParser) -> argparse._ActionsContainer:
    output = parser.add_argument_group("output")
    add_flags(
        output, all="list every tensor that passes, too", json="print JSON instead of the table"
    )
    output.add_argument("--html", type=output_file, metavar="FILE", help="also write a page")
    return output


def with_page(path: Path | None, run: Callable[[], T], renderer: str) -> T:
    """Return what `run` gives, and write its page. A path that cannot be written fails first."""
    if path is None:
        return run()
    if path.suffix.lower() == ".json" or format_of(path.name):
        raise OptionError(f"--html {path} would put a page in place of data; name a .html file")
    with write_whole(path) as draft:
        result = run()
        # Only a page needs Jinja.
        draft.write_text(importlib.import_module(renderer).render_page(result), "utf-8")
    return result
