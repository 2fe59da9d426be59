"""A chart of the speed-up of each row over NumPy and over its fastest peer."""

from __future__ import annotations

from pathlib import Path

from benchmarks.results import NUMPY, Group

_BAR = 0.4


def save(groups: list[Group], path: Path) -> None:
    """Write the chart in the format that the file's extension names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    results = [r for group in groups for r in group.results if r.speedup(r.fastest_peer)]
    figure = Figure(figsize=(10, 1.3 + 0.36 * len(results)), layout="constrained")
    axes = figure.subplots()
    for offset, label, colour, peers in (
        (-_BAR / 2, "over NumPy", "#9db8d2", [NUMPY] * len(results)),
        (_BAR / 2, "over the fastest peer", "#1f5c99", [r.fastest_peer for r in results]),
    ):
        found = [
            (index, speedup, peer)
            for index, (result, peer) in enumerate(zip(results, peers, strict=True))
            if (speedup := result.speedup(peer))
        ]
        if not found:
            continue
        # Bars start at 1, so that a row that we lose points left.
        positions, lengths = [i + offset for i, _, _ in found], [x - 1 for _, x, _ in found]
        axes.barh(positions, lengths, _BAR, left=1, color=colour, label=label)
        for index, speedup, peer in found:
            text = f" {speedup:,.{2 if speedup < 10 else 0}f}x {peer}"
            axes.text(max(speedup, 1), index + offset, text, va="center", fontsize=7)
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    axes.margins(x=0.12, y=0.01)
    axes.xaxis.set_major_formatter("{x:,g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [result.name for result in results], fontsize=8)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up of akg-compare; every contender allocates its result")
    axes.spines[["top", "right"]].set_visible(False)
    if results:
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}):
        figure.savefig(path)
