"""`akg-compare tune`: search for a faster schedule, and record it."""

import argparse

from rich.console import Console
from rich.table import Table

import akg_compare as ac
from akg_compare.cli import calls
from akg_compare.diffing.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser)
    search = parser.add_argument_group("search")
    search.add_argument("--trials", type=int, help="the most candidates to try (default: 64)")
    search.add_argument("--seconds", type=float, help="stop trying after about this long")
    search.add_argument("--seed", type=int, default=0, help="fixes the order of the candidates")
    tracker = "run on the devices of an RPC tracker"
    search.add_argument("--tracker", metavar="HOST:PORT", help=tracker)
    search.add_argument("--key", help="the key of those devices")


def run(arguments: argparse.Namespace) -> int:
    """Tune, and print the default beside the best."""
    function, options = calls.function_of(arguments)
    names = ("target", "trials", "seconds", "seed", "tracker", "key")
    search = {name: getattr(arguments, name) for name in names}
    result = ac.tune(function, *arguments.specs, **search, **options)
    table = Table("", "default", "best")
    times = result.default_seconds, result.best_seconds
    table.add_row("time", *(f"{seconds * 1e3:.4g} ms" for seconds in times))
    for name, value in result.default_choices.items():
        table.add_row(name, str(value), str(result.best_choices.get(name, value)))
    Console().print(table)
    speedup = result.speedup
    verdict = f"{speedup:.2f}x the default" if speedup > 1 else "The default stays the best"
    print(f"{verdict}, after {result.trials} trials, of which {result.failures} failed")
    for path in result.records:
        print(f"Stored {printable(str(path))}")
    return 0
