"""The `akg-compare` command.

A subcommand is a row of `COMMANDS` and a module of the same name in this package, with
`add_arguments(parser)` and `run(arguments) -> int`. Only the chosen one is imported.
"""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Collection, Sequence
from typing import NoReturn

import akg_compare
from akg_compare.errors import Error, OptionError
from akg_compare.verify.text import printable

COMMANDS = {
    "run": "apply an operator to .npy files and numbers",
    "diff": "compare two tensor files or checkpoints",
    "check": "find NaN, infinity and what a narrower dtype cannot hold, in one checkpoint",
    "show": "print the code of a kernel",
    "export": "write a kernel as a library with a C header",
    "tune": "search for a faster schedule and record it",
    "cache": "describe or clear the kernel cache",
}

_BAD_INPUT = 2
# What a shell reports for a process that the signal ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, by default `sys.argv`, and return the exit status.

    >>> main(["run", "less", "1", "2"])
    True
    0
    """
    if argv is None:
        # Collecting the libraries' objects at exit takes a tenth of a short run, and frees nothing.
        atexit.register(gc.freeze)
        # Nor is there anything to free among the rows of a large model.
        gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A tensor's name may have letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(sys.argv[1:] if argv is None else argv)
        print(end="", flush=True)
    except KeyboardInterrupt:
        print("akg-compare: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more on exit, and would report the same error there.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (Error, MemoryError, OverflowError, OSError) as error:
        message = "\n".join(map(printable, _describe(error).split("\n")))
        print(f"akg-compare: error: {message}", file=sys.stderr)
        return _BAD_INPUT
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see `{self.prog} --help`")


def parser(chosen: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """Return the parser, with the arguments of the chosen commands, which it imports."""
    epilog = "Exit status: 0 success or no difference, 1 differences, 2 bad usage or input."
    main_parser = _Parser(
        "akg-compare", description="Exact, fast tensor comparisons.", epilog=epilog
    )
    version = f"akg-compare {akg_compare.__version__}"
    main_parser.add_argument("--version", action="version", version=version)
    commands = main_parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(name, help=summary, description=description)
        if name in chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run_command=module.run)
    return main_parser


def _dispatch(words: Sequence[str]) -> int:
    try:
        arguments = parser(words[:1]).parse_args([_shield_number(word) for word in words])
    except SystemExit:  # after --help or --version
        return 0
    return arguments.run_command(arguments)


def _shield_number(word: str) -> str:
    """Keep argparse from taking -1e5, -inf or -1,0 for an option. Number parsers skip the space."""
    try:
        complex(word.partition(",")[0])
    except ValueError:
        return word
    return f" {word}" if word.startswith("-") else word


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}" if str(error) else "out of memory"
    return str(error)
