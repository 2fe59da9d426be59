"""Time akg-compare beside its peers, with every result checked against NumPy, or on a GPU torch.

The exit status is 1 if a result of ours is wrong or raises. A missed goal is only reported.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from benchmarks import (
    chart,
    cliffs,
    columns,
    diff,
    gpu,
    idioms,
    jit,
    job_peers,
    jobs,
    machine,
    order,
    others,
    peers,
    ragged,
    relax,
    report,
    startup,
    throughput,
    tuning,
)
from benchmarks.results import Group, Settings

GROUPS: dict[str, Callable[[Settings], Group]] = {
    "comparisons": throughput.comparisons,
    "fused": throughput.fused,
    "jobs": jobs.run,
    "order": order.run,
    "idioms": idioms.run,
    "columns": columns.run,
    "diff": diff.run,
    "startup": startup.run,
    "ragged": ragged.run,
    "others": others.run,
    "relax": relax.run,
    "jit": jit.run,
    "tuning": tuning.run,
    "cliffs": cliffs.run,
    "scaling": throughput.scaling,
    "gpu": gpu.run,
}
DEFAULT_GROUPS = (
    "comparisons",
    "fused",
    "jobs",
    "order",
    "idioms",
    "columns",
    "diff",
    "startup",
    "ragged",
)
PEER_NAMES = sorted({name.lower() for name in (*peers.PEERS, *gpu.PEERS, *job_peers.PEERS)})


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = _parse(parser, argv)
    settings = Settings(options.rows, options.peers, options.scale, options.seconds, options.device)
    facts = machine.describe() | {"scale": f"{settings.scale:g}"}
    if not options.json:
        report.show_machine(facts)
    groups = []
    for name in dict.fromkeys(options.groups or DEFAULT_GROUPS):
        group = _run(name, settings)
        if group.results or group.notes:
            groups.append(group)
            if not options.json:
                report.show(group, markdown=options.markdown)
    if not groups:
        parser.error(f"no row of these groups has {options.rows!r} in its name")
    if options.json:
        print(json.dumps(report.as_json(facts, groups), indent=2))
    if options.chart:
        chart.save(groups, options.chart)
    return int(any(result.failed for group in groups for result in group.results))


def _run(name: str, settings: Settings) -> Group:
    start, foreign = time.perf_counter(), machine.foreign_seconds()
    # Whatever a peer prints must stay out of the report.
    with contextlib.redirect_stdout(sys.stderr):
        group = GROUPS[name](settings)
    busy_cores = (machine.foreign_seconds() - foreign) / (time.perf_counter() - start)
    # A thread pool that waits for a descheduled thread loses milliseconds on every call.
    if group.results and busy_cores > 0.1 and name != "gpu":
        group.notes.append(f"Unreliable: other programs kept {busy_cores:.1f} cores busy.")
    return group


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a positive number")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", metavar="group", help=f"{', '.join(GROUPS)} (default: up to ragged)")
    add("--rows", default="", metavar="A|B", help="only the rows with one of these in their name")
    add(
        "--peers",
        type=lambda text: frozenset(text.lower().split(",")),
        metavar="A,B",
        help=f"only these of {', '.join(PEER_NAMES)}; NumPy (on the GPU, torch) always runs",
    )
    add("--scale", type=_positive, default=1.0, metavar="F", help="multiply the sizes by this")
    add("--seconds", type=_positive, metavar="S", help="time a row for this long, or three rounds")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the gpu group")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the speed-ups")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON, in seconds and bytes")
    formats.add_argument("--markdown", action="store_true", help="print Markdown tables")
    return parser


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Refuse bad options now, not after minutes of timing."""
    options = parser.parse_intermixed_args(argv)
    for kind, given, known in (
        ("group", options.groups, GROUPS),
        ("peer", options.peers, PEER_NAMES),
    ):
        if unknown := sorted(set(given or ()) - set(known)):
            parser.error(f"unknown {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    if options.chart:
        if find_spec("matplotlib") is None:
            parser.error("--chart needs matplotlib")
        if (
            options.chart.suffix not in (".svg", ".png", ".pdf")
            or not options.chart.parent.is_dir()
        ):
            parser.error("--chart takes a .svg, .png or .pdf file in a folder that exists")
    return options


if __name__ == "__main__":
    sys.exit(main())
