"""Makes what a fused function is called with, from the templates of a call."""

from __future__ import annotations

from typing import Any, NamedTuple

from akg_compare.frontend import containers
from akg_compare.frontend.annotated.frames import Table
from akg_compare.frontend.annotated.steps import as_column
from akg_compare.frontend.annotated.value import AnnotatedArray
from akg_compare.frontend.containers import Again, Carried, Columns, Fixed, Operand, Role, Template
from akg_compare.frontend.stand_ins import Items, Unopened
from akg_compare.frontend.storage import Storage
from akg_compare.frontend.tracing import Trace
from akg_compare.frontend.values import Traced, traced_in
from akg_compare.ir.nodes import Node


class Made(NamedTuple):
    """A container that the function got, what holds its items, and those as they were."""

    name: str
    given: Any
    holder: Any
    before: dict[Any, Any]


class Arguments:
    """Makes a traced value for each operand, in containers like the caller's."""

    def __init__(self, trace: Trace, nodes: list[Node]) -> None:
        self._trace, self._nodes = trace, iter(enumerate(nodes))
        self.containers: list[Made] = []
        self._values: list[Traced] = []

    def of(self, template: Template) -> Any:
        trace = self._trace
        if isinstance(template, Fixed):
            return template.value
        if isinstance(template, Again):
            return self.containers[template.position].given
        if isinstance(template, Operand):
            position, node = next(self._nodes)
            trace.storages.append(Storage(trace, node, position))
            kind = {Role.LIST: list, Role.TUPLE: tuple}.get(template.role)
            value = Unopened(trace.storages[-1], kind) if kind else Traced(trace.storages[-1])
            self._values.append(value)
            value = self._values[trace.facts.same[position]] if trace.facts.same else value
            if trace.facts.libraries:
                value._library, value._is_weak, _ = trace.facts.libraries[position]
            return as_column(value, template.label, template.name)
        if isinstance(template, Carried):
            parts = [*map(self.of, template.items)]
            return as_column(
                AnnotatedArray.of(template.form, parts, template.name),
                template.label,
                template.name,
            )
        items = dict(zip(template.keys, map(self.of, template.items), strict=True))
        if isinstance(template, Columns):
            holder = dict(items)
            given: Any = Table(trace, template, holder)
        else:
            given = holder = containers.rebuilt(template.kind, items.keys(), items.values())
            if template.is_array and next(traced_in(holder), None) is not None:
                given = Items(trace, holder)
        self.containers.append(Made(template.name, given, holder, items))
        return given
