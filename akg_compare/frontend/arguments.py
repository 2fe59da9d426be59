"""Unflattens a call: makes the traced arguments of a fused function from its templates."""

from __future__ import annotations

from typing import NamedTuple

from akg_compare.frontend import pytrees
from akg_compare.frontend.annotated.frames import Table
from akg_compare.frontend.annotated.steps import as_column
from akg_compare.frontend.annotated.value import AnnotatedArray
from akg_compare.frontend.containers import Again, Carried, Columns, Fixed, Leaf, Role, Template
from akg_compare.frontend.pytrees import Entries, PyTree
from akg_compare.frontend.stand_ins import Items, Unopened
from akg_compare.frontend.storage import Storage
from akg_compare.frontend.tracing import Trace
from akg_compare.frontend.values import Traced, has_traced


class Made(NamedTuple):
    """A container that the function got, what holds its items, and those as they were."""

    name: str
    given: PyTree
    holder: PyTree
    before: Entries


class Arguments:
    """Makes a traced value for each operand, in containers like the caller's."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._nodes = trace, enumerate([*trace.positions])
        self.containers: list[Made] = []
        self._values: list[Traced] = []

    def of(self, template: Template) -> PyTree:
        trace = self._trace
        if isinstance(template, Fixed):
            return template.value
        if isinstance(template, Again):
            return self.containers[template.position].given
        if isinstance(template, Leaf):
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
            whole = AnnotatedArray.of(template.form, parts, template.name)
            return as_column(whole, template.label, template.name)
        items = dict(zip(template.keys, map(self.of, template.items), strict=True))
        if isinstance(template, Columns):
            holder = dict(items)
            given: PyTree = Table(trace, template, holder)
        else:
            given = holder = pytrees.rebuilt(template.kind, items, [*items.values()])
            if template.is_array and has_traced(holder):
                given = Items(trace, holder)
        self.containers.append(Made(template.name, given, holder, items))
        return given
