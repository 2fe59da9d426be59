"""Reads a cubin's SASS: each kernel's resources, its loops, and the hot path through each."""

from __future__ import annotations

import re
import shutil
import site
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(@\S+ )?\s*([\w.]+)(.*);")
_LABEL = re.compile(r"\.L_x_\d+")
_LOADS, _STORES = ("LDG", "LD", "LDGSTS"), ("STG", "ST")
_END = -1


class Instruction(NamedTuple):
    address: int
    is_predicated: bool
    opcode: str
    operands: str

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def width(self) -> int:
        """The bytes that a load or a store moves."""
        bits = re.search(r"\.[US]?(8|16|64|128|256)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4

    @property
    def divides(self) -> bool:
        """A division starts from a reciprocal, or is a subroutine if it is of 64-bit integers."""
        is_called = self.name == "CALL" and re.search(r"(div|rem)_[su]64", self.operands)
        return self.opcode.startswith("MUFU.RCP") or bool(is_called)


class Tally(NamedTuple):
    """What some instructions do. Loads and stores are of global memory, and counted by width."""

    instructions: int
    loads: Counter[int]
    stores: Counter[int]
    others: dict[str, int]

    @classmethod
    def of(cls, code: list[Instruction]) -> Tally:
        names = Counter(each.name for each in code)
        others = {
            "barriers": names["BAR"],
            "global atomics": names["ATOM"] + names["ATOMG"] + names["RED"] + names["REDG"],
            "shared atomics": names["ATOMS"],
            "shared accesses": names["LDS"] + names["STS"],
            "warp exchanges": names["SHFL"] + names["VOTE"] + names["REDUX"] + names["MATCH"],
            "local accesses": names["LDL"] + names["STL"],
            "divisions": sum(each.divides for each in code),
        }
        loads, stores = (Counter(i.width for i in code if i.name in n) for n in (_LOADS, _STORES))
        return cls(len(code), loads, stores, others)


class Loop(NamedTuple):
    """A loop's first and last addresses, and the instructions on the hot path of one turn."""

    first: int
    last: int
    path: list[Instruction]


class Kernel:
    """One kernel's flow graph. Its nodes are the positions of its instructions."""

    def __init__(self, name: str, sass: str, resources: dict[str, int]) -> None:
        self.name, self.sass, self.resources = name, sass, resources
        self._code: list[Instruction] = []
        self._labels: dict[str, int] = {}
        for line in sass.splitlines():
            if found := _LINE.match(line):
                address, predicate, opcode, operands = found.groups()
                self._code.append(Instruction(int(address, 16), bool(predicate), opcode, operands))
            elif _LABEL.fullmatch(line.removesuffix(":")):
                self._labels[line.removesuffix(":")] = len(self._code)
        self._forward: dict[int, list[int]] = {}
        self._latches: dict[int, list[int]] = {}
        self._order: list[int] = []
        self._search()

    @property
    def code(self) -> list[Instruction]:
        """The instructions, without padding and subroutines."""
        return [self._code[at] for at in sorted(self._order)]

    def path(self) -> list[Instruction]:
        """Return the hot path from the entry to an exit, which takes a loop at most once."""
        return self._hot_path(0, [at for at in self._order if _END in self._successors(at)])

    def loops(self) -> Iterator[Loop]:
        for header, latches in sorted(self._latches.items()):
            first, last = self._code[header].address, self._code[max(latches)].address
            yield Loop(first, last, self._hot_path(header, latches))

    def _successors(self, at: int) -> list[int]:
        each = self._code[at]
        jumps = each.name in ("BRA", "BRX", "CALL")
        targets = [self._labels[n] for n in _LABEL.findall(each.operands)] if jumps else []
        targets += [_END] if each.name in ("EXIT", "BPT") else []
        has_condition = each.is_predicated or re.match(r"\s*[!~]?U?[PR]\w+,", each.operands)
        return targets + ([at + 1] if not targets or has_condition else [])

    def _search(self) -> None:
        """Sort the nodes topologically. A branch to an ancestor in the search closes a loop."""
        stack, ancestors = [(0, iter(self._successors(0)))], {0}
        self._forward[0] = []
        while stack:
            at, targets = stack[-1]
            if (target := next(targets, None)) is None:
                ancestors.remove(stack.pop()[0])
                self._order.append(at)
            elif target in ancestors:
                self._latches.setdefault(target, []).append(at)
            elif target != _END:
                self._forward[at].append(target)
                if target not in self._forward:
                    self._forward[target] = []
                    ancestors.add(target)
                    stack.append((target, iter(self._successors(target))))
        self._order.reverse()

    def _hot_path(self, start: int, ends: Iterable[int]) -> list[Instruction]:
        """Return the shortest of the paths that load at all and have the widest accesses."""
        # For each node, and for paths with and without a load: the best score, and the step before.
        best: dict[tuple[int, bool], tuple[tuple[int, int], tuple[int, bool] | None]] = {}

        def reach(at: int, before: tuple[int, bool] | None) -> None:
            each, (width, brevity) = self._code[at], best[before][0] if before else (0, 0)
            # Narrow loads earn nothing, since a ragged end has more of them than a whole tile.
            counts = each.name in _STORES or (each.name in _LOADS and each.width > 4)
            key = at, each.name in _LOADS or bool(before and before[1])
            score = width + counts * each.width**2, brevity - 1
            if key not in best or score > best[key][0]:
                best[key] = score, before

        reach(start, None)
        for at in self._order:
            for key in (key for key in ((at, False), (at, True)) if key in best):
                for target in self._forward[at]:
                    reach(target, key)
        reached = [(at, loads) for at in ends for loads in (False, True) if (at, loads) in best]
        step, path = max(reached, key=lambda key: (key[1], best[key][0]), default=None), []
        while step:
            path.append(self._code[step[0]])
            step = best[step][1]
        return path[::-1]


def kernels_in(cubin: bytes) -> list[Kernel]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        sass, usage = _run("nvdisasm", "-c", file.name), _run("cuobjdump", "-res-usage", file.name)
    resources = {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
        for name, line in re.findall(r"Function (\S+):\n(.*)", usage)
    }
    _, *parts = re.split(r"^\.text\.(\S+):\n", sass, flags=re.MULTILINE)
    listed = zip(parts[::2], parts[1::2], strict=True)
    return [Kernel(name, text, resources[name]) for name, text in listed][::-1]


def _run(tool: str, *arguments: str) -> str:
    in_wheels = (
        p for root in site.getsitepackages() for p in Path(root).glob(f"nvidia/*/*/{tool}")
    )
    if not (program := shutil.which(tool) or next(in_wheels, None)):
        raise SystemExit(f"{tool} is not on PATH; run `pip install nvidia-cuda-{tool}`")
    return subprocess.run([program, *arguments], check=True, capture_output=True, text=True).stdout
