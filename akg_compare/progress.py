"""A progress bar on the terminal, for runs that turn out to be long."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

DELAY_SECONDS = 0.5


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield the function to tell of each amount done. A short run does not even import the bar."""
    due = time.monotonic() + DELAY_SECONDS
    done = 0
    show: Callable[..., None] | None = None

    def advance(amount: int) -> None:
        nonlocal done, show
        done += amount
        if show is None and time.monotonic() >= due and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            cleanup.enter_context(bar)
            show = functools.partial(bar.update, bar.add_task(description, total=total))
        if show is not None:
            show(completed=done)

    with ExitStack() as cleanup:
        yield advance
