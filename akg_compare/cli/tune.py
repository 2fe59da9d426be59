"""`akg-compare tune`: search for a faster schedule, and record it."""

import argparse

from rich.console import Console
from rich.table import Table

import akg_compare as ac
from akg_compare.cli import calls
from akg_compare.errors import OptionError
from akg_compare.verify.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser, is_required=False)
    machine = "in place of a call: fit the default schedules to this CPU or GPU, in five minutes"
    parser.add_argument("--machine", action="store_true", help=machine)
    search = parser.add_argument_group("search")
    search.add_argument("--trials", type=int, help="the most candidates to try (default: 64)")
    search.add_argument("--seconds", type=float, help="stop trying after about this long")
    search.add_argument("--seed", type=int, default=0, help="seeds the search")
    tracker = "run on the devices of an RPC tracker"
    search.add_argument("--tracker", metavar="HOST:PORT", help=tracker)
    search.add_argument("--key", help="the key of those devices")


def run(arguments: argparse.Namespace) -> int:
    """Tune, and print the default beside the best."""
    result = _fitted(arguments) if arguments.machine else _tuned(arguments)
    table = Table("", "default", "best")
    times = result.default_seconds, result.best_seconds
    table.add_row("time", *(f"{seconds * 1e3:.4g} ms" for seconds in times))
    for name, value in result.default_choices.items():
        table.add_row(name, str(value), str(result.best_choices.get(name, value)))
    if result.trials:
        Console().print(table)
    print(result)
    for path in result.records:
        print(f"Stored {printable(str(path))}")
    return 0


def _tuned(arguments: argparse.Namespace) -> ac.TuneResult:
    if not arguments.function:
        raise OptionError("tune needs a FUNCTION and its SPECs, or --machine")
    function, options = calls.function_of(arguments)
    names = ("target", "trials", "seconds", "seed", "tracker", "key")
    search = {name: getattr(arguments, name) for name in names}
    return ac.tune(function, *arguments.specs, **search, **options)


def _fitted(arguments: argparse.Namespace) -> ac.TuneResult:
    taken = ("machine", "target", "seconds", "run_command")
    given = [name for name, value in vars(arguments).items() if value]
    given += ["trials"] * (arguments.trials == 0)
    if others := [name for name in given if name not in taken]:
        raise OptionError(f"--machine takes only --target and --seconds; leave out the {others[0]}")
    return ac.tune_machine(arguments.target, seconds=arguments.seconds)
