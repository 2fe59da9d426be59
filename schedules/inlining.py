"""Inlines every elementwise stage into one block.

`compute_inline` copies a stage into each of its readers, which is exponential where stages are
shared, and gives each result its own loops. Here a stage becomes one local scalar instead.
"""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from akg_compare.schedules.definition import ELEMENT, SINK, Definition
from akg_compare.schedules.statements import ZERO, int64, local, sequence


def inline_stages(definition: Definition) -> Definition:
    """Return the definition with one element block, followed by its reductions."""
    func, root = definition.func, definition.func.body.block
    extents = [int64(extent) for extent in definition.extents]
    axes = [
        tirx.IterVar(ir.Range(ZERO, n), tirx.Var(f"v{a}", "int64"), 0)
        for a, n in enumerate(extents)
    ]
    scalars: dict[Any, Any] = {}
    regions: dict[str, Any] = {}
    sinks: dict[str, str] = {}
    statements, reductions, sizes = [], [], []

    def here(buffer: Any) -> list[Any]:
        place = definition.memory[buffer.name]
        is_input = buffer.name not in sinks
        index = [ZERO if is_input and place.has_stride(a, 0) else v.var for a, v in enumerate(axes)]
        ranges = [ir.Range.from_min_extent(each, int64(1)) for each in index]
        regions[buffer.name] = tirx.BufferRegion(buffer, ranges)
        return index

    def reload(load: Any) -> Any:
        if load.source in scalars:
            return tirx.BufferLoad(scalars[load.source], [ZERO])
        return tirx.BufferLoad(load.source, here(load.source))

    for stage in tirx.stmt_list(root.body):
        block = block_in(stage).block
        if SINK in block.annotations:
            sinks[block.reads[0].source.name] = str(block.annotations[SINK])
            reductions.append(stage)
            continue
        buffer = block.body.buffer
        sizes += [buffer.dtype.bits // 8] if len(buffer.shape) else []
        value = tvm_ffi.structural_map(block.body.value, (ir.TensorLoad, reload))
        if buffer.name in definition.memory:
            sinks[buffer.name] = "store"
            statements.append(tirx.BufferStore(buffer, value, here(buffer)))
        else:
            scalars[buffer] = local(block.name_hint, str(buffer.dtype))
            statements.append(tirx.BufferStore(scalars[buffer], value, [ZERO]))

    reads = [region for name, region in regions.items() if name not in sinks]
    writes = [regions[name] for name in sinks]
    element = s_tir.SBlock(
        axes, reads, writes, ELEMENT, sequence(statements), None, [*scalars.values()]
    )
    counters = [tirx.Var(f"i{axis}", "int64") for axis in range(len(extents))]
    nest = s_tir.SBlockRealize(counters, True, element)
    for counter, extent in zip(counters[::-1], extents[::-1], strict=True):
        nest = tirx.For(counter, ZERO, extent, tirx.ForKind.SERIAL, nest)
    kept = [buffer for buffer in root.alloc_buffers if buffer.name in sinks]
    body = s_tir.SBlock([], [], [], "root", sequence([nest, *reductions]), None, kept)
    return definition._replace(
        func=func.with_body(s_tir.SBlockRealize([], True, body)),
        sinks=sinks,
        stage_sizes=tuple(sizes),
    )


def block_in(statement: Any) -> Any:
    """Return the block under a perfect nest of loops."""
    while isinstance(statement, tirx.For):
        statement = statement.body
    return statement
