"""Results as tables (rich, or Markdown, which also serves where rich is absent) and as JSON."""

from __future__ import annotations

import statistics
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from benchmarks.results import ALLOCATING, NUMPY, OUT, Goal, Group, Result, ratio

Table = list[dict[str, str]]
_VERDICTS = {True: "met", False: "MISSED", None: "unmeasured"}
_WITHOUT_COLUMN = (
    "x full pass",
    "x Polars",
    "x Numba",
    "x time at 1x",
    "x contiguous",
    "x other defaults",
    "x the time on arrays",
)


def as_json(machine: dict[str, str], groups: list[Group]) -> dict[str, Any]:
    """Return the run as plain data, in seconds and bytes."""

    def goals(listed: list[Goal]) -> list[dict[str, Any]]:
        return [{**asdict(goal), "met": goal.met} for goal in listed]

    def row(result: Result) -> dict[str, Any]:
        return {
            **asdict(result),
            "goals": goals(result.goals),
            "failed": result.failed,
            "fastest_peer": result.fastest_peer,
            "speedup_over_numpy": result.speedup(NUMPY),
            "speedup_over_fastest_peer": result.speedup(result.fastest_peer),
            "time_over_limit": result.over_limit,
            "time_over_time_with_out": result.over_out,
        }

    return {
        "machine": machine,
        "groups": {
            group.name: {
                "rows": list(map(row, group.results)),
                "goals": goals(group.goals),
                "notes": group.notes,
            }
            for group in groups
        },
    }


def show_machine(machine: dict[str, str]) -> None:
    print("; ".join(f"{name} {value}" for name, value in machine.items()), flush=True)


def show(group: Group, *, markdown: bool) -> None:
    """Print a group's times, ratios and goals."""
    shown = [r for r in group.results if not (group.only_misses and _meets_goals(r))]
    times = _without_empty_columns([_times(result, group.peers) for result in shown])
    ratios = _without_empty_columns([_ratios(result) for result in shown])
    print(f"\n## {group.name}\n")
    if shown and (markdown or find_spec("rich") is None):
        _print_markdown([left | right for left, right in zip(times, ratios, strict=True)])
    elif shown:
        # Two tables, since one would not fit a terminal.
        _print_rich(times)
        _print_rich(ratios)
    for line in _summary(group):
        print(f"- {line}", flush=True)


def _meets_goals(result: Result) -> bool:
    return all(goal.met for goal in result.goals) and bool(result.goals)


def _summary(group: Group) -> list[str]:
    lines = [_goal(goal) for goal in group.goals]
    if group.results:
        good = sum(map(_meets_goals, group.results))
        listed = "; the others are listed" if group.only_misses else ""
        lines.append(f"{good} of {len(group.results)} rows meet all their goals{listed}.")
    if rates := [result.bandwidth / 1e9 for result in group.results if result.bandwidth]:
        lines.append(
            f"Bandwidth, measured with each row: {statistics.median(rates):.1f} GB/s"
            f" ({min(rates):.1f} to {max(rates):.1f})."
        )
    notes = [f"{result.name}: {note}" for result in group.results for note in result.notes]
    return lines + group.notes + notes


def _times(result: Result, peers: list[str]) -> dict[str, str]:
    cells = {"row": result.name, "limit": _duration(result.limit)}
    for name in (ALLOCATING, OUT, *peers):
        cells[name] = result.absent.get(name) or _duration(result.times.get(name))
    return cells


def _ratios(result: Result) -> dict[str, str]:
    best = result.speedup(result.fastest_peer)
    unmet = [_goal(goal) for goal in result.goals if not goal.met]
    # A goal whose figure has no column of its own is spelt out even when met.
    spelt = [_goal(goal) for goal in result.goals if goal.met and goal.name in _WITHOUT_COLUMN]
    return {
        "row": result.name,
        "x NumPy": _number(result.speedup(NUMPY)),
        "x fastest peer": f"{_number(best)} {result.fastest_peer}" if best else "",
        "x limit": _number(result.over_limit),
        "x out=": _number(result.over_out),
        "extra MB": _megabytes(result.extra_bytes.get(ALLOCATING)),
        "NumPy extra MB": _megabytes(result.extra_bytes.get(NUMPY)),
        "goals": "; ".join(unmet + spelt) or ("met" if result.goals else ""),
    }


def _goal(goal: Goal) -> str:
    figure = f"{_number(goal.value)} {goal.name}".strip()
    return f"{_VERDICTS[goal.met]}: {figure} (goal {'<=' if goal.at_most else '>='} {goal.bound:g})"


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _megabytes(count: int | None) -> str:
    return _number(ratio(count, 1e6))


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{_number(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{_number(seconds * 1e6)} us"


def _without_empty_columns(table: Table) -> Table:
    return [{key: row[key] for key in row if any(other[key] for other in table)} for row in table]


def _is_text(column: str) -> bool:
    return column in ("row", "x fastest peer", "goals")


def _print_markdown(table: Table) -> None:
    widths = {key: max(3, len(key), *(len(row[key]) for row in table)) for key in table[0]}
    rule = {key: "-" * (n - 1) + ("-" if _is_text(key) else ":") for key, n in widths.items()}
    for row in ({key: key for key in widths}, rule, *table):
        cells = (f"{row[key]:{'<' if _is_text(key) else '>'}{n}}" for key, n in widths.items())
        print(f"| {' | '.join(cells)} |")
    print()


def _print_rich(table: Table) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for key in table[0]:
        drawn.add_column(key, justify="left" if _is_text(key) else "right", overflow="fold")
    for row in table:
        cells = list(map(Text, row.values()))
        for cell in cells:
            cell.highlight_regex("MISSED|FAILED", "bold red")
            cell.highlight_regex(r"\bmet\b", "green")
        drawn.add_row(*cells)
    console = Console()
    if not console.is_terminal:
        console.width = 240
    console.print(drawn, "")
