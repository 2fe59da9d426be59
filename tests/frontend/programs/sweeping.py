"""Runs a range of seeds in guarded processes, and goes on after one that crashes."""

import json

from tests.frontend.programs import guarding, judging, writing


def sweep(library, first, stop):
    """Yields each seed, with the verdicts on its program's calls."""
    while first < stop:
        code = f"from {__name__} import _serve; _serve({library!r}, {first}, {stop})"
        with guarding.start(code) as process:
            for line in process.stdout:
                yield first, json.loads(line)
                first += 1
        if first < stop:
            yield first, [("wrong", f"the process ended with {process.returncode}")]
            first += 1


def _serve(library, first, stop):
    for seed in range(first, stop):
        print(json.dumps([*judging.verdicts(writing.program(library, seed))]))


def described(library, seed, verdicts, word="wrong"):
    """Returns a program's source and its first call with this verdict, or "" if it has none."""
    text = next((text for own, text in verdicts if own == word), None)
    source = "" if text is None else writing.program(library, seed).source
    return source and f"# {library} {seed}: {word}\n{source}{text}\n"
