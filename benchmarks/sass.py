"""Show what the gpu group's rows launch, and the SASS of their loops. No GPU is needed.

A hot path is the shortest one with the widest loads and stores, so it skips ragged ends and rare
branches, whether or not the row's operands are aligned for it. It takes an inner loop once. Its
elements are worked out from the bytes that it moves.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import akg_compare as ac
from akg_compare.compiler.codegen import nvrtc
from akg_compare.frontend import signatures
from akg_compare.frontend.facts import libraries_of
from akg_compare.frontend.whole import specialise
from akg_compare.interop.kinds import take, view_of
from akg_compare.ir.operands import kind_of
from akg_compare.ir.plan import calls, launching
from akg_compare.ir.plan.commands import Code, Command, Found, Listed
from akg_compare.ir.plan.steps import Plan, Step
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import targets
from akg_compare.verify.tensors import kernels as rules
from akg_compare.verify.tensors.on_gpu import corner_of
from akg_compare.verify.tensors.surveys import FINITE, Coverage
from benchmarks import gpu_formulas, listing
from benchmarks.gpu_operands import Tensor
from benchmarks.gpu_rows import ROWS, Row
from benchmarks.listing import Instruction, Tally

# These choose among several programs by the data. Each is shown by the one for finite values.
_RULES = {ac.diff: rules.survey, ac.assert_close: rules.verdict}


class Traffic(NamedTuple):
    """The bytes that a kernel loads and stores for each element."""

    loaded: float
    stored: float

    def elements(self, tally: Tally) -> float:
        """Go by the stores where each element has one, since loads may be shared or repeated."""
        loaded, stored = (sum(w * n for w, n in each.items()) for each in tally[1:3])
        if self.stored >= 0.9 and stored:
            return stored / self.stored
        return loaded / self.loaded if self.loaded >= 0.1 else 0


def plan_of(row: Row) -> tuple[Plan, list[View]]:
    """Plan the row's call on torch's CUDA tensors. The CPU's that stand in are never touched."""
    import torch

    operands = [each.empty("cpu") if isinstance(each, Tensor) else each for each in row.operands]
    if rule := _RULES.get(row.ours):
        operands += gpu_formulas.RTOL, gpu_formulas.ATOL
    specs, _ = signatures.described(operands)
    if rule:
        scope = Coverage(FINITE, False, corner_of(specs[0].shape), True)
        option = scope if rule is rules.survey else None
        runner = rule.traced(option, tuple(map(kind_of, specs))).runner
    else:
        facts = libraries_of(operands)._replace(device="cuda:0", is_on_host=False)
        runner = specialise(row.function(torch), specs, (), {}, facts).runner
    views = [view_of(take(each, "an operand")) for each in operands]
    return calls.plan(runner.program, views, on_gpu=True), views


def show_row(row: Row, architecture: str, dump: Path | None) -> None:
    from akg_compare.compiler import building

    (plan, views), target = plan_of(row), targets.named(architecture)
    built = [building.generate(step.signature, target, {}) for step in plan.steps]
    # A kernel's number stands for its address.
    kernels = [launching.Launchable(n, each.launch) for n, each in enumerate(built, 1)]
    memory = launching.Buffers({n: Command() for n in range(len(views))})
    listed = launching.commands_for(plan, kernels, memory, defaultdict(Command), True)
    print(f"\n## {row.name}\n{'; '.join(_device_work(listed))}")
    for number, (step, each) in enumerate(zip(plan.steps, built, strict=True), 1):
        source, traffic = nvrtc.source_of(each.module), _traffic(step, plan, views)
        (kernel,) = listing.kernels_in(nvrtc.compile_source(source, architecture).cubin)
        results = ", ".join(sink.reduction or "store" for sink in step.work.expression.sinks)
        show_kernel(f"kernel {number} ({results})", kernel, traffic)
        if dump:
            stem = re.sub(r"\W+", "-", f"{row.name} {number}")
            (dump / f"{stem}.cu").write_text(source)
            (dump / f"{stem}.sass").write_text(kernel.sass)


