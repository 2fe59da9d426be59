"""Which values of an ONNX graph the modules of its source returned."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from onnx import GraphProto, NodeProto

from akg_compare.verify.formats.onnx.wiring import modules_of
from akg_compare.verify.formats.tensors import FOLDED, UNPLACED

_PASSING = "Identity", "Cast", "QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear"
# A quantiser names what it inserts after a value, and so after the wrong module.
_INSERTED = re.compile(r"_output_\d+_\w*(?:Quantize|Dequantize)Linear")


@dataclasses.dataclass(eq=False)
class _Step:
    """A node, with its modules from the outside in."""

    node: NodeProto
    place: int
    modules: list[str]
    notes: dict[str, str]
    # TorchScript's own name for the innermost call: relu, relu_1.
    call: str

    @property
    def action(self) -> tuple[object, ...]:
        """What the same step of another call has too."""
        line = self.notes.get("stack_trace", "").rpartition('File "')[2]
        return self.modules[-1], self.node.op_type, line

    @property
    def is_folded(self) -> bool:
        """TorchScript gives a new weight and a new bias to the convolution that takes in a norm."""
        renamed = [name.startswith("onnx::Conv_") for name in self.node.input[1:]]
        return self.node.op_type == "Conv" and renamed == [True, True]

    def is_stock(self, module: str) -> bool:
        """Whether the module is torch's own, and so has no loop that looks like several calls."""
        classes = re.findall("'([^']*)'", self.notes.get("class_hierarchy", ""))[1:]
        return dict(zip(self.modules, classes, strict=False)).get(module, "")[:9] == "torch.nn."

    def may_hide_the_end_of(self, module: str, maker: "_Step") -> bool:
        """Whether this node replaced several, of which the first may have been the module's."""
        if "rule_name" not in self.notes:
            return False
        weight = "".join(self.node.input[1:2])
        if weight.endswith(".weight"):
            return weight.startswith(f"{module}.")
        made = maker.notes.get("fx_node", "").partition(" ")[0]
        is_taken = made in re.findall(r"%\w+", self.notes.get("fx_node", ""))
        return not is_taken and not (maker.modules[-1] == module and maker.is_stock(module))


def module_outputs(graph: GraphProto) -> dict[str, str]:
    """Return the graph's value for each name, in the order in which the modules finish."""
    steps, users = _steps(graph)
    members: dict[str, list[_Step]] = defaultdict(list)
    for step in steps:
        for module in step.modules:
            members[module].append(step)
    found = []
    for module, own in members.items():
        calls = _calls(module, own)
        is_counted = all(_is_boundary(module, *pair) for pair in itertools.pairwise(calls))
        unplaced = itertools.count()
        for number, call in enumerate(calls, 1):
            stem = module if number == 1 else f"{module}#{number}"
            results = [*_results(module, call, users)]
            for value, step in results:
                if step.is_folded:
                    name = stem + FOLDED
                    if step.modules[-1] != module:
                        continue  # The norm may have been outside this module.
                elif is_counted and len(results) == 1:
                    name = stem
                else:
                    name = f"{stem if is_counted else module}{UNPLACED}{next(unplaced)}"
                found.append((call[-1].place, -step.modules.index(module), name, value))
    return {name: value for *_, name, value in sorted(found, key=lambda each: each[:2])}


# The steps that read each value. None is the graph's caller.
_Users = dict[str, list[_Step | None]]


def _steps(graph: GraphProto) -> tuple[list[_Step], _Users]:
    steps: list[_Step] = []
    users: _Users = defaultdict(list)
    origins: dict[str, str] = {}
    for node in graph.node:
        # Where a module's own nodes give integers, the node that restores them is its last.
        restores = node.op_type == "DequantizeLinear" and origins.keys().isdisjoint(node.input)
        modules = None if _INSERTED.search(node.name) and not restores else modules_of(node)
        if modules is None:
            if node.op_type in _PASSING and node.input and node.output:
                origins[node.output[0]] = origins.get(node.input[0], node.input[0])
        elif node.op_type != "Constant":
            notes = {each.key.rpartition(".")[2]: each.value for each in node.metadata_props}
            call = modules[-1] if modules and "name_scopes" not in notes else ""
            steps.append(_Step(node, len(steps), modules, notes, call))
            for value in _reads(node):
                users[origins.get(value, value)].append(steps[-1])
    for output in graph.output:
        users[origins.get(output.name, output.name)].append(None)
    _name_repeats(steps, graph)
    return steps, users


def _reads(node: NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _name_repeats(steps: list[_Step], graph: GraphProto) -> None:
    """TorchScript calls the second call of `relu` `relu_1`, which may also be a module's name."""
    real = {each.name.rpartition(".")[0] for each in graph.initializer}
    real |= {module for step in steps for module in step.modules[:-1]}
    operators: dict[str, set[str]] = defaultdict(set)
    for step in steps:
        operators[step.call].add(step.node.op_type)
    for step in steps:
        first = re.sub(r"_\d+$", "", step.call)
        if step.call and step.call not in real and operators[step.call] <= operators[first]:
            step.modules[-1] = first


def _calls(module: str, steps: list[_Step]) -> list[list[_Step]]:
    """Divide a module's steps where its call has a new name, or else where they start again."""
    if all(step.call and step.modules[-1] == module for step in steps):
        return [[*call] for _, call in itertools.groupby(steps, lambda step: step.call)]
    actions, count = [step.action for step in steps], len(steps)
    periods = (n for n in range(1, count + 1) if count % n == 0 and actions[n:] == actions[:-n])
    period = next(periods)
    return [steps[start : start + period] for start in range(0, count, period)]


def _is_boundary(module: str, before: list[_Step], after: list[_Step]) -> bool:
    """Say whether these are surely two calls, and not two rounds of a loop in one."""
    one, other = ({n.call for n in call if n.modules[-1] == module} for call in (before, after))
    return one != other or after[0].place > before[-1].place + 1 or after[0].is_stock(module)


def _results(module: str, call: list[_Step], users: _Users) -> Iterator[tuple[str, _Step]]:
    """Yield the values that a call makes and that are read outside it."""
    inside = set(call)
    for step in call:
        # A quantiser may hand the next module integer codes in place of the output.
        for value in (each for each in step.node.output if not each.endswith("_quantized")):
            outside = (user for user in users[value] if user not in inside)
            if any(not (user and user.may_hide_the_end_of(module, step)) for user in outside):
                yield value, step