def show_file(path: Path, architecture: str, dump: Path | None, traffic: Traffic) -> None:
    print(f"\n## {path}")
    for kernel in listing.kernels_in(nvrtc.compile_source(path.read_text(), architecture).cubin):
        show_kernel(kernel.name, kernel, traffic)
        if dump:
            (dump / f"{path.stem}-{kernel.name}.sass").write_text(kernel.sass)


def show_kernel(title: str, kernel: listing.Kernel, traffic: Traffic) -> None:
    used, whole = kernel.resources, Tally.of(kernel.code)
    sizes = f"{used['SHARED']} B shared, {used['LOCAL'] + used['STACK']} B local"
    counts = ", ".join([f"{whole.instructions} instructions", *_others(whole)])
    print(f"{title}: {used['REG']} registers, {sizes}, {counts}")
    print(f"  entry to exit:  {_path(kernel.path(), traffic)}")
    for first, last, path in kernel.loops():
        print(f"  loop {first:04x}-{last:04x}: {_path(path, traffic)}")


def _device_work(listed: Iterator[Listed]) -> Iterator[str]:
    """Yield the launches, fills and reads. A number that the data decides is `?`."""
    values = (each.value if isinstance(each, Found) else each for each in listed)
    for command in (each for each in values if isinstance(each, Command)):
        numbers = [each if isinstance(each, int) else "?" for each in command.operands]
        if command.code is Code.LAUNCH:
            yield f"kernel {numbers[0]} <<<{numbers[2]}, {numbers[3]}>>>"
        elif command.code is Code.READ or (command.code is Code.FILL and numbers[1]):
            yield command.code.name.lower()


def _traffic(step: Step, plan: Plan, views: list[View]) -> Traffic:
    known, elements = dict(enumerate(views)) | plan.arrays, step.elements
    if step.work.expression.sinks[0].reduction == "_ranked":
        # The first axis lists ranks, which share each load.
        elements //= step.work.shape[0]

    def each_element(arrays: Sequence[int]) -> float:
        sizes = (known[n].nbytes for n in set(arrays) if n in known)
        total = sum(size for size in sizes if isinstance(size, int))
        return total / elements if isinstance(elements, int) else 0

    return Traffic(each_element(step.work.inputs), each_element(step.work.outputs))


def _path(path: list[Instruction], traffic: Traffic) -> str:
    tally = Tally.of(path)
    accesses = _accesses("loads", tally.loads) + _accesses("stores", tally.stores)
    text = ", ".join([f"{tally.instructions} instructions", *accesses, *_others(tally)])
    if (elements := traffic.elements(tally)) < 0.9:
        return text
    return f"{text}; {elements:.3g} elements, {tally.instructions / elements:.1f} each"


def _accesses(kind: str, widths: Counter[int]) -> list[str]:
    listed = " + ".join(f"{count}x{width}" for width, count in sorted(widths.items())[::-1])
    return [f"{kind} {listed} B"] if widths else []


def _others(tally: Tally) -> list[str]:
    return [f"{count} {name}" for name, count in tally.others.items() if count]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sass", description=__doc__)
    add = parser.add_argument
    add(
        "names", nargs="*", metavar="row", help="part of a row's name, or a .cu file (default: all)"
    )
    add("--list", action="store_true", help="only name the rows")
    add("--architecture", default="sm_90", metavar="SM", help="(default: sm_90)")
    add("--dump", type=Path, metavar="FOLDER", help="write each kernel's CUDA C and SASS there")
    add("--loaded", type=float, default=4, metavar="B", help="a .cu file's bytes an element (4)")
    add("--stored", type=float, default=0, metavar="B", help="the same; counts by the stores")
    options = parser.parse_intermixed_args(argv)
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)
    for name in options.names or [""]:
        if name.endswith(".cu") and Path(name).is_file():
            traffic = Traffic(options.loaded, options.stored)
            show_file(Path(name), options.architecture, options.dump, traffic)
            continue
        if not (rows := [row for row in ROWS if name.lower() in row.name.lower()]):
            parser.error(f"{name!r} is neither a .cu file nor in a row's name; see --list")
        for row in rows:
            if options.list:
                print(row.name)
            else:
                show_row(row, options.architecture, options.dump)
    return 0


if __name__ == "__main__":
    sys.exit(main())
